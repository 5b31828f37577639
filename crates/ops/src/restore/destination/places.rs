//! Where the tablespaces and the WAL go, and that those places are free or the directory's own.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use pgreel_base::{if_there, refused};
use pgreel_repo::backup::Node;
use pgreel_snapshot::Snapshot;

use super::access::{ensure_ownable, ensure_writable};
use super::contents::{first_entry, is_hollow};
use super::lock::Locks;
use super::provenance::{self, Provenance};
use crate::datadir::resolve;
use crate::restore::Job;

#[derive(Default)]
pub(super) struct Places {
    /// By the path that each had on the server.
    pub tablespaces: BTreeMap<PathBuf, PathBuf>,
    /// Where `pg_wal` leads, if it is a link.
    pub wal: Option<PathBuf>,
    /// The old copy's own tablespaces that do not exist at the target.
    pub unused: Vec<PathBuf>,
    /// The name of this cluster's folder in a tablespace, which clusters of other versions may share.
    pub version: String,
    pub changes: Vec<String>,
}

struct Chooser<'a> {
    job: &'a Job<'a>,
    root: &'a Path,
    is_occupied: bool,
    provenance: &'a Provenance,
    locks: &'a mut Locks,
    /// The places that the directory links to now.
    linked: Vec<PathBuf>,
    places: Places,
}

impl Places {
    pub(super) fn choose(
        job: &Job,
        root: &Path,
        is_occupied: bool,
        provenance: &Provenance,
        locks: &mut Locks,
    ) -> Result<Places> {
        let places = Places { version: job.backup.control.layout().version_directory(), ..Places::default() };
        let linked = provenance::linked_places(root);
        let mut chooser = Chooser { job, root, is_occupied, provenance, locks, linked, places };
        chooser.place_tablespaces()?;
        chooser.place_wal()?;
        chooser.find_unused()?;
        Ok(chooser.places)
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &PathBuf> {
        self.tablespaces.values().chain(&self.wal)
    }

    pub(super) fn version_directories(&self) -> impl Iterator<Item = PathBuf> {
        self.tablespaces.values().map(|place| resolve(place).join(&self.version))
    }

    /// The folder that will be `pg_wal`.
    pub(super) fn wal_folder(&self, root: &Path) -> Option<PathBuf> {
        self.wal.clone().or_else(|| Some(root.join("pg_wal")).filter(|folder| !folder.is_symlink()))
    }

    pub(super) fn link_wal(&self, root: &Path) -> Result<()> {
        let link = root.join("pg_wal");
        match &self.wal {
            Some(place) if resolve(&link) != resolve(place) => {
                // It is a link, or a folder without files.
                super::remove(&link)?;
                Ok(fs_err::os::unix::fs::symlink(place, link)?)
            }
            None if link.is_symlink() => super::remove(&link),
            _ => Ok(()),
        }
    }
}

impl Chooser<'_> {
    fn place_tablespaces(&mut self) -> Result<()> {
        let map = &self.job.request.placement.tablespace_map;
        let originals = crate::restore::tablespaces(self.job.plan, self.job.backup);
        if let Some((old, _)) = map.iter().find(|(old, _)| !originals.contains(old)) {
            let known: Vec<String> = originals.iter().map(|path| path.display().to_string()).collect();
            bail!(
                refused!("--tablespace-map names {}, which is no tablespace of this restore", old.display())
                    .with_detail(format!(
                        "Its tablespaces are: {}",
                        if known.is_empty() { "none".into() } else { known.join(", ") }
                    ))
            );
        }
        for original in originals {
            let named = map
                .iter()
                .find(|(old, _)| *old == original)
                .map(|(_, new)| std::path::absolute(new))
                .transpose()?;
            let place = named.clone().unwrap_or_else(|| self.usual_place(&original));
            self.check_tablespace(&original, &resolve(&place), named.is_some())?;
            self.places.tablespaces.insert(original, place);
        }
        Ok(())
    }

