//! A relation page: a header, line pointers, a hole, tuples and special space.
//!
//! Where tuples fill their part of the page without gaps, their offsets follow from their lengths and order.

use std::ops::Range;

use pgreel_wal::PAGE_SIZE;

use super::tuple::{self, HEAP_HEADER, LOGGED_FROM, RecentHeaders, Tuples};
use super::{Tid, shift_u16};
use crate::input::{u16_at, u32_at, u64_at};
use crate::table::Channel;

const HEADER: usize = 24;
const LOWER: usize = 12;
const UPPER: usize = 14;
const SPECIAL: usize = 16;
const POINTER: usize = 4;
const ALIGNMENT: usize = 8;
const REDIRECT: u8 = 2;

/// The tables for a relation's pages, counted from its first.
mod table {
    pub const FORM: usize = 0;
    pub const HEADER: usize = 1;
    pub const ITEMS: usize = 2;
    pub const REDIRECTS: usize = 3;
    pub const ORDER: usize = 4;
    pub const SPECIAL: usize = 5;
    pub const PADDING: usize = 6;
    pub const RAW: usize = 7;
    pub const TUPLES: usize = 8;
}

pub(crate) const TABLES: usize = table::TUPLES + Tuples::TABLES;

/// Bits of a page's form.
const TILED: u8 = 1;
const JUNK_IN_HOLE: u8 = 2;
const JUNK_IN_PADDING: u8 = 4;

/// In the state of an item: its tuple does not lie right below that of the last item without this bit.
const OUT_OF_TURN: u8 = 4;

/// What is known of a relation's pages so far.
pub(crate) struct Relation {
    tables: usize,
    recent: RecentHeaders,
}

impl Relation {
    /// A relation that uses [`TABLES`] tables from `tables` on.
    pub fn new(tables: usize) -> Self {
        Self { tables, recent: RecentHeaders::default() }
    }
}

/// A page, perhaps without some bytes in its middle.
pub(crate) struct Page<'a> {
    pub bytes: &'a mut [u8],
    /// Where bytes were left out, if there are fewer than a page's.
    pub hole: u16,
    pub block: u32,
}

/// The parts of a page, as offsets in the bytes that there are.
struct Bounds {
    lower: usize,
    upper: usize,
    special: usize,
    /// How much larger the offsets in the page itself are, past the hole.
    missing: usize,
}

impl Bounds {
    fn of(page: &[u8]) -> Option<Self> {
        let missing = PAGE_SIZE.checked_sub(page.len())?;
        let [lower, upper, special] = [LOWER, UPPER, SPECIAL].map(|at| usize::from(u16_at(page, at)));
        let sound = HEADER <= lower && lower + missing <= upper && upper <= special && special <= PAGE_SIZE;
        let aligned = lower.is_multiple_of(POINTER) && special.is_multiple_of(ALIGNMENT);
        (sound && aligned).then(|| Self {
            lower,
            upper: upper - missing,
            special: special - missing,
            missing,
        })
    }
}

/// A line pointer's offset, state and length.
fn split_pointer(pointer: u32) -> (usize, u8, usize) {
    ((pointer & 0x7fff) as usize, (pointer >> 15 & 3) as u8, (pointer >> 17) as usize)
}

/// An item is a line pointer without its offset: the length in 16 bits, the state, and a zero.
type Item = [u8; 4];

fn item_len(item: &Item) -> usize {
    usize::from(u16_at(item, 0) & 0x7fff)
}

/// Scratch space for one page.
#[derive(Default)]
pub(crate) struct PageModel {
    items: Vec<Item>,
    /// Where each item's tuple starts in the page's bytes.
    starts: Vec<u16>,
    /// The items that are out of turn and have no place yet.
    waiting: Vec<u16>,
    /// For each place from the top down, the rank among the waiting items of the one that takes it.
    order: Vec<[u8; 2]>,
    /// By the offset at which it ends, in units of alignment: an item that is out of turn.
    ending_at: Vec<u16>,
}

