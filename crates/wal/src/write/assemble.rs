//! Turns the parts of a record into its bytes.

use std::ops::Range;

use pgreel_pglz::{Compressor, Signedness, Strategy};
use zerocopy::IntoBytes;

use super::WriteError::{self, Invalid};
use crate::layout::{BlockHeader, ImageHeader, Locator, MAX_RECORD_LEN, RecordHeader, part};
use crate::{Block, Compression, Fork, Image, PAGE_SIZE, RelFile, Rmgr, Xid};

/// The parts of a record to be written.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct NewRecord<'a> {
    rmgr: Rmgr,
    info: u8,
    xid: Xid,
    origin: Option<u16>,
    top_xid: Option<Xid>,
    blocks: &'a [NewBlock<'a>],
    main_data: &'a [u8],
}

impl<'a> NewRecord<'a> {
    /// An empty record. `info` has the kind in its high four bits.
    pub fn new(rmgr: Rmgr, info: u8) -> Self {
        NewRecord { rmgr, info, xid: Xid(0), origin: None, top_xid: None, blocks: &[], main_data: &[] }
    }

    /// The transaction or subtransaction that writes it.
    pub fn xid(self, xid: Xid) -> Self {
        NewRecord { xid, ..self }
    }

    /// The replication origin of the session that writes it.
    pub fn origin(self, origin: u16) -> Self {
        NewRecord { origin: Some(origin), ..self }
    }

    /// The top transaction of the subtransaction that writes it.
    pub fn top_xid(self, xid: Xid) -> Self {
        NewRecord { top_xid: Some(xid), ..self }
    }

    /// The blocks it refers to, by rising id.
    pub fn blocks(self, blocks: &'a [NewBlock<'a>]) -> Self {
        NewRecord { blocks, ..self }
    }

    /// The data that belongs to no block.
    pub fn main_data(self, main_data: &'a [u8]) -> Self {
        NewRecord { main_data, ..self }
    }
}

/// A [`NewRecord`]'s reference to one page. One made from a [`Block`] keeps its image as it was stored.
#[derive(Clone, Debug)]
#[must_use]
pub struct NewBlock<'a> {
    block: Block<'a>,
    /// The image's bytes are still the whole page, hole included.
    whole_page: bool,
}

impl<'a> NewBlock<'a> {
    /// A reference to page `number` of a relation's main fork. `id`, at most 32, is its role in the record.
    pub fn new(id: u8, rel: RelFile, number: u32) -> Self {
        Block { id, rel, fork: Fork::Main, number, will_init: false, image: None, data: &[] }.into()
    }

    /// The page is in another fork.
    pub fn fork(mut self, fork: Fork) -> Self {
        self.block.fork = fork;
        self
    }

    /// Replay builds the page from nothing.
    pub fn will_init(mut self) -> Self {
        self.block.will_init = true;
        self
    }

    /// What the resource manager needs to change the page: less than 64 kB.
    pub fn data(mut self, data: &'a [u8]) -> Self {
        self.block.data = data;
        self
    }

    /// A copy of the page for replay to restore. `hole`, which may be empty, is left out and comes back as zeros.
    pub fn image(mut self, page: &'a [u8; PAGE_SIZE], hole: Range<usize>) -> Self {
        self.block.image = Some(Image { bytes: page, hole, compression: None, apply: true });
        self.whole_page = true;
        self
    }
}

impl<'a> From<Block<'a>> for NewBlock<'a> {
    fn from(block: Block<'a>) -> Self {
        NewBlock { block, whole_page: false }
    }
}

/// Turns each [`NewRecord`] into the bytes that PostgreSQL would write, in buffers that it reuses.
#[derive(Debug, Default)]
pub struct Assembler {
    record: Vec<u8>,
    /// The images and data of the blocks, which follow headers that hold their lengths.
    payload: Vec<u8>,
    compressor: Option<Compressor>,
}

impl Assembler {
    /// One that leaves images uncompressed.
    pub fn new() -> Assembler {
        Assembler::default()
    }

    /// One that compresses images as a server with `wal_compression = pglz` does.
    pub fn with_pglz(signedness: Signedness) -> Assembler {
        Assembler { compressor: Some(Compressor::new(Strategy::Default, signedness)), ..Assembler::default() }
    }

