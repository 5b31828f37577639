//! `wal events`: the moments that an operator looks for.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::Result;
use pgreel_base::Progress;
use pgreel_history::instant;
use pgreel_repo::wal::NOTABLE_CHANGES;
use pgreel_wal::typed::database::{self, Database};
use pgreel_wal::typed::heap;
use pgreel_wal::typed::tablespace::{self, Tablespace};
use pgreel_wal::typed::xact::{self, Outcome};
use pgreel_wal::typed::xlog::{self, Xlog};
use pgreel_wal::{Lsn, Record, RelFile, Rmgr, Timestamp, Xid};
use serde::Serialize;

use super::Source;
use super::catalog::{Catalog, Edit, Follower, Name, Row};
use super::scan::Kept;

/// Lower numbers are the system's own.
const FIRST_USER_OID: u32 = 16384;

pub struct Query {
    /// A transaction that deletes or updates this many rows is an event.
    pub min_rows: u64,
    /// A name, with or without its schema.
    pub table: Option<String>,
    pub database: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum EventKind {
    TableDropped {
        table: Name,
    },
    TableTruncated {
        table: Name,
    },
    TableRewritten {
        table: Name,
    },
    /// One of the three above, or the same of an index. The catalog rows that would tell are not to be had.
    FileRemoved {
        table: Name,
    },
    RowsChanged {
        table: Name,
        deleted: u64,
        updated: u64,
    },
    DatabaseDropped,
    TablespaceDropped {
        name: Option<String>,
        oid: u32,
    },
    RestorePoint {
        name: String,
    },
    Promotion {
        timeline: pgreel_wal::Timeline,
    },
}

#[derive(Clone, Debug, Serialize)]
pub struct Event {
    pub time: jiff::Timestamp,
    pub xid: Option<Xid>,
    /// Recovery that stops just before this record has none of the event.
    pub lsn: Lsn,
    pub database: Option<String>,
    pub database_oid: Option<u32>,
    #[serde(flatten)]
    pub kind: EventKind,
}

impl EventKind {
    pub fn table(&self) -> Option<&Name> {
        use EventKind::*;
        match self {
            TableDropped { table }
            | TableTruncated { table }
            | TableRewritten { table }
            | FileRemoved { table }
            | RowsChanged { table, .. } => Some(table),
            _ => None,
        }
    }
}

impl Query {
    fn admits(&self, event: &Event) -> bool {
        let is_table = |wanted: &String| {
            let Some(Name { schema, name, number }) = event.kind.table() else { return false };
            let wanted_schema =
                name.as_ref().and_then(|name| wanted.strip_suffix(name.as_str())?.strip_suffix('.'));
            // A schema that is unknown may be the wanted one.
            name.as_ref() == Some(wanted)
                || wanted_schema.is_some_and(|wanted| schema.as_ref().is_none_or(|schema| schema == wanted))
                || number.to_string() == *wanted
        };
        let is_database = |wanted: &String| {
            event.database.as_ref() == Some(wanted)
                || event.database_oid.is_some_and(|oid| oid.to_string() == *wanted)
        };
        self.table.as_ref().is_none_or(is_table) && self.database.as_ref().is_none_or(is_database)
    }
}

/// Rows deleted and rows updated.
type Counts = BTreeMap<RelFile, [u64; 2]>;

/// A relation as it was before a transaction, if it existed, and the transaction's last edit of it.
type Fate<'a> = (Option<&'a Row>, Option<&'a Edit>);

#[derive(Default)]
struct Gathered {
    counts: HashMap<Xid, Counts>,
    kept: Vec<Kept>,
}

/// What a transaction has done, beyond its edits to catalogs.
#[derive(Default)]
struct Doings {
    counts: Counts,
    /// Files are gone from these records on, whether or not a commit follows.
    dropped_databases: Vec<(Lsn, u32)>,
    dropped_tablespaces: Vec<(Lsn, u32)>,

    moves_catalogs: bool,
}

struct Finder<'a> {
    source: &'a Source,
    query: &'a Query,
    follower: Follower<'a>,
    open: HashMap<Xid, Doings>,
    found: Vec<Event>,
}

