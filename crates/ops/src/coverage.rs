//! Which WAL each timeline can be reached through, and from which backups. `status`, `expire` and `verify` all judge
//! by this, and it is worked out from listings and notes alone.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

use anyhow::Result;
use pgreel_repo::Cluster;
use pgreel_repo::backup::{BackupId, BackupInfo};
use pgreel_repo::wal::Damage;
use pgreel_wal::{Lsn, Segment, SegmentName, Timeline};

use crate::notes::{self, Horizon, LAST, Verification};
use crate::{Inventory, Route, parallel};

pub(crate) struct Coverage {
    pub cluster: Cluster,
    pub inventory: Inventory,
    /// One for each timeline whose ancestry is known, oldest first.
    pub lines: Vec<Line>,
    /// Timelines that have WAL or a backup, but no readable history file.
    pub without_history: Vec<Timeline>,
    /// Stored segments that recovery cannot pass.
    pub damage: BTreeMap<Segment, Damage>,
    pub horizon: Horizon,
    pub verification: Option<Verification>,
}

/// The route to one timeline, and what is stored of it.
pub(crate) struct Line {
    pub route: Route,
    /// Runs of consecutive segments, in order. The last may end in an unfinished one.
    pub stored: Vec<RangeInclusive<u64>>,
}

impl Coverage {
    pub(crate) fn take(cluster: &Cluster) -> Result<Coverage> {
        let inventory = Inventory::take(cluster)?;
        let runs = inventory.segments.chunk_by(|a, b| {
            a.segment.timeline == b.segment.timeline && a.segment.number + 1 == b.segment.number
        });
        let runs: Vec<_> = runs.map(|run| (run[0].segment, run[run.len() - 1].segment.number)).collect();
        let mut timelines = inventory.timelines();
        timelines.extend(&inventory.histories);
        let threads = cluster.repository().lookups();
        let lines =
            parallel::map(&timelines, threads, |&timeline| Line::to(cluster, timeline, &inventory, &runs))?;
        let without_history =
            timelines.into_iter().zip(&lines).filter(|(_, line)| line.is_none()).map(|(id, _)| id).collect();

        let marked = cluster.list_notes::<Damage>()?.into_iter().filter_map(|note| {
            let segment = SegmentName::parse(&note.name)?.segment(cluster.segment_size())?;
            inventory.has(segment).then_some((segment, note.name))
        });
        let damage = parallel::map(marked, threads, |(segment, name)| {
            let damage = notes::readable(cluster, &name)?.unwrap_or_else(|| Damage {
                lsn: cluster.segment_size().start_of(segment.number),
                problem: "damage whose record cannot be read".into(),
            });
            anyhow::Ok((segment, damage))
        })?;
        let lines: Vec<Line> = lines.into_iter().flatten().collect();
        let of_tails = lines.iter().flat_map(|line| line.route.damaged_tails());
        Ok(Coverage {
            damage: damage.into_iter().chain(of_tails).collect(),
            cluster: cluster.clone(),
            lines,
            without_history,
            // After the listings: `expire` moves it before it deletes, so it explains whatever they lack.
            horizon: notes::readable(cluster, LAST)?.unwrap_or_default(),
            verification: notes::readable(cluster, LAST)?,
            inventory,
        })
    }

    /// The stretches of a line that recovery can read from end to end, in order.
    pub(crate) fn sound(&self, line: &Line) -> Vec<Range<Lsn>> {
        let size = self.cluster.segment_size();
        let mut stretches = Vec::new();
        for run in &line.stored {
            let mut from = size.start_of(*run.start());
            for (segment, damage) in self.damage_on(line).filter(|(at, _)| run.contains(&at.number)) {
                stretches.push(from..damage.lsn);
                // A record that came in from the segment before spoils nothing that begins in this one.
                let inside = damage.lsn >= size.start_of(segment.number);
                from = size.start_of(segment.number + u64::from(inside));
            }
            stretches.push(from..size.start_of(run.end() + 1));
        }
        stretches.retain(|stretch| !stretch.is_empty());
        stretches
    }

