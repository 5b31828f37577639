//! Which WAL each timeline can be reached through, and from which backups, worked out from listings and notes.

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};

use jiff::SignedDuration;
use pgreel_base::{Error, Result, parallel, unless_lost};
use pgreel_repo::backup::{BackupId, BackupInfo};
use pgreel_repo::notes::{self, BrokenBackup, LAST, MinimalWal, Refutation, Verification};
use pgreel_repo::wal::Damage;
use pgreel_repo::{Cluster, Note};
use pgreel_wal::{Lsn, Segment, SegmentName, Timeline};
use rangemap::RangeSet;

use crate::branches::Revival;
use crate::{BackupProblem, Inventory, Obstacle, TimelineWal, WalkEnd, instant, wal_time};

/// Clocks that are in order differ by less.
pub(crate) const CLOCK_TOLERANCE: SignedDuration = SignedDuration::from_secs(60);

pub struct ClusterHistory {
    pub cluster: Cluster,
    pub inventory: Inventory,
    /// One for each timeline whose ancestry is known, oldest first.
    pub timelines: Vec<TimelineWal>,
    /// Timelines that have WAL or a backup, but no readable history file.
    pub without_history: Vec<Timeline>,
    /// Stored segments whose records break off, or that could not be read back.
    pub damage: BTreeMap<Segment, Damage>,
    /// Where a server began to run with `wal_level = minimal`.
    pub minimal_wal: BTreeMap<Segment, Lsn>,
    /// The backups that failed a check of their files.
    pub failed: BTreeMap<BackupId, BackupProblem>,
    /// The WAL that native replay must not be used on.
    pub divergences: Vec<notes::Divergence>,
    pub verification: Option<Verification>,
    /// Timelines that were written after they were abandoned. Their marks do not count.
    pub revived: BTreeMap<Timeline, Revival>,
}

impl ClusterHistory {
    pub fn take(cluster: &Cluster) -> Result<ClusterHistory> {
        let mut inventory = Inventory::take(cluster)?;
        let mut known = inventory.timelines();
        known.extend(&inventory.histories);
        let located = parallel::map(&known, cluster.repository().lookups(), |&timeline| {
            let Some(mut wal) = unless_lost(TimelineWal::new(cluster, timeline))? else { return Ok(None) };
            wal.locate(&inventory).map(|()| Some(wal))
        })?;
        let lacking = known.into_iter().zip(&located).filter(|(_, wal)| wal.is_none());
        let without_history = lacking.map(|(timeline, _)| timeline).collect();
        let mut timelines: Vec<TimelineWal> = located.into_iter().flatten().collect();
        // A server that crashed in its timeline's first segment leaves only a `.partial` file, which no listing shows.
        let listed = inventory.timelines();
        for wal in timelines.iter().filter(|wal| !listed.contains(&wal.timeline())) {
            if wal.has_work_from(wal.fork())? {
                inventory.only_unfinished.push(wal.timeline());
            }
        }

        let mut damage = segment_notes(cluster, &inventory, |lsn| Damage {
            lsn,
            problem: "damage whose record cannot be read".into(),
        })?;
        for wal in &mut timelines {
            // The copy may have been mended since, so a plan looks for itself.
            for segment in damage.keys() {
                if wal.passes(*segment) {
                    wal.doubt(segment.number);
                }
            }
        }
        damage.extend(timelines.iter().flat_map(TimelineWal::damaged_tails));
        let minimal_wal = segment_notes(cluster, &inventory, |lsn| MinimalWal { lsn })?;
        let verification = notes::readable(cluster, LAST)?;
        let mut history = ClusterHistory {
            cluster: cluster.clone(),
            failed: failed_backups(cluster, &inventory, verification.as_ref())?,
            inventory,
            timelines,
            without_history,
            damage,
            minimal_wal: minimal_wal.into_iter().map(|(segment, note)| (segment, note.lsn)).collect(),
            divergences: notes::Divergence::read_all(cluster)?,
            verification,
            revived: BTreeMap::new(),
        };
        history.find_revivals()?;
        history.correct_backup_times()?;
        Ok(history)
    }

