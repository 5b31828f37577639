//! The records about pages in each stretch of WAL, decoded when they are first needed and then kept for a while.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use pgreel_base::{Result, lock};
use pgreel_history::TimelineWal;
use pgreel_repo::wal::index::ForkId;
use pgreel_wal::typed::xlog;
use pgreel_wal::{Lsn, Record, Rmgr};
use quick_cache::Weighter;
use quick_cache::sync::Cache;
use rustc_hash::{FxHashMap, FxHashSet};

use super::unfit;
use crate::cached_files::FEW_ITEMS;

/// A stretch is the records that lie wholly in one segment, or one that crosses an edge.
pub(super) struct Stretches {
    wal: TimelineWal,
    places: Vec<Range<Lsn>>,
    cache: Cache<u32, Arc<PageRecords>, ByMemory>,
    asked_for: Mutex<FxHashSet<u32>>,
    threads: usize,
}

#[derive(Default)]
pub(super) struct PageRecords {
    bytes: Vec<u8>,
    /// Where each record is in the WAL, and in `bytes`.
    records: Vec<(Range<Lsn>, Range<u32>)>,
    references: FxHashMap<ForkId, Vec<Reference>>,
}

#[derive(Clone, Copy)]
pub(super) struct Reference {
    pub block: u32,
    pub id: u8,
    record: u32,
}

#[derive(Clone)]
struct ByMemory;

impl Weighter<u32, Arc<PageRecords>> for ByMemory {
    fn weight(&self, _: &u32, kept: &Arc<PageRecords>) -> u64 {
        let references = kept.references.values().map(|list| list.capacity() * size_of::<Reference>() + 64);
        (kept.bytes.len() + size_of_val(kept.records.as_slice()) + references.sum::<usize>() + 256) as u64
    }
}

impl PageRecords {
    /// In the order of the WAL.
    pub fn references(&self, fork: ForkId) -> &[Reference] {
        self.references.get(&fork).map_or(&[], Vec::as_slice)
    }

    pub fn record(&self, reference: Reference) -> Record<'_> {
        let (place, bytes) = &self.records[reference.record as usize];
        let bytes = &self.bytes[bytes.start as usize..bytes.end as usize];
        Record::parse(place.start, place.end, bytes).expect("it was parsed before")
    }

    fn add(&mut self, record: &Record, is_wanted: impl Fn(ForkId, u32) -> bool) {
        let (number, mut is_kept) = (self.records.len() as u32, false);
        for block in record.blocks() {
            if let Some(fork) =
                ForkId::of(block.rel, block.fork).filter(|&fork| is_wanted(fork, block.number))
            {
                let reference = Reference { block: block.number, id: block.id, record: number };
                self.references.entry(fork).or_default().push(reference);
                is_kept = true;
            }
        }
        if is_kept {
            let start = self.bytes.len() as u32;
            self.bytes.extend_from_slice(record.bytes());
            self.records.push((record.lsn()..record.end(), start..self.bytes.len() as u32));
        }
    }
}

impl Stretches {
    /// Half of the memory is for what is kept, and half for the segments that are being decoded.
    pub fn new(wal: TimelineWal, memory: u64) -> Stretches {
        let fitting = memory / 2 / (3 * wal.cluster.segment_size().bytes());
        let threads = wal.cluster.repository().transfers().min(fitting as usize).max(1);
        Stretches {
            wal,
            places: Vec::new(),
            cache: Cache::with_weighter(FEW_ITEMS, memory / 2, ByMemory),
            asked_for: Mutex::default(),
            threads,
        }
    }

    pub fn with(self, places: Vec<Range<Lsn>>) -> Stretches {
        Stretches { places, ..self }
    }

    /// How many segments to decode at a time.
    pub fn threads(&self) -> usize {
        self.threads
    }

    pub fn place(&self, stretch: u32) -> Range<Lsn> {
        self.places[stretch as usize].clone()
    }

    /// Whether these can all be kept at once. If not, keeping any would only push out others.
    pub fn can_keep(&self, stretches: impl Iterator<Item = u32>) -> bool {
        let bytes = stretches.map(|stretch| self.place(stretch)).map(|place| place.end.0 - place.start.0);
        bytes.sum::<u64>() * 3 / 2 <= self.cache.capacity()
    }

    /// The records of a stretch. Unless they are to be kept, they may be only those that are wanted.
    pub fn read(
        &self,
        stretch: u32,
        keep: bool,
        is_wanted: impl Fn(ForkId, u32) -> bool,
    ) -> Result<Arc<PageRecords>> {
        // Keeping all costs as much as decoding, and most stretches serve one lookup. A download costs more than either.
        let is_wanted_again = !lock(&self.asked_for).insert(stretch);
        match keep && (is_wanted_again || self.wal.cluster.repository().is_remote()) {
            true => self.cache.get_or_insert_with(&stretch, || self.decode(stretch, |_, _| true)),
            false => self.cache.get(&stretch).map_or_else(|| self.decode(stretch, is_wanted), Ok),
        }
    }

    fn decode(&self, stretch: u32, is_wanted: impl Fn(ForkId, u32) -> bool) -> Result<Arc<PageRecords>> {
        let place = self.place(stretch);
        let mut kept = match self.decode_records(&place, &is_wanted)? {
            Some(kept) => kept,
            None => self.decode_pages(&place, &is_wanted)?,
        };
        kept.bytes.shrink_to_fit();
        kept.records.shrink_to_fit();
        Ok(Arc::new(kept))
    }

    /// The quick way, which neither builds WAL pages nor compresses their images again. It gives nothing unless the
    /// stretch lies in one frame, whose decoder hands over all its records.
    fn decode_records(
        &self,
        place: &Range<Lsn>,
        is_wanted: impl Fn(ForkId, u32) -> bool,
    ) -> Result<Option<PageRecords>> {
        let (size, numbers) = (self.wal.cluster.segment_size(), self.wal.numbers(place.clone()));
        if numbers.start() != numbers.end() || self.wal.frame_len() != size.bytes() {
            return Ok(None);
        }
        let (mut kept, mut is_sound, mut has_switch) = (PageRecords::default(), true, false);
        let edges =
            self.wal.open(*numbers.start())?.read_records(0, |lsn, end, bytes| {
                match Record::parse(lsn, end, bytes) {
                    _ if !place.contains(&lsn) => {}
                    Ok(record) if (record.rmgr(), record.kind()) == (Rmgr::XLOG, xlog::SWITCH) => {
                        has_switch = true
                    }
                    Ok(record) => kept.add(&record, &is_wanted),
                    Err(_) => is_sound = false,
                }
            })?;
        let has_all = edges.is_some_and(|edges| {
            edges.span.prev < place.start && (has_switch || edges.span.end >= place.end)
        });
        Ok((is_sound && has_all).then_some(kept))
    }

    fn decode_pages(
        &self,
        place: &Range<Lsn>,
        is_wanted: impl Fn(ForkId, u32) -> bool,
    ) -> Result<PageRecords> {
        let mut kept = PageRecords::default();
        let end = self.wal.find_record(place.clone(), |record| {
            kept.add(record, &is_wanted);
            Some(record.end()).filter(|&end| end >= place.end)
        })?;
        match end == Some(place.end) {
            true => Ok(kept),
            false => Err(unfit(place.start, format_args!("no record ends at {}", place.end))),
        }
    }
}
