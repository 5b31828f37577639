//! The rows of the four catalogs, in every database, as far as they are known at one point of the WAL.

use std::collections::HashMap;

use pgreel_datadir::page::Page;
use pgreel_wal::{Lsn, RelFile, Xid};
use serde::Serialize;

use super::row::{self, Catalog, Place, Row, State};

/// What is known of a relation's name. A part that cannot be known is absent, never guessed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Name {
    pub schema: Option<String>,
    pub name: Option<String>,
    /// The relation's file number, or its OID if it has no file.
    pub number: u32,
}

#[derive(Clone)]
pub(super) struct Version {
    pub xmin: Xid,
    pub state: State,
    pub row: Row,
    /// Where `DROP DATABASE` marked this row invalid.
    pub invalidated: Option<Lsn>,
}

/// A catalog's file: the database, or 0 if it is shared, and the file's number.
pub(super) type FileId = (u32, u32);
pub(super) type Pages = HashMap<u32, HashMap<u16, Version>>;

#[derive(Default)]
pub(in crate::inspect) struct Tables {
    files: HashMap<FileId, Pages>,
    /// The catalogs that are not in the file named after their OID.
    moved: HashMap<(u32, Catalog), u32>,
}

impl Tables {
    pub(super) fn file_of(&self, database: u32, catalog: Catalog) -> FileId {
        let database = if catalog.is_shared() { 0 } else { database };
        (database, self.moved.get(&(database, catalog)).copied().unwrap_or(catalog.oid()))
    }

    pub(super) fn catalog_in(&self, file: FileId) -> Option<Catalog> {
        Catalog::ALL.into_iter().find(|&catalog| self.file_of(file.0, catalog) == file)
    }

    pub(super) fn relocate(&mut self, database: u32, catalog: Catalog, number: u32) {
        let old = self.file_of(database, catalog);
        if old.1 != number {
            self.files.remove(&old);
            self.moved.insert((old.0, catalog), number);
        }
    }

    pub(super) fn copy_database(&mut self, from: u32, to: u32) {
        for catalog in [Catalog::Class, Catalog::Namespace] {
            let file = self.file_of(from, catalog);
            self.relocate(to, catalog, file.1);
            self.files.insert((to, file.1), self.files.get(&file).cloned().unwrap_or_default());
        }
    }

    pub(super) fn forget_database(&mut self, database: u32) {
        self.files.retain(|file, _| file.0 != database);
        self.moved.retain(|(of, _), _| *of != database);
    }

    /// Takes a whole page for the truth, but keeps what the WAL has told of the versions on it.
    pub(super) fn take_page(&mut self, file: FileId, number: u32, page: &Page) {
        let known = self.files.entry(file).or_default().entry(number).or_default();
        let version = |(item, xmin, state, row)| {
            let before = known.get(&item).filter(|before| before.xmin == xmin);
            let state = before
                .map(|before| before.state)
                .filter(|&before| before != State::Doubtful && state != State::Dead)
                .unwrap_or(state);
            (item, Version { xmin, state, row, invalidated: before.and_then(|before| before.invalidated) })
        };
        *known = row::tuples(page).map(version).collect();
    }

    pub(super) fn version(&mut self, file: FileId, (page, item): Place) -> Option<&mut Version> {
        self.files.get_mut(&file)?.get_mut(&page)?.get_mut(&item)
    }

    pub(super) fn put(&mut self, file: FileId, (page, item): Place, version: Option<Version>) {
        let items = self.files.entry(file).or_default().entry(page).or_default();
        match version {
            Some(version) => items.insert(item, version),
            None => items.remove(&item),
        };
    }

    fn current(&self, database: u32, catalog: Catalog) -> impl Iterator<Item = &Version> {
        let versions = self
            .files
            .get(&self.file_of(database, catalog))
            .into_iter()
            .flat_map(Pages::values)
            .flat_map(HashMap::values);
        versions.filter(|version| matches!(version.state, State::Live | State::Doubtful))
    }

    /// The row that `test` picks, if every version that may be the current one has the same name.
    pub(super) fn find(&self, database: u32, catalog: Catalog, test: impl Fn(&Row) -> bool) -> Option<&Row> {
        agreed(&self.current(database, catalog).filter(|version| test(&version.row)).collect::<Vec<_>>())
    }

    pub(in crate::inspect) fn name_of(&self, database: u32, catalog: Catalog, oid: u32) -> Option<String> {
        self.find(database, catalog, |row| row.oid() == oid)?.name()
    }

    /// The row of `pg_class` that has this file.
    pub(in crate::inspect) fn class_of(&self, rel: RelFile) -> Option<&Row> {
        self.find(rel.database, Catalog::Class, |row| file_number(row) == rel.number)
    }

    /// The name of each file of a database.
    pub(in crate::inspect) fn all_names(&self, database: u32) -> Vec<Name> {
        let mut by_file: HashMap<u32, Vec<&Version>> = HashMap::new();
        for version in self.current(database, Catalog::Class) {
            by_file.entry(file_number(&version.row)).or_default().push(version);
        }
        let mut schemas = HashMap::new();
        let rows = by_file.values().filter_map(|versions| agreed(versions));
        rows.map(|row| {
            name(row, |oid| {
                schemas.entry(oid).or_insert_with(|| self.name_of(database, Catalog::Namespace, oid)).clone()
            })
        })
        .collect()
    }

    pub(in crate::inspect) fn qualify(&self, database: u32, row: &Row) -> Name {
        name(row, |oid| self.name_of(database, Catalog::Namespace, oid))
    }
}

fn name(row: &Row, schema: impl FnOnce(u32) -> Option<String>) -> Name {
    Name {
        schema: row.class().and_then(|class| schema(class.namespace.get())),
        name: row.name(),
        number: file_number(row),
    }
}

/// A catalog whose file the relation map names has 0 here, and its first file is named after its OID.
pub(super) fn file_number(row: &Row) -> u32 {
    row.class().map(|class| class.file.get()).filter(|&file| file != 0).unwrap_or(row.oid())
}

fn agreed<'a>(versions: &[&'a Version]) -> Option<&'a Row> {
    let live = &versions.iter().find(|version| version.state == State::Live)?.row;
    let schema = |row: &Row| row.class().map(|class| class.namespace);
    versions
        .iter()
        .all(|other| other.row.name() == live.name() && schema(&other.row) == schema(live))
        .then_some(live)
}
