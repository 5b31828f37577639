//! Records that add tuples: inserts and updates.

use std::ops::Range;

use super::tuple::{LoggedHeader, NewHeader, TUPLE_HEADER_SIZE, TupleHeader, XmaxBits, mark_prunable};
use super::{
    HOT_UPDATE, INIT_PAGE, MAX_TUPLES, clear_on_map_page, clear_visibility, mark_all_visible, set_visibility,
};
use crate::page::pass::{Pass, Redo};
use crate::page::reader::{Reader, U16, U32, known_flags, layouts};
use crate::page::slotted::Page;
use crate::page::tuple::Tid;
use crate::page::visibility::{BOTH_BITS, map_block};
use crate::page::{PageError, Unsupported};

layouts! {
    struct Insert { item: U16, flags: u8 }

    struct MultiInsert { flags: u8, _pad: u8, tuples: U16 }

    struct Update { old_xmax: U32, old_item: U16, old_xmax_bits: u8, flags: u8, new_xmax: U32, new_item: U16 }
}

// Flags of both kinds of insert.
const WAS_ALL_VISIBLE: u8 = 0x01;
const FOR_DECODING: u8 = 0x1E;
const ALL_FROZEN: u8 = 0x20;

/// The fresh page's special area, if the record starts one.
#[inline]
fn fresh_page(kind: u8) -> Option<()> {
    (kind & INIT_PAGE != 0).then_some(())
}

#[inline]
fn claim(page: &mut Page, number: u16, len: usize) -> Result<Range<usize>, PageError> {
    if number > MAX_TUPLES {
        return Err(PageError::Item(number));
    }
    page.claim(number, TUPLE_HEADER_SIZE + len)
}

#[inline]
fn add_tuple(page: &mut Page, header: NewHeader, body: &[u8]) -> Result<(), PageError> {
    let range = claim(page, header.item, body.len())?;
    header.write(&mut page.bytes_mut()[range])?.copy_from_slice(body);
    Ok(())
}

#[inline]
pub(super) fn insert(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    let insert: &Insert = redo.main()?;
    let was_all_visible = known_flags(insert.flags, WAS_ALL_VISIBLE | FOR_DECODING)? & WAS_ALL_VISIBLE != 0;
    if was_all_visible {
        clear_visibility(redo, BOTH_BITS)?;
    }
    let (xmin, block, major) = (redo.xid(), redo.number(0)?, redo.major);
    redo.init_or_edit(
        0,
        fresh_page(redo.kind()),
        |data| Ok((data.take::<LoggedHeader>()?, data.rest()?)),
        |page, (logged, body)| {
            if major.inserts_mark_prunable() && !logged.is_frozen() {
                mark_prunable(page, xmin);
            }
            if was_all_visible {
                page.set_flag(Page::ALL_VISIBLE, false);
            }
            add_tuple(page, NewHeader { logged, xmin, xmax: 0, block, item: insert.item.get() }, body)
        },
    )
}

/// Takes a tuple of a multi-insert. Each but the last is padded to an even length.
#[inline]
fn packed_tuple<'a>(data: &mut Reader<'a>) -> Result<(&'a LoggedHeader, &'a [u8]), Unsupported> {
    let len = data.u16()?;
    let tuple = (data.take()?, data.bytes(len)?);
    if !data.is_empty() {
        data.bytes((size_of::<LoggedHeader>() + usize::from(len)) % 2)?;
    }
    Ok(tuple)
}

