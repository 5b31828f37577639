//! Targets that could mean two states of the database. PostgreSQL would take one of them without a word.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use pgreel_base::{Error, ErrorKind, Result};
use pgreel_datadir::Encoding;
use pgreel_repo::wal::{Outcomes, WalEventKind};
use pgreel_wal::typed::xact::{self, Outcome};
use pgreel_wal::{Lsn, Timestamp};

use super::{Goal, Plan, Target};
use crate::cluster::CLOCK_TOLERANCE;
use crate::{ClusterHistory, TimelineWal, WalkEnd, instant, postgres_time, wal_time};

const MOST_LISTED: usize = 10;

impl Plan {
    pub(super) fn ensure_unambiguous(&self, history: &ClusterHistory, goal: &Goal) -> Result<()> {
        if goal.timeline.is_none() {
            self.ensure_one_branch(history, &goal.target)?;
        }
        match &goal.target {
            Target::Time(time) => self.ensure_time_ran_forwards(wal_time(*time)),
            Target::Name(name) if self.survey.stop.is_some() => self.ensure_one_point(history, goal, name),
            _ => Ok(()),
        }
    }

    /// A script makes a restore point of the same name each time that it runs.
    fn ensure_one_point(&self, history: &ClusterHistory, goal: &Goal, wanted: &str) -> Result<()> {
        let (mut points, mut to) = (BTreeSet::new(), self.wal.last().unwrap_or(0));
        let backups = history.inventory.backups.iter().rev().filter(|backup| self.wal.leads_from(backup));
        for backup in backups.filter(|backup| goal.backup.as_ref().is_none_or(|id| *id == backup.id)) {
            let from = self.wal.cluster.segment_size().number_of(backup.start_lsn);
            self.wal.walk(from..=to, |stretch| {
                for event in stretch.facts.events.iter().filter(|event| event.lsn >= backup.start_lsn) {
                    if let WalEventKind::RestorePoint { name, time } = &event.what
                        && Encoding::any_spells(name, wanted)
                    {
                        points.insert((event.lsn, *time));
                    }
                }
                Ok(ControlFlow::<()>::Continue(()))
            })?;
            to = to.min(from);
        }
        if points.len() < 2 {
            return Ok(());
        }
        let message = format!("{} restore points have the name {wanted:?}", points.len());
        let error = Error::new(ErrorKind::Ambiguous, message)
            .with_detail(if points.len() > MOST_LISTED { "The last of them are:" } else { "They are:" })
            .with_hint("give the position of one with --lsn.");
        let last = points.iter().skip(points.len().saturating_sub(MOST_LISTED));
        let lines = last.map(|&(lsn, time)| format!("{lsn}, made at {}", postgres_time(instant(time))));
        Err(lines.fold(error, Error::with_detail))
    }

    /// After a recovery to an earlier point, the old timeline has times and transaction ids that the new one has too.
    fn ensure_one_branch(&self, history: &ClusterHistory, target: &Target) -> Result<()> {
        let chosen = self.wal.timeline();
        for (timeline, shared) in self.wal.history.spans() {
            let is_left =
                shared.end <= self.survey.replayed_to() && !history.inventory.abandoned.contains(&timeline);
            let Some(left) = history.wal(timeline).filter(|_| is_left && timeline != chosen) else {
                continue;
            };
            let evidence = match *target {
                Target::Time(time) => {
                    let first = left.find_commit(shared.end, |_| true, |_| true)?;
                    let had_begun = || {
                        let begun = self.wal.first_time_from(shared.end, Some(time))?;
                        Ok::<_, Error>(begun.is_some_and(|(begun, _)| begun <= time))
                    };
                    match first {
                        Some((_, committed)) if committed <= wal_time(time) && !had_begun()? => format!(
                            "At that time the server was on timeline {timeline}, and had commits that timeline {chosen} lacks."
                        ),
                        _ => continue,
                    }
                }
                Target::Xid(xid) => {
                    match left.find_commit(shared.end, |all| all.xids.contains(&xid), |it| it.xid == xid)? {
                        Some((_, time)) => {
                            format!(
                                "Timeline {timeline} has a transaction of that number too, committed at {}.",
                                postgres_time(instant(time))
                            )
                        }
                        None => continue,
                    }
                }
                _ => return Ok(()),
            };
            return Err(Error::new(
                ErrorKind::Ambiguous,
                format!("{target} differs between timelines {timeline} and {chosen}"),
            )
            .with_detail(evidence)
            .with_hint(format!("give --timeline {timeline} or --timeline {chosen}.")));
        }
        Ok(())
    }

    /// Recovery ends at the first commit after the time. If the server's clock was ahead there, wanted ones follow.
    fn ensure_time_ran_forwards(&self, limit: Timestamp) -> Result<()> {
        let is_far_after =
            |later: Timestamp, time| instant(later).duration_since(instant(time)) > CLOCK_TOLERANCE;
        let Some(stop) = self.survey.stop else { return Ok(()) };
        if !self.survey.last_commit.is_some_and(|last| is_far_after(last, limit)) {
            return Ok(());
        }
        let mut latest = limit;
        let went_back = |outcome: &Outcome| {
            latest = latest.max(outcome.time);
            outcome.time <= limit && is_far_after(latest, outcome.time)
        };
        let Some((lsn, time)) = self.wal.find_commit(
            stop.lsn,
            |all| *all.times.start() <= limit || *all.times.end() == self.survey.last_commit.unwrap_or(limit),
            went_back,
        )?
        else {
            return Ok(());
        };
        let wanted = postgres_time(instant(limit));
        Err(Error::new(
            ErrorKind::Ambiguous,
            format!("the server's clock was set back, and passed {wanted} twice"),
        )
        .with_detail(format!(
            "The commit at {} bears a later time. The commit at {lsn} comes after it, and bears {}.",
            stop.lsn,
            postgres_time(instant(time))
        ))
        .with_hint(
            "give --lsn or --xid. `pgreel wal dump` shows each commit with its position and its time.",
        ))
    }
}

impl TimelineWal {
    /// The position and time of the first commit from `from` on that is wanted. It decodes only stretches that may hold one.
    fn find_commit(
        &self,
        from: Lsn,
        may_hold: impl Fn(&Outcomes) -> bool,
        mut is_wanted: impl FnMut(&Outcome) -> bool,
    ) -> Result<Option<(Lsn, Timestamp)>> {
        let (major, first) = (self.cluster.identity().major, self.cluster.segment_size().number_of(from));
        let walked = self.walk(first..=self.last().unwrap_or(0), |stretch| {
            let (Some((last, end)), Some(all)) = (stretch.facts.last, &stretch.facts.outcomes) else {
                return Ok(ControlFlow::Continue(()));
            };
            if last < from || !may_hold(all) {
                return Ok(ControlFlow::Continue(()));
            }
            let found = self.find_record(from.max(stretch.from)..end, |record| {
                let outcome = xact::parse(record, major).ok()??;
                (outcome.committed && is_wanted(&outcome)).then(|| (record.lsn(), outcome.time))
            });
            // Damage in WAL that the plan does not need must not stop it.
            Ok(pgreel_base::unless_lost(found)?
                .flatten()
                .map_or(ControlFlow::Continue(()), ControlFlow::Break))
        })?;
        Ok(if let WalkEnd::Stopped(found) = walked { Some(found) } else { None })
    }
}