    /// The record's bytes, all in one piece so that one pass can checksum them. They are not yet
    /// [`seal`](super::seal)ed.
    pub fn assemble(&mut self, new: &NewRecord) -> Result<&mut [u8], WriteError> {
        let header =
            RecordHeader { xid: new.xid.0.into(), info: new.info, rmgr: new.rmgr.0, ..Default::default() };
        self.record.clear();
        self.payload.clear();
        self.record.extend_from_slice(header.as_bytes());
        let mut before = None;
        for block in new.blocks {
            self.add_block(block, before.replace(&block.block))?;
        }
        if let Some(origin) = new.origin {
            self.add_part(part::ORIGIN, origin.to_le_bytes());
        }
        if let Some(Xid(xid)) = new.top_xid {
            self.add_part(part::TOP_XID, xid.to_le_bytes());
        }
        match new.main_data.len() {
            0 => {}
            len @ ..256 => self.add_part(part::SHORT_MAIN_DATA, [len as u8]),
            len => self.add_part(part::LONG_MAIN_DATA, (len as u32).to_le_bytes()),
        }
        if self.record.len() + self.payload.len() + new.main_data.len() > MAX_RECORD_LEN {
            return Err(Invalid("more than 1 GB"));
        }
        self.record.extend_from_slice(&self.payload);
        self.record.extend_from_slice(new.main_data);
        Ok(&mut self.record)
    }

    fn add_part<const N: usize>(&mut self, id: u8, value: [u8; N]) {
        self.record.push(id);
        self.record.extend_from_slice(&value);
    }

    fn add_block(&mut self, new: &NewBlock, before: Option<&Block>) -> Result<(), WriteError> {
        let block = &new.block;
        if block.id > part::MAX_BLOCK_ID || before.is_some_and(|before| before.id >= block.id) {
            return Err(Invalid("block ids that do not rise, or rise above 32"));
        }
        let data_len = u16::try_from(block.data.len()).map_err(|_| Invalid("64 kB of data for one block"))?;
        let same_relation = before.is_some_and(|before| before.rel == block.rel);
        let flags = block.fork as u8
            | (u8::from(block.image.is_some()) * BlockHeader::HAS_IMAGE)
            | (u8::from(data_len > 0) * BlockHeader::HAS_DATA)
            | (u8::from(block.will_init) * BlockHeader::WILL_INIT)
            | (u8::from(same_relation) * BlockHeader::SAME_RELATION);
        self.record
            .extend_from_slice(BlockHeader { id: block.id, flags, data_len: data_len.into() }.as_bytes());
        if let Some(image) = &block.image {
            self.add_image(image, new.whole_page)?;
        }
        if !same_relation {
            self.record.extend_from_slice(Locator::from(block.rel).as_bytes());
        }
        self.record.extend_from_slice(&block.number.to_le_bytes());
        self.payload.extend_from_slice(block.data);
        Ok(())
    }

    fn add_image(&mut self, image: &Image, whole_page: bool) -> Result<(), WriteError> {
        let hole = if image.hole.is_empty() { 0..0 } else { image.hole.clone() };
        if !hole.is_empty() && (hole.start == 0 || hole.end > PAGE_SIZE) {
            return Err(Invalid("a hole at the start or past the end of a page"));
        }
        let (start, mut compression) = (self.payload.len(), image.compression);
        if whole_page {
            self.payload.extend_from_slice(&image.bytes[..hole.start]);
            self.payload.extend_from_slice(&image.bytes[hole.end..]);
            compression = self.compress_from(start);
        } else {
            self.payload.extend_from_slice(image.bytes);
        }
        let len = self.payload.len() - start;
        let (method, fits) = match compression {
            None => (0, len + hole.len() == PAGE_SIZE),
            Some(Compression::Pglz) => (ImageHeader::PGLZ, len < PAGE_SIZE),
            Some(Compression::Lz4) => (ImageHeader::LZ4, len < PAGE_SIZE),
            Some(Compression::Zstd) => (ImageHeader::ZSTD, len < PAGE_SIZE),
        };
        if !fits {
            return Err(Invalid("an image whose length does not suit a page"));
        }
        let flags = method
            | (u8::from(!hole.is_empty()) * ImageHeader::HAS_HOLE)
            | (u8::from(image.apply) * ImageHeader::APPLY);
        let header = ImageHeader { len: (len as u16).into(), hole_offset: (hole.start as u16).into(), flags };
        self.record.extend_from_slice(header.as_bytes());
        if compression.is_some() && !hole.is_empty() {
            self.record.extend_from_slice(&(hole.len() as u16).to_le_bytes());
        }
        Ok(())
    }

    /// Compresses the payload from `start` on, if that is wanted and pays.
    fn compress_from(&mut self, start: usize) -> Option<Compression> {
        let compressor = self.compressor.as_mut()?;
        let mut compressed = [0; PAGE_SIZE];
        let len = compressor.compress(&self.payload[start..], &mut compressed)?;
        self.payload.truncate(start);
        self.payload.extend_from_slice(&compressed[..len]);
        Some(Compression::Pglz)
    }
}