impl PageModel {
    pub fn code<C: Channel>(&mut self, io: &mut C, relation: &mut Relation, page: Page) {
        let Page { bytes, hole, block } = page;
        let tables = relation.tables;
        let [form] = io.choice(tables + table::FORM, || [self.survey(bytes).unwrap_or(0)]);
        if form & TILED == 0 || bytes.len() < HEADER {
            return io.row(tables + table::RAW, bytes);
        }
        if !C::ENCODING {
            bytes.fill(0);
        }
        let hole_end =
            if hole == 0 { 0 } else { hole.wrapping_add(PAGE_SIZE.wrapping_sub(bytes.len()) as u16) };
        io.predicted(tables + table::HEADER, &mut bytes[..HEADER], |header, sign| {
            shift_u16(header, LOWER, hole, sign);
            shift_u16(header, UPPER, hole_end, sign);
        });
        let Some(bounds) = Bounds::of(bytes) else { return io.fail() };
        if self.code_pointers(io, tables, &bounds, bytes).is_none() {
            return io.fail();
        }
        if form & JUNK_IN_HOLE != 0 {
            io.row(tables + table::RAW, &mut bytes[bounds.lower..bounds.upper]);
        }
        io.row(tables + table::SPECIAL, &mut bytes[bounds.special..]);

        let tuples = Tuples(tables + table::TUPLES);
        if bounds.special == bytes.len() {
            for (item, range) in self.tuples() {
                tuple::stored_heap(io, tuples, &mut relation.recent, Tid { block, item }, &mut bytes[range]);
            }
        } else {
            self.tuples().for_each(|(_, range)| tuple::stored_index(io, tuples, &mut bytes[range]));
        }
        if form & JUNK_IN_PADDING != 0 {
            for (_, range) in self.tuples() {
                let end = range.start + range.len().next_multiple_of(ALIGNMENT);
                io.row(tables + table::PADDING, &mut bytes[range.end..end]);
            }
        }
    }

    /// The number and the place of each item that has a tuple.
    #[inline(always)]
    fn tuples(&self) -> impl Iterator<Item = (u16, Range<usize>)> {
        let ranges = self
            .items
            .iter()
            .zip(&self.starts)
            .map(|(item, &start)| start.into()..usize::from(start) + item_len(item));
        (1..).zip(ranges).filter(|(_, range)| !range.is_empty())
    }

    /// Works out the page's form, items and order. Fails unless they describe its line pointers exactly.
    fn survey(&mut self, page: &[u8]) -> Option<u8> {
        let bounds = Bounds::of(page)?;
        let pointers = page[HEADER..bounds.lower].as_chunks::<POINTER>().0;
        self.items.resize(pointers.len(), Item::default());
        self.starts.resize(pointers.len(), 0);
        self.ending_at.resize(PAGE_SIZE / ALIGNMENT + 1, 0);
        self.waiting.clear();
        self.order.clear();
        let (mut top, mut junk) = (bounds.special, 0);
        for (index, ((pointer, item), start)) in
            pointers.iter().zip(&mut self.items).zip(&mut self.starts).enumerate()
        {
            let (offset, mut state, len) = split_pointer(u32::from_le_bytes(*pointer));
            if len > 0 {
                let at = offset.checked_sub(bounds.missing).filter(|&at| at >= bounds.upper)?;
                let end = at + len.next_multiple_of(ALIGNMENT);
                if end == top {
                    top = at;
                } else {
                    state |= OUT_OF_TURN;
                    self.waiting.push(index as u16);
                    *self.ending_at.get_mut(end / ALIGNMENT)? = index as u16;
                }
                *start = at as u16;
                junk |= u64_at(page, end - ALIGNMENT) >> ((len - 1) % ALIGNMENT * 8) >> 8;
            } else if offset != 0 && state != REDIRECT {
                return None;
            }
            *item = (len as u32 | u32::from(state) << 16).to_le_bytes();
        }
        while !self.waiting.is_empty() {
            // This may be left from another page, and then fails one of the checks.
            let index = self.ending_at[top / ALIGNMENT];
            let rank = self.waiting.binary_search(&index).ok()?;
            self.waiting.remove(rank);
            self.order.push((rank as u16).to_le_bytes());
            let start = usize::from(self.starts[usize::from(index)]);
            let end = start + item_len(&self.items[usize::from(index)]).next_multiple_of(ALIGNMENT);
            top = (end == top).then_some(start)?;
        }
        let hole = &page[bounds.lower..bounds.upper];
        let junk_in_hole = hole.iter().fold(0, |junk, byte| junk | byte) != 0;
        (top == bounds.upper).then(|| {
            TILED | (u8::from(junk_in_hole) * JUNK_IN_HOLE) | (u8::from(junk != 0) * JUNK_IN_PADDING)
        })
    }

