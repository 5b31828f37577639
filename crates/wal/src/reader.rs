//! Finds the records in a stream of pages.

use zerocopy::{FromBytes, IntoBytes};

use crate::layout::{ALIGNMENT, LongPageHeader, MAX_RECORD_LEN, PageHeader, RecordHeader};
use crate::typed::xlog;
use crate::write::Identity;
use crate::{Assembly, Lsn, Major, Malformed, PAGE_SIZE, Record, Rmgr, SegmentSize, Timeline};

/// Reading cannot go on.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{problem} at {lsn}")]
pub struct ReadError {
    /// Where the record begins that could not be read, or the page between two records that is wrong.
    pub lsn: Lsn,
    /// What is wrong there.
    pub problem: Problem,
}

/// Why reading cannot go on. Any of these can also mean that the server had written no further, since it
/// reuses old segments without clearing them.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Problem {
    #[error("nothing but zeros")]
    Unwritten,
    #[error("page magic {0:04X}, which is not that of PostgreSQL {oldest} to {newest}", oldest = Major::OLDEST, newest = Major::NEWEST)]
    UnknownMagic(u16),
    #[error("WAL pages of {0} bytes, where only 8192 is supported")]
    UnknownPageSize(u32),
    #[error("a page header with {0}")]
    PageHeader(&'static str),
    #[error("input that ends inside a page")]
    PartialPage,
    #[error("a record with the impossible length {0}")]
    Length(u32),
    #[error("a record that does not link to the one before")]
    BrokenChain,
    #[error("a record with a wrong CRC")]
    Crc,
    #[error("a {0}")]
    Malformed(Malformed),
}

/// What the first page of a segment says about who wrote it, and where it belongs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Origin {
    /// The server's version.
    pub major: Major,
    /// The cluster's system identifier.
    pub system_id: u64,
    /// The cluster's segment size.
    pub segment_size: SegmentSize,
    /// The timeline of the first page. It is older than the one in the file's name if the segment holds a fork.
    pub timeline: Timeline,
    /// The segment's first LSN.
    pub start: Lsn,
}

impl Origin {
    /// Reads the header at the beginning of a segment.
    pub fn parse(segment: &[u8]) -> Result<Origin, Problem> {
        let (header, _) = LongPageHeader::ref_from_prefix(segment).map_err(|_| Problem::PartialPage)?;
        let major = match header.page.magic.get() {
            0 if *header == LongPageHeader::default() => return Err(Problem::Unwritten),
            magic => Major::from_page_magic(magic).ok_or(Problem::UnknownMagic(magic))?,
        };
        if header.page.flags.get() & PageHeader::LONG == 0 {
            return Err(Problem::PageHeader("the short form at the start of a segment"));
        }
        if header.page_size.get() as usize != PAGE_SIZE {
            return Err(Problem::UnknownPageSize(header.page_size.get()));
        }
        let start = Lsn(header.page.address.get());
        let segment_size = SegmentSize::new(header.segment_size.get().into())
            .filter(|size| size.offset_of(start) == 0 && start.0 < 1 << 63)
            .ok_or(Problem::PageHeader("an impossible segment size or address"))?;
        let (system_id, timeline) = (header.system_id.get(), Timeline(header.page.timeline.get()));
        Ok(Origin { major, system_id, segment_size, timeline, start })
    }
}

/// The rest of a record that began before the first page that a [`Reader`] saw.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Continuation {
    /// As much of it as was fed.
    pub bytes: Vec<u8>,
    /// How much the first page announced.
    pub len: usize,
    /// Where the record ends, unless it goes on past the segment.
    pub end: Lsn,
    /// A crash cut the record short, and later WAL took the place of its rest.
    pub abandoned: bool,
}

/// Consecutive records that were read by other means, for [`Records::pass_over`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// Where the record before the first begins.
    pub prev: Lsn,
    /// Where the first begins.
    pub first: Lsn,
    /// Where the last begins.
    pub last: Lsn,
    /// Where the last ends.
    pub end: Lsn,
}

/// Reads records from consecutive pages, beginning with the first page of any segment.
///
/// It checks what PostgreSQL checks: page addresses, the cluster's identity, continuations, the link to the
/// record before, and each CRC. It skips what PostgreSQL skips: the rest of a segment after a switch, and a
/// record that a crash left unfinished.
#[derive(Debug, Default)]
pub struct Reader {
    origin: Option<Origin>,
    /// Whether a page has been opened.
    begun: bool,
    /// The address of the next page to be opened.
    next_page: u64,
    /// Pages before this address follow a switch.
    skip_until: u64,
    timeline: u32,
    prev: Option<Lsn>,
    /// The record being put together in `carry`, with its length.
    open: Option<(Lsn, usize)>,
    carry: Assembly,
    lead: Option<Continuation>,
    failed: Option<ReadError>,
}