    fn usual_place(&self, original: &Path) -> PathBuf {
        let backup = self.job.backup;
        let oid = backup
            .tablespaces()
            .find(|tablespace| tablespace.location == original)
            .map(|tablespace| tablespace.oid);
        let links = self.root.join("pg_tblspc");
        let linked = oid.and_then(|oid| std::fs::read_link(links.join(oid.to_string())).ok());
        if let Some(target) = linked.filter(|target| target != original) {
            return if target.is_absolute() { target } else { resolve(&links.join(target)) };
        }
        let inside = folder_in_backup(backup, original).filter(|inside| was_inside(original, inside));
        inside
            .map(|inside| self.root.join(inside))
            .filter(|place| *place != resolve(original))
            .unwrap_or_else(|| original.into())
    }

    fn check_tablespace(&mut self, original: &Path, place: &Path, is_named: bool) -> Result<()> {
        let is_link_name = |name: &OsStr| name.to_str().is_some_and(|name| name.parse::<u32>().is_ok());
        let inside = place.strip_prefix(self.root).ok();
        let is_reserved = inside.is_some_and(|inside| {
            inside.starts_with("pg_wal")
                || (super::contents::is_servers(inside) && inside.iter().nth(1).is_none_or(is_link_name))
        });
        ensure!(
            !is_reserved && !self.places.all().any(|taken| resolve(taken) == place),
            refused!(
                "{} cannot hold the tablespace {}: it is used for something else in this restore",
                place.display(),
                original.display()
            )
        );
        self.locks.take(place)?;
        let version = &self.places.version;
        let is_of_another_major =
            |name: &OsStr| Ok(name != version.as_str() && name.as_encoded_bytes().starts_with(b"PG_"));
        let flag = |new: &str| {
            format!("--tablespace-map {}", crate::shell_text(&format!("{}={new}", original.display())))
        };
        ensure_ownable(place)?;
        if inside.is_some() {
            return Ok(());
        }
        let Some(name) = first_entry(place, is_of_another_major)? else { return Ok(()) };
        ensure!(
            self.is_occupied && self.linked.iter().any(|linked| linked == place),
            refused!("the tablespace directory {} is in use: it holds {name}", place.display())
                .with_hint(format!("give it another place with {}.", flag("NEW")))
        );
        self.ensure_own(place, is_named, flag)
    }

    fn place_wal(&mut self) -> Result<()> {
        let link = self.root.join("pg_wal");
        let linked =
            if link.is_symlink() { Some(resolve(&self.root.join(fs_err::read_link(&link)?))) } else { None };
        let named = self.job.request.placement.wal_directory.as_ref().map(std::path::absolute).transpose()?;
        let is_own_folder = |named: &PathBuf| {
            named.parent().is_some_and(|parent| resolve(parent) == self.root) && named.ends_with("pg_wal")
        };
        let chosen = match &named {
            Some(named) if is_own_folder(named) => None,
            Some(named) => Some(named.clone()),
            None => linked.clone(),
        };
        let place = chosen.as_deref().map(resolve);
        if let Some(old) = linked.as_ref().filter(|_| place != linked) {
            self.places
                .changes
                .push(format!("pg_wal no longer leads to {}, which is left as it is", old.display()));
        }
        let Some(place) = place else {
            if linked.is_none() {
                self.locks.take(&link)?;
                ensure_writable(&link)?;
            }
            return Ok(());
        };

        let flag = |new: &str| format!("--waldir {}", crate::shell_text(new));
        let is_linked = Some(&place) == linked.as_ref();
        ensure!(
            named.is_some() || place.exists(),
            refused!("{} leads to {}, which does not exist", link.display(), place.display()).with_hint(
                format!(
                    "mount that volume, or have the folder made with {}.",
                    flag(&place.to_string_lossy())
                )
            )
        );
        ensure!(
            (is_linked || !place.starts_with(self.root))
                && !self.root.starts_with(&place)
                && !self.places.all().any(|taken| resolve(taken).starts_with(&place)),
            refused!(
                "{} cannot hold the WAL: it is used for something else in this restore",
                place.display()
            )
        );
        if linked.is_none() && link.exists() {
            ensure!(
                is_hollow(&link)? && !super::clearing::is_mount_point(&link)?,
                refused!("--waldir cannot replace {}, which holds files or is a mount point", link.display())
                    .with_hint("move that folder to the new place and link to it, or leave --waldir out.")
            );
        }
        self.locks.take(&place)?;
        ensure_writable(&place)?;
        if !is_hollow(&place)? {
            ensure!(
                self.is_occupied && is_linked,
                refused!("{} cannot hold the WAL: it is not empty", place.display()).with_hint(
                    "it may have commits that were never archived. Choose an empty folder with --waldir."
                )
            );
            self.ensure_own(&place, named.is_some(), flag)?;
        }
        self.places.wal = chosen;
        Ok(())
    }

