//! The files that replay works on.

mod directory;
mod writeback;

use std::io;

pub use directory::Directory;
pub use writeback::Writeback;

/// A data directory, or something that stands in for one.
///
/// Paths are relative to the data directory and lead through `pg_tblspc/OID` into tablespaces. Calls come from many
/// threads. One file may be open in several of them, but they then read and write separate ranges and leave its
/// length alone. Nothing needs to be durable until the caller of [`replay`](crate::replay) makes it so.
pub trait Storage: Sync {
    /// Opens a file for reading and writing, if it exists.
    fn open(&self, path: &str) -> io::Result<Option<Box<dyn File + '_>>>;

    /// Opens a file for reading and writing. It is created, with its parents, if absent, and kept as it is otherwise.
    fn create(&self, path: &str) -> io::Result<Box<dyn File + '_>>;

    /// Removes a file, and says whether there was one.
    fn remove(&self, path: &str) -> io::Result<bool>;

    /// The names of the plain files in a directory. An absent directory has none.
    fn list(&self, directory: &str) -> io::Result<Vec<String>>;

    /// The names of the directories in a directory, and of the links to such.
    fn list_directories(&self, directory: &str) -> io::Result<Vec<String>>;

    /// Makes a directory and its parents, where absent.
    fn make_directory(&self, path: &str) -> io::Result<()>;

    /// Removes a directory and everything in it, if it exists.
    fn remove_directory(&self, path: &str) -> io::Result<()>;

    /// Copies a file to a path that is free, in a directory that exists.
    fn copy(&self, from: &str, to: &str) -> io::Result<()>;

    /// Makes `pg_tblspc/OID` lead to a place for a tablespace, unless it already does. `location` is where the
    /// primary put it, which may well be in use by the primary.
    fn link_tablespace(&self, oid: u32, location: &std::path::Path) -> io::Result<()>;

    /// Removes `pg_tblspc/OID`, if it exists. The cluster's files in the tablespace are already gone.
    fn unlink_tablespace(&self, oid: u32) -> io::Result<()>;
}

/// An open file of a [`Storage`].
pub trait File {
    /// The length in bytes.
    fn length(&self) -> io::Result<u64>;

    /// Cuts the file, or extends it with zeros.
    fn set_length(&self, length: u64) -> io::Result<()>;

    /// Fills `buffer` as far as the file goes, and returns how far that was.
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize>;

    /// Writes all of `bytes`. A gap between the file's end and `offset` becomes zeros.
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;

    /// A hint that the range is unlikely to change again, and can start on its way to the disk.
    fn start_writeback(&self, _offset: u64, _length: u64) {}
}

/// The contents of a small file, if it exists.
pub(crate) fn read_file(storage: &dyn Storage, path: &str) -> io::Result<Option<Vec<u8>>> {
    let Some(file) = storage.open(path)? else { return Ok(None) };
    let mut bytes = vec![0; file.length()? as usize];
    let length = file.read_at(&mut bytes, 0)?;
    bytes.truncate(length);
    Ok(Some(bytes))
}

/// Creates a small file or replaces its contents.
pub(crate) fn write_file(storage: &dyn Storage, path: &str, bytes: &[u8]) -> io::Result<()> {
    let file = storage.create(path)?;
    file.write_at(bytes, 0)?;
    file.set_length(bytes.len() as u64)
}
