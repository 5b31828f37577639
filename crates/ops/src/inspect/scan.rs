//! Visiting every record, with each segment on its own thread.

use std::sync::Mutex;

use anyhow::Result;
use pgreel_base::{lock, parallel};
use pgreel_wal::{Continuation, Lsn, ReadError, Reader, Record};

use super::Source;

struct Scanned<A> {
    lead: Option<Continuation>,
    gathered: A,
    cut: Option<(Lsn, Vec<u8>)>,
    error: Option<ReadError>,
}

impl Source {
    /// `visit` gathers the records of one segment into an `A`, and `consume` gets those in order with the segment's
    /// number, while it returns true. A record that crosses an edge comes in an `A` of its own.
    pub(super) fn scan<A: Default + Send>(
        &self,
        numbers: &[u64],
        visit: impl Fn(&mut A, &Record) + Sync,
        mut consume: impl FnMut(u64, A) -> Result<bool>,
    ) -> Result<()> {
        let buffers = Mutex::new(Vec::new());
        let scan_one = |&number: &u64| {
            let (mut reader, mut gathered, mut error) = (Reader::new(), A::default(), None);
            let mut buffer = lock(&buffers).pop().unwrap_or_default();
            let end = self.identity.segment_size.start_of(number + 1);
            self.read(number, &mut buffer, |pages| {
                let mut records = reader.feed(pages);
                loop {
                    match records.next_record() {
                        Ok(Some(record)) if record.end() == end => {
                            break (visit(&mut gathered, &record), false).1;
                        }
                        Ok(Some(record)) => visit(&mut gathered, &record),
                        Ok(None) => break true,
                        Err(found) => break error.replace(found).is_some(),
                    }
                }
            })?;
            lock(&buffers).push(buffer);
            let cut =
                reader.unfinished().filter(|_| error.is_none()).map(|(lsn, bytes)| (lsn, bytes.to_vec()));
            anyhow::Ok((number, Scanned { lead: reader.continuation().cloned(), gathered, cut, error }))
        };
        parallel::ordered(numbers, self.threads, scan_one, |segments| {
            let mut open: Option<(u64, Lsn, Vec<u8>)> = None;
            for scanned in segments {
                let (number, Scanned { lead, gathered, cut, error }) = scanned?;
                let lead = lead.filter(|lead| !lead.abandoned);
                if let (Some((_, lsn, mut bytes)), Some(lead)) =
                    (open.take().filter(|(last, ..)| last + 1 == number), &lead)
                {
                    bytes.extend(&lead.bytes);
                    if lead.bytes.len() < lead.len {
                        open = Some((number, lsn, bytes));
                    } else if let Some(record) =
                        Record::parse(lsn, lead.end, &bytes).ok().filter(|_| Record::crc_matches(&bytes))
                    {
                        let mut single = A::default();
                        visit(&mut single, &record);
                        if !consume(number, single)? {
                            break;
                        }
                    } else {
                        tracing::warn!("the record at {lsn} is damaged, and is left out");
                    }
                }
                // The last segment may still be written to, and the end of a switch may be all that one holds.
                let is_expected = |error: &ReadError| {
                    Some(&number) == self.numbers.last()
                        || lead.as_ref().is_some_and(|lead| lead.end == error.lsn && lead.len < 24)
                };
                if let Some(error) = error.filter(|error| !is_expected(error)) {
                    tracing::warn!("the WAL has {error}, so the rest of that segment is left out");
                }
                open = cut.map(|(lsn, bytes)| (number, lsn, bytes)).or(open);
                if !consume(number, gathered)? {
                    break;
                }
            }
            Ok(())
        })
    }
}

/// A record that outlives the pages it was read from.
pub(super) struct Kept {
    lsn: Lsn,
    end: Lsn,
    bytes: Box<[u8]>,
}

impl Kept {
    pub(super) fn new(record: &Record) -> Kept {
        Kept { lsn: record.lsn(), end: record.end(), bytes: record.bytes().into() }
    }

    pub(super) fn record(&self) -> Record<'_> {
        Record::parse(self.lsn, self.end, &self.bytes).expect("it was parsed before")
    }
}
