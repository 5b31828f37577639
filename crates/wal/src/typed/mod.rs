//! The main data of records that are not about pages, decoded into the same types for every major.
//!
//! Each module has the constants that [`Record::kind`](crate::Record::kind) is compared with. Most have a `parse`
//! that gives nothing for a record of another resource manager or of a kind it does not decode.

pub mod database;
pub mod heap;
pub mod standby;
pub mod storage;
pub mod tablespace;
pub mod xact;
pub mod xlog;

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, KnownLayout};

use crate::Malformed;
use crate::record::take;

/// Reads bytes that hold one `T` and nothing else.
fn exactly<T: FromBytes + KnownLayout + Immutable>(bytes: &[u8]) -> Result<&T, Malformed> {
    T::ref_from_bytes(bytes).map_err(|_| Malformed("its main data has the wrong length"))
}

/// Splits off a count and that many `T`s.
fn take_list<'a, T: FromBytes + Immutable>(bytes: &mut &'a [u8]) -> Result<&'a [T], Malformed> {
    let count = take::<U32>(bytes)?.get() as usize;
    let (list, rest) =
        <[T]>::ref_from_prefix_with_elems(bytes, count).map_err(|_| Malformed("a list is cut short"))?;
    *bytes = rest;
    Ok(list)
}

/// Splits off a string and the zero that ends it.
fn take_string<'a>(bytes: &mut &'a [u8]) -> Result<&'a [u8], Malformed> {
    let len = bytes.iter().position(|&byte| byte == 0).ok_or(Malformed("a string has no end"))?;
    let string = &bytes[..len];
    *bytes = &bytes[len + 1..];
    Ok(string)
}
