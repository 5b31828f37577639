//! `pg_commit_ts`, kept while `track_commit_timestamp` is on. Its contents come from commit records.

use pgreel_datadir::PAGE_SIZE;
use pgreel_wal::typed::xlog::FullCheckpoint;
use pgreel_wal::{Timestamp, Xid};
use zerocopy::little_endian::{I64, U16, U32};
use zerocopy::{Immutable, IntoBytes};

use super::counters::advance;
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
    /// The first and the last transaction whose time can be asked for.
    oldest: Option<u32>,
    newest: Option<u32>,
}

impl<'a> CommitTimes<'a> {
    pub fn new(storage: &'a dyn Storage, tracked: bool) -> Self {
        Self { pages: Slru::new(storage, "pg_commit_ts"), tracked, oldest: None, newest: None }
    }

    /// Takes in the backup's own checkpoint.
    pub fn start(&mut self, checkpoint: &FullCheckpoint) -> Result<(), RedoError> {
        let next_xid = checkpoint.next_xid.get() as u32;
        if self.tracked {
            let or_next = |xid: U32| if checkpoint.oldest_commit_ts_xid == 0 { next_xid } else { xid.get() };
            advance(&mut self.oldest, or_next(checkpoint.oldest_commit_ts_xid));
            advance(&mut self.newest, or_next(checkpoint.newest_commit_ts_xid));
        }
        self.make_page(next_xid)
    }

    /// As a checkpoint has it.
    pub fn range(&self) -> (U32, U32) {
        (self.oldest.unwrap_or(0).into(), self.newest.unwrap_or(0).into())
    }

    /// A server that starts tracking makes the next transaction's page without logging that.
    fn make_page(&mut self, next_xid: u32) -> Result<(), RedoError> {
        let page = next_xid / ENTRIES_PER_PAGE;
        if self.tracked && !self.pages.exists(page)? {
            self.pages.zero(page)?;
        }
        Ok(())
    }

    pub fn track(&mut self, track: bool, next_xid: Option<u32>) -> Result<(), RedoError> {
        match (std::mem::replace(&mut self.tracked, track), track) {
            (false, true) => {
                (self.oldest, self.newest) = (next_xid, next_xid);
                next_xid.map_or(Ok(()), |next| self.make_page(next))
            }
            (true, false) => {
                (self.oldest, self.newest) = (None, None);
                self.pages.remove_segments(|_| true)
            }
            _ => Ok(()),
        }
    }

    #[inline]
    pub fn set(&mut self, Xid(xid): Xid, time: Timestamp, origin: Option<u16>) -> Result<(), RedoError> {
        if self.tracked {
            advance(&mut self.newest, xid);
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

    pub fn truncate(&mut self, page: u32, oldest: u32) -> Result<(), RedoError> {
        if self.tracked {
            advance(&mut self.oldest, oldest);
        }
        self.pages.truncate(page, ENTRIES_PER_PAGE)
    }

    pub fn flush(&mut self) -> Result<(), RedoError> {
        self.pages.flush()
    }
}