    pub fn wal(&self, timeline: Timeline) -> Option<&TimelineWal> {
        self.timelines.iter().find(|wal| wal.timeline() == timeline)
    }

    /// A stored time can come from a host whose clock was ahead. Where it lies after the present, or after that of a
    /// later backup, the WAL at the backup's end says when that was.
    fn correct_backup_times(&mut self) -> Result<()> {
        let (now, mut backups) =
            (self.cluster.repository().now(), std::mem::take(&mut self.inventory.backups));
        for index in (0..backups.len()).rev() {
            let (backup, later) = (&backups[index], backups.get(index + 1));
            let same_line =
                later.filter(|later| self.wal(later.end_timeline).is_some_and(|wal| wal.leads_from(backup)));
            let limit = same_line.map_or(now, |later| later.time.min(now));
            let mut time = instant(wal_time(backup.time));
            if time.duration_since(limit) > CLOCK_TOLERANCE {
                time = time.min(self.logged_time_of(backup)?.unwrap_or(time));
            }
            backups[index].time = time;
        }
        self.inventory.backups = backups;
        Ok(())
    }

    /// The latest time in the segments that hold a backup's own WAL, unless those are lost.
    pub(crate) fn logged_time_of(&self, backup: &BackupInfo) -> Result<Option<jiff::Timestamp>> {
        for wal in self.timelines.iter().filter(|wal| wal.leads_from(backup)) {
            let summaries = wal
                .numbers(backup.start_lsn..backup.end_lsn)
                .map(|number| Ok(unless_lost(self.cluster.summary(wal.segment(number)))?.flatten()));
            if let Some(all) = summaries.collect::<Result<Option<Vec<_>>>>()? {
                return Ok(all.iter().filter_map(|summary| summary.facts.latest_time()).max().map(instant));
            }
        }
        Ok(None)
    }

    /// What is known to stop recovery inside stored segments of this timeline, in order. Each has the bytes that it spoils.
    pub fn obstacles_on(&self, wal: &TimelineWal) -> Vec<(Range<Lsn>, Obstacle)> {
        let size = self.cluster.segment_size();
        let mut obstacles = Vec::new();
        for (&segment, damage) in self.damage.iter().filter(|(segment, _)| wal.passes(**segment)) {
            // A record that came in from the segment before spoils nothing that begins in this one.
            let inside = damage.lsn >= size.start_of(segment.number);
            let end = size.start_of(segment.number + u64::from(inside)).max(Lsn(damage.lsn.0 + 1));
            obstacles.push((damage.lsn..end, Obstacle::Damaged(segment.name(size), damage.clone())));
        }
        for (_, &lsn) in self.minimal_wal.iter().filter(|(segment, _)| wal.passes(**segment)) {
            obstacles.push((lsn..Lsn(lsn.0 + 1), Obstacle::MinimalWal(lsn)));
        }
        obstacles.sort_by_key(|(spoilt, _)| spoilt.start);
        obstacles
    }

    /// The stretches of a timeline's WAL that recovery can read from end to end.
    pub fn sound(&self, wal: &TimelineWal) -> RangeSet<Lsn> {
        let size = self.cluster.segment_size();
        let mut sound: RangeSet<Lsn> =
            wal.stored.iter().map(|run| size.start_of(run.start)..size.start_of(run.end)).collect();
        self.obstacles_on(wal).into_iter().for_each(|(spoilt, _)| sound.remove(spoilt));
        sound
    }

