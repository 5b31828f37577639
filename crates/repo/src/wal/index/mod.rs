//! The block index: what a segment does to files and transactions, so that one page can be replayed without reading
//! the segments that leave it alone.
//!
//! It is derived. Whoever finds none makes the same from the segment, with an [`Indexer`].

mod indexer;
mod stored;

use std::ops::Range;

use pgreel_wal::layout::RecordHeader;
use pgreel_wal::{Fork, Lsn, Record, RelFile, Xid};
use serde::{Deserialize, Serialize};
use zerocopy::FromBytes;

pub use indexer::Indexer;
pub use stored::StoredIndex;
pub(super) use stored::{PreparedIndex, is_worthwhile, warn_of};

/// The index of one segment.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SegmentIndex {
    /// The rest of a record that began in an earlier segment, unless a crash abandoned it.
    pub lead: Option<Lead>,
    /// What the whole records do.
    pub changes: Changes,
    /// Where a record begins that goes on in the next segment, and its beginning.
    pub cut: Option<(Lsn, Piece)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lead {
    pub piece: Piece,
    /// Where the record ends, if that is in this segment.
    pub end: Option<Lsn>,
}

/// The part of a record that one segment holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Piece {
    /// Its first bytes.
    kept: Vec<u8>,
    len: u32,
}

/// What a run of records does.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Changes {
    /// Start and end of the last record.
    pub last: Option<(Lsn, Lsn)>,
    /// All but the contents of pages, in order.
    pub steps: Vec<Step>,
    /// The pages that the records refer to.
    pub forks: Vec<ForkBlocks>,
}

/// The order of the variants is part of the format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
    /// A record that is about no page, without its link and its CRC.
    Record { lsn: Lsn, len: u32, bytes: Vec<u8> },
    /// What plain commits and aborts do, and the newest transaction that wrote any record.
    Outcomes { newest: Xid, committed: XidRuns, aborted: XidRuns },
    /// Records so far have referred to this many blocks of a fork, and the next may cut, drop or copy it.
    Grown { fork: ForkId, length: u32 },
}

/// A main or an init fork. The maps are optional, and change through records that do not name them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ForkId {
    pub rel: RelFile,
    pub is_init: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ForkBlocks {
    pub fork: ForkId,
    /// The length that records after the fork's last [`Step::Grown`] give it.
    pub length: u32,
    pub blocks: BlockList,
}

/// Blocks in rising order, each with whether a record replaces it whole. They stay encoded until they are wanted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BlockList(pub Vec<u8>);

/// Runs of consecutive transactions, each as its distance from the end of the one before, and its length.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct XidRuns(Vec<(u32, u32)>);

impl ForkId {
    #[inline]
    pub fn of(rel: RelFile, fork: Fork) -> Option<ForkId> {
        matches!(fork, Fork::Main | Fork::Init).then_some(ForkId { rel, is_init: fork == Fork::Init })
    }

    pub fn fork(self) -> Fork {
        if self.is_init { Fork::Init } else { Fork::Main }
    }
}

impl BlockList {
    fn encode(blocks: &[(u32, bool)]) -> BlockList {
        let (mut gaps, mut replaced, mut next) = (Vec::new(), vec![0u8; blocks.len().div_ceil(8)], 0u32);
        for (index, &(block, is_replaced)) in blocks.iter().enumerate() {
            gaps.push(block - next);
            replaced[index / 8] |= u8::from(is_replaced) << (index % 8);
            next = block.wrapping_add(1);
        }
        BlockList(crate::object::to_binary(&(gaps, replaced)))
    }

    /// Gives nothing if the bytes are no such list.
    pub fn decode(&self) -> Option<Vec<(u32, bool)>> {
        let (gaps, replaced): (Vec<u32>, &[u8]) = postcard::from_bytes(&self.0).ok()?;
        let (mut blocks, mut next) = (Vec::with_capacity(gaps.len()), 0u32);
        for (index, gap) in gaps.into_iter().enumerate() {
            let block = next.checked_add(gap)?;
            blocks.push((block, replaced.get(index / 8)? >> (index % 8) & 1 == 1));
            next = block.saturating_add(1);
        }
        Some(blocks)
    }
}

impl XidRuns {
    fn encode(mut xids: Vec<u32>) -> XidRuns {
        xids.sort();
        xids.dedup();
        let (mut runs, mut next) = (Vec::new(), 0u32);
        for run in xids.chunk_by(|a, b| a + 1 == *b) {
            runs.push((run[0] - next, run.len() as u32));
            next = run[0].wrapping_add(run.len() as u32);
        }
        XidRuns(runs)
    }