pub(super) fn multi_insert(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    let (insert, mut rest) = redo.main_and_rest::<MultiInsert>()?;
    let flags = known_flags(insert.flags, WAS_ALL_VISIBLE | FOR_DECODING | ALL_FROZEN)?;
    let fresh = fresh_page(redo.kind());
    // A fresh page is filled in order, so no item numbers are logged.
    let numbers: &[U16] = if fresh.is_some() { &[] } else { rest.array(insert.tuples)? };
    rest.finish()?;
    if flags & WAS_ALL_VISIBLE != 0 {
        clear_visibility(redo, BOTH_BITS)?;
    }
    let (xmin, block, major) = (redo.xid(), redo.number(0)?, redo.major);
    let sets_visibility = flags & ALL_FROZEN != 0 && major.sets_visibility_with_changes();
    if sets_visibility {
        set_visibility(redo, BOTH_BITS)?;
    }
    redo.init_or_edit(
        0,
        fresh,
        |data| data.repeated(insert.tuples, packed_tuple),
        |page, mut tuples| {
            for index in 0..insert.tuples.get() {
                let item = numbers.get(usize::from(index)).map_or(index + 1, |number| number.get());
                let (logged, body) = packed_tuple(&mut tuples)?;
                add_tuple(page, NewHeader { logged, xmin, xmax: 0, block, item }, body)?;
                if major.inserts_mark_prunable() && !logged.is_frozen() {
                    mark_prunable(page, xmin);
                }
            }
            if sets_visibility {
                mark_all_visible(page);
            } else if flags & (WAS_ALL_VISIBLE | ALL_FROZEN) != 0 {
                page.set_flag(Page::ALL_VISIBLE, flags & ALL_FROZEN != 0);
            }
            Ok(())
        },
    )
}

impl Update {
    const OLD_WAS_ALL_VISIBLE: u8 = 0x01;
    const NEW_WAS_ALL_VISIBLE: u8 = 0x02;
    const HAS_OLD_TUPLE_OR_KEY: u8 = 0x0C;
    const SHARES_PREFIX: u8 = 0x20;
    const SHARES_SUFFIX: u8 = 0x40;
    const KNOWN: u8 = 0x7F;

    #[inline]
    fn has(&self, flags: u8) -> bool {
        self.flags & flags != 0
    }
}

/// The new version of an updated tuple. Bytes that it shares with the old one at either end are not logged.
struct NewVersion<'a> {
    header: &'a LoggedHeader,
    /// The null bitmap and padding, if a shared prefix comes between them and `middle`.
    bitmap: &'a [u8],
    prefix: usize,
    middle: &'a [u8],
    suffix: usize,
}

impl<'a> NewVersion<'a> {
    #[inline]
    fn parse(data: &mut Reader<'a>, update: &Update) -> Result<Self, Unsupported> {
        let prefix = if update.has(Update::SHARES_PREFIX) { data.u16()?.into() } else { 0 };
        let suffix = if update.has(Update::SHARES_SUFFIX) { data.u16()?.into() } else { 0 };
        let header: &LoggedHeader = data.take()?;
        let bitmap_len = match prefix {
            0 => 0,
            _ => usize::from(header.data_offset).checked_sub(TUPLE_HEADER_SIZE).ok_or(Unsupported::Length)?,
        };
        Ok(Self { header, bitmap: data.bytes(bitmap_len)?, prefix, middle: data.rest()?, suffix })
    }

    /// Adds the tuple to the page of its old version, whose columns lie at `old`.
    #[inline]
    fn add_beside(&self, page: &mut Page, header: NewHeader, old: Range<usize>) -> Result<(), PageError> {
        if self.prefix.max(self.suffix) > old.len() {
            return Err(PageError::Layout);
        }
        let len = self.bitmap.len() + self.prefix + self.middle.len() + self.suffix;
        let new = claim(page, header.item, len)?;
        // The new tuple comes out of the free space, so it lies below the old.
        let (below, above) = page.bytes_mut().split_at_mut(old.start);
        let old = &above[..old.len()];
        let mut out = header.write(&mut below[new])?;
        for part in [self.bitmap, &old[..self.prefix], self.middle, &old[old.len() - self.suffix..]] {
            if !part.is_empty() {
                let (front, back) = out.split_at_mut(part.len());
                front.copy_from_slice(part);
                out = back;
            }
        }
        Ok(())
    }
}

