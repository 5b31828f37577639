//! Removing and resizing items. The ways differ in what they move where, which shows in the page's bytes.

use std::ops::Range;

use super::{LinePointer, Page, PageError, U16, align};

impl Page {
    /// Removes an item and renumbers the later ones.
    pub(in crate::page) fn remove(&mut self, number: u16) -> Result<(), PageError> {
        let item = self.item_range(number)?;
        let count = usize::from(self.item_count());
        self.pointers_mut().copy_within(usize::from(number).., usize::from(number) - 1);
        self.set_item_count(count - 1);
        self.resize(item, 0).map(drop)
    }

    /// Removes an item, and leaves the numbers of the others alone.
    pub(in crate::page) fn remove_keeping_numbers(&mut self, number: u16) -> Result<(), PageError> {
        let item = self.item_range(number)?;
        if number == self.item_count() {
            self.set_item_count(usize::from(number) - 1);
        } else {
            *self.pointer_mut(number)? = LinePointer::UNUSED;
        }
        self.resize(item, 0).map(drop)
    }

    /// Replaces an item where it lies. Its line pointer keeps its state.
    pub(in crate::page) fn overwrite(&mut self, number: u16, item: &[u8]) -> Result<(), PageError> {
        let start = self.resize(self.item_range(number)?, item.len())?;
        let pointer = self.pointer_mut(number)?;
        pointer.set_offset(start);
        pointer.set_len(item.len());
        self.bytes_mut()[start..][..item.len()].copy_from_slice(item);
        Ok(())
    }

    /// Slides the items below `item` so that its slot holds `len` bytes, and returns where the slot now starts.
    fn resize(&mut self, item: Range<usize>, len: usize) -> Result<usize, PageError> {
        let bounds = self.bounds()?;
        let (old, new) = (align(item.len()), align(len));
        if old == new {
            return Ok(item.start);
        }
        let upper = (bounds.upper + old).checked_sub(new).filter(|&upper| upper >= bounds.lower);
        let upper = upper.ok_or(PageError::Full)?;
        self.bytes_mut().copy_within(bounds.upper..item.start, upper);
        self.header.upper.set(upper as u16);
        for pointer in self.pointers_mut() {
            if pointer.has_storage() && pointer.offset() <= item.start {
                pointer.set_offset((pointer.offset() + old).wrapping_sub(new));
            }
        }
        Ok(item.start + old - new)
    }

    /// Removes items, given in ascending order, and renumbers the rest.
    pub(in crate::page) fn remove_many(&mut self, numbers: &[U16]) -> Result<(), PageError> {
        // PostgreSQL repacks the page only for three or more.
        if numbers.len() <= 2 {
            return numbers.iter().rev().try_for_each(|number| self.remove(number.get()));
        }
        let mut doomed = numbers.iter().map(|number| number.get()).peekable();
        let pointers = self.pointers_mut();
        let mut kept = 0;
        for index in 0..pointers.len() {
            if doomed.next_if_eq(&(index as u16 + 1)).is_none() {
                pointers[kept] = pointers[index];
                kept += 1;
            }
        }
        if let Some(number) = doomed.next() {
            return Err(PageError::Item(number));
        }
        self.set_item_count(kept);
        self.repack()
    }

    /// Reclaims the space of a pruned heap page, and drops the unused line pointers at its end.
    pub(in crate::page) fn defragment(&mut self) -> Result<(), PageError> {
        let (mut count, mut used) = (0, 0);
        for (index, pointer) in self.pointers_mut().iter_mut().enumerate() {
            if pointer.is_used() {
                count = index + 1;
                used += 1;
            } else {
                *pointer = LinePointer::UNUSED;
            }
        }
        self.set_item_count(count);
        self.set_flag(Self::HAS_FREE_POINTERS, used < count);
        self.repack()
    }

    /// Drops the unused line pointers at the end of a heap page, but never the first.
    pub(in crate::page) fn trim_pointers(&mut self) {
        let pointers = self.pointers();
        let count = pointers.iter().rposition(|pointer| pointer.is_used()).unwrap_or(0) + 1;
        let kept = &pointers[..count.min(pointers.len())];
        let (count, has_free) = (kept.len(), kept.iter().any(|pointer| !pointer.is_used()));
        self.set_item_count(count);
        self.set_flag(Self::HAS_FREE_POINTERS, has_free);
    }

    /// Lays the items out downwards from the special area, in the order of their numbers.
    fn repack(&mut self) -> Result<(), PageError> {
        let bounds = self.bounds()?;
        let before = *self;
        let mut upper = bounds.special;
        // Neighbours that stay neighbours move together. This run of `before` is due at `upper`.
        let mut run = upper..upper;
        let flush = |page: &mut Self, run: Range<usize>, to: usize| {
            if run.start != to {
                page.bytes_mut()[to..][..run.len()].copy_from_slice(&before.bytes()[run]);
            }
        };
        for (index, &pointer) in before.pointers().iter().enumerate() {
            if !pointer.has_storage() {
                continue;
            }
            let item = bounds.locate(pointer).ok_or(PageError::Item(index as u16 + 1))?;
            let len = align(item.len());
            if item.start + len != run.start {
                flush(self, run, upper);
                run = item.start..item.start + len;
            }
            run.start = item.start;
            upper = upper.checked_sub(len).filter(|&upper| upper >= bounds.lower).ok_or(PageError::Layout)?;
            self.pointers_mut()[index].set_offset(upper);
        }
        flush(self, run, upper);
        self.header.upper.set(upper as u16);
        Ok(())
    }
}
