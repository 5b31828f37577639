//! A store in a local or mounted directory.
//!
//! `object_store` has one too, but it leaves out of a listing any entry that it cannot look at, makes a vanished
//! root anew on the next write, and syncs the folder once per file. The first would let `expire` delete live data,
//! and the second would acknowledge WAL written under an unmounted disk.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use jiff::Timestamp;
use pgreel_base::{Error, Result, if_there, lock, refused, sync_folder};
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, UTIME_NOW};
use rustix::io::Errno;
use tempfile::NamedTempFile;

use super::append::FileAppender;
use super::{Appender, Listed, Listing, Store};
use crate::MARKER;

/// Begins the name of a file that is still being written.
pub(super) const STAGED: &str = ".staged-";
const REMEMBERED_FOLDERS: usize = 64;
/// With fewer bytes free, archiving is about to fail.
const SHORT_OF_SPACE: u64 = 1 << 30;

pub(super) struct Directory {
    root: PathBuf,
    /// Folders that are known to be durable themselves.
    folders: Mutex<HashMap<PathBuf, Arc<SharedSync>>>,
    /// A write has found no room. Only that shows a quota.
    was_full: AtomicBool,
}

/// Lets one sync of a folder serve every change made before it began.
#[derive(Default)]
pub(super) struct SharedSync {
    requested: AtomicU64,
    completed: Mutex<u64>,
}

impl SharedSync {
    fn sync(&self, folder: &Path) -> io::Result<()> {
        let ticket = self.requested.fetch_add(1, SeqCst) + 1;
        let mut completed = lock(&self.completed);
        if *completed < ticket {
            let covered = self.requested.load(SeqCst);
            sync_folder(folder)?;
            *completed = covered;
        }
        Ok(())
    }
}

impl Directory {
    pub(super) fn new(root: PathBuf) -> Directory {
        Directory { root, folders: Mutex::default(), was_full: AtomicBool::default() }
    }

    /// Makes a folder and its parents below the root, which it never makes.
    pub(super) fn folder(&self, folder: &Path) -> io::Result<Arc<SharedSync>> {
        if let Some(known) = lock(&self.folders).get(folder) {
            return Ok(known.clone());
        }
        if let Some(parent) = folder.parent().filter(|_| folder != self.root) {
            if !self.root.join(MARKER).try_exists()? {
                return Err(io::Error::other("the repository is no longer there"));
            }
            let parent_sync = self.folder(parent)?;
            match DirBuilder::new().mode(0o700).create(folder) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
                // Also when it was there: whoever made it may have died before this step.
                _ => parent_sync.sync(parent)?,
            }
        } else {
            self.check_owner()?;
        }
        let mut folders = lock(&self.folders);
        if folders.len() >= REMEMBERED_FOLDERS {
            folders.clear();
        }
        Ok(folders.entry(folder.to_owned()).or_default().clone())
    }

    /// Root may write anywhere, but its private files would lock the repository's owner out.
    fn check_owner(&self) -> io::Result<()> {
        let owner = fs::metadata(&self.root)?.uid();
        if rustix::process::geteuid().is_root() && owner != 0 {
            let error = refused!(
                "the repository belongs to user id {owner}, who could not read what root writes there"
            );
            return Err(io::Error::other(
                error.with_hint("run pgreel as that user, as in `sudo -u postgres pgreel ...`."),
            ));
        }
        Ok(())
    }

    fn put(&self, key: &str, content: &[u8], overwrite: bool) -> Result<bool> {
        let path = self.root.join(key);
        self.write_file(&path, content, overwrite).map_err(failed("write", &path)).inspect_err(|error| {
            self.was_full.fetch_or(error.kind() == pgreel_base::ErrorKind::Full, SeqCst);
        })
    }

    fn write_file(&self, path: &Path, content: &[u8], overwrite: bool) -> io::Result<bool> {
        let folder = path.parent().unwrap_or(&self.root);
        let stage = || {
            let sync = self.folder(folder)?;
            io::Result::Ok((sync, tempfile::Builder::new().prefix(STAGED).tempfile_in(folder)?))
        };
        let (sync, mut staged) = stage().or_else(|error| {
            // A remembered folder may have been emptied and removed since.
            lock(&self.folders).clear();
            if error.kind() == ErrorKind::NotFound { stage() } else { Err(error) }
        })?;
        staged.as_file_mut().write_all(content)?;
        staged.as_file().sync_data()?;
        let stored = match if overwrite {
            staged.persist(path).map_err(Into::into)
        } else {
            name_if_free(staged, path)
        } {
            Ok(_) => true,
            Err(error) if error.kind() == ErrorKind::AlreadyExists => false,
            Err(error) => return Err(error),
        };
        sync.sync(folder)?;
        Ok(stored)
    }
}

