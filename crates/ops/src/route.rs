//! The WAL that leads to one timeline, read as summaries, as pages or as records.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{ControlFlow, Deref, Range, RangeInclusive};
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Context, Result, anyhow};
use pgreel_repo::Cluster;
use pgreel_repo::backup::BackupInfo;
use pgreel_repo::wal::{Damage, Facts, Seams, StoredFile, Summary, Unfinished};
use pgreel_wal::{History, Lsn, Reader, Record, Segment, Timeline};

use crate::{Inventory, lock, parallel};

const FRAME_SIZE: u64 = 16 << 20;

pub struct Route {
    pub cluster: Cluster,
    pub history: History,
    /// The segments of which only a tail or a `.partial` file is stored, by number.
    unfinished: BTreeMap<u64, Part>,
    /// The segments whose stored copy turned out unreadable.
    rotten: BTreeSet<u64>,
    /// As `find_end` gave it.
    last: u64,
}

/// An [`Unfinished`] segment that threads can share.
struct Part {
    file: Arc<StoredFile>,
    complete: bool,
    damage: Option<Damage>,
}

/// Why a walk ended.
#[derive(Debug)]
pub enum WalkEnd<T> {
    /// The visitor had enough.
    Stopped(T),
    /// Every segment that was asked for was visited.
    Finished,
    Absent(Segment),
    /// The WAL was wrong when it was archived, or the repository's copy of it is.
    Damaged(Segment, Damage),
}

/// Consecutive records: those that lie wholly in one segment, or one that crosses an edge.
pub struct Stretch<'a> {
    /// No earlier record is part of it.
    pub from: Lsn,
    pub facts: &'a Facts,
}

impl Route {
    pub fn new(cluster: &Cluster, timeline: Timeline) -> Result<Route> {
        let history = cluster.history(timeline)?.with_context(|| {
            format!(
                "the history file of timeline {timeline} is not in the archive, so its WAL cannot be reached\n  \
                 hint: `pgreel wal push` takes {:08X}.history from the pg_wal of a server on that timeline.",
                timeline.0
            )
        })?;
        Ok(Route {
            cluster: cluster.clone(),
            history,
            unfinished: BTreeMap::new(),
            rotten: BTreeSet::new(),
            last: 0,
        })
    }

    pub fn segment(&self, number: u64) -> Segment {
        self.history.segment(number, self.cluster.segment_size())
    }

    /// The numbers of the segments that hold any of these bytes.
    pub fn numbers(&self, bytes: Range<Lsn>) -> RangeInclusive<u64> {
        let size = self.cluster.segment_size();
        size.number_of(bytes.start)..=size.number_of(Lsn(bytes.end.0.saturating_sub(1)).max(bytes.start))
    }

    /// Whether recovery from this backup can follow the route.
    pub fn leads_from(&self, backup: &BackupInfo) -> bool {
        self.history.timeline_at(backup.start_lsn) == backup.timeline
            && self.history.span(backup.end_timeline).is_some_and(|span| backup.end_lsn <= span.end)
    }

    /// The number of the last segment on the route that is stored at all. From now on the route also leads through
    /// streamed tails, and at its end into a `.partial` file.
    pub fn find_end(&mut self, inventory: &Inventory) -> Result<Option<u64>> {
        let is_on_route = |segment: &Segment| self.segment(segment.number) == *segment;
        let last_on =
            |timeline| inventory.on(timeline).iter().map(|archived| archived.segment).rfind(is_on_route);
        let streamed = inventory.tails.iter().map(|tail| tail.segment).filter(is_on_route);
        let streamed: Vec<Segment> = streamed.filter(|&segment| !inventory.has(segment)).collect();
        let archived = self.history.spans().filter_map(|(timeline, _)| last_on(timeline));
        let Some(mut last) = archived.chain(streamed.iter().copied()).map(|segment| segment.number).max()
        else {
            return Ok(None);
        };
        self.unfinished.clear();
        for segment in streamed {
            self.take_in(segment)?;
        }
        if self.unfinished.get(&last).is_none_or(|part| part.complete)
            && self.take_in(self.segment(last + 1))?
        {
            last += 1;
        }
        self.last = last;
        Ok(Some(last))
    }

