//! [`Storage`] on a real data directory.

use std::fs::{self, DirBuilder, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use super::writeback::Writeback;
use super::{File, Storage};

type PlaceTablespace<'a> = dyn Fn(u32, &Path) -> io::Result<PathBuf> + Sync + 'a;

/// A data directory on a local file system.
pub struct Directory<'a> {
    root: PathBuf,
    directory_mode: u32,
    place_tablespace: Box<PlaceTablespace<'a>>,
    writeback: Writeback,
}

impl<'a> Directory<'a> {
    /// `place_tablespace` is given the OID and the primary's location of each tablespace that the WAL creates. It
    /// returns the absolute path to use instead, which is created if absent, or refuses with an error. It is the
    /// only guard against writing into another cluster's tablespace.
    pub fn new(
        root: impl Into<PathBuf>,
        place_tablespace: impl Fn(u32, &Path) -> io::Result<PathBuf> + Sync + 'a,
    ) -> io::Result<Self> {
        let root = root.into();
        // Like the server, allow the group to read new files if it may read the data directory.
        let directory_mode = if fs::metadata(&root)?.mode() & 0o750 == 0o750 { 0o750 } else { 0o700 };
        Ok(Self {
            root,
            directory_mode,
            place_tablespace: Box::new(place_tablespace),
            writeback: Writeback::new()?,
        })
    }

    pub fn writeback(&self) -> &Writeback {
        &self.writeback
    }

    fn make_all(&self, path: &Path) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(self.directory_mode).create(path)
    }

    fn open_file(&self, path: &Path, create: bool) -> io::Result<Box<dyn File + '_>> {
        let mode = self.directory_mode & 0o666;
        let file = OpenOptions::new().read(true).write(true).create(create).mode(mode).open(path)?;
        Ok(Box::new(OpenFile { file, path: path.to_owned(), writeback: &self.writeback }))
    }

    fn names_in(
        &self,
        directory: &str,
        is_wanted: fn(&fs::DirEntry) -> io::Result<bool>,
    ) -> io::Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in if_present(fs::read_dir(self.root.join(directory)))?.into_iter().flatten() {
            let entry = entry?;
            if is_wanted(&entry)? {
                // PostgreSQL's own names are ASCII.
                names.extend(entry.file_name().into_string().ok());
            }
        }
        Ok(names)
    }

    fn link(&self, oid: u32) -> PathBuf {
        self.root.join(format!("pg_tblspc/{oid}"))
    }
}

fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

impl Storage for Directory<'_> {
    fn open(&self, path: &str) -> io::Result<Option<Box<dyn File + '_>>> {
        if_present(self.open_file(&self.root.join(path), false))
    }

    fn create(&self, path: &str) -> io::Result<Box<dyn File + '_>> {
        let path = self.root.join(path);
        if let Some(file) = if_present(self.open_file(&path, true))? {
            return Ok(file);
        }
        self.make_all(path.parent().unwrap_or(&self.root))?;
        self.open_file(&path, true)
    }

    fn remove(&self, path: &str) -> io::Result<bool> {
        Ok(if_present(fs::remove_file(self.root.join(path)))?.is_some())
    }

    fn list(&self, directory: &str) -> io::Result<Vec<String>> {
        self.names_in(directory, |entry| Ok(entry.file_type()?.is_file()))
    }

    fn list_directories(&self, directory: &str) -> io::Result<Vec<String>> {
        self.names_in(directory, |entry| Ok(entry.path().is_dir() && entry.file_name() != "lost+found"))
    }

    fn make_directory(&self, path: &str) -> io::Result<()> {
        self.make_all(&self.root.join(path))
    }

    fn remove_directory(&self, path: &str) -> io::Result<()> {
        if_present(fs::remove_dir_all(self.root.join(path))).map(drop)
    }

    fn copy(&self, from: &str, to: &str) -> io::Result<()> {
        fs::copy(self.root.join(from), self.root.join(to)).map(drop)
    }

    fn link_tablespace(&self, oid: u32, location: &Path) -> io::Result<()> {
        let link = self.link(oid);
        // A tablespace created just as the backup began is in both the backup and the WAL.
        if link.is_symlink() {
            return Ok(());
        }
        let target = (self.place_tablespace)(oid, location)?;
        self.make_all(&target)?;
        self.make_all(&self.root.join("pg_tblspc"))?;
        symlink(target, link)
    }

    fn unlink_tablespace(&self, oid: u32) -> io::Result<()> {
        // This removes a link without following it, and an in-place tablespace's directory.
        if_present(fs::remove_dir_all(self.link(oid))).map(drop)
    }
}

struct OpenFile<'a> {
    file: fs::File,
    path: PathBuf,
    writeback: &'a Writeback,
}

impl File for OpenFile<'_> {
    fn length(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    fn set_length(&self, length: u64) -> io::Result<()> {
        self.file.set_len(length)
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let mut filled = 0;
        while filled < buffer.len() {
            match self.file.read_at(&mut buffer[filled..], offset + filled as u64) {
                Ok(0) => break,
                Ok(length) => filled += length,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(filled)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.file.write_all_at(bytes, offset)
    }

    fn start_writeback(&self, offset: u64, length: u64) {
        self.writeback.request(self.path.clone(), offset..offset + length);
    }
}
