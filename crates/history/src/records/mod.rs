//! Reading records: in order up to an answer, or by a [`scan`] of many segments at once.

mod scan;

use std::fmt::Display;
use std::ops::{Deref, Range, RangeInclusive};
use std::sync::{Arc, Mutex, OnceLock};

use pgreel_base::{Error, ErrorKind, Result, lock, parallel};
use pgreel_redo::{Frame, Sorter};
use pgreel_repo::wal::{Facts, StoredFile};
use pgreel_wal::{Lsn, Reader, Record};

pub use scan::{OwnedRecord, Scanned, Segments, scan};

use crate::TimelineWal;

const FRAME_SIZE: u64 = 16 << 20;

fn unreadable(problem: impl Display) -> Error {
    Error::new(ErrorKind::Damaged, format!("the archived WAL has {problem}"))
}

impl TimelineWal {
    /// What the records hold from `bytes.start` on, up to the one that reaches `bytes.end`.
    pub fn facts_in(&self, bytes: Range<Lsn>) -> Result<Facts> {
        let (mut facts, major) = (Facts::default(), self.cluster.identity().major);
        match self.find_record(bytes, |record| facts.add(record, major).err())? {
            Some(malformed) => Err(unreadable(malformed)),
            None => Ok(facts),
        }
    }

    /// Shows `visit` each record from `bytes.start` on, until it gives an answer or a record reaches `bytes.end`.
    pub fn find_record<T>(
        &self,
        bytes: Range<Lsn>,
        mut visit: impl FnMut(&Record) -> Option<T>,
    ) -> Result<Option<T>> {
        let mut reader = Reader::new().abridging();
        self.frames(self.numbers(bytes.clone()), |frames| {
            for frame in frames {
                let frame = frame?;
                let mut records = reader.feed(&frame);
                while let Some(record) = records.next_record().map_err(unreadable)? {
                    let answer = if record.lsn() >= bytes.start { visit(&record) } else { None };
                    if answer.is_some() || record.end() >= bytes.end {
                        return Ok(answer);
                    }
                }
            }
            Ok(None)
        })
    }

    /// Gives `consume` the pages of these segments, in pieces of at most 16 MiB that are decoded ahead on all jobs.
    pub fn frames<R>(
        &self,
        numbers: RangeInclusive<u64>,
        consume: impl FnOnce(&mut dyn Iterator<Item = Result<WalPages>>) -> R,
    ) -> R {
        let spare = Arc::new(Mutex::new(Vec::new()));
        let decode = |file: &StoredFile, frame: usize, _| {
            let mut pages = WalPages { bytes: lock(&spare).pop().unwrap_or_default(), spare: spare.clone() };
            file.read_frame(frame, &mut pages.bytes).map(|()| pages)
        };
        self.each_frame(numbers, decode, consume)
    }

    /// Likewise, but for native replay: each piece comes sorted, and is decoded no further than that needs.
    pub fn sorted_frames<R>(
        &self,
        numbers: RangeInclusive<u64>,
        sorter: &Sorter,
        consume: impl FnOnce(&mut dyn Iterator<Item = Result<Frame>>) -> R,
    ) -> R {
        let spare = Mutex::new(Vec::new());
        let decode = |file: &StoredFile, frame: usize, address: Lsn| {
            let mut records = sorter.records(address, self.frame_len() as usize);
            if let Some(edges) = file.read_records(frame, |lsn, end, bytes| records.push(lsn, end, bytes))? {
                return Ok(records.finish(edges.head, edges.span, edges.tail));
            }
            drop(records);
            let mut pages = lock(&spare).pop().unwrap_or_default();
            file.read_frame(frame, &mut pages)?;
            let sorted = sorter.pages(address, &mut pages);
            lock(&spare).push(pages);
            Ok(sorted)
        };
        self.each_frame(numbers, decode, consume)
    }

    /// How much WAL each piece holds.
    pub fn frame_len(&self) -> u64 {
        self.cluster.segment_size().bytes().min(FRAME_SIZE)
    }

    /// `decode` gets a segment, the number of one of its frames, and where that lies in the WAL.
    fn each_frame<U: Send, R>(
        &self,
        numbers: RangeInclusive<u64>,
        decode: impl Fn(&StoredFile, usize, Lsn) -> Result<U> + Sync,
        consume: impl FnOnce(&mut dyn Iterator<Item = Result<U>>) -> R,
    ) -> R {
        let size = self.cluster.segment_size();
        let items = numbers.flat_map(|number| {
            let opened = Arc::new(OnceLock::new());
            (0..size.bytes().div_ceil(FRAME_SIZE)).map(move |frame| (number, frame, opened.clone()))
        });
        let work = |(number, frame, opened): (u64, u64, Arc<OnceLock<Arc<StoredFile>>>)| {
            if opened.get().is_none() {
                let _ = opened.set(self.open(number)?);
            }
            decode(opened.wait(), frame as usize, Lsn(size.start_of(number).0 + frame * FRAME_SIZE))
        };
        parallel::ordered(items, self.cluster.repository().transfers(), work, consume)
    }
}

/// Whole WAL pages. Their buffer is used again, since faulting in 16 MiB costs as much as a third of decoding it.
pub struct WalPages {
    bytes: Vec<u8>,
    spare: Arc<Mutex<Vec<Vec<u8>>>>,
}

impl Deref for WalPages {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for WalPages {
    fn drop(&mut self) {
        lock(&self.spare).push(std::mem::take(&mut self.bytes));
    }
}
