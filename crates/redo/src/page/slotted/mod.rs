//! PostgreSQL's page: a header, line pointers growing up, items growing down, and a special area at the end.
//!
//! Items are numbered from 1. Nothing here clears the bytes that it frees, nor the padding after an item,
//! because PostgreSQL does not. Every offset read from a page is checked before it is used.

mod remove;

use std::ops::Range;

pub(super) use pgreel_datadir::page::HEADER_SIZE;
use pgreel_datadir::page::Header;

use super::reader::{Layout, U16, U32, layouts};
use super::{PAGE_SIZE, PageError};

const POINTER_SIZE: usize = size_of::<LinePointer>();

/// Items start at multiples of 8 bytes.
pub(super) const fn align(len: usize) -> usize {
    len.next_multiple_of(8)
}

layouts! {
    pub(super) struct Page { pub header: Header, body: [u8; PAGE_SIZE - HEADER_SIZE] }

    /// 15 bits of offset, 2 of state and 15 of length.
    pub(super) struct LinePointer { bits: U32 }
}

impl LinePointer {
    const OFFSET_MASK: u32 = 0x7FFF;
    const STATE_MASK: u32 = 3 << 15;
    const NORMAL: u32 = 1 << 15;
    const REDIRECT: u32 = 2 << 15;

    pub(super) const UNUSED: Self = Self { bits: U32::ZERO };
    pub(super) const DEAD: Self = Self { bits: U32::new(3 << 15) };

    pub(super) fn normal(item: Range<usize>) -> Self {
        Self { bits: U32::new(item.start as u32 | Self::NORMAL | (item.len() as u32) << 17) }
    }

    pub(super) fn redirect(target: u16) -> Self {
        Self { bits: U32::new(u32::from(target) & Self::OFFSET_MASK | Self::REDIRECT) }
    }

    pub(super) fn is_used(self) -> bool {
        self.bits.get() & Self::STATE_MASK != 0
    }

    pub(super) fn is_normal(self) -> bool {
        self.bits.get() & Self::STATE_MASK == Self::NORMAL
    }

    fn has_storage(self) -> bool {
        self.len() != 0
    }

    fn offset(self) -> usize {
        (self.bits.get() & Self::OFFSET_MASK) as usize
    }

    fn len(self) -> usize {
        (self.bits.get() >> 17) as usize
    }

    fn set_offset(&mut self, offset: usize) {
        self.bits.set(self.bits.get() & !Self::OFFSET_MASK | offset as u32 & Self::OFFSET_MASK);
    }

    fn set_len(&mut self, len: usize) {
        self.bits.set(self.bits.get() & (Self::OFFSET_MASK | Self::STATE_MASK) | (len as u32) << 17);
    }
}

/// A page's boundaries, known to be in order and inside it.
#[derive(Clone, Copy)]
pub(super) struct Bounds {
    pub lower: usize,
    pub upper: usize,
    pub special: usize,
}

impl Bounds {
    /// Where an item lies, if that is a place for items.
    #[inline]
    fn locate(self, pointer: LinePointer) -> Option<Range<usize>> {
        let item = pointer.offset()..pointer.offset() + pointer.len();
        (item.start >= self.upper && item.start.is_multiple_of(8) && item.end <= self.special).then_some(item)
    }
}

impl Page {
    pub(super) const HAS_FREE_POINTERS: u16 = 0x01;
    pub(super) const ALL_VISIBLE: u16 = 0x04;

    #[inline]
    pub(super) fn new(bytes: &mut [u8; PAGE_SIZE]) -> &mut Self {
        zerocopy::transmute_mut!(bytes)
    }

    #[inline]
    pub(super) fn bytes(&self) -> &[u8; PAGE_SIZE] {
        zerocopy::transmute_ref!(self)
    }

    #[inline]
    pub(super) fn bytes_mut(&mut self) -> &mut [u8; PAGE_SIZE] {
        zerocopy::transmute_mut!(self)
    }