impl Reader {
    /// A reader that has seen nothing.
    pub fn new() -> Reader {
        Reader::default()
    }

    /// Keeps only the beginning of a long logical message, as [`Assembly`] describes. Call this before feeding it.
    pub fn abridging(self) -> Reader {
        Reader { carry: Assembly::abridging(), ..self }
    }

    /// Goes on with the next whole pages. Take all their records before feeding more.
    pub fn feed<'a>(&'a mut self, pages: &'a [u8]) -> Records<'a> {
        Records { reader: self, pages, page: &[] }
    }

    /// A reader that begins at any page of this cluster's WAL.
    pub fn within(Identity { major, system_id, segment_size, timeline, .. }: Identity, page: Lsn) -> Reader {
        let start = segment_size.start_of(segment_size.number_of(page));
        let origin = Origin { major, system_id, segment_size, timeline, start };
        Reader { origin: Some(origin), next_page: page.0, ..Reader::default() }
    }

    /// Like [`feed`](Self::feed), for `bytes` that lie at `address` and end with a page. They may begin where a
    /// [`Span`] ended, and the padding after a switch need not be fed.
    pub fn feed_at<'a>(&'a mut self, address: Lsn, bytes: &'a [u8]) -> Records<'a> {
        let next_page = address.0.next_multiple_of(PAGE_SIZE as u64);
        let (mut page, pages) = bytes.split_at(bytes.len().min((next_page - address.0) as usize));
        if address.0 <= self.skip_until {
            (self.next_page, page) = (next_page, &[]);
        } else if next_page != self.next_page {
            self.failed.get_or_insert(ReadError { lsn: Lsn(self.next_page), problem: Problem::Unwritten });
            page = &[];
        }
        Records { reader: self, pages, page }
    }

    /// What the first page said.
    pub fn origin(&self) -> Option<Origin> {
        self.origin
    }

    /// The rest of the record that began before the first page, if there is one.
    pub fn continuation(&self) -> Option<&Continuation> {
        self.lead.as_ref()
    }

    /// The position and the first bytes of a record whose end has not been fed yet.
    pub fn unfinished(&self) -> Option<(Lsn, &[u8])> {
        self.open.map(|(lsn, _)| (lsn, self.carry.bytes()))
    }

    /// The [continuation](Self::continuation) and the [unfinished](Self::unfinished) record, for a caller that joins them
    /// with those of other readers.
    pub fn into_edges(self) -> (Option<Continuation>, Option<(Lsn, Assembly)>) {
        (self.lead, self.open.map(|(lsn, _)| (lsn, self.carry)))
    }

