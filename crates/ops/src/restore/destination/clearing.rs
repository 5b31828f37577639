//! What must go from an old copy before the backup is laid over it.

use std::collections::{BTreeSet, HashMap};
use std::fs::Metadata;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use pgreel_base::{if_there, refused};
use pgreel_datadir::ControlFile;
use pgreel_repo::backup::{Manifest, Node};
use rustix::fs::{Access, access};

use super::access::{ensure_replaceable, ensure_writable};
use super::contents::{is_servers, is_servers_name};
use super::{Destination, provenance};
use crate::datadir::resolve;
use crate::restore::{Job, path_of};

/// Bytes by device.
pub(super) type Usage = HashMap<u64, u64>;

#[derive(Default)]
pub(in crate::restore) struct Clearing {
    /// Files, links and whole trees.
    doomed: BTreeSet<PathBuf>,
    /// The room that files take now which are removed or overwritten.
    usage: Usage,
    changes: Vec<String>,
    /// How many of the doomed have no line in `changes`.
    unlisted: usize,
}

struct Walk<'a> {
    destination: &'a Destination,
    manifest: &'a Manifest,
    version_directories: Vec<PathBuf>,
    found: Clearing,
}

impl Clearing {
    /// Fails if any of it could not be removed, or any of the rest not be written.
    pub(in crate::restore) fn find(job: &Job, destination: &Destination) -> Result<Clearing> {
        let (places, manifest) = (&destination.places, &job.backup.manifest);
        let version_directories = places.version_directories().collect();
        let mut walk = Walk { destination, manifest, version_directories, found: Clearing::default() };
        walk.folder(&destination.root, Path::new(""))?;

        let in_backup: Vec<_> = job.backup.tablespaces().collect();
        for (original, place) in &places.tablespaces {
            let folder = resolve(place).join(&places.version);
            let Some(found) = if_there(fs_err::symlink_metadata(&folder))? else { continue };
            match in_backup.iter().find(|tablespace| tablespace.location == *original) {
                Some(tablespace) if found.is_dir() => {
                    walk.folder(&folder, format!("pg_tblspc/{}/{}", tablespace.oid, places.version).as_ref())?
                }
                // One that the WAL creates must be empty then.
                _ => walk.doom(folder, None)?,
            }
        }
        for place in &places.unused {
            ensure_writable(place)?;
            walk.doom(place.join(&places.version), None)?;
        }

        // These are the program, the repository, the settings and the key.
        for path in job.request.resources.program.iter().map(Path::new).filter(|path| path.is_absolute()) {
            ensure!(
                !walk.found.removes(&resolve(path)),
                refused!("--delta would remove {}", path.display())
                    .with_hint("move it out of the data directory first.")
            );
        }
        Ok(walk.found)
    }

    pub(in crate::restore) fn removes(&self, path: &Path) -> bool {
        path.ancestors().any(|path| self.doomed.contains(path))
    }

    /// Fails if the backup's files cannot fit.
    pub(in crate::restore) fn ensure_room<'a>(
        &self,
        files: impl Iterator<Item = (&'a Path, u64)>,
        is_scratch: bool,
    ) -> Result<()> {
        super::room::ensure_room(files, &self.usage, is_scratch)
    }

    pub(in crate::restore) fn changes(&self) -> Vec<String> {
        let rest = format!(
            "removed the server's files and folders that the backup lacks or that cannot be overwritten ({})",
            self.unlisted
        );
        self.changes.iter().cloned().chain((self.unlisted > 0).then_some(rest)).collect()
    }

    pub(in crate::restore) fn carry_out(&self) -> Result<()> {
        // Links go last. They are the proof that what lies behind them is ours, should this be interrupted.
        let (links, rest): (Vec<_>, Vec<_>) = self.doomed.iter().partition(|path| path.is_symlink());
        rest.into_iter().chain(links).try_for_each(|path| super::remove(path))
    }
}

