//! What WAL changes outside relations: the fate of transactions and all that goes with it.
//!
//! This is little work, and its files are apart from those of batches, so the scanner does it record by record.

mod commit_time;
mod counters;
mod multixact;
mod origins;
mod prepared;
mod slru;

use pgreel_datadir::{ControlFile, PAGE_SIZE};
use pgreel_wal::typed::xact::Outcome;
use pgreel_wal::typed::xlog::FullCheckpoint;
use pgreel_wal::{Major, Record, Rmgr, Timeline, Xid};

use crate::error::{At, RedoError, wrong_length};
use crate::storage::Storage;
use commit_time::CommitTimes;
pub(crate) use commit_time::ENTRIES_PER_PAGE as COMMIT_TIMES_PER_PAGE;
use counters::Counters;
use multixact::MultiXacts;
use origins::Origins;
use prepared::Prepared;
pub use prepared::database_of_prepared;
use slru::Slru;
pub(crate) use slru::{PAGES_PER_SEGMENT, precedes};

/// Kinds of the CLOG and CommitTs resource managers.
const ZERO_PAGE: u8 = 0x00;
const TRUNCATE: u8 = 0x10;

const STATUSES_PER_PAGE: u32 = PAGE_SIZE as u32 * 4;
const COMMITTED: u8 = 1;
const ABORTED: u8 = 2;

pub(crate) fn supports(rmgr: Rmgr, kind: u8) -> bool {
    match rmgr {
        Rmgr::CLOG | Rmgr::COMMIT_TS => matches!(kind, ZERO_PAGE | TRUNCATE),
        Rmgr::MULTIXACT => kind <= multixact::TRUNCATE,
        Rmgr::REPLICATION_ORIGIN => matches!(kind, origins::SET | origins::DROP),
        _ => false,
    }
}

pub(crate) struct State<'a> {
    storage: &'a dyn Storage,
    major: Major,
    statuses: Slru<'a>,
    commit_times: CommitTimes<'a>,
    multixacts: MultiXacts<'a>,
    origins: Origins,
    prepared: Prepared<'a>,
    pub counters: Counters,
}

impl<'a> State<'a> {
    pub fn load(
        storage: &'a dyn Storage,
        control: &ControlFile,
        timeline: Timeline,
    ) -> Result<Self, RedoError> {
        Ok(Self {
            storage,
            major: control.major(),
            statuses: Slru::new(storage, "pg_xact"),
            commit_times: CommitTimes::new(storage, control.track_commit_timestamp()),
            multixacts: MultiXacts::new(storage, control.major()),
            origins: Origins::load(storage)?,
            prepared: Prepared::load(storage)?,
            counters: Counters::new(control.major(), timeline),
        })
    }

    pub fn checkpoint(&mut self, checkpoint: &FullCheckpoint, shutdown: bool) -> Result<(), RedoError> {
        if !self.counters.has_seen_checkpoint() {
            self.commit_times.start(checkpoint)?;
        }
        self.counters.checkpoint(checkpoint, shutdown);
        Ok(())
    }

    /// What a server would write that ended recovery now, but for the position, the new timeline and the time.
    pub fn shutdown_checkpoint(&self, control: &ControlFile) -> Result<FullCheckpoint, RedoError> {
        let checkpoint = self.counters.to_checkpoint();
        let mut checkpoint =
            checkpoint.ok_or_else(|| RedoError::Plan("the WAL lacks the backup's checkpoint".to_owned()))?;
        (checkpoint.oldest_commit_ts_xid, checkpoint.newest_commit_ts_xid) = self.commit_times.range();
        if self.major.checkpoints_have_wal_level() {
            checkpoint.wal_level = control.parameters().wal_level;
        }
        Ok(checkpoint)
    }

    pub fn track_commit_times(&mut self, track: bool) -> Result<(), RedoError> {
        self.commit_times.track(track, self.counters.next_xid)
    }

    #[inline]
    pub fn set_status(&mut self, xid: Xid, committed: bool) -> Result<(), RedoError> {
        self.counters.saw_xid(xid);
        let page = self.statuses.edit(xid.0 / STATUSES_PER_PAGE)?;
        let (byte, shift) = (&mut page[(xid.0 % STATUSES_PER_PAGE / 4) as usize], xid.0 % 4 * 2);
        *byte = *byte & !(3 << shift) | if committed { COMMITTED } else { ABORTED } << shift;
        Ok(())
    }

    #[inline]
    pub fn end_transaction(&mut self, record: &Record, outcome: &Outcome) -> Result<(), RedoError> {
        let time = outcome.origin.map_or(outcome.time, |(_, time)| time);
        for xid in [outcome.xid].into_iter().chain(outcome.subtransactions()) {
            self.set_status(xid, outcome.committed)?;
            if outcome.committed {
                self.commit_times.set(xid, time, record.origin())?;
            }
        }
        if let (Some(origin), Some((remote, _))) = (record.origin(), outcome.origin) {
            self.origins.advance(origin, remote, false);
        }
        if outcome.prepared {
            self.prepared.resolve(outcome.xid)?;
        }
        Ok(())
    }

    pub fn prepare(&mut self, record: &Record) -> Result<(), RedoError> {
        let remote = self.prepared.add(record, &mut self.counters)?;
        if let Some(origin) = record.origin() {
            self.origins.advance(origin, remote, false);
        }
        Ok(())
    }

    /// Replays a record for which [`supports`] holds.
    pub fn redo(&mut self, record: &Record) -> Result<(), RedoError> {
        let page = |trailing| page_number(record, self.major, trailing);
        match (record.rmgr(), record.kind()) {
            (Rmgr::CLOG, ZERO_PAGE) => self.statuses.zero(page(0)?),
            (Rmgr::CLOG, _) => self.statuses.truncate(page(8)?, STATUSES_PER_PAGE),
            (Rmgr::COMMIT_TS, ZERO_PAGE) => self.commit_times.zero(page(0)?),
            (Rmgr::COMMIT_TS, _) => {
                let oldest = record.main_data().last_chunk().ok_or_else(|| wrong_length(record))?;
                self.commit_times.truncate(page(4)?, u32::from_le_bytes(*oldest))
            }
            (Rmgr::MULTIXACT, _) => self.multixacts.redo(record, &mut self.counters),
            _ => self.origins.redo(record),
        }
    }

    /// Writes out what `checkpoint` would.
    pub fn finish(mut self, checkpoint: &FullCheckpoint) -> Result<(), RedoError> {
        self.statuses.flush()?;
        self.commit_times.flush()?;
        self.multixacts.flush()?;
        self.origins.store(self.storage)?;
        self.prepared.store(self.major, checkpoint.next_xid.get())?;
        // Statistics from a shutdown before the backup would be loaded as if they were current.
        let statistics = "pg_stat/pgstat.stat";
        self.storage.remove(statistics).at(statistics).map(drop)
    }
}

/// Reads main data that consists of an SLRU page number and `trailing` more bytes.
///
/// Only multixact members can get past 2³² pages, after seven trillion of them. That is left to PostgreSQL.
fn page_number(record: &Record, major: Major, trailing: usize) -> Result<u32, RedoError> {
    let high_half: &[u8] = &[0; 8][4..major.slru_page_number_len()];
    let (low_half, rest) = record.main_data().split_first_chunk().ok_or_else(|| wrong_length(record))?;
    match rest.strip_prefix(high_half) {
        Some(rest) if rest.len() == trailing => Ok(u32::from_le_bytes(*low_half)),
        _ => Err(wrong_length(record)),
    }
}
