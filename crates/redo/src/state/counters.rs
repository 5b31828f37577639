//! The counters of a checkpoint, as a server has them in memory while it replays.
//!
//! A stale one loses rows without any error. Each is known from the WAL alone, since the backup's control file can be
//! from any time during the backup. The backup's own checkpoint comes a while after the start, and fills in the rest.

use pgreel_wal::typed::xlog::{self, FullCheckpoint};
use pgreel_wal::{Major, Record, Timeline, Xid};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, FromZeros};

use super::precedes;
use crate::error::{RedoError, wrong_length};

const FIRST_NORMAL_XID: u32 = 3;

/// The oldest transaction or multixact that a table may hold, and the database with that table.
type Horizon = Option<(u32, u32)>;

pub(crate) struct Counters {
    major: Major,
    /// That of the last record.
    pub timeline: Timeline,
    /// The next transaction at the last checkpoint, with its epoch.
    checkpoint_xid: Option<u64>,
    pub next_xid: Option<u32>,
    next_oid: Option<u32>,
    next_multi: Option<u32>,
    next_offset: Option<u64>,
    oldest_xid: Horizon,
    oldest_multi: Horizon,
    full_page_writes: Option<u8>,
    logical_decoding: Option<u8>,
}

/// Moves a counter that wraps around forward to `to`, unless it is past that.
#[inline]
pub(super) fn advance(counter: &mut Option<u32>, to: u32) {
    if counter.is_none_or(|known| precedes(known, to)) {
        *counter = Some(to);
    }
}

fn advance_horizon(horizon: &mut Horizon, to: U32, database: U32) {
    if horizon.is_none_or(|(known, _)| precedes(known, to.get())) {
        *horizon = Some((to.get(), database.get()));
    }
}

impl Counters {
    pub fn new(major: Major, timeline: Timeline) -> Self {
        Self {
            major,
            timeline,
            checkpoint_xid: None,
            next_xid: None,
            next_oid: None,
            next_multi: None,
            next_offset: None,
            oldest_xid: None,
            oldest_multi: None,
            full_page_writes: None,
            logical_decoding: None,
        }
    }

    #[inline]
    pub fn saw_xid(&mut self, Xid(xid): Xid) {
        if xid >= FIRST_NORMAL_XID {
            advance(&mut self.next_xid, xid.checked_add(1).unwrap_or(FIRST_NORMAL_XID));
        }
    }

    /// Multixacts and their members are taken up to these.
    pub fn saw_multixact(&mut self, next: u32, next_offset: u64) {
        advance(&mut self.next_multi, next);
        let is_later = |known: u64| match self.major.has_full_multixact_offsets() {
            true => known < next_offset,
            false => precedes(known as u32, next_offset as u32),
        };
        if self.next_offset.is_none_or(is_later) {
            self.next_offset = Some(next_offset);
        }
    }

    pub fn truncate_multixacts(&mut self, oldest: u32, database: u32) {
        self.oldest_multi = Some((oldest, database));
    }

    pub fn has_seen_checkpoint(&self) -> bool {
        self.checkpoint_xid.is_some()
    }

    /// An online checkpoint only gives lower bounds, since work went on while it was written.
    pub fn checkpoint(&mut self, checkpoint: &FullCheckpoint, shutdown: bool) {
        if shutdown {
            (self.next_xid, self.next_oid, self.next_multi, self.next_offset) = (None, None, None, None);
            self.oldest_xid = None;
            self.timeline = Timeline(checkpoint.timeline.get());
        }
        self.checkpoint_xid = Some(checkpoint.next_xid.get());
        advance(&mut self.next_xid, checkpoint.next_xid.get() as u32);
        self.next_oid.get_or_insert(checkpoint.next_oid.get());
        self.saw_multixact(checkpoint.next_multi.get(), checkpoint.next_multi_offset.get());
        advance_horizon(&mut self.oldest_xid, checkpoint.oldest_xid, checkpoint.oldest_xid_database);
        advance_horizon(&mut self.oldest_multi, checkpoint.oldest_multi, checkpoint.oldest_multi_database);
        self.full_page_writes.get_or_insert(checkpoint.full_page_writes);
        self.logical_decoding.get_or_insert(checkpoint.logical_decoding);
    }

    /// Takes in a record about the WAL itself. Most say nothing of counters.
    pub fn redo_xlog(&mut self, record: &Record) -> Result<(), RedoError> {
        let switch = || u8::read_from_bytes(record.main_data()).map_err(|_| wrong_length(record));
        match record.kind() {
            xlog::NEXT_OID => {
                self.next_oid =
                    Some(U32::read_from_bytes(record.main_data()).map_err(|_| wrong_length(record))?.get())
            }
            xlog::FULL_PAGE_WRITES_CHANGE => self.full_page_writes = Some(switch()?),
            xlog::DECODING_STATUS_CHANGE => self.logical_decoding = Some(switch()?),
            _ => {}
        }
        Ok(())
    }

    /// A checkpoint with these counters, once the backup's own has been replayed.
    pub fn to_checkpoint(&self) -> Option<FullCheckpoint> {
        let (mut checkpoint, base) = (FullCheckpoint::new_zeroed(), self.checkpoint_xid?);
        checkpoint.next_xid.set(base + u64::from(self.next_xid?.wrapping_sub(base as u32)));
        checkpoint.previous_timeline.set(self.timeline.0);
        checkpoint.next_oid.set(self.next_oid?);
        checkpoint.next_multi.set(self.next_multi?);
        checkpoint.next_multi_offset.set(self.next_offset?);
        let stored = |(id, database): (u32, u32)| (id.into(), database.into());
        (checkpoint.oldest_xid, checkpoint.oldest_xid_database) = stored(self.oldest_xid?);
        (checkpoint.oldest_multi, checkpoint.oldest_multi_database) = stored(self.oldest_multi?);
        (checkpoint.full_page_writes, checkpoint.logical_decoding) =
            (self.full_page_writes?, self.logical_decoding?);
        Some(checkpoint)
    }
}