impl Walk<'_> {
    /// `name` is what the backup calls the folder.
    fn folder(&mut self, folder: &Path, name: &Path) -> Result<()> {
        ensure_writable(folder)?;
        for entry in if_there(fs_err::read_dir(folder))?.into_iter().flatten() {
            let entry = entry?;
            let (path, child, found) = (entry.path(), name.join(entry.file_name()), entry.metadata()?);
            if self.version_directories.contains(&path) {
                continue;
            }
            if child == Path::new(ControlFile::PATH) {
                ensure_replaceable(&path)?;
                continue;
            }
            let wanted = self
                .manifest
                .entry(child.as_os_str().as_bytes())
                .filter(|entry| self.destination.gets(entry));
            match wanted.map(|entry| &entry.node) {
                Some(Node::Directory) if found.is_dir() => self.folder(&path, &child)?,
                Some(Node::File { .. }) if can_overwrite(&path, &found) => {
                    count(&mut self.found.usage, &found)
                }
                Some(Node::Tablespace { location }) if found.is_symlink() => {
                    let place = &self.destination.tablespaces()[&path_of(location)];
                    if resolve(&path) != resolve(place) {
                        self.doom(path, None)?;
                    }
                }
                Some(_) => {
                    let change = format!("replaced the link {}, and left what it led to", child.display());
                    self.doom(path, found.is_symlink().then_some(change))?
                }
                None if self.is_stranger(&path, &child) => {
                    let change = match name.to_str() {
                        Some("") => Some(format!("removed {}", child.display())),
                        Some("pg_replslot") => {
                            Some(format!("removed the replication slot {}", entry.file_name().display()))
                        }
                        _ => None,
                    };
                    self.doom(path, change)?
                }
                None => {}
            }
        }
        Ok(())
    }

    /// Whether something that the backup lacks is the server's, and so belongs to another time.
    fn is_stranger(&self, path: &Path, name: &Path) -> bool {
        let (folder, last) = (name.parent().unwrap_or(name), name.file_name().unwrap_or_default());
        if name == provenance::OPTIONS {
            // `pg_ctl restart` would start the original from it.
            return self.destination.was_copied();
        }
        is_servers(name)
            && is_servers_name(folder, last)
            && !self.version_directories.iter().any(|place| place.starts_with(path))
    }

    fn doom(&mut self, path: PathBuf, change: Option<String>) -> Result<()> {
        for (device, bytes) in check_removal(&path)? {
            *self.found.usage.entry(device).or_default() += bytes;
        }
        self.found.unlisted += usize::from(change.is_none());
        self.found.changes.extend(change);
        self.found.doomed.insert(path);
        Ok(())
    }
}

/// A file with a second name, as `cp -l` and `pg_upgrade --link` make, is another directory's too.
fn can_overwrite(path: &Path, found: &Metadata) -> bool {
    found.is_file() && found.nlink() == 1 && access(path, Access::READ_OK | Access::WRITE_OK).is_ok()
}

fn count(usage: &mut Usage, file: &Metadata) {
    if file.nlink() == 1 {
        *usage.entry(file.dev()).or_default() += file.blocks() * 512;
    }
}

pub(super) fn is_mount_point(folder: &Path) -> Result<bool> {
    Ok(fs_err::metadata(folder)?.dev() != fs_err::metadata(folder.join(".."))?.dev())
}

/// Fails if a file, a link or a tree could not be removed. Gives the room that it takes.
pub(super) fn check_removal(path: &Path) -> Result<Usage> {
    let (mut usage, mut pending) = (Usage::new(), vec![path.to_owned()]);
    while let Some(path) = pending.pop() {
        let Some(found) = if_there(fs_err::symlink_metadata(&path))? else { continue };
        if !found.is_dir() {
            ensure_replaceable(&path)?;
            count(&mut usage, &found);
            continue;
        }
        ensure_writable(&path)?;
        ensure!(
            !is_mount_point(&path)?,
            refused!("--delta would have to remove {}, which is a mount point", path.display())
                .with_hint("unmount it first.")
        );
        for entry in if_there(fs_err::read_dir(&path))?.into_iter().flatten() {
            pending.push(entry?.path());
        }
    }
    Ok(usage)
}
