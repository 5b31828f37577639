//! Databases that are created, moved or dropped.

#![allow(missing_docs)]

use zerocopy::little_endian::U32;

use super::{exactly, take_list};
use crate::record::take;
use crate::{Malformed, Record, Rmgr};

pub const CREATE_FILE_COPY: u8 = 0x00;
pub const CREATE_WAL_LOG: u8 = 0x10;
pub const DROP: u8 = 0x20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Database {
    /// A directory becomes a copy of another as that is at this point.
    Copy { database: u32, tablespace: u32, source_database: u32, source_tablespace: u32 },
    /// An empty directory is made, which later records fill.
    Create { database: u32, tablespace: u32 },
    /// The database's directories in these tablespaces are removed. A move logs this too, after its copy.
    Drop { database: u32, tablespaces: Vec<u32> },
}

pub fn parse(record: &Record) -> Result<Option<Database>, Malformed> {
    let data = &mut record.main_data();
    Ok(match (record.rmgr(), record.kind()) {
        (Rmgr::DATABASE, CREATE_FILE_COPY) => {
            let [database, tablespace, source_database, source_tablespace] =
                exactly::<[U32; 4]>(data)?.map(U32::get);
            Some(Database::Copy { database, tablespace, source_database, source_tablespace })
        }
        (Rmgr::DATABASE, CREATE_WAL_LOG) => {
            let [database, tablespace] = exactly::<[U32; 2]>(data)?.map(U32::get);
            Some(Database::Create { database, tablespace })
        }
        (Rmgr::DATABASE, DROP) => Some(Database::Drop {
            database: take::<U32>(data)?.get(),
            tablespaces: take_list::<U32>(data)?.iter().map(|oid| oid.get()).collect(),
        }),
        _ => None,
    })
}
