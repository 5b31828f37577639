//! The spans of time that can be recovered, and what breaks them.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use jiff::Timestamp;
use pgreel_base::{Result, unless_lost};
use pgreel_repo::backup::{BackupId, BackupInfo};
use pgreel_wal::{Lsn, Segment, Timeline};
use serde::Serialize;

use crate::{BackupProblem, ClusterHistory, Obstacle, TimelineWal, instant};

/// How many summaries are read, from the end of a window backwards, in search of a time.
const MOST_SUMMARIES: usize = 16;

#[derive(Debug, Serialize)]
pub struct TimelineStatus {
    pub timeline: Timeline,
    /// Whether an operator has called it a stray.
    pub abandoned: bool,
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
#[derive(Debug, PartialEq, Eq, Serialize)]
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

pub struct Reach {
    pub timelines: Vec<TimelineStatus>,
    pub gaps: Vec<Gap>,
    pub damage: Vec<DamagedSegment>,
}

impl Reach {
    /// What can be recovered without the `broken` backups.
    pub fn of(history: &ClusterHistory, broken: &BTreeMap<BackupId, BackupProblem>) -> Result<Reach> {
        let (cluster, size) = (&history.cluster, history.cluster.segment_size());
        let name = |timeline, number| cluster.name_of(Segment { timeline, number }).to_string();
        let (mut timelines, mut ends) = (Vec::new(), HashMap::new());
        // Timelines share their ancestors' faults. Each is listed once, with what it costs the newest timeline.
        let (mut gaps, mut losses) = (BTreeMap::<Segment, Gap>::new(), BTreeMap::new());
        for wal in &history.timelines {
            let status = timeline(history, wal, windows(history, wal, broken, &mut ends)?)?;
            for (timeline, run) in history.missing(wal) {
                let first = Segment { timeline, number: run.start };
                let start_lsn = size.start_of(first.number);
                let longest = gaps.get(&first).map_or(0, |gap| gap.segments);
                let segments = longest.max(run.end - first.number);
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
            for (spoilt, obstacle) in history.obstacles_on(wal) {
                let at = match obstacle {
                    Obstacle::Damaged(name, _) => cluster.segment(name)?,
                    _ => wal.segment(size.number_of(spoilt.start)),
                };
                losses.insert(at, status.loss_at(spoilt.start));
            }
            timelines.push(status);
        }
        let minimal = history
            .minimal_wal
            .iter()
            .map(|(at, &lsn)| (at, lsn, "a change to wal_level = minimal".to_owned()));
        let damage = history.damage.iter().map(|(at, damage)| (at, damage.lsn, damage.problem.clone()));
        let damage = damage.chain(minimal).map(|(at, lsn, problem)| DamagedSegment {
            timeline: at.timeline,
            segment: name(at.timeline, at.number),
            lsn,
            problem,
            loss: losses.get(at).copied().unwrap_or_default(),
        });
        Ok(Reach { timelines, gaps: gaps.into_values().collect(), damage: damage.collect() })
    }
}

impl TimelineStatus {
    pub fn loss_at(&self, lsn: Lsn) -> Loss {
        let (before, after) = self.windows.split_at(self.windows.partition_point(|it| it.start_lsn <= lsn));
        Loss {
            lost_from: before.last().map(|window| window.end_time),
            lost_until: after.first().map(|window| window.start_time),
        }
    }
}

/// A position and, if the WAL near it bears one, its time.
#[derive(Clone, Copy)]
struct Point {
    lsn: Lsn,
    time: Option<Timestamp>,
}

fn timeline(history: &ClusterHistory, wal: &TimelineWal, windows: Vec<Window>) -> Result<TimelineStatus> {
    let (timeline, size) = (wal.timeline(), history.cluster.segment_size());
    let parent = wal.history.spans().filter(|(ancestor, _)| *ancestor != timeline).last();
    let unfinished = wal.last().filter(|&number| wal.unfinished(number).is_some());
    let tail = unfinished.map(|number| last_point(wal, size.start_of(number)..size.start_of(number + 1)));
    Ok(TimelineStatus {
        timeline,
        abandoned: history.inventory.abandoned.contains(&timeline),
        parent: parent.as_ref().map(|(parent, _)| *parent),
        fork_lsn: parent.map(|(_, span)| span.end),
        last_segment: history.inventory.on(timeline).last().map(|last| last.segment.name(size).to_string()),
        unfinished_segment: unfinished.map(|number| wal.name(number).to_string()),
        unfinished_time: tail.transpose()?.and_then(|point| point.time),
        windows,
    })
}

/// `ends` remembers where stretches end, since timelines share those of their ancestors.
fn windows(
    history: &ClusterHistory,
    wal: &TimelineWal,
    broken: &BTreeMap<BackupId, BackupProblem>,
    ends: &mut HashMap<(Segment, Lsn), Point>,
) -> Result<Vec<Window>> {
    let sound = history.sound(wal);
    let mut starts: BTreeMap<(Lsn, Lsn), Vec<&BackupInfo>> = BTreeMap::new();
    for backup in
        history.inventory.backups.iter().filter(|it| wal.leads_from(it) && !broken.contains_key(&it.id))
    {
        if let Some(stretch) = sound.get(&backup.start_lsn).filter(|stretch| backup.end_lsn <= stretch.end) {
            starts.entry((stretch.start, stretch.end)).or_default().push(backup);
        }
    }
    let mut windows = Vec::new();
    for ((from, to), mut backups) in starts {
        backups.sort_by_key(|backup| backup.end_lsn);
        let key = (wal.segment(*wal.numbers(from..to).end()), to);
        let end = ends.get(&key).copied().map_or_else(|| last_point(wal, from..to), Ok)?;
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
fn last_point(wal: &TimelineWal, stretch: Range<Lsn>) -> Result<Point> {
    let (mut lsn, mut time) = (None, None);
    for number in wal.numbers(stretch.clone()).rev().take(MOST_SUMMARIES) {
        let Some(mut facts) = unless_lost(wal.summary(number))?.flatten().map(|summary| summary.facts) else {
            continue;
        };
        if facts.last.is_some_and(|(_, end)| end > stretch.end) {
            let start = wal.cluster.segment_size().start_of(number);
            facts = unless_lost(wal.facts_in(start..stretch.end))?.unwrap_or_default();
        }
        lsn = lsn.or(facts.last.map(|(_, end)| end.min(stretch.end)));
        time = time.max(facts.latest_time().map(instant));
        // A checkpoint bears the time at which it began, so a commit before its record can be later.
        if facts.outcomes.is_some() {
            break;
        }
    }
    Ok(Point { lsn: lsn.unwrap_or(stretch.start), time })
}
