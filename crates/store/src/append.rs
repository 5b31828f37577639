//! Files in a directory that grow by small, durable steps.
//!
//! Each is filled with zeros beforehand, on another thread. A sync then has no size or extent to record, and costs one
//! write to the disk instead of a commit of the file system's journal.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use pgreel_base::{Result, if_there, sync_folder};
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
use tempfile::NamedTempFile;

use super::Appender;
use super::directory::{Directory, STAGED, failed, name_if_free};

/// Larger writes would make the kernel cache the file in large pieces, which are slow to change a little.
const ZEROS: [u8; 8192] = [0; 8192];

pub(super) struct FileAppender {
    directory: Arc<Directory>,
    folder: PathBuf,
    capacity: u64,
    spare: Option<JoinHandle<io::Result<NamedTempFile>>>,
    current: Option<Current>,
}

struct Current {
    file: File,
    path: PathBuf,
    len: u64,
}

impl FileAppender {
    pub(super) fn new(directory: Directory, folder: PathBuf, capacity: u64) -> FileAppender {
        let mut appender =
            FileAppender { directory: Arc::new(directory), folder, capacity, spare: None, current: None };
        appender.order_spare();
        appender
    }

    fn order_spare(&mut self) {
        let (directory, folder, capacity) = (self.directory.clone(), self.folder.clone(), self.capacity);
        self.spare = Some(thread::spawn(move || {
            directory.folder(&folder)?;
            let mut spare = tempfile::Builder::new().prefix(STAGED).tempfile_in(&folder)?;
            (0..capacity).step_by(ZEROS.len()).try_for_each(|_| spare.as_file_mut().write_all(&ZEROS))?;
            spare.as_file().sync_data()?;
            Ok(spare)
        }));
    }

    fn take_spare(&mut self) -> io::Result<NamedTempFile> {
        let made = self.spare.take().and_then(|maker| maker.join().ok());
        made.unwrap_or_else(|| Err(io::Error::other("no file was prepared")))
    }

    fn publish(&mut self, path: PathBuf, content: &[u8]) -> io::Result<Current> {
        let spare = match self.take_spare() {
            Ok(spare) if spare.path().exists() => spare,
            // One that waited for long may have been swept away.
            _ => {
                self.order_spare();
                self.take_spare()?
            }
        };
        spare.as_file().write_all_at(content, 0)?;
        spare.as_file().sync_data()?;
        let file = name_if_free(spare, &path)?;
        sync_folder(&self.folder)?;
        self.order_spare();
        Ok(Current { file, path, len: content.len() as u64 })
    }
}

impl Appender for FileAppender {
    fn begin(&mut self, name: &str, content: &[u8]) -> Result<()> {
        let path = self.folder.join(name);
        self.current = None;
        self.current = Some(self.publish(path.clone(), content).map_err(failed("write", &path))?);
        Ok(())
    }

    fn append(&mut self, content: &[u8]) -> Result<bool> {
        let fits = |current: &Current| current.len + content.len() as u64 <= self.capacity;
        let Some(mut current) = self.current.take().filter(fits) else { return Ok(false) };
        let write = || {
            current.file.write_all_at(content, current.len)?;
            current.file.sync_data()?;
            // Writing to a deleted file succeeds.
            if !current.has_its_name()? {
                return Err(io::Error::other("it was removed while in use"));
            }
            Ok(())
        };
        if let Err(error) = write() {
            // After a failed sync the kernel may go on serving bytes that are not on the disk.
            let _ = current.file.set_len(current.len);
            return Err(failed("write", &current.path)(error));
        }
        current.len += content.len() as u64;
        self.current = Some(current);
        Ok(true)
    }
}

impl Current {
    /// The link count alone does not tell: NFS keeps a removed file under a hidden name for as long as it is open.
    ///
    /// It asks for nothing else. Once a file's times have been looked at, Linux gives the next write a new one, and the
    /// sync after it then has the inode to write as well.
    fn has_its_name(&self) -> io::Result<bool> {
        let found = statx(CWD, &self.path, AtFlags::empty(), StatxFlags::NLINK).map_err(io::Error::from);
        Ok(if_there(found)?.is_some_and(|file| file.stx_nlink > 0))
    }
}

impl Drop for FileAppender {
    fn drop(&mut self) {
        let _removed_on_drop = self.take_spare();
    }
}
