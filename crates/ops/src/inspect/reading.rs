//! Which segments to read for a range. Its transactions may have begun long before it, and its names come from an
//! earlier backup.

use std::collections::BTreeSet;
use std::ops::{ControlFlow, Range};

use pgreel_base::{Result, unless_lost};
use pgreel_history::TimelineWal;
use pgreel_repo::wal::{Event, WalEventKind};
use pgreel_wal::typed::xlog::{self, Xlog};
use pgreel_wal::{Lsn, Xid};

use super::Source;
use super::outline::{FullXid, Outline, Rows};
use super::source::Place;

/// Looking back goes in steps of at least so many segments.
const FIRST_STEP: u64 = 16;

pub(super) struct Reading {
    /// Where names are followed from.
    pub names_begin: Lsn,
    /// The segments with catalog changes and events.
    pub for_names: BTreeSet<u64>,
    /// Those, and the segments with the changes to rows.
    pub for_rows: BTreeSet<u64>,
    /// Whether a summary shows that a catalog moves to another file.
    pub moves_catalogs: bool,
}

impl Reading {
    pub fn plan(source: &Source, rows: Rows) -> Result<Reading> {
        let Place::Archive { wal, .. } = &source.place else {
            // A plain directory has no summaries, and making them is as much work as reading it.
            let all: BTreeSet<u64> = source.numbers_to_end().iter().copied().collect();
            return Ok(Reading {
                names_begin: Lsn(0),
                for_names: all.clone(),
                for_rows: all,
                moves_catalogs: false,
            });
        };
        let (range, size) = (&source.range, source.identity.segment_size);
        let end = source.numbers_to_end().last().map_or(0, |last| last + 1);
        let mut walk = BackwardWalk { source, wal, outline: Outline::new(size), first: end };
        walk.back_to(size.number_of(range.start))?;
        walk.back_to_start_of(walk.outline.oldest(range, rows))?;

        // A backup shows neither the old nor the new rows of a catalog change that is under way.
        let first_edit =
            walk.outline.wanted(range, range, Rows::None).first().map(|&number| size.start_of(number + 1));
        let needed_from = first_edit.map_or(range.start, |lsn| lsn.min(range.start));
        let backup = source.backups.iter().rfind(|backup| backup.start_lsn <= needed_from);
        let names = backup.map_or(needed_from, |backup| backup.start_lsn)..range.end;
        walk.back_to(size.number_of(names.start))?;
        walk.back_to_start_of(walk.outline.oldest(&names, Rows::None))?;

        let mut for_rows = walk.outline.wanted(&names, range, rows);
        // A promotion after a clean shutdown has no record of its own, but a checkpoint on a new timeline.
        for (_, span) in wal.history.spans().skip(1).filter(|(_, span)| range.contains(&span.start)) {
            for_rows.extend([0, 1].map(|next| size.number_of(span.start) + next));
        }
        Ok(Reading {
            names_begin: names.start,
            for_names: walk.outline.wanted(&names, range, Rows::None),
            for_rows,
            moves_catalogs: walk.outline.has_relation_map(),
        })
    }
}

/// An outline that grows towards the past.
struct BackwardWalk<'a> {
    source: &'a Source,
    wal: &'a TimelineWal,
    outline: Outline,
    /// The first segment that is outlined.
    first: u64,
}

impl BackwardWalk<'_> {
    /// Outlines the segments from `first` on. Gives the first checkpoint of those that are new.
    fn back_to(&mut self, first: u64) -> Result<Option<Event>> {
        let first = first.max(self.source.numbers[0]);
        if first >= self.first {
            return Ok(None);
        }
        let (mut earlier, mut checkpoint) = (self.outline.begin_earlier(), None);
        // The two overlap, for the record that crosses from one to the other.
        let last = self.outline.first_segment().unwrap_or(self.first);
        let damage = self.wal.walk_past_obstacles(first..last + 1, |stretch| {
            earlier.push(stretch.from, stretch.facts);
            let is_checkpoint = |event: &&Event| matches!(event.what, WalEventKind::Checkpoint { .. });
            if checkpoint.is_none() {
                checkpoint = stretch.facts.events.iter().find(is_checkpoint).cloned();
            }
            ControlFlow::Continue(())
        })?;
        damage.into_iter().for_each(|damage| self.source.note_damage(damage));
        self.outline.prepend(earlier);
        self.first = first;
        Ok(checkpoint)
    }

    /// Goes back to where this transaction had not begun. No summary can prove that, since a transaction may be idle
    /// for any time. A checkpoint can: it holds the next id to be given out.
    fn back_to_start_of(&mut self, oldest: Option<FullXid>) -> Result<()> {
        let Some(oldest) = oldest else { return Ok(()) };
        let mut step = FIRST_STEP;
        while self.first > self.source.numbers[0] {
            if let Some(Event { lsn, end, what: WalEventKind::Checkpoint { redo, .. } }) =
                self.back_to(self.first.saturating_sub(step))?
                && self.next_xid_in(lsn..end)?.is_some_and(|next| !Xid(oldest as u32).precedes(next))
            {
                self.back_to(self.source.identity.segment_size.number_of(redo))?;
                break;
            }
            step += step / 2;
        }
        Ok(())
    }

    fn next_xid_in(&self, checkpoint: Range<Lsn>) -> Result<Option<Xid>> {
        let found = self.wal.find_record(checkpoint, |record| match xlog::parse(record).ok()??.widen() {
            Xlog::FullCheckpoint { checkpoint, .. } => Some(Xid(checkpoint.next_xid.get() as u32)),
            _ => None,
        });
        Ok(unless_lost(found)?.flatten())
    }
}
