//! Sends records to an output, as consecutive segments.

use std::fmt;
use std::io::{self, Write};

use super::{Assembler, Framer, Identity, NewRecord, Signedness, WriteError, seal};
use crate::layout::RecordHeader;
use crate::typed::xlog;
use crate::{Lsn, PAGE_SIZE, Rmgr, Timestamp};

const BUFFER: usize = 16 * PAGE_SIZE;

/// Writes records as one stream of pages, which makes segment files when cut at each multiple of the segment size.
///
/// Whatever that size, it holds only a few pages and the current record in memory. Those pages are lost unless
/// it is [`finish`](Self::finish)ed.
pub struct Writer<W> {
    assembler: Assembler,
    pages: Pages<W>,
}

impl<W: Write> Writer<W> {
    /// Begins at the start of the segment with this number. A new cluster's first is 1.
    pub fn new(out: W, identity: Identity, segment: u64) -> Self {
        Self::after(out, identity, segment, Lsn(0))
    }

    /// Like [`new`](Self::new), but goes on from WAL whose last record began at `prev` and was a switch.
    pub fn after(out: W, identity: Identity, segment: u64, prev: Lsn) -> Self {
        let start = identity.segment_size.start_of(segment);
        let framer = Framer::new(vec![0; BUFFER], identity, start, prev);
        Writer { assembler: Assembler::new(), pages: Pages { out, framer, switched: false } }
    }

    /// Compresses images as a server with `wal_compression = pglz` does.
    #[must_use]
    pub fn with_pglz(self, signedness: Signedness) -> Self {
        Writer { assembler: Assembler::with_pglz(signedness), ..self }
    }

    /// Changes what the headers of pages not yet begun will say, as a promotion or a backup does.
    pub fn set_identity(&mut self, identity: Identity) {
        self.pages.framer.set_identity(identity);
    }

    /// Where the next record will begin.
    pub fn next_lsn(&self) -> Lsn {
        let position =
            if self.pages.switched { self.pages.segment_end() } else { self.pages.framer.position() };
        self.pages.framer.identity().segment_size.record_start(position)
    }

    /// Writes a record, and returns where it begins.
    pub fn append(&mut self, record: &NewRecord) -> Result<Lsn, WriteError> {
        Ok(self.pages.push(self.assembler.assemble(record)?)?)
    }

    /// Writes a record that is already assembled, however malformed, after [`seal`]ing it.
    pub fn append_bytes(&mut self, record: &mut [u8]) -> Result<Lsn, WriteError> {
        if record.len() < RecordHeader::LEN {
            return Err(WriteError::Invalid("no whole header"));
        }
        Ok(self.pages.push(record)?)
    }

    /// Writes a switch record, as `pg_switch_wal()` does. The next record will begin a new segment.
    pub fn switch(&mut self) -> Result<Lsn, WriteError> {
        let lsn = self.append(&NewRecord::new(Rmgr::XLOG, xlog::SWITCH))?;
        self.pages.switched = true;
        Ok(lsn)
    }

    /// Leaves what a crash and recovery would, if only the first `pages` pages with a part of `record` had reached
    /// the disk: those parts, and then a record that says the rest was overwritten at `time`.
    ///
    /// Returns where the lost record and the new one begin. `record` must be too long for those pages.
    pub fn abandon(
        &mut self,
        record: &NewRecord,
        pages: usize,
        time: Timestamp,
    ) -> Result<(Lsn, Lsn), WriteError> {
        let (lost, prev) = (self.next_lsn(), self.pages.framer.prev());
        let bytes = self.assembler.assemble(record)?;
        let (mut kept, mut position) = (0, lost);
        for _ in 0..pages.min(bytes.len()) {
            let room = PAGE_SIZE - position.0 as usize % PAGE_SIZE;
            kept += room - self.pages.header_len(position);
            position.0 += room as u64;
        }
        if !(1..bytes.len()).contains(&kept) {
            return Err(WriteError::Invalid("no continuation to abandon"));
        }
        seal(bytes, prev);
        self.pages.lay(&bytes[..kept], bytes.len())?;
        self.pages.framer.abandon(prev);
        let data = [lost.0.to_le_bytes(), time.0.to_le_bytes()];
        let overwrite = NewRecord::new(Rmgr::XLOG, xlog::OVERWRITE_CONTRECORD).main_data(data.as_flattened());
        Ok((lost, self.append(&overwrite)?))
    }

    /// Fills the last segment with zeros, flushes the output and returns it.
    pub fn finish(mut self) -> io::Result<W> {
        self.pages.fill_segment()?;
        self.finish_page()
    }

    /// Like [`finish`](Self::finish), but stops after the last page in use. Extending a file to the segment size
    /// then leaves it sparse.
    pub fn finish_page(mut self) -> io::Result<W> {
        self.pages.send()?;
        self.pages.out.flush()?;
        Ok(self.pages.out)
    }
}

impl<W: Write> fmt::Debug for Writer<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Writer").field("next_lsn", &self.next_lsn()).finish_non_exhaustive()
    }
}

/// A framer whose buffer never runs out.
struct Pages<W> {
    out: W,
    framer: Framer<Vec<u8>>,
    /// The rest of the segment is still to be filled with zeros.
    switched: bool,
}

impl<W: Write> Pages<W> {
    fn push(&mut self, record: &mut [u8]) -> io::Result<Lsn> {
        seal(record, self.framer.prev());
        self.lay(record, record.len())?;
        Ok(self.framer.prev())
    }

    /// Writes the first `bytes` of a record of `len` bytes.
    fn lay(&mut self, bytes: &[u8], len: usize) -> io::Result<()> {
        if std::mem::take(&mut self.switched) {
            self.fill_segment()?;
        }
        if self.framer.written() == BUFFER {
            self.send()?;
        }
        let mut done = self.framer.begin(bytes, len);
        while done < bytes.len() {
            self.send()?;
            done += self.framer.resume(&bytes[done..], len - done);
        }
        Ok(())
    }

    fn send(&mut self) -> io::Result<()> {
        self.out.write_all(self.framer.take_pages())
    }

    fn fill_segment(&mut self) -> io::Result<()> {
        let end = self.segment_end();
        while self.framer.position() < end {
            self.framer.skip_to(end);
            self.send()?;
        }
        Ok(())
    }

    fn segment_end(&self) -> Lsn {
        Lsn(self.framer.position().0.next_multiple_of(self.framer.identity().segment_size.bytes()))
    }

    /// The length of the page header that begins at `position`, or 0.
    fn header_len(&self, position: Lsn) -> usize {
        (self.framer.identity().segment_size.record_start(position).0 - position.0) as usize
    }
}
