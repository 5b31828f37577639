//! Drops of databases and tablespaces, which take effect before they commit and which no rollback undoes.
//!
//! `DROP DATABASE` marks its row of `pg_database` invalid in place, deletes the row, waits for a checkpoint, logs the
//! removal of the files, and commits. Others can commit between any two of these steps. `DROP TABLESPACE` only logs the
//! removal.

use std::collections::HashMap;
use std::ops::{ControlFlow, Range};

use pgreel_base::Result;
use pgreel_repo::wal::{Event, WalEventKind};
use pgreel_wal::typed::{database, heap, tablespace, xact};
use pgreel_wal::{Lsn, Record, Rmgr, Xid};

use crate::{Stretch, TimelineWal};

/// A drop waits for the checkpoint that is running, and for its own.
const CHECKPOINTS_IN_A_DROP: usize = 2;

/// What a survey has passed that may belong to a drop.
#[derive(Clone, Debug, Default)]
pub(super) struct Drops {
    /// The records that remove files, each with the newest transaction that wrote near it.
    removals: Vec<(Range<Lsn>, Option<Xid>)>,
    /// The last two stretches in which a transaction ends.
    with_outcomes: [Range<Lsn>; 2],
    /// From the first of those on, the stretches with a removal or an update in place.
    suspects: Vec<Range<Lsn>>,
}

fn is_removal(event: &Event) -> bool {
    matches!(event.what, WalEventKind::DatabaseDropped { .. } | WalEventKind::TablespaceDropped { .. })
}

/// The page and the item of the row of a shared catalog, if the record is of this kind and changes one.
fn shared_row(record: &Record, kind: u8) -> Option<(u32, u32, u16)> {
    if (record.rmgr(), record.kind() & heap::KIND_MASK) != (Rmgr::HEAP, kind) {
        return None;
    }
    let block = record.block(0).filter(|block| block.rel.database == 0)?;
    // A deletion names its transaction first.
    let item = record.main_data().get(if kind == heap::DELETE { size_of::<Xid>() } else { 0 }..)?;
    Some((block.rel.number, block.number, u16::from_le_bytes(*item.first_chunk()?)))
}

/// Of the shared catalogs only `pg_database` is updated in place. `VACUUM` does that too, and is harmless to stop before.
fn may_be_of_a_drop(record: &Record) -> bool {
    shared_row(record, heap::IN_PLACE).is_some()
        || matches!(database::parse(record), Ok(Some(database::Database::Drop { .. })))
        || matches!(tablespace::parse(record), Ok(Some(tablespace::Tablespace::Drop { .. })))
}

impl Drops {
    pub(super) fn note(&mut self, stretch: &Stretch) {
        let facts = stretch.facts;
        let Some((_, end)) = facts.last else { return };
        if facts.outcomes.is_some() {
            self.with_outcomes = [self.with_outcomes[1].clone(), stretch.from..end];
            self.suspects.retain(|suspect| suspect.end > self.with_outcomes[0].start);
        }
        let removals = facts.events.iter().filter(|event| is_removal(event));
        let has_update = facts.kinds().any(|kind| kind == (Rmgr::HEAP, heap::IN_PLACE));
        if has_update || removals.clone().next().is_some() {
            self.suspects.push(stretch.from..end);
        }
        self.removals.extend(removals.map(|event| (event.lsn..event.end, facts.newest_xid)));
    }

    /// The first effect of a drop that follows the last transaction which ends in `replayed`.
    pub(super) fn after_last_outcome(&self, wal: &TimelineWal, replayed: Range<Lsn>) -> Result<Option<Lsn>> {
        if self.suspects.is_empty() {
            return Ok(None);
        }
        let (major, mut from) = (wal.cluster.identity().major, replayed.start);
        for stretch in self.with_outcomes.iter().filter(|stretch| !stretch.is_empty()) {
            wal.find_record(stretch.clone(), |record| {
                if record.lsn() < replayed.end && xact::parse(record, major).is_ok_and(|it| it.is_some()) {
                    from = from.max(record.end());
                }
                None::<()>
            })?;
        }
        let rests =
            self.suspects.iter().map(|suspect| suspect.start.max(from)..suspect.end.min(replayed.end));
        for rest in rests.filter(|rest| !rest.is_empty()) {
            let found = wal.find_record(rest, |record| may_be_of_a_drop(record).then(|| record.lsn()))?;
            if found.is_some() {
                return Ok(found.filter(|&lsn| lsn < replayed.end));
            }
        }
        Ok(None)
    }

