//! A WAL record: its transaction, its shape, the fields of its headers, and what it carries.
//!
//! The shape is what is left of the headers once the fields are zeroed. A workload has few of them, and a
//! transaction goes through them in a predictable order.

use std::hint::select_unpredictable;

use pgreel_wal::layout::RecordHeader;
use rustc_hash::FxHashMap;

use super::change::{self, Change, Memory, TRANSACTIONS};
use super::image::{Image, ImageModel};
use super::page;
use super::recognise::Recogniser;
use super::shape::{Action, KIND, KIND_LEN, Layout, MAX_FIELDS, SLACK};
use super::{shift_u32, take};
use crate::input::{scratch, u32_at};
use crate::table::{Channel, MAX_TABLES, copy};

const XID: usize = std::mem::offset_of!(RecordHeader, xid);

/// The tables that a batch starts with.
const TEMPLATES: usize = 0;
const XIDS: usize = 1;
/// The context of the first record of a batch, and of a transaction.
const START: usize = 2;
const FIXED_TABLES: usize = 4;

/// The tables of a shape, counted from its first. The first two make a context.
const NEXT_XID: usize = 0;
const NEXT_SHAPE: usize = 1;
const FIELDS: usize = 2;
const MAIN: usize = 3;
const SHAPE_TABLES: usize = 4;
/// For each of its blocks: the data, and two for a compressed image.
const BLOCK_TABLES: usize = 3;

const RELATION_TABLES: usize = page::TABLES + change::TABLES;

struct Relation {
    pages: page::Relation,
    tuples: change::Relation,
    /// The latest block, and those of recent transactions.
    block: u32,
    blocks: [(u32, u32); 8],
}

/// What is known of one block reference of a shape.
struct Slot {
    relation: usize,
    block: u32,
    /// Positive while `block` has been a better guess than the relation's.
    trust: i8,
    /// The relation's guess for the current record.
    guess: u32,
}

struct Shape {
    /// With [`SLACK`] zeros behind it.
    template: Box<[u8]>,
    layout: Layout,
    action: Action,
    slots: Vec<Slot>,
    tables: usize,
}

#[derive(Default)]
pub(crate) struct RecordModel {
    shapes: Vec<Shape>,
    recogniser: Recogniser,
    relations: Vec<Relation>,
    relation_numbers: FxHashMap<([u8; 12], u8), usize>,
    tables: usize,
    /// The previous record's context and xid, and the newest xid.
    context: usize,
    xid: u32,
    newest_xid: u32,
    /// The xid and the latest context of recent transactions.
    contexts: Vec<(u32, usize)>,
    memory: Memory,
    pub images: ImageModel,
    fields: Vec<[u8; 4]>,
}

impl RecordModel {
    /// Starts a batch.
    pub fn reset(&mut self) {
        self.shapes.clear();
        self.recogniser.reset();
        self.relations.clear();
        self.relation_numbers.clear();
        (self.tables, self.context, self.xid, self.newest_xid) = (FIXED_TABLES, START, 0, 0);
        self.contexts = vec![(0, START); TRANSACTIONS];
        self.memory.reset();
        self.images.reset();
        self.fields.resize(MAX_FIELDS, [0; 4]);
    }

    /// Whether another record might need more tables than a batch can have.
    pub fn is_full(&self) -> bool {
        self.tables + SHAPE_TABLES + MAX_FIELDS / 2 * (BLOCK_TABLES + RELATION_TABLES) > MAX_TABLES
    }

    /// Whether the record of `len` bytes has well-formed headers. The encoder must ask this of each record before
    /// passing it. At least [`SLACK`] bytes follow it in `buffer`.
    #[inline(always)]
    pub fn accepts(&mut self, buffer: &[u8], len: usize) -> bool {
        self.recogniser.look_at(buffer, len)
    }