/// The events in the source's range, in order.
pub fn events(source: &Source, query: &Query, progress: &dyn Progress) -> Result<Vec<Event>> {
    let mut spans = source.spans(source.names_begin())?;
    // Summaries tell only of larger transactions. One that an edge cuts has at least half of its changes on one side.
    if query.min_rows < 2 * u64::from(NOTABLE_CHANGES) {
        spans.wanted.extend(source.numbers_in_range());
        spans.wanted.sort_unstable();
        spans.wanted.dedup();
    }
    let (follower, files) = source.follow(&spans.with_relation_maps)?;
    let gather = |gathered: &mut Gathered, record: &Record| {
        let block = record.blocks().next();
        if files.concern(record, block.as_ref()) || is_milestone(record) {
            gathered.kept.push(Kept::new(record));
        } else if let Some((change, block)) =
            heap::changes_row(record).zip(block).filter(|(_, block)| block.rel.number >= FIRST_USER_OID)
        {
            gathered.counts.entry(record.xid()).or_default().entry(block.rel).or_default()
                [change as usize] += 1;
        }
    };

    let size = source.identity.segment_size.bytes();
    progress.begin("reading", spans.wanted.len() as u64 * size);
    let (mut finder, mut last) =
        (Finder { source, query, follower, open: HashMap::new(), found: Vec::new() }, None);
    source.scan(&spans.wanted, gather, |number, gathered| {
        if last.replace(number) != Some(number) {
            progress.advance(size);
            finder.follower.enter(number)?;
        }
        gathered
            .counts
            .into_iter()
            .for_each(|(xid, counts)| add(&mut finder.open.entry(xid).or_default().counts, counts));
        gathered.kept.iter().for_each(|kept| finder.take(&kept.record()));
        Ok(true)
    })?;
    Ok(finder.found)
}

fn is_milestone(record: &Record) -> bool {
    match record.rmgr() {
        Rmgr::XLOG => {
            matches!(record.kind(), xlog::RESTORE_POINT | xlog::END_OF_RECOVERY | xlog::CHECKPOINT_SHUTDOWN)
        }
        other => matches!(other, Rmgr::TRANSACTION | Rmgr::TABLESPACE),
    }
}

fn add(total: &mut Counts, more: Counts) {
    for (rel, [deleted, updated]) in more {
        let sum = total.entry(rel).or_default();
        *sum = [sum[0] + deleted, sum[1] + updated];
    }
}