impl Store for Directory {
    fn prepare(&self) -> Result<()> {
        let make = || {
            let new: Vec<&Path> = self.root.ancestors().take_while(|path| !path.exists()).collect();
            DirBuilder::new().recursive(true).mode(0o700).create(&self.root)?;
            new.iter().filter_map(|path| path.parent()).try_for_each(sync_folder)
        };
        make().map_err(failed("create", &self.root))
    }

    fn get(&self, key: &str, range: Option<Range<u64>>) -> Result<Option<Bytes>> {
        let path = self.root.join(key);
        let read = || {
            let Some(range) = range else { return fs::read(&path) };
            let mut file = File::open(&path)?;
            file.seek(SeekFrom::Start(range.start))?;
            let len = range.end - range.start;
            let mut content = Vec::with_capacity(len.min(1 << 25) as usize);
            file.take(len).read_to_end(&mut content)?;
            Ok(content)
        };
        Ok(if_there(read()).map_err(failed("read", &path))?.map(Bytes::from))
    }

    fn create(&self, key: &str, content: Bytes) -> Result<bool> {
        self.put(key, &content, false)
    }

    fn try_create(&self, key: &str, content: Bytes) -> Result<Option<bool>> {
        let path = self.root.join(key);
        match self.write_file(&path, &content, false) {
            Err(error) if error.kind() == ErrorKind::Unsupported => Ok(None),
            other => other.map(Some).map_err(failed("write", &path)),
        }
    }

    fn replace(&self, key: &str, content: Bytes) -> Result<()> {
        self.put(key, &content, true).map(drop)
    }

    fn delete(&self, key: &str) -> Result<()> {
        let path = self.root.join(key);
        let folder = path.parent().unwrap_or(&self.root);
        let remove = || fs::remove_file(&path).and_then(|()| self.folder(folder)?.sync(folder));
        if_there(remove()).map(drop).map_err(failed("remove", &path))
    }

    fn discard(&self, key: &str) -> Result<()> {
        let path = self.root.join(key);
        if_there(fs::remove_file(&path)).map(drop).map_err(failed("remove", &path))
    }

    fn list(&self, folder: &str) -> Result<Listing> {
        let path = self.root.join(folder);
        let mut listing = read_folder(&path).map_err(failed("list", &path))?;
        listing.objects.retain(|object| !object.name.starts_with(STAGED));
        Ok(listing)
    }

    fn secure(&self, key: &str) -> Result<bool> {
        let path = self.root.join(key);
        let sync = || {
            File::open(&path)?.sync_data()?;
            sync_folder(path.parent().unwrap_or(&self.root))
        };
        Ok(if_there(sync()).map_err(failed("sync", &path))?.is_some())
    }

    fn is_short_of_space(&self) -> bool {
        // Some mounts of buckets report no size at all.
        let disk = rustix::fs::statvfs(&self.root).ok().filter(|disk| disk.f_blocks > 0);
        self.was_full.load(SeqCst)
            || disk.is_some_and(|disk| disk.f_bavail.saturating_mul(disk.f_frsize) < SHORT_OF_SPACE)
    }

