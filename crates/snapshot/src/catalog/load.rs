//! A backup's catalogs.

use pgreel_base::Result;
use pgreel_datadir::RelationPath;
use pgreel_repo::backup::Node;

use pgreel_wal::Xid;

use super::{Catalog, Catalogs, Row, heap};
use crate::Snapshot;

const RELATION_MAP: &str = "pg_filenode.map";
/// A larger relation goes on in further files.
const FILE_SIZE: u64 = 1 << 30;

impl Catalogs {
    /// They are right once a [`Follower`](super::Follower) has been shown the WAL from the backup's start on.
    pub fn read(backup: &Snapshot) -> Result<Catalogs> {
        let mut catalogs = Catalogs::default();
        let paths = backup.manifest.entries.iter().filter_map(|entry| str::from_utf8(&entry.path).ok());
        for folder in paths.filter_map(|path| path.strip_suffix(RELATION_MAP)) {
            if let Some(sample) = RelationPath::parse(&format!("{folder}1"), backup.control.layout()) {
                catalogs.load(folder, sample.rel.database, |path| backup.small_file(path))?;
            }
        }
        Ok(catalogs)
    }

    /// Only those that all databases share. `read` gives the content of a file by its path in the data directory.
    pub fn read_shared<E>(read: impl Fn(&str) -> Result<Vec<u8>, E>) -> Result<Catalogs, E> {
        let mut catalogs = Catalogs::default();
        catalogs.load("global/", 0, read).map(|()| catalogs)
    }

    /// The rows of `pg_database` in a directory that needs no recovery, where `pg_xact` settles every doubt.
    pub fn databases_at_rest<E>(read: impl Fn(&str) -> Result<Vec<u8>, E>) -> Result<Vec<Row>, E> {
        const FIRST_NORMAL: u32 = 3;
        const PER_FILE: u32 = 1 << 20;
        const COMMITTED: u8 = 1;
        let has_committed = |Xid(xid)| {
            if xid < FIRST_NORMAL {
                return Ok(xid != 0);
            }
            let statuses = read(&format!("pg_xact/{:04X}", xid / PER_FILE))?;
            Ok(statuses
                .get((xid % PER_FILE / 4) as usize)
                .is_some_and(|byte| byte >> (xid % 4 * 2) & 3 == COMMITTED))
        };
        let mut catalogs = Catalogs::default();
        catalogs.take_relation_map(0, &read(&format!("global/{RELATION_MAP}"))?);
        let content = read(&format!("global/{}", catalogs.file_of(0, Catalog::Database).1))?;
        let pages = content.as_chunks().0.iter().map(|page| heap::visible(page, has_committed));
        Ok(pages.collect::<Result<Vec<_>, E>>()?.into_iter().flatten().collect())
    }

    fn load<E>(
        &mut self,
        folder: &str,
        database: u32,
        read: impl Fn(&str) -> Result<Vec<u8>, E>,
    ) -> Result<(), E> {
        self.take_relation_map(database, &read(&format!("{folder}{RELATION_MAP}"))?);
        for catalog in Catalog::ALL.into_iter().filter(|catalog| catalog.is_shared() == (database == 0)) {
            let file = self.file_of(database, catalog);
            let content = read(&format!("{folder}{}", file.1))?;
            for (number, page) in (0..).zip(content.as_chunks().0) {
                self.take_page(file, number, page);
            }
            if catalog == Catalog::Class {
                self.locate_unmapped(database);
            }
        }
        Ok(())
    }
}

impl Snapshot {
    /// The content of a file, or nothing if it is absent.
    pub fn small_file(&self, path: &str) -> Result<Vec<u8>> {
        match self.manifest.entry(path.as_bytes()).map(|entry| &entry.node) {
            Some(&Node::File { size: size @ ..=FILE_SIZE, ref map }) => self.pages.file(map, size),
            _ => Ok(Vec::new()),
        }
    }
}
