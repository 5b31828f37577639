//! Who can log in, and where, read from the shared catalogs before any server runs.

use pgreel_datadir::page::{self, Page};
use pgreel_wal::Xid;

use super::Row;
use super::files::pairs;
use super::heap::{edit_rows, visible};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoginCatalog {
    Roles = 1260,
    Databases = 1262,
}

impl LoginCatalog {
    /// The number of its file, by the map of the shared catalogs.
    pub fn file_number(self, map: &[u8]) -> Option<u32> {
        pairs(map).find(|(oid, _)| *oid == self as u32).map(|(_, file)| file)
    }

    /// Makes every database on a page allow connections, but for `template0`. Says whether any did not.
    pub fn let_in(self, page: &mut Page, block: u32) -> bool {
        let had_checksum = page::verify(page, block);
        let is_changed = self == LoginCatalog::Databases
            && edit_rows(page, |row| {
                if row.name() != Some(b"template0") {
                    row.allow_connections();
                }
            });
        if is_changed && had_checksum {
            page::set_checksum(page, block);
        }
        is_changed
    }

    /// The OIDs and names on a page: of the superusers that may log in, or of the databases that let them.
    pub fn usable<E>(
        self,
        page: &Page,
        has_committed: impl Fn(Xid) -> Result<bool, E>,
    ) -> Result<Vec<(u32, Vec<u8>)>, E> {
        let is_usable = |row: &&Row| match self {
            LoginCatalog::Roles => row.is_superuser_with_login(),
            LoginCatalog::Databases => row.allows_connections(),
        };
        let rows = visible(page, has_committed)?;
        Ok(rows.iter().filter(is_usable).filter_map(|row| Some((row.oid(), row.name()?.to_vec()))).collect())
    }
}
