//! The one walker of summaries.

use std::ops::{ControlFlow, Range, RangeInclusive};

use pgreel_base::{Result, parallel, unless_lost};
use pgreel_repo::Cluster;
use pgreel_repo::wal::{ContinuationRecord, Continuations, Damage, Facts, Summary};
use pgreel_wal::{Lsn, Segment};

use crate::{Obstacle, TimelineWal};

/// Checks each segment against the one before it, and recovers the record that the two share.
#[derive(Clone)]
pub struct Walker {
    cluster: Cluster,
    /// The segment that was crossed last, and the state after it.
    behind: Option<(Segment, Continuations)>,
}

impl Walker {
    pub fn new(cluster: &Cluster) -> Walker {
        Walker { cluster: cluster.clone(), behind: None }
    }

    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// Goes on to a segment, and gives the record that ends in it but began before. It knows only of what it has been
    /// shown, so the first segment is checked against nothing.
    pub fn cross(
        &mut self,
        segment: Segment,
        summary: &Summary,
    ) -> Result<Option<ContinuationRecord>, Damage> {
        let adjacent = self.behind.take().filter(|(last, _)| last.number + 1 == segment.number);
        let mut state =
            adjacent.map_or_else(|| Continuations::new(self.cluster.identity()), |(_, state)| state);
        let crossed = state.cross(self.cluster.segment_size().start_of(segment.number), summary);
        self.behind = Some((segment, state));
        crossed
    }

    /// Where recovery would break off in this segment, given whatever is archived before it.
    pub fn check(&mut self, segment: Segment, summary: &Summary) -> Result<Option<Damage>> {
        self.stand_after(predecessor(segment, summary))?;
        Ok(self.cross(segment, summary).err().or(summary.damage.clone()))
    }

    /// Takes up the state after `last`, from the summaries back to the segment in which its last record begins.
    pub fn stand_after(&mut self, mut last: Option<Segment>) -> Result<()> {
        if last.is_some() && last == self.behind.as_ref().map(|(segment, _)| *segment) {
            return Ok(());
        }
        let mut chain = Vec::new();
        while let Some(segment) = last
            && let Some(summary) = unless_lost(self.cluster.summary(segment))?.flatten()
        {
            last = predecessor(segment, &summary).filter(|_| summary.is_inside_record());
            chain.push((segment, summary));
        }
        self.behind = None;
        for (segment, summary) in chain.iter().rev() {
            let _reported_in_its_own_turn = self.cross(*segment, summary);
        }
        Ok(())
    }
}

fn predecessor(segment: Segment, summary: &Summary) -> Option<Segment> {
    Some(Segment { timeline: summary.first_timeline?, number: segment.number.checked_sub(1)? })
}

/// Why a walk ended.
#[derive(Debug)]
pub enum WalkEnd<T> {
    /// The visitor had enough.
    Stopped(T),
    /// Every segment that was asked for was visited.
    Finished,
    Blocked(Obstacle),
}

/// Consecutive records: those that lie wholly in one segment, or one that crosses an edge.
pub struct Stretch<'a> {
    /// No earlier record is part of it.
    pub from: Lsn,
    pub facts: &'a Facts,
}

impl TimelineWal {
    /// Shows `visit` what these segments hold, in order, from their summaries.
    pub fn walk<T>(
        &self,
        numbers: RangeInclusive<u64>,
        mut visit: impl FnMut(Stretch) -> Result<ControlFlow<T>>,
    ) -> Result<WalkEnd<T>> {
        let mut walker = Walker::new(&self.cluster);
        let (repository, last) = (self.cluster.repository(), *numbers.end());
        let run = repository.lookups_per_turn();
        let read =
            |first| (first..=last).take(run).map(|number| (number, self.summary(number))).collect::<Vec<_>>();
        parallel::ordered(numbers.step_by(run), repository.lookups(), read, |summaries| {
            for (number, summary) in summaries.flatten() {
                let start = self.cluster.segment_size().start_of(number);
                let summary = match unless_lost(summary)? {
                    Some(Some(summary)) => summary,
                    Some(None) => return Ok(WalkEnd::Blocked(Obstacle::Missing(self.name(number)))),
                    None => {
                        return Ok(WalkEnd::Blocked(Obstacle::Damaged(
                            self.name(number),
                            Damage::unreadable(start),
                        )));
                    }
                };
                let shared = match walker.cross(self.segment(number), &summary) {
                    Ok(Some(record)) if record.must_decode => {
                        Some((record.lsn, self.facts_in(record.lsn..Lsn(start.0 + 1))?))
                    }
                    Ok(record) => record.map(|record| (record.lsn, record.facts)),
                    Err(damage) => return Ok(self.broken(number, damage)),
                };
                let stretches =
                    shared.iter().map(|(from, facts)| (*from, facts)).chain([(start, &summary.facts)]);
                for (from, facts) in stretches.filter(|(_, facts)| facts.last.is_some()) {
                    if let ControlFlow::Break(result) = visit(Stretch { from, facts })? {
                        return Ok(WalkEnd::Stopped(result));
                    }
                }
                if let Some(damage) = summary.damage {
                    return Ok(self.broken(number, damage));
                }
            }
            Ok(WalkEnd::Finished)
        })
    }

    /// Walks all that is stored of these segments. Gives the damage that it stepped over.
    pub fn walk_past_obstacles(
        &self,
        numbers: Range<u64>,
        mut visit: impl FnMut(Stretch) -> ControlFlow<()>,
    ) -> Result<Vec<Damage>> {
        let (size, mut passed) = (self.cluster.segment_size(), Vec::new());
        for run in self.stored.overlapping(&numbers) {
            let (mut first, end) = (run.start.max(numbers.start), run.end.min(numbers.end));
            while first < end {
                let (name, damage) = match self.walk(first..=end - 1, |stretch| Ok(visit(stretch)))? {
                    WalkEnd::Stopped(()) => return Ok(passed),
                    WalkEnd::Blocked(Obstacle::Damaged(name, damage)) => (name, Some(damage)),
                    WalkEnd::Blocked(Obstacle::Missing(name)) => (name, None),
                    WalkEnd::Blocked(_) | WalkEnd::Finished => break,
                };
                let number = name.segment(size).map_or(end, |segment| segment.number);
                let damage = damage.unwrap_or_else(|| Damage::unreadable(size.start_of(number)));
                // A record that came in from the segment before spoils nothing that begins in this one.
                let is_inside = damage.lsn >= size.start_of(number);
                first = (number + u64::from(is_inside)).max(first + 1);
                passed.push(damage);
            }
        }
        Ok(passed)
    }
}
