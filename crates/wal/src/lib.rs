//! The write-ahead log of PostgreSQL 15 to 19, without a server.
//!
//! WAL is one long stream of bytes, addressed by [`Lsn`]. It is cut into [`Segment`] files, and those into
//! pages that each begin with a header. A [`Reader`] is fed pages and lends out each [`Record`] with its CRC
//! checked, copying only those that cross a page. A record names the [`Block`]s it changes and carries main
//! data, which the modules under [`typed`] decode for the records that are not about pages. After a promotion
//! the stream branches, and a [`History`] says which timeline holds which part. The [`write`](mod@write) module
//! goes the other way, from the parts of records to segments.
//!
//! ```no_run
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let segment = std::fs::read("pg_wal/000000010000000000000001")?;
//! let mut reader = pgreel_wal::Reader::new();
//! let mut records = reader.feed(&segment);
//! while let Some(record) = records.next_record()? {
//!     println!("{} {} {} bytes", record.lsn(), record.rmgr(), record.bytes().len());
//! }
//! # Ok(()) }
//! ```
//!
//! The major version and the segment size are read from the WAL itself. Only WAL of little-endian, 64-bit
//! servers with the default 8 kB pages is understood.

#![warn(missing_docs)]

mod assembly;
mod crc;
mod history;
mod ids;
pub mod layout;
mod lsn;
mod major;
mod reader;
mod record;
mod segment;
pub mod typed;
pub mod write;

pub use assembly::Assembly;
pub use crc::{Crc32c, crc32c};
pub use history::{History, HistoryError};
pub use ids::{Fork, RelFile, Rmgr, Timeline, Timestamp, Xid};
pub use lsn::{Lsn, ParseLsnError};
pub use major::Major;
pub use reader::{Continuation, Origin, Problem, ReadError, Reader, Records, Span};
pub use record::{Block, Blocks, Compression, Image, Malformed, Record};
pub use segment::{FileName, Segment, SegmentName, SegmentSize};

/// Size of a WAL page, and of the relation pages that images hold.
pub const PAGE_SIZE: usize = 8192;
