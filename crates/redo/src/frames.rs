//! Prepares frames of WAL for replay, each on whichever thread has decoded it.
//!
//! A frame's whole records are sorted there. Only its edges, where records reach into other frames, are left for the
//! one thread that takes the frames in order.

use pgreel_wal::layout::PageHeader;
use pgreel_wal::typed::xlog;
use pgreel_wal::write::Identity;
use pgreel_wal::{Lsn, PAGE_SIZE, Problem, ReadError, Reader, Record, Rmgr, Span};
use zerocopy::FromBytes;

use crate::RedoError;
use crate::arena::{Arena, Spare};
use crate::sort::{Rules, Sorted, Sorting};

/// Prepares frames for one call of [`Replay::apply`](crate::Replay::apply).
pub struct Sorter {
    pub(crate) rules: Rules,
    pub(crate) identity: Identity,
    pub(crate) spare: Spare,
}

/// Consecutive pages of one segment, ready to be replayed.
pub struct Frame {
    pub(crate) address: Lsn,
    /// The pages up to the first whole record, or all of them.
    pub(crate) head: Vec<u8>,
    pub(crate) body: Option<Body>,
}

pub(crate) struct Body {
    pub span: Span,
    pub sorted: Result<Sorted, RedoError>,
    /// From the span's end to the end of a page.
    pub tail: Vec<u8>,
}

/// The whole records of a frame, while they come in.
pub struct FrameRecords<'a> {
    sorter: &'a Sorter,
    address: Lsn,
    sorting: Result<Sorting<'a>, RedoError>,
    /// Where the last record ends.
    end: Lsn,
}

impl Sorter {
    /// For whole pages that lie at `address`. It takes their buffer if they hold no whole record.
    pub fn pages(&self, address: Lsn, pages: &mut Vec<u8>) -> Frame {
        let all_edge = |pages: &mut Vec<u8>| Frame { address, head: std::mem::take(pages), body: None };
        // The reader would copy the middle of a huge record, for nothing.
        if PageHeader::ref_from_prefix(pages).is_ok_and(|(it, _)| it.remaining.get() as usize > pages.len()) {
            return all_edge(pages);
        }
        let (mut reader, mut sorting) =
            (Reader::within(self.identity, address), self.records(address, pages.len()));
        let (mut records, mut span) = (reader.feed(pages), None::<Span>);
        // What cannot be read stays in the edges, and is an error only if replay gets there.
        while let Ok(Some(record)) = records.next_record() {
            let (prev, first) = span.map_or((record.prev(), record.lsn()), |span| (span.prev, span.first));
            span = Some(Span { prev, first, last: record.lsn(), end: record.end() });
            sorting.take(&record);
        }
        let Some(span) = span else { return all_edge(pages) };
        let offset = |lsn: Lsn| pages.len().min((lsn.0 - address.0) as usize);
        sorting.finish(pages[..offset(span.first)].to_vec(), span, pages[offset(span.end)..].to_vec())
    }

    /// For a frame of about `len` bytes at `address`, whose records a decoder hands over one by one.
    pub fn records(&self, address: Lsn, len: usize) -> FrameRecords<'_> {
        // Room for expanded images costs nothing until it is used.
        let capacity = if len < 4 << 20 { len } else { 5 * len };
        let arena = Arena::new(capacity, Some(&self.spare)).map_err(RedoError::Memory);
        let sorting = arena.map(|arena| Sorting::new(&self.rules, arena));
        FrameRecords { sorter: self, address, sorting, end: address }
    }
}

impl FrameRecords<'_> {
    /// Takes in the next record. Its CRC is not looked at, and a switch may end where its own bytes do.
    #[inline]
    pub fn push(&mut self, lsn: Lsn, mut end: Lsn, bytes: &[u8]) {
        const INFO: usize = std::mem::offset_of!(pgreel_wal::layout::RecordHeader, info);
        if matches!(bytes.get(INFO..), Some(&[info, rmgr, ..]) if (Rmgr(rmgr), info & 0xF0) == (Rmgr::XLOG, xlog::SWITCH))
        {
            end = Lsn(end.0.next_multiple_of(self.sorter.identity.segment_size.bytes()));
        }
        match Record::parse(lsn, end, bytes) {
            Ok(record) => self.take(&record),
            Err(malformed) if self.sorting.is_ok() && self.sorter.rules.range.contains(&lsn) => {
                self.sorting = Err(RedoError::Wal(ReadError { lsn, problem: Problem::Malformed(malformed) }));
            }
            Err(_) => self.end = end,
        }
    }

    #[inline]
    fn take(&mut self, record: &Record) {
        self.end = record.end();
        if let Ok(sorting) = &mut self.sorting
            && let Err(error) = sorting.push(record)
        {
            self.sorting = Err(error);
        }
    }

    /// `head` and `tail` are the frame's bytes before and after the `span` of its records. Zeros may be left off its
    /// end.
    pub fn finish(self, mut head: Vec<u8>, span: Span, mut tail: Vec<u8>) -> Frame {
        // Zeros here could make the rest of a record look like that of a switch.
        head.resize(head.len().next_multiple_of(PAGE_SIZE), 0xFF);
        let offset = span.end.0 as usize % PAGE_SIZE;
        let ends_with_switch = self.end > span.end;
        let len =
            if ends_with_switch { 0 } else { (offset + tail.len()).next_multiple_of(PAGE_SIZE) - offset };
        tail.resize(len, 0);
        let body =
            Body { span: Span { end: self.end, ..span }, sorted: self.sorting.map(Sorting::finish), tail };
        Frame { address: self.address, head, body: Some(body) }
    }
}
