//! What recovery from one backup would meet on its way to the target.

use std::ops::ControlFlow;
use std::path::PathBuf;

use anyhow::Result;
use pgreel_repo::backup::BackupInfo;
use pgreel_repo::wal::{Event, Happening};
use pgreel_wal::{Lsn, Timestamp};

use super::target::{Stop, Target};
use crate::Route;
use crate::route::WalkEnd;

/// A checkpoint at which native replay can hand over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Checkpoint {
    pub redo: Lsn,
    pub lsn: Lsn,
    pub end: Lsn,
}

#[derive(Debug, Default)]
pub struct Survey {
    pub(super) stop: Option<Stop>,
    /// Why the WAL cannot be followed further, if more of it exists.
    pub obstacle: Option<String>,
    /// The end of the last record that can be reached.
    pub reached: Lsn,
    /// An LSN target, and whether it is exclusive, that stops recovery there.
    pub(super) last_stop: (Lsn, bool),
    pub(super) last_commit: Option<Timestamp>,
    /// Those that begin after the backup's end and are logged before the stop, in order.
    pub checkpoints: Vec<Checkpoint>,
    /// Native replay must hand over before this position, for this reason.
    pub unsupported: Option<(Lsn, String)>,
    /// The highest value that each of the five `max_*` settings takes.
    pub(super) limits: [u32; 5],
    /// Where each tablespace is created, and its path on the server that did so.
    pub tablespaces: Vec<(Lsn, PathBuf)>,
    /// Whether one is created inside the data directory.
    pub(super) has_in_place_tablespace: bool,
}

impl Survey {
    /// Follows the WAL from a backup's start, at most to the segment numbered `last`.
    pub fn take(
        route: &Route,
        backup: &BackupInfo,
        target: &Target,
        exclusive: bool,
        last: u64,
    ) -> Result<Survey> {
        let (major, mut survey) = (route.cluster.identity().major, Survey::default());
        let first = route.cluster.segment_size().number_of(backup.start_lsn);
        let walked = route.walk(first..=last.max(first), |stretch| {
            let facts = stretch.facts;
            let stop = target.stop_in(&stretch, exclusive, route, backup)?;
            let in_reach = |event: &&Event| {
                event.lsn >= backup.start_lsn && stop.is_none_or(|stop| event.lsn < stop.replayed_to())
            };
            for event in facts.events.iter().filter(in_reach) {
                if let Happening::Parameters { wal_level_minimal: true, .. } = event.what {
                    (survey.reached, survey.last_stop) = (event.lsn, (event.lsn, true));
                    survey.obstacle =
                        Some(format!("from {} on, the server ran with wal_level = minimal", event.lsn));
                    return Ok(ControlFlow::Break(()));
                }
                survey.note(event, backup, stop);
            }
            if survey.unsupported.is_none()
                && let Some((rmgr, kind)) =
                    facts.kinds().find(|&(rmgr, kind)| !pgreel_redo::supports(major, rmgr, kind))
            {
                survey.unsupported = Some((
                    stretch.from,
                    format!("a {rmgr} record of kind {kind:#04X} is not replayed natively"),
                ));
            }
            if let Some((lsn, end)) = facts.last {
                (survey.reached, survey.last_stop) = (end, (lsn, false));
            }
            survey.last_commit = survey.last_commit.max(facts.outcomes.as_ref().map(|all| *all.times.end()));
            survey.stop = stop;
            Ok(if stop.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        })?;
        let name = |segment| route.cluster.name_of(segment);
        match walked {
            WalkEnd::Absent(segment) => {
                survey.obstacle = Some(format!("{} is missing from the archive", name(segment)))
            }
            WalkEnd::Damaged(segment, damage) => {
                survey.obstacle = Some(format!(
                    "{} is damaged: it has {} at {}",
                    name(segment),
                    damage.problem,
                    damage.lsn
                ));
            }
            WalkEnd::Stopped(()) | WalkEnd::Finished => {}
        }
        Ok(survey)
    }

    fn note(&mut self, event: &Event, backup: &BackupInfo, stop: Option<Stop>) {
        match &event.what {
            // PostgreSQL does not test the checkpoint that it starts from against the target.
            &Happening::Checkpoint { redo, .. }
                if redo >= backup.end_lsn && stop.is_none_or(|stop| event.lsn < stop.lsn) =>
            {
                self.checkpoints.push(Checkpoint { redo, lsn: event.lsn, end: event.end });
            }
            Happening::Parameters { limits, .. } => {
                self.limits = std::array::from_fn(|index| self.limits[index].max(limits[index]))
            }
            Happening::TablespaceCreated { path, .. } if path.is_empty() => {
                self.has_in_place_tablespace = true
            }
            Happening::TablespaceCreated { path, .. } => {
                self.tablespaces.push((event.lsn, super::path_of(path)))
            }
            _ => {}
        }
    }

    /// Everything before this position is replayed.
    pub fn replayed_to(&self) -> Lsn {
        self.stop.map_or(self.reached, Stop::replayed_to)
    }

    /// The end of the last record that recovery reads.
    pub(super) fn read_to(&self) -> Lsn {
        self.stop.map_or(self.reached, |stop| stop.end)
    }

    /// The last checkpoint that native replay can reach, as far as summaries tell.
    pub fn handover(&self) -> Option<Checkpoint> {
        let in_reach = |checkpoint: &&Checkpoint| {
            self.unsupported.as_ref().is_none_or(|(lsn, _)| checkpoint.redo <= *lsn)
        };
        self.checkpoints.iter().rfind(in_reach).copied()
    }

    /// Where to hand over instead of at `failed`, on the way to which the record at `lsn` turned out unsupported.
    pub fn handover_before(&self, lsn: Lsn, failed: Checkpoint) -> Option<Checkpoint> {
        self.checkpoints.iter().rfind(|checkpoint| checkpoint.redo <= lsn && **checkpoint < failed).copied()
    }

    /// Why the handover is not at the last checkpoint.
    pub fn why_early(&self) -> Option<String> {
        let early = self.unsupported.as_ref().filter(|_| self.handover().as_ref() != self.checkpoints.last());
        early.map(|(lsn, reason)| format!("{reason}, and one follows {lsn}"))
    }
}
