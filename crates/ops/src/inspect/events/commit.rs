//! The events that one committed transaction amounts to.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use pgreel_history::instant;
use pgreel_snapshot::catalog::{Catalog, Catalogs, Edit, Name, Row, holds_user_data};
use pgreel_wal::typed::xact::Outcome;
use pgreel_wal::{Lsn, Major, RelFile};

use super::census::RelationId;
use super::selection::Selection;
use super::{Event, EventKind};
use crate::inspect::outline::Rows;
use crate::inspect::rows::RowCounts;

/// What a transaction has done, beyond its edits to catalogs.
#[derive(Default)]
pub(super) struct TransactionState {
    pub counts: BTreeMap<RelFile, RowCounts>,
    /// Files are gone from these records on, whether or not a commit follows.
    pub dropped_databases: Vec<(Lsn, u32)>,
    pub dropped_tablespaces: Vec<(Lsn, u32)>,
    /// The named tables on which it took an exclusive lock.
    pub locked: BTreeSet<RelationId>,
    pub shortens_file: bool,
    pub moves_catalogs: bool,
}

impl TransactionState {
    /// A subtransaction cannot drop a database or a tablespace.
    pub fn absorb(&mut self, subtransaction: TransactionState) {
        for (rel, counts) in subtransaction.counts {
            *self.counts.entry(rel).or_default() += counts;
        }
        self.locked.extend(subtransaction.locked);
        self.moves_catalogs |= subtransaction.moves_catalogs;
    }
}

/// The table that each file holds, if it is a user's table, for as long as no catalog changes.
pub(super) type TableCache = HashMap<RelFile, Option<Name>>;

pub(super) struct Commit<'a> {
    pub lsn: Lsn,
    pub outcome: &'a Outcome<'a>,
    pub state: &'a TransactionState,
    pub edits: &'a [Edit],
    /// As they were before the transaction.
    pub catalogs: &'a Catalogs,
    pub major: Major,
    pub selection: &'a Selection,
}

/// The first and the last of a transaction's edits to one row of `pg_class`.
struct ClassChange<'a> {
    first: &'a Edit,
    last: &'a Edit,
}

/// What a transaction did to `pg_class`.
#[derive(Default)]
struct ClassChanges<'a> {
    by_relation: BTreeMap<RelationId, ClassChange<'a>>,
    /// By database and file number: the first row that has the file, and whether the transaction made the file.
    by_file: HashMap<(u32, u32), (&'a Row, bool)>,
}

impl<'a> ClassChanges<'a> {
    fn of(edits: &'a [Edit]) -> ClassChanges<'a> {
        let mut changes = ClassChanges::default();
        for edit in edits.iter().filter(|edit| edit.catalog == Catalog::Class) {
            let Some(row) = edit.old.as_ref().or(edit.new.as_ref()) else { continue };
            let change = changes.by_relation.entry((edit.database, row.oid()));
            change.or_insert(ClassChange { first: edit, last: edit }).last = edit;
            for (row, is_new) in [(&edit.old, false), (&edit.new, edit.is_insertion || edit.old.is_some())] {
                if let Some(row) = row {
                    changes.by_file.entry((edit.database, row.file_number())).or_insert((row, is_new));
                }
            }
        }
        changes
    }
}

impl Commit<'_> {
    pub fn events(&self, rows: Rows, cache: &mut TableCache) -> Vec<Event> {
        let changes = ClassChanges::of(self.edits);
        let of_tables = [self.changed_rows(rows, &changes, cache), self.changed_tables(rows, &changes)];
        let of_tables = of_tables
            .into_iter()
            .flatten()
            .map(|(database, kind)| self.event(self.lsn, Some(database), kind));
        of_tables.chain(self.dropped_databases()).chain(self.dropped_tablespaces()).collect()
    }

    fn event(&self, lsn: Lsn, database_oid: Option<u32>, kind: EventKind) -> Event {
        let database = database_oid.and_then(|oid| {
            self.former_name(Catalog::Database, oid).or_else(|| self.catalogs.database_name(oid))
        });
        let Outcome { time, xid, prepared, .. } = *self.outcome;
        Event { time: instant(time), xid: Some(xid), prepared, lsn, database, database_oid, kind }
    }

    fn changed_rows(
        &self,
        rows: Rows,
        changes: &ClassChanges,
        cache: &mut TableCache,
    ) -> Vec<(u32, EventKind)> {
        let least = if let Rows::AtLeast(least) = rows { least } else { 0 };
        if self.state.counts.values().map(RowCounts::changed).sum::<u64>() < least {
            return Vec::new();
        }
        let (mut found, mut total) = (Vec::new(), 0);
        for (&rel, counts) in &self.state.counts {
            let own = changes.by_file.get(&(rel.database, rel.number));
            let table = match own {
                Some(&(row, _)) => self.user_table(rel, Some(row)),
                None => cache
                    .entry(rel)
                    .or_insert_with(|| self.user_table(rel, self.catalogs.class_of(rel)))
                    .clone(),
            };
            let Some(table) = table else { continue };
            total += counts.changed();
            if counts.changed() > 0 {
                let (deleted, updated) = (counts.deleted, counts.updated);
                found.push((rel.database, EventKind::RowsChanged { table: table.clone(), deleted, updated }));
            }
            // What fills a new file is part of making or rewriting the table.
            if counts.inserted() > 0 && !own.is_some_and(|&(_, is_new)| is_new) {
                found.push((rel.database, EventKind::RowsInserted { table, inserted: counts.inserted() }));
            }
        }
        if total >= least { found } else { Vec::new() }
    }

