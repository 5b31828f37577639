use std::io;

use pgreel_wal::{Lsn, Malformed, ReadError, Record};

/// Why replay stopped. After any of these the storage is partly replayed, and of no use until the base backup is
/// laid down again.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RedoError {
    /// Nothing is known to be wrong, but only PostgreSQL can replay this record. Hand over at a checkpoint before it.
    #[error("the record at {lsn} cannot be replayed natively: {reason}")]
    Unsupported { lsn: Lsn, reason: String },
    /// The backup, the WAL and the chosen checkpoint do not go together.
    #[error("{0}")]
    Plan(String),
    #[error("the WAL at {0} was written with wal_level = minimal, so changes are missing from it")]
    MinimalWal(Lsn),
    #[error("could not get WAL")]
    Fetch(#[source] io::Error),
    #[error("the WAL has {0}")]
    Wal(ReadError),
    #[error("block {block} of {path} in the backup has a wrong checksum or header")]
    DamagedPage { path: String, block: u32 },
    #[error("{path} in the backup {problem}")]
    DamagedFile { path: String, problem: &'static str },
    #[error("the record at {lsn} changes block {block} of {path}, which is missing or was never initialised")]
    MissingPage { lsn: Lsn, path: String, block: u32 },
    #[error("the record at {lsn} does not fit block {block} of {path}: {reason}")]
    Mismatch { lsn: Lsn, path: String, block: u32, reason: String },
    #[error("could not read or write {path}")]
    Storage { path: String, source: io::Error },
    #[error("could not reserve memory for replay")]
    Memory(#[source] io::Error),
}

impl RedoError {
    pub(crate) fn unsupported(record: &Record, reason: impl std::fmt::Display) -> Self {
        let reason = format!("{} {:#04X}: {reason}", record.rmgr(), record.kind());
        Self::Unsupported { lsn: record.lsn(), reason }
    }
}

/// Names the file that an I/O error is about.
pub(crate) trait At<T> {
    fn at(self, path: &str) -> Result<T, RedoError>;
}

impl<T> At<T> for io::Result<T> {
    fn at(self, path: &str) -> Result<T, RedoError> {
        self.map_err(|source| RedoError::Storage { path: path.to_owned(), source })
    }
}

/// Requires that a record was decoded.
pub(crate) fn decoded<T>(record: &Record, result: Result<Option<T>, Malformed>) -> Result<T, RedoError> {
    result
        .map_err(|malformed| RedoError::unsupported(record, malformed))?
        .ok_or_else(|| RedoError::unsupported(record, "its kind is unknown"))
}

pub(crate) fn wrong_length(record: &Record) -> RedoError {
    RedoError::unsupported(record, "its main data has the wrong length")
}