    pub fn iter(&self) -> impl Iterator<Item = Xid> {
        let runs = self.0.iter().scan(0u64, |next, &(gap, len)| {
            let first = *next + u64::from(gap);
            *next = first + u64::from(len);
            Some(first..(*next).min(1 << 32))
        });
        runs.flatten().map(|xid| Xid(xid as u32))
    }
}

impl Piece {
    /// All of nearly every commit, and the headers of nearly every record about pages.
    fn of(bytes: &[u8]) -> Piece {
        let keep = if bytes.len() <= 160 { bytes.len() } else { 96 };
        Piece { kept: bytes[..keep].to_vec(), len: bytes.len() as u32 }
    }

    /// Adds the piece that follows.
    pub fn append(&mut self, next: &Piece) {
        if self.kept.len() == self.len as usize {
            self.kept.extend(&next.kept);
        }
        self.len = self.len.saturating_add(next.len);
    }

    /// What the record does of which this is all the pieces, unless too little of it was kept to tell.
    pub fn changes(&self, place: Range<Lsn>, major: pgreel_wal::Major) -> Option<Changes> {
        /// Longer ones are rare enough to be read again.
        const LONGEST: u32 = 1 << 20;
        let (header, _) = RecordHeader::ref_from_prefix(&self.kept).ok()?;
        if header.len.get() != self.len || self.len > LONGEST {
            return None;
        }
        let mut bytes = self.kept.clone();
        bytes.resize(self.len as usize, 0);
        let record = Record::parse(place.start, place.end, &bytes).ok()?;
        let of_block =
            |block: pgreel_wal::Block| block.data.len() + block.image.map_or(0, |it| it.bytes.len());
        let headers_len =
            bytes.len() - record.main_data().len() - record.blocks().map(of_block).sum::<usize>();
        let needed = if indexer::reads_content(&record) { bytes.len() } else { headers_len };
        // Of a switch, only a reader knows the end.
        if self.kept.len() < needed
            || record.rmgr() == pgreel_wal::Rmgr::XLOG && record.blocks().next().is_none()
        {
            return None;
        }
        let mut indexer = Indexer::new(major);
        indexer.add(&record).ok()?;
        Some(indexer.into_changes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_has_the_bytes_that_the_format_describes() {
        let fork = ForkId { rel: RelFile { tablespace: 1, database: 2, number: 3 }, is_init: true };
        let piece = |byte| Piece { kept: vec![byte], len: 4 };
        let (committed, aborted) = (XidRuns::encode(vec![5, 6, 9]), XidRuns::default());
        let steps = vec![
            Step::Record { lsn: Lsn(10), len: 11, bytes: vec![12] },
            Step::Outcomes { newest: Xid(13), committed, aborted },
            Step::Grown { fork, length: 14 },
        ];
        let forks =
            vec![ForkBlocks { fork, length: 15, blocks: BlockList::encode(&[(2, false), (7, true)]) }];
        let index = SegmentIndex {
            lead: Some(Lead { piece: piece(20), end: Some(Lsn(21)) }),
            changes: Changes { last: Some((Lsn(22), Lsn(23))), steps, forks },
            cut: Some((Lsn(24), piece(25))),
        };
        let parts: [&[u8]; 7] = [
            &[1, 1, 20, 4, 1, 21],
            &[1, 22, 23],
            &[3, 0, 10, 11, 1, 12],
            &[1, 13, 2, 5, 2, 2, 1, 0],
            &[2, 1, 2, 3, 1, 14],
            &[1, 1, 2, 3, 1, 15, 5, 2, 2, 4, 1, 0b10],
            &[1, 24, 1, 25, 4],
        ];
        assert_eq!(crate::object::to_binary(&index), parts.concat());
    }

    #[test]
    fn lists_come_back_from_their_encoding() {
        let blocks: Vec<_> =
            [0, 1, 2, 7, 300, 301, 70_000, 1 << 31, u32::MAX].map(|n| (n, n % 3 == 1)).into();
        assert_eq!(BlockList::encode(&blocks).decode(), Some(blocks));
        assert_eq!(BlockList(vec![2, 1, 1, 0]).decode(), None);
        let xids = XidRuns::encode(vec![u32::MAX, 4, 3, 9, 5, u32::MAX - 1, 4]);
        assert_eq!(xids.0.len(), 3);
        assert_eq!(xids.iter().map(|xid| xid.0).collect::<Vec<_>>(), [3, 4, 5, 9, u32::MAX - 1, u32::MAX]);
    }
}
