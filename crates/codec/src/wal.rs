//! A frame of WAL: the run of whole, sound records in it, and the edges around them.
//!
//! Of the run only the records' contents are kept. The decoder lays them out again, which gives back page
//! headers, lengths, links, checksums and padding.

use pgreel_wal::layout::{ALIGNMENT, LongPageHeader, PageHeader, RecordHeader};
use pgreel_wal::write::{Framer, Identity};
use pgreel_wal::{Lsn, Major, PAGE_SIZE, Record, SegmentSize};
use zerocopy::FromBytes;

use crate::input::{Input, Result, ensure, put_number, scratch, u32_at, u64_at};
use crate::lz::Effort;
use crate::model::record::RecordModel;
use crate::model::shape::SLACK;
use crate::table::{Allowance, Channel};
use crate::{DecodeError, Store};

/// A run never reaches a multiple of this, so the only long header is at the start of the frame.
pub(crate) const LARGEST_SEGMENT: u64 = 1 << 30;
/// The magic, flags and timeline of a page, which are kept rather than worked out.
pub(crate) const LABEL: usize = std::mem::offset_of!(PageHeader, address);
const FLAGS: usize = std::mem::offset_of!(PageHeader, flags);
const PREV: usize = std::mem::offset_of!(RecordHeader, prev);

pub(crate) const MISFIT: DecodeError = DecodeError("a record does not fit");

/// The tables of the last batch.
pub(crate) const EDGES: usize = 0;
pub(crate) const LABELS: usize = 1;

/// Where the pages start that begin inside a run.
pub(crate) fn pages_within(start: usize, end: usize) -> impl Iterator<Item = usize> {
    (start.next_multiple_of(PAGE_SIZE)..end).step_by(PAGE_SIZE)
}

/// The least that the header of the page at `address` takes.
fn header_len(address: u64) -> usize {
    if address.is_multiple_of(LARGEST_SEGMENT) { LongPageHeader::LEN } else { PageHeader::LEN }
}

/// Steps through records for as long as the decoder would lay them out just as they are.
struct Walker<'a> {
    pages: &'a [u8],
    address: u64,
    /// The end of the last record's padding.
    at: usize,
    prev: u64,
    /// The end of the page that the buffer holds.
    copied: usize,
}

impl<'a> Walker<'a> {
    /// Finds the first record that begins in `frame`.
    fn new(frame: &'a [u8]) -> Option<Self> {
        let address = PageHeader::ref_from_prefix(frame).ok()?.0.address.get();
        if !address.is_multiple_of(PAGE_SIZE as u64) || address > u64::MAX - LARGEST_SEGMENT {
            return None;
        }
        let len = frame.len().min((LARGEST_SEGMENT - address % LARGEST_SEGMENT) as usize);
        let pages = &frame[..len - len % PAGE_SIZE];
        let at = pages.chunks(PAGE_SIZE).zip((0..).step_by(PAGE_SIZE)).find_map(|(page, start)| {
            let header = PageHeader::ref_from_prefix(page).ok()?.0;
            let has = |flag| header.flags.get() & flag != 0;
            let len =
                if has(PageHeader::LONG) { LongPageHeader::LEN } else { header_len(address + start as u64) };
            let continued = if has(PageHeader::CONTINUES) { header.remaining.get() as usize } else { 0 };
            Some((len + continued).next_multiple_of(ALIGNMENT))
                .filter(|&at| at < PAGE_SIZE)
                .map(|at| start + at)
        })?;
        Some(Self { pages, address, at, prev: 0, copied: 0 })
    }

    /// Whether the page at `at` begins as it must with `remaining` bytes of a record to come.
    fn opens_page(&self, at: usize, remaining: usize) -> bool {
        self.pages.get(at..).and_then(|page| PageHeader::ref_from_prefix(page).ok()).is_some_and(
            |(header, _)| {
                header.address == self.address + at as u64
                    && header.remaining == remaining as u32
                    && header.padding == 0
                    && (header.flags.get() & PageHeader::CONTINUES != 0) == (remaining > 0)
            },
        )
    }

    /// Finds the next record, and has it in `buffer`.
    #[inline(always)]
    fn peek(&mut self, buffer: &mut Vec<u8>) -> Option<Found> {
        let mut at = self.at;
        if at.is_multiple_of(PAGE_SIZE) {
            at += self.opens_page(at, 0).then_some(PageHeader::LEN)?;
        }
        let (lsn, len) = (self.address + at as u64, u32_at(self.pages, at) as usize);
        if len < RecordHeader::LEN || len > self.pages.len() - at {
            return None;
        }
        let (start, page_end) = (at % PAGE_SIZE, (at + 1).next_multiple_of(PAGE_SIZE));
        let copy = scratch(buffer, PAGE_SIZE.max(start + len) + SLACK);
        // A page is copied once for all its records. The processor stalls on reading bytes that it has only just copied.
        if self.copied != page_end {
            copy[start..PAGE_SIZE].copy_from_slice(&self.pages[at..page_end]);
        }
        let (record, mut done) = (&mut copy[start..start + len], len.min(page_end - at));
        (at, self.copied) = (at + done, page_end);
        while done < len {
            at += self.opens_page(at, len - done).then_some(PageHeader::LEN)?;
            let piece = (len - done).min(PAGE_SIZE - PageHeader::LEN);
            record[done..done + piece].copy_from_slice(&self.pages[at..at + piece]);
            (at, done) = (at + piece, done + piece);
        }
        let end = at.next_multiple_of(ALIGNMENT);
        let padding = u64_at(self.pages, end - ALIGNMENT) >> ((at - 1) % ALIGNMENT * 8) >> 8;
        let found = Found { start, len, lsn, prev: u64_at(record, PREV), end };
        (padding == 0 && Record::crc_matches(record)).then_some(found)
    }
}

