//! Laying a backup's files down, over nothing or over an older copy.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use pgreel_datadir::{BackupLabel, ControlFile};
use pgreel_repo::Cluster;
use pgreel_repo::backup::{Address, EXTENT_SIZE, Entry, FileMap, Manifest, Node, Packs};
use rustix::fs::{FallocateFlags, FsWord, fallocate, fstatfs};

use super::path_of;
use super::site::{Site, UNFINISHED, remove};
use crate::datadir::if_there;
use crate::{Progress, parallel};

/// Files are restored in groups of about this size, which bounds the list of extents in memory.
const GROUP_BYTES: u64 = 16 << 30;

struct Destination<'a> {
    path: PathBuf,
    size: u64,
    map: &'a FileMap,
}

/// An extent that is to be written.
struct Wanted {
    address: Address,
    file: u32,
    number: u32,
}

/// Makes the directory hold exactly the backup's files, except for the label and the control file.
pub(super) fn lay_down(
    cluster: &Cluster,
    manifest: &Manifest,
    packs: &Packs,
    site: &Site,
    progress: &dyn Progress,
) -> Result<()> {
    progress.begin("restoring", manifest.info.bytes);
    let mut files = Vec::new();
    if site.occupied {
        remove_strangers(manifest, site, &site.root, b"")?;
    }
    for entry in &manifest.entries {
        let path = site.root.join(entry.path());
        let made = match &entry.node {
            Node::File { .. }
                if [ControlFile::PATH, BackupLabel::PATH]
                    .map(str::as_bytes)
                    .contains(&entry.path.as_slice()) =>
            {
                Ok(())
            }
            Node::File { size, map } => {
                files.push(Destination { path: path.clone(), size: *size, map });
                Ok(())
            }
            Node::Directory => DirBuilder::new().recursive(true).mode(0o700).create(&path),
            Node::Tablespace { location } => {
                std::os::unix::fs::symlink(&site.places()[&path_of(location)], &path)
            }
        };
        made.with_context(|| format!("cannot create {}", path.display()))?;
        if site.occupied && !matches!(entry.node, Node::File { .. }) && entry.path != b"pg_wal" {
            remove_strangers(manifest, site, &path, &entry.path)?;
        }
    }
    if site.occupied {
        clear_later_tablespaces(manifest, site)?;
    }

    let mut rest = files.as_slice();
    while !rest.is_empty() {
        let mut bytes = 0;
        let count = rest.iter().take_while(|file| (bytes < GROUP_BYTES, bytes += file.size).0).count();
        write_group(cluster, packs, site, &rest[..count], progress)?;
        rest = &rest[count..];
    }
    Ok(())
}

/// Removes from one folder whatever the backup does not have there, or has as something else.
fn remove_strangers(manifest: &Manifest, site: &Site, folder: &Path, prefix: &[u8]) -> Result<()> {
    let is_tablespace = matches!(manifest.entry(prefix), Some(Entry { node: Node::Tablespace { .. }, .. }));
    for found in fs::read_dir(folder).with_context(|| format!("cannot list {}", folder.display()))? {
        let found = found?;
        let name = found.file_name();
        let path =
            if prefix.is_empty() { name.as_bytes().to_vec() } else { [prefix, name.as_bytes()].join(&b'/') };
        let kind = found.file_type()?;
        let keep = match manifest.entry(&path).map(|entry| &entry.node) {
            _ if path == b"pg_wal" || path == UNFINISHED.as_bytes() || name == "lost+found" => true,
            _ if is_tablespace && name != *site.layout.version_directory() => true,
            Some(Node::File { .. }) => kind.is_file(),
            Some(Node::Directory) => kind.is_dir(),
            Some(Node::Tablespace { .. }) | None => false,
        };
        if !keep {
            remove(&found.path())?;
        }
    }
    Ok(())
}

/// A tablespace that the WAL creates must be empty then, whatever the old copy had in it.
fn clear_later_tablespaces(manifest: &Manifest, site: &Site) -> Result<()> {
    let in_backup: Vec<PathBuf> =
        super::tablespaces_of(manifest).map(|tablespace| tablespace.location).collect();
    let later = site.places().iter().filter(|(original, _)| !in_backup.contains(original));
    later.map(|(_, place)| place.join(site.layout.version_directory())).try_for_each(|path| remove(&path))
}