    fn time(&self) -> Option<Timestamp> {
        // Touching a folder takes no block, and a file server does it by its own clock.
        let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
        rustix::fs::utimensat(
            CWD,
            &self.root,
            &Timestamps { last_access: now, last_modification: now },
            AtFlags::empty(),
        )
        .ok()?;
        fs::metadata(&self.root).and_then(|metadata| metadata.modified()).ok()?.try_into().ok()
    }

    fn appender(&self, folder: &str, capacity: u64) -> Option<Box<dyn Appender>> {
        Some(Box::new(FileAppender::new(Directory::new(self.root.clone()), self.root.join(folder), capacity)))
    }

    fn sweep(&self, before: Timestamp) -> Result<()> {
        let mut pending = vec![self.root.join("clusters")];
        while let Some(folder) = pending.pop() {
            let listing = read_folder(&folder).map_err(failed("list", &folder))?;
            for object in listing.objects.iter().filter(|o| o.name.starts_with(STAGED) && o.modified < before)
            {
                let path = folder.join(&object.name);
                if_there(fs::remove_file(&path)).map_err(failed("remove", &path))?;
            }
            if listing.objects.is_empty() && listing.folders.is_empty() {
                // This fails harmlessly if a writer got there first, and a writer that comes after makes it anew.
                let _ = fs::remove_dir(&folder);
            }
            pending.extend(listing.folders.iter().map(|name| folder.join(name)));
        }
        Ok(())
    }
}

/// Renames with `RENAME_NOREPLACE`, or else makes a hard link. Fails as unsupported if the file system has neither.
pub(super) fn name_if_free(staged: NamedTempFile, path: &Path) -> io::Result<File> {
    staged.persist_noclobber(path).map_err(|failure| match Errno::from_io_error(&failure.error) {
        // This user has just made a file in the folder, so it is no matter of permissions.
        Some(Errno::PERM | Errno::NOTSUP | Errno::NOSYS) => {
            let error = refused!("the file system has neither hard links nor RENAME_NOREPLACE")
                .with_detail("pgreel relies on one of them to keep archived files from being replaced.")
                .with_hint("use another file system. For a mounted bucket, give the bucket's own address.");
            io::Error::new(ErrorKind::Unsupported, error)
        }
        _ => failure.error,
    })
}

fn read_folder(path: &Path) -> io::Result<Listing> {
    let mut listing = Listing::default();
    for entry in if_there(fs::read_dir(path))?.into_iter().flatten() {
        let entry = entry?;
        let Some(mut metadata) = if_there(entry.metadata())? else { continue };
        if metadata.is_symlink() {
            metadata = fs::metadata(entry.path())?;
        }
        let name = entry.file_name().to_string_lossy().into_owned();
        if metadata.is_dir() {
            listing.folders.push(name);
        } else {
            let modified = Timestamp::try_from(metadata.modified()?).unwrap_or_default();
            listing.objects.push(Listed { name, size: metadata.len(), modified });
        }
    }
    Ok(listing.sorted())
}

pub(super) fn failed(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
    use pgreel_base::ErrorKind::{Full, Unavailable};
    move |cause| {
        let context = format!("cannot {action} {}", path.display());
        let cause = match cause.downcast::<Error>() {
            Ok(ours) => return ours.while_doing(context),
            Err(cause) => cause,
        };
        let error = Error::new(Unavailable, cause.to_string()).while_doing(context);
        match cause.kind() {
            ErrorKind::PermissionDenied => error.with_hint(
                "the repository must belong to the server's user and be writable, and pgreel must run as that user.",
            ),
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => error.with_kind(Full).with_hint("make room there, as with `pgreel expire`."),
            // Not taken for damage, since a network file system gives the same error for a server that is away.
            _ if action == "read" && Errno::from_io_error(&cause) == Some(Errno::IO) => error.with_hint(
                "if only this file fails, and keeps failing, the disk has lost it. Move it out of the repository, \
                 and `pgreel verify` says what that costs.",
            ),
            _ => error,
        }
    }
}
