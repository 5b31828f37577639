//! Posting lists: leaf tuples that hold one key and several heap TIDs.
//!
//! Such a tuple uses the TID in its header to say where its list starts and how long it is.

use zerocopy::{FromBytes, IntoBytes};

use super::Special;
use crate::page::pass::{Pass, Redo};
use crate::page::reader::{U16, layouts};
use crate::page::slotted::{Page, align};
use crate::page::tuple::{IndexTupleHeader, Tid};
use crate::page::{PAGE_SIZE, PageError, Unsupported};

/// In the header's `info`: its TID is not a heap TID.
pub(super) const TID_REPURPOSED: u16 = 0x2000;
/// In the item number of a repurposed TID.
const IS_POSTING: u16 = 0x2000;
const COUNT_MASK: u16 = 0x0FFF;

/// No tuple of a B-tree takes more than a third of a page.
const MAX_TUPLE_SIZE: usize = PAGE_SIZE / 3;

/// A leaf tuple, with or without a posting list.
struct Leaf<'a> {
    /// The header and the key columns.
    key: &'a [u8],
    tids: &'a [Tid],
}

impl<'a> Leaf<'a> {
    fn on(page: &'a Page, number: u16) -> Result<Self, PageError> {
        Self::parse(page.item(number)?).ok_or(PageError::Item(number))
    }

    fn parse(tuple: &'a [u8]) -> Option<Self> {
        let header = IndexTupleHeader::of(tuple).ok()?;
        let (key, tids) = if header.info & TID_REPURPOSED != 0 && header.tid.item & IS_POSTING != 0 {
            let (key, list) = tuple.split_at_checked(header.tid.block.get() as usize)?;
            (key, <[Tid]>::ref_from_prefix_with_elems(list, (header.tid.item & COUNT_MASK).into()).ok()?.0)
        } else {
            (tuple.get(..header.size())?, std::slice::from_ref(&header.tid))
        };
        (key.len() >= size_of::<IndexTupleHeader>()).then_some(Self { key, tids })
    }

    /// The size of a tuple with this key and `count` TIDs.
    fn size_with(&self, count: usize) -> usize {
        if count > 1 { align(self.key.len() + count * size_of::<Tid>()) } else { self.key.len() }
    }

    /// Writes the key and header of a tuple with a list of `count` TIDs into `out`, which has that tuple's size.
    /// Returns the place for the list.
    fn start_list<'o>(&self, out: &'o mut [u8], count: usize) -> Result<&'o mut [u8], PageError> {
        let size = out.len() as u16;
        let (key, list) = out.split_at_mut(self.key.len());
        key.copy_from_slice(self.key);
        let header = IndexTupleHeader::of_mut(key)?;
        header.info = header.info & !IndexTupleHeader::SIZE_MASK | size | TID_REPURPOSED;
        header.tid = Tid::new(self.key.len() as u32, count as u16 | IS_POSTING);
        Ok(list)
    }
}

/// Puts `tid` at `position` in an item's posting list, and returns the last TID, which drops off its end.
pub(super) fn displace(page: &mut Page, number: u16, position: u16, tid: Tid) -> Result<Tid, PageError> {
    let leaf = Leaf::on(page, number)?;
    let (start, count, position) = (leaf.key.len(), leaf.tids.len(), usize::from(position));
    if position == 0 || position >= count {
        return Err(PageError::Item(number));
    }
    let (tids, _) = <[Tid]>::mut_from_prefix_with_elems(&mut page.item_mut(number)?[start..], count)
        .map_err(|_| PageError::Item(number))?;
    let last = tids[count - 1];
    tids.copy_within(position..count - 1, position + 1);
    tids[position] = tid;
    Ok(last)
}

/// Removes the TIDs at some ascending positions from an item's posting list. One that is left alone makes it a
/// plain tuple.
pub(super) fn shrink(page: &mut Page, number: u16, positions: &[U16]) -> Result<(), PageError> {
    let leaf = Leaf::on(page, number)?;
    let is_valid = positions.is_sorted_by(|a, b| a < b)
        && positions.len() < leaf.tids.len()
        && positions.last().is_none_or(|&last| usize::from(last) < leaf.tids.len());
    if !is_valid {
        return Err(PageError::Item(number));
    }
    let count = leaf.tids.len() - positions.len();
    let mut buffer = [0; MAX_TUPLE_SIZE];
    let tuple = buffer.get_mut(..leaf.size_with(count)).ok_or(PageError::Item(number))?;
    let mut list = leaf.start_list(tuple, count)?;
    if count == 1 {
        IndexTupleHeader::of_mut(tuple)?.info &= !TID_REPURPOSED;
        list = tuple;
    }
    let mut doomed = positions.iter().map(|&position| usize::from(position)).peekable();
    let kept = leaf.tids.iter().enumerate().filter(|(position, _)| doomed.next_if_eq(position).is_none());
    for (slot, (_, tid)) in list.chunks_exact_mut(size_of::<Tid>()).zip(kept) {
        slot.copy_from_slice(tid.as_bytes());
    }
    page.overwrite(number, tuple)
}

layouts! {
    /// Neighbouring items that merge into one.
    struct Interval { first: U16, items: U16 }
}

/// Rebuilds a leaf page with runs of equal keys merged.
pub(super) fn deduplicate(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    let count = *redo.main::<U16>()?;
    redo.edit_with(
        0,
        |data| data.array::<Interval>(count),
        |page, intervals| {
            let mut special: Special = *page.special()?;
            special.flags &= !Special::HAS_GARBAGE;
            let old = *page;
            page.init(special);
            let mut next = 1;
            for interval in intervals {
                let (first, items) = (interval.first.get(), interval.items.get());
                if first < next.max(special.first_data_item()) || items < 2 {
                    return Err(PageError::Item(first));
                }
                (next..first).try_for_each(|number| page.push(old.item(number)?))?;
                next = first.saturating_add(items);
                merge(page, &old, first..next)?;
            }
            (next..=old.item_count()).try_for_each(|number| page.push(old.item(number)?))
        },
    )
}

/// Appends one tuple that stands for several of `old`. The page's free space must be zeros, for the padding.
fn merge(page: &mut Page, old: &Page, numbers: std::ops::Range<u16>) -> Result<(), PageError> {
    let base = Leaf::on(old, numbers.start)?;
    let mut count = 0;
    for number in numbers.clone() {
        count += Leaf::on(old, number)?.tids.len();
    }
    if count < 2 {
        return Err(PageError::Item(numbers.start));
    }
    let tuple = page.open(page.item_count() + 1, base.size_with(count))?;
    let mut list = base.start_list(tuple, count)?;
    for number in numbers {
        let tids = Leaf::on(old, number)?.tids.as_bytes();
        let (front, back) = list.split_at_mut(tids.len());
        front.copy_from_slice(tids);
        list = back;
    }
    Ok(())
}
