//! Where the copy's settings live: in its directory, or outside it as on Debian.

mod choice;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::Permissions;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use pgreel_wal::Major;

use crate::datadir::{replace_file, resolve};
use crate::debian;

#[derive(Default)]
pub(in crate::restore) struct Home {
    /// The main file, if it lies outside the directory.
    pub main: Option<PathBuf>,
    /// Whether that is this host's own, which nothing here changes.
    pub is_hosts: bool,
    /// By the setting that names it, each file of logins outside the directory.
    pub(super) logins: BTreeMap<&'static str, PathBuf>,
    /// The files to be written, by paths without links.
    pub(super) files: BTreeMap<PathBuf, Vec<u8>>,
    /// The folders to be made outside the directory.
    pub(super) folders: BTreeSet<PathBuf>,
    /// Of the files and folders outside the directory.
    modes: BTreeMap<PathBuf, u32>,
    /// Files of the original that the copy has its own version of.
    pub(super) superseded: Vec<PathBuf>,
    pub(super) changes: Vec<String>,
}

impl Home {
    /// The name under which Debian's programs know the copy.
    pub(in crate::restore) fn debian_cluster(&self, major: Major) -> Option<&str> {
        debian::cluster_name(self.main.as_deref()?, major)
    }

    /// Writes the final content of the [`files`](Home::files), among others.
    pub(super) fn write(&self, files: &BTreeMap<PathBuf, Vec<u8>>) -> Result<()> {
        self.folders.iter().try_for_each(|folder| self.make_folder(folder))?;
        // What is replaced has its copy by then. The main file goes last, since with it the folder counts as the host's.
        let main = self.main.as_deref().map(resolve);
        let mut paths: Vec<&PathBuf> = files.keys().collect();
        paths.sort_by_cached_key(|&path| (Some(path) == main.as_ref(), path.exists()));
        for path in paths {
            let (is_new, folder) = (!path.exists(), path.parent().unwrap_or(path));
            match self.modes.get(path) {
                Some(_) => self.make_folder(folder)?,
                None => crate::restore::destination::make_folder(folder)?,
            }
            replace_file(path, &files[path])?;
            if let Some(&mode) = self.modes.get(path).filter(|_| is_new) {
                hand_over(path, mode)?;
            }
        }
        Ok(())
    }

    fn make_folder(&self, folder: &Path) -> Result<()> {
        let Some(parent) = folder.parent().filter(|_| !folder.is_dir()) else { return Ok(()) };
        self.make_folder(parent)?;
        fs_err::create_dir(folder)?;
        hand_over(folder, self.modes.get(folder).map_or(0o755, |mode| mode | 0o700))?;
        Ok(pgreel_base::sync_folder(parent)?)
    }
}

/// What root makes belongs to the owner of its folder, who on Debian is the server's user.
fn hand_over(path: &Path, mode: u32) -> Result<()> {
    if rustix::process::geteuid().is_root() {
        let folder = fs_err::metadata(path.parent().unwrap_or(path))?;
        std::os::unix::fs::chown(path, Some(folder.uid()), Some(folder.gid()))
            .with_context(|| format!("cannot give {} to the owner of its folder", path.display()))?;
    }
    Ok(fs_err::set_permissions(path, Permissions::from_mode(mode & 0o777))?)
}