    fn code_pointers<C: Channel>(
        &mut self,
        io: &mut C,
        tables: usize,
        bounds: &Bounds,
        page: &mut [u8],
    ) -> Option<()> {
        let pointers = page[HEADER..bounds.lower].as_chunks_mut::<POINTER>().0;
        self.items.resize(pointers.len(), Item::default());
        io.rows(tables + table::ITEMS, &mut self.items);
        if !C::ENCODING {
            let out_of_turn = |item: &&Item| item[2] & OUT_OF_TURN != 0 && item_len(item) > 0;
            self.order.resize(self.items.iter().filter(out_of_turn).count(), [0; 2]);
        }
        io.rows(tables + table::ORDER, &mut self.order);
        if !C::ENCODING {
            self.place(bounds)?;
        }
        for ((pointer, item), &start) in pointers.iter_mut().zip(&self.items).zip(&self.starts) {
            let (state, len) = (item[2] & 3, item_len(item));
            let offset = match (len, state) {
                (1.., _) => start + bounds.missing as u16,
                (0, REDIRECT) => {
                    let target = io.choice(tables + table::REDIRECTS, || [pointer[0], pointer[1] & 0x7f]);
                    u16::from_le_bytes(target) & 0x7fff
                }
                _ => 0,
            };
            if !C::ENCODING {
                *pointer = (u32::from(offset) | u32::from(state) << 15 | (len as u32) << 17).to_le_bytes();
            }
        }
        Some(())
    }

    /// Lays the tuples out from the special space down: those in turn, and then the others in their order.
    fn place(&mut self, bounds: &Bounds) -> Option<()> {
        self.starts.resize(self.items.len(), 0);
        self.waiting.clear();
        let mut top = bounds.special;
        for (index, (item, start)) in self.items.iter().zip(&mut self.starts).enumerate() {
            if item[2] & OUT_OF_TURN != 0 && item_len(item) > 0 {
                self.waiting.push(index as u16);
            } else {
                top = top.checked_sub(item_len(item).next_multiple_of(ALIGNMENT))?;
                *start = top as u16;
            }
        }
        for &rank in &self.order {
            let rank =
                Some(usize::from(u16::from_le_bytes(rank))).filter(|&rank| rank < self.waiting.len())?;
            let index = usize::from(self.waiting.remove(rank));
            top = top.checked_sub(item_len(&self.items[index]).next_multiple_of(ALIGNMENT))?;
            self.starts[index] = top as u16;
        }
        (top == bounds.upper).then_some(())
    }
}

/// The body of a heap page's tuple number `item`, if there is one.
pub(super) fn heap_body(page: &[u8], item: u16) -> Option<&[u8]> {
    let bounds = Bounds::of(page)?;
    let pointer = HEADER + usize::from(item).checked_sub(1)? * POINTER;
    let (offset, _, len) = split_pointer(u32_at(&page[..bounds.lower], pointer));
    let tuple = page.get(offset.checked_sub(bounds.missing)?..)?.get(..len)?;
    tuple.get(usize::from(*tuple.get(HEAP_HEADER - 2)?)..)
}

/// A number that pages of one relation tend to share and pages of others do not.
pub(crate) fn signature(page: &[u8]) -> u32 {
    let Some(bounds) = Bounds::of(page) else { return 0 };
    let pointers = page[HEADER..bounds.lower].as_chunks().0.iter();
    let mut tuples =
        pointers.map(|&pointer| split_pointer(u32::from_le_bytes(pointer))).filter(|tuple| tuple.2 > 0);
    if bounds.special == page.len() {
        // The number of columns.
        return tuples.next().map_or(0, |(offset, ..)| u32::from(u16_at(page, offset + LOGGED_FROM) & 0x7ff));
    }
    // The kind of index, and the width of its keys if they have one. The first may be a shortened high key.
    let mut lens = tuples.skip(1).map(|(.., len)| len);
    let width = lens.next().filter(|&first| lens.all(|len| len == first)).unwrap_or(0);
    (bounds.special << 16 | width) as u32
}
