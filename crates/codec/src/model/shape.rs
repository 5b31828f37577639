//! A record's headers, told apart into what records of one kind share and the numbers that differ.

use std::ops::Range;

use pgreel_wal::layout::{BlockHeader, ImageHeader, Locator, RecordHeader, part};

use crate::input::u32_at;

/// The info, the resource manager and the padding: the first bytes of a template.
pub(super) const KIND: Range<usize> =
    std::mem::offset_of!(RecordHeader, info)..std::mem::offset_of!(RecordHeader, crc);
pub(super) const KIND_LEN: usize = KIND.end - KIND.start;

/// No record of PostgreSQL's has more: five for each of 33 blocks, a top xid and the main data's length.
pub(super) const MAX_FIELDS: usize = 168;

/// A number in the headers that differs from record to record.
#[derive(Clone, Copy)]
pub(super) struct Field {
    at: u16,
    /// Which of the four bytes from there on are the field's.
    mask: u32,
}

/// How far [`Field`] may reach beyond the headers.
pub(crate) const SLACK: usize = 8;

impl Field {
    #[inline(always)]
    pub fn read(self, headers: &[u8]) -> u32 {
        u32_at(headers, self.at.into()) & self.mask
    }

    /// The bytes just behind the field become the template's, so fields are written in their order.
    #[inline(always)]
    pub fn write(self, headers: &mut [u8], template: &[u8], value: u32) {
        let word = u32_at(template, self.at.into()) & !self.mask | value & self.mask;
        headers[self.at.into()..][..4].copy_from_slice(&word.to_le_bytes());
    }

    /// Where the field is in the headers.
    pub fn place(self) -> Range<usize> {
        self.at.into()..usize::from(self.at) + self.mask.count_ones() as usize / 8
    }
}

/// One block reference. Its fields are the data's length, the image's fields if any, and the block number.
#[derive(Clone, Copy)]
pub(super) struct Block {
    pub id: u8,
    /// The file's identity and the fork.
    pub relation: ([u8; size_of::<Locator>()], u8),
    /// The flags of the image, whose fields are its length, the hole's offset and perhaps the hole's length.
    pub image: Option<u8>,
    /// Positions in [`Layout::fields`].
    pub data_len: usize,
    pub number: usize,
}

#[derive(Clone, Default)]
pub(super) struct Layout {
    pub fields: Vec<Field>,
    pub blocks: Vec<Block>,
    /// The position in `fields` of the main data's length.
    pub main_len: Option<usize>,
}

impl Layout {
    /// How many bytes follow the headers, given the fields' values.
    #[inline(always)]
    pub fn payload(&self, value: impl Fn(usize) -> usize) -> usize {
        let of_block =
            |block: &Block| value(block.data_len) + block.image.map_or(0, |_| value(block.data_len + 1));
        self.blocks.iter().map(of_block).sum::<usize>() + self.main_len.map_or(0, &value)
    }

    /// Reads the headers that `body`, a record after its fixed header, begins with, and returns their length.
    ///
    /// With every field zero, the headers alone are such a body.
    pub fn parse(&mut self, body: &[u8]) -> Option<usize> {
        self.fields.clear();
        self.blocks.clear();
        self.main_len = None;
        let mut cursor = Cursor { body, at: 0, fields: &mut self.fields };
        let (mut payload, mut file, mut origins) = (0, [0; size_of::<Locator>()], 0);
        while cursor.at + payload < body.len() && self.main_len.is_none() {
            match cursor.bytes()? {
                [id @ (part::SHORT_MAIN_DATA | part::LONG_MAIN_DATA)] => {
                    self.main_len = Some(cursor.fields.len());
                    payload += cursor.field(if id == part::SHORT_MAIN_DATA { 1 } else { 4 })?;
                }
                [part::TOP_XID] => _ = cursor.field(4)?,
                [part::ORIGIN] if origins == 0 => (_, origins) = (cursor.bytes::<2>()?, 1),
                [id @ ..=part::MAX_BLOCK_ID] => {
                    let [flags] = cursor.bytes()?;
                    let data_len = cursor.fields.len();
                    payload += cursor.field(2)?;
                    let mut image = None;
                    if flags & BlockHeader::HAS_IMAGE != 0 {
                        payload += cursor.field(2)?;
                        cursor.field(2)?;
                        let [flags] = cursor.bytes()?;
                        let compressed =
                            flags & (ImageHeader::PGLZ | ImageHeader::LZ4 | ImageHeader::ZSTD) != 0;
                        if compressed && flags & ImageHeader::HAS_HOLE != 0 {
                            cursor.field(2)?;
                        }
                        image = Some(flags);
                    }
                    if flags & BlockHeader::SAME_RELATION == 0 {
                        file = cursor.bytes()?;
                    }
                    let relation = (file, flags & BlockHeader::FORK_MASK);
                    self.blocks.push(Block { id, relation, image, data_len, number: cursor.fields.len() });
                    cursor.field(4)?;
                }
                _ => return None,
            }
        }
        (cursor.at + payload == body.len()).then_some(cursor.at)
    }
}

struct Cursor<'a> {
    body: &'a [u8],
    at: usize,
    fields: &'a mut Vec<Field>,
}

impl Cursor<'_> {
    #[inline(always)]
    fn bytes<const N: usize>(&mut self) -> Option<[u8; N]> {
        let bytes = self.body.get(self.at..)?.first_chunk()?;
        self.at += N;
        Some(*bytes)
    }

    #[inline(always)]
    fn field(&mut self, len: usize) -> Option<usize> {
        let bytes = self.body.get(self.at..self.at + len).filter(|_| self.fields.len() < MAX_FIELDS)?;
        self.fields.push(Field { at: self.at as u16, mask: u32::MAX >> (32 - 8 * len) });
        self.at += len;
        Some(bytes.iter().rfold(0, |value, &byte| value << 8 | usize::from(byte)))
    }
}

/// What the codec knows about the contents of a kind of record.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Action {
    /// Main data: the item. Block 0: the tuple.
    HeapInsert,
    /// Block 0: the tuples.
    HeapInsertMany,
    /// Main data: an xid and the item. Deletes and locks.
    HeapMark,
    /// Main data: as for a mark, then flags and the new item. Block 0: the new tuple.
    HeapUpdate,
    /// Main data: the item. Block 0: the tuple.
    IndexInsert,
    /// The blocks hold index tuples for the newest heap tuple.
    IndexAppend,
    /// The blocks hold index tuples that are older.
    IndexMove,
    Other,
}

impl Action {
    pub fn of(rmgr: u8, info: u8) -> Self {
        const HEAP2: u8 = 9;
        const HEAP: u8 = 10;
        const BTREE: u8 = 11;
        const HASH: u8 = 12;
        const GIN: u8 = 13;
        // The heap uses the highest bit as a flag.
        match (rmgr, info >> 4 & if matches!(rmgr, HEAP | HEAP2) { 7 } else { 15 }) {
            (HEAP, 0) => Self::HeapInsert,
            (HEAP2, 5) => Self::HeapInsertMany,
            (HEAP, 1 | 6) | (HEAP2, 6) => Self::HeapMark,
            (HEAP, 2 | 4) => Self::HeapUpdate,
            (BTREE, 0) | (HASH, 2) => Self::IndexInsert,
            (GIN, 6 | 7) => Self::IndexAppend,
            (BTREE, 3 | 4) => Self::IndexMove,
            _ => Self::Other,
        }
    }
}
