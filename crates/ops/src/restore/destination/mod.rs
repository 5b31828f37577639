//! The places that a restore writes to.
//!
//! [`Destination::inspect`] locks and checks them, and changes nothing. From [`Destination::claim`] until
//! [`Destination::finish`] the data directory has no control file, so no server can start in it.

mod access;
mod clearing;
mod contents;
mod lock;
mod lock_file;
mod marker;
mod old_wal;
mod places;
mod provenance;
mod room;
mod unlogged;

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use pgreel_base::{if_there, parallel, refused};
use pgreel_datadir::ControlFile;
use pgreel_repo::SystemId;
use pgreel_repo::backup::{Entry, Manifest, Node};

pub(super) use access::{can_write_into, ensure_replaceable};
pub(super) use clearing::Clearing;
pub(super) use old_wal::hint_at_repair;

use super::Job;
use crate::datadir::{self, replace_file, resolve};
use lock::Locks;
use marker::Unfinished;
use old_wal::OldWal;
use places::Places;
use provenance::Provenance;

pub(super) struct Destination {
    /// With no link in it.
    pub root: PathBuf,
    places: Places,
    locks: Locks,
    /// The control file that was found, if the directory holds a cluster that can start.
    old_control: Option<Vec<u8>>,
    old_wal: OldWal,
    provenance: Provenance,
    marker: Unfinished,
    /// Folders of the backup that hold a second copy of a tablespace.
    duplicates: Vec<PathBuf>,
    /// Whether files were there already.
    pub is_occupied: bool,
}

impl Destination {
    pub(super) fn inspect(job: &Job) -> Result<Destination> {
        let (placement, cluster) = (&job.request.placement, &job.plan.wal.cluster);
        let root = resolve(&std::path::absolute(&placement.directory)?);
        ensure!(!root.is_symlink(), refused!("{} is a link that leads nowhere", root.display()));
        let mut locks = Locks::new(job.request.dry_run);
        locks.take(&root)?;
        access::ensure_ownable(&root)?;
        ensure_no_server(&root)?;

        let system_id = cluster.identity().system_id;
        let manifest = &job.backup.manifest;
        let is_occupied = contents::is_occupied(&root, manifest, placement)?;
        let mut marker = Unfinished { system_id, added: None };
        let mut old_control = None;
        if is_occupied {
            // `--database` takes no `--delta`, and all that an unfinished restore into an empty directory left is ours.
            let is_resumed =
                job.databases.is_some() && Unfinished::read(&root)?.is_some_and(|it| it.added.is_none());
            let owner = crate::clusters::owner_of(&root);
            if let Some(owner) = owner.filter(|&owner| owner != system_id && !placement.delta) {
                bail!(
                    refused!("{} is not empty: it holds another cluster, {owner}", root.display()).with_hint(
                        "choose an empty directory. If installing PostgreSQL made that cluster, remove it: on Debian with `pg_dropcluster`."
                    )
                );
            }
            ensure!(
                placement.delta || is_resumed,
                refused!("{} is not empty", root.display()).with_hint(match job.databases {
                    Some(_) => "choose an empty directory.",
                    None => "choose an empty directory, or give --delta to restore over an old copy of this cluster.",
                })
            );
            contents::ensure_no_linked_data(&root)?;
            old_control = if_there(fs_err::read(root.join(ControlFile::PATH)))?;
            marker = marker_of_old_copy(&root, system_id)?;
        }
        if let Some(added) = &mut marker.added {
            added.extend(contents::lacking(&root, manifest));
        }

        let provenance = Provenance::of(&root);
        lock_file::ensure_stale(&root, &provenance)?;
        let places = Places::choose(job, &root, is_occupied, &provenance, &mut locks)?;
        let old_wal = OldWal::inspect(places.wal_folder(&root), job.plan, job.history)?;
        if job.request.role.archive
            && !job.request.role.standby
            && !job.has_target()
            && !super::settings::is_inert(&root)?
        {
            let control = old_control.as_deref().and_then(|bytes| ControlFile::parse(bytes).ok());
            old_wal.ensure_no_commit_is_lost(job, control.as_ref())?;
        }
        let duplicates = places::duplicates(job.backup);
        Ok(Destination {
            root,
            places,
            locks,
            old_control,
            old_wal,
            provenance,
            marker,
            duplicates,
            is_occupied,
        })
    }

