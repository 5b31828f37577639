//! Checkpoints, restore points and the other records about the WAL itself.

#![allow(missing_docs)]

use zerocopy::little_endian::{I64, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{exactly, take_string};
use crate::record::take;
use crate::{Lsn, Major, Malformed, Record, Rmgr, Timeline, Timestamp};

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
/// From 19 on, and only under `wal_level = minimal`: a record that does nothing but use up an LSN.
pub const ASSIGN_LSN: u8 = 0xC0;
pub const OVERWRITE_CONTRECORD: u8 = 0xD0;
/// From 17 on, the record at a checkpoint's redo pointer.
pub const CHECKPOINT_REDO: u8 = 0xE0;
/// From 19 on: logical decoding was turned on or off.
pub const DECODING_STATUS_CHANGE: u8 = 0xF0;

/// A checkpoint, as its record and `pg_control` hold it up to PostgreSQL 18. It converts to a [`FullCheckpoint`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Checkpoint {
    /// Where replay must begin.
    pub redo: U64,
    pub timeline: U32,
    pub previous_timeline: U32,
    pub full_page_writes: u8,
    after_writes: [u8; 3],
    wal_level: U32,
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

/// A checkpoint of any major, in the layout that PostgreSQL 19 stores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct FullCheckpoint {
    /// Where replay must begin.
    pub redo: U64,
    pub timeline: U32,
    pub previous_timeline: U32,
    pub full_page_writes: u8,
    after_writes: [u8; 3],
    /// As in [`Parameters`]. Zero before 17, which lacks it.
    pub wal_level: U32,
    /// Whether logical decoding is on. Zero before 19, which lacks it.
    pub logical_decoding: u8,
    after_decoding: [u8; 7],
    /// With its epoch in the high half.
    pub next_xid: U64,
    pub next_oid: U32,
    pub next_multi: U32,
    pub next_multi_offset: U64,
    pub oldest_xid: U32,
    pub oldest_xid_database: U32,
    pub oldest_multi: U32,
    pub oldest_multi_database: U32,
    /// Seconds since 1970.
    pub time: I64,
    pub oldest_commit_ts_xid: U32,
    pub newest_commit_ts_xid: U32,
    pub oldest_active_xid: U32,
    tail_padding: U32,
}

/// Copies the fields that both layouts have alike.
macro_rules! copy_shared_fields {
    ($from:ident => $to:ident) => {
        copy_shared_fields!($from => $to:
            redo timeline previous_timeline full_page_writes wal_level next_xid next_oid next_multi oldest_xid
            oldest_xid_database oldest_multi oldest_multi_database time oldest_commit_ts_xid newest_commit_ts_xid
            oldest_active_xid)
    };
    ($from:ident => $to:ident: $($field:ident)*) => { $($to.$field = $from.$field;)* };
}

impl From<&Checkpoint> for FullCheckpoint {
    fn from(narrow: &Checkpoint) -> Self {
        let mut full = Self::new_zeroed();
        copy_shared_fields!(narrow => full);
        full.next_multi_offset.set(narrow.next_multi_offset.get().into());
        full
    }
}

impl FullCheckpoint {
    /// Reads the checkpoint that `bytes` begin with, as `major` stores it, and returns it with the rest.
    pub fn from_prefix(bytes: &[u8], major: Major) -> Option<(Self, &[u8])> {
        if major.has_full_checkpoints() {
            return Self::read_from_prefix(bytes).ok();
        }
        Checkpoint::ref_from_prefix(bytes).ok().map(|(narrow, rest)| (narrow.into(), rest))
    }

    /// The checkpoint as `major` stores it: the main data of its record, and its part of `pg_control`.
    ///
    /// Before 19 the multixact offset wraps around at 32 bits, so its high half is dropped.
    pub fn to_bytes(&self, major: Major) -> Vec<u8> {
        if major.has_full_checkpoints() {
            return self.as_bytes().to_vec();
        }
        let mut narrow = Checkpoint::new_zeroed();
        copy_shared_fields!(self => narrow);
        narrow.next_multi_offset.set(self.next_multi_offset.get() as u32);
        narrow.as_bytes().to_vec()
    }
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
    /// A checkpoint of PostgreSQL 15 to 18. Call [`widen`](Self::widen) to handle all majors alike.
    Checkpoint {
        checkpoint: &'a Checkpoint,
        shutdown: bool,
    },
    /// A checkpoint of PostgreSQL 19, or of any major after [`widen`](Self::widen).
    FullCheckpoint {
        checkpoint: FullCheckpoint,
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

impl Xlog<'_> {
    /// Turns a [`Checkpoint`](Self::Checkpoint) into a [`FullCheckpoint`](Self::FullCheckpoint), and leaves the rest.
    pub fn widen(self) -> Self {
        match self {
            Self::Checkpoint { checkpoint, shutdown } => {
                Self::FullCheckpoint { checkpoint: checkpoint.into(), shutdown }
            }
            other => other,
        }
    }
}

pub fn parse<'a>(record: &Record<'a>) -> Result<Option<Xlog<'a>>, Malformed> {
    if record.rmgr() != Rmgr::XLOG {
        return Ok(None);
    }
    let data = &mut record.main_data();
    Ok(Some(match record.kind() {
        kind @ (CHECKPOINT_SHUTDOWN | CHECKPOINT_ONLINE) => {
            let shutdown = kind == CHECKPOINT_SHUTDOWN;
            match FullCheckpoint::read_from_bytes(data) {
                Ok(checkpoint) => Xlog::FullCheckpoint { checkpoint, shutdown },
                Err(_) => Xlog::Checkpoint { checkpoint: exactly(data)?, shutdown },
            }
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