    /// Opens what there is of a segment that was not archived a moment ago, and says whether there is anything.
    fn take_in(&mut self, segment: Segment) -> Result<bool> {
        let Some(Unfinished { file, complete, damage }) = self.cluster.open_unfinished(segment)? else {
            return Ok(false);
        };
        // If it has been archived since, its tail may have been half removed when it was read.
        if !matches!(self.cluster.summary(segment), Ok(Some(_))) {
            self.unfinished.insert(segment.number, Part { file: Arc::new(file), complete, damage });
        }
        Ok(true)
    }

    /// What is stored of this segment, if it is not in the archive proper.
    pub fn unfinished(&self, number: u64) -> Option<&Arc<StoredFile>> {
        self.unfinished.get(&number).map(|part| &part.file)
    }

    /// Whether only the beginning of this segment is stored.
    pub(crate) fn is_cut_short(&self, number: u64) -> bool {
        self.unfinished.get(&number).is_some_and(|part| !part.complete)
    }

    /// The streamed tails on the route that cannot be read to their end.
    pub(crate) fn damaged_tails(&self) -> impl Iterator<Item = (Segment, Damage)> {
        self.unfinished
            .iter()
            .filter_map(|(&number, part)| Some((self.segment(number), part.damage.clone()?)))
    }

    /// What it means that the records of a segment break off.
    fn broken<T>(&self, number: u64, damage: Damage) -> WalkEnd<T> {
        let segment = self.segment(number);
        match self.unfinished.get(&number) {
            None | Some(Part { complete: true, .. }) => WalkEnd::Damaged(segment, damage),
            Some(Part { damage: Some(damage), .. }) => WalkEnd::Damaged(segment, damage.clone()),
            Some(_) if number < self.last => WalkEnd::Absent(segment),
            // The records of the unfinished last segment simply end somewhere.
            Some(_) => WalkEnd::Finished,
        }
    }

    /// Downloads a segment, whether it is whole or not.
    pub fn open(&self, number: u64) -> pgreel_repo::Result<Arc<StoredFile>> {
        self.unfinished(number)
            .cloned()
            .map_or_else(|| self.cluster.open_segment(self.segment(number)).map(Arc::new), Ok)
    }

    /// Reads these segments back, and says whether any is damaged that was not known to be. Walks then end at it.
    pub fn find_rot(&mut self, numbers: RangeInclusive<u64>) -> Result<bool> {
        let check = |number| match self.open(number).and_then(|file| file.check()) {
            Err(error) if error.is_loss() => Ok(Some(number)),
            other => other.map(|()| None),
        };
        let (found, known) =
            (parallel::map(numbers, self.cluster.repository().transfers(), check)?, self.rotten.len());
        self.rotten.extend(found.into_iter().flatten());
        Ok(self.rotten.len() > known)
    }

    pub fn summary(&self, number: u64) -> pgreel_repo::Result<Option<Summary>> {
        match self.unfinished(number) {
            _ if self.rotten.contains(&number) => {
                let key = self.cluster.name_of(self.segment(number)).to_string();
                Err(pgreel_repo::Error::Damaged { key, reason: "it could not be read back".into() })
            }
            Some(file) => file.summarize(self.segment(number)).map(Some),
            None => self.cluster.summary(self.segment(number)),
        }
    }

