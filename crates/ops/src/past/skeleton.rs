//! A data directory that holds the few small files which a server reads whole, and placeholders for all others.
//!
//! PostgreSQL takes zeros for an empty page, so a plain sparse file would lose rows silently. A placeholder has its true
//! length, but may only be written: the kernel refuses every read that does not go through the shim.

use std::collections::HashMap;
use std::fs::{DirBuilder, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Mutex;

use anyhow::{Context, Result};
use pgreel_base::{if_there, lock, parallel, refused};
use pgreel_datadir::{PAGE_SIZE, RelationPath, SEGMENT_PAGES};
use pgreel_redo::{Directory, File, Storage};
use pgreel_repo::backup::Node;
use pgreel_repo::wal::index::ForkId;
use pgreel_snapshot::{AsOf, CachedFiles, EntryNumber, ForkNumber};

const WRITE_ONLY: u32 = 0o200;
/// A backup need not have the folders whose content it leaves out.
const FOLDERS: [&str; 2] = ["pg_wal/archive_status", "pg_tblspc"];

/// What a placeholder stands for.
#[derive(Clone, Copy)]
pub(super) enum Source {
    /// So many of a fork's pages, from a block on.
    Relation { fork: ForkNumber, first: u32, pages: u32 },
    /// A file of the backup that the WAL has left alone.
    Stored(EntryNumber),
}

pub(super) struct Skeleton<'a> {
    files: &'a CachedFiles,
    root: &'a Path,
    directory: Directory<'a>,
    /// The files of transactions' state that are still placeholders. They can add up to gigabytes.
    unfetched: Mutex<HashMap<String, EntryNumber>>,
}

