//! The main data and block data of records that add or mark a tuple, predicted from the records before them.

use super::shape::Action;
use super::tuple::{self, LOGGED_HEADER, Remembered, Tuples};
use super::{Tid, page, shift_u32, take};
use crate::input::u16_at;
use crate::table::Channel;

/// How many of each are remembered. A newcomer takes the place of whichever it collides with.
pub(super) const TRANSACTIONS: usize = 256;
const PAGES: usize = 1024;
const TUPLES: usize = 1024;

/// In the main data of a mark or an update: the old item, the update's flags and the new item.
const OLD_ITEM: usize = 4;
const UPDATE_FLAGS: usize = 7;
const NEW_ITEM: usize = 12;
/// Each of these flags leaves out the bytes at one end that did not change, and puts their count in front.
const SHARED_ENDS: u8 = 0x60;

/// The ways in which tuples reach a relation, other than on a page.
#[derive(Clone, Copy)]
enum Way {
    Inserted,
    Updated,
    /// Updated, with one or both ends left out.
    Patched,
    /// In a multi-insert or a page split.
    Bulk,
}

/// Tables that keep apart the rows of transactions that load one relation at the same time.
const STREAMS: usize = 8;
/// How many tuples a transaction inserts to count as loading.
const LOAD: u32 = 16;

const WAY_TABLES: usize = 4 * Tuples::TABLES;
pub(super) const TABLES: usize = WAY_TABLES + STREAMS;

pub(super) struct Relation {
    tables: usize,
    echo_hint: u8,
    /// The latest transaction of each stream, and how many tuples it has inserted.
    inserters: [(u32, u32); STREAMS],
    /// Whether the last transaction to give up its stream was loading.
    loading: bool,
}

impl Relation {
    /// A relation that uses [`TABLES`] tables from `tables` on.
    pub fn new(tables: usize) -> Self {
        Self { tables, echo_hint: 0, inserters: [(0, 0); STREAMS], loading: false }
    }

    fn tuples(&self, way: Way) -> Tuples {
        Tuples(self.tables + way as usize * Tuples::TABLES)
    }

    /// Counts an insert by `xid`, and returns its stream's table if the relation is being loaded.
    #[inline(always)]
    fn stream(&mut self, xid: u32) -> Option<usize> {
        let stream = xid as usize % STREAMS;
        let (owner, count) = &mut self.inserters[stream];
        if *owner != xid {
            (self.loading, *owner, *count) = (*count >= LOAD, xid, 0);
        }
        *count += 1;
        self.loading.then_some(self.tables + WAY_TABLES + stream)
    }
}

/// A tuple's address, with a hash of its relation and block.
#[derive(Clone, Copy, Default)]
struct Place {
    page: u32,
    tid: Tid,
}

impl Place {
    #[inline(always)]
    fn new((relation, block): (usize, u32)) -> Self {
        let page = block.wrapping_add((relation as u32) << 20).wrapping_mul(0x9e37_79b1);
        Self { page, tid: Tid { block, item: 0 } }
    }

    #[inline(always)]
    fn page_slot(self) -> usize {
        (self.page >> (32 - PAGES.ilog2())) as usize
    }

    #[inline(always)]
    fn tuple_slot(self) -> usize {
        (self.page_slot() + usize::from(self.tid.item)) % TUPLES
    }
}

/// The low bytes of the items last added to a page and last touched on it.
#[derive(Clone, Copy, Default)]
struct Items {
    page: u32,
    added: u8,
    touched: u8,
}

#[derive(Default)]
pub(super) struct Memory {
    /// The heap tuple that each transaction wrote last.
    written: Vec<Place>,
    items: Vec<Items>,
    tuples: Vec<Remembered>,
}

impl Memory {
    pub fn reset(&mut self) {
        fn refill<T: Clone>(slots: &mut Vec<T>, len: usize, value: T) {
            slots.clear();
            slots.resize(len, value);
        }
        refill(&mut self.written, TRANSACTIONS, Place::default());
        refill(&mut self.items, PAGES, Items::default());
        refill(&mut self.tuples, TUPLES, Remembered::EMPTY);
    }

    #[inline(always)]
    fn items(&mut self, place: Place) -> &mut Items {
        let items = &mut self.items[place.page_slot()];
        if items.page != place.page {
            *items = Items { page: place.page, added: 0, touched: 0 };
        }
        items
    }
}

/// What one record does.
pub(super) struct Change<'a> {
    memory: &'a mut Memory,
    action: Action,
    xid: u32,
    /// The tuple that is added and the one that is marked.
    new: Place,
    old: Place,
    flags: u8,
}

impl<'a> Change<'a> {
    /// `first` and `last` are the relation and the block of the record's first and last block reference.
    #[inline(always)]
    pub fn new(
        memory: &'a mut Memory,
        action: Action,
        xid: u32,
        first: (usize, u32),
        last: (usize, u32),
    ) -> Self {
        Self { memory, action, xid, new: Place::new(first), old: Place::new(last), flags: 0 }
    }