    /// Shows `visit` what these segments hold, in order, from their summaries.
    pub fn walk<T>(
        &self,
        numbers: RangeInclusive<u64>,
        mut visit: impl FnMut(Stretch) -> Result<ControlFlow<T>>,
    ) -> Result<WalkEnd<T>> {
        let mut seams = Seams::new(self.cluster.identity());
        let (repository, last) = (self.cluster.repository(), *numbers.end());
        let run = repository.lookups_per_turn();
        let read =
            |first| (first..=last).take(run).map(|number| (number, self.summary(number))).collect::<Vec<_>>();
        parallel::ordered(numbers.step_by(run), repository.lookups(), read, |summaries| {
            for (number, summary) in summaries.flatten() {
                let (segment, start) = (self.segment(number), self.cluster.segment_size().start_of(number));
                let broken = |damage| Ok(self.broken(number, damage));
                let summary = match summary {
                    Ok(Some(summary)) => summary,
                    Ok(None) => return Ok(WalkEnd::Absent(segment)),
                    Err(error) if error.is_loss() => {
                        let problem = "a stored copy that cannot be read".into();
                        return Ok(WalkEnd::Damaged(segment, Damage { lsn: start, problem }));
                    }
                    Err(error) => return Err(error.into()),
                };
                let seam = match seams.cross(start, &summary) {
                    Ok(Some(seam)) if seam.must_decode => Some((seam.lsn, self.facts_of(seam.lsn, start)?)),
                    Ok(seam) => seam.map(|seam| (seam.lsn, seam.facts)),
                    Err(damage) => return broken(damage),
                };
                let stretches =
                    seam.iter().map(|(from, facts)| (*from, facts)).chain([(start, &summary.facts)]);
                for (from, facts) in stretches.filter(|(_, facts)| facts.last.is_some()) {
                    if let ControlFlow::Break(result) = visit(Stretch { from, facts })? {
                        return Ok(WalkEnd::Stopped(result));
                    }
                }
                if let Some(damage) = summary.damage {
                    return broken(damage);
                }
            }
            Ok(WalkEnd::Finished)
        })
    }

    /// The facts of the record at `lsn`, which ends in the segment that begins at `last_segment`.
    fn facts_of(&self, lsn: Lsn, last_segment: Lsn) -> Result<Facts> {
        let mut facts = Facts::default();
        let major = self.cluster.identity().major;
        let added =
            self.find_record(lsn..Lsn(last_segment.0 + 1), |record| Some(facts.add(record, major)))?;
        added.with_context(|| format!("the archive has no record at {lsn}"))??;
        Ok(facts)
    }

    /// Shows `visit` each record from `bytes.start` on, until it gives an answer or a record reaches `bytes.end`.
    pub fn find_record<T>(
        &self,
        bytes: Range<Lsn>,
        mut visit: impl FnMut(&Record) -> Option<T>,
    ) -> Result<Option<T>> {
        let mut reader = Reader::new();
        self.frames(self.numbers(bytes.clone()), |frames| {
            for frame in frames {
                let frame = frame?;
                let mut records = reader.feed(&frame);
                while let Some(record) =
                    records.next_record().map_err(|error| anyhow!("the archived WAL has {error}"))?
                {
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
        consume: impl FnOnce(&mut dyn Iterator<Item = pgreel_repo::Result<Pages>>) -> R,
    ) -> R {
        let per_segment = self.cluster.segment_size().bytes().div_ceil(FRAME_SIZE) as usize;
        let items = numbers.flat_map(|number| {
            let opened = Arc::new(OnceLock::new());
            (0..per_segment).map(move |frame| (number, frame, opened.clone()))
        });
        let spare = Arc::new(Mutex::new(Vec::new()));
        let decode = |(number, frame, opened): (u64, usize, Arc<OnceLock<Arc<StoredFile>>>)| {
            if opened.get().is_none() {
                let _ = opened.set(self.open(number)?);
            }
            let mut pages = Pages { bytes: lock(&spare).pop().unwrap_or_default(), spare: spare.clone() };
            opened.wait().read_frame(frame, &mut pages.bytes).map(|()| pages)
        };
        parallel::ordered(items, self.cluster.repository().transfers(), decode, consume)
    }
}

/// Whole WAL pages. Their buffer is used again, since faulting in 16 MiB costs as much as a third of decoding it.
pub struct Pages {
    bytes: Vec<u8>,
    spare: Arc<Mutex<Vec<Vec<u8>>>>,
}

impl Deref for Pages {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl AsRef<[u8]> for Pages {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        lock(&self.spare).push(std::mem::take(&mut self.bytes));
    }
}