    /// The first effect of this transaction, if it is a drop. Its end is at `end`.
    pub(super) fn by_transaction(&self, wal: &TimelineWal, xid: Xid, end: Lsn) -> Result<Option<Lsn>> {
        for (removal, newest) in self.removals.iter().rev() {
            if removal.start < end
                && newest.is_some_and(|newest| !newest.precedes(xid))
                && wal.writer_of(removal)? == Some(xid)
            {
                return wal.start_of_drop(removal, xid).map(Some);
            }
        }
        Ok(None)
    }

    /// The transaction of a drop that has taken effect at `stop`, and has not ended.
    pub(super) fn running_at(&self, wal: &TimelineWal, stop: Lsn) -> Result<Option<Xid>> {
        let major = wal.cluster.identity().major;
        if let Some((removal, _)) = self.removals.iter().rfind(|(removal, _)| removal.start < stop)
            && let Some(xid) = wal.writer_of(removal)?
        {
            let ends_it = |record: &Record| {
                xact::parse(record, major).ok()?.filter(|it| it.xid == xid && record.lsn() < stop).map(drop)
            };
            if wal.find_record(removal.start..stop, ends_it)?.is_none() {
                return Ok(Some(xid));
            }
        }
        let (first, mut later, mut checkpoints) = (wal.cluster.segment_size().number_of(stop), Vec::new(), 0);
        wal.walk(first..=wal.last().unwrap_or(0), |stretch| {
            for event in stretch.facts.events.iter().filter(|event| event.lsn >= stop) {
                checkpoints += usize::from(matches!(event.what, WalEventKind::Checkpoint { .. }));
                if checkpoints > CHECKPOINTS_IN_A_DROP {
                    return Ok(ControlFlow::Break(()));
                }
                later.extend(is_removal(event).then_some(event.lsn..event.end));
            }
            Ok(ControlFlow::Continue(()))
        })?;
        for removal in &later {
            if let Some(xid) = wal.writer_of(removal)?
                && wal.start_of_drop(removal, xid)? < stop
            {
                return Ok(Some(xid));
            }
        }
        Ok(None)
    }
}

impl TimelineWal {
    /// Absent for the old files of a database that was moved, which go after the move has committed.
    fn writer_of(&self, removal: &Range<Lsn>) -> Result<Option<Xid>> {
        Ok(self.find_record(removal.clone(), |record| Some(record.xid()))?.filter(|&xid| xid != Xid(0)))
    }

    /// Where the transaction marked the row that it then deleted, or else its removal. The mark itself may bear no id.
    fn start_of_drop(&self, removal: &Range<Lsn>, xid: Xid) -> Result<Lsn> {
        let size = self.cluster.segment_size();
        let last = size.number_of(removal.start);
        let oldest = self.stored.get(&last).map_or(last, |run| run.start);
        let (mut first, mut had_deletion) = (last, false);
        loop {
            let (mut marks, mut mark, mut has_deletion) = (HashMap::new(), None, false);
            let is_of_database = self.find_record(size.start_of(first)..removal.end, |record| {
                marks.extend(shared_row(record, heap::IN_PLACE).map(|row| (row, record.lsn())));
                if let Some(row) = shared_row(record, heap::DELETE).filter(|_| record.xid() == xid) {
                    (has_deletion, mark) = (true, marks.get(&row).copied().or(mark));
                }
                (record.lsn() == removal.start).then(|| record.rmgr() == Rmgr::DATABASE)
            })?;
            // The mark is just before the deletion, but PostgreSQL makes none before 15.4.
            if mark.is_some() || had_deletion || first <= oldest || is_of_database != Some(true) {
                return Ok(mark.unwrap_or(removal.start));
            }
            (first, had_deletion) = (first.saturating_sub(last - first + 1).max(oldest), has_deletion);
        }
    }
}
