//! Following transactions through the WAL, to their ends.

use std::collections::BTreeSet;

use pgreel_base::{Progress, Result};
use pgreel_history::{OwnedRecord, instant};
use pgreel_snapshot::catalog::{Catalogs, holds_user_data};
use pgreel_wal::typed::database::{self, Database};
use pgreel_wal::typed::storage::{self, Storage};
use pgreel_wal::typed::tablespace::{self, Tablespace};
use pgreel_wal::typed::xlog::{self, Xlog};
use pgreel_wal::{Record, RelFile, Rmgr, Timeline, Timestamp, Xid};
use rustc_hash::FxHashMap;
use zerocopy::FromBytes;
use zerocopy::little_endian::U32;

use super::commit::{Commit, TableCache, TransactionState};
use super::selection::Selection;
use super::{Event, EventKind};
use crate::inspect::Source;
use crate::inspect::names::Names;
use crate::inspect::outline::Rows;
use crate::inspect::rows::{RowAction, RowCounts};

/// Of `Standby`: exclusive locks on relations.
const LOCK: u8 = 0x00;

/// What a thread makes of one segment.
#[derive(Default)]
struct Gathered {
    counts: FxHashMap<(Xid, RelFile), RowCounts>,
    records: Vec<OwnedRecord>,
}

struct Finder<'a> {
    source: &'a Source,
    selection: &'a Selection,
    rows: Rows,
    open: FxHashMap<Xid, TransactionState>,
    tables: TableCache,
    found: Vec<Event>,
}

/// The events in these segments, in order.
pub(super) fn find(
    source: &Source,
    selection: &Selection,
    rows: Rows,
    names: &mut Names,
    numbers: &BTreeSet<u64>,
    progress: &dyn Progress,
) -> Result<Vec<Event>> {
    let for_names = names.records();
    let gather = |gathered: &mut Gathered, record: &Record| {
        let block = record.blocks().next();
        if is_milestone(record) || for_names.include(record, block.as_ref()) {
            gathered.records.push(OwnedRecord::new(record));
        } else if let Some(action) = RowAction::of_kind(record.rmgr(), record.kind())
            && (action != RowAction::Insert || rows == Rows::All)
            && let Some(rel) = block.map(|block| block.rel)
            && holds_user_data(rel.number)
            && selection.has_file(rel.database, rel.number)
        {
            gathered.counts.entry((record.xid(), rel)).or_default().count(action, record);
        }
    };
    let mut finder = Finder {
        source,
        selection,
        rows,
        open: FxHashMap::default(),
        tables: TableCache::default(),
        found: Vec::new(),
    };
    names.scan(numbers, progress, gather, |names, _, gathered| {
        // The catalogs may have been replaced.
        finder.tables.clear();
        for ((xid, rel), counts) in gathered.counts {
            *finder.open.entry(xid).or_default().counts.entry(rel).or_default() += counts;
        }
        for record in &gathered.records {
            finder.take(names, &record.record());
        }
    })?;
    Ok(finder.found)
}

#[inline]
fn is_milestone(record: &Record) -> bool {
    match record.rmgr() {
        Rmgr::XLOG => {
            matches!(record.kind(), xlog::RESTORE_POINT | xlog::END_OF_RECOVERY | xlog::CHECKPOINT_SHUTDOWN)
        }
        Rmgr::STANDBY => record.kind() == LOCK,
        Rmgr::STORAGE => record.kind() == storage::TRUNCATE,
        Rmgr::TRANSACTION | Rmgr::TABLESPACE => true,
        _ => false,
    }
}

impl Finder<'_> {
    fn take(&mut self, names: &mut Names, record: &Record) {
        let Some((outcome, edits)) = names.take(record) else {
            if record.blocks().next().is_some() {
                self.tables.clear();
            }
            self.note_step(record);
            self.note_cluster_event(names.catalogs(), record);
            return;
        };
        let mut state = self.open.remove(&outcome.xid).unwrap_or_default();
        for subtransaction in outcome.subtransactions().filter_map(|xid| self.open.remove(&xid)) {
            state.absorb(subtransaction);
        }
        if outcome.committed && self.source.range.contains(&record.lsn()) {
            let commit = Commit {
                lsn: record.lsn(),
                outcome: &outcome,
                state: &state,
                edits: &edits,
                catalogs: names.catalogs(),
                major: self.source.identity.major,
                selection: self.selection,
            };
            self.found.extend(commit.events(self.rows, &mut self.tables));
        }
        if !edits.is_empty() {
            self.tables.clear();
            names.follower.settle(&edits, outcome.committed);
        }
    }

    /// Remembers what a transaction does besides changing rows.
    fn note_step(&mut self, record: &Record) {
        let (xid, lsn) = (record.xid(), record.lsn());
        if let Ok(Some(Database::Drop { database, .. })) = database::parse(record) {
            self.open.entry(xid).or_default().dropped_databases.push((lsn, database));
        } else if let Ok(Some(Tablespace::Drop { oid })) = tablespace::parse(record) {
            self.open.entry(xid).or_default().dropped_tablespaces.push((lsn, oid));
        } else if let Ok(Some(Storage::Truncate { .. })) = storage::parse(record) {
            self.open.entry(xid).or_default().shortens_file = true;
        } else if record.rmgr() == Rmgr::RELMAP {
            self.open.entry(xid).or_default().moves_catalogs = true;
        } else if record.rmgr() == Rmgr::STANDBY {
            // A count, and then a transaction, a database and a relation for each lock.
            let locks =
                record.main_data().get(4..).and_then(|locks| <[[U32; 3]]>::ref_from_bytes(locks).ok());
            for [holder, database, oid] in locks.unwrap_or_default().iter().map(|lock| lock.map(U32::get)) {
                if self.selection.names_table((database, oid)) {
                    self.open.entry(Xid(holder)).or_default().locked.insert((database, oid));
                }
            }
        }
    }

    fn note_cluster_event(&mut self, catalogs: &Catalogs, record: &Record) {
        let (time, kind) = match xlog::parse(record).map(|parsed| parsed.map(Xlog::widen)) {
            Ok(Some(Xlog::RestorePoint { time, name })) => {
                (time, EventKind::RestorePoint { name: catalogs.shared_text(name) })
            }
            Ok(Some(Xlog::EndOfRecovery { time, timeline, previous })) if timeline != previous => {
                (time, EventKind::Promotion { timeline })
            }
            Ok(Some(Xlog::FullCheckpoint { checkpoint, .. }))
                if checkpoint.timeline != checkpoint.previous_timeline =>
            {
                let time = Timestamp::from_unix_micros(checkpoint.time.get().saturating_mul(1_000_000));
                (time, EventKind::Promotion { timeline: Timeline(checkpoint.timeline.get()) })
            }
            _ => return,
        };
        let (time, lsn) = (instant(time), record.lsn());
        if self.selection.is_everything()
            && self.source.range.contains(&lsn)
            && self.source.times.contains(&time)
        {
            self.found.push(Event {
                time,
                xid: None,
                prepared: false,
                lsn,
                database: None,
                database_oid: None,
                kind,
            });
        }
    }
}