    fn find_unused(&mut self) -> Result<()> {
        let in_backup: BTreeSet<String> =
            self.job.backup.tablespaces().map(|tablespace| tablespace.oid.to_string()).collect();
        for link in if_there(fs_err::read_dir(self.root.join("pg_tblspc")))?.into_iter().flatten() {
            let link = link?;
            let place = resolve(&link.path());
            if !link.file_type()?.is_symlink()
                || !place.is_dir()
                || self.places.all().any(|taken| resolve(taken) == place)
            {
                continue;
            }
            let has_moved = in_backup.contains(link.file_name().to_string_lossy().as_ref());
            if !has_moved
                && self.provenance.owns(self.root, &place)
                && self.other_user(&place, false).is_none()
            {
                self.locks.take(&place)?;
                self.places.changes.push(format!(
                    "emptied {}, a tablespace that does not exist at the target",
                    place.display()
                ));
                self.places.unused.push(place);
            } else {
                self.places.changes.push(format!(
                    "removed the link to the tablespace {}, which is left as it is",
                    place.display()
                ));
            }
        }
        Ok(())
    }

    /// Fails unless a place that the old copy links to may be overwritten. `flag` gives the words that name a place.
    fn ensure_own(&self, place: &Path, is_named: bool, flag: impl Fn(&str) -> String) -> Result<()> {
        let (root, elsewhere) =
            (self.root.display(), format!("{} gives the copy a place of its own.", flag("NEW")));
        if let Some(other) = self.other_user(place, is_named) {
            bail!(
                refused!(
                    "{root} leads to {}, which the cluster in {} uses too",
                    place.display(),
                    other.display()
                )
                .with_hint(elsewhere)
            );
        }
        ensure!(
            is_named || self.provenance.owns(self.root, place),
            refused!("{root} leads to {}, and nothing proves that this is its own", place.display())
                .with_detail("A directory that was copied with its links leads to the original's files.")
                .with_hint(format!(
                    "{elsewhere} If no other cluster uses it, say so with {}.",
                    flag(&place.to_string_lossy())
                ))
        );
        Ok(())
    }

    /// Another data directory that links to this place. The user's word outranks one that is not running.
    fn other_user(&self, place: &Path, is_named: bool) -> Option<PathBuf> {
        let mut others: BTreeSet<PathBuf> =
            provenance::running_servers().map(|(_, directory)| directory).collect();
        others.extend(self.provenance.original.clone().filter(|_| !is_named));
        others.into_iter().find(|other| {
            other != self.root && provenance::linked_places(other).iter().any(|linked| linked == place)
        })
    }
}

/// The backup's own folder that a tablespace's path ends in, as it does if it lay inside the data directory.
fn folder_in_backup<'a>(backup: &'a Snapshot, location: &Path) -> Option<&'a Path> {
    let folders = backup
        .manifest
        .entries
        .iter()
        .filter(|entry| entry.node == Node::Directory)
        .map(|entry| entry.path());
    let is_candidate = |folder: &&Path| folder.iter().count() > 1 || !super::contents::is_servers(folder);
    folders
        .filter(is_candidate)
        .filter(|folder| location.ends_with(folder))
        .max_by_key(|folder| folder.iter().count())
}

/// Whether the rest of the path was a data directory. The names may also agree by chance, as those of a volume do.
fn was_inside(location: &Path, folder: &Path) -> bool {
    let old_root = location.ancestors().nth(folder.iter().count());
    !location.exists() || old_root.is_some_and(|old_root| old_root.join("PG_VERSION").exists())
}

/// The folders in which a backup has a second copy of a tablespace that lay inside the data directory.
pub(super) fn duplicates(backup: &Snapshot) -> Vec<PathBuf> {
    let version = backup.control.layout().version_directory();
    let inside = backup.tablespaces().filter_map(|tablespace| folder_in_backup(backup, &tablespace.location));
    inside.chain([Path::new("")]).map(|folder| folder.join(&version)).collect()
}
