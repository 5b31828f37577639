//! Copying what `receive` has streamed of segments that are not archived yet.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use pgreel_base::Result;
use pgreel_repo::wal::{ListedTail, TailWriter};
use pgreel_wal::Segment;

use super::{Pair, Tally};

/// The copy gets tails of its own, so that only new WAL moves, whatever pieces the original has it in.
pub(super) struct Tails {
    writer: TailWriter,
    /// The copy's tails, each with how many bytes it has, once that has been read.
    lengths: BTreeMap<Segment, Option<usize>>,
    /// When the original's tails had last grown.
    pub streamed_at: Option<Timestamp>,
}

impl Tails {
    pub(super) fn new(pair: &Pair) -> Result<Tails> {
        let lengths = pair.copy.tails()?.iter().map(|tail| (tail.segment, None)).collect();
        Ok(Tails { writer: pair.copy.tail_writer(), lengths, streamed_at: None })
    }

    /// Adds to the copy what it lacks of these tails, which are in order.
    pub(super) fn extend<'a>(
        &mut self,
        pair: &Pair,
        tails: impl Iterator<Item = &'a ListedTail>,
        tally: &Tally,
    ) -> Result<()> {
        let (size, mut after_hole) = (pair.source.segment_size(), None);
        for tail in tails {
            let segment = tail.segment;
            // The one before has just been archived, and is copied whole the next time.
            let is_complete =
                after_hole != Some(segment) && self.extend_one(pair, tail, tally)? as u64 == size.bytes();
            after_hole = (!is_complete).then_some(Segment { number: segment.number + 1, ..segment });
        }
        Ok(())
    }

    /// Returns how much of the segment the copy has then.
    fn extend_one(&mut self, pair: &Pair, tail: &ListedTail, tally: &Tally) -> Result<usize> {
        let (segment, size) = (tail.segment, pair.source.segment_size());
        let mut len = match self.lengths.get(&segment) {
            None => 0,
            Some(Some(len)) => *len,
            Some(None) => {
                let end = pair.copy.open_tail(segment)?.map(|tail| tail.end());
                end.map_or(0, |end| (end.0 - size.start_of(segment.number).0) as usize)
            }
        };
        while (len as u64) < size.bytes() {
            let wal = pair.source.tail_from(tail, len)?;
            if wal.is_empty() {
                break;
            }
            // After an error, there is no telling how much was stored.
            self.lengths.insert(segment, None);
            self.writer.append(segment, len, &wal)?;
            tally.add_bytes(wal.len() as u64);
            len += wal.len();
            // A read ends with its frame at the latest. Short of that, there is no more.
            if !len.is_multiple_of(pgreel_repo::wal::FRAME_LEN) {
                break;
            }
        }
        self.lengths.entry(segment).and_modify(|known| *known = Some(len));
        Ok(len)
    }

    /// Removes the copy's tails whose whole segments it has. Only those that `may_be_whole` are looked for.
    pub(super) fn remove_superseded(
        &mut self,
        pair: &Pair,
        may_be_whole: impl Fn(Segment) -> bool,
    ) -> Result<()> {
        let due: BTreeSet<Segment> = self.lengths.keys().copied().filter(|&it| may_be_whole(it)).collect();
        if due.is_empty() {
            return Ok(());
        }
        for tail in pair.copy.tails()?.iter().filter(|tail| due.contains(&tail.segment)) {
            // Keys that cannot delete leave them all to `expire`.
            if pair.copy.has_durably(tail.segment)? && !pair.copy.delete_tail(tail)? {
                break;
            }
        }
        self.lengths.retain(|segment, _| !due.contains(segment));
        Ok(())
    }

    /// The tail may have given way to its whole segment since.
    pub(super) fn settle(&mut self) {
        if let Err(error) = self.writer.settle() {
            tracing::debug!("a tail is not settled: {error}");
        }
    }
}
