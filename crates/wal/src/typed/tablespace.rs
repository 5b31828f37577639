//! Tablespaces that are created or dropped.

#![allow(missing_docs)]

use zerocopy::little_endian::U32;

use super::{exactly, take_string};
use crate::record::take;
use crate::{Malformed, Record, Rmgr};

pub const CREATE: u8 = 0x00;
pub const DROP: u8 = 0x10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tablespace<'a> {
    /// `path` is absolute on the server that wrote the record, or empty for a tablespace inside the data directory.
    Create {
        oid: u32,
        path: &'a [u8],
    },
    Drop {
        oid: u32,
    },
}

pub fn parse<'a>(record: &Record<'a>) -> Result<Option<Tablespace<'a>>, Malformed> {
    let data = &mut record.main_data();
    Ok(match (record.rmgr(), record.kind()) {
        (Rmgr::TABLESPACE, CREATE) => {
            Some(Tablespace::Create { oid: take::<U32>(data)?.get(), path: take_string(data)? })
        }
        (Rmgr::TABLESPACE, DROP) => Some(Tablespace::Drop { oid: exactly::<U32>(data)?.get() }),
        _ => None,
    })
}