    /// Passes the record at `start` in `buffer`, which grows as needed, and returns its length. That length,
    /// the link to the record before and the CRC are not passed. Fails if it is longer than `room`.
    #[inline(always)]
    pub fn code<C: Channel>(
        &mut self,
        io: &mut C,
        buffer: &mut Vec<u8>,
        start: usize,
        room: usize,
    ) -> Option<usize> {
        let xid = self.code_xid(io, u32_at(buffer, start + XID));
        let (owner, context) = self.contexts[xid as usize % TRANSACTIONS];
        let number = self.code_shape(io, select_unpredictable(owner == xid, context, START))?;
        let shape = &mut self.shapes[number];
        self.context = shape.tables;
        self.contexts[xid as usize % TRANSACTIONS] = (xid, shape.tables);

        let fields = &mut self.fields[..shape.layout.fields.len()];
        if C::ENCODING {
            for (value, field) in fields.iter_mut().zip(&shape.layout.fields) {
                *value = field.read(&buffer[start + RecordHeader::LEN..]).to_le_bytes();
            }
        }
        shape.code_fields(io, &mut self.relations, xid, fields);
        let value = |field: usize| u32::from_le_bytes(fields[field]);
        let len = |field: usize| value(field) as usize;

        let main_len = shape.layout.main_len.map_or(0, len);
        let headers_end = RecordHeader::LEN + shape.template.len() - KIND_LEN - SLACK;
        let total = headers_end + shape.layout.payload(len);
        if total > room {
            return None;
        }
        let record = &mut scratch(buffer, start + total + SLACK)[start..];
        if !C::ENCODING {
            let (fixed, headers) = record.split_at_mut(RecordHeader::LEN);
            let (kind, template) = shape.template.split_at(KIND_LEN);
            fixed[XID..XID + 4].copy_from_slice(&xid.to_le_bytes());
            fixed[KIND].copy_from_slice(kind);
            copy(&mut headers[..template.len()], template);
            for (field, value) in shape.layout.fields.iter().zip(&*fields) {
                field.write(headers, template, u32::from_le_bytes(*value));
            }
        }
        let (mut payload, main) = record[headers_end..total].split_at_mut(total - headers_end - main_len);

        let [new, old] = [shape.slots.first(), shape.slots.last()]
            .map(|slot| slot.map_or((0, 0), |slot| (slot.relation, slot.block)));
        let mut change = Change::new(&mut self.memory, shape.action, xid, new, old);
        change.code_main(io, shape.tables + MAIN, main);
        let mut tables = shape.tables + SHAPE_TABLES;
        for (block, slot) in shape.layout.blocks.iter().zip(&shape.slots) {
            let relation = &mut self.relations[slot.relation];
            if let Some(flags) = block.image {
                let image = Image {
                    bytes: take(&mut payload, len(block.data_len + 1)),
                    id: block.id,
                    flags,
                    hole_offset: value(block.data_len + 2) as u16,
                    hole_len: if block.number > block.data_len + 3 { len(block.data_len + 3) } else { 0 },
                    block: slot.block,
                };
                change.saw_page(slot.block, self.images.code(io, &mut relation.pages, tables + 1, image));
            }
            let data = take(&mut payload, len(block.data_len));
            if !data.is_empty() {
                change.code_data(io, &mut relation.tuples, tables, block.id, data);
            }
            tables += BLOCK_TABLES;
        }
        Some(total)
    }

