//! Native replay in a restored directory, and the ways back from it.

use std::io;

use anyhow::{Result, bail};
use pgreel_base::{Progress, refused};
use pgreel_datadir::ControlFile;
use pgreel_redo::{Directory, RedoError};
use pgreel_wal::Lsn;

use super::Replay;
use super::Resources;
use super::destination::Destination;
use crate::replay::replay;
use pgreel_history::{Checkpoint, Plan};
use pgreel_snapshot::Snapshot;

/// The two files that say where PostgreSQL starts.
pub(super) struct Start {
    pub control: ControlFile,
    pub label: Vec<u8>,
}

pub(super) struct Replayer<'a> {
    plan: &'a Plan,
    memory: u64,
    /// Without one, PostgreSQL replays everything.
    checkpoint: Option<Checkpoint>,
    /// Whether native replay went wrong, so that PostgreSQL replays everything.
    pub failed: bool,
}

impl<'a> Replayer<'a> {
    pub(super) fn new(plan: &'a Plan, resources: &Resources) -> Replayer<'a> {
        let mut replayer = Replayer { plan, memory: resources.memory, checkpoint: None, failed: false };
        if resources.replay == Replay::Native {
            replayer.checkpoint = plan.survey.handover();
            if let Some(reason) = plan.survey.why_early() {
                tracing::warn!("PostgreSQL takes over early: {reason}");
            }
        }
        replayer
    }

    pub(super) fn handover_lsn(&self) -> Lsn {
        self.checkpoint.map_or(self.plan.backup.start_lsn, |checkpoint| checkpoint.redo)
    }

    /// PostgreSQL creates a tablespace at the path in the WAL, and no setting can send it elsewhere.
    pub(super) fn check_tablespaces(&self, destination: &Destination) -> Result<()> {
        let mut left_to_postgres =
            self.plan.survey.tablespaces.iter().filter(|(lsn, _)| *lsn >= self.handover_lsn());
        match left_to_postgres.find(|(_, path)| destination.places()[path] != *path) {
            None => Ok(()),
            Some((lsn, path)) => bail!(refused!("the tablespace {} cannot be moved: it is created at {lsn}, in the WAL that PostgreSQL itself replays", path.display()).with_hint(format!("restore on a host where that path is free, or to a target after the next checkpoint or before {lsn}."))),
        }
    }

    /// Replays onto the backup as it was just laid down. If that fails in a way that PostgreSQL may not, it settles for
    /// less and gives nothing: the backup must then be laid down again.
    pub(super) fn attempt(
        &mut self,
        base: &Snapshot,
        destination: &Destination,
        progress: &dyn Progress,
    ) -> Result<Option<Start>> {
        let Some(checkpoint) = self.checkpoint else {
            return Ok(Some(Start { control: base.control.clone(), label: base.label_file.clone() }));
        };
        let places = destination.places().clone();
        let directory = Directory::new(&destination.root, move |_, path| {
            places
                .get(path)
                .cloned()
                .ok_or_else(|| io::Error::other("the plan has no place for this tablespace"))
        })?;
        let notice = match replay(&self.plan.wal, base, checkpoint, &directory, self.memory, progress) {
            Ok(handover) => {
                let label = handover.label.format(base.control.segment_size()).into_bytes();
                return Ok(Some(Start { control: handover.control, label }));
            }
            // PostgreSQL would meet the same trouble.
            Err(RedoError::Fetch(error)) => {
                let error = crate::describe(&error.into());
                let hint =
                    "`pgreel verify` says what this affects. --delta --stop-at-gap recovers up to there.";
                bail!(if error.is_loss() { error.with_hint(hint) } else { error })
            }
            Err(error @ (RedoError::MinimalWal(_) | RedoError::Wal(_))) => {
                return Err(error.into());
            }
            Err(RedoError::Storage { path, source }) if source.kind() == io::ErrorKind::StorageFull => {
                return Err(RedoError::Storage { path, source }.into());
            }
            Err(ref error @ RedoError::Unsupported { lsn, .. }) => {
                self.checkpoint = self.plan.survey.handover_before(lsn, checkpoint);
                format!("PostgreSQL takes over early: {error}")
            }
            Err(error) => {
                (self.checkpoint, self.failed) = (None, true);
                format!(
                    "native replay failed, so PostgreSQL replays all the WAL: {:#}",
                    anyhow::Error::from(error)
                )
            }
        };
        tracing::info!("native replay stopped short, so the backup is laid down again");
        tracing::warn!("{notice}");
        self.check_tablespaces(destination).map(|()| None)
    }
}
