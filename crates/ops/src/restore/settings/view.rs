//! The files that the server will read, as they will be once the backup is laid down.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use pgreel_base::refused;
use pgreel_repo::backup::Node;
use pgreel_snapshot::Snapshot;
use rustix::fs::{Access, access};

use super::home::Home;
use super::saved::LONGEST;
use crate::conf;
use crate::datadir::resolve;
use crate::outside::is_included_by_folder;
use crate::restore::destination::Destination;

/// All paths are absolute.
pub(super) struct View<'a> {
    pub backup: &'a Snapshot,
    pub destination: &'a Destination,
    pub home: &'a Home,
}

impl View<'_> {
    /// The `postgresql.conf` that the server will start with.
    pub(super) fn main_file(&self) -> PathBuf {
        let last = self.destination.config_file().filter(|path| self.has(path));
        let named = self.home.main.as_deref().or(last);
        named.map_or_else(|| self.destination.root.join(conf::MAIN), Path::to_owned)
    }

    /// Whether the settings are of the present, and not of the backup's time.
    pub(super) fn has_live_settings(&self) -> bool {
        self.home.is_hosts
            || (self.destination.has_own_settings() && self.planned(&self.main_file()).is_none())
    }

    /// What is written at this path in the place of a file from outside the original's data directory.
    fn planned(&self, path: &Path) -> Option<&Vec<u8>> {
        self.home.files.get(&resolve(path))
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
        self.planned(path).is_some()
            || self.home.folders.contains(&resolve(path))
            || self.laid_down(path).is_some()
            || (self.stays(path) && access(path, Access::READ_OK).is_ok())
    }

    /// Whether the file is this directory's alone, with no link on the way, and can be replaced.
    pub(super) fn may_edit(&self, path: &Path) -> bool {
        if self.planned(path).is_some() {
            return true;
        }
        let Some(inside) = self.destination.inside(path) else { return false };
        let root = &self.destination.root;
        let is_plain = resolve(path) == root.join(inside);
        let is_writable = path.parent().is_some_and(|folder| access(folder, Access::WRITE_OK).is_ok());
        self.laid_down(path).is_some() || (is_plain && is_writable)
    }

    pub(super) fn read(&self, path: &Path) -> Result<Option<Vec<u8>>> {
        if let Some(content) = self.planned(path) {
            return Ok(Some(content.clone()));
        }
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
        let planned = self.home.files.keys().filter(|path| path.parent() == Some(&resolve(folder)));
        names.extend(planned.filter_map(|path| path.file_name().map(ToOwned::to_owned)));
        names.retain(|name| is_included_by_folder(name.as_ref()));
        Ok(names.iter().map(|name| folder.join(name)).collect())
    }
}