struct Found {
    /// Where the record lies in the buffer.
    start: usize,
    len: usize,
    lsn: u64,
    prev: u64,
    /// The end of its padding in the frame.
    end: usize,
}

#[derive(Default)]
pub(crate) struct WalCoder {
    pub model: RecordModel,
    pub record: Vec<u8>,
}

impl WalCoder {
    /// Appends to `out`. Fails, leaving junk there, if the frame has no records to model.
    pub fn encode(&mut self, store: &mut Store, frame: &[u8], out: &mut Vec<u8>) -> Option<()> {
        let mut walker = Walker::new(frame)?;
        let start = walker.at;
        walker.prev = walker.peek(&mut self.record)?.prev;
        out.extend(walker.address.to_le_bytes());
        out.extend(walker.prev.to_le_bytes());
        put_number(out, start);

        let mut allowance = Allowance::for_frame(frame.len());
        loop {
            self.model.reset();
            let mut count = 0;
            while let Some(Found { start, len, lsn, prev, end }) = walker.peek(&mut self.record)
                && prev == walker.prev
                && (count == 0 || !self.model.is_full() && !store.writer.is_full(len))
                && self.model.accepts(&self.record[start..], len)
            {
                if self.model.code(&mut store.writer, &mut self.record, start, usize::MAX).is_none() {
                    store.writer.fail();
                }
                (walker.at, walker.prev, count) = (end, lsn, count + 1);
            }
            put_number(out, count);
            if count == 0 {
                break;
            }
            store.write(Effort::Thorough, &mut allowance, out)?;
        }

        let end = Some(walker.at).filter(|&end| end > start)?;
        store.writer.push(EDGES, &frame[..start]);
        store.writer.push(EDGES, &frame[end..]);
        for page in pages_within(start, end) {
            let mut label = u64_at(frame, page).to_le_bytes();
            label[FLAGS] &= !(PageHeader::CONTINUES as u8);
            store.writer.push(LABELS, &label);
        }
        store.write(Effort::Thorough, &mut allowance, out)
    }

    pub fn decode(&mut self, store: &mut Store, input: &mut Input, frame: &mut [u8]) -> Result<()> {
        self.model.images.allow_expanding(0);
        let mut allowance = Allowance::for_frame(frame.len());
        let (address, prev) = (u64::from_le_bytes(input.array()?), u64::from_le_bytes(input.array()?));
        let start = input.number(frame.len())?;
        let first_page = start - start % PAGE_SIZE;
        let address = address.wrapping_add(first_page as u64);
        let aligned = start.is_multiple_of(ALIGNMENT) && address.is_multiple_of(PAGE_SIZE as u64);
        let skipped =
            (start - first_page).checked_sub(header_len(address)).filter(|_| aligned).ok_or(MISFIT)?;

        // The labels and the first edge replace all that the identity and the skipped bytes put on the pages.
        let segment_size = SegmentSize::new(LARGEST_SEGMENT).expect("a valid segment size");
        let identity = Identity { segment_size, ..Identity::new(Major::OLDEST, 0) };
        let room = frame.len() - first_page;
        let mut framer = Framer::new(&mut frame[first_page..], identity, Lsn(address), Lsn(prev));
        framer.resume(&[0; PAGE_SIZE], skipped);
        while let count @ 1.. = input.number(room / RecordHeader::LEN)? {
            let mut batch = store.read(&mut allowance, input)?;
            self.model.reset();
            for _ in 0..count {
                let len = self
                    .model
                    .code(&mut batch, &mut self.record, 0, room - framer.written())
                    .ok_or(MISFIT)?;
                batch.check()?;
                ensure(framer.push(&mut self.record[..len]) == len, MISFIT.0)?;
            }
            batch.finish()?;
        }
        let end = first_page + framer.written();
        ensure(end > start, "it has no records")?;
        ensure(
            address % LARGEST_SEGMENT + (end - first_page) as u64 <= LARGEST_SEGMENT,
            "it spans segments",
        )?;

        let mut batch = store.read(&mut allowance, input)?;
        batch.row(EDGES, &mut frame[..start]);
        batch.row(EDGES, &mut frame[end..]);
        for page in pages_within(start, end) {
            let continues = frame[page + FLAGS] & PageHeader::CONTINUES as u8;
            batch.row(LABELS, &mut frame[page..page + LABEL]);
            frame[page + FLAGS] |= continues;
        }
        batch.finish()
    }
}
