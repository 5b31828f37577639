//! Rows as heap pages hold them, and as heap records change them.

use std::ops::Range;

use pgreel_datadir::page::{self, HEADER_SIZE, Page};
use pgreel_wal::typed::heap::{DELETE, HOT_UPDATE, IN_PLACE, INSERT, KIND_MASK, UPDATE};
use pgreel_wal::{Block, Record, Rmgr, Xid};
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, KnownLayout, Unaligned};

use super::Row;

/// What a page alone says about a version of a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Live,
    /// A transaction with an unknown outcome has deleted or replaced it.
    Doubtful,
    Dead,
    /// Written by a transaction that is being followed, and has not committed.
    Pending,
}

#[derive(FromBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct TupleHeader {
    xmin: U32,
    xmax: U32,
    command_and_successor: [u8; 10],
    logged: LoggedHeader,
}

/// The part of a tuple's header that a record carries.
#[derive(FromBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct LoggedHeader {
    columns: U16,
    flags: U16,
    data_offset: u8,
}

const XMAX_LOCK_ONLY: u16 = 0x0080;
const XMIN_COMMITTED: u16 = 0x0100;
const XMIN_ABORTED: u16 = 0x0200;
const XMAX_COMMITTED: u16 = 0x0400;
const XMAX_ABORTED: u16 = 0x0800;
const XMAX_IS_MULTI: u16 = 0x1000;

/// Each tuple's item number and header, and where its columns are.
fn places(page: &Page) -> impl Iterator<Item = (u16, &TupleHeader, Range<usize>)> {
    let pointers = page.get(HEADER_SIZE..page::header(page).lower.get().into()).unwrap_or_default();
    (1..).zip(pointers.as_chunks().0).filter_map(|(item, &pointer)| {
        let pointer = u32::from_le_bytes(pointer) as usize;
        let (offset, is_normal, len) = (pointer & 0x7FFF, pointer >> 15 & 3 == 1, pointer >> 17);
        let tuple = page.get(offset..offset + len).filter(|_| is_normal)?;
        let (header, _) = TupleHeader::ref_from_prefix(tuple).ok()?;
        let start = usize::from(header.logged.data_offset);
        (start <= len).then_some((item, header, offset + start..offset + len))
    })
}

fn stored_tuples(page: &Page) -> impl Iterator<Item = (u16, &TupleHeader, Row)> {
    places(page).map(|(item, header, columns)| (item, header, Row(page[columns].into())))
}

/// Lets `edit` change each tuple of a page, but not its length. Says whether it changed any.
pub fn edit_rows(page: &mut Page, mut edit: impl FnMut(&mut Row)) -> bool {
    let before = *page;
    for (_, _, columns) in places(&before) {
        let mut row = Row(before[columns.clone()].into());
        edit(&mut row);
        page[columns].copy_from_slice(&row.0);
    }
    *page != before
}

impl TupleHeader {
    fn state(&self) -> State {
        match self.logged.flags.get() {
            flags if flags & (XMIN_COMMITTED | XMIN_ABORTED) == XMIN_ABORTED => State::Dead,
            flags if self.xmax == 0 || flags & (XMAX_ABORTED | XMAX_LOCK_ONLY) != 0 => State::Live,
            flags if flags & XMAX_COMMITTED != 0 => State::Dead,
            _ => State::Doubtful,
        }
    }
}

/// Each tuple of a heap page, with its item number and the transaction that wrote it.
pub fn tuples(page: &Page) -> impl Iterator<Item = (u16, Xid, State, Row)> {
    stored_tuples(page).map(|(item, header, row)| (item, Xid(header.xmin.get()), header.state(), row))
}

/// The rows of a page that a new session would see. One that a multixact has changed is among them.
pub fn visible<E>(page: &Page, has_committed: impl Fn(Xid) -> Result<bool, E>) -> Result<Vec<Row>, E> {
    let mut rows = Vec::new();
    for (_, header, row) in stored_tuples(page).filter(|(_, header, _)| header.state() != State::Dead) {
        let flags = header.logged.flags.get();
        let may_be_gone = header.state() == State::Doubtful && flags & XMAX_IS_MULTI == 0;
        if (flags & XMIN_COMMITTED != 0 || has_committed(Xid(header.xmin.get()))?)
            && !(may_be_gone && has_committed(Xid(header.xmax.get()))?)
        {
            rows.push(row);
        }
    }
    Ok(rows)
}

#[derive(FromBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Removal {
    xmax: U32,
    item: U16,
    lock_bits: u8,
    flags: u8,
}

#[derive(FromBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Update {
    old: Removal,
    new_xmax: U32,
    new_item: U16,
}

const SHARES_PREFIX: u8 = 1 << 5;
const SHARES_SUFFIX: u8 = 1 << 6;

/// A page's number, and an item on it.
pub type ItemPointer = (u32, u16);

/// What a heap record does to rows.
pub struct Change<'a> {
    pub old: Option<ItemPointer>,
    pub new: Option<ItemPointer>,
    pub is_in_place: bool,
    /// Empty if the record has an image of the page instead.
    data: &'a [u8],
    shares: u8,
}

impl<'a> Change<'a> {
    pub fn of(record: &Record<'a>) -> Option<Change<'a>> {
        let Block { number, data, .. } = record.block(0).filter(|_| record.rmgr() == Rmgr::HEAP)?;
        let main = record.main_data();
        let first_item = || Some((number, U16::ref_from_prefix(main).ok()?.0.get()));
        let (old, new, shares) = match record.kind() & KIND_MASK {
            INSERT => (None, Some(first_item()?), 0),
            IN_PLACE => (Some(first_item()?), None, 0),
            DELETE => (Some((number, Removal::ref_from_prefix(main).ok()?.0.item.get())), None, 0),
            UPDATE | HOT_UPDATE => {
                let (update, _) = Update::ref_from_prefix(main).ok()?;
                let old_page = record.block(1).map_or(number, |block| block.number);
                (
                    Some((old_page, update.old.item.get())),
                    Some((number, update.new_item.get())),
                    update.old.flags,
                )
            }
            _ => return None,
        };
        Some(Change { old, new, is_in_place: record.kind() & KIND_MASK == IN_PLACE, data, shares })
    }

    /// The row that the record writes, unless it has an image instead or builds on an old row that is unknown.
    pub fn row(&self, old: Option<&Row>) -> Option<Row> {
        if self.is_in_place {
            return (!self.data.is_empty()).then(|| Row(self.data.into()));
        }
        let mut data = self.data;
        let mut shared = |flag: u8| match self.shares & flag {
            0 => Some(0),
            _ => Some(usize::from(U16::ref_from_bytes(data.split_off(..2)?).ok()?.get())),
        };
        let (prefix, suffix) = (shared(SHARES_PREFIX)?, shared(SHARES_SUFFIX)?);
        let (header, rest) = LoggedHeader::ref_from_prefix(data).ok()?;
        let middle = rest.get(usize::from(header.data_offset).checked_sub(size_of::<TupleHeader>())?..)?;
        let old = old.map_or(&[][..], |row| &row.0);
        Some(Row([old.get(..prefix)?, middle, &old[old.len().checked_sub(suffix)?..]].concat().into()))
    }
}
