//! The WAL that leads to one timeline: where each segment comes from, and what is stored of it.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use pgreel_base::{Error, ErrorKind, Result, parallel, unless_lost};
use pgreel_repo::Cluster;
use pgreel_repo::backup::BackupInfo;
use pgreel_repo::wal::{Damage, StoredFile, Summary, Unfinished};
use pgreel_wal::{History, Lsn, Segment, SegmentName, Timeline};
use rangemap::RangeSet;

use crate::{Inventory, Obstacle, WalkEnd};

#[derive(Clone)]
pub struct TimelineWal {
    pub cluster: Cluster,
    pub history: History,
    /// The numbers of the segments that are stored. Only the last may be cut short. Empty until
    /// [`locate`](Self::locate).
    pub stored: RangeSet<u64>,
    /// The segments of which only a tail or a `.partial` file is stored, by number.
    unfinished: BTreeMap<u64, Part>,
    /// The segments whose summary is not believed unless they read back.
    doubted: RangeSet<u64>,
}

/// An [`Unfinished`] segment that threads can share.
#[derive(Clone)]
struct Part {
    file: Arc<StoredFile>,
    complete: bool,
    damage: Option<Damage>,
}

impl TimelineWal {
    /// Reads only the timeline's history file.
    pub fn new(cluster: &Cluster, timeline: Timeline) -> Result<TimelineWal> {
        let history = cluster.history(timeline)?.ok_or_else(|| {
            let message = format!(
                "the history file of timeline {timeline} is not in the archive, so its WAL cannot be reached"
            );
            Error::new(ErrorKind::Missing, message).with_hint(format!(
                "`pgreel wal push` takes {:08X}.history from the pg_wal of a server on that timeline.",
                timeline.0
            ))
        })?;
        Ok(TimelineWal {
            cluster: cluster.clone(),
            history,
            stored: RangeSet::new(),
            unfinished: BTreeMap::new(),
            doubted: RangeSet::new(),
        })
    }

    pub fn timeline(&self) -> Timeline {
        self.history.timeline()
    }

    pub fn segment(&self, number: u64) -> Segment {
        self.history.segment(number, self.cluster.segment_size())
    }

    pub fn name(&self, number: u64) -> SegmentName {
        self.segment(number).name(self.cluster.segment_size())
    }

    /// Whether recovery along this timeline reads the segment.
    pub fn passes(&self, segment: Segment) -> bool {
        self.segment(segment.number) == segment
    }

    /// The numbers of the segments that hold any of these bytes.
    pub fn numbers(&self, bytes: Range<Lsn>) -> RangeInclusive<u64> {
        let size = self.cluster.segment_size();
        size.number_of(bytes.start)..=size.number_of(Lsn(bytes.end.0.saturating_sub(1)).max(bytes.start))
    }

    /// The numbers of the segments that are read from each timeline. One that holds a fork is the newer timeline's.
    pub fn shares(&self) -> impl Iterator<Item = (Timeline, Range<u64>)> {
        let size = self.cluster.segment_size();
        self.history
            .spans()
            .map(move |(timeline, span)| (timeline, size.number_of(span.start)..size.number_of(span.end)))
    }

    /// Where the timeline branched off its parent.
    pub fn fork(&self) -> Lsn {
        self.history.spans().last().map_or(Lsn(0), |(_, span)| span.start)
    }

    /// Whether recovery from this backup can follow the timeline.
    pub fn leads_from(&self, backup: &BackupInfo) -> bool {
        self.history.timeline_at(backup.start_lsn) == backup.timeline
            && self.history.span(backup.end_timeline).is_some_and(|span| backup.end_lsn <= span.end)
    }

    /// The number of the last segment that is stored at all.
    pub fn last(&self) -> Option<u64> {
        self.stored.last().map(|run| run.end - 1)
    }