    /// Where each tablespace goes, by the path that it had on the server.
    pub(super) fn tablespaces(&self) -> &BTreeMap<PathBuf, PathBuf> {
        &self.places.tablespaces
    }

    /// Where `pg_wal` leads, if it is a link.
    pub(super) fn wal_directory(&self) -> Option<&Path> {
        self.places.wal.as_deref()
    }

    /// Whether a restore that fails halfway would leave less than there is now.
    pub(super) fn holds_a_cluster(&self) -> bool {
        self.old_control.is_some()
    }

    /// Whether the settings, links and logs are those of the directory, and not those of the backup.
    pub(super) fn has_own_settings(&self) -> bool {
        self.marker.added.is_some()
    }

    /// Whether the last server to use these files ran in another directory.
    pub(super) fn was_copied(&self) -> bool {
        self.provenance.was_copied
    }

    /// The main settings file that the directory's server was started with, if it was named.
    pub(super) fn config_file(&self) -> Option<&Path> {
        self.provenance.config_file.as_deref()
    }

    /// The name of an absolute path in the data directory, if it lies there.
    pub(super) fn inside(&self, path: &Path) -> Option<PathBuf> {
        let folder = resolve(path.parent()?);
        let path = path.file_name().map_or_else(|| resolve(path), |name| folder.join(name));
        path.strip_prefix(&self.root).ok().map(Path::to_owned)
    }

    /// Whether this entry of the backup is laid down.
    pub(super) fn gets(&self, entry: &Entry) -> bool {
        let path = entry.path();
        if contents::is_never_laid_down(path) || self.duplicates.iter().any(|folder| path.starts_with(folder))
        {
            return false;
        }
        contents::is_servers(path) || self.marker.added.as_ref().is_none_or(|added| added.contains(path))
    }

    /// Where a path of the backup goes, whether or not the link to its tablespace is made yet.
    pub(super) fn locate(&self, manifest: &Manifest, path: &Path) -> PathBuf {
        let link: PathBuf = path.iter().take(2).collect();
        let entry = path
            .starts_with("pg_tblspc")
            .then(|| manifest.entry(link.as_os_str().as_encoded_bytes()))
            .flatten();
        match (entry.map(|entry| &entry.node), path.strip_prefix(&link)) {
            (Some(Node::Tablespace { location }), Ok(rest)) if link != path => {
                resolve(&self.tablespaces()[&super::path_of(location)]).join(rest)
            }
            _ => self.root.join(path),
        }
    }

    /// What happens to links, to WAL and to unlogged tables that are there.
    pub(super) fn changes(&self) -> Vec<String> {
        let unlogged = unlogged::change(self.places.version_directories().chain([self.root.join("base")]));
        self.places.changes.iter().cloned().chain(self.old_wal.changes()).chain(unlogged).collect()
    }

    /// Takes the places, and empties `pg_wal`.
    pub(super) fn claim(&mut self) -> Result<()> {
        // The checks of a large directory take a while.
        ensure_no_server(&self.root)?;
        let control = self.root.join(ControlFile::PATH);
        ensure!(
            if_there(fs_err::read(&control))? == self.old_control,
            refused!("a server ran in {} while it was being checked", self.root.display())
                .with_hint("keep it stopped, and restore again.")
        );
        let folders: Vec<PathBuf> = [&self.root].into_iter().chain(self.places.all()).cloned().collect();
        folders.iter().try_for_each(|folder| self.locks.make_and_take(folder))?;
        for folder in [&self.root].into_iter().chain(self.tablespaces().values()) {
            // The server accepts these two modes.
            if fs_err::metadata(folder)?.mode() & 0o777 != 0o750 {
                fs_err::set_permissions(folder, PermissionsExt::from_mode(0o700))?;
            }
        }

        self.marker.write(&self.root)?;
        provenance::record(&self.root, self.places.all().chain(&self.places.unused))?;
        if if_there(fs_err::remove_file(&control))?.is_some() {
            pgreel_base::sync_folder(&self.root.join("global"))?;
        }
        self.places.link_wal(&self.root)?;
        self.old_wal.clear().context("cannot clear pg_wal")?;
        make_folder(&self.root.join("pg_wal/archive_status"))
    }

