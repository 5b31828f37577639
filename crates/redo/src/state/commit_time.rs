//! `pg_commit_ts`, kept while `track_commit_timestamp` is on. Its contents come from commit records.

use pgreel_datadir::PAGE_SIZE;
use pgreel_wal::{Timestamp, Xid};
use zerocopy::little_endian::{I64, U16};
use zerocopy::{Immutable, IntoBytes};

use super::slru::Slru;
use crate::error::RedoError;
use crate::storage::Storage;

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Entry {
    time: I64,
    origin: U16,
}

pub(crate) const ENTRIES_PER_PAGE: u32 = (PAGE_SIZE / size_of::<Entry>()) as u32;

pub(super) struct CommitTimes<'a> {
    pages: Slru<'a>,
    tracked: bool,
}

impl<'a> CommitTimes<'a> {
    pub fn new(storage: &'a dyn Storage, tracked: bool) -> Self {
        Self { pages: Slru::new(storage, "pg_commit_ts"), tracked }
    }

    /// A server that starts tracking makes the next transaction's page without logging that.
    pub fn start(&mut self, next_xid: u32) -> Result<(), RedoError> {
        let page = next_xid / ENTRIES_PER_PAGE;
        if self.tracked && !self.pages.exists(page)? {
            self.pages.zero(page)?;
        }
        Ok(())
    }

    pub fn track(&mut self, track: bool, next_xid: Option<u32>) -> Result<(), RedoError> {
        match (std::mem::replace(&mut self.tracked, track), track) {
            (false, true) => next_xid.map_or(Ok(()), |next| self.start(next)),
            (true, false) => self.pages.remove_segments(|_| true),
            _ => Ok(()),
        }
    }

    #[inline]
    pub fn set(&mut self, Xid(xid): Xid, time: Timestamp, origin: Option<u16>) -> Result<(), RedoError> {
        if self.tracked {
            let entry = Entry { time: time.0.into(), origin: origin.unwrap_or(0).into() };
            let (entries, _) =
                self.pages.edit(xid / ENTRIES_PER_PAGE)?.as_chunks_mut::<{ size_of::<Entry>() }>();
            entries[(xid % ENTRIES_PER_PAGE) as usize].copy_from_slice(entry.as_bytes());
        }
        Ok(())
    }

    pub fn zero(&mut self, page: u32) -> Result<(), RedoError> {
        self.pages.zero(page)
    }

    pub fn truncate(&mut self, page: u32) -> Result<(), RedoError> {
        self.pages.truncate(page, ENTRIES_PER_PAGE)
    }

    pub fn flush(&mut self) -> Result<(), RedoError> {
        self.pages.flush()
    }
}
