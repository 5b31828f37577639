//! The places that a restore writes to, and the checks that they belong to nobody else.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use pgreel_datadir::{ControlFile, Layout};
use pgreel_repo::Cluster;
use pgreel_wal::FileName;

use super::Request;
use crate::datadir::{self, if_there};
use crate::{Inventory, parallel};

/// Marks a directory in which a restore has begun and not finished, and names the cluster.
pub(super) const UNFINISHED: &str = "pgreel-restore-unfinished";
/// Begins the name of a folder in `pg_wal` that holds WAL which `--delta` found there.
pub(super) const SET_ASIDE: &str = "set-aside-";

pub(super) struct Site {
    pub root: PathBuf,
    pub layout: Layout,
    /// Where each tablespace goes, by the path that it had on the server.
    places: BTreeMap<PathBuf, PathBuf>,
    /// Files may be there already.
    pub occupied: bool,
}

impl Site {
    /// Checks the directory and every tablespace, and writes nothing.
    pub(super) fn inspect(
        request: &Request,
        cluster: &Cluster,
        layout: Layout,
        tablespaces: impl Iterator<Item = PathBuf>,
    ) -> Result<Site> {
        let root = std::path::absolute(&request.directory)?;
        if let Some(pid) = datadir::running_server(&root)? {
            bail!(
                "a server is running in {}, as process {pid}\n  hint: stop it first, or restore somewhere else.",
                root.display()
            );
        }
        let occupied = first_foreign_entry(&root, |_| false)?.is_some();
        if occupied {
            ensure!(
                request.delta,
                "{} is not empty\n  hint: choose an empty directory, or give --delta to restore over an old copy of this cluster.",
                root.display()
            );
            let unfinished =
                fs::read_to_string(root.join(UNFINISHED)).ok().and_then(|id| id.trim().parse().ok());
            let owner = if unfinished.is_some() {
                unfinished
            } else {
                datadir::read_control(&root)?.map(|control| control.system_id())
            };
            let owner = owner.with_context(|| {
                format!("{} is not a data directory, so --delta will not clear it", root.display())
            })?;
            let wanted = cluster.identity().system_id;
            ensure!(
                owner == wanted.0,
                "{} holds cluster {owner}, not {wanted}, so --delta will not overwrite it",
                root.display()
            );
        }

        let mut site = Site { root, layout, places: BTreeMap::new(), occupied };
        let own: Vec<PathBuf> = fs::read_dir(site.root.join("pg_tblspc"))
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|link| fs::canonicalize(link.path()).ok())
            .collect();
        for original in tablespaces {
            let mapped = request.tablespace_map.iter().find(|(old, _)| *old == original);
            let place = std::path::absolute(mapped.map_or(&original, |(_, new)| new))?;
            let clash = site.places.iter().any(|(other, taken)| *other != original && *taken == place);
            ensure!(
                !clash && !place.starts_with(&site.root),
                "{} cannot hold the tablespace {}: it is used for something else in this restore",
                place.display(),
                original.display()
            );
            // Clusters of other major versions may share the directory.
            let of_another_major = |name: &str| name.starts_with("PG_") && name != layout.version_directory();
            if !fs::canonicalize(&place).is_ok_and(|place| own.contains(&place))
                && let Some(name) = first_foreign_entry(&place, of_another_major)?
            {
                bail!(
                    "the tablespace directory {} is in use: it holds {name}\n  hint: give it another place with --tablespace-map '{}=NEW'.",
                    place.display(),
                    original.display()
                );
            }
            site.places.insert(original, place);
        }
        if let Some((old, _)) = request.tablespace_map.iter().find(|(old, _)| !site.places.contains_key(old))
        {
            let known: Vec<String> = site.places.keys().map(|path| path.display().to_string()).collect();
            bail!(
                "--tablespace-map names {}, which is no tablespace of this restore\n  Its tablespaces are: {}",
                old.display(),
                if known.is_empty() { "none".into() } else { known.join(", ") }
            );
        }
        Ok(site)
    }

    pub(super) fn places(&self) -> &BTreeMap<PathBuf, PathBuf> {
        &self.places
    }

    /// Takes the directory. From here until [`finish`](Self::finish) it has no control file, so no server can start in it.
    pub(super) fn claim(&self, cluster: &Cluster) -> Result<()> {
        let claim = || {
            for directory in self.places.values().chain([&self.root]) {
                DirBuilder::new()
                    .recursive(true)
                    .mode(0o700)
                    .create(directory)
                    .with_context(|| format!("cannot create {}", directory.display()))?;
                fs::set_permissions(directory, fs::Permissions::from_mode(0o700))?;
            }
            write_durably(&self.root.join(UNFINISHED), cluster.identity().system_id.to_string().as_bytes())?;
            if if_there(fs::remove_file(self.root.join(ControlFile::PATH)))?.is_some() {
                File::open(self.root.join("global"))?.sync_all()?;
            }
            anyhow::Ok(())
        };
        claim().with_context(|| format!("cannot restore into {}", self.root.display()))
    }

    /// Empties `pg_wal`, which may hold another timeline's future. What the archive may lack is the only copy of recent
    /// commits, so it is moved into a folder, whose path this returns.
    pub(super) fn clear_wal(&self, cluster: &Cluster, inventory: &Inventory) -> Result<Option<PathBuf>> {
        let wal = self.root.join("pg_wal");
        let aside = wal.join(format!("{SET_ASIDE}{}", jiff::Timestamp::now().strftime("%Y%m%dT%H%M%S%.6fZ")));
        let entries = if_there(fs::read_dir(&wal))?.into_iter().flatten().collect::<Result<Vec<_>, _>>()?;
        let (mut doomed, mut moved) = (Vec::new(), false);
        for entry in entries {
            let (name, path) = (entry.file_name().to_string_lossy().into_owned(), entry.path());
            let done = wal.join(format!("archive_status/{name}.done")).exists();
            let precious = match FileName::parse(&name) {
                Some(FileName::Segment(name)) => {
                    let archived = done && cluster.segment(name).is_ok_and(|segment| inventory.has(segment));
                    !archived && datadir::holds_its_segment(&path, name, cluster.identity())
                }
                Some(FileName::History(timeline)) => !inventory.histories.contains(&timeline),
                Some(FileName::Partial(_)) => true,
                _ => false,
            };
            if precious {
                DirBuilder::new().recursive(true).mode(0o700).create(&aside)?;
                fs::rename(&path, aside.join(&name))?;
                moved = true;
            } else if !name.starts_with(SET_ASIDE) && name != "lost+found" {
                doomed.push(path);
            }
        }
        doomed.iter().try_for_each(|path| remove(path))?;
        Ok(moved.then_some(aside))
    }

    /// Makes everything durable, and then the directory one that can start.
    pub(super) fn finish(&self, control: &ControlFile) -> Result<()> {
        let mut pending: Vec<PathBuf> =
            self.places.values().map(|place| place.join(self.layout.version_directory())).collect();
        pending.extend([self.root.clone(), self.root.join("pg_wal/.")]);
        let mut paths: Vec<PathBuf> = self
            .places
            .values()
            .chain([&self.root])
            .flat_map(|path| path.ancestors().take(2))
            .map(Path::to_owned)
            .collect();
        while let Some(folder) = pending.pop() {
            for entry in if_there(fs::read_dir(&folder))?.into_iter().flatten() {
                let entry = entry?;
                match entry.file_type()? {
                    kind if kind.is_dir() && entry.file_name() != "lost+found" => pending.push(entry.path()),
                    kind if kind.is_file() => paths.push(entry.path()),
                    _ => {}
                }
            }
            paths.push(folder);
        }
        // Threads that wait together share the file system's commits.
        parallel::map(&paths, 16, |path| match File::open(path) {
            // A tablespace that was dropped, or a parent that may be entered but not read.
            Err(error)
                if matches!(
                    error.kind(),
                    std::io::ErrorKind::NotFound | std::io::ErrorKind::PermissionDenied
                ) =>
            {
                Ok(())
            }
            file => file
                .and_then(|file| file.sync_all())
                .with_context(|| format!("cannot sync {}", path.display())),
        })?;

        // pg_control goes last: a directory without it cannot start, so a crash above leaves nothing that looks whole.
        write_durably(&self.root.join(ControlFile::PATH), &control.to_bytes())?;
        fs::remove_file(self.root.join(UNFINISHED))?;
        Ok(File::open(&self.root)?.sync_all()?)
    }
}

/// The name of something in a directory, unless it is absent or holds only what is `tolerated`.
fn first_foreign_entry(directory: &Path, tolerated: impl Fn(&str) -> bool) -> Result<Option<String>> {
    let entries = match fs::read_dir(directory) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
        entries => entries.with_context(|| format!("cannot look into {}", directory.display()))?,
    };
    for entry in entries {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if name != "lost+found" && !tolerated(&name) {
            return Ok(Some(name));
        }
    }
    Ok(None)
}

fn write_durably(path: &Path, content: &[u8]) -> Result<()> {
    let folder = path.parent().unwrap_or(path);
    let mut staged = tempfile::NamedTempFile::new_in(folder)?;
    std::io::Write::write_all(&mut staged, content)?;
    staged.as_file().sync_all()?;
    staged.persist(path)?;
    Ok(File::open(folder)?.sync_all()?)
}

/// Removes a file, a link or a tree. Links are never followed.
pub(super) fn remove(path: &Path) -> Result<()> {
    let removed = fs::symlink_metadata(path)
        .and_then(|found| if found.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) });
    if_there(removed).map(drop).with_context(|| format!("cannot remove {}", path.display()))
}
