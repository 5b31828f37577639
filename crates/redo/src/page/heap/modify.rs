//! Records that change one tuple where it lies.

use super::clear_visibility;
use super::tuple::{TupleHeader, XmaxBits, mark_prunable};
use crate::page::pass::{Pass, Redo};
use crate::page::reader::{U16, U32, known_flags, layouts};
use crate::page::slotted::Page;
use crate::page::tuple::{NO_BLOCK, Tid};
use crate::page::visibility::{ALL_FROZEN, BOTH_BITS};
use crate::page::{PageError, Unsupported};

layouts! {
    /// Main data of a delete or a lock.
    struct SetXmax { xmax: U32, item: U16, xmax_bits: u8, flags: u8 }

    /// Follows the item number of an in-place update, from 18 on.
    struct Invalidations { _pad: [u8; 2], _database: U32, _tablespace: U32, _init_file: [u8; 4], messages: U32 }
}

/// The successor of a row that an update moved to another partition.
const IN_ANOTHER_PARTITION: Tid = Tid::new(NO_BLOCK, 0xFFFD);

pub(super) fn delete(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    const WAS_ALL_VISIBLE: u8 = 0x01;
    const HAS_OLD_TUPLE_OR_KEY: u8 = 0x06;
    const ABORTS_SPECULATION: u8 = 0x08;
    const MOVES_PARTITION: u8 = 0x10;
    const NOT_FOR_DECODING: u8 = 0x20;

    let (delete, rest) = redo.main_and_rest::<SetXmax>()?;
    let hidden = if redo.major.hides_deletes_from_decoding() { NOT_FOR_DECODING } else { 0 };
    let flags = known_flags(
        delete.flags,
        WAS_ALL_VISIBLE | HAS_OLD_TUPLE_OR_KEY | ABORTS_SPECULATION | MOVES_PARTITION | hidden,
    )?;
    if flags & HAS_OLD_TUPLE_OR_KEY == 0 {
        rest.finish()?;
    }
    let xmax_bits = XmaxBits::new(delete.xmax_bits)?;
    if flags & WAS_ALL_VISIBLE != 0 {
        clear_visibility(redo, BOTH_BITS)?;
    }
    let (xid, tid) = (redo.xid(), Tid::new(redo.number(0)?, delete.item.get()));
    redo.edit(0, |page| {
        let tuple = TupleHeader::on(page, delete.item.get())?;
        tuple.set_xmax_bits(xmax_bits);
        tuple.set_hot_updated(false);
        tuple.reset_command();
        if flags & ABORTS_SPECULATION != 0 {
            tuple.xmin = U32::ZERO;
        } else {
            tuple.xmax = delete.xmax;
        }
        tuple.next = if flags & MOVES_PARTITION != 0 { IN_ANOTHER_PARTITION } else { tid };
        mark_prunable(page, xid);
        if flags & WAS_ALL_VISIBLE != 0 {
            page.set_flag(Page::ALL_VISIBLE, false);
        }
        Ok(())
    })
}

/// Which version of a row is locked.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Version {
    Current,
    /// One that an unfinished update made, to which the lock carries over.
    Successor,
}

pub(super) fn lock(redo: &mut Redo<impl Pass>, version: Version) -> Result<(), Unsupported> {
    const WAS_ALL_FROZEN: u8 = 0x01;

    let lock: &SetXmax = redo.main()?;
    let xmax_bits = XmaxBits::new(lock.xmax_bits)?;
    if known_flags(lock.flags, WAS_ALL_FROZEN)? != 0 {
        clear_visibility(redo, ALL_FROZEN)?;
    }
    let tid = Tid::new(redo.number(0)?, lock.item.get());
    redo.edit(0, |page| {
        let tuple = TupleHeader::on(page, lock.item.get())?;
        tuple.set_xmax_bits(xmax_bits);
        tuple.xmax = lock.xmax;
        if version == Version::Current {
            tuple.reset_command();
            if tuple.is_only_locked() {
                tuple.set_hot_updated(false);
                tuple.next = tid;
            }
        }
        Ok(())
    })
}

/// A speculative insertion went through.
pub(super) fn confirm(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    let item = redo.main::<U16>()?.get();
    let tid = Tid::new(redo.number(0)?, item);
    redo.edit(0, |page| {
        TupleHeader::on(page, item)?.next = tid;
        Ok(())
    })
}

pub(super) fn inplace(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    let (item, mut rest) = redo.main_and_rest::<U16>()?;
    let item = item.get();
    if redo.major.invalidates_in_place() {
        // They concern only the caches of a running server.
        let invalidations: &Invalidations = rest.take()?;
        rest.array::<[u8; 16]>(invalidations.messages.get() as usize)?;
    }
    rest.finish()?;
    redo.edit_with(
        0,
        |data| data.rest::<u8>(),
        |page, columns| {
            let data_offset = usize::from(TupleHeader::on(page, item)?.data_offset);
            let old = page.item_mut(item)?.get_mut(data_offset..).filter(|old| old.len() == columns.len());
            old.ok_or(PageError::Item(item))?.copy_from_slice(columns);
            Ok(())
        },
    )
}
