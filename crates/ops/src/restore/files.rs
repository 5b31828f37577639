//! Laying a backup's files down, over nothing or over an older copy.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use pgreel_base::{Progress, parallel};
use pgreel_datadir::{BackupLabel, ControlFile};
use pgreel_repo::Cluster;
use pgreel_repo::backup::{Entry, FileMap, Manifest, Node, PAGE_SIZE, Page};
use pgreel_snapshot::{PageReader, Snapshot};
use rustix::fs::{FallocateFlags, FsWord, fallocate, fstatfs};

use super::destination::{Destination, UNFINISHED, remove};
use super::path_of;
use pgreel_base::if_there;

/// Files are restored in groups of about this size, which bounds the list of pages in memory.
const GROUP_BYTES: u64 = 16 << 30;

struct OutputFile<'a> {
    path: PathBuf,
    size: u64,
    map: &'a FileMap,
}

/// A page that is to be written.
struct Wanted {
    page: Page,
    file: u32,
    number: u32,
}

/// Makes the directory hold exactly the backup's files, except for the label and the control file.
pub(super) fn lay_down(base: &Snapshot, destination: &Destination, progress: &dyn Progress) -> Result<()> {
    let manifest = &base.manifest;
    progress.begin("restoring", manifest.info.bytes);
    let mut files = Vec::new();
    if destination.occupied {
        remove_strangers(manifest, destination, &destination.root, b"")?;
    }
    for entry in &manifest.entries {
        let path = destination.root.join(entry.path());
        let made = match &entry.node {
            Node::File { .. }
                if [ControlFile::PATH, BackupLabel::PATH]
                    .map(str::as_bytes)
                    .contains(&entry.path.as_slice()) =>
            {
                Ok(())
            }
            Node::File { size, map } => {
                files.push(OutputFile { path: path.clone(), size: *size, map });
                Ok(())
            }
            Node::Directory => DirBuilder::new().recursive(true).mode(0o700).create(&path),
            Node::Tablespace { location } => {
                std::os::unix::fs::symlink(&destination.places()[&path_of(location)], &path)
            }
        };
        made.with_context(|| format!("cannot create {}", path.display()))?;
        if destination.occupied && !matches!(entry.node, Node::File { .. }) && entry.path != b"pg_wal" {
            remove_strangers(manifest, destination, &path, &entry.path)?;
        }
    }
    if destination.occupied {
        clear_later_tablespaces(base, destination)?;
    }

    let (mut first, mut bytes) = (0, 0);
    for (index, file) in files.iter().enumerate() {
        bytes += file.size;
        if bytes >= GROUP_BYTES || index + 1 == files.len() {
            write_group(&base.pages, destination, &files[first..=index], progress)?;
            (first, bytes) = (index + 1, 0);
        }
    }
    Ok(())
}

/// Removes from one folder whatever the backup does not have there, or has as something else.
fn remove_strangers(
    manifest: &Manifest,
    destination: &Destination,
    folder: &Path,
    prefix: &[u8],
) -> Result<()> {
    let is_tablespace = matches!(manifest.entry(prefix), Some(Entry { node: Node::Tablespace { .. }, .. }));
    for found in fs::read_dir(folder).with_context(|| format!("cannot list {}", folder.display()))? {
        let found = found?;
        let name = found.file_name();
        let path =
            if prefix.is_empty() { name.as_bytes().to_vec() } else { [prefix, name.as_bytes()].join(&b'/') };
        let kind = found.file_type()?;
        let keep = match manifest.entry(&path).map(|entry| &entry.node) {
            _ if path == b"pg_wal" || path == UNFINISHED.as_bytes() || name == "lost+found" => true,
            _ if is_tablespace && name != *destination.layout.version_directory() => true,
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
fn clear_later_tablespaces(base: &Snapshot, destination: &Destination) -> Result<()> {
    let in_backup: Vec<PathBuf> = base.tablespaces().map(|tablespace| tablespace.location).collect();
    let later = destination.places().iter().filter(|(original, _)| !in_backup.contains(original));
    later
        .map(|(_, place)| place.join(destination.layout.version_directory()))
        .try_for_each(|path| remove(&path))
}

fn write_group(
    reader: &PageReader,
    destination: &Destination,
    files: &[OutputFile],
    progress: &dyn Progress,
) -> Result<()> {
    let cluster = reader.cluster();
    let repository = cluster.repository();
    let prepare = |(index, file): (u32, &OutputFile)| {
        let wanted = prepare(cluster, file, index, destination.occupied)?;
        progress.advance(file.size.saturating_sub((wanted.len() * PAGE_SIZE) as u64));
        anyhow::Ok(wanted)
    };
    let mut wanted: Vec<Wanted> =
        parallel::map((0..).zip(files), repository.transfers(), prepare)?.into_iter().flatten().collect();
    wanted.sort_unstable_by_key(|wanted| wanted.page.address);

    // Pack by pack, so that each is downloaded and decoded once.
    let mut by_pack: Vec<&[Wanted]> =
        wanted.chunk_by(|a, b| a.page.address.pack == b.page.address.pack).collect();
    by_pack.sort_by_key(|group| std::cmp::Reverse(group.len()));
    parallel::map(by_pack, repository.transfers(), |group| {
        let pack = group[0].page.address.pack;
        let pages: Vec<Page> = group.iter().map(|wanted| wanted.page).collect();
        reader.read(&pages, |frame, places| {
            for of_file in places.chunk_by(|(a, _), (b, _)| group[*a].file == group[*b].file) {
                let file = &files[group[of_file[0].0].file as usize];
                let cannot_write = || format!("cannot write {}", file.path.display());
                let output = OpenOptions::new().write(true).open(&file.path).with_context(cannot_write)?;
                for run in of_file.chunk_by(|(a, left), (b, right)| {
                    group[*a].number + 1 == group[*b].number && left.end == right.start
                }) {
                    let offset = u64::from(group[run[0].0].number) * PAGE_SIZE as u64;
                    let content = &frame[run[0].1.start..run[run.len() - 1].1.end];
                    if content.len() as u64 != ((run.len() * PAGE_SIZE) as u64).min(file.size - offset) {
                        return Err(reader.packs.misfit(pack).into());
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

/// Gives a file its length, and returns the pages that it does not have yet.
fn prepare(cluster: &Cluster, file: &OutputFile, index: u32, may_exist: bool) -> Result<Vec<Wanted>> {
    let pages = cluster.load_map(file.map, file.size)?;
    let cannot_write = || format!("cannot write {}", file.path.display());
    let mut old = if may_exist { if_there(File::open(&file.path)).with_context(cannot_write)? } else { None }
        .map(|file| std::io::BufReader::with_capacity(1 << 20, file));
    let mut buffer = [0; PAGE_SIZE];
    let mut wanted = Vec::with_capacity(pages.len());
    for (number, page) in (0..).zip(pages) {
        let content =
            &mut buffer[..(file.size - u64::from(number) * PAGE_SIZE as u64).min(PAGE_SIZE as u64) as usize];
        // What cannot be read is written anew, and so is all that follows it.
        old.take_if(|old| std::io::Read::read_exact(old, content).is_err());
        if old.is_none() || cluster.hash_page(content) != page.hash {
            wanted.push(Wanted { page, file: index, number });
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
