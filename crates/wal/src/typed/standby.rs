//! What a server logs so that a standby can take queries.

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, KnownLayout, Unaligned};

use crate::record::take;
use crate::{Malformed, Record, Rmgr, Xid};

/// A list of the transactions that are running.
pub const RUNNING_XACTS: u8 = 0x10;

#[derive(FromBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Header {
    _counts: [U32; 2],
    overflowed: u8,
    _padding: [u8; 3],
    next_xid: U32,
    oldest_xid: U32,
}

/// The bounds of a list of running transactions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RunningXacts {
    /// Whether the list leaves subtransactions out.
    pub overflowed: bool,
    /// The next id to be given out.
    pub next_xid: Xid,
    /// Every older transaction has ended.
    pub oldest_xid: Xid,
}

/// Gives nothing for any other record.
pub fn running_xacts(record: &Record) -> Result<Option<RunningXacts>, Malformed> {
    if (record.rmgr(), record.kind()) != (Rmgr::STANDBY, RUNNING_XACTS) {
        return Ok(None);
    }
    let header = take::<Header>(&mut record.main_data())?;
    Ok(Some(RunningXacts {
        overflowed: header.overflowed != 0,
        next_xid: Xid(header.next_xid.get()),
        oldest_xid: Xid(header.oldest_xid.get()),
    }))
}
