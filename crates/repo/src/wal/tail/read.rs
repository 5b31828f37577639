//! Putting a tail together from its pieces.

use pgreel_base::{Error, Result, parallel};
use pgreel_wal::{Lsn, Segment};

use super::piece::{Entry, Piece};
use super::{FOLDER, FRAME_LEN, ListedPiece, ListedTail};
use crate::Cluster;
use crate::wal::Damage;

/// How much is downloaded at a time.
const GROUP_BYTES: u64 = 32 << 20;
/// A read that overlaps a receiver's writes can see a later entry without an earlier one.
const ATTEMPTS: usize = 3;

/// The bytes that a segment begins with, as they were when the tail was opened.
pub struct Tail {
    pub(in crate::wal) cluster: Cluster,
    listed: ListedTail,
    len: usize,
    flaw: Option<Flaw>,
    /// Most tails have no other frame, and are then read only once.
    first: Option<Vec<u8>>,
}

/// Why a tail ends before all that was written to it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Flaw {
    Hole,
    UnreadablePiece,
    Disagreement,
}

/// One frame in the making.
struct Assembly {
    start: usize,
    limit: usize,
    bytes: Vec<u8>,
    /// How far any entry reaches, from `start`.
    claimed: usize,
    unreadable: bool,
    disagreement: Option<usize>,
}

impl Assembly {
    fn add(&mut self, entry: &Entry) {
        let from = entry.offset.checked_sub(self.start).filter(|from| from + entry.len <= self.limit);
        let Some(from) = from else {
            self.unreadable = true;
            return;
        };
        self.claimed = self.claimed.max(from + entry.len);
        let Some(known) = self.bytes.get(from..) else { return };
        let known = &known[..known.len().min(entry.len)];
        let new = entry.bytes.iter().chain(std::iter::repeat(&0));
        if let Some(index) = known.iter().zip(new).position(|(a, b)| a != b) {
            self.disagreement = Some(self.disagreement.unwrap_or(usize::MAX).min(from + index));
        }
        let overlap = known.len();
        if overlap < entry.len {
            self.bytes.extend_from_slice(entry.bytes.get(overlap..).unwrap_or_default());
            self.bytes.resize(from + entry.len, 0);
        }
    }

    fn finish(mut self) -> (Vec<u8>, Option<Flaw>) {
        let flaw = match self.disagreement {
            Some(position) => {
                self.bytes.truncate(position);
                Some(Flaw::Disagreement)
            }
            None if self.bytes.len() < self.claimed => Some(Flaw::Hole),
            None => (self.unreadable && self.bytes.len() < self.limit).then_some(Flaw::UnreadablePiece),
        };
        (self.bytes, flaw)
    }
}

impl Cluster {
    /// Reads a tail as far as it is sound. [`Tail::damage`] says whether that is all of it.
    ///
    /// A tail that is being removed looks short or damaged. Its segment is in the archive by then.
    pub fn open_tail(&self, segment: Segment) -> Result<Option<Tail>> {
        let mut attempts = 0;
        loop {
            let Some(listed) = self.tail(segment)? else { return Ok(None) };
            let tail = Tail::read(self, listed)?;
            attempts += 1;
            if tail.flaw.is_none() || attempts == ATTEMPTS {
                return Ok(Some(tail));
            }
        }
    }
}

impl Tail {
    fn read(cluster: &Cluster, listed: ListedTail) -> Result<Tail> {
        let mut tail = Tail { cluster: cluster.clone(), listed, len: 0, flaw: None, first: None };
        for frame in 0..tail.frames() {
            let (bytes, flaw) = tail.assemble(frame)?;
            let full = bytes.len() == tail.frame_len();
            (tail.len, tail.flaw) = (tail.len + bytes.len(), flaw);
            tail.first.get_or_insert(bytes);
            if !full {
                break;
            }
        }
        if tail.listed.pieces.iter().any(|piece| piece.offset > tail.len) {
            tail.flaw.get_or_insert(Flaw::Hole);
        }
        Ok(tail)
    }

