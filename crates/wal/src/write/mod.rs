//! Writes WAL that PostgreSQL's own tools accept.
//!
//! A [`Writer`] takes each [`NewRecord`] and sends whole pages to any [`std::io::Write`]. It is made of two parts
//! that also work alone: an [`Assembler`] turns a record's parts into bytes, and a [`Framer`] lays such bytes over
//! pages in memory.
//!
//! ```
//! use pgreel_wal::write::{Identity, NewBlock, NewRecord, Writer};
//! use pgreel_wal::{Major, Reader, RelFile, Rmgr, Xid};
//!
//! let mut writer = Writer::new(Vec::new(), Identity::new(Major::V18, 42), 1);
//! let rel = RelFile { tablespace: 1663, database: 5, number: 16384 };
//! let blocks = [NewBlock::new(0, rel, 7).data(b"what changed")];
//! let lsn = writer.append(&NewRecord::new(Rmgr::GENERIC, 0).xid(Xid(750)).blocks(&blocks))?;
//! let segment = writer.finish()?;
//!
//! let mut reader = Reader::new();
//! let mut records = reader.feed(&segment);
//! let record = records.next_record()?.unwrap();
//! assert_eq!((record.lsn(), record.block(0).unwrap().data), (lsn, &b"what changed"[..]));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod assemble;
mod frame;
mod writer;

pub use assemble::{Assembler, NewBlock, NewRecord};
pub use frame::{Framer, Identity, seal};
pub use pgreel_pglz::Signedness;
pub use writer::Writer;

/// A record could not be written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum WriteError {
    /// The format has no way to hold it. Nothing was written, and the writer can go on.
    #[error("cannot write a record with {0}")]
    Invalid(&'static str),
    /// The output failed, and may end anywhere.
    #[error(transparent)]
    Io(#[from] std::io::Error),
}
