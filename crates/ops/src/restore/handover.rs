//! Native replay up to the checkpoint at which PostgreSQL takes over, and the ways back from it.

use std::io;

use anyhow::{Result, bail};
use pgreel_base::{Progress, refused};
use pgreel_datadir::ControlFile;
use pgreel_history::Checkpoint;
use pgreel_redo::{Directory, RedoError};
use pgreel_wal::Lsn;

use super::destination::Destination;
use super::{Job, Replay};
use crate::replay::replay;

/// The two files that say where PostgreSQL starts.
pub(super) struct Start {
    pub control: ControlFile,
    pub label: Vec<u8>,
}

pub(super) struct Handover<'a> {
    job: &'a Job<'a>,
    /// Without one, PostgreSQL replays everything.
    checkpoint: Option<Checkpoint>,
    /// Whether native replay went wrong, so that PostgreSQL replays everything.
    pub failed: bool,
}

impl<'a> Handover<'a> {
    pub(super) fn new(job: &'a Job<'a>) -> Handover<'a> {
        let (survey, mut checkpoint) = (&job.plan.survey, None);
        if job.request.resources.replay == Replay::Native {
            let can_pause =
                |checkpoint: &&Checkpoint| job.last_start.is_none_or(|last| checkpoint.redo <= last);
            let mut in_reach =
                survey.checkpoints.iter().filter(|checkpoint| Some(**checkpoint) <= survey.handover());
            checkpoint = in_reach.rfind(can_pause).copied();
            if let Some(reason) = survey.why_early() {
                tracing::warn!("PostgreSQL takes over early: {reason}");
            }
        }
        Handover { job, checkpoint, failed: false }
    }

    /// PostgreSQL replays from here.
    pub(super) fn lsn(&self) -> Lsn {
        self.checkpoint.map_or(self.job.plan.backup.start_lsn, |checkpoint| checkpoint.redo)
    }

    /// PostgreSQL creates a tablespace at the path in the WAL, and no setting can send it elsewhere.
    pub(super) fn check_tablespaces(&self, destination: &Destination) -> Result<()> {
        let mut left_to_postgres =
            self.job.plan.survey.tablespaces.iter().filter(|(lsn, _)| *lsn >= self.lsn());
        if let Some((lsn, path)) = left_to_postgres.find(|(_, path)| destination.tablespaces()[path] != *path)
        {
            let path = path.display();
            let hint = format!(
                "restore on a host where that path is free, or to a target after the next checkpoint or before {lsn}."
            );
            bail!(
                refused!("the tablespace {path} cannot be moved: it is created at {lsn}, in the WAL that PostgreSQL itself replays")
                    .with_hint(hint)
            );
        }
        Ok(())
    }

    /// Puts into `pg_wal` what `wal fetch` does not deliver: the unfinished segments that recovery reads.
    pub(super) fn place_unfinished_wal(&self, destination: &Destination) -> Result<()> {
        let (plan, folder) = (self.job.plan, destination.root.join("pg_wal"));
        for number in plan.wal.cluster.segment_size().number_of(self.lsn())..=plan.last_segment() {
            if let Some(file) = plan.wal.unfinished(number) {
                crate::datadir::deliver(file, &folder.join(plan.wal.name(number).to_string()))?;
            }
        }
        Ok(())
    }

    /// Replays onto the backup as it was just laid down. If that fails in a way that PostgreSQL may not, it settles for
    /// less and gives nothing: the backup must then be laid down again.
    pub(super) fn attempt(
        &mut self,
        destination: &Destination,
        progress: &dyn Progress,
    ) -> Result<Option<Start>> {
        let Job { plan, backup, request, .. } = self.job;
        let Some(checkpoint) = self.checkpoint else {
            return Ok(Some(Start { control: backup.control.clone(), label: backup.label_file.clone() }));
        };
        let places = destination.tablespaces().clone();
        let directory = Directory::new(&destination.root, move |_, path| {
            places
                .get(path)
                .cloned()
                .ok_or_else(|| io::Error::other("the plan has no place for this tablespace"))
        })?;
        let notice =
            match replay(&plan.wal, backup, checkpoint, &directory, request.resources.memory, progress) {
                Ok(handover) => {
                    let label = handover.label.format(backup.control.segment_size()).into_bytes();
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
                    self.checkpoint = plan.survey.handover_before(lsn, checkpoint);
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
