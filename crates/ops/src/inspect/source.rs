//! The WAL to look at: one timeline with its ancestors, between two positions.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Range, RangeInclusive};
use std::path::Path;
use std::sync::Mutex;

use jiff::Timestamp;
use pgreel_base::{Result, lock, refused};
use pgreel_history::{ClusterHistory, Scanned, Segments, TimelineWal, postgres_time, scan, span_at};
use pgreel_repo::backup::{BackupId, BackupInfo};
use pgreel_repo::wal::Damage;
use pgreel_repo::{Cluster, Identity};
use pgreel_snapshot::Snapshot;
use pgreel_snapshot::catalog::Catalogs;
use pgreel_wal::{History, Lsn, Record, SegmentName, Timeline};

use super::directory::Directory;

#[derive(Clone, Copy, Debug)]
pub enum Bound {
    Lsn(Lsn),
    Time(Timestamp),
}

pub(super) enum Place {
    Archive { history: Box<ClusterHistory>, wal: TimelineWal },
    Directory(Directory),
}

pub struct Source {
    pub(super) place: Place,
    pub(super) identity: Identity,
    /// The segments that there are, in order.
    pub(super) numbers: Vec<u64>,
    /// Those that lead to this timeline, by their start.
    pub(super) backups: Vec<BackupInfo>,
    /// The records that begin in here are of interest.
    pub(super) range: Range<Lsn>,
    /// Times bound the range only at the ends of transactions. Other records that bear a time must lie in here too.
    pub(super) times: RangeInclusive<Timestamp>,
    /// Where the records of a segment were found to break off, by its number.
    pub(super) damage: Mutex<BTreeMap<u64, Damage>>,
    /// The backups whose catalogs turned out to be lost.
    nameless: Mutex<BTreeSet<BackupId>>,
}

impl Source {
    /// The newest timeline unless one is given. Whether another competes is in the `extent`.
    pub fn archive(cluster: &Cluster, timeline: Option<Timeline>) -> Result<Source> {
        let history = Box::new(ClusterHistory::take(cluster)?);
        let wal = history.choose_timeline(timeline.or(history.newest_timeline()))?.clone();
        let numbers: Vec<u64> = wal.stored.iter().cloned().flatten().collect();
        if numbers.is_empty() {
            return Err(refused!("no WAL is archived yet"));
        }
        let mut backups = history.inventory.backups.clone();
        backups.retain(|backup| wal.leads_from(backup));
        backups.sort_by_key(|backup| backup.start_lsn);
        Ok(Source::new(cluster.identity(), numbers, backups, Place::Archive { history, wal }))
    }

    /// A plain archive, or a server's `pg_wal`.
    pub fn directory(path: &Path, timeline: Option<Timeline>, jobs: usize) -> anyhow::Result<Source> {
        let directory = Directory::open(path, timeline, jobs)?;
        Ok(Source::new(
            directory.identity(),
            directory.numbers.clone(),
            Vec::new(),
            Place::Directory(directory),
        ))
    }

    fn new(identity: Identity, numbers: Vec<u64>, backups: Vec<BackupInfo>, place: Place) -> Source {
        let (range, times) = (Lsn(0)..Lsn(u64::MAX), Timestamp::MIN..=Timestamp::MAX);
        Source {
            place,
            identity,
            numbers,
            backups,
            range,
            times,
            damage: Mutex::default(),
            nameless: Mutex::default(),
        }
    }

    pub fn identity(&self) -> Identity {
        self.identity
    }

    pub fn timeline(&self) -> Timeline {
        self.history().timeline()
    }

    /// Narrows the view. `to` ends it where a restore to that time would end.
    pub fn between(mut self, from: Option<Bound>, to: Option<Bound>) -> Result<Source> {
        let (mut earliest, mut latest) = self.times.clone().into_inner();
        match from {
            Some(Bound::Lsn(lsn)) => self.range.start = lsn,
            Some(Bound::Time(time)) => (self.range.start, earliest) = (self.span_at(time)?.start, time),
            None => {}
        }
        match to {
            Some(Bound::Lsn(lsn)) => self.range.end = lsn,
            Some(Bound::Time(time)) => (self.range.end, latest) = (self.span_at(time)?.end, time),
            None => {}
        }
        if earliest > latest {
            return Err(refused!(
                "--from ({}) lies after --to ({})",
                postgres_time(earliest),
                postgres_time(latest)
            ));
        }
        if self.range.start > self.range.end {
            return Err(refused!("--from ({}) lies after --to ({})", self.range.start, self.range.end));
        }
        self.times = earliest..=latest;
        Ok(self)
    }

