//! Names for the numbers in WAL. They start from a backup's catalogs, and follow the changes to them.

mod row;
mod tables;

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use pgreel_datadir::{PAGE_SIZE, RelationPath};
use pgreel_repo::backup::{BackupInfo, Node};
use pgreel_wal::typed::database::{self, Database};
use pgreel_wal::typed::xact::Outcome;
use pgreel_wal::{Fork, Lsn, Record, Rmgr, Xid};
use zerocopy::FromBytes;
use zerocopy::little_endian::U32;

pub(super) use row::{Catalog, Row};
pub use tables::Name;
pub(super) use tables::Tables;

use super::Source;
use super::source::Place;
use pgreel_snapshot::Snapshot;
use row::{Change, State};
use tables::{FileId, Version};

/// One row's change by a transaction. A side is absent if there is none, or if it is unknown.
pub(super) struct Edit {
    pub lsn: Lsn,
    pub database: u32,
    pub catalog: Catalog,
    pub old: Option<Row>,
    pub new: Option<Row>,
    pub is_removal: bool,
    /// Where the old row was marked invalid.
    pub invalidated: Option<Lsn>,
    file: FileId,
    places: [Option<row::Place>; 2],
}

/// The numbers that a catalog's file has at any time in any database. It tells threads which records to keep.
pub(super) struct Files(HashSet<u32>);

impl Files {
    #[inline]
    pub(super) fn concern(&self, record: &Record, first_block: Option<&pgreel_wal::Block>) -> bool {
        match record.rmgr() {
            Rmgr::RELMAP | Rmgr::DATABASE => true,
            Rmgr::HEAP | Rmgr::HEAP2 | Rmgr::XLOG => first_block.is_some_and(|block| {
                let number = block.rel.number;
                if self.0.is_empty() || number < 16384 {
                    Catalog::ALL.iter().any(|catalog| catalog.oid() == number)
                } else {
                    self.0.contains(&number)
                }
            }),
            _ => false,
        }
    }
}

pub(super) struct Follower<'a> {
    source: &'a Source,
    pub tables: Tables,
    edits: HashMap<Xid, Vec<Edit>>,
    /// The backups that lie ahead, of which the first sound one is loaded if nothing is known when the WAL gets there.
    ahead: &'a [BackupInfo],
    is_grounded: bool,
    /// The index in the source of the last segment that was entered.
    entered: Option<usize>,
}

impl Source {
    /// Where names must be followed from to be known in the range: the start of the last backup before it.
    pub(super) fn names_begin(&self) -> Lsn {
        self.backups
            .iter()
            .rfind(|backup| backup.start_lsn <= self.range.start)
            .map_or(self.range.start, |backup| backup.start_lsn)
    }

    /// `with_maps` are the segments in which a catalog may move.
    pub(super) fn follow(&self, with_maps: &[u64]) -> Result<(Follower<'_>, Files)> {
        let ahead =
            &self.backups[self.backups.partition_point(|backup| backup.start_lsn < self.names_begin())..];
        let mut files = HashSet::new();
        let note = |found: &mut Vec<u32>, record: &Record| {
            found.extend(relation_map(record).into_iter().flat_map(|(_, moved)| moved).map(|(_, file)| file))
        };
        self.scan(with_maps, note, |_, found| Ok((files.extend(found), true).1))?;
        // A catalog may have moved in a gap, so each run of segments needs a backup of its own.
        let mut seeded = None;
        for backup in ahead {
            let number = self.identity.segment_size.number_of(backup.start_lsn);
            let Ok(index) = self.numbers.binary_search(&number) else { continue };
            let run = Some(number - index as u64);
            if run != seeded {
                match self.load(backup, &mut Tables::default(), |file| (files.insert(file), false).1) {
                    Ok(()) => seeded = run,
                    // The follower says so, if it comes to need this backup.
                    Err(error) if crate::describe(&error).is_loss() => {}
                    Err(error) => return Err(error),
                }
            }
        }
        files.retain(|&number| number >= 16384);
        Ok((
            Follower {
                source: self,
                tables: Tables::default(),
                edits: HashMap::new(),
                ahead,
                is_grounded: false,
                entered: None,
            },
            Files(files),
        ))
    }