fn make_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Gives the file's inode.
fn make_placeholder(path: &Path, length: u64) -> io::Result<u64> {
    let file = OpenOptions::new().write(true).create_new(true).mode(WRITE_ONLY).open(path)?;
    if length > 0 {
        file.set_len(length)?;
    }
    Ok(file.metadata()?.ino())
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

/// Some file systems ignore modes, and so does a process with the capability to override them.
fn ensure_placeholders_work(root: &Path) -> Result<()> {
    let path = root.join("probe");
    make_placeholder(&path, 1).with_context(|| cannot_write(&path))?;
    let is_refused =
        std::fs::File::open(&path).is_err_and(|error| error.kind() == ErrorKind::PermissionDenied);
    if !is_refused || fs_err::metadata(&path)?.mode() & 0o777 != WRITE_ONLY {
        return Err(refused!(
            "a file's mode does not keep this user from reading it in the scratch directory"
        )
        .with_detail("The server would take the pages that are not fetched yet for empty ones.")
        .with_hint(
            "give --scratch a local file system, and run without CAP_DAC_OVERRIDE and CAP_DAC_READ_SEARCH.",
        )
        .into());
    }
    Ok(fs_err::remove_file(path)?)
}

impl<'a> Skeleton<'a> {
    /// Makes `root` hold the backup, but for relations and for all that a server which only reads can do without.
    pub fn lay_down(files: &'a CachedFiles, root: &'a Path) -> Result<Skeleton<'a>> {
        for folder in FOLDERS.map(|folder| root.join(folder)) {
            make_folder(&folder).with_context(|| cannot_write(&folder))?;
        }
        ensure_placeholders_work(root)?;
        let place_tablespace = |oid, _: &Path| Ok(root.with_extension(format!("tablespace{oid}")));
        let directory = Directory::new(root, place_tablespace)?;
        for tablespace in files.backup.tablespaces() {
            directory.link_tablespace(tablespace.oid, &tablespace.location)?;
        }

        let (mut whole, mut unfetched) = (Vec::new(), HashMap::new());
        for (number, entry) in files.backup.manifest.entries.iter().enumerate() {
            let Ok(name) = str::from_utf8(&entry.path) else { continue };
            let (top, last) =
                (name.split('/').next().unwrap_or(name), name.rsplit('/').next().unwrap_or(name));
            let made = match (&entry.node, top, last) {
                _ if !top.starts_with("pg_") && !matches!(top, "base" | "global" | "PG_VERSION") => continue,
                (Node::Directory, ..) => make_folder(&root.join(name)),
                (Node::File { size, .. }, "pg_xact" | "pg_multixact", _) => {
                    unfetched.insert(name.to_owned(), number);
                    make_placeholder(&root.join(name), *size).map(drop)
                }
                (Node::File { .. }, "pg_twophase", _)
                | (Node::File { .. }, _, "PG_VERSION" | "pg_filenode.map") => {
                    whole.push((root.join(name), number));
                    continue;
                }
                _ => continue,
            };
            made.with_context(|| cannot_write(&root.join(name)))?;
        }
        let threads = files.backup.pages.cluster().repository().transfers();
        parallel::map(whole, threads, |(path, number)| {
            anyhow::Ok(fs_err::write(path, files.content(number)?)?)
        })?;
        Ok(Skeleton { files, root, directory, unfetched: Mutex::new(unfetched) })
    }

    /// A part of a file that is no relation. It is shorter where the file ends, or is absent.
    pub fn read(&self, path: &str, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let read = self.open(path).and_then(|file| file.map_or(Ok(0), |file| file.read_at(buffer, offset)));
        read.map_err(|error| error.downcast::<pgreel_base::Error>().map_or_else(Into::into, Into::into))
    }

    /// Adds the placeholders of the relations, and says what each of all stands for, by its inode.
    pub fn add_relations(&self, as_of: &AsOf) -> Result<HashMap<u64, Source>> {
        // A server that replicates nothing has no room for the origins of a prepared transaction.
        if_there(fs_err::remove_file(self.root.join("pg_logical/replorigin_checkpoint")))?;
        let (layout, mut sources) = (self.files.backup.control.layout(), HashMap::new());
        for (name, &entry) in lock(&self.unfetched).iter() {
            sources.insert(fs_err::metadata(self.root.join(name))?.ino(), Source::Stored(entry));
        }
        let forks: Vec<_> = as_of.forks().enumerate().collect();
        let folder_of = |(_, (fork, _)): &(_, (ForkId, _))| (fork.rel.tablespace, fork.rel.database);
        // A folder is locked while a file is made in it, so each thread takes another.
        let folders: Vec<_> = forks.chunk_by(|a, b| folder_of(a) == folder_of(b)).collect();
        let made = parallel::map(folders, self.files.backup.pages.cluster().repository().jobs(), |forks| {
            let (tablespace, database) = folder_of(&forks[0]);
            // No record makes a database's folder in a tablespace.
            let (folder, mut made) =
                (self.root.join(layout.database_directory(tablespace, database)), Vec::new());
            make_folder(&folder).with_context(|| cannot_write(&folder))?;
            for &(number, (fork, length)) in forks {
                for segment in 0..length.div_ceil(SEGMENT_PAGES).max(1) {
                    let file = RelationPath { rel: fork.rel, fork: fork.fork(), segment };
                    let (path, first) = (self.root.join(file.format(layout)), file.first_block());
                    let pages = (length - first).min(SEGMENT_PAGES);
                    let inode = make_placeholder(&path, u64::from(pages) * PAGE_SIZE as u64);
                    made.push((
                        inode.with_context(|| cannot_write(&path))?,
                        Source::Relation { fork: number, first, pages },
                    ));
                }
            }
            anyhow::Ok(made)
        })?;
        sources.extend(made.into_iter().flatten());
        Ok(sources)
    }

    fn fetch(&self, path: &str) -> io::Result<()> {
        let mut unfetched = lock(&self.unfetched);
        if let Some(&entry) = unfetched.get(path) {
            let content = self.files.content(entry).map_err(io::Error::other)?;
            self.directory.remove(path)?;
            self.directory.create(path)?.write_at(&content, 0)?;
            unfetched.remove(path);
        }
        Ok(())
    }
}

/// Replay only removes and copies the folders of databases and tablespaces, which hold no placeholder yet.
impl Storage for Skeleton<'_> {
    fn open(&self, path: &str) -> io::Result<Option<Box<dyn File + '_>>> {
        self.fetch(path).and_then(|()| self.directory.open(path))
    }

    fn create(&self, path: &str) -> io::Result<Box<dyn File + '_>> {
        self.fetch(path).and_then(|()| self.directory.create(path))
    }

    fn remove(&self, path: &str) -> io::Result<bool> {
        lock(&self.unfetched).remove(path);
        self.directory.remove(path)
    }

    fn list(&self, directory: &str) -> io::Result<Vec<String>> {
        self.directory.list(directory)
    }

    fn list_directories(&self, directory: &str) -> io::Result<Vec<String>> {
        self.directory.list_directories(directory)
    }

    fn make_directory(&self, path: &str) -> io::Result<()> {
        self.directory.make_directory(path)
    }

    fn remove_directory(&self, path: &str) -> io::Result<()> {
        self.directory.remove_directory(path)
    }

    fn copy(&self, from: &str, to: &str) -> io::Result<()> {
        self.directory.copy(from, to)
    }

    fn link_tablespace(&self, oid: u32, location: &Path) -> io::Result<()> {
        self.directory.link_tablespace(oid, location)
    }

    fn unlink_tablespace(&self, oid: u32) -> io::Result<()> {
        self.directory.unlink_tablespace(oid)
    }
}
