//! Relation files that are created or cut short. Drops are part of a transaction's [`Outcome`](super::xact::Outcome).

#![allow(missing_docs)]

use zerocopy::little_endian::U32;

use super::exactly;
use crate::layout::Locator;
use crate::record::take;
use crate::{Fork, Malformed, Record, RelFile, Rmgr};

pub const CREATE: u8 = 0x10;
pub const TRUNCATE: u8 = 0x20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    Create {
        rel: RelFile,
        fork: Fork,
    },
    /// The flagged forks are cut to what a main fork of `blocks` pages needs.
    Truncate {
        rel: RelFile,
        blocks: u32,
        main: bool,
        visibility: bool,
        free_space: bool,
    },
}

pub fn parse(record: &Record) -> Result<Option<Storage>, Malformed> {
    let data = &mut record.main_data();
    Ok(match (record.rmgr(), record.kind()) {
        (Rmgr::STORAGE, CREATE) => Some(Storage::Create {
            rel: (*take::<Locator>(data)?).into(),
            fork: Fork::from_number(exactly::<U32>(data)?.get()).ok_or(Malformed("its fork is unknown"))?,
        }),
        (Rmgr::STORAGE, TRUNCATE) => {
            let (blocks, rel) = (take::<U32>(data)?.get(), (*take::<Locator>(data)?).into());
            let forks = exactly::<U32>(data)?.get();
            if forks > 7 {
                return Err(Malformed("it truncates an unknown fork"));
            }
            let [main, visibility, free_space] = [1, 2, 4].map(|bit| forks & bit != 0);
            Some(Storage::Truncate { rel, blocks, main, visibility, free_space })
        }
        _ => None,
    })
}
