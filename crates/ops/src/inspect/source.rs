//! The WAL to look at: one timeline with its ancestors, between two positions.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use pgreel_history::{Inventory, TimelineWal};
use pgreel_repo::backup::BackupInfo;
use pgreel_repo::wal::{Summarizer, Summary};
use pgreel_repo::{Cluster, Identity};
use pgreel_wal::typed::xact;
use pgreel_wal::{FileName, History, Lsn, Origin, Segment, Timeline, Timestamp};

use crate::datadir;

/// Small enough to stay in the CPU's cache between being read and being checked.
const READ_SIZE: usize = 256 << 10;

#[derive(Clone, Copy, Debug)]
pub enum Bound {
    Lsn(Lsn),
    Time(jiff::Timestamp),
}

pub(super) enum Place {
    Archive(Box<TimelineWal>),
    Directory(PathBuf),
}

pub struct Source {
    pub(super) place: Place,
    pub(super) identity: Identity,
    pub(super) history: History,
    /// The segments that there are, in order.
    pub(super) numbers: Vec<u64>,
    /// Those that lead to this timeline, by their start.
    pub(super) backups: Vec<BackupInfo>,
    /// The records that begin in here are of interest.
    pub(super) range: Range<Lsn>,
    pub(super) threads: usize,
}

impl Source {
    /// The latest timeline unless one is given.
    pub fn archive(cluster: &Cluster, timeline: Option<Timeline>) -> Result<Source> {
        let inventory = Inventory::take(cluster)?;
        let timeline = timeline.or(inventory.timelines().pop_last()).context("no WAL is archived yet")?;
        ensure!(inventory.timelines().contains(&timeline), "the archive has no WAL of timeline {timeline}");
        let mut route = TimelineWal::new(cluster, timeline)?;
        route.locate(&inventory)?;
        let last = route.last().context("no WAL is archived yet")?;
        let stored = inventory
            .segments
            .iter()
            .map(|archived| archived.segment)
            .filter(|&segment| route.segment(segment.number) == segment);
        let unfinished = inventory
            .tails
            .iter()
            .map(|tail| tail.segment.number)
            .chain([last])
            .filter(|&number| route.unfinished(number).is_some());
        let numbers =
            Vec::from_iter(stored.map(|segment| segment.number).chain(unfinished).collect::<BTreeSet<u64>>());
        let mut backups: Vec<BackupInfo> =
            inventory.backups.into_iter().filter(|backup| route.leads_from(backup)).collect();
        backups.sort_by_key(|backup| backup.start_lsn);
        let (identity, history, threads) =
            (cluster.identity(), route.history.clone(), cluster.repository().transfers());
        Ok(Source {
            place: Place::Archive(Box::new(route)),
            identity,
            history,
            numbers,
            backups,
            range: Lsn(0)..Lsn(u64::MAX),
            threads,
        })
    }

    /// A plain archive, or a server's `pg_wal`.
    pub fn directory(path: &Path, timeline: Option<Timeline>, jobs: usize) -> Result<Source> {
        let path = &Some(path.join("pg_wal")).filter(|wal| wal.is_dir()).unwrap_or(path.to_owned());
        let mut names = Vec::new();
        for entry in fs::read_dir(path).with_context(|| format!("cannot list {}", path.display()))? {
            if let Some(FileName::Segment(name)) = entry?.file_name().to_str().and_then(FileName::parse) {
                names.push(name);
            }
        }
        names.sort_unstable();
        let origin_of = |name: &_| {
            let mut header = Vec::new();
            File::open(path.join(FileName::Segment(*name).to_string()))?.take(64).read_to_end(&mut header)?;
            anyhow::Ok(Origin::parse(&header)?)
        };
        let first = *names.first().with_context(|| format!("{} holds no WAL segments", path.display()))?;
        let origin = names.iter().find_map(|name| origin_of(name).ok()).map_or_else(|| origin_of(&first), Ok);
        let identity = Identity::from(origin.with_context(|| format!("cannot use {first}"))?);
        names.retain(|&name| datadir::holds_its_segment(&path.join(name.to_string()), name, identity));

        let timeline = timeline.or(names.last().map(|name| name.timeline())).unwrap_or(first.timeline());
        let history =
            match pgreel_base::if_there(fs::read(path.join(FileName::History(timeline).to_string())))? {
                Some(content) => History::parse(timeline, &content)?,
                None => History::root(timeline),
            };
        let segments = names.iter().filter_map(|name| name.segment(identity.segment_size));
        let numbers: Vec<u64> = segments
            .filter(|&segment| history.segment(segment.number, identity.segment_size) == segment)
            .map(|segment| segment.number)
            .collect();
        ensure!(!numbers.is_empty(), "{} holds no WAL of timeline {timeline}", path.display());
        let (place, range) = (Place::Directory(path.clone()), Lsn(0)..Lsn(u64::MAX));
        Ok(Source { place, identity, history, numbers, backups: Vec::new(), range, threads: jobs })
    }