    /// Reads a backup's catalogs, as far as `wanted` says so of a file's number.
    fn load(
        &self,
        backup: &BackupInfo,
        tables: &mut Tables,
        mut wanted: impl FnMut(u32) -> bool,
    ) -> Result<()> {
        let Place::Archive(route) = &self.place else { return Ok(()) };
        let base = Snapshot::open(&route.cluster, &backup.id)?;
        let read = |path: &str| match base.manifest.entry(path.as_bytes()).map(|entry| &entry.node) {
            Some(Node::File { size, map }) if *size <= 1 << 30 => base.pages.file(map, *size).map(Some),
            _ => Ok(None),
        };
        let paths = base.manifest.entries.iter().filter_map(|entry| str::from_utf8(&entry.path).ok());
        for folder in paths.filter_map(|path| path.strip_suffix("pg_filenode.map")) {
            let Some(sample) = RelationPath::parse(&format!("{folder}1"), base.control.layout()) else {
                continue;
            };
            let database = sample.rel.database;
            for (catalog, number) in mapped(&read(&format!("{folder}pg_filenode.map"))?.unwrap_or_default()) {
                tables.relocate(database, catalog, number);
            }
            for catalog in Catalog::ALL.into_iter().filter(|catalog| catalog.is_shared() == (database == 0)) {
                if catalog == Catalog::Namespace
                    && let Some(number) = tables
                        .find(database, Catalog::Class, |row| row.oid() == catalog.oid())
                        .map(tables::file_number)
                {
                    tables.relocate(database, catalog, number);
                }
                let file = tables.file_of(database, catalog);
                let content = if wanted(file.1) { read(&format!("{folder}{}", file.1))? } else { None };
                (0..)
                    .zip(content.unwrap_or_default().as_chunks().0)
                    .for_each(|(number, page)| tables.take_page(file, number, page));
            }
        }
        Ok(())
    }
}