/// Block 0 gets the new version. Block 1 holds the old, unless that is on the same page.
#[inline]
pub(super) fn update(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    let (update, rest) = redo.main_and_rest::<Update>()?;
    known_flags(update.flags, Update::KNOWN)?;
    if !update.has(Update::HAS_OLD_TUPLE_OR_KEY) {
        rest.finish()?;
    }
    let xmax_bits = XmaxBits::new(update.old_xmax_bits)?;
    let (xid, hot, fresh) = (redo.xid(), redo.kind() == HOT_UPDATE, fresh_page(redo.kind()));
    let (block, item) = (redo.number(0)?, update.new_item.get());
    let (same_page, major) = (!redo.has(1), redo.major);
    if update.has(Update::OLD_WAS_ALL_VISIBLE | Update::NEW_WAS_ALL_VISIBLE) {
        clear_visibility_for_update(redo, update, if same_page { 0 } else { 1 })?;
    }

    let retire_old = |page: &mut Page| {
        let old = TupleHeader::on(page, update.old_item.get())?;
        old.set_xmax_bits(xmax_bits);
        old.set_hot_updated(hot);
        old.reset_command();
        old.xmax = update.old_xmax;
        old.next = Tid::new(block, item);
        let data_offset = usize::from(old.data_offset);
        mark_prunable(page, xid);
        if update.has(Update::OLD_WAS_ALL_VISIBLE) {
            page.set_flag(Page::ALL_VISIBLE, false);
        }
        Ok::<_, PageError>(data_offset)
    };
    if same_page {
        if fresh.is_some() {
            return Err(Unsupported::Blocks);
        }
    } else if update.has(Update::SHARES_PREFIX | Update::SHARES_SUFFIX) {
        return Err(Unsupported::Flags);
    } else {
        redo.edit(1, |page| retire_old(page).map(drop))?;
    }
    redo.init_or_edit(
        0,
        fresh,
        |data| NewVersion::parse(data, update),
        |page, new| {
            if update.has(Update::NEW_WAS_ALL_VISIBLE) {
                page.set_flag(Page::ALL_VISIBLE, false);
            }
            let header =
                NewHeader { logged: new.header, xmin: xid, xmax: update.new_xmax.get(), block, item };
            if !same_page {
                if major.inserts_mark_prunable() {
                    mark_prunable(page, xid);
                }
                return add_tuple(page, header, new.middle);
            }
            let data_offset = retire_old(page)?;
            let old = page.item_range(update.old_item.get())?;
            new.add_beside(page, header, old.end.min(old.start + data_offset)..old.end)
        },
    )
}

/// A record that references map pages has the new version's as block 2, and the old one's as block 3 unless block 2
/// covers it too.
fn clear_visibility_for_update(
    redo: &mut Redo<impl Pass>,
    update: &Update,
    old_id: u8,
) -> Result<(), Unsupported> {
    let clears_old = update.has(Update::OLD_WAS_ALL_VISIBLE);
    if !redo.major.references_cleared_map_pages() || !redo.has(2) && !redo.has(3) {
        if clears_old {
            redo.clear_visibility(old_id, BOTH_BITS)?;
        }
        if update.has(Update::NEW_WAS_ALL_VISIBLE) {
            redo.clear_visibility(0, BOTH_BITS)?;
        }
        return Ok(());
    }
    let (old, new) = (redo.number(old_id)?, redo.number(0)?);
    if redo.has(2) {
        let blocks: &[u32] =
            if clears_old && map_block(old) == map_block(new) { &[old, new] } else { &[new] };
        clear_on_map_page(redo, 2, blocks, BOTH_BITS)?;
    }
    if redo.has(3) {
        clear_on_map_page(redo, 3, &[old], BOTH_BITS)?;
    }
    Ok(())
}