    /// Why each backup that cannot be restored cannot.
    pub fn broken_backups(&self) -> BTreeMap<BackupId, BackupProblem> {
        let obstacles: Vec<_> = self.timelines.iter().map(|wal| (wal, self.obstacles_on(wal))).collect();
        let problem = |backup: &BackupInfo| {
            let mut first = None;
            for (wal, obstacles) in obstacles.iter().filter(|(wal, _)| wal.leads_from(backup)) {
                let numbers = wal.numbers(backup.start_lsn..backup.end_lsn);
                let missing = wal.stored.gaps(&(*numbers.start()..numbers.end() + 1)).next();
                let inside = obstacles
                    .iter()
                    .find(|(spoilt, _)| spoilt.start < backup.end_lsn && backup.start_lsn < spoilt.end);
                match missing
                    .map(|gap| Obstacle::Missing(wal.name(gap.start)))
                    .or(inside.map(|(_, it)| it.clone()))
                {
                    Some(obstacle) => first.get_or_insert(obstacle),
                    None => return self.failed.get(&backup.id).cloned(),
                };
            }
            Some(first.map_or(BackupProblem::NoHistory(backup.end_timeline), BackupProblem::Wal))
        };
        let readable =
            self.inventory.backups.iter().filter_map(|info| Some((info.id.clone(), problem(info)?)));
        let unreadable = self.inventory.unreadable.iter();
        readable.chain(unreadable.map(|(id, _)| (id.clone(), BackupProblem::UnreadableManifest))).collect()
    }

    /// A closer look at a backup's own WAL than listings give. It reads each segment's head, as a plan would, and finds
    /// an object that is cut short.
    pub fn probe_wal(&self, backup: &BackupInfo) -> Result<Option<BackupProblem>> {
        let mut first = None;
        for wal in self.timelines.iter().filter(|wal| wal.leads_from(backup)) {
            match self.obstacle_within(wal, backup.start_lsn..backup.end_lsn)? {
                Some(obstacle) => first.get_or_insert(obstacle),
                None => return Ok(None),
            };
        }
        Ok(Some(first.map_or(BackupProblem::NoHistory(backup.end_timeline), BackupProblem::Wal)))
    }

    fn obstacle_within(&self, wal: &TimelineWal, bytes: Range<Lsn>) -> Result<Option<Obstacle>> {
        let (numbers, segments) = (wal.numbers(bytes.clone()), &self.inventory.segments);
        let listed = numbers.clone().filter_map(|number| {
            segments
                .binary_search_by_key(&wal.segment(number), |archived| archived.segment)
                .ok()
                .map(|index| &segments[index])
        });
        let cut_short = parallel::map(listed, self.cluster.repository().lookups(), |archived| {
            let is_whole = unless_lost(self.cluster.check_segment_head(archived))?.is_some();
            Ok::<_, Error>((!is_whole).then_some(archived.segment.number))
        })?;
        if let Some(number) = cut_short.into_iter().flatten().next() {
            let damage = Damage::unreadable(self.cluster.segment_size().start_of(number));
            return Ok(Some(Obstacle::Damaged(wal.name(number), damage)));
        }
        Ok(match wal.walk(numbers, |_| Ok(ControlFlow::<()>::Continue(())))? {
            WalkEnd::Blocked(Obstacle::Damaged(_, damage)) if damage.lsn >= bytes.end => None,
            WalkEnd::Blocked(obstacle) => Some(obstacle),
            WalkEnd::Finished | WalkEnd::Stopped(()) => None,
        })
    }

    /// Whether `expire` has given up the WAL that follows a backup's own.
    pub fn has_expired_wal_after(&self, backup: &BackupInfo) -> bool {
        self.inventory.horizon.has_passed(self.segment_after(backup))
    }

    pub fn segment_after(&self, backup: &BackupInfo) -> Segment {
        Segment {
            timeline: backup.end_timeline,
            number: self.cluster.segment_size().number_of(backup.end_lsn) + 1,
        }
    }

    /// The WAL that is kept for a backup's sake, however old it is.
    pub fn needed_by(&self, backup: &BackupInfo) -> Range<Lsn> {
        let from = self.inventory.anchor_of(backup).map_or(backup.start_lsn, |anchor| anchor.start_lsn);
        from.min(backup.start_lsn)..backup.end_lsn
    }

