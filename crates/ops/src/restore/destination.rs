//! The places that a restore writes to, and the checks that they belong to nobody else.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use pgreel_base::{parallel, refused};
use pgreel_datadir::{BackupLabel, ControlFile, Layout};
use pgreel_repo::Cluster;

use super::{Request, old_copy};
use crate::datadir;
use pgreel_base::if_there;

/// Marks a directory in which a restore has begun and not finished, and names the cluster.
pub(super) const UNFINISHED: &str = "pgreel-restore-unfinished";

pub(super) struct Destination {
    pub root: PathBuf,
    pub layout: Layout,
    /// Where each tablespace goes, by the path that it had on the server.
    places: BTreeMap<PathBuf, PathBuf>,
    /// Files may be there already.
    pub occupied: bool,
}

impl Destination {
    /// Checks the directory and every tablespace, and writes nothing.
    pub(super) fn inspect(
        request: &Request,
        cluster: &Cluster,
        layout: Layout,
        tablespaces: impl Iterator<Item = PathBuf>,
    ) -> Result<Destination> {
        let root = std::path::absolute(&request.placement.directory)?;
        if let Some(pid) = datadir::running_server(&root)? {
            bail!(
                refused!("a server is running in {}, as process {pid}", root.display())
                    .with_hint("stop it first, or restore somewhere else.")
            );
        }
        let occupied = first_foreign_entry(&root, |_| false)?.is_some();
        if occupied {
            ensure!(
                request.placement.delta,
                refused!("{} is not empty", root.display()).with_hint(
                    "choose an empty directory, or give --delta to restore over an old copy of this cluster."
                )
            );
            old_copy::ensure_copy_of(&root, cluster)?;
        }

        ensure_writable(&root)?;
        let mut destination = Destination { root, layout, places: BTreeMap::new(), occupied };
        let own = old_copy::linked_places(&destination.root);
        for original in tablespaces {
            let mapped = request.placement.tablespace_map.iter().find(|(old, _)| *old == original);
            let place = std::path::absolute(mapped.map_or(&original, |(_, new)| new))?;
            let clash = destination.places.iter().any(|(other, taken)| *other != original && *taken == place);
            ensure!(
                !clash && !place.starts_with(&destination.root),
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
                    refused!("the tablespace directory {} is in use: it holds {name}", place.display())
                        .with_hint(format!(
                            "give it another place with --tablespace-map '{}=NEW'.",
                            original.display()
                        ))
                );
            }
            ensure_writable(&place)?;
            destination.places.insert(original, place);
        }
        if let Some((old, _)) =
            request.placement.tablespace_map.iter().find(|(old, _)| !destination.places.contains_key(old))
        {
            let known: Vec<String> =
                destination.places.keys().map(|path| path.display().to_string()).collect();
            bail!(
                refused!("--tablespace-map names {}, which is no tablespace of this restore", old.display())
                    .with_detail(format!(
                        "Its tablespaces are: {}",
                        if known.is_empty() { "none".into() } else { known.join(", ") }
                    ))
            );
        }
        if occupied {
            destination.ensure_nothing_else_is_overwritten(request)?;
        }
        Ok(destination)
    }

    fn ensure_nothing_else_is_overwritten(&self, request: &Request) -> Result<()> {
        let (wal, tablespaces) = (self.root.join("pg_wal"), self.places.values().cloned());
        let outside: Vec<PathBuf> =
            tablespaces.chain([wal]).filter_map(|path| fs::canonicalize(path).ok()).collect();
        old_copy::ensure_unshared(&self.root, &outside)?;
        // These are the program, the repository, the settings and the key.
        let needed = request
            .resources
            .program
            .iter()
            .map(Path::new)
            .filter(|path| path.is_absolute())
            .filter_map(|path| fs::canonicalize(path).ok());
        let root = fs::canonicalize(&self.root)?;
        for path in needed {
            ensure!(
                !outside.iter().chain([&root]).any(|place| path.starts_with(place)),
                refused!("--delta would remove {}", path.display())
                    .with_hint("move it out of the data directory first.")
            );
        }
        Ok(())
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
            remove(&self.root.join(BackupLabel::PATH))
        };
        claim().with_context(|| format!("cannot restore into {}", self.root.display()))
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

/// Fails if this user could neither write into `directory` nor make it.
fn ensure_writable(directory: &Path) -> Result<()> {
    let nearest = directory.ancestors().find(|path| path.exists()).unwrap_or(directory);
    rustix::fs::access(nearest, rustix::fs::Access::WRITE_OK).map_err(|error| {
        anyhow!(refused!("cannot write into {}: {error}", nearest.display()).with_hint(format!(
            "choose another place, or make it first: `sudo install -d -o postgres {}`.",
            crate::shell_text(&directory.to_string_lossy())
        )))
    })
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

pub(super) fn write_durably(path: &Path, content: &[u8]) -> Result<()> {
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