    fn assemble(&self, frame: usize) -> Result<(Vec<u8>, Option<Flaw>)> {
        let (shared, pieces) = (self.cluster.shared(), &self.listed.pieces);
        let before = |frame: usize| pieces.partition_point(|piece| piece.offset < frame * FRAME_LEN);
        let mut left = &pieces[before(frame)..before(frame + 1)];
        let mut assembly = Assembly {
            start: frame * FRAME_LEN,
            limit: self.frame_len(),
            bytes: Vec::new(),
            claimed: 0,
            unreadable: false,
            disagreement: None,
        };
        while let Some(group) = left.split_off(..self.group_len(left)).filter(|group| !group.is_empty()) {
            let contents = parallel::map(group, self.cluster.repository().lookups(), |piece| {
                shared.store.get(&piece.key, None)
            })?;
            for (piece, bytes) in group.iter().zip(contents) {
                let bytes = bytes.unwrap_or_default();
                match Piece::read(&shared.secrets, &piece.key, &bytes, |entry| assembly.add(&entry)) {
                    Err(error) if error.is_loss() => assembly.unreadable = true,
                    other => other?,
                }
            }
        }
        Ok(assembly.finish())
    }

    fn group_len(&self, pieces: &[ListedPiece]) -> usize {
        let mut bytes = 0;
        let has_room = |piece: &&ListedPiece| {
            bytes += piece.size;
            bytes - piece.size < GROUP_BYTES
        };
        pieces.iter().take(self.cluster.repository().lookups()).take_while(has_room).count()
    }

    pub fn listed(&self) -> &ListedTail {
        &self.listed
    }

    /// The position up to which the tail is sound.
    pub fn end(&self) -> Lsn {
        Lsn(self.cluster.segment_size().start_of(self.listed.segment.number).0 + self.len as u64)
    }

    /// Whether it holds all of its segment.
    pub fn is_complete(&self) -> bool {
        self.len as u64 == self.size()
    }

    /// What is wrong, if more was written than can be read.
    pub fn damage(&self) -> Option<Damage> {
        let problem = match self.flaw? {
            Flaw::Hole => "a hole in its streamed tail",
            Flaw::UnreadablePiece => "an unreadable piece in its streamed tail",
            Flaw::Disagreement => "two streamed copies that differ",
        };
        Some(Damage { lsn: self.end(), problem: problem.into() })
    }

    /// Whether two servers have streamed different WAL into it, which streaming it again cannot mend.
    pub fn is_disputed(&self) -> bool {
        self.flaw == Some(Flaw::Disagreement)
    }

    /// Fails if it is damaged.
    pub fn check(&self) -> Result<()> {
        self.damage().map_or(Ok(()), |damage| {
            Err(Error::damaged(self.key(), format!("it has {} at {}", damage.problem, damage.lsn)))
        })
    }

    /// Makes what was read durable, in case its writer died between a write and its sync. False if some of it has
    /// been removed since.
    pub fn secure(&self) -> Result<bool> {
        let store = &self.cluster.shared().store;
        let threads = self.cluster.repository().lookups();
        let present = parallel::map(&self.listed.pieces, threads, |piece| store.secure(&piece.key))?;
        Ok(!present.contains(&false))
    }

    /// Gives back the memory that saves reading it again.
    pub(crate) fn shrink(&mut self) {
        self.first = None;
    }

    fn key(&self) -> String {
        self.cluster.key(format_args!("{FOLDER}/{}", self.cluster.name_of(self.listed.segment)))
    }

    pub(crate) fn size(&self) -> u64 {
        self.cluster.segment_size().bytes()
    }

    fn frame_len(&self) -> usize {
        FRAME_LEN.min(self.size() as usize)
    }

    pub(crate) fn frames(&self) -> usize {
        self.size() as usize / self.frame_len()
    }

    /// Replaces `out` with a frame of the segment, padded with zeros.
    pub(crate) fn read_frame(&self, frame: usize, out: &mut Vec<u8>) -> Result<()> {
        let len = self.len.saturating_sub(frame * FRAME_LEN).min(self.frame_len());
        match &self.first {
            _ if len == 0 => out.clear(),
            Some(first) if frame == 0 => first.clone_into(out),
            _ => {
                *out = self.assemble(frame)?.0;
                if out.len() < len {
                    // The whole segment has superseded the tail since it was opened.
                    let whole = self.cluster.open(self.cluster.name_of(self.listed.segment))?;
                    whole.ok_or_else(|| Error::missing(self.key()))?.read_frame(frame, out)?;
                }
            }
        }
        out.truncate(len);
        out.resize(self.frame_len(), 0);
        Ok(())
    }
}
