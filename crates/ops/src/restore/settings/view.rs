//! The files that the server will read, as they will be once the backup is laid down.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use pgreel_base::refused;
use pgreel_repo::backup::Node;
use pgreel_snapshot::Snapshot;
use rustix::fs::{Access, access};

use crate::conf;
use crate::restore::destination::Destination;

/// No settings file is nearly this long.
const LONGEST: u64 = 64 << 20;

/// All paths are absolute.
pub(super) struct View<'a> {
    pub backup: &'a Snapshot,
    pub destination: &'a Destination,
}

impl View<'_> {
    /// The `postgresql.conf` that the server will start with.
    pub(super) fn main_file(&self) -> PathBuf {
        let outside = self.destination.config_file().filter(|path| self.has(path));
        outside.map_or_else(|| self.destination.root.join(conf::MAIN), Path::to_owned)
    }

    /// What the backup will put at this path.
    fn laid_down(&self, path: &Path) -> Option<&Node> {
        let inside = self.destination.inside(path)?;
        let entry = self.backup.manifest.entry(inside.as_os_str().as_bytes())?;
        self.destination.gets(entry).then_some(&entry.node)
    }

    /// Whether what is at this path now will be there afterwards.
    fn stays(&self, path: &Path) -> bool {
        self.destination.has_own_settings() || self.destination.inside(path).is_none()
    }

    pub(super) fn has(&self, path: &Path) -> bool {
        self.laid_down(path).is_some() || (self.stays(path) && access(path, Access::READ_OK).is_ok())
    }

    /// Whether the file is this directory's alone, with no link on the way, and can be replaced.
    pub(super) fn may_edit(&self, path: &Path) -> bool {
        let Some(inside) = self.destination.inside(path) else { return false };
        let root = &self.destination.root;
        let is_plain = crate::datadir::resolve(path) == root.join(inside);
        let is_writable = path.parent().is_some_and(|folder| access(folder, Access::WRITE_OK).is_ok());
        self.laid_down(path).is_some() || (is_plain && is_writable)
    }

    pub(super) fn read(&self, path: &Path) -> Result<Option<Vec<u8>>> {
        match self.laid_down(path) {
            Some(Node::File { size, map }) => {
                ensure!(*size < LONGEST, refused!("{} is too long for a settings file", path.display()));
                Ok(Some(self.backup.pages.file(map, *size)?))
            }
            None if self.stays(path) && path.is_file() => Ok(Some(fs_err::read(path)?)),
            _ => Ok(None),
        }
    }

    /// The files that `include_dir` reads, in order.
    pub(super) fn settings_files_in(&self, folder: &Path) -> Result<Vec<PathBuf>> {
        let mut names = BTreeSet::new();
        if let Some(inside) = self.destination.inside(folder) {
            let entries = self.backup.manifest.entries.iter();
            let laid_down = entries
                .filter(|entry| entry.path().parent() == Some(&inside) && self.destination.gets(entry));
            names.extend(laid_down.filter_map(|entry| entry.path().file_name().map(ToOwned::to_owned)));
        }
        if self.stays(folder) && folder.is_dir() {
            for entry in fs_err::read_dir(folder)? {
                names.insert(entry?.file_name());
            }
        }
        names.retain(|name| name.as_bytes().ends_with(b".conf") && !name.as_bytes().starts_with(b"."));
        Ok(names.iter().map(|name| folder.join(name)).collect())
    }
}
