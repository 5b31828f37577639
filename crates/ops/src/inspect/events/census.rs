//! Every table and database that exists at some time in the range, under each name that it has there.

use std::collections::{BTreeMap, BTreeSet};

use pgreel_base::{Progress, Result};
use pgreel_snapshot::catalog::{Catalog, Catalogs, Name, RelationKind, Row};
use pgreel_wal::Major;

use crate::inspect::Source;
use crate::inspect::names::Names;

/// The OIDs of a database and of a relation in it.
pub(super) type RelationId = (u32, u32);

pub(super) struct Relation {
    pub kind: RelationKind,
    /// With each file that it had. The latest is last.
    pub names: Vec<Name>,
}

#[derive(Default)]
pub(super) struct Census {
    /// The latest name is last.
    pub databases: BTreeMap<u32, Vec<String>>,
    pub relations: BTreeMap<RelationId, Relation>,
    /// The OIDs of each table's partitions and children.
    pub children: BTreeMap<RelationId, BTreeSet<u32>>,
    /// Whether a backup's catalogs stand behind it, so that what it lacks does not exist.
    pub is_complete: bool,
}

impl Census {
    /// `numbers` are the segments with catalog changes.
    pub fn take(
        source: &Source,
        names: &mut Names,
        numbers: &BTreeSet<u64>,
        progress: &dyn Progress,
    ) -> Result<Census> {
        let (major, size) = (source.identity.major, source.identity.segment_size);
        let mut census = Census::default();
        // The catalogs are gone through in full once the range begins, and again whenever they have begun anew.
        let mut counted = None;
        let mut catch_up = |census: &mut Census, names: &Names| {
            if counted.replace(names.restarts) != Some(names.restarts) {
                census.add_all(names.catalogs(), major);
            }
        };
        // A backup is loaded only when a segment after it is read.
        let numbers = numbers.iter().copied().chain(source.ends_of_runs()).collect();
        names.scan_catalogs(&numbers, progress, |names, number, records| {
            for record in &records {
                let record = record.record();
                let Some((outcome, edits)) = names.take(&record) else { continue };
                if !outcome.committed || record.lsn() < source.range.start {
                    names.follower.settle(&edits, outcome.committed);
                    continue;
                }
                catch_up(&mut census, names);
                for edit in &edits {
                    census.add(names.catalogs(), major, edit.database, edit.catalog, edit.old.iter());
                }
                names.follower.settle(&edits, true);
                for edit in &edits {
                    census.add(names.catalogs(), major, edit.database, edit.catalog, edit.new.iter());
                }
            }
            if size.start_of(number + 1) > source.range.start {
                catch_up(&mut census, names);
            }
        })?;
        // Page images may have shown more since.
        census.add_all(names.catalogs(), major);
        census.is_complete = names.are_complete;
        Ok(census)
    }

    pub fn database_name(&self, oid: u32) -> Option<&str> {
        self.databases.get(&oid)?.last().map(String::as_str)
    }

    fn add_all(&mut self, catalogs: &Catalogs, major: Major) {
        self.add(catalogs, major, 0, Catalog::Database, catalogs.rows(0, Catalog::Database));
        for database in catalogs.databases() {
            for catalog in [Catalog::Class, Catalog::Inherits] {
                self.add(catalogs, major, database, catalog, catalogs.rows(database, catalog));
            }
        }
    }

    fn add<'r>(
        &mut self,
        catalogs: &Catalogs,
        major: Major,
        database: u32,
        catalog: Catalog,
        rows: impl Iterator<Item = &'r Row>,
    ) {
        match catalog {
            Catalog::Class => {
                let mut name_of = catalogs.namer(database);
                for row in rows {
                    let kind = row.relation_kind(major);
                    if kind != RelationKind::Temporary {
                        let relation = self.relations.entry((database, row.oid()));
                        let relation = relation.or_insert(Relation { kind, names: Vec::new() });
                        relation.kind = kind;
                        make_last(&mut relation.names, name_of(row));
                    }
                }
            }
            Catalog::Inherits => {
                for (parent, child) in rows.filter_map(Row::parent_and_child) {
                    self.children.entry((database, parent)).or_default().insert(child);
                }
            }
            Catalog::Database => {
                for (oid, name) in rows.filter_map(|row| Some((row.oid(), row.name()?))) {
                    make_last(self.databases.entry(oid).or_default(), catalogs.shared_text(name));
                }
            }
            Catalog::Namespace | Catalog::Tablespace => {}
        }
    }
}

fn make_last<T: PartialEq>(list: &mut Vec<T>, item: T) {
    list.retain(|other| *other != item);
    list.push(item);
}
