//! The files and pages of a backup. Whatever reads them goes through a [`Snapshot`], which checks each page against
//! its hash. An [`Audit`] finds what damage costs which backups, and [`read_back`] keeps new ones from inheriting it.
//! [`AsOf`] gives the pages as of any later position in the WAL.

mod as_of;
mod audit;
mod cached_files;
pub mod catalog;
mod read_back;
mod reader;
mod slot_table;
mod start_files;
mod used_packs;
mod used_slots;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use pgreel_base::Result;
use pgreel_datadir::{BackupLabel, ControlFile, Tablespace};
use pgreel_repo::Cluster;
use pgreel_repo::backup::{BackupId, Manifest, Node};

pub use as_of::{AsOf, ForkNumber, Room};
pub use audit::{Audit, Findings};
pub use cached_files::{CachedFiles, EntryNumber};
pub use read_back::{ReadBack, note_all_checked, note_damage, read_back, read_back_draft};
pub use reader::{PageBytes, PageReader};
pub use start_files::check_start_files;
pub use used_packs::missing_objects;
pub use used_slots::UsedSlots;

/// A backup whose manifest, label and control file have been read.
pub struct Snapshot {
    pub manifest: Manifest,
    pub pages: PageReader,
    pub control: ControlFile,
    pub label: BackupLabel,
    /// The label as the server wrote it.
    pub label_file: Vec<u8>,
}

impl Snapshot {
    pub fn open(cluster: &Cluster, id: &BackupId) -> Result<Snapshot> {
        let (manifest, pages) = (cluster.manifest(id)?, PageReader::new(cluster)?);
        let (control, label, label_file) = start_files::read(&pages, &manifest)?;
        Ok(Snapshot { manifest, pages, control, label, label_file })
    }

    /// The tablespaces that are links, with the paths that they had on the server.
    pub fn tablespaces(&self) -> impl Iterator<Item = Tablespace> {
        self.manifest.entries.iter().filter_map(|entry| match &entry.node {
            Node::Tablespace { location } => Some(Tablespace {
                oid: entry.path().file_name()?.to_str()?.parse().ok()?,
                location: OsStr::from_bytes(location).into(),
            }),
            _ => None,
        })
    }
}