    /// A TOAST table's rows are parts of values, and a rewritten catalog's are no user's. An unknown file may be a table.
    fn user_table(&self, rel: RelFile, row: Option<&Row>) -> Option<Name> {
        let Some(row) = row else { return Some(self.selection.name_of_file(rel.database, rel.number)) };
        let is_users = row.relation_kind(self.major).is_table() && holds_user_data(row.oid());
        is_users.then(|| self.catalogs.namer(rel.database)(row))
    }

    fn changed_tables(&self, rows: Rows, changes: &ClassChanges) -> Vec<(u32, EventKind)> {
        let mut found = Vec::new();
        for (&(database, oid), ClassChange { first, last }) in &changes.by_relation {
            let is_selected = |row: &&Row| {
                row.relation_kind(self.major).is_table()
                    && self.selection.has_file(database, row.file_number())
            };
            let Some(before) = first.old.as_ref().filter(is_selected) else { continue };
            let table = self.catalogs.namer(database)(before);
            let kind = match last.new.as_ref().filter(|after| after.file_number() != before.file_number()) {
                _ if last.is_removal => EventKind::TableDropped { table },
                None if rows == Rows::All => EventKind::TableAltered { table },
                None => continue,
                // A rewrite fills a table of its own making, and swaps files with it.
                Some(after)
                    if changes.by_file[&(database, after.file_number())].0.oid() != oid
                        || after.tablespace() != before.tablespace() =>
                {
                    EventKind::TableRewritten { table }
                }
                Some(_) => EventKind::TableTruncated { table },
            };
            found.push((database, kind));
        }
        // Most of `ALTER TABLE` leaves `pg_class` alone, but takes the lock. So does a `VACUUM` that shortens the file.
        if rows == Rows::All && self.outcome.invalidates && !self.state.shortens_file {
            for &(database, oid) in
                self.state.locked.iter().filter(|id| !changes.by_relation.contains_key(id))
            {
                let row = self.catalogs.rows(database, Catalog::Class).find(|row| row.oid() == oid);
                let table = row.map_or(Name::unknown(oid), self.catalogs.namer(database));
                found.push((database, EventKind::TableAltered { table }));
            }
        }
        for RelFile { database, number, .. } in self.outcome.dropped() {
            let is_explained = self.state.moves_catalogs || changes.by_file.contains_key(&(database, number));
            if !is_explained && self.selection.has_file(database, number) {
                found.push((
                    database,
                    EventKind::FileRemoved { table: self.selection.name_of_file(database, number) },
                ));
            }
        }
        found
    }

    fn dropped_databases(&self) -> Vec<Event> {
        // A move to another tablespace logs a drop too, but removes no row.
        if !self.edits.iter().any(|edit| edit.catalog == Catalog::Database && edit.is_removal) {
            return Vec::new();
        }
        let selected =
            self.state.dropped_databases.iter().filter(|&&(_, oid)| self.selection.touches_database(oid));
        let event = |&(lsn, oid): &(Lsn, u32)| {
            let invalidated = self.edit_of(Catalog::Database, oid).and_then(|edit| edit.invalidated);
            self.event(invalidated.unwrap_or(lsn), Some(oid), EventKind::DatabaseDropped)
        };
        selected.map(event).collect()
    }

    fn dropped_tablespaces(&self) -> Vec<Event> {
        let event = |&(lsn, oid): &(Lsn, u32)| {
            self.event(
                lsn,
                None,
                EventKind::TablespaceDropped { name: self.former_name(Catalog::Tablespace, oid), oid },
            )
        };
        self.state.dropped_tablespaces.iter().filter(|_| self.selection.is_everything()).map(event).collect()
    }

    fn edit_of(&self, catalog: Catalog, oid: u32) -> Option<&Edit> {
        let is_it =
            |edit: &&Edit| edit.catalog == catalog && edit.old.as_ref().is_some_and(|row| row.oid() == oid);
        self.edits.iter().find(is_it)
    }

    /// The name in a row of a shared catalog that the transaction changed.
    fn former_name(&self, catalog: Catalog, oid: u32) -> Option<String> {
        Some(self.catalogs.shared_text(self.edit_of(catalog, oid)?.old.as_ref()?.name()?))
    }
}
