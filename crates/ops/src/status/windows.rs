//! The spans of time that can be recovered, and what breaks them.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use anyhow::Result;
use jiff::Timestamp;
use pgreel_repo::backup::{BackupId, BackupInfo};
use pgreel_wal::{Lsn, Segment, Timeline};
use serde::Serialize;

use super::Point;
use crate::coverage::{Coverage, Line, stretch_of};
use crate::instant;

/// How many summaries are read, from the end of a window backwards, in search of a time.
const MOST_SUMMARIES: usize = 16;

#[derive(Debug, Serialize)]
pub struct TimelineStatus {
    pub timeline: Timeline,
    pub parent: Option<Timeline>,
    pub fork_lsn: Option<Lsn>,
    /// The last whole segment of this timeline itself.
    pub last_segment: Option<String>,
    /// The segment after it, if part of that is stored.
    pub unfinished_segment: Option<String>,
    /// The latest time that the unfinished segment bears.
    #[serde(skip)]
    pub unfinished_time: Option<Timestamp>,
    /// Oldest first. They reach back into the timeline's ancestors.
    pub windows: Vec<Window>,
}

/// Every point from the start to the end can be recovered.
#[derive(Debug, Serialize)]
pub struct Window {
    pub start_time: Timestamp,
    pub start_lsn: Lsn,
    pub end_time: Timestamp,
    pub end_lsn: Lsn,
    pub backups: Vec<BackupId>,
}

/// Consecutive segments that should be in the archive.
#[derive(Debug, Serialize)]
pub struct Gap {
    pub timeline: Timeline,
    pub first_segment: String,
    pub last_segment: String,
    pub segments: u64,
    pub start_lsn: Lsn,
    pub end_lsn: Lsn,
    #[serde(flatten)]
    pub loss: Loss,
}

#[derive(Debug, Serialize)]
pub struct DamagedSegment {
    pub timeline: Timeline,
    pub segment: String,
    pub lsn: Lsn,
    pub problem: String,
    #[serde(flatten)]
    pub loss: Loss,
}

/// The span around a fault to which nothing can be restored.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Loss {
    /// The end of the window before it, if there is one.
    pub lost_from: Option<Timestamp>,
    /// The start of the window after it. Without one, the loss goes on until the next backup.
    pub lost_until: Option<Timestamp>,
}

pub(crate) struct Reach {
    pub timelines: Vec<TimelineStatus>,
    pub gaps: Vec<Gap>,
    pub damage: Vec<DamagedSegment>,
}

impl Reach {
    /// What can be recovered without the `broken` backups.
    pub(crate) fn of(coverage: &Coverage, broken: &BTreeMap<BackupId, String>) -> Result<Reach> {
        let (cluster, size) = (&coverage.cluster, coverage.cluster.segment_size());
        let name = |timeline, number| cluster.name_of(Segment { timeline, number }).to_string();
        let (mut timelines, mut ends) = (Vec::new(), HashMap::new());
        // Lines share their ancestors' faults. Each is listed once, with what it costs the newest line.
        let (mut gaps, mut losses) = (BTreeMap::<Segment, Gap>::new(), BTreeMap::new());
        for line in &coverage.lines {
            let status = timeline(coverage, line, windows(coverage, line, broken, &mut ends)?)?;
            for (timeline, run) in coverage.missing(line) {
                let first = Segment { timeline, number: *run.start() };
                let start_lsn = size.start_of(first.number);
                let longest = gaps.get(&first).map_or(0, |gap| gap.segments);
                let segments = longest.max(run.end() + 1 - first.number);
                let gap = Gap {
                    timeline,
                    first_segment: name(timeline, first.number),
                    last_segment: name(timeline, first.number + segments - 1),
                    segments,
                    start_lsn,
                    end_lsn: size.start_of(first.number + segments),
                    loss: status.loss_at(start_lsn),
                };
                gaps.insert(first, gap);
            }
            losses.extend(coverage.damage_on(line).map(|(at, damage)| (at, status.loss_at(damage.lsn))));
            timelines.push(status);
        }
        let damage = coverage.damage.iter().map(|(at, damage)| DamagedSegment {
            timeline: at.timeline,
            segment: name(at.timeline, at.number),
            lsn: damage.lsn,
            problem: damage.problem.clone(),
            loss: losses.get(at).copied().unwrap_or_default(),
        });
        Ok(Reach { timelines, gaps: gaps.into_values().collect(), damage: damage.collect() })
    }
}

