//! The ends of transactions.

#![allow(missing_docs)]

use zerocopy::little_endian::{I64, U32, U64};

use super::{take_list, take_string};
use crate::layout::Locator;
use crate::record::take;
use crate::{Lsn, Major, Malformed, Record, RelFile, Rmgr, Timestamp, Xid};

/// The bits of a kind that the constants below are compared with.
pub const KIND_MASK: u8 = 0x70;
pub const COMMIT: u8 = 0x00;
pub const PREPARE: u8 = 0x10;
pub const ABORT: u8 = 0x20;
pub const COMMIT_PREPARED: u8 = 0x30;
pub const ABORT_PREPARED: u8 = 0x40;
pub const ASSIGNMENT: u8 = 0x50;
pub const INVALIDATIONS: u8 = 0x60;

const HAS_FLAGS: u8 = 0x80;

const DATABASE: u32 = 1 << 0;
const SUBTRANSACTIONS: u32 = 1 << 1;
const DROPS: u32 = 1 << 2;
const INVALIDATES: u32 = 1 << 3;
const TWO_PHASE: u32 = 1 << 4;
const ORIGIN: u32 = 1 << 5;
const GID: u32 = 1 << 7;
const DROPPED_STATISTICS: u32 = 1 << 8;
/// Nine bits for parts and locks, and three at the top for what to do on completion.
const KNOWN: u32 = 0xE000_01FF;

/// A commit or an abort, of a plain transaction or a prepared one.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Outcome<'a> {
    pub committed: bool,
    pub prepared: bool,
    /// The transaction that ends, which for a prepared one is not the record's own.
    pub xid: Xid,
    pub time: Timestamp,
    /// Only logged under `wal_level = logical`, or with invalidations.
    pub database: Option<u32>,
    /// The transaction changed catalogs, and has other sessions forget what they cached.
    pub invalidates: bool,
    /// Position and time of the commit on the node that it was replicated from.
    pub origin: Option<(Lsn, Timestamp)>,
    subtransactions: &'a [U32],
    dropped: &'a [Locator],
}

impl<'a> Outcome<'a> {
    /// The subtransactions that end with it.
    pub fn subtransactions(&self) -> impl ExactSizeIterator<Item = Xid> + Clone + use<'a> {
        self.subtransactions.iter().map(|xid| Xid(xid.get()))
    }

    /// The relation files that go away with it.
    pub fn dropped(&self) -> impl ExactSizeIterator<Item = RelFile> + Clone + use<'a> {
        self.dropped.iter().map(|&locator| locator.into())
    }
}

#[cfg_attr(not(debug_assertions), inline)]
pub fn parse<'a>(record: &Record<'a>, major: Major) -> Result<Option<Outcome<'a>>, Malformed> {
    let kind = record.kind() & KIND_MASK;
    if record.rmgr() != Rmgr::TRANSACTION
        || !matches!(kind, COMMIT | ABORT | COMMIT_PREPARED | ABORT_PREPARED)
    {
        return Ok(None);
    }
    let data = &mut record.main_data();
    let time = Timestamp(take::<I64>(data)?.get());
    let flags = if record.kind() & HAS_FLAGS != 0 { take::<U32>(data)?.get() } else { 0 };
    let has = |flag: u32| flags & flag != 0;
    let prepared = matches!(kind, COMMIT_PREPARED | ABORT_PREPARED);
    if has(!KNOWN) || prepared != has(TWO_PHASE) {
        return Err(Malformed("a transaction's end has unknown flags"));
    }
    let database = if has(DATABASE) { Some(take::<[U32; 2]>(data)?[0].get()) } else { None };
    let subtransactions = if has(SUBTRANSACTIONS) { take_list(data)? } else { &[] };
    let dropped = if has(DROPS) { take_list(data)? } else { &[] };
    if has(DROPPED_STATISTICS) {
        let len = (take::<U32>(data)?.get() as usize).saturating_mul(major.dropped_statistic_len());
        data.split_off(..len).ok_or(Malformed("a list is cut short"))?;
    }
    if has(INVALIDATES) {
        take_list::<[u8; 16]>(data)?;
    }
    let xid = if prepared { Xid(take::<U32>(data)?.get()) } else { record.xid() };
    if has(GID) {
        take_string(data)?;
    }
    let origin = if has(ORIGIN) {
        Some((Lsn(take::<U64>(data)?.get()), Timestamp(take::<I64>(data)?.get())))
    } else {
        None
    };
    if !data.is_empty() {
        return Err(Malformed("a transaction's end has bytes left over"));
    }
    let (committed, invalidates) = (matches!(kind, COMMIT | COMMIT_PREPARED), has(INVALIDATES));
    Ok(Some(Outcome {
        committed,
        prepared,
        xid,
        time,
        database,
        invalidates,
        origin,
        subtransactions,
        dropped,
    }))
}
