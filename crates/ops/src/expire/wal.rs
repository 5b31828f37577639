//! Which WAL stays.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use anyhow::Result;
use pgreel_repo::{Held, Kind, Role};
use pgreel_wal::{Segment, Timeline};

use super::policy::Choice;
use super::{Remover, Report};
use crate::coverage::{Coverage, contains, merged};
use crate::notes::{Horizon, LAST};

pub(super) struct KeptWal {
    /// A timeline that it does not name loses nothing.
    horizon: Horizon,
    /// What kept backups need, which may lie behind the horizon.
    needed: BTreeMap<Timeline, Vec<RangeInclusive<u64>>>,
}

impl KeptWal {
    pub(super) fn of(coverage: &Coverage, choice: &Choice, objects: &[Held]) -> KeptWal {
        let mut kept = KeptWal { horizon: Horizon::default(), needed: BTreeMap::new() };
        if choice.continuous.is_empty() {
            return kept;
        }
        let (size, ends) = (coverage.cluster.segment_size(), ends(coverage, objects));
        for line in &coverage.lines {
            let (route, timeline) = (&line.route, line.timeline());
            // A backup that leads to a timeline from one of its ancestors leads to that ancestor too, which so keeps
            // its share of the way.
            let bases = choice.continuous.iter().filter(|info| route.leads_from(info));
            let from = bases.map(|info| size.number_of(info.start_lsn)).min();
            let abandoned = ends.get(&timeline).copied().filter(|_| !choice.active.contains(&timeline));
            kept.horizon.kept_from.extend(from.or(abandoned).map(|from| (timeline, from)));

            // A segment that holds a fork has a copy on each side, and a restore to either may be asked for.
            for (_, wal) in choice.needs.iter().filter(|(info, _)| route.leads_from(info)) {
                let numbers = route.numbers(wal.clone());
                for (owner, share) in line.shares() {
                    let (first, end) = (share.start.max(*numbers.start()), share.end.min(numbers.end() + 1));
                    kept.needed.entry(owner).or_default().extend((first < end).then(|| first..=end - 1));
                }
            }
        }
        // Without its history, a backup's way is unknown, and may lie on any timeline.
        let has_way = |info| coverage.lines.iter().any(|line| line.route.leads_from(info));
        for (_, wal) in choice.needs.iter().filter(|(info, _)| !has_way(info)) {
            for line in &coverage.lines {
                kept.needed.entry(line.timeline()).or_default().push(line.route.numbers(wal.clone()));
            }
        }
        kept.needed.values_mut().for_each(|runs| *runs = merged(std::mem::take(runs)));
        kept
    }

    fn keeps(&self, segment: Segment) -> bool {
        !self.horizon.has_passed(segment)
            || self.needed.get(&segment.timeline).is_some_and(|runs| contains(runs, segment.number))
    }

    /// Removes every other segment, with whatever is named after it. That includes parts whose segment never came: any
    /// earlier, they could belong to a push that is under way, and pushing takes no lease.
    pub(super) fn remove_the_rest(
        &self,
        remover: &Remover,
        coverage: &Coverage,
        objects: &[Held],
        report: &mut Report,
    ) -> Result<()> {
        // The horizon moves first, or the holes of a run that is cut off would look like losses.
        let mut horizon = coverage.horizon.clone();
        for (&timeline, &from) in &self.horizon.kept_from {
            horizon.kept_from.insert(timeline, from.max(coverage.horizon.on(timeline)));
        }
        if horizon != coverage.horizon {
            remover.act(|| remover.cluster.put_note(LAST, &horizon))?;
        }

        let place = |held: &Held| if let Kind::Wal(at, role) = held.kind { Some((at, role)) } else { None };
        let segment = |held: &Held| place(held).map(|(segment, _)| segment);
        let mut dead: Vec<&Held> =
            objects.iter().filter(|held| segment(held).is_some_and(|segment| !self.keeps(segment))).collect();
        // A file goes before its parts.
        dead.sort_unstable_by_key(|held| place(held));
        report.freed_bytes += remover.remove(dead.chunk_by(|a, b| segment(a) == segment(b)))?;
        report.removed_segments =
            dead.iter().filter(|held| matches!(held.kind, Kind::Wal(_, Role::Whole))).count() as u64;
        Ok(())
    }
}

/// For each timeline, the number after the last segment that it has, or that a promotion shows it once had.
fn ends(coverage: &Coverage, objects: &[Held]) -> BTreeMap<Timeline, u64> {
    let stored = objects.iter().filter_map(|held| match held.kind {
        Kind::Wal(segment, _) => Some((segment.timeline, segment.number + 1)),
        _ => None,
    });
    let forks = coverage.lines.iter().flat_map(|line| {
        let ancestors = line.shares().filter(|(timeline, _)| *timeline != line.timeline());
        ancestors.map(|(timeline, share)| (timeline, share.end))
    });
    let mut ends = BTreeMap::new();
    for (timeline, end) in stored.chain(forks) {
        let known = ends.entry(timeline).or_insert(end);
        *known = end.max(*known);
    }
    ends
}