    /// Works out what is stored. From now on the WAL also leads through streamed tails, and at its end into a
    /// `.partial` file.
    pub fn locate(&mut self, inventory: &Inventory) -> Result<()> {
        let mut stored = RangeSet::new();
        for (timeline, share) in self.shares().filter(|(_, share)| !share.is_empty()) {
            let runs = inventory.runs.get(&timeline).into_iter().flat_map(|runs| runs.overlapping(&share));
            stored.extend(runs.map(|run| run.start.max(share.start)..run.end.min(share.end)));
        }
        let tails = inventory.tails.iter().map(|tail| tail.segment);
        let streamed: Vec<u64> =
            tails.filter(|&at| self.passes(at) && !inventory.has(at)).map(|at| at.number).collect();
        let archived_to = stored.last().map(|run| run.end - 1);
        let Some(mut last) = archived_to.max(streamed.last().copied()) else { return Ok(()) };
        for number in streamed {
            if self.open_unfinished(number)? && !self.is_cut_short(number) {
                stored.insert(number..number + 1);
            }
        }
        if !self.is_cut_short(last) && self.open_unfinished(last + 1)? {
            last += 1;
        }
        stored.insert(last..last + 1);
        self.stored = stored;
        Ok(())
    }

    /// Opens what there is of a segment that was not archived a moment ago, and says whether there is anything. One
    /// that cannot be read extends nothing.
    fn open_unfinished(&mut self, number: u64) -> Result<bool> {
        let segment = self.segment(number);
        let found = unless_lost(self.cluster.open_unfinished(segment))?.flatten();
        // If it has been archived since, its tail may have been removed, or half removed, when it was read.
        if unless_lost(self.cluster.summary(segment))?.flatten().is_some() {
            return Ok(true);
        }
        let Some(Unfinished { file, complete, damage }) = found else { return Ok(false) };
        self.unfinished.insert(number, Part { file: Arc::new(file), complete, damage });
        Ok(true)
    }

    /// What is stored of this segment, if it is not in the archive proper.
    pub fn unfinished(&self, number: u64) -> Option<&Arc<StoredFile>> {
        self.unfinished.get(&number).map(|part| &part.file)
    }

    /// Whether only the beginning of this segment is stored.
    pub fn is_cut_short(&self, number: u64) -> bool {
        self.unfinished.get(&number).is_some_and(|part| !part.complete)
    }

    /// The streamed tails that cannot be read to their end.
    pub fn damaged_tails(&self) -> impl Iterator<Item = (Segment, Damage)> {
        self.unfinished
            .iter()
            .filter_map(|(&number, part)| Some((self.segment(number), part.damage.clone()?)))
    }

    /// What it means that the records of a segment break off.
    pub(crate) fn broken<T>(&self, number: u64, damage: Damage) -> WalkEnd<T> {
        let name = self.name(number);
        WalkEnd::Blocked(match self.unfinished.get(&number) {
            None | Some(Part { complete: true, .. }) => Obstacle::Damaged(name, damage),
            Some(Part { damage: Some(damage), .. }) => Obstacle::Damaged(name, damage.clone()),
            Some(_) if Some(number) < self.last() => Obstacle::Missing(name),
            // The records of the unfinished last segment simply end somewhere.
            Some(_) => return WalkEnd::Finished,
        })
    }

    /// Downloads a segment, whether it is whole or not.
    pub fn open(&self, number: u64) -> Result<Arc<StoredFile>> {
        match self.unfinished(number) {
            Some(file) => Ok(file.clone()),
            None => self.cluster.open_segment(self.segment(number)).map(Arc::new),
        }
    }

    /// Has walks read this segment back, and end there if it is damaged.
    pub(crate) fn doubt(&mut self, number: u64) {
        self.doubted.insert(number..number + 1);
    }

    /// Reads these segments back, and says whether any is damaged that was not known to be. Walks then end at it.
    pub fn find_rot(&mut self, numbers: RangeInclusive<u64>) -> Result<bool> {
        let rotten = parallel::map(numbers, self.cluster.repository().transfers(), |number| {
            let is_sound = self.doubted.contains(&number)
                || unless_lost(self.open(number).and_then(|file| file.check()))?.is_some();
            Ok::<_, Error>((!is_sound).then_some(number))
        })?;
        rotten.iter().flatten().for_each(|&number| self.doubt(number));
        Ok(rotten.iter().any(Option::is_some))
    }

    pub fn summary(&self, number: u64) -> Result<Option<Summary>> {
        if self.doubted.contains(&number) {
            self.open(number)?.check()?;
        }
        match self.unfinished(number) {
            Some(file) => file.summarize(self.segment(number)).map(Some),
            None => self.cluster.summary(self.segment(number)),
        }
    }
}
