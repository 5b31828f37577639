//! Which timeline is the cluster's present.
//!
//! After a failover or a recovery in place it is the newest, since the old primary had ended before. A restored copy
//! that archives begins a newer timeline too, but its original goes on. Only the times in the WAL tell the two apart.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::{ControlFlow, Range};

use jiff::{SignedDuration, Timestamp};
use pgreel_base::{Error, ErrorKind, Result, unless_lost};
use pgreel_repo::backup::{BackupInfo, BackupKind};
use pgreel_repo::notes::{self, Abandonment};
use pgreel_repo::wal::{Facts, Summary, WalEventKind};
use pgreel_wal::{Lsn, Timeline};
use serde::Serialize;

use crate::{ClusterHistory, TimelineWal, WalkEnd, instant, postgres_time, seals};

/// A former primary that is shut down this soon after a failover writes checkpoints, which prove no use.
const SHUTDOWN: SignedDuration = SignedDuration::from_mins(10);
/// A checkpoint's time is rounded down by up to this much.
const ROUNDING: SignedDuration = SignedDuration::from_secs(1);

/// A timeline that went on being written after a newer one began.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Rival {
    pub timeline: Timeline,
    pub last_write_time: Timestamp,
    pub newer_timeline: Timeline,
    /// When the newer timeline began, or else when `abandoned` was.
    pub newer_start_time: Timestamp,
    /// Which of the two was written after it had been abandoned, if that is why they compete.
    pub abandoned: Option<Timeline>,
    /// The WAL that bears those two times. Without it, the timelines would no longer be seen to compete.
    #[serde(skip)]
    pub evidence: Vec<Range<Lsn>>,
}

impl fmt::Display for Rival {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (written, since) = (postgres_time(self.last_write_time), postgres_time(self.newer_start_time));
        match self.abandoned {
            Some(timeline) => write!(
                f,
                "Timeline {timeline} was written at {written}, after it had been abandoned at {since}."
            ),
            None => write!(
                f,
                "Timeline {} was still written at {written}, after timeline {} had begun at {since}.",
                self.timeline, self.newer_timeline
            ),
        }
    }
}

/// Either a stray server still runs, or the wrong timeline was abandoned.
pub struct Revival {
    abandoned: Timestamp,
    written: Timestamp,
    evidence: Option<Range<Lsn>>,
}

/// The latest signs of life in some WAL.
#[derive(Default)]
struct Activity {
    /// Of a transaction or a restore point.
    work: Option<Timestamp>,
    checkpoint: Option<Timestamp>,
    /// The segment that shows the work.
    source: Option<Range<Lsn>>,
}

impl Activity {
    fn add(&mut self, facts: &Facts) {
        self.work = self.work.max(facts.outcomes.as_ref().map(|all| instant(*all.times.end())));
        for event in &facts.events {
            match event.what {
                WalEventKind::RestorePoint { time, .. } => self.work = self.work.max(Some(instant(time))),
                WalEventKind::Checkpoint { time, .. } => {
                    self.checkpoint = self.checkpoint.max(Some(instant(time)))
                }
                _ => {}
            }
        }
    }

    fn after(&self, time: Timestamp) -> Option<Timestamp> {
        let work = self.work.filter(|work| *work > time);
        work.max(self.checkpoint.filter(|checkpoint| checkpoint.duration_since(time) > SHUTDOWN))
    }
}

impl ClusterHistory {
    /// The newest timeline that has WAL and is not abandoned.
    pub fn newest_timeline(&self) -> Option<Timeline> {
        self.inventory.timelines().difference(&self.inventory.abandoned).last().copied()
    }