    /// Makes this an empty page with the given special area: `()` for none.
    pub(super) fn init<S: Layout>(&mut self, special: S) {
        let start = PAGE_SIZE - align(size_of::<S>());
        pgreel_datadir::page::init(self.bytes_mut());
        self.bytes_mut()[start..][..size_of::<S>()].copy_from_slice(special.as_bytes());
        self.header.upper.set(start as u16);
        self.header.special.set(start as u16);
    }

    #[inline]
    pub(super) fn is_new(&self) -> bool {
        self.header.upper == 0
    }

    #[inline]
    pub(super) fn set_flag(&mut self, flag: u16, on: bool) {
        self.header.flags = if on { self.header.flags | flag } else { self.header.flags & !flag };
    }

    #[inline]
    pub(super) fn bounds(&self) -> Result<Bounds, PageError> {
        let Header { lower, upper, special, .. } = self.header;
        let (lower, upper, special) = (lower.into(), upper.into(), usize::from(special));
        if HEADER_SIZE <= lower
            && lower <= upper
            && upper <= special
            && special <= PAGE_SIZE
            && special.is_multiple_of(8)
        {
            Ok(Bounds { lower, upper, special })
        } else {
            Err(PageError::Layout)
        }
    }

    /// The special area, which must have the size of `S`.
    pub(super) fn special<S: Layout>(&mut self) -> Result<&mut S, PageError> {
        let start = PAGE_SIZE - size_of::<S>();
        if usize::from(self.header.special) != start {
            return Err(PageError::Layout);
        }
        S::mut_from_bytes(&mut self.bytes_mut()[start..]).map_err(|_| PageError::Layout)
    }

    /// What follows the header on a page that has no line pointers, such as a metapage.
    pub(super) fn contents<T: Layout>(&mut self) -> Result<&mut T, PageError> {
        Ok(T::mut_from_prefix(&mut self.body).map_err(|_| PageError::Layout)?.0)
    }

    /// Stores `contents` after the header, and ends the page's lower part there.
    pub(super) fn set_contents<T: Layout>(&mut self, contents: T) -> Result<(), PageError> {
        *self.contents()? = contents;
        self.header.lower.set((HEADER_SIZE + size_of::<T>()) as u16);
        Ok(())
    }

    /// The number of line pointers, which is also the number of the last item.
    #[inline]
    pub(super) fn item_count(&self) -> u16 {
        let len = usize::from(self.header.lower).clamp(HEADER_SIZE, PAGE_SIZE) - HEADER_SIZE;
        (len / POINTER_SIZE) as u16
    }

    fn set_item_count(&mut self, count: usize) {
        self.header.lower.set((HEADER_SIZE + count * POINTER_SIZE) as u16);
    }

    #[inline]
    pub(super) fn pointers(&self) -> &[LinePointer] {
        let all: &[LinePointer; (PAGE_SIZE - HEADER_SIZE) / POINTER_SIZE] =
            zerocopy::transmute_ref!(&self.body);
        &all[..self.item_count().into()]
    }

    #[inline]
    pub(super) fn pointers_mut(&mut self) -> &mut [LinePointer] {
        let count = self.item_count().into();
        let all: &mut [LinePointer; (PAGE_SIZE - HEADER_SIZE) / POINTER_SIZE] =
            zerocopy::transmute_mut!(&mut self.body);
        &mut all[..count]
    }

    #[inline]
    pub(super) fn pointer(&self, number: u16) -> Result<LinePointer, PageError> {
        self.pointers().get(usize::from(number).wrapping_sub(1)).copied().ok_or(PageError::Item(number))
    }

    #[inline]
    pub(super) fn pointer_mut(&mut self, number: u16) -> Result<&mut LinePointer, PageError> {
        self.pointers_mut().get_mut(usize::from(number).wrapping_sub(1)).ok_or(PageError::Item(number))
    }

    #[inline]
    pub(super) fn item_range(&self, number: u16) -> Result<Range<usize>, PageError> {
        self.bounds()?.locate(self.pointer(number)?).ok_or(PageError::Item(number))
    }