impl Finder<'_> {
    fn take(&mut self, record: &Record) {
        if let Ok(Some(outcome)) = xact::parse(record, self.source.identity.major) {
            return self.end_transaction(record.lsn(), &outcome);
        }
        self.follower.apply(record);
        let lsn = record.lsn();
        match (database::parse(record), tablespace::parse(record)) {
            (Ok(Some(Database::Drop { database, .. })), _) => {
                self.doings(record).dropped_databases.push((lsn, database))
            }

            (_, Ok(Some(Tablespace::Drop { oid }))) => {
                self.doings(record).dropped_tablespaces.push((lsn, oid))
            }
            _ if record.rmgr() == Rmgr::RELMAP => self.doings(record).moves_catalogs = true,
            _ => {}
        }
        let (time, kind) = match xlog::parse(record) {
            Ok(Some(Xlog::RestorePoint { time, name })) => {
                (time, EventKind::RestorePoint { name: String::from_utf8_lossy(name).into_owned() })
            }
            Ok(Some(Xlog::EndOfRecovery { time, timeline, previous })) if timeline != previous => {
                (time, EventKind::Promotion { timeline })
            }
            Ok(Some(Xlog::Checkpoint { checkpoint, .. }))
                if checkpoint.timeline != checkpoint.previous_timeline =>
            {
                let timeline = pgreel_wal::Timeline(checkpoint.timeline.get());
                (
                    Timestamp::from_unix_micros(checkpoint.time.get().saturating_mul(1_000_000)),
                    EventKind::Promotion { timeline },
                )
            }
            _ => return,
        };
        self.emit(
            lsn,
            Event { time: instant(time), xid: None, lsn, database: None, database_oid: None, kind },
        );
    }

    fn doings(&mut self, record: &Record) -> &mut Doings {
        self.open.entry(record.xid()).or_default()
    }

    fn emit(&mut self, at: Lsn, event: Event) {
        if self.source.range.contains(&at) && self.query.admits(&event) {
            self.found.push(event);
        }
    }

    fn end_transaction(&mut self, commit: Lsn, outcome: &Outcome) {
        let mut doings = self.open.remove(&outcome.xid).unwrap_or_default();
        outcome
            .subtransactions()
            .filter_map(|xid| self.open.remove(&xid))
            .for_each(|sub| add(&mut doings.counts, sub.counts));
        let edits = self.follower.take_edits(outcome);
        if outcome.committed {
            let mut kinds: Vec<(Lsn, Option<u32>, EventKind)> = Vec::new();
            kinds.extend(
                self.changed_rows(&doings.counts, &edits)
                    .into_iter()
                    .map(|(database, kind)| (commit, Some(database), kind)),
            );
            kinds.extend(
                self.changed_tables(outcome, &edits, &doings)
                    .into_iter()
                    .map(|(database, kind)| (commit, Some(database), kind)),
            );
            let removed = |catalog, oid| {
                edits.iter().find(|edit| {
                    edit.catalog == catalog && edit.old.as_ref().is_some_and(|row| row.oid() == oid)
                })
            };
            // A move to another tablespace logs a drop too, but removes no row.
            for &(lsn, oid) in &doings.dropped_databases {
                let edit = removed(Catalog::Database, oid).filter(|edit| edit.is_removal);
                let has_removal =
                    edits.iter().any(|edit| edit.catalog == Catalog::Database && edit.is_removal);
                kinds.extend(has_removal.then_some((
                    edit.and_then(|edit| edit.invalidated).unwrap_or(lsn),
                    Some(oid),
                    EventKind::DatabaseDropped,
                )));
            }
            for &(lsn, oid) in &doings.dropped_tablespaces {
                let name = removed(Catalog::Tablespace, oid).and_then(|edit| edit.old.as_ref()?.name());
                kinds.push((lsn, None, EventKind::TablespaceDropped { name, oid }));
            }
            for (lsn, database_oid, kind) in kinds {
                let of_edit =
                    |oid| removed(Catalog::Database, oid).and_then(|edit| edit.old.as_ref()?.name());
                let database = database_oid.and_then(|oid| {
                    of_edit(oid).or_else(|| self.follower.tables.name_of(0, Catalog::Database, oid))
                });
                self.emit(
                    commit,
                    Event {
                        time: instant(outcome.time),
                        xid: Some(outcome.xid),
                        lsn,
                        database,
                        database_oid,
                        kind,
                    },
                );
            }
        }
        self.follower.settle(&edits, outcome.committed);
    }

    fn changed_rows(&self, counts: &Counts, edits: &[Edit]) -> Vec<(u32, EventKind)> {
        let total = |counts: &mut dyn Iterator<Item = &[u64; 2]>| counts.flatten().sum::<u64>();
        if total(&mut counts.values()) < self.query.min_rows {
            return Vec::new();
        }
        let (tables, major) = (&self.follower.tables, self.source.identity.major);
        let named = counts.iter().filter_map(|(&rel, counts)| {
            let rows = edits
                .iter()
                .filter(|edit| (edit.database, edit.catalog) == (rel.database, Catalog::Class))
                .flat_map(|edit| [&edit.old, &edit.new]);
            let own = rows.flatten().find(|row| row.class().is_some_and(|class| class.file == rel.number));
            // A TOAST table's rows are parts of values, and a rewritten catalog's are no user's.
            let table = match own.or_else(|| tables.class_of(rel)) {
                Some(row) => (row.is_table(major) && row.oid() >= FIRST_USER_OID)
                    .then(|| tables.qualify(rel.database, row))?,
                None => Name { number: rel.number, ..Name::default() },
            };
            Some((rel.database, table, counts))
        });
        let named: Vec<_> = named.collect();
        let is_many = total(&mut named.iter().map(|(.., counts)| *counts)) >= self.query.min_rows;
        let event = |(database, table, &[deleted, updated]): (u32, Name, &[u64; 2])| {
            (database, EventKind::RowsChanged { table, deleted, updated })
        };
        named.into_iter().filter(|_| is_many).map(event).collect()
    }

    fn changed_tables(&self, outcome: &Outcome, edits: &[Edit], doings: &Doings) -> Vec<(u32, EventKind)> {
        let edits = || edits.iter().filter(|edit| edit.catalog == Catalog::Class);
        let file = |row: &Row| row.class().map_or(0, |class| class.file.get());
        let mut relations: BTreeMap<(u32, u32), Fate> = BTreeMap::new();
        let mut owners: HashMap<u32, u32> = HashMap::new();
        for edit in edits() {
            let Some(row) = edit.old.as_ref().or(edit.new.as_ref()) else { continue };
            relations.entry((edit.database, row.oid())).or_insert((edit.old.as_ref(), None)).1 = Some(edit);
            for row in edit.old.iter().chain(&edit.new) {
                owners.entry(file(row)).or_insert(row.oid());
            }
        }

        let mut found = Vec::new();
        for (&(database, oid), &(before, last)) in &relations {
            let (Some(before), Some(last)) =
                (before.filter(|row| row.is_table(self.source.identity.major)), last)
            else {
                continue;
            };
            let table = || self.follower.tables.qualify(database, before);
            let tablespace = |row: &Row| row.class().map(|class| class.tablespace);
            let kind = match &last.new {
                _ if last.is_removal => EventKind::TableDropped { table: table() },
                Some(after) if file(after) == file(before) => continue,
                // A rewrite fills a table of its own making, and swaps files with it.
                Some(after) if owners[&file(after)] != oid || tablespace(after) != tablespace(before) => {
                    EventKind::TableRewritten { table: table() }
                }
                Some(_) => EventKind::TableTruncated { table: table() },
                None => continue,
            };
            found.push((database, kind));
        }
        let explained: HashSet<&u32> = owners.keys().collect();
        let unexplained =
            outcome.dropped().filter(|rel| !explained.contains(&rel.number) && !doings.moves_catalogs);
        found.extend(unexplained.map(|rel| {
            (rel.database, EventKind::FileRemoved { table: Name { number: rel.number, ..Name::default() } })
        }));
        found
    }
}
