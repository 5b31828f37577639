//! Making copies in the scratch directory, and starting servers on them.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use pgreel_base::{Error, ErrorKind, Progress};
use pgreel_history::{AtGap, ClusterHistory, Goal, Plan, Target};
use pgreel_repo::backup::BackupInfo;
use pgreel_snapshot::Snapshot;
use pgreel_wal::{Lsn, Timeline};

use crate::restore::{self, Placement, Replay, Resources};
use crate::scratch::{Place, Programs, Server};

pub(super) struct Copies {
    /// Taken once, so that all copies see the same archive while it grows.
    pub history: ClusterHistory,
    pub programs: Programs,
    pub place: Place,
    pub resources: Resources,
    pub progress: Arc<dyn Progress + Send>,
}

/// A restored data directory, with its tablespaces and its log beside it.
pub(super) struct Restored {
    home: PathBuf,
    pub data: PathBuf,
    pub base: Snapshot,
    pub is_sealed: bool,
}

/// A pinned or monthly backup keeps only its own WAL, and is drilled as far as that goes.
pub(super) fn at_gap(history: &ClusterHistory, backup: Option<&BackupInfo>) -> AtGap {
    if backup.is_some_and(|backup| history.has_expired_wal_after(backup)) {
        AtGap::Stop
    } else {
        AtGap::Refuse
    }
}

impl Copies {
    /// A plan that replays everything before `end`, or else all that is archived.
    pub(super) fn plan(&self, backup: &BackupInfo, timeline: Timeline, end: Option<Lsn>) -> Result<Plan> {
        let goal = Goal {
            backup: Some(backup.id.clone()),
            timeline: Some(timeline),
            target: end.map_or(Target::Latest, Target::Lsn),
            exclusive: end.is_some(),
            at_gap: at_gap(&self.history, Some(backup).filter(|_| end.is_none())),
            ..Goal::default()
        };
        Ok(Plan::make(&self.history, &goal)?)
    }

    /// Unlike `restore`, this does not settle for PostgreSQL's replay when native replay fails.
    pub(super) fn restore(&self, name: &str, plan: &Plan, replay: Replay, seals: bool) -> Result<Restored> {
        let home = self.place.copies.join(name);
        let (data, base) = (home.join("data"), Snapshot::open(&self.history.cluster, &plan.backup.id)?);
        let places = (0..).map(|index| home.join(format!("tablespace{index}")));
        let tablespace_map = restore::tablespaces(plan, &base).into_iter().zip(places).collect();
        let request = restore::Request {
            goal: Goal { timeline: Some(plan.wal.timeline()), ..Goal::default() },
            placement: Placement { directory: data.clone(), tablespace_map, ..Placement::default() },
            resources: Resources { replay, ..self.resources.clone() },
            ..restore::Request::default()
        };
        let report = restore::carry_out(&self.history, (plan, &base), &request, seals, &*self.progress)?;
        ensure!(
            !report.native_replay_failed,
            Error::new(ErrorKind::Failed, format!("native replay failed on backup {}", plan.backup.id))
                .with_detail("The warning above says why. A restore would leave all the WAL to PostgreSQL.")
                .with_hint("take a real backup. If the cause is no damaged page, please report it.")
        );
        Ok(Restored { home, data, base, is_sealed: report.sealed_timeline.is_some() })
    }

    pub(super) fn recover(&self, copy: &Restored, settings: &[(&str, &str)]) -> Result<Server> {
        Server::recover(&self.programs, &self.place, &copy.data, settings)
    }
}

impl Restored {
    pub(super) fn remove(self) -> Result<()> {
        Ok(fs_err::remove_dir_all(self.home)?)
    }
}
