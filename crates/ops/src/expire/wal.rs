//! Which WAL stays.

use std::collections::BTreeMap;
use std::ops::Range;

use pgreel_base::{ErrorKind, Result};
use pgreel_history::ClusterHistory;
use pgreel_repo::notes::{Horizon, LAST};
use pgreel_repo::{ObjectEntry, ObjectKind, Role};
use pgreel_wal::{Lsn, Segment, Timeline};
use rangemap::RangeInclusiveSet;

use super::Report;
use super::choice::Choice;
use super::remover::Remover;

pub(super) struct KeptWal {
    /// A timeline that it does not name loses nothing.
    horizon: Horizon,
    /// What kept backups need, which may lie behind the horizon.
    needed: BTreeMap<Timeline, RangeInclusiveSet<u64>>,
    /// On any timeline: what running work and restored directories need, and what shows that timelines compete.
    held: RangeInclusiveSet<u64>,
}

impl KeptWal {
    pub(super) fn of(
        history: &ClusterHistory,
        choice: &Choice,
        held: &[Range<Lsn>],
        objects: &[ObjectEntry],
    ) -> KeptWal {
        let size = history.cluster.segment_size();
        let numbers = |bytes: &Range<Lsn>| {
            size.number_of(bytes.start)..=size.number_of(Lsn(bytes.end.0.saturating_sub(1)).max(bytes.start))
        };
        let mut kept = KeptWal {
            horizon: Horizon::default(),
            needed: BTreeMap::new(),
            held: held.iter().map(numbers).collect(),
        };
        if choice.continuous.is_empty() {
            return kept;
        }
        let ends = ends(history, objects);
        for wal in &history.timelines {
            let timeline = wal.timeline();
            // A backup that leads to a timeline from one of its ancestors leads to that ancestor too, which so keeps
            // its share of the way.
            let bases = choice.continuous.iter().filter(|info| wal.leads_from(info));
            let from = bases.map(|info| size.number_of(info.start_lsn)).min();
            let abandoned = ends.get(&timeline).copied().filter(|_| !choice.active.contains(&timeline));
            kept.horizon.kept_from.extend(from.or(abandoned).map(|from| (timeline, from)));

            // A segment that holds a fork has a copy on each side, and a restore to either may be asked for.
            for (_, bytes) in choice.needs.iter().filter(|(info, _)| wal.leads_from(info)) {
                let numbers = wal.numbers(bytes.clone());
                for (owner, share) in wal.shares() {
                    let (first, end) = (share.start.max(*numbers.start()), share.end.min(numbers.end() + 1));
                    kept.needed.entry(owner).or_default().extend((first < end).then(|| first..=end - 1));
                }
            }
        }
        // Without its history, a backup's way is unknown, and may lie on any timeline.
        let has_way = |info| history.timelines.iter().any(|wal| wal.leads_from(info));
        for (_, bytes) in choice.needs.iter().filter(|(info, _)| !has_way(info)) {
            for wal in &history.timelines {
                kept.needed.entry(wal.timeline()).or_default().insert(wal.numbers(bytes.clone()));
            }
        }
        kept
    }

    fn keeps(&self, segment: Segment) -> bool {
        !self.horizon.has_passed(segment)
            || self.held.contains(&segment.number)
            || self.needed.get(&segment.timeline).is_some_and(|runs| runs.contains(&segment.number))
    }

    /// Removes every other segment, with whatever is named after it. That includes parts whose segment never came: any
    /// earlier, they could belong to a push that is under way, and pushing takes no lease.
    pub(super) fn remove_the_rest(
        &self,
        remover: &Remover,
        history: &ClusterHistory,
        objects: &[ObjectEntry],
        report: &mut Report,
    ) -> Result<()> {
        // The horizon moves first, or the holes of a run that is cut off would look like losses.
        let mut horizon = history.inventory.horizon.clone();
        for (&timeline, &from) in &self.horizon.kept_from {
            horizon.kept_from.insert(timeline, from.max(history.inventory.horizon.on(timeline)));
        }
        let mut is_saved = horizon == history.inventory.horizon;
        let mut save_horizon = || {
            if !is_saved {
                match remover.act(|| remover.cluster.put_note(LAST, &horizon)) {
                    Err(error) if error.kind() == ErrorKind::Full => {}
                    saved => is_saved = saved.map(|_| true)?,
                }
            }
            Result::<bool>::Ok(is_saved)
        };

        let place = |object: &ObjectEntry| {
            if let ObjectKind::Wal(at, role) = object.kind { Some((at, role)) } else { None }
        };
        let segment = |object: &ObjectEntry| place(object).map(|(segment, _)| segment);
        let mut dead: Vec<&ObjectEntry> = objects
            .iter()
            .filter(|object| segment(object).is_some_and(|segment| !self.keeps(segment)))
            .collect();
        // A file goes before its parts.
        dead.sort_unstable_by_key(|object| place(object));
        let mut groups = dead.chunk_by(|a, b| segment(a) == segment(b));
        // On a full disk, the oldest segments make room for the horizon.
        while !save_horizon()?
            && let Some(oldest) = groups.next()
        {
            report.freed_bytes += remover.remove([oldest].into_iter())?;
        }
        report.freed_bytes += remover.remove(groups)?;
        let whole = dead.iter().filter(|object| matches!(object.kind, ObjectKind::Wal(_, Role::Whole)));
        report.removed_segments += whole.count() as u64;
        Ok(())
    }
}

/// For each timeline, the number after the last segment that it has, or that a promotion shows it once had.
fn ends(history: &ClusterHistory, objects: &[ObjectEntry]) -> BTreeMap<Timeline, u64> {
    let stored = objects.iter().filter_map(|object| match object.kind {
        ObjectKind::Wal(segment, _) => Some((segment.timeline, segment.number + 1)),
        _ => None,
    });
    let forks = history.timelines.iter().flat_map(|wal| {
        let ancestors = wal.shares().filter(|(timeline, _)| *timeline != wal.timeline());
        ancestors.map(|(timeline, share)| (timeline, share.end))
    });
    let mut ends = BTreeMap::new();
    for (timeline, end) in stored.chain(forks) {
        let known = ends.entry(timeline).or_insert(end);
        *known = end.max(*known);
    }
    ends
}
