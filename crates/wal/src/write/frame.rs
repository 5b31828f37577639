//! Lays the bytes of records over pages.

use zerocopy::{FromBytes, IntoBytes};

use crate::layout::{ALIGNMENT, LongPageHeader, PageHeader, RecordHeader};
use crate::{Lsn, Major, Origin, PAGE_SIZE, SegmentSize, Timeline};

/// What page headers say about the server that wrote them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    /// The server's version.
    pub major: Major,
    /// The cluster's system identifier.
    pub system_id: u64,
    /// The cluster's segment size.
    pub segment_size: SegmentSize,
    /// The timeline being written.
    pub timeline: Timeline,
    /// A base backup is running, so pages lack [`Major::images_removable_flag`].
    pub in_backup: bool,
}

impl Identity {
    /// A cluster as `initdb` makes it: on timeline 1, with 16 MB segments.
    pub fn new(major: Major, system_id: u64) -> Identity {
        Identity {
            major,
            system_id,
            segment_size: SegmentSize::DEFAULT,
            timeline: Timeline(1),
            in_backup: false,
        }
    }
}

impl From<Origin> for Identity {
    fn from(Origin { major, system_id, segment_size, timeline, .. }: Origin) -> Identity {
        Identity { major, system_id, segment_size, timeline, in_backup: false }
    }
}

/// Fills in the length, the link to the record before and the CRC of a whole `record`.
///
/// Bytes too few to hold a header are left alone.
#[inline]
pub fn seal(record: &mut [u8], prev: Lsn) {
    let len = record.len() as u32;
    if let Ok((header, body)) = RecordHeader::mut_from_prefix(record) {
        (header.len, header.prev) = (len.into(), prev.0.into());
        header.crc = header.checksum_of(body).into();
    }
}

/// Lays records over the pages of a buffer, with page headers and padding.
///
/// The buffer can begin at any page, also in the middle of a record, and can span segments. Writing stops at its
/// last whole page, so each method that takes bytes returns how many fitted. The buffer need not be zeroed, and
/// nothing in it past [`written`](Self::written) is touched. No input causes a panic.
#[derive(Debug)]
pub struct Framer<B> {
    buffer: B,
    identity: Identity,
    start: Lsn,
    prev: Lsn,
    /// The next byte to write. A page gets its header only once there is something to put on it.
    at: usize,
    page_end: usize,
    overwrites: bool,
}

impl<B: AsMut<[u8]>> Framer<B> {
    /// Frames into `buffer`, which stands for the page at `start` and those after it. `prev` is what the first
    /// record that is pushed links to.
    pub fn new(buffer: B, identity: Identity, start: Lsn, prev: Lsn) -> Self {
        Framer { buffer, identity, start, prev, at: 0, page_end: 0, overwrites: false }
    }

    /// [`seal`]s a whole record and lays it down. What does not fit is for [`resume`](Self::resume).
    #[inline]
    pub fn push(&mut self, record: &mut [u8]) -> usize {
        seal(record, self.prev);
        self.begin(record, record.len())
    }

    /// Lays down the first `bytes` of a record of `len` bytes as they are. The next record will link to it.
    #[inline]
    pub fn begin(&mut self, bytes: &[u8], len: usize) -> usize {
        let end = (self.at + len.min(PAGE_SIZE)).next_multiple_of(ALIGNMENT);
        if bytes.len() == len && self.at < end && end <= self.page_end {
            self.prev = self.position();
            let space = &mut self.buffer.as_mut()[self.at..end];
            if let Some(padding) = space.last_chunk_mut() {
                *padding = [0; ALIGNMENT];
            }
            space[..len].copy_from_slice(bytes);
            self.at = end;
            return len;
        }
        if bytes.is_empty() || self.at == self.page_end && !self.open_page(0) {
            return 0;
        }
        self.prev = self.position();
        self.resume(bytes, len)
    }