    fn span_at(&self, time: Timestamp) -> Result<Range<Lsn>> {
        match &self.place {
            Place::Archive { wal, .. } => {
                let before = self.backups.iter().rfind(|backup| backup.time <= time);
                wal.span_at(before.map_or(Lsn(0), |backup| backup.start_lsn), time)
            }
            Place::Directory(directory) => span_at(directory, &self.numbers, time),
        }
    }

    pub(super) fn history(&self) -> &History {
        match &self.place {
            Place::Archive { wal, .. } => &wal.history,
            Place::Directory(directory) => &directory.history,
        }
    }

    pub(super) fn name(&self, number: u64) -> SegmentName {
        let size = self.identity.segment_size;
        self.history().segment(number, size).name(size)
    }

    pub(super) fn has(&self, number: u64) -> bool {
        self.numbers.binary_search(&number).is_ok()
    }

    /// Whether the records run from the one segment into the other, as far as is known.
    pub(super) fn is_unbroken(&self, first: u64, last: u64) -> bool {
        let (Ok(from), Ok(to)) = (self.numbers.binary_search(&first), self.numbers.binary_search(&last))
        else {
            return false;
        };
        (to - from) as u64 == last - first && lock(&self.damage).range(first..last).next().is_none()
    }

    /// The segments up to the end of the range. The last record may end in the segment after it.
    pub(super) fn numbers_to_end(&self) -> &[u64] {
        let last = self.identity.segment_size.number_of(self.range.end) + 1;
        &self.numbers[..self.numbers.partition_point(|&number| number <= last)]
    }

    /// The segments that hold any record of interest.
    pub(super) fn numbers_in_range(&self) -> &[u64] {
        let (numbers, first) =
            (self.numbers_to_end(), self.identity.segment_size.number_of(self.range.start));
        &numbers[numbers.partition_point(|&number| number < first)..]
    }

    /// The last segment before each gap in the range, and before its end.
    pub(super) fn ends_of_runs(&self) -> impl Iterator<Item = u64> {
        let runs = self.numbers_in_range().chunk_by(|number, next| number + 1 == *next);
        runs.filter_map(<[u64]>::last).chain(self.numbers_to_end().last()).copied()
    }

    /// As [`pgreel_history::scan`]. Damage is noted and stepped over.
    pub(super) fn scan<A: Default + Send>(
        &self,
        numbers: &[u64],
        visit: impl Fn(&mut A, &Record) + Sync,
        mut consume: impl FnMut(u64, A) -> Result<bool>,
    ) -> Result<()> {
        let last = self.numbers.last().copied();
        let (segments, being_written): (&dyn Segments, _) = match &self.place {
            Place::Archive { wal, .. } => (wal, last.filter(|&number| wal.is_cut_short(number))),
            Place::Directory(directory) => (directory, last),
        };
        scan(segments, numbers, visit, |number, scanned| match scanned {
            Scanned::Records(gathered) => consume(number, gathered),
            Scanned::Break(damage) => {
                if Some(number) != being_written {
                    self.note_damage(damage);
                }
                Ok(true)
            }
        })
    }

    pub(super) fn note_damage(&self, damage: Damage) {
        let number = self.identity.segment_size.number_of(damage.lsn);
        lock(&self.damage).entry(number).or_insert_with(|| {
            let name = self.name(number);
            tracing::warn!("{name} has {} at {}, so the rest of it is left out", damage.problem, damage.lsn);
            damage
        });
    }

    /// Absent if they are lost.
    pub(super) fn catalogs_of(&self, backup: &BackupInfo) -> Result<Option<Catalogs>> {
        let Place::Archive { wal, .. } = &self.place else { return Ok(None) };
        if lock(&self.nameless).contains(&backup.id) {
            return Ok(None);
        }
        match Snapshot::open(&wal.cluster, &backup.id).and_then(|snapshot| Catalogs::read(&snapshot)) {
            Err(error) if error.is_loss() => {
                tracing::warn!("no names are taken from backup {}: {}", backup.id, error.message());
                lock(&self.nameless).insert(backup.id.clone());
                Ok(None)
            }
            catalogs => catalogs.map(Some),
        }
    }
}