    /// The timelines that compete with the newest, oldest first.
    pub fn rivals(&self) -> Result<Vec<Rival>> {
        let Some(newest) = self.newest_timeline().and_then(|timeline| self.wal(timeline)) else {
            return Ok(Vec::new());
        };
        let mut rivals = Vec::new();
        for timeline in self.inventory.timelines().difference(&self.inventory.abandoned) {
            if let Some(older) = self.wal(*timeline).filter(|_| *timeline < newest.timeline()) {
                rivals.extend(self.rivalry(older, newest)?);
            }
        }
        let mut unmarked = self.inventory.timelines();
        unmarked.retain(|it| !self.inventory.abandoned.contains(it) && !self.revived.contains_key(it));
        for ((&revived, revival), &other) in self.revived.iter().zip(unmarked.last().into_iter().cycle()) {
            rivals.retain(|rival| rival.timeline != revived.min(other));
            rivals.push(Rival {
                timeline: revived.min(other),
                last_write_time: revival.written,
                newer_timeline: revived.max(other),
                newer_start_time: revival.abandoned,
                abandoned: Some(revived),
                evidence: Vec::from_iter(revival.evidence.clone()),
            });
        }
        rivals.sort_by_key(|rival| rival.timeline);
        Ok(rivals)
    }

    /// Takes back the mark of each abandoned timeline on which a server has worked since.
    pub(crate) fn find_revivals(&mut self) -> Result<()> {
        for wal in self.timelines.iter().filter(|wal| self.inventory.abandoned.contains(&wal.timeline())) {
            let mark: Option<Abandonment> = notes::readable(&self.cluster, &wal.timeline().to_string())?;
            let Activity { work, source: evidence, .. } = wal.activity_from(wal.fork())?;
            if let Some((Abandonment { time: abandoned }, written)) = mark.zip(work)
                && written > abandoned
            {
                self.revived.insert(wal.timeline(), Revival { abandoned, written, evidence });
            }
        }
        if !self.revived.is_empty() {
            let inventory = &mut self.inventory;
            inventory.abandoned.retain(|timeline| !self.revived.contains_key(timeline));
            crate::inventory::sort_backups(&self.cluster, &mut inventory.backups, &inventory.abandoned)?;
        }
        Ok(())
    }

    /// The timelines that may be the cluster's present: the newest and its rivals.
    pub fn live_timelines(&self) -> Result<BTreeSet<Timeline>> {
        let rivals = self.rivals()?.into_iter().map(|rival| rival.timeline);
        Ok(rivals.chain(self.revived.keys().copied()).chain(self.newest_timeline()).collect())
    }

    /// The timeline that was asked for, or else the latest. Fails if that would be a guess.
    pub fn choose_timeline(&self, wanted: Option<Timeline>) -> Result<&TimelineWal> {
        let known = self.inventory.timelines();
        let unreachable = |message: String| Error::new(ErrorKind::Unreachable, message);
        let timeline = match wanted {
            Some(timeline) if known.contains(&timeline) || self.wal(timeline).is_some() => timeline,
            Some(timeline) => {
                let list = known.iter().map(Timeline::to_string).collect::<Vec<_>>().join(", ");
                return Err(unreachable(format!(
                    "the archive has no WAL of timeline {timeline}, only of {list}"
                )));
            }
            None => {
                ensure_unrivalled(&self.rivals()?)?;
                self.newest_timeline().ok_or_else(|| unreachable("no WAL is archived yet".into()))?
            }
        };
        self.wal(timeline).ok_or_else(|| {
            let error = TimelineWal::new(&self.cluster, timeline).err();
            let error = error.unwrap_or_else(|| {
                unreachable(format!("the history of timeline {timeline} has only just been archived"))
            });
            if wanted.is_none() { error.with_detail("--timeline chooses an older one.") } else { error }
        })
    }