    /// Checks the header of the page at `next_page`, and returns the header with what follows it.
    fn check_page<'p>(&mut self, page: &'p [u8]) -> Result<(&'p PageHeader, &'p [u8]), Problem> {
        let (header, mut body) = PageHeader::ref_from_prefix(page).map_err(|_| Problem::PartialPage)?;
        if *header == PageHeader::default() {
            return Err(Problem::Unwritten);
        }
        let origin = match self.origin {
            Some(origin) => origin,
            None => {
                let origin = *self.origin.insert(Origin::parse(page)?);
                self.next_page = origin.start.0;
                origin
            }
        };
        let exclusive = PageHeader::CONTINUES | origin.major.overwrites_flag();
        let known = exclusive | PageHeader::LONG | origin.major.images_removable_flag();
        let flags = header.flags.get();
        let first = origin.segment_size.offset_of(Lsn(self.next_page)) == 0;
        let wrong = if header.magic.get() != origin.major.page_magic() {
            "a wrong magic number"
        } else if header.address.get() != self.next_page {
            "the address of another page"
        } else if flags & !known != 0
            || first != (flags & PageHeader::LONG != 0)
            || flags & exclusive == exclusive
        {
            "impossible flags"
        } else if header.timeline.get() < self.timeline {
            "an older timeline than the page before"
        } else {
            if first {
                let this = Origin::parse(page)?;
                if (this.system_id, this.segment_size) != (origin.system_id, origin.segment_size) {
                    return Err(Problem::PageHeader("the identity of another cluster"));
                }
                body = &page[LongPageHeader::LEN..];
            }
            self.timeline = header.timeline.get();
            return Ok((header, body));
        };
        Err(Problem::PageHeader(wrong))
    }

    /// Opens a page, takes from it the rest of a continued record, and returns what is left.
    fn open_page<'p>(&mut self, page: &'p [u8]) -> Result<&'p [u8], Problem> {
        let fresh = !std::mem::replace(&mut self.begun, true);
        let (header, body) = self.check_page(page)?;
        let continues = header.flags.get() & PageHeader::CONTINUES != 0;
        let remaining = if continues { header.remaining.get() as usize } else { 0 };
        if fresh && continues {
            let len = remaining.next_multiple_of(ALIGNMENT);
            let further_pages = len.saturating_sub(body.len()).div_ceil(PAGE_SIZE - PageHeader::LEN);
            let headers = page.len() - body.len() + further_pages * PageHeader::LEN;
            let end = Lsn(self.next_page + (headers + len) as u64);
            self.lead = Some(Continuation { bytes: Vec::new(), len: remaining, end, abandoned: false });
        }
        let mut lead = self.lead.as_mut().filter(|lead| lead.bytes.len() < lead.len && !lead.abandoned);
        if self.origin.is_some_and(|origin| header.flags.get() & origin.major.overwrites_flag() != 0) {
            self.open = None;
            if let Some(lead) = lead.take() {
                lead.abandoned = true;
            }
        }
        let (so_far, len) = match (&lead, self.open) {
            (Some(lead), _) => (lead.bytes.len(), lead.len),
            (None, Some((_, len))) => (self.carry.given(), len),
            (None, None) if continues => {
                return Err(Problem::PageHeader("the rest of a record that never began"));
            }
            (None, None) => {
                self.next_page += PAGE_SIZE as u64;
                return Ok(body);
            }
        };
        if remaining != len - so_far || remaining > MAX_RECORD_LEN {
            return Err(Problem::PageHeader("a wrong length for the record that it continues"));
        }
        let taken = remaining.min(body.len());
        match lead {
            Some(lead) => lead.bytes.extend_from_slice(&body[..taken]),
            None => self.carry.extend(&body[..taken]),
        }
        self.next_page += PAGE_SIZE as u64;
        let rest = &body[taken.next_multiple_of(ALIGNMENT)..];
        if fresh && ends_switch(&body[..taken], rest) {
            let size = self.origin.map_or(1, |origin| origin.segment_size.bytes());
            self.skip_until = self.next_page.next_multiple_of(size);
            return Ok(&[]);
        }
        Ok(rest)
    }
}

/// Whether a segment that begins with this `continuation` holds only the end of a switch record.
///
/// A switch that begins in a segment's last 16 bytes uses up the next segment too. Read alone, that one would seem
/// to have been left unwritten, but the header's last word gives it away.
fn ends_switch(continuation: &[u8], rest_of_page: &[u8]) -> bool {
    let mut header = RecordHeader::default();
    let Some(missing @ (8 | 16)) = RecordHeader::LEN.checked_sub(continuation.len()) else { return false };
    header.as_mut_bytes()[missing..].copy_from_slice(continuation);
    (Rmgr(header.rmgr), header.info, header.padding.get()) == (Rmgr::XLOG, xlog::SWITCH, 0)
        && rest_of_page.iter().all(|&byte| byte == 0)
}

/// The records of the pages last fed to a [`Reader`]. Each is lent until the next is asked for.
#[derive(Debug)]
pub struct Records<'a> {
    reader: &'a mut Reader,
    /// Pages not opened yet.
    pages: &'a [u8],
    /// What is unread of the open page.
    page: &'a [u8],
}

