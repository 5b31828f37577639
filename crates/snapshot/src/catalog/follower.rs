//! Keeping catalogs up to date with the WAL.

use std::collections::HashMap;

use pgreel_datadir::PAGE_SIZE;
use pgreel_wal::typed::database::{self, Database};
use pgreel_wal::typed::xact::Outcome;
use pgreel_wal::{Fork, Lsn, Record, Xid};

use super::catalogs::{FileId, Version};
use super::heap::{Change, ItemPointer, State};
use super::{Catalog, Catalogs, Row, files};

/// One row's change by a transaction. A side is absent if there is none, or if it is unknown.
pub struct Edit {
    pub database: u32,
    pub catalog: Catalog,
    pub old: Option<Row>,
    pub new: Option<Row>,
    pub is_insertion: bool,
    pub is_removal: bool,
    /// Where the old row was marked invalid.
    pub invalidated: Option<Lsn>,
    lsn: Lsn,
    file: FileId,
    old_item: Option<ItemPointer>,
    new_item: Option<ItemPointer>,
}

#[derive(Default)]
pub struct Follower {
    /// As the transactions that have ended left them.
    pub catalogs: Catalogs,
    edits: HashMap<Xid, Vec<Edit>>,
    /// Those that are being filled from a template, whose catalogs may have been rewritten.
    new_databases: Vec<u32>,
}

impl Follower {
    /// Takes in a record that [`CatalogFiles::concern`](super::CatalogFiles::concern).
    pub fn apply(&mut self, record: &Record) {
        if let Some((database, map)) = files::relation_map(record) {
            self.catalogs.take_relation_map(database, map);
        }
        match database::parse(record) {
            Ok(Some(Database::Copy { database, source_database, .. })) => {
                self.catalogs.copy_database(source_database, database)
            }
            Ok(Some(Database::Create { database, .. })) => {
                self.catalogs.forget_database(database);
                self.new_databases.push(database);
            }
            _ => {}
        }
        for block in record.blocks().filter(|block| block.fork == Fork::Main) {
            let mut page = [0; PAGE_SIZE];
            if block.image.is_some_and(|image| pgreel_redo::restore_image(&image, &mut page)) {
                self.catalogs.take_page((block.rel.database, block.rel.number), block.number, &page);
            }
        }
        if let (Some(change), Some(block)) = (Change::of(record), record.block(0)) {
            self.change(record, (block.rel.database, block.rel.number), &change, block.image.is_some());
        }
    }

    fn change(&mut self, record: &Record, file: FileId, change: &Change, has_image: bool) {
        let Some(catalog) = self.catalogs.catalog_in(file) else { return };
        let old = change.old.and_then(|item| self.catalogs.version(file, item));
        if change.is_in_place {
            if let Some(version) = old {
                if let Some(row) = change.row(None) {
                    version.row = row;
                }
                if catalog == Catalog::Database && version.row.is_invalid_database() {
                    version.invalidated.get_or_insert(record.lsn());
                }
            }
            return;
        }
        let invalidated = old.as_ref().and_then(|version| version.invalidated);
        let old = old.map(|version| version.row.clone());
        let mut new = None;
        if let Some(item) = change.new {
            new = match has_image {
                true => self.catalogs.version(file, item).map(|version| version.row.clone()),
                false => change.row(old.as_ref()),
            };
            let pending = |row| Version { xmin: record.xid(), state: State::Pending, row, invalidated: None };
            self.catalogs.put(file, item, new.clone().map(pending));
        }
        self.edits.entry(record.xid()).or_default().push(Edit {
            database: file.0,
            catalog,
            old,
            new,
            is_insertion: change.old.is_none(),
            is_removal: change.new.is_none(),
            invalidated,
            lsn: record.lsn(),
            file,
            old_item: change.old,
            new_item: change.new,
        });
    }

    /// A transaction's edits, in order. The catalogs do not show them until they are [settled](Self::settle).
    pub fn take_edits(&mut self, outcome: &Outcome) -> Vec<Edit> {
        let xids = outcome.subtransactions().chain([outcome.xid]);
        let mut edits: Vec<Edit> = xids.filter_map(|xid| self.edits.remove(&xid)).flatten().collect();
        edits.sort_by_key(|edit| edit.lsn);
        edits
    }

    pub fn settle(&mut self, edits: &[Edit], committed: bool) {
        let (of_old, of_new) =
            if committed { (State::Dead, State::Live) } else { (State::Live, State::Dead) };
        for edit in edits {
            for (item, state) in [(edit.old_item, of_old), (edit.new_item, of_new)] {
                // After an abort, a version that the transaction itself wrote and replaced stays dead.
                if let Some(version) = item.and_then(|item| self.catalogs.version(edit.file, item))
                    && version.state != State::Dead
                {
                    version.state = state;
                }
            }
            let Some(row) = edit.new.as_ref().filter(|_| committed) else { continue };
            match edit.catalog {
                Catalog::Class => {
                    if let Some(catalog) = Catalog::from_oid(row.oid()).filter(|catalog| !catalog.is_mapped())
                    {
                        self.catalogs.relocate(edit.database, catalog, row.file_number());
                    }
                }
                Catalog::Database if self.new_databases.contains(&row.oid()) => {
                    self.new_databases.retain(|&database| database != row.oid());
                    self.catalogs.locate_unmapped(row.oid());
                }
                _ => {}
            }
        }
    }
}