    pub fn timeline(&self) -> Timeline {
        self.history.timeline()
    }

    /// Narrows the view. A time stands for the end of the last commit up to then.
    pub fn between(mut self, from: Option<Bound>, to: Option<Bound>) -> Result<Source> {
        let resolve = |bound| match bound {
            Bound::Lsn(lsn) => Ok(lsn),
            Bound::Time(time) => self.position_at(Timestamp::from_unix_micros(time.as_microsecond())),
        };
        let (from, to) = (from.map(resolve).transpose()?, to.map(resolve).transpose()?);
        self.range = from.unwrap_or(self.range.start)..to.unwrap_or(self.range.end);
        ensure!(
            self.range.start <= self.range.end,
            "--from ({}) lies after --to ({})",
            self.range.start,
            self.range.end
        );
        Ok(self)
    }

    fn position_at(&self, time: Timestamp) -> Result<Lsn> {
        // Finds the last segment whose first commit is not after the time. One without commits counts as the next with some.
        let (mut low, mut high) = (0, self.numbers.len());
        while low < high {
            let middle = (low + high) / 2;
            let mut outcomes = (middle..high).map(|index| {
                anyhow::Ok(self.summary(self.numbers[index])?.facts.outcomes.map(|all| (index, all)))
            });
            match outcomes.find_map(Result::transpose).transpose()? {
                Some((index, all)) if *all.times.start() <= time => low = index + 1,
                _ => high = middle,
            }
        }
        let (major, mut position) = (self.identity.major, Lsn(0));
        let note = |last: &mut Option<Lsn>, record: &pgreel_wal::Record| {
            if xact::parse(record, major)
                .is_ok_and(|outcome| outcome.is_some_and(|outcome| outcome.time <= time))
            {
                *last = Some(record.end());
            }
        };
        self.scan(&self.numbers[low.saturating_sub(1)..self.numbers.len().min(low + 1)], note, |_, last| {
            position = last.unwrap_or(position);
            Ok(true)
        })?;
        Ok(position)
    }

    /// The segments that hold any record of interest.
    pub(super) fn numbers_in_range(&self) -> &[u64] {
        let [first, last] =
            [self.range.start, self.range.end].map(|lsn| self.identity.segment_size.number_of(lsn));
        // The last record may end in the segment after.
        &self.numbers
            [self.numbers.partition_point(|&n| n < first)..self.numbers.partition_point(|&n| n <= last + 1)]
    }

    pub(super) fn segment(&self, number: u64) -> Segment {
        self.history.segment(number, self.identity.segment_size)
    }

    /// Gives `visit` a segment's pages, piece by piece, while it returns true.
    pub(super) fn read(
        &self,
        number: u64,
        buffer: &mut Vec<u8>,
        mut visit: impl FnMut(&[u8]) -> bool,
    ) -> Result<()> {
        match &self.place {
            Place::Archive(route) => {
                let file = route.open(number)?;
                for frame in 0..file.frames() {
                    file.read_frame(frame, buffer)?;
                    if !visit(buffer) {
                        break;
                    }
                }
            }
            Place::Directory(directory) => {
                let path = directory.join(self.segment(number).name(self.identity.segment_size).to_string());
                let cannot_read = || format!("cannot read {}", path.display());
                let mut file = File::open(&path).with_context(cannot_read)?;
                let buffer = pgreel_base::aligned(buffer, READ_SIZE);
                for _ in 0..self.identity.segment_size.bytes() / READ_SIZE as u64 {
                    file.read_exact(buffer).with_context(cannot_read)?;
                    if !visit(buffer) {
                        break;
                    }
                }
            }
        }
        Ok(())
    }

    pub(super) fn summary(&self, number: u64) -> Result<Summary> {
        if let Place::Archive(route) = &self.place {
            return route.summary(number)?.context("a segment was expired meanwhile");
        }
        let mut summarizer = Summarizer::new(self.identity, self.identity.segment_size.start_of(number));
        self.read(number, &mut Vec::new(), |pages| (summarizer.feed(pages), true).1)?;
        Ok(summarizer.finish())
    }
}
