//! Decoding a frame of WAL for a reader that wants its records, and not its bytes.

use pgreel_wal::layout::{ALIGNMENT, PageHeader, RecordHeader};
use pgreel_wal::write::{Assembler, NewBlock, NewRecord};
use pgreel_wal::{Image, Lsn, PAGE_SIZE, Record, Span};
use zerocopy::FromBytes;

use crate::Store;
use crate::input::{Input, Result, ensure};
use crate::model::image::ImageModel;
use crate::table::{Allowance, Channel};
use crate::wal::{EDGES, LABEL, LABELS, LARGEST_SEGMENT, MISFIT, WalCoder, pages_within};

/// Expanded images take at most so many times a frame's length. Further ones stay compressed.
const EXPANSION: usize = 4;

/// What a frame holds around its whole records.
#[derive(Debug)]
pub struct Edges {
    /// The bytes before the first.
    pub head: Vec<u8>,
    /// Where the records lie.
    pub span: Span,
    /// The bytes after the last.
    pub tail: Vec<u8>,
}

/// Where a record of `len` bytes begins and ends, if the one before it ends at `at`.
#[inline]
fn place(mut at: usize, len: usize) -> (usize, usize) {
    if at.is_multiple_of(PAGE_SIZE) {
        at += PageHeader::LEN;
    }
    let further_pages = len.saturating_sub(PAGE_SIZE - at % PAGE_SIZE).div_ceil(PAGE_SIZE - PageHeader::LEN);
    (at, (at + len + further_pages * PageHeader::LEN).next_multiple_of(ALIGNMENT))
}

impl WalCoder {
    pub(crate) fn decode_records(
        &mut self,
        store: &mut Store,
        input: &mut Input,
        frame_len: usize,
        mut visit: impl FnMut(Lsn, Lsn, &[u8]),
    ) -> Result<Edges> {
        let mut allowance = Allowance::for_frame(frame_len);
        let (address, prev) = (u64::from_le_bytes(input.array()?), u64::from_le_bytes(input.array()?));
        let start = input.number(frame_len)?;
        ensure(address <= u64::MAX - LARGEST_SEGMENT, MISFIT.0)?;
        let lsn_of = |offset: usize| Lsn(address + offset as u64);

        self.model.images.allow_expanding(EXPANSION * frame_len);
        let (mut assembler, mut last, mut at) = (Assembler::new(), Lsn(prev), start);
        while let count @ 1.. = input.number(frame_len / RecordHeader::LEN)? {
            let mut batch = store.read(&mut allowance, input)?;
            self.model.reset();
            for _ in 0..count {
                let len = self.model.code(&mut batch, &mut self.record, 0, frame_len - at).ok_or(MISFIT)?;
                batch.check()?;
                let (first, end) = place(at, len);
                ensure(end <= frame_len, MISFIT.0)?;
                let mut record = &mut self.record[..len];
                link(record, last);
                if self.model.images.has_expanded() {
                    record = with_expanded_images(record, &mut self.model.images, &mut assembler)?;
                    link(record, last);
                }
                (last, at) = (lsn_of(first), end);
                visit(last, lsn_of(end), record);
            }
            batch.finish()?;
        }
        ensure(at > start, "it has no records")?;

        let (mut head, mut tail) = (vec![0; start], vec![0; frame_len - at]);
        let mut batch = store.read(&mut allowance, input)?;
        batch.row(EDGES, &mut head);
        batch.row(EDGES, &mut tail);
        pages_within(start, at).for_each(|_| batch.row(LABELS, &mut [0; LABEL]));
        batch.finish()?;
        Ok(Edges { head, span: Span { prev: Lsn(prev), first: lsn_of(start), last, end: lsn_of(at) }, tail })
    }
}

#[inline]
fn link(record: &mut [u8], prev: Lsn) {
    let len = record.len() as u32;
    if let Ok((header, _)) = RecordHeader::mut_from_prefix(record) {
        (header.len, header.prev, header.crc) = (len.into(), prev.0.into(), 0.into());
    }
}

/// The record anew, with the images that the model has kept in place of the junk that stands for them.
fn with_expanded_images<'a>(
    bytes: &[u8],
    images: &mut ImageModel,
    assembler: &'a mut Assembler,
) -> Result<&'a mut [u8]> {
    let record = Record::parse(Lsn(0), Lsn(0), bytes).map_err(|_| MISFIT)?;
    let blocks = record.blocks().map(|mut block| {
        if let (Some(image), Some(bytes)) = (&mut block.image, images.expanded(block.id)) {
            *image = Image { bytes, compression: None, ..image.clone() };
        }
        NewBlock::from(block)
    });
    let blocks: Vec<NewBlock> = blocks.collect();
    let mut new = NewRecord::new(record.rmgr(), record.header().info)
        .xid(record.xid())
        .blocks(&blocks)
        .main_data(record.main_data());
    if let Some(origin) = record.origin() {
        new = new.origin(origin);
    }
    if let Some(xid) = record.top_xid() {
        new = new.top_xid(xid);
    }
    let assembled = assembler.assemble(&new).map_err(|_| MISFIT)?;
    images.forget_expanded();
    Ok(assembled)
}
