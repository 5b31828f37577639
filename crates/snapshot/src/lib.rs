//! The files and pages of a backup. Whatever reads them goes through a [`Snapshot`], which checks each page against
//! its hash.

pub mod catalog;
mod reader;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use pgreel_base::{Error, Result};
use pgreel_datadir::{BackupLabel, ControlFile, Tablespace};
use pgreel_repo::Cluster;
use pgreel_repo::backup::{BackupId, Manifest, Node};

pub use reader::{PageBytes, PageReader};

/// No label or control file is nearly this long.
const SMALL_FILE: u64 = 1 << 20;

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
        let unusable = |path: &str, problem: &dyn std::fmt::Display| {
            Error::damaged(cluster.manifest_key(id), format!("its {path} is unusable: {problem}"))
        };
        let read = |path: &str| match manifest.entry(path.as_bytes()).map(|entry| &entry.node) {
            Some(Node::File { size: size @ ..SMALL_FILE, map }) => pages.file(map, *size),
            _ => Err(unusable(path, &"it is absent or too long")),
        };
        let control = ControlFile::parse(&read(ControlFile::PATH)?)
            .map_err(|error| unusable(ControlFile::PATH, &error))?;
        let label_file = read(BackupLabel::PATH)?;
        let label = BackupLabel::parse(&label_file).map_err(|error| unusable(BackupLabel::PATH, &error))?;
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