fn write_group(
    cluster: &Cluster,
    packs: &Packs,
    site: &Site,
    files: &[Destination],
    progress: &dyn Progress,
) -> Result<()> {
    let repository = cluster.repository();
    let prepare = |(index, file): (u32, &Destination)| {
        let wanted = prepare(cluster, file, index, site.occupied)?;
        progress.advance(file.size.saturating_sub((wanted.len() * EXTENT_SIZE) as u64));
        anyhow::Ok(wanted)
    };
    let mut wanted: Vec<Wanted> =
        parallel::map((0..).zip(files), repository.transfers(), prepare)?.into_iter().flatten().collect();
    wanted.sort_unstable_by_key(|extent| extent.address);

    // Pack by pack, so that each is downloaded and decoded once.
    let mut by_pack: Vec<&[Wanted]> = wanted.chunk_by(|a, b| a.address.pack == b.address.pack).collect();
    by_pack.sort_by_key(|group| std::cmp::Reverse(group.len()));
    parallel::map(by_pack, repository.transfers(), |group| {
        let pack = group[0].address.pack;
        let slots: Vec<u32> = group.iter().map(|extent| extent.address.slot).collect();
        packs.read(pack, &slots, |frame, places| {
            for of_file in places.chunk_by(|(a, _), (b, _)| group[*a].file == group[*b].file) {
                let file = &files[group[of_file[0].0].file as usize];
                let cannot_write = || format!("cannot write {}", file.path.display());
                let output = OpenOptions::new().write(true).open(&file.path).with_context(cannot_write)?;
                for run in of_file.chunk_by(|(a, left), (b, right)| {
                    group[*a].number + 1 == group[*b].number && left.end == right.start
                }) {
                    let offset = u64::from(group[run[0].0].number) * EXTENT_SIZE as u64;
                    let content = &frame[run[0].1.start..run[run.len() - 1].1.end];
                    if content.len() as u64 != ((run.len() * EXTENT_SIZE) as u64).min(file.size - offset) {
                        return Err(packs.misfit(pack).into());
                    }
                    output.write_all_at(content, offset).with_context(cannot_write)?;
                    progress.advance(content.len() as u64);
                }
            }
            anyhow::Ok(())
        })
    })?;
    Ok(())
}

/// Gives a file its length, and returns the extents that it does not have yet.
fn prepare(cluster: &Cluster, file: &Destination, index: u32, may_exist: bool) -> Result<Vec<Wanted>> {
    let extents = cluster.load_map(file.map, file.size)?;
    let cannot_write = || format!("cannot write {}", file.path.display());
    let mut old = if may_exist { if_there(File::open(&file.path)).with_context(cannot_write)? } else { None }
        .map(|file| std::io::BufReader::with_capacity(1 << 20, file));
    let mut buffer = [0; EXTENT_SIZE];
    let mut wanted = Vec::with_capacity(extents.len());
    for (number, extent) in (0..).zip(extents) {
        let content = &mut buffer
            [..(file.size - u64::from(number) * EXTENT_SIZE as u64).min(EXTENT_SIZE as u64) as usize];
        // What cannot be read is written anew, and so is all that follows it.
        old.take_if(|old| std::io::Read::read_exact(old, content).is_err());
        if old.is_none() || cluster.hash_extent(content) != extent.hash {
            wanted.push(Wanted { address: extent.address, file: index, number });
        }
    }
    let output = OpenOptions::new()
        .write(true)
        .create(true)
        .truncate(false)
        .mode(0o600)
        .open(&file.path)
        .with_context(cannot_write)?;
    if output.metadata()?.len() != file.size {
        preallocate(&output, file.size);
        output.set_len(file.size).with_context(cannot_write)?;
    }
    Ok(wanted)
}

/// On ext4 and XFS, writing into blocks that are allocated costs less. Elsewhere it can turn compression off.
fn preallocate(file: &File, size: u64) {
    const EXT4: FsWord = 0xEF53;
    const XFS: FsWord = 0x5846_5342;
    if size >= 1 << 20 && fstatfs(file).is_ok_and(|system| matches!(system.f_type, EXT4 | XFS)) {
        // Any failure that matters, the writes meet too.
        let _ = fallocate(file, FallocateFlags::empty(), 0, size);
    }
}