    #[inline(always)]
    fn code_xid(&mut self, io: &mut impl Channel, xid: u32) -> u32 {
        const SAME: u8 = 0;
        const NONE: u8 = 1;
        /// The one after the newest. Codes count down from there.
        const NEXT: u8 = 2;
        const OTHER: u8 = 255;
        let base = self.newest_xid.wrapping_add(1 + u32::from(NEXT));
        let [code] = io.choice(self.context + NEXT_XID, || match base.wrapping_sub(xid) {
            _ if xid == self.xid => [SAME],
            _ if xid == 0 => [NONE],
            code @ 2..255 => [code as u8],
            _ => [OTHER],
        });
        if code == OTHER {
            self.xid = u32::from_le_bytes(io.choice(XIDS, || xid.to_le_bytes()));
            self.newest_xid = self.newest_xid.max(self.xid);
        } else {
            // Which transaction comes next is a toss-up, so this must not branch.
            let named = select_unpredictable(code == NONE, 0, base.wrapping_sub(code.into()));
            self.xid = select_unpredictable(code == SAME, self.xid, named);
            self.newest_xid = self.newest_xid.wrapping_add((code == NEXT).into());
        }
        self.xid
    }

    #[inline(always)]
    fn code_shape(&mut self, io: &mut impl Channel, context: usize) -> Option<usize> {
        let known = || self.recogniser.number.to_le_bytes();
        match usize::from(u16::from_le_bytes(io.choice(context + NEXT_SHAPE, known))) {
            0 => self.code_new_shape(io),
            number => (number <= self.shapes.len()).then(|| number - 1),
        }
    }

    #[cold]
    fn code_new_shape<C: Channel>(&mut self, io: &mut C) -> Option<usize> {
        let template = &mut self.recogniser.template;
        let len = u16::from_le_bytes(io.choice(TEMPLATES, || (template.len() as u16).to_le_bytes()));
        template.resize(len.into(), 0);
        io.row(TEMPLATES, template);
        let (&[info, rmgr, ..], headers) = template.split_first_chunk::<KIND_LEN>()?;
        let mut layout = Layout::default();
        layout.parse(headers).filter(|&len| len == headers.len())?;

        let template = [template, &[0; SLACK][..]].concat().into();

        let tables = self.tables;
        self.tables += SHAPE_TABLES + layout.blocks.len() * BLOCK_TABLES;
        let slots = layout.blocks.iter().map(|block| {
            let relation = *self.relation_numbers.entry(block.relation).or_insert_with(|| {
                let pages = page::Relation::new(self.tables);
                let tuples = change::Relation::new(self.tables + page::TABLES);
                self.tables += RELATION_TABLES;
                self.relations.push(Relation { pages, tuples, block: 0, blocks: [(0, 0); 8] });
                self.relations.len() - 1
            });
            Slot { relation, block: 0, trust: 0, guess: 0 }
        });
        let slots = slots.collect();
        if C::ENCODING {
            self.recogniser.learn();
        }
        self.shapes.push(Shape { action: Action::of(rmgr, info), template, layout, slots, tables });
        (self.tables <= MAX_TABLES).then(|| self.shapes.len() - 1)
    }
}

impl Shape {
    /// Passes the fields, each block number less the better of two guesses.
    #[inline(always)]
    fn code_fields<C: Channel>(
        &mut self,
        io: &mut C,
        relations: &mut [Relation],
        xid: u32,
        fields: &mut [[u8; 4]],
    ) {
        let recent = xid as usize % 8;
        for slot in &mut self.slots {
            let Relation { block, blocks, .. } = &relations[slot.relation];
            slot.guess = if blocks[recent].0 == xid { blocks[recent].1 } else { *block };
        }
        io.predicted(self.tables + FIELDS, fields.as_flattened_mut(), |row, sign| {
            for (block, slot) in self.layout.blocks.iter().zip(&self.slots) {
                shift_u32(row, block.number * 4, if slot.trust > 0 { slot.block } else { slot.guess }, sign);
            }
        });
        for (block, slot) in self.layout.blocks.iter().zip(&mut self.slots) {
            let block = u32::from_le_bytes(fields[block.number]);
            let vote = block.abs_diff(slot.guess).cmp(&block.abs_diff(slot.block));
            (slot.block, slot.trust) = (block, (slot.trust + vote as i8).clamp(-8, 8));
            let relation = &mut relations[slot.relation];
            (relation.block, relation.blocks[recent]) = (block, (xid, block));
        }
    }
}
