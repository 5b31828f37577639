//! Making an index from records.

use std::mem;

use pgreel_wal::layout::RecordHeader;
use pgreel_wal::typed::{storage, xact};
use pgreel_wal::{Lsn, Major, Malformed, Reader, Record, RelFile, Rmgr, Xid};
use rustc_hash::FxHashMap;
use zerocopy::FromBytes;

use super::{BlockList, Changes, ForkBlocks, ForkId, Lead, Piece, SegmentIndex, Step, XidRuns};

const RECENT_FORKS: usize = 64;
const RECENT_BLOCKS: usize = 4096;

/// It runs while a segment is archived, so it looks at little more than headers.
pub struct Indexer {
    major: Major,
    last: Option<(Lsn, Lsn)>,
    steps: Vec<Step>,
    newest: Xid,
    committed: Vec<u32>,
    aborted: Vec<u32>,
    forks: Vec<Referred>,
    places: FxHashMap<ForkId, usize>,
    /// Guesses that spare most blocks a lookup in `places`, and a second entry in their list.
    recent_forks: [usize; RECENT_FORKS],
    recent_blocks: Box<[u64; RECENT_BLOCKS]>,
}

struct Referred {
    fork: ForkId,
    length: u32,
    /// Twice the number, plus one if it is not replaced. So a replacement sorts first.
    blocks: Vec<u64>,
}

/// Whether more of a record counts than its headers. A copy that is only read needs no locks, messages, commit times
/// or replication origins.
#[inline]
pub(super) fn reads_content(record: &Record) -> bool {
    match record.rmgr() {
        Rmgr::STANDBY | Rmgr::LOGICAL_MESSAGE | Rmgr::COMMIT_TS | Rmgr::REPLICATION_ORIGIN => false,
        Rmgr::TRANSACTION => {
            !matches!(record.kind() & xact::KIND_MASK, xact::ASSIGNMENT | xact::INVALIDATIONS)
        }
        rmgr if (Rmgr::HEAP2..=Rmgr::BRIN).contains(&rmgr) => false,
        _ => record.blocks().next().is_none(),
    }
}

impl Indexer {
    pub fn new(major: Major) -> Indexer {
        Indexer {
            major,
            last: None,
            steps: Vec::new(),
            newest: Xid(0),
            committed: Vec::new(),
            aborted: Vec::new(),
            forks: Vec::new(),
            places: FxHashMap::default(),
            recent_forks: [usize::MAX; RECENT_FORKS],
            recent_blocks: Box::new([u64::MAX; RECENT_BLOCKS]),
        }
    }

    /// Takes in the next record.
    #[inline]
    pub fn add(&mut self, record: &Record) -> Result<(), Malformed> {
        self.last = Some((record.lsn(), record.end()));
        if record.xid() != Xid(0) && (self.newest == Xid(0) || self.newest.precedes(record.xid())) {
            self.newest = record.xid();
        }
        if reads_content(record) {
            return self.add_content(record);
        }
        for block in record.blocks() {
            if let Some(fork) = ForkId::of(block.rel, block.fork) {
                self.refer(
                    fork,
                    block.number,
                    block.will_init || block.image.is_some_and(|image| image.apply),
                );
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn refer(&mut self, fork: ForkId, block: u32, is_replaced: bool) {
        let slot = fork.rel.number as usize % RECENT_FORKS;
        let mut place = self.recent_forks[slot];
        if self.forks.get(place).is_none_or(|referred| referred.fork != fork) {
            place = self.place_of(fork);
            self.recent_forks[slot] = place;
        }
        let referred = &mut self.forks[place];
        referred.length = referred.length.max(block.saturating_add(1));
        let key = (place as u64) << 32 | u64::from(block);
        let recent = &mut self.recent_blocks[(block as usize + place * 331) % RECENT_BLOCKS];
        if mem::replace(recent, key) != key || is_replaced {
            referred.blocks.push(u64::from(block) << 1 | u64::from(!is_replaced));
        }
    }

    fn place_of(&mut self, fork: ForkId) -> usize {
        *self.places.entry(fork).or_insert_with(|| {
            self.forks.push(Referred { fork, length: 0, blocks: Vec::new() });
            self.forks.len() - 1
        })
    }

    fn add_content(&mut self, record: &Record) -> Result<(), Malformed> {
        if let Some(outcome) = xact::parse(record, self.major)? {
            if !outcome.prepared && outcome.dropped().len() == 0 {
                let xids = if outcome.committed { &mut self.committed } else { &mut self.aborted };
                xids.push(outcome.xid.0);
                xids.extend(outcome.subtransactions().map(|xid| xid.0));
                return Ok(());
            }
            outcome.dropped().for_each(|rel| self.close_relation(rel));
        } else if let Some(storage::Storage::Truncate { rel, .. }) = storage::parse(record)? {
            self.close_relation(rel);
        } else if matches!(record.rmgr(), Rmgr::DATABASE | Rmgr::TABLESPACE) {
            (0..self.forks.len()).for_each(|place| self.close_fork(place));
        } else if matches!(record.rmgr(), Rmgr::XLOG | Rmgr::CLOG) {
            // These can reset the next transaction, or clear and remove pages of `pg_xact`.
            self.close_outcomes();
        }
        let mut bytes = record.bytes().to_vec();
        if let Ok((header, _)) = RecordHeader::mut_from_prefix(&mut bytes) {
            header.prev.set(0);
            header.crc.set(0);
        }
        self.steps.push(Step::Record {
            lsn: record.lsn(),
            len: (record.end().0 - record.lsn().0) as u32,
            bytes,
        });
        Ok(())
    }

    fn close_relation(&mut self, rel: RelFile) {
        for is_init in [false, true] {
            if let Some(&place) = self.places.get(&ForkId { rel, is_init }) {
                self.close_fork(place);
            }
        }
    }

    fn close_fork(&mut self, place: usize) {
        let Referred { fork, length, .. } = &mut self.forks[place];
        if *length > 0 {
            self.steps.push(Step::Grown { fork: *fork, length: mem::take(length) });
        }
    }

    fn close_outcomes(&mut self) {
        if self.newest != Xid(0) || !self.committed.is_empty() || !self.aborted.is_empty() {
            self.steps.push(Step::Outcomes {
                newest: mem::replace(&mut self.newest, Xid(0)),
                committed: XidRuns::encode(mem::take(&mut self.committed)),
                aborted: XidRuns::encode(mem::take(&mut self.aborted)),
            });
        }
    }

    pub fn into_changes(mut self) -> Changes {
        self.close_outcomes();
        self.forks.sort_unstable_by_key(|referred| referred.fork);
        let list = |Referred { fork, length, mut blocks }| {
            blocks.sort_unstable();
            blocks.dedup_by_key(|block| *block >> 1);
            let blocks: Vec<_> = blocks.iter().map(|block| ((block >> 1) as u32, block & 1 == 0)).collect();
            ForkBlocks { fork, length, blocks: BlockList::encode(&blocks) }
        };
        Changes { last: self.last, steps: self.steps, forks: self.forks.into_iter().map(list).collect() }
    }

    /// `reader` has read the segment from its first page.
    pub fn finish(self, reader: &Reader) -> SegmentIndex {
        let lead = reader.continuation().filter(|lead| !lead.abandoned).map(|lead| Lead {
            piece: Piece::of(&lead.bytes),
            end: (lead.bytes.len() == lead.len).then_some(lead.end),
        });
        let cut = reader.unfinished().map(|(lsn, bytes)| (lsn, Piece::of(bytes)));
        SegmentIndex { lead, changes: self.into_changes(), cut }
    }
}