    pub(crate) fn damage_on<'a>(&'a self, line: &'a Line) -> impl Iterator<Item = (Segment, &'a Damage)> {
        let all = self.damage.iter().map(|(&segment, damage)| (segment, damage));
        all.filter(|&(segment, _)| line.route.segment(segment.number) == segment)
    }

    /// Why each backup that cannot be restored cannot.
    pub(crate) fn broken_backups(&self) -> BTreeMap<BackupId, String> {
        let sound: Vec<_> = self.lines.iter().map(|line| (line, self.sound(line))).collect();
        let problem = |backup: &BackupInfo| {
            let mut leading = sound.iter().filter(|(line, _)| line.route.leads_from(backup));
            let Some((line, _)) = leading.clone().next() else {
                return Some(format!("the history of timeline {} is not readable", backup.end_timeline));
            };
            if leading.any(|(_, stretches)| stretch_of(stretches, backup).is_some()) {
                let found =
                    self.verification.as_ref().filter(|last| last.broken_backups.contains(&backup.id));
                return found.map(|_| "the last `pgreel verify` found it damaged".into());
            }
            let mut needed = line.route.numbers(backup.start_lsn..backup.end_lsn);
            Some(match needed.find(|&number| !line.has(number)) {
                Some(number) => {
                    format!("it needs {}, which is missing", self.cluster.name_of(line.route.segment(number)))
                }
                None => "the WAL that it needs is damaged".into(),
            })
        };
        let sound = self.inventory.backups.iter().filter_map(|info| Some((info.id.clone(), problem(info)?)));
        let unreadable = self.inventory.unreadable.iter();
        sound.chain(unreadable.map(|(id, _)| (id.clone(), "its manifest is damaged".into()))).collect()
    }

    /// The WAL that is kept for a backup's sake, however old it is.
    pub(crate) fn needed_by(&self, backup: &BackupInfo) -> Range<Lsn> {
        let from = self.inventory.anchor_of(backup).map_or(backup.start_lsn, |anchor| anchor.start_lsn);
        from.min(backup.start_lsn)..backup.end_lsn
    }

    /// The runs of segments that should be on a line and are not. Each lies on one timeline.
    pub(crate) fn missing(&self, line: &Line) -> Vec<(Timeline, RangeInclusive<u64>)> {
        let (route, size) = (&line.route, self.cluster.segment_size());
        let backups = self.inventory.backups.iter().filter(|backup| route.leads_from(backup));
        let needed: Vec<_> = backups.map(|backup| route.numbers(self.needed_by(backup))).collect();
        let starts = needed.iter().chain(line.stored.first()).map(|run| *run.start());
        let Some(mut next) = starts.min() else { return Vec::new() };
        // A promotion proves that WAL was written up to the fork, even if nothing was archived after it.
        let fork = route.history.spans().last().map_or(0, |(_, span)| size.number_of(span.start));
        let mut holes = Vec::new();
        for run in line.stored.iter().chain([&(fork..=fork)]) {
            holes.push(next..*run.start());
            next = next.max(run.end() + 1);
        }

        let mut missing = Vec::new();
        for (timeline, share) in line.shares() {
            let continuous = self.horizon.on(timeline)..=u64::MAX - 1;
            let expected = merged(needed.iter().cloned().chain([continuous]).collect());
            for (hole, run) in holes.iter().flat_map(|hole| expected.iter().map(move |run| (hole, run))) {
                let first = hole.start.max(share.start).max(*run.start());
                let end = hole.end.min(share.end).min(run.end() + 1);
                missing.extend((first < end).then(|| (timeline, first..=end - 1)));
            }
        }
        missing
    }
}

impl Line {
    fn to(
        cluster: &Cluster,
        timeline: Timeline,
        inventory: &Inventory,
        runs: &[(Segment, u64)],
    ) -> Result<Option<Line>> {
        let is_outage = |error: &anyhow::Error| {
            error.downcast_ref::<pgreel_repo::Error>().is_some_and(|error| !error.is_loss())
        };
        let mut line = match Route::new(cluster, timeline) {
            Ok(route) => Line { route, stored: Vec::new() },
            Err(error) if is_outage(&error) => return Err(error),
            Err(_) => return Ok(None),
        };
        let mut stored = Vec::new();
        for (timeline, share) in line.shares() {
            for (first, last) in runs.iter().filter(|(first, _)| first.timeline == timeline) {
                let (first, end) = (first.number.max(share.start), (last + 1).min(share.end));
                stored.extend((first < end).then(|| first..=end - 1));
            }
        }
        match line.route.find_end(inventory) {
            Ok(last) => {
                let (route, tails) = (&line.route, inventory.tails.iter().map(|tail| tail.segment));
                let whole =
                    tails.filter(|&at| route.segment(at.number) == at && !route.is_cut_short(at.number));
                stored.extend(whole.map(|at| at.number).chain(last).map(|number| number..=number));
            }
            Err(error) if is_outage(&error) => return Err(error),
            // An unfinished segment that cannot be read extends nothing.
            Err(_) => {}
        }
        line.stored = merged(stored);
        Ok(Some(line))
    }

    pub(crate) fn timeline(&self) -> Timeline {
        self.route.history.timeline()
    }

    /// The numbers of the segments that are read from each timeline. One that holds a fork is the newer timeline's.
    pub(crate) fn shares(&self) -> impl Iterator<Item = (Timeline, Range<u64>)> {
        let size = self.route.cluster.segment_size();
        let spans = self.route.history.spans();
        spans.map(move |(timeline, span)| (timeline, size.number_of(span.start)..size.number_of(span.end)))
    }

    fn has(&self, number: u64) -> bool {
        contains(&self.stored, number)
    }
}

/// Which of a line's sound stretches holds all of a backup's own WAL.
pub(crate) fn stretch_of(stretches: &[Range<Lsn>], backup: &BackupInfo) -> Option<usize> {
    let index = stretches.partition_point(|stretch| stretch.start <= backup.start_lsn).checked_sub(1)?;
    (backup.end_lsn <= stretches[index].end).then_some(index)
}

/// The same numbers in as few runs as possible, in order.
pub(crate) fn merged(mut runs: Vec<RangeInclusive<u64>>) -> Vec<RangeInclusive<u64>> {
    runs.sort_unstable_by_key(|run| *run.start());
    runs.dedup_by(|next, run| {
        let touches = *next.start() <= run.end().saturating_add(1);
        if touches {
            *run = *run.start()..=*run.end().max(next.end());
        }
        touches
    });
    runs
}

/// Whether one of these [`merged`] runs has the number.
pub(crate) fn contains(runs: &[RangeInclusive<u64>], number: u64) -> bool {
    runs.get(runs.partition_point(|run| *run.end() < number)).is_some_and(|run| run.contains(&number))
}