    /// The runs of segments that should be on the way to a timeline and are not. Each lies on one timeline.
    pub fn missing(&self, wal: &TimelineWal) -> Vec<(Timeline, Range<u64>)> {
        let backups = self.inventory.backups.iter().filter(|backup| wal.leads_from(backup));
        let needed = backups.map(|backup| wal.numbers(self.needed_by(backup)));
        let needed: RangeSet<u64> = needed.map(|run| *run.start()..run.end() + 1).collect();
        let Some(first) = needed.first().into_iter().chain(wal.stored.first()).map(|run| run.start).min()
        else {
            return Vec::new();
        };
        // A promotion proves that WAL was written up to the fork, even if nothing was archived after it.
        let end = self.cluster.segment_size().number_of(wal.fork()).max(wal.last().unwrap_or(0));
        let mut missing = Vec::new();
        for (timeline, share) in wal.shares() {
            let mut expected = needed.clone();
            expected.insert(self.inventory.horizon.on(timeline)..u64::MAX);
            for run in expected {
                let within = run.start.max(share.start).max(first)..run.end.min(share.end).min(end);
                if !within.is_empty() {
                    missing.extend(wal.stored.gaps(&within).map(|gap| (timeline, gap)));
                }
            }
        }
        missing
    }
}

/// The notes that are named after a stored segment. One that cannot be read counts from the segment's start.
fn segment_notes<N: Note + Send>(
    cluster: &Cluster,
    inventory: &Inventory,
    unreadable: impl Fn(Lsn) -> N + Sync,
) -> Result<BTreeMap<Segment, N>> {
    let size = cluster.segment_size();
    let marked = cluster.list_notes::<N>()?.into_iter().filter_map(|note| {
        let segment = SegmentName::parse(&note.name)?.segment(size)?;
        inventory.has(segment).then_some((segment, note.name))
    });
    let notes = parallel::map(marked, cluster.repository().lookups(), |(segment, name)| {
        let note = notes::readable(cluster, &name)?;
        Ok::<_, Error>((segment, note.unwrap_or_else(|| unreadable(size.start_of(segment.number)))))
    })?;
    Ok(notes.into_iter().collect())
}

fn failed_backups(
    cluster: &Cluster,
    inventory: &Inventory,
    verification: Option<&Verification>,
) -> Result<BTreeMap<BackupId, BackupProblem>> {
    let mut failed = BTreeMap::new();
    for id in verification.iter().flat_map(|last| &last.broken_backups) {
        failed.insert(
            id.clone(),
            BackupProblem::Damaged("it was found damaged by the last `pgreel verify`".into()),
        );
    }
    for id in notes::backups_with::<BrokenBackup>(cluster)? {
        let note: Option<BrokenBackup> = notes::readable(cluster, id.as_str())?;
        failed.insert(
            id,
            BackupProblem::Damaged(note.map_or("it was found damaged".into(), |note| note.problem)),
        );
    }
    let refuted = notes::backups_with::<Refutation>(cluster)?;
    for backup in inventory.backups.iter().filter(|_| !refuted.is_empty()) {
        let mut unproven = inventory.lineage(backup).take_while(|info| !inventory.is_trusted(info));
        if let Some(source) = unproven.find_map(|info| info.parent.as_ref().filter(|id| refuted.contains(id)))
        {
            failed.insert(backup.id.clone(), BackupProblem::MadeFromRefuted(source.clone()));
        }
    }
    for id in refuted {
        let note: Option<Refutation> = notes::readable(cluster, id.as_str())?;
        failed.insert(id, BackupProblem::Refuted(note.map_or("they differ".into(), |note| note.problem)));
    }
    failed.retain(|id, _| inventory.backup(id).is_some());
    Ok(failed)
}