    #[inline]
    pub(super) fn item(&self, number: u16) -> Result<&[u8], PageError> {
        Ok(&self.bytes()[self.item_range(number)?])
    }

    #[inline]
    pub(super) fn item_mut(&mut self, number: u16) -> Result<&mut [u8], PageError> {
        let range = self.item_range(number)?;
        Ok(&mut self.bytes_mut()[range])
    }

    /// The start of an item, as a `T`.
    #[inline]
    pub(super) fn item_header<T: Layout>(&mut self, number: u16) -> Result<&mut T, PageError> {
        Ok(T::mut_from_prefix(self.item_mut(number)?).map_err(|_| PageError::Item(number))?.0)
    }

    /// Takes `len` bytes, and with `new_pointer` a line pointer at the end, out of the free space.
    #[inline]
    fn allocate(&mut self, len: usize, new_pointer: bool) -> Result<Range<usize>, PageError> {
        let bounds = self.bounds()?;
        let lower = bounds.lower + if new_pointer { POINTER_SIZE } else { 0 };
        let upper = bounds.upper.checked_sub(align(len)).filter(|&upper| upper >= lower);
        let upper = upper.ok_or(PageError::Full)?;
        self.header.lower.set(lower as u16);
        self.header.upper.set(upper as u16);
        Ok(upper..upper + len)
    }

    /// Makes room for an item under a line pointer that is unused or one past the last. The others keep their
    /// numbers.
    #[inline]
    pub(super) fn claim(&mut self, number: u16, len: usize) -> Result<Range<usize>, PageError> {
        let is_next = number == self.item_count() + 1;
        if !is_next {
            let pointer = self.pointer(number)?;
            if pointer.is_used() || pointer.has_storage() {
                return Err(PageError::Item(number));
            }
        }
        let range = self.allocate(len, is_next)?;
        *self.pointer_mut(number)? = LinePointer::normal(range.clone());
        Ok(range)
    }

    /// Makes room for an item, and renumbers those from `number` on.
    #[inline]
    pub(super) fn open(&mut self, number: u16, len: usize) -> Result<&mut [u8], PageError> {
        let (index, count) = (usize::from(number).wrapping_sub(1), usize::from(self.item_count()));
        if index > count {
            return Err(PageError::Item(number));
        }
        let range = self.allocate(len, true)?;
        let pointers = self.pointers_mut();
        if index < count {
            pointers.copy_within(index..count, index + 1);
        }
        pointers[index] = LinePointer::normal(range.clone());
        Ok(&mut self.bytes_mut()[range])
    }

    /// Adds an item, and renumbers those from `number` on.
    #[inline]
    pub(super) fn insert(&mut self, number: u16, item: &[u8]) -> Result<(), PageError> {
        self.open(number, item.len())?.copy_from_slice(item);
        Ok(())
    }

    /// Adds an item after the last.
    #[inline]
    pub(super) fn push(&mut self, item: &[u8]) -> Result<(), PageError> {
        self.insert(self.item_count() + 1, item)
    }

    /// Fills an empty page from items listed by address, which is from the last to the first.
    pub(super) fn fill_backwards<'a>(
        &mut self,
        items: impl ExactSizeIterator<Item = &'a [u8]>,
        total_len: usize,
    ) -> Result<(), PageError> {
        let count = items.len();
        let special = self.bounds()?.special;
        let upper =
            special.checked_sub(total_len).filter(|&upper| upper >= HEADER_SIZE + count * POINTER_SIZE);
        let mut offset = upper.ok_or(PageError::Full)?;
        self.header.upper.set(offset as u16);
        self.set_item_count(count);
        for (index, item) in (0..count).rev().zip(items) {
            let range = offset..offset + item.len();
            offset = range.end;
            self.pointers_mut()[index] = LinePointer::normal(range.clone());
            self.bytes_mut()[..special].get_mut(range).ok_or(PageError::Full)?.copy_from_slice(item);
        }
        Ok(())
    }
}