    /// Gives up the locks, and gives the data directory.
    pub(super) fn release(self) -> PathBuf {
        self.root
    }

    /// Makes everything durable.
    pub(super) fn sync(&self) -> Result<()> {
        let mut pending: Vec<PathBuf> = self.places.version_directories().collect();
        pending.extend([self.root.clone(), self.root.join("pg_wal/.")]);
        let places = self.places.all().chain([&self.root]);
        let mut paths: Vec<PathBuf> =
            places.flat_map(|path| path.ancestors().take(2)).map(Path::to_owned).collect();
        while let Some(folder) = pending.pop() {
            for entry in unless_not_ours(fs_err::read_dir(&folder))?.into_iter().flatten() {
                let entry = entry?;
                match entry.file_type()? {
                    kind if kind.is_dir() => pending.push(entry.path()),
                    kind if kind.is_file() => paths.push(entry.path()),
                    _ => {}
                }
            }
            paths.push(folder);
        }
        // Threads that wait together share the file system's commits.
        parallel::map(&paths, 16, |path| {
            unless_not_ours(fs_err::File::open(path))?.map_or(Ok(()), |file| file.sync_all())
        })?;
        Ok(())
    }

    /// Makes everything durable, and then the directory one that can start.
    pub(super) fn finish(&self, control: &ControlFile) -> Result<()> {
        self.finish_after(control, || Ok(()))
    }

    /// The directory has its control file during `last_step`, and still counts as unfinished.
    pub(super) fn finish_after(
        &self,
        control: &ControlFile,
        last_step: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.sync()?;
        // pg_control goes last: a directory without it cannot start, so a crash above leaves nothing that looks whole.
        replace_file(&self.root.join(ControlFile::PATH), &control.to_bytes())?;
        last_step()?;
        Unfinished::remove(&self.root)
    }
}

/// `None` for a tablespace that was dropped, and for what this user may not read and so did not write.
fn unless_not_ours<T>(result: std::io::Result<T>) -> std::io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => Ok(None),
        other => if_there(other),
    }
}

/// The marker that a restore over this directory goes on with. Fails unless it holds this cluster.
fn marker_of_old_copy(root: &Path, wanted: SystemId) -> Result<Unfinished> {
    let marker = match Unfinished::read(root)? {
        Some(marker) => marker,
        None => {
            let control = datadir::read_control(root)?;
            let control = control.ok_or_else(|| {
                refused!("{} is not a data directory, so --delta will not clear it", root.display())
            })?;
            Unfinished { system_id: SystemId(control.system_id()), added: Some(BTreeSet::new()) }
        }
    };
    ensure!(
        marker.system_id == wanted,
        refused!(
            "{} holds cluster {}, not {wanted}, so --delta will not overwrite it",
            root.display(),
            marker.system_id
        )
    );
    Ok(marker)
}

fn ensure_no_server(root: &Path) -> Result<()> {
    // Backends can outlive a postmaster that was killed.
    let orphan =
        || provenance::running_servers().find(|(_, directory)| directory == root).map(|(pid, _)| pid);
    if let Some(pid) = datadir::running_server(root)?.or_else(orphan) {
        bail!(
            refused!("a server is running in {}, as process {pid}", root.display())
                .with_hint("stop it first, or restore somewhere else.")
        );
    }
    Ok(())
}

pub(super) fn make_folder(path: &Path) -> Result<()> {
    let made = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(path);
    made.with_context(|| format!("cannot create {}", path.display()))
}

/// Removes a file, a link or a tree. Links are never followed.
fn remove(path: &Path) -> Result<()> {
    let Some(found) = if_there(fs_err::symlink_metadata(path))? else { return Ok(()) };
    Ok(if_there(if found.is_dir() { fs_err::remove_dir_all(path) } else { fs_err::remove_file(path) })
        .map(drop)?)
}
