//! What recovery from one backup would meet on its way to the target.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::ops::{ControlFlow, Range};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use pgreel_base::{Result, unless_lost};
use pgreel_repo::backup::BackupInfo;
use pgreel_repo::wal::{Event, Facts, WalEventKind};
use pgreel_wal::{Lsn, Timestamp};

use super::drops::Drops;
use super::target::{Stop, Target};
use crate::WalkEnd;
use crate::{Obstacle, TimelineWal};

/// A checkpoint at which native replay can hand over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Checkpoint {
    pub redo: Lsn,
    pub lsn: Lsn,
    pub end: Lsn,
}

#[derive(Clone, Debug, Default)]
pub struct Survey {
    pub stop: Option<Stop>,
    /// Why the WAL cannot be followed further, if more of it exists.
    pub obstacle: Option<Obstacle>,
    /// The end of the last record that can be reached.
    pub reached: Lsn,
    /// An LSN target, and whether it is exclusive, that stops recovery there.
    pub(super) last_stop: (Lsn, bool),
    pub(super) last_commit: Option<Timestamp>,
    /// The latest time that any reachable record bears.
    pub(super) latest_time: Option<Timestamp>,
    /// Where to stop instead of at the target, so that a drop which is left out has no effect.
    pub(super) before_drop: Option<Lsn>,
    pub(super) drops: Drops,
    /// Those that begin after the backup's end and are logged before the stop, in order.
    pub checkpoints: Vec<Checkpoint>,
    /// Native replay must hand over before this position, for this reason.
    pub unsupported: Option<(Lsn, String)>,
    /// The highest value that each of the five `max_*` settings takes.
    pub limits: [u32; 5],
    /// The records that change settings, in order.
    pub parameter_changes: Vec<Range<Lsn>>,
    /// Where each tablespace is created, and its path on the server that did so.
    pub tablespaces: Vec<(Lsn, PathBuf)>,
    /// Whether one is created inside the data directory.
    pub has_in_place_tablespace: bool,
    /// Those that lose a directory: by a drop, or by a move to another tablespace.
    pub dropped_databases: BTreeSet<u32>,
}

impl Survey {
    /// Follows the WAL from a backup's start, at most to the segment numbered `last`.
    pub fn take(
        wal: &TimelineWal,
        backup: &BackupInfo,
        target: &Target,
        exclusive: bool,
        last: u64,
    ) -> Result<Survey> {
        let (major, mut survey) = (wal.cluster.identity().major, Survey::default());
        let first = wal.cluster.segment_size().number_of(backup.start_lsn);
        let walked = wal.walk(first..=last.max(first), |stretch| {
            let facts = stretch.facts;
            let stop = target.stop_in(&stretch, exclusive, wal, backup)?;
            survey.drops.note(&stretch);
            let in_reach = |event: &&Event| {
                event.lsn >= backup.start_lsn && stop.is_none_or(|stop| event.lsn < stop.replayed_to())
            };
            for event in facts.events.iter().filter(in_reach) {
                if let WalEventKind::Parameters { wal_level_minimal: true, .. } = event.what {
                    (survey.reached, survey.last_stop) = (event.lsn, (event.lsn, true));
                    survey.obstacle = Some(Obstacle::MinimalWal(event.lsn));
                    survey.note_times(&wal.facts_in(stretch.from..event.lsn)?);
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
            survey.note_times(facts);
            survey.stop = stop;
            Ok(if stop.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        })?;
        if let WalkEnd::Blocked(obstacle) = walked {
            survey.obstacle = Some(obstacle);
        }
        let before_drop = match (target, survey.stop) {
            (Target::Time(_), _) => {
                survey.drops.after_last_outcome(wal, backup.end_lsn..survey.replayed_to())
            }
            (&Target::Xid(xid), Some(stop)) if exclusive => survey.drops.by_transaction(wal, xid, stop.lsn),
            _ => Ok(None),
        };
        // Recovery needs the same WAL, so whoever reads that back reports the damage.
        survey.before_drop = unless_lost(before_drop)?.flatten();
        Ok(survey)
    }

    fn note(&mut self, event: &Event, backup: &BackupInfo, stop: Option<Stop>) {
        match &event.what {
            // PostgreSQL does not test the checkpoint that it starts from against the target.
            &WalEventKind::Checkpoint { redo, .. }
                if redo >= backup.end_lsn && stop.is_none_or(|stop| event.lsn < stop.lsn) =>
            {
                self.checkpoints.push(Checkpoint { redo, lsn: event.lsn, end: event.end });
            }
            WalEventKind::Parameters { limits, .. } => {
                self.parameter_changes.push(event.lsn..event.end);
                self.limits = std::array::from_fn(|index| self.limits[index].max(limits[index]))
            }
            WalEventKind::TablespaceCreated { path, .. } if path.is_empty() => {
                self.has_in_place_tablespace = true
            }
            WalEventKind::TablespaceCreated { path, .. } => {
                self.tablespaces.push((event.lsn, OsStr::from_bytes(path).into()))
            }
            WalEventKind::DatabaseDropped { oid } => {
                self.dropped_databases.insert(*oid);
            }
            _ => {}
        }
    }

    fn note_times(&mut self, facts: &Facts) {
        self.last_commit = self.last_commit.max(facts.outcomes.as_ref().map(|all| *all.times.end()));
        self.latest_time = self.latest_time.max(facts.latest_time());
    }

    /// Everything before this position is replayed.
    pub fn replayed_to(&self) -> Lsn {
        self.stop.map_or(self.reached, Stop::replayed_to)
    }

    /// The end of the last record that recovery reads.
    pub fn read_to(&self) -> Lsn {
        self.stop.map_or(self.reached, |stop| stop.end)
    }

    /// Whether native replay can go all the way, as far as summaries tell.
    pub fn can_be_sealed(&self) -> bool {
        self.unsupported.as_ref().is_none_or(|(lsn, _)| self.replayed_to() <= *lsn)
    }

    /// The last checkpoint that native replay can reach, as far as summaries tell.
    pub fn handover(&self) -> Option<Checkpoint> {
        let in_reach = |checkpoint: &&Checkpoint| {
            self.unsupported.as_ref().is_none_or(|(lsn, _)| checkpoint.redo <= *lsn)
        };
        self.checkpoints.iter().rfind(in_reach).copied()
    }

    /// Where to hand over once the record at `lsn` has turned out unsupported, on the way to `failed` or to a seal.
    pub fn handover_before(&self, lsn: Lsn, failed: Option<Checkpoint>) -> Option<Checkpoint> {
        let is_earlier = |it: &&Checkpoint| it.redo <= lsn && failed.is_none_or(|failed| **it < failed);
        self.checkpoints.iter().rfind(is_earlier).copied()
    }

    /// Why the handover is not at the last checkpoint.
    pub fn why_early(&self) -> Option<String> {
        let early = self.unsupported.as_ref().filter(|_| self.handover().as_ref() != self.checkpoints.last());
        early.map(|(lsn, reason)| format!("{reason}, and one follows {lsn}"))
    }
}