    /// The backup that `latest` names: the newest that leads to the timeline, whether it is sound or not.
    pub fn latest_backup(&self, wanted: Option<Timeline>) -> Result<&BackupInfo> {
        let none = |message: String| Error::new(ErrorKind::Unreachable, message);
        if self.inventory.backups.is_empty() {
            return Err(none("there is no backup yet".into()).with_hint("`pgreel backup` takes one."));
        }
        let wal = self.choose_timeline(wanted).map_err(|error| match error.kind() {
            ErrorKind::Ambiguous => {
                error.with_hint("name the backup by its id, which `pgreel status` lists.")
            }
            _ => error,
        })?;
        let latest = self.inventory.backups.iter().rfind(|info| wal.leads_from(info));
        let latest = latest.ok_or_else(|| none(format!("no backup leads to timeline {}", wal.timeline())))?;
        match self.inventory.unreadable.iter().find(|(id, _)| !id.began_before(&latest.id)) {
            Some((_, damage)) => Err(damage.clone().while_doing("cannot tell which backup is the latest")),
            None => Ok(latest),
        }
    }

    fn rivalry(&self, older: &TimelineWal, newest: &TimelineWal) -> Result<Option<Rival>> {
        let timeline = older.timeline();
        let Some((newer_timeline, span)) = newest.history.spans().find(|(ancestor, _)| *ancestor > timeline)
        else {
            return Ok(None);
        };
        let parted = newest.history.span(timeline).map_or(older.fork(), |shared| shared.end);
        let mut activity = older.activity_from(parted)?;
        let taken_there = self.inventory.backups.iter().filter(|backup| {
            backup.end_timeline == timeline
                && backup.start_lsn > parted
                && backup.kind != BackupKind::Synthetic
        });
        // A backup shows that the server was in use. Its own time may be another host's, so the WAL must bear it out.
        if let Some(backup) = taken_there.max_by_key(|backup| backup.end_lsn) {
            activity.work = activity.work.max(self.logged_time_of(backup)?.min(Some(backup.time)));
        }
        if activity.work.or(activity.checkpoint).is_none() {
            return Ok(None);
        }
        let Some((newer_start_time, start)) = newest.first_time_from(span.start, activity.work)? else {
            return Ok(None);
        };
        let evidence = activity.source.take().into_iter().chain([start]).collect();
        let rival = |last_write_time| Rival {
            timeline,
            last_write_time,
            newer_timeline,
            newer_start_time,
            abandoned: None,
            evidence,
        };
        Ok(activity.after(newer_start_time).map(rival))
    }
}

pub(crate) fn ensure_unrivalled(rivals: &[Rival]) -> Result<()> {
    let Some(first) = rivals.first() else { return Ok(()) };
    let message = format!(
        "timelines {} and {} compete, so there is no telling which is the cluster's present",
        first.timeline, first.newer_timeline
    );
    let error = rivals
        .iter()
        .fold(Error::new(ErrorKind::Ambiguous, message), |error, rival| error.with_detail(rival.to_string()));
    Err(error.with_hint("did a restored copy archive beside its original? Choose one with --timeline N. `pgreel timeline abandon N` marks the stray for good."))
}

impl TimelineWal {
    /// The latest time at the end of the stored WAL. A checkpoint's is rounded down, so it looks back to a transaction.
    pub fn last_time(&self) -> Result<Option<Timestamp>> {
        let mut latest = None;
        for number in self.stored.iter().rev().flat_map(|run| run.clone().rev()) {
            let Some(Summary { facts, .. }) = unless_lost(self.summary(number))?.flatten() else { continue };
            latest = latest.max(facts.latest_time());
            if facts.outcomes.is_some() {
                break;
            }
        }
        Ok(latest.map(instant))
    }

