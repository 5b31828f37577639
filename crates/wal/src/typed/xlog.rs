//! Checkpoints, restore points and the other records about the WAL itself.

#![allow(missing_docs)]

use zerocopy::little_endian::{I64, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{exactly, take_string};
use crate::record::take;
use crate::{Lsn, Malformed, Record, Rmgr, Timeline, Timestamp};

pub const CHECKPOINT_SHUTDOWN: u8 = 0x00;
pub const CHECKPOINT_ONLINE: u8 = 0x10;
pub const NOOP: u8 = 0x20;
pub const NEXT_OID: u8 = 0x30;
pub const SWITCH: u8 = 0x40;
pub const BACKUP_END: u8 = 0x50;
pub const PARAMETER_CHANGE: u8 = 0x60;
pub const RESTORE_POINT: u8 = 0x70;
pub const FULL_PAGE_WRITES_CHANGE: u8 = 0x80;
pub const END_OF_RECOVERY: u8 = 0x90;
pub const IMAGE_FOR_HINT: u8 = 0xA0;
pub const IMAGE: u8 = 0xB0;
pub const OVERWRITE_CONTRECORD: u8 = 0xD0;
/// From 17 on, the record at a checkpoint's redo pointer.
pub const CHECKPOINT_REDO: u8 = 0xE0;

/// A checkpoint, as its record and `pg_control` hold it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Checkpoint {
    /// Where replay must begin.
    pub redo: U64,
    pub timeline: U32,
    pub previous_timeline: U32,
    pub full_page_writes: u8,
    /// Padding, and from 17 on `wal_level`.
    reserved: [u8; 7],
    /// With its epoch in the high half.
    pub next_xid: U64,
    pub next_oid: U32,
    pub next_multi: U32,
    pub next_multi_offset: U32,
    pub oldest_xid: U32,
    pub oldest_xid_database: U32,
    pub oldest_multi: U32,
    pub oldest_multi_database: U32,
    padding: U32,
    /// Seconds since 1970.
    pub time: I64,
    pub oldest_commit_ts_xid: U32,
    pub newest_commit_ts_xid: U32,
    pub oldest_active_xid: U32,
    tail_padding: U32,
}

/// The settings that a server which replays this WAL must respect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Parameters {
    pub max_connections: U32,
    pub max_worker_processes: U32,
    pub max_wal_senders: U32,
    pub max_prepared_transactions: U32,
    pub max_locks_per_transaction: U32,
    /// 0 is `minimal`, 1 `replica`, 2 `logical`.
    pub wal_level: U32,
    pub wal_log_hints: u8,
    pub track_commit_timestamp: u8,
    padding: [u8; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Xlog<'a> {
    Checkpoint {
        checkpoint: &'a Checkpoint,
        shutdown: bool,
    },
    /// The base backup that began at `start` is over.
    BackupEnd {
        start: Lsn,
    },
    Parameters(&'a Parameters),
    RestorePoint {
        time: Timestamp,
        name: &'a [u8],
    },
    /// A promotion.
    EndOfRecovery {
        time: Timestamp,
        timeline: Timeline,
        previous: Timeline,
    },
    /// The record that began at `lost` was never finished.
    Overwrite {
        lost: Lsn,
    },
}

pub fn parse<'a>(record: &Record<'a>) -> Result<Option<Xlog<'a>>, Malformed> {
    if record.rmgr() != Rmgr::XLOG {
        return Ok(None);
    }
    let data = &mut record.main_data();
    Ok(Some(match record.kind() {
        kind @ (CHECKPOINT_SHUTDOWN | CHECKPOINT_ONLINE) => {
            Xlog::Checkpoint { checkpoint: exactly(data)?, shutdown: kind == CHECKPOINT_SHUTDOWN }
        }
        BACKUP_END => Xlog::BackupEnd { start: Lsn(exactly::<U64>(data)?.get()) },
        PARAMETER_CHANGE => Xlog::Parameters(exactly(data)?),
        RESTORE_POINT => {
            Xlog::RestorePoint { time: Timestamp(take::<I64>(data)?.get()), name: take_string(data)? }
        }
        END_OF_RECOVERY => Xlog::EndOfRecovery {
            time: Timestamp(take::<I64>(data)?.get()),
            timeline: Timeline(take::<U32>(data)?.get()),
            previous: Timeline(take::<U32>(data)?.get()),
        },
        OVERWRITE_CONTRECORD => Xlog::Overwrite { lost: Lsn(take::<U64>(data)?.get()) },
        _ => return Ok(None),
    }))
}