    /// Where the main data has the new item.
    #[inline(always)]
    fn adds(&self) -> Option<usize> {
        match self.action {
            Action::HeapInsert | Action::IndexInsert => Some(0),
            Action::HeapUpdate => Some(NEW_ITEM),
            _ => None,
        }
    }

    #[inline(always)]
    fn marks(&self) -> bool {
        matches!(self.action, Action::HeapMark | Action::HeapUpdate)
    }

    #[inline(always)]
    fn writes_heap(&self) -> bool {
        matches!(self.action, Action::HeapInsert | Action::HeapUpdate)
    }

    #[inline(always)]
    pub fn code_main(&mut self, io: &mut impl Channel, table: usize, main: &mut [u8]) {
        let touched = self.marks().then(|| self.memory.items(self.old).touched);
        let added = self.adds().map(|at| (at, self.memory.items(self.new).added));
        io.predicted(table, main, |main, sign| {
            let mut shift_byte = |at: usize, amount: u8| {
                let shifted = |byte: u8| byte.wrapping_add(amount.wrapping_mul(sign as u8));
                // The item is read whole below, which is slow after a store to half of it.
                if let Some(item) = main.get_mut(at..at + 2) {
                    let old = u16_at(item, 0);
                    item.copy_from_slice(&(old & 0xff00 | u16::from(shifted(old as u8))).to_le_bytes());
                } else if let Some(byte) = main.get_mut(at) {
                    *byte = shifted(*byte);
                }
            };
            if let Some((at, added)) = added {
                shift_byte(at, added);
            }
            if let Some(touched) = touched {
                shift_byte(OLD_ITEM, touched);
                shift_u32(main, 0, self.xid, sign);
            }
        });
        if self.marks() {
            self.old.tid.item = u16_at(main, OLD_ITEM);
            self.flags = main.get(UPDATE_FLAGS).copied().unwrap_or(0);
            self.memory.items(self.old).touched = self.old.tid.item as u8;
        }
        if let Some(at) = self.adds() {
            self.new.tid.item = u16_at(main, at);
            let items = self.memory.items(self.new);
            (items.added, items.touched) = (self.new.tid.item as u8, self.new.tid.item as u8);
        }
        if self.writes_heap() {
            self.memory.written[self.xid as usize % TRANSACTIONS] = self.new;
        }
    }

    /// Remembers the record's own tuples from an image of `block`.
    pub fn saw_page(&mut self, block: u32, page: &[u8]) {
        for (place, concerned) in [(self.old, self.marks()), (self.new, self.writes_heap())] {
            if concerned
                && place.tid.block == block
                && let Some(body) = page::heap_body(page, place.tid.item)
            {
                self.memory.tuples[place.tuple_slot()].set(body);
            }
        }
    }

    /// Passes the data of block reference `id`. It goes to `table` unless it holds tuples.
    #[inline(always)]
    pub fn code_data(
        &mut self,
        io: &mut impl Channel,
        relation: &mut Relation,
        table: usize,
        id: u8,
        data: &mut [u8],
    ) {
        match (self.action, id) {
            (Action::HeapInsert | Action::HeapUpdate, 0) => self.code_heap_tuple(io, relation, data),
            (Action::HeapInsertMany, 0) => tuple::inserted_heap_run(io, relation.tuples(Way::Bulk), data),
            (Action::IndexInsert, 0) | (Action::IndexAppend, _) => {
                let written = self.memory.written[self.xid as usize % TRANSACTIONS];
                let tables = relation.tuples(Way::Inserted);
                let source =
                    (written.tid, &self.memory.tuples[written.tuple_slot()], &mut relation.echo_hint);
                tuple::index_run(io, tables, Some(source), data);
            }
            (Action::IndexMove, 1) => tuple::index_run(io, relation.tuples(Way::Bulk), None, data),
            _ => io.row(table, data),
        }
    }

    #[inline(always)]
    fn code_heap_tuple(&mut self, io: &mut impl Channel, relation: &mut Relation, mut data: &mut [u8]) {
        let counts = 2 * (self.flags & SHARED_ENDS).count_ones() as usize;
        let way = match self.action {
            Action::HeapInsert => Way::Inserted,
            _ if counts == 0 => Way::Updated,
            _ => Way::Patched,
        };
        let tables = relation.tuples(way);
        io.row(tables.choice(), take(&mut data, counts));
        let header = take(&mut data, LOGGED_HEADER);
        io.row(tables.header(), header);
        let (body, has_nulls) = tuple::bitmap(io, tables, header, data);
        let (tuples, new, old) = (&mut self.memory.tuples, self.new.tuple_slot(), self.old.tuple_slot());
        match way {
            Way::Updated => tuple::echo(io, tables, &tuples[old], &mut relation.echo_hint, body),
            Way::Inserted => io.row(relation.stream(self.xid).unwrap_or(tables.body(has_nulls)), body),
            _ => io.row(tables.body(has_nulls), body),
        }
        match way {
            Way::Patched => tuples[new] = tuples[old],
            _ => tuples[new].set(body),
        }
    }
}