    /// Lays down more `bytes` of a record that has `remaining` bytes to come, these included.
    pub fn resume(&mut self, bytes: &[u8], remaining: usize) -> usize {
        let bytes = &bytes[..bytes.len().min(remaining)];
        let mut done = 0;
        while done < bytes.len() && (self.at < self.page_end || self.open_page(remaining - done)) {
            let len = (bytes.len() - done).min(self.page_end - self.at);
            self.buffer.as_mut()[self.at..][..len].copy_from_slice(&bytes[done..][..len]);
            self.at += len;
            done += len;
        }
        if done == remaining {
            self.zero_until(self.at.next_multiple_of(ALIGNMENT));
        }
        done
    }

    /// Gives up the record that was begun, as recovery does when a crash has lost its rest: the next page will
    /// be marked as overwriting it, and the next record will link to `prev`.
    pub fn abandon(&mut self, prev: Lsn) {
        self.zero_until(self.page_end);
        (self.prev, self.overwrites) = (prev, true);
    }

    /// Writes zeros, with no page headers, up to the page boundary `lsn` or the end of the buffer. The rest of a
    /// segment looks so after a switch.
    pub fn skip_to(&mut self, lsn: Lsn) {
        let offset = lsn.0.saturating_sub(self.start.0).min(self.capacity() as u64) as usize;
        self.page_end = self.page_end.max(offset.next_multiple_of(PAGE_SIZE));
        self.zero_until(self.page_end);
    }

    /// Returns the pages written so far, with the last one filled up with zeros, and reuses the buffer for the
    /// pages that follow them.
    pub fn take_pages(&mut self) -> &[u8] {
        self.zero_until(self.page_end);
        self.start = self.position();
        self.page_end = 0;
        &self.buffer.as_mut()[..std::mem::take(&mut self.at)]
    }

    /// Gives the buffer back.
    pub fn into_inner(self) -> B {
        self.buffer
    }

    /// The number of bytes of the buffer that are filled.
    #[inline]
    pub fn written(&self) -> usize {
        self.at
    }

    /// The LSN of the next byte, which at a page boundary will belong to a page header.
    #[inline]
    pub fn position(&self) -> Lsn {
        Lsn(self.start.0.wrapping_add(self.at as u64))
    }

    /// Where the last record began.
    #[inline]
    pub fn prev(&self) -> Lsn {
        self.prev
    }

    /// What page headers say.
    pub fn identity(&self) -> Identity {
        self.identity
    }

    /// Changes what the headers of pages not yet begun will say.
    pub fn set_identity(&mut self, identity: Identity) {
        self.identity = identity;
    }

    fn capacity(&mut self) -> usize {
        self.buffer.as_mut().len() / PAGE_SIZE * PAGE_SIZE
    }

    fn zero_until(&mut self, end: usize) {
        self.buffer.as_mut()[self.at..end].fill(0);
        self.at = end;
    }

    /// Writes the header of the next page, if the buffer has one, with `remaining` bytes of a record to come.
    fn open_page(&mut self, remaining: usize) -> bool {
        if self.at == self.capacity() {
            return false;
        }
        let Identity { major, system_id, segment_size, timeline, in_backup } = self.identity;
        let long = segment_size.offset_of(self.position()) == 0;
        let flags = (u16::from(remaining > 0) * PageHeader::CONTINUES)
            | (u16::from(long) * PageHeader::LONG)
            | (u16::from(!in_backup) * major.images_removable_flag())
            | (u16::from(std::mem::take(&mut self.overwrites)) * major.overwrites_flag());
        let header = LongPageHeader {
            page: PageHeader {
                magic: major.page_magic().into(),
                flags: flags.into(),
                timeline: timeline.0.into(),
                address: self.position().0.into(),
                remaining: (remaining as u32).into(),
                padding: 0.into(),
            },
            system_id: system_id.into(),
            segment_size: (segment_size.bytes() as u32).into(),
            page_size: (PAGE_SIZE as u32).into(),
        };
        let header = if long { header.as_bytes() } else { header.page.as_bytes() };
        self.buffer.as_mut()[self.at..][..header.len()].copy_from_slice(header);
        self.page_end = self.at + PAGE_SIZE;
        self.at += header.len();
        true
    }
}
