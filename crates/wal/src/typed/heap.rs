//! The kinds of record that change a table's rows. Their data is about pages, and is not decoded here.

#![allow(missing_docs)]

use crate::{Record, Rmgr};

/// The bits of a kind that the constants below are compared with.
pub const KIND_MASK: u8 = 0x70;
pub const INSERT: u8 = 0x00;
pub const DELETE: u8 = 0x10;
pub const UPDATE: u8 = 0x20;
pub const HOT_UPDATE: u8 = 0x40;
pub const IN_PLACE: u8 = 0x70;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowChange {
    Deleted,
    Updated,
}

/// What a record does to a row that exists. The table is that of its first block.
#[inline]
pub fn changes_row(record: &Record) -> Option<RowChange> {
    match (record.rmgr(), record.kind() & KIND_MASK) {
        (Rmgr::HEAP, DELETE) => Some(RowChange::Deleted),
        (Rmgr::HEAP, UPDATE | HOT_UPDATE) => Some(RowChange::Updated),
        _ => None,
    }
}