impl<'a> Records<'a> {
    /// The next record, or nothing once these pages are used up. After an error, every call repeats it.
    // Inlined in a test build, the whole parser would be compiled as part of callers that are not optimised.
    #[cfg_attr(not(debug_assertions), inline)]
    pub fn next_record(&mut self) -> Result<Option<Record<'_>>, ReadError> {
        let (lsn, bytes, left_out) = match self.within_page() {
            Some((lsn, bytes)) => (lsn, bytes, 0),
            None => match self.across_pages()? {
                Some((lsn, Some(bytes))) => (lsn, bytes, 0),
                Some((lsn, None)) => (lsn, self.reader.carry.bytes(), self.reader.carry.left_out()),
                None => return Ok(None),
            },
        };
        let mut end = self.position();
        let checked =
            RecordHeader::ref_from_prefix(bytes).map_err(|_| Problem::Length(0)).and_then(|(header, _)| {
                if self.reader.prev.map_or(header.prev.get() >= lsn.0, |prev| prev.0 != header.prev.get()) {
                    return Err(Problem::BrokenChain);
                }
                if !Record::crc_matches(bytes) {
                    return Err(Problem::Crc);
                }
                if let (Rmgr::XLOG, xlog::SWITCH, Some(origin)) =
                    (Rmgr(header.rmgr), header.info & 0xF0, &self.reader.origin)
                {
                    end = Lsn(end.0.next_multiple_of(origin.segment_size.bytes()));
                    (self.reader.skip_until, self.page) = (end.0, &[]);
                }
                Record::parse(lsn, end, bytes).map_err(Problem::Malformed)
            });
        match checked {
            Ok(record) => {
                self.reader.prev = Some(lsn);
                Ok(Some(record.abridged_by(left_out)))
            }
            Err(problem) => {
                self.page = &[];
                Err(self.reader.failed.insert(ReadError { lsn, problem }).clone())
            }
        }
    }

    /// Like [`next_record`](Self::next_record), but reads nothing from `limit` on.
    pub fn next_before(&mut self, limit: Lsn) -> Result<Option<Record<'_>>, ReadError> {
        let is_whole = |reader: &Reader| reader.open.is_some_and(|(_, len)| reader.carry.given() == len);
        while self.reader.failed.is_none()
            && self.page.is_empty()
            && !self.pages.is_empty()
            && !is_whole(self.reader)
        {
            let turned = self.turn_page();
            self.note(turned);
        }
        if self.reader.failed.is_none() && self.reader.open.is_none() && self.position() >= limit {
            return Ok(None);
        }
        self.next_record()
    }

    /// Goes on behind a span, which must begin with the next record.
    pub fn pass_over(self, span: Span) -> Result<(), ReadError> {
        let is_next = self.reader.open.is_none() && self.position() == span.first;
        if !is_next || self.reader.prev.is_some_and(|prev| prev != span.prev) {
            self.reader.failed.get_or_insert(ReadError { lsn: span.first, problem: Problem::BrokenChain });
        }
        self.reader.prev = Some(span.last);
        self.reader.next_page = span.end.0.next_multiple_of(PAGE_SIZE as u64);
        // The span may end with a switch.
        self.reader.skip_until = span.end.0 - span.end.0 % PAGE_SIZE as u64;
        self.reader.failed.clone().map_or(Ok(()), Err)
    }

    #[inline]
    fn position(&self) -> Lsn {
        Lsn(self.reader.next_page - self.page.len() as u64)
    }

    /// The common case: the next record lies wholly on the open page.
    #[inline]
    fn within_page(&mut self) -> Option<(Lsn, &'a [u8])> {
        let len = u32::from_le_bytes(*self.page.first_chunk()?) as usize;
        let bytes = self.page.get(..len).filter(|_| len >= RecordHeader::LEN)?;
        let lsn = self.position();
        self.page = &self.page[len.next_multiple_of(ALIGNMENT)..];
        Some((lsn, bytes))
    }

    /// Opens pages until a record is whole. It comes without bytes if those are in `carry`.
    #[allow(clippy::type_complexity)]
    fn across_pages(&mut self) -> Result<Option<(Lsn, Option<&'a [u8]>)>, ReadError> {
        loop {
            if let Some(error) = &self.reader.failed {
                return Err(error.clone());
            }
            if let Some((lsn, _)) = self.reader.open.take_if(|(_, len)| self.reader.carry.given() == *len) {
                self.reader.carry.close();
                return Ok(Some((lsn, None)));
            }
            if let Some((lsn, bytes)) = self.within_page() {
                return Ok(Some((lsn, Some(bytes))));
            }
            let step = match self.page.first_chunk() {
                Some(&len) => self.begin_record(u32::from_le_bytes(len)),
                None if self.pages.is_empty() => return Ok(None),
                None => self.turn_page(),
            };
            self.note(step);
        }
    }

    fn note(&mut self, step: Result<(), Problem>) {
        if let Err(problem) = step {
            let lsn = self.reader.open.map_or(self.position(), |(lsn, _)| lsn);
            (self.reader.failed, self.page) = (Some(ReadError { lsn, problem }), &[]);
        }
    }

    fn begin_record(&mut self, len: u32) -> Result<(), Problem> {
        match len as usize {
            0 => return Err(Problem::Unwritten),
            RecordHeader::LEN..=MAX_RECORD_LEN => {}
            _ => return Err(Problem::Length(len)),
        }
        // The buffer grows only as real bytes arrive, so a damaged length allocates nothing.
        self.reader.open = Some((self.position(), len as usize));
        self.reader.carry.clear();
        self.reader.carry.extend(std::mem::take(&mut self.page));
        Ok(())
    }

    fn turn_page(&mut self) -> Result<(), Problem> {
        let page = self.pages.split_off(..PAGE_SIZE).ok_or(Problem::PartialPage)?;
        if self.reader.next_page < self.reader.skip_until {
            self.reader.next_page += PAGE_SIZE as u64;
        } else {
            self.page = self.reader.open_page(page)?;
        }
        Ok(())
    }
}
