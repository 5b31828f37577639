//! The rows of the catalogs, in every database, as far as they are known at one point of the WAL.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use pgreel_datadir::Encoding;
use pgreel_datadir::page::Page;
use pgreel_wal::{Lsn, RelFile, Xid};
use serde::Serialize;

use super::heap::{self, ItemPointer, State};
use super::{Catalog, CatalogFiles, Row, files};

/// What is known of a relation's name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Name {
    pub schema: Option<String>,
    pub name: Option<String>,
    /// The relation's file number, or its OID if it has no file.
    pub number: u32,
}

impl Name {
    pub fn unknown(number: u32) -> Name {
        Name { schema: None, name: None, number }
    }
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
type Pages = BTreeMap<u32, BTreeMap<u16, Version>>;

#[derive(Clone, Default)]
pub struct Catalogs {
    pages: HashMap<FileId, Pages>,
    /// The catalogs that are not in the file named after their OID.
    moved: HashMap<(u32, Catalog), u32>,
    files: CatalogFiles,
}

impl Catalogs {
    /// Every file that a catalog was seen to be in.
    pub fn files(&self) -> &CatalogFiles {
        &self.files
    }

    /// The databases of which any relation is known.
    pub fn databases(&self) -> BTreeSet<u32> {
        self.pages.keys().map(|&(database, _)| database).filter(|&database| database != 0).collect()
    }

    /// Each row that is current, or may be. The database does not matter to a shared catalog.
    pub fn rows(&self, database: u32, catalog: Catalog) -> impl Iterator<Item = &Row> {
        self.current(database, catalog).map(|version| &version.row)
    }

    /// The row of `pg_class` that has this file.
    pub fn class_of(&self, rel: RelFile) -> Option<&Row> {
        self.find(rel.database, Catalog::Class, |row| row.file_number() == rel.number)
    }

    pub fn database_name(&self, oid: u32) -> Option<String> {
        Some(self.shared_text(self.find(0, Catalog::Database, |row| row.oid() == oid)?.name()?))
    }

    /// A name that belongs to no one database: that of a database, a tablespace or a restore point.
    pub fn shared_text(&self, name: &[u8]) -> String {
        Encoding::of_shared_name(name, self.rows(0, Catalog::Database).filter_map(Row::encoding)).decode(name)
    }

    /// Names rows of a database's `pg_class`. It remembers what it looks up, so keep it for many rows.
    pub fn namer(&self, database: u32) -> impl FnMut(&Row) -> Name {
        let encoding = self.find(0, Catalog::Database, |row| row.oid() == database).and_then(Row::encoding);
        let text = move |row: &Row| {
            let name = row.name()?;
            Some(encoding.map_or_else(|| self.shared_text(name), |encoding| encoding.decode(name)))
        };
        let mut schemas: HashMap<Option<u32>, Option<String>> = HashMap::new();
        move |row| {
            let oid = row.namespace();
            let look_up =
                || text(self.find(database, Catalog::Namespace, |schema| Some(schema.oid()) == oid)?);
            Name {
                schema: schemas.entry(oid).or_insert_with(look_up).clone(),
                name: text(row),
                number: row.file_number(),
            }
        }
    }

    /// The name of each file of a database.
    pub fn all_names(&self, database: u32) -> Vec<Name> {
        let mut by_file: HashMap<u32, Vec<&Version>> = HashMap::new();
        for version in self.current(database, Catalog::Class) {
            by_file.entry(version.row.file_number()).or_default().push(version);
        }
        by_file.values().filter_map(|versions| agreed(versions)).map(self.namer(database)).collect()
    }

    fn current(&self, database: u32, catalog: Catalog) -> impl Iterator<Item = &Version> {
        let pages = self.pages.get(&self.file_of(database, catalog)).into_iter().flat_map(Pages::values);
        pages
            .flat_map(BTreeMap::values)
            .filter(|version| matches!(version.state, State::Live | State::Doubtful))
    }

    /// The row that `test` picks, if every version that may be the current one has the same name.
    pub(super) fn find(&self, database: u32, catalog: Catalog, test: impl Fn(&Row) -> bool) -> Option<&Row> {
        agreed(&self.current(database, catalog).filter(|version| test(&version.row)).collect::<Vec<_>>())
    }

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
            self.pages.remove(&old);
            self.moved.insert((old.0, catalog), number);
            self.files.insert(number);
        }
    }

    pub(super) fn take_relation_map(&mut self, database: u32, map: &[u8]) {
        for (catalog, number) in files::mapped(map) {
            self.relocate(database, catalog, number);
        }
    }

    /// Goes by `pg_class` for the catalogs that no relation map names.
    pub(super) fn locate_unmapped(&mut self, database: u32) {
        for catalog in Catalog::ALL.into_iter().filter(|catalog| !catalog.is_mapped()) {
            let row = self.find(database, Catalog::Class, |row| row.oid() == catalog.oid());
            if let Some(number) = row.map(Row::file_number) {
                self.relocate(database, catalog, number);
            }
        }
    }

    pub(super) fn copy_database(&mut self, from: u32, to: u32) {
        for catalog in Catalog::ALL.into_iter().filter(|catalog| !catalog.is_shared()) {
            let file = self.file_of(from, catalog);
            self.relocate(to, catalog, file.1);
            self.pages.insert((to, file.1), self.pages.get(&file).cloned().unwrap_or_default());
        }
    }

    pub(super) fn forget_database(&mut self, database: u32) {
        self.pages.retain(|file, _| file.0 != database);
        self.moved.retain(|(of, _), _| *of != database);
    }

    /// Takes a whole page for the truth, but keeps what the WAL has told of the versions on it.
    pub(super) fn take_page(&mut self, file: FileId, number: u32, page: &Page) {
        let known = self.pages.entry(file).or_default().entry(number).or_default();
        let version = |(item, xmin, state, row)| {
            let before = known.get(&item).filter(|before| before.xmin == xmin);
            let state = match before {
                Some(before) if before.state != State::Doubtful && state != State::Dead => before.state,
                _ => state,
            };
            (item, Version { xmin, state, row, invalidated: before.and_then(|before| before.invalidated) })
        };
        *known = heap::tuples(page).map(version).collect();
    }

    pub(super) fn version(&mut self, file: FileId, (page, item): ItemPointer) -> Option<&mut Version> {
        self.pages.get_mut(&file)?.get_mut(&page)?.get_mut(&item)
    }

    pub(super) fn put(&mut self, file: FileId, (page, item): ItemPointer, version: Option<Version>) {
        let items = self.pages.entry(file).or_default().entry(page).or_default();
        match version {
            Some(version) => items.insert(item, version),
            None => items.remove(&item),
        };
    }
}

fn agreed<'a>(versions: &[&'a Version]) -> Option<&'a Row> {
    let live = &versions.iter().find(|version| version.state == State::Live)?.row;
    let is_alike =
        |other: &&Version| other.row.name() == live.name() && other.row.namespace() == live.namespace();
    versions.iter().all(is_alike).then_some(live)
}
