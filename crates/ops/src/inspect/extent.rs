//! How far the WAL reaches, and what it leaves out.

use jiff::Timestamp;
use pgreel_base::{Result, lock};
use pgreel_history::instant;
use pgreel_repo::wal::Facts;
use pgreel_wal::{Lsn, Record, Timeline};
use serde::Serialize;

use super::Source;
use super::source::Place;

/// So many segments at the end are read in search of a time, each batch only if the one before had none.
const LAST_SEGMENTS: [usize; 3] = [2, 8, 64];

/// Of all the WAL that leads to the timeline, whatever the range.
#[derive(Debug, Serialize)]
pub struct Extent {
    pub timeline: Timeline,
    pub start_lsn: Lsn,
    /// The end of the last record.
    pub end_lsn: Lsn,
    /// The latest time that the WAL bears.
    pub end_time: Option<Timestamp>,
    pub gaps: Vec<Gap>,
    pub other_timelines: Vec<OtherTimeline>,
}

/// WAL that is missing or damaged.
#[derive(Debug, Serialize)]
pub struct Gap {
    pub first_segment: String,
    pub last_segment: String,
    pub start_lsn: Lsn,
    pub end_lsn: Lsn,
    /// Absent if the segments are missing.
    pub damage: Option<String>,
}

/// A timeline with transactions that the chosen one lacks.
#[derive(Debug, Serialize)]
pub struct OtherTimeline {
    pub timeline: Timeline,
    /// Whether it may be the cluster's present.
    pub competes: bool,
}

impl Source {
    pub(super) fn extent(&self) -> Result<Extent> {
        let (end_lsn, end_time) = self.end()?;
        Ok(Extent {
            timeline: self.timeline(),
            start_lsn: self.identity.segment_size.start_of(self.numbers[0]),
            end_lsn,
            end_time,
            gaps: self.gaps(),
            other_timelines: self.other_timelines()?,
        })
    }

    pub(super) fn end(&self) -> Result<(Lsn, Option<Timestamp>)> {
        let major = self.identity.major;
        let add = |facts: &mut Facts, record: &Record| {
            let _only_its_time_is_lost = facts.add(record, major);
        };
        let (mut lsn, mut time) = (self.identity.segment_size.start_of(self.numbers[0]), None);
        for count in LAST_SEGMENTS {
            self.scan(&self.numbers[self.numbers.len().saturating_sub(count)..], add, |_, facts| {
                lsn = facts.last.map_or(lsn, |(_, end)| end);
                time = time.max(facts.latest_time());
                Ok(true)
            })?;
            if time.is_some() || count >= self.numbers.len() {
                break;
            }
        }
        Ok((lsn, time.map(instant)))
    }

    /// In order. Damage is listed if it has been met so far.
    pub(super) fn gaps(&self) -> Vec<Gap> {
        let size = self.identity.segment_size;
        let gap = |start_lsn: Lsn, end: u64, damage| Gap {
            first_segment: self.name(size.number_of(start_lsn)).to_string(),
            last_segment: self.name(end - 1).to_string(),
            start_lsn,
            end_lsn: size.start_of(end),
            damage,
        };
        let holes = self.numbers.windows(2).filter(|pair| pair[0] + 1 != pair[1]);
        let mut gaps: Vec<Gap> = holes.map(|pair| gap(size.start_of(pair[0] + 1), pair[1], None)).collect();
        let damage = lock(&self.damage);
        gaps.extend(damage.iter().map(|(number, it)| gap(it.lsn, number + 1, Some(it.problem.clone()))));
        gaps.sort_by_key(|gap| gap.start_lsn);
        gaps
    }

    /// Those that compete, and those with transactions after they part from this one and not before the range.
    fn other_timelines(&self) -> Result<Vec<OtherTimeline>> {
        let Place::Archive { history, wal } = &self.place else { return Ok(Vec::new()) };
        let (live, mut others) = (history.live_timelines()?, Vec::new());
        for other in history.timelines.iter().filter(|other| other.timeline() != wal.timeline()) {
            let timeline = other.timeline();
            let parted = wal.history.span(timeline).map_or(other.fork(), |shared| shared.end);
            let competes = live.contains(&timeline);
            let is_abandoned = history.inventory.abandoned.contains(&timeline);
            if competes || (!is_abandoned && other.has_work_from(parted.max(self.range.start))?) {
                others.push(OtherTimeline { timeline, competes });
            }
        }
        Ok(others)
    }
}