impl Follower<'_> {
    /// Call it before each segment's records.
    pub(super) fn enter(&mut self, number: u64) -> Result<()> {
        let (numbers, size) = (&self.source.numbers, self.source.identity.segment_size);
        let index = numbers.partition_point(|&other| other < number);
        let last = self.entered.replace(index).unwrap_or(index);
        // Whatever happened in a gap is unknown, so nothing from before it can be trusted.
        if let Some(gap) = (last..index).rfind(|&index| numbers[index] + 1 != numbers[index + 1]) {
            (self.tables, self.is_grounded) = (Tables::default(), false);
            self.edits.clear();
            self.ahead = &self.ahead
                [self.ahead.partition_point(|backup| size.number_of(backup.start_lsn) <= numbers[gap])..];
        }
        let passed = self.ahead.partition_point(|backup| size.number_of(backup.start_lsn) <= number);
        // Between that backup and here, no segment changed a catalog, or it would have been entered.
        let is_unbroken = |backup: &&BackupInfo| {
            let first = size.number_of(backup.start_lsn);
            index.checked_sub((number - first) as usize).is_some_and(|index| numbers[index] == first)
        };
        let mut candidates = self.ahead[..passed].iter().filter(is_unbroken);
        while !self.is_grounded
            && let Some(backup) = candidates.next()
        {
            let mut tables = Tables::default();
            match self.source.load(backup, &mut tables, |_| true) {
                Ok(()) => (self.tables, self.is_grounded) = (tables, true),
                Err(error) if crate::describe(&error).is_loss() => {
                    tracing::warn!("no names are taken from backup {}: {error}", backup.id)
                }
                Err(error) => return Err(error),
            }
        }
        self.ahead = &self.ahead[passed..];
        Ok(())
    }

    /// Takes in a record that [`Files::concern`].
    pub(super) fn apply(&mut self, record: &Record) {
        if let Some((database, moved)) = relation_map(record) {
            moved.into_iter().for_each(|(catalog, number)| self.tables.relocate(database, catalog, number));
        }
        match database::parse(record) {
            Ok(Some(Database::Copy { database, source_database, .. })) => {
                self.tables.copy_database(source_database, database)
            }
            Ok(Some(Database::Create { database, .. })) => self.tables.forget_database(database),
            _ => {}
        }
        for block in record.blocks().filter(|block| block.fork == Fork::Main) {
            let mut page = [0; PAGE_SIZE];
            if block.image.is_some_and(|image| pgreel_redo::restore_image(&image, &mut page)) {
                self.tables.take_page((block.rel.database, block.rel.number), block.number, &page);
            }
        }
        if let (Some(change), Some(block)) = (Change::of(record), record.block(0)) {
            self.change(record, (block.rel.database, block.rel.number), &change, block.image.is_some());
        }
    }

    fn change(&mut self, record: &Record, file: FileId, change: &Change, has_image: bool) {
        let Some(catalog) = self.tables.catalog_in(file) else { return };
        let old = change.old.and_then(|place| self.tables.version(file, place));
        if change.is_in_place {
            if let Some(version) = old {
                version.row = change.row(None).unwrap_or(version.row.clone());
                if catalog == Catalog::Database && version.row.is_invalid_database() {
                    version.invalidated.get_or_insert(record.lsn());
                }
            }
            return;
        }
        let (old, invalidated) =
            old.map_or((None, None), |version| (Some(version.row.clone()), version.invalidated));
        let new = change.new.and_then(|place| {
            let row = if has_image {
                self.tables.version(file, place).map(|version| version.row.clone())
            } else {
                change.row(old.as_ref())
            };
            let version = row.clone().map(|row| Version {
                xmin: record.xid(),
                state: State::Pending,
                row,
                invalidated: None,
            });
            self.tables.put(file, place, version);
            row
        });
        let (lsn, is_removal, places) = (record.lsn(), change.new.is_none(), [change.old, change.new]);
        self.edits.entry(record.xid()).or_default().push(Edit {
            lsn,
            database: file.0,
            catalog,
            old,
            new,
            is_removal,
            invalidated,
            file,
            places,
        });
    }

    /// A transaction's edits, in order. The tables do not show them until they are [settled](Self::settle).
    pub(super) fn take_edits(&mut self, outcome: &Outcome) -> Vec<Edit> {
        let xids = outcome.subtransactions().chain([outcome.xid]);
        let mut edits: Vec<Edit> = xids.filter_map(|xid| self.edits.remove(&xid)).flatten().collect();
        edits.sort_by_key(|edit| edit.lsn);
        edits
    }

    pub(super) fn settle(&mut self, edits: &[Edit], committed: bool) {
        for edit in edits {
            let states = if committed { [State::Dead, State::Live] } else { [State::Live, State::Dead] };
            for (place, state) in edit.places.into_iter().zip(states) {
                // After an abort, a version that the transaction itself wrote and replaced stays dead.
                if let Some(version) = place
                    .and_then(|place| self.tables.version(edit.file, place))
                    .filter(|version| version.state != State::Dead)
                {
                    version.state = state;
                }
            }
            if let Some(row) = edit.new.as_ref().filter(|row| {
                committed && edit.catalog == Catalog::Class && row.oid() == Catalog::Namespace.oid()
            }) {
                self.tables.relocate(edit.database, Catalog::Namespace, tables::file_number(row));
            }
        }
    }
}

/// The database of a record that writes a relation map, and where that puts our catalogs.
fn relation_map(record: &Record) -> Option<(u32, Vec<(Catalog, u32)>)> {
    let ([database, _tablespace, _len], content) =
        <[U32; 3]>::ref_from_prefix(record.main_data()).ok().filter(|_| record.rmgr() == Rmgr::RELMAP)?;
    Some((database.get(), mapped(content)))
}

/// A map is a magic number and a count, then pairs of an OID and a file number.
fn mapped(content: &[u8]) -> Vec<(Catalog, u32)> {
    let Ok(([_, count], rest)) = <[U32; 2]>::ref_from_prefix(content) else { return Vec::new() };
    let pairs = <[[U32; 2]]>::ref_from_prefix_with_elems(rest, count.get() as usize)
        .map_or(&[][..], |(pairs, _)| pairs);
    let ours = |[oid, file]: &[U32; 2]| {
        Some((Catalog::ALL.into_iter().find(|catalog| *oid == catalog.oid())?, file.get()))
    };
    pairs.iter().filter_map(ours).collect()
}