impl TimelineStatus {
    pub(crate) fn loss_at(&self, lsn: Lsn) -> Loss {
        let (before, after) = self.windows.split_at(self.windows.partition_point(|it| it.start_lsn <= lsn));
        Loss {
            lost_from: before.last().map(|window| window.end_time),
            lost_until: after.first().map(|window| window.start_time),
        }
    }
}

fn timeline(coverage: &Coverage, line: &Line, windows: Vec<Window>) -> Result<TimelineStatus> {
    let (route, timeline) = (&line.route, line.timeline());
    let name = |segment| coverage.cluster.name_of(segment).to_string();
    let fork = route.history.spans().filter(|(ancestor, _)| *ancestor != timeline).last();
    let last = line.stored.last().map(|run| *run.end());
    let unfinished = last.filter(|&number| route.unfinished(number).is_some());
    let size = coverage.cluster.segment_size();
    let tail = unfinished.map(|number| last_point(line, size.start_of(number)..size.start_of(number + 1)));
    Ok(TimelineStatus {
        timeline,
        parent: fork.as_ref().map(|(parent, _)| *parent),
        fork_lsn: fork.map(|(_, span)| span.end),
        last_segment: coverage.inventory.on(timeline).last().map(|last| name(last.segment)),
        unfinished_segment: unfinished.map(|number| name(route.segment(number))),
        unfinished_time: tail.transpose()?.and_then(|point| point.time),
        windows,
    })
}

/// `ends` remembers where stretches end, since lines share those of their ancestors.
fn windows(
    coverage: &Coverage,
    line: &Line,
    broken: &BTreeMap<BackupId, String>,
    ends: &mut HashMap<(Segment, Lsn), Point>,
) -> Result<Vec<Window>> {
    let stretches = coverage.sound(line);
    let mut starts: BTreeMap<usize, Vec<&BackupInfo>> = BTreeMap::new();
    let usable = |backup: &&BackupInfo| line.route.leads_from(backup) && !broken.contains_key(&backup.id);
    for backup in coverage.inventory.backups.iter().filter(usable) {
        if let Some(index) = stretch_of(&stretches, backup) {
            starts.entry(index).or_default().push(backup);
        }
    }
    let mut windows = Vec::new();
    for (index, backups) in starts {
        let stretch = stretches[index].clone();
        let key = (line.route.segment(*line.route.numbers(stretch.clone()).end()), stretch.end);
        let end = ends.get(&key).copied().map_or_else(|| last_point(line, stretch), Ok)?;
        ends.insert(key, end);
        let (first, last) = (backups[0], backups[backups.len() - 1]);
        windows.push(Window {
            start_time: first.time,
            start_lsn: first.end_lsn,
            end_time: end.time.map_or(last.time, |time| time.max(last.time)),
            end_lsn: end.lsn.max(last.end_lsn),
            backups: backups.iter().map(|backup| backup.id.clone()).collect(),
        });
    }
    Ok(windows)
}

/// The end of the last record in a stretch, and the latest time near it.
fn last_point(line: &Line, stretch: Range<Lsn>) -> Result<Point> {
    let (mut lsn, mut time) = (None, None);
    for number in line.route.numbers(stretch.clone()).rev().take(MOST_SUMMARIES) {
        let facts = match line.route.summary(number) {
            Ok(Some(summary)) => summary.facts,
            Err(error) if !error.is_loss() => return Err(error.into()),
            _ => continue,
        };
        lsn = lsn.or(facts.last.map(|(_, end)| end.min(stretch.end)));
        time = facts.latest_time().map(instant);
        if time.is_some() {
            break;
        }
    }
    Ok(Point { lsn: lsn.unwrap_or(stretch.start), time })
}