    /// The latest signs of life from `lsn` on. It reads backwards, as far as the last transaction.
    fn activity_from(&self, lsn: Lsn) -> Result<Activity> {
        let (size, mut activity) = (self.cluster.segment_size(), Activity::default());
        let numbers = self.stored.iter().rev().flat_map(|run| run.clone().rev());
        for number in numbers.take_while(|&number| number >= size.number_of(lsn)) {
            let Some(summary) = unless_lost(self.summary(number))?.flatten() else { continue };
            match summary.facts.last {
                Some((last, _)) if last < lsn => {}
                Some((_, end)) if size.start_of(number) < lsn => {
                    unless_lost(self.facts_in(lsn..end))?.inspect(|facts| activity.add(facts));
                }
                _ => activity.add(&summary.facts),
            }
            if activity.work.is_some() {
                activity.source = Some(size.start_of(number)..size.start_of(number + 1));
                break;
            }
        }
        Ok(activity)
    }

    /// Whether any transaction ended on this timeline from `lsn` on.
    pub fn has_work_from(&self, lsn: Lsn) -> Result<bool> {
        let (size, last) = (self.cluster.segment_size(), self.last().unwrap_or(0));
        for number in (size.number_of(lsn)..=last).rev().filter(|number| self.stored.contains(number)) {
            let Some(Summary { facts, .. }) = unless_lost(self.summary(number))?.flatten() else { continue };
            let Some((_, end)) = facts.last.filter(|&(last, _)| last >= lsn && facts.outcomes.is_some())
            else {
                continue;
            };
            if size.start_of(number) >= lsn
                || unless_lost(self.facts_in(lsn..end))?.is_none_or(|own| own.outcomes.is_some())
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// A time by which the WAL from `lsn` on had begun, as early as its stored part shows. It is made exact only as far
    /// as it takes to compare it with `other`. With it comes the WAL that shows it.
    ///
    /// A seal is written before its server starts, so its time counts only as long as no other follows.
    pub(crate) fn first_time_from(
        &self,
        lsn: Lsn,
        other: Option<Timestamp>,
    ) -> Result<Option<(Timestamp, Range<Lsn>)>> {
        let size = self.cluster.segment_size();
        let history_file = unless_lost(self.cluster.history_file(self.timeline()))?.flatten();
        let seal =
            history_file.is_some_and(|it| seals::is_sealed_at(&it, lsn)).then(|| size.record_start(lsn));
        let (first, mut sealed) = (size.number_of(lsn), None);
        for run in self.stored.overlapping(&(first..u64::MAX)) {
            let walked = self.walk(run.start.max(first)..=run.end - 1, |stretch| {
                let Some((_, end)) = stretch.facts.last.filter(|&(last, _)| last >= lsn) else {
                    return Ok(ControlFlow::Continue(()));
                };
                let mut own = stretch.facts.events.iter().filter(|event| event.lsn >= lsn);
                let logged = own.find_map(|event| match event.what {
                    WalEventKind::Promotion { time, .. } | WalEventKind::RestorePoint { time, .. } => {
                        Some(instant(time))
                    }
                    WalEventKind::Checkpoint { time, .. } if Some(event.lsn) == seal => {
                        sealed = Some((instant(time), stretch.from..end));
                        None
                    }
                    WalEventKind::Checkpoint { time, .. } => instant(time).checked_add(ROUNDING).ok(),
                    _ => None,
                });
                let is_close =
                    |time: Timestamp| other.is_some_and(|other| time.duration_since(other).abs() <= ROUNDING);
                let outcomes = match &stretch.facts.outcomes {
                    Some(_) if stretch.from < lsn && (seal.is_some() || logged.is_none_or(is_close)) => {
                        unless_lost(self.facts_in(lsn..end))?.and_then(|facts| facts.outcomes)
                    }
                    outcomes => outcomes.clone().filter(|_| stretch.from >= lsn),
                };
                let earliest =
                    logged.into_iter().chain(outcomes.map(|all| instant(*all.times.start()))).min();
                Ok(earliest
                    .map_or(ControlFlow::Continue(()), |time| ControlFlow::Break((time, stretch.from..end))))
            })?;
            if let WalkEnd::Stopped(found) = walked {
                return Ok(Some(found));
            }
        }
        Ok(sealed)
    }
}
