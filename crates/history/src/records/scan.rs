//! Reading records with each segment on its own thread, from an archive or from anywhere else.

use std::sync::Mutex;

use pgreel_base::{Result, lock, parallel, unless_lost};
use pgreel_repo::Identity;
use pgreel_repo::wal::Damage;
use pgreel_wal::layout::RecordHeader;
use pgreel_wal::{Assembly, Continuation, Lsn, ReadError, Reader, Record};

use crate::TimelineWal;

/// The segments that lead to one timeline, by number.
pub trait Segments: Sync {
    fn identity(&self) -> Identity;

    /// How many to read at a time.
    fn threads(&self) -> usize;

    /// Gives `visit` a segment's pages, piece by piece, while it returns true.
    fn read(&self, number: u64, buffer: &mut Vec<u8>, visit: &mut dyn FnMut(&[u8]) -> bool) -> Result<()>;
}

impl Segments for TimelineWal {
    fn identity(&self) -> Identity {
        self.cluster.identity()
    }

    fn threads(&self) -> usize {
        self.cluster.repository().transfers()
    }

    fn read(&self, number: u64, buffer: &mut Vec<u8>, visit: &mut dyn FnMut(&[u8]) -> bool) -> Result<()> {
        let file = self.open(number)?;
        for frame in 0..file.frames() {
            file.read_frame(frame, buffer)?;
            if !visit(buffer) {
                break;
            }
        }
        Ok(())
    }
}

/// What a [`scan`] has found in a segment.
pub enum Scanned<A> {
    /// Its whole records, or the one that ends in it but began before.
    Records(A),
    /// Records are left out from here on. In a segment that is still being written, that is simply its end.
    Break(Damage),
}

/// `visit` gathers the records of one segment into an `A`, and `consume` gets those in order with the segment's number,
/// while it returns true.
pub fn scan<A: Default + Send>(
    segments: &dyn Segments,
    numbers: &[u64],
    visit: impl Fn(&mut A, &Record) + Sync,
    mut consume: impl FnMut(u64, Scanned<A>) -> Result<bool>,
) -> Result<()> {
    let buffers = Mutex::new(Vec::new());
    let read = |&number: &u64| -> Result<_> {
        let mut buffer = lock(&buffers).pop().unwrap_or_default();
        let content = read_segment(segments, number, &mut buffer, &visit)?;
        lock(&buffers).push(buffer);
        Ok((number, content))
    };
    parallel::ordered(numbers, segments.threads(), read, |contents| {
        let mut open: Option<CutRecord> = None;
        for content in contents {
            let (number, Content { lead, gathered, cut, damage }) = content?;
            let mut shared = None;
            if let (Some(mut record), Some(lead)) = (open.take().filter(|it| it.next_segment == number), lead)
            {
                record.bytes.extend(&lead.bytes);
                if lead.bytes.len() < lead.len {
                    open = Some(CutRecord { next_segment: number + 1, ..record });
                } else {
                    shared = Some(record.finish(lead.end, &visit));
                }
            }
            open = cut.or(open);
            for found in
                shared.into_iter().chain([Scanned::Records(gathered)]).chain(damage.map(Scanned::Break))
            {
                if !consume(number, found)? {
                    return Ok(());
                }
            }
        }
        Ok(())
    })
}

struct Content<A> {
    /// The rest of a record that began in an earlier segment.
    lead: Option<Continuation>,
    gathered: A,
    cut: Option<CutRecord>,
    damage: Option<Damage>,
}

/// The beginning of a record that goes on in another segment.
struct CutRecord {
    lsn: Lsn,
    bytes: Assembly,
    next_segment: u64,
}

impl CutRecord {
    fn finish<A: Default>(self, end: Lsn, visit: impl Fn(&mut A, &Record)) -> Scanned<A> {
        let mut gathered = A::default();
        match self.bytes.finish(self.lsn, end, |record| visit(&mut gathered, record)) {
            Ok(()) => Scanned::Records(gathered),
            Err(problem) => Scanned::Break(ReadError { lsn: self.lsn, problem }.into()),
        }
    }
}

fn read_segment<A: Default>(
    segments: &dyn Segments,
    number: u64,
    buffer: &mut Vec<u8>,
    visit: impl Fn(&mut A, &Record),
) -> Result<Content<A>> {
    let size = segments.identity().segment_size;
    let end = size.start_of(number + 1);
    let (mut reader, mut gathered, mut error) = (Reader::new().abridging(), A::default(), None);
    let read = segments.read(number, buffer, &mut |pages| {
        let mut records = reader.feed(pages);
        loop {
            match records.next_record() {
                Ok(Some(record)) => {
                    visit(&mut gathered, &record);
                    // What follows a switch is padding.
                    if record.end() == end {
                        return false;
                    }
                }
                Ok(None) => return true,
                Err(found) => {
                    error = Some(found);
                    return false;
                }
            }
        }
    });
    if unless_lost(read)?.is_none() {
        let damage = Some(Damage::unreadable(size.start_of(number)));
        return Ok(Content { lead: None, gathered: A::default(), cut: None, damage });
    }
    let (lead, unfinished) = reader.into_edges();
    let (lead, unfinished) = (lead.filter(|lead| !lead.abandoned), unfinished.filter(|_| error.is_none()));
    let cut = unfinished.map(|(lsn, bytes)| CutRecord { lsn, bytes, next_segment: number + 1 });
    // The last bytes of a switch may be all that a segment holds.
    let ends_switch = |error: &ReadError| {
        lead.as_ref().is_some_and(|lead| lead.end == error.lsn && lead.len < RecordHeader::LEN)
    };
    let damage = error.filter(|error| !ends_switch(error)).map(Damage::from);
    Ok(Content { lead, gathered, cut, damage })
}

/// A record that outlives the pages it was read from.
pub struct OwnedRecord {
    lsn: Lsn,
    end: Lsn,
    bytes: Box<[u8]>,
}

impl OwnedRecord {
    pub fn new(record: &Record) -> OwnedRecord {
        OwnedRecord { lsn: record.lsn(), end: record.end(), bytes: record.bytes().into() }
    }

    pub fn record(&self) -> Record<'_> {
        Record::parse(self.lsn, self.end, &self.bytes).expect("it was parsed before")
    }
}
