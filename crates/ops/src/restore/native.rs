//! Native replay, as far as it is to go, and the ways back from it.

use std::io;
use std::time::Duration;

use anyhow::{Result, bail};
use pgreel_base::{Progress, refused};
use pgreel_datadir::ControlFile;
use pgreel_history::Checkpoint;
use pgreel_redo::{Directory, RedoError, Sealed};
use pgreel_wal::Lsn;

use super::destination::Destination;
use super::files::Files;
use super::late::{self, Later};
use super::{Job, Replay};
use crate::replay;

/// How far native replay goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reach {
    /// To the target. PostgreSQL replays nothing.
    Seal,
    Handover(Checkpoint),
    /// PostgreSQL replays everything.
    Nowhere,
}

/// What an attempt has left in the destination.
pub(super) enum Outcome {
    /// With the plan that it ended on, if the archive had grown.
    Sealed(Box<Sealed>, Option<Box<Later>>),
    /// With the two files that say where PostgreSQL starts.
    ToRecover { control: Box<ControlFile>, label: Vec<u8> },
    /// The archive has changed so that the restore must be planned anew.
    Outdated,
}

pub(super) struct Native<'a> {
    job: &'a Job<'a>,
    pub reach: Reach,
    /// Whether native replay went wrong, so that PostgreSQL replays everything.
    pub failed: bool,
    /// How long the workers that replay pages waited for one of them.
    pub serial: Duration,
}

impl<'a> Native<'a> {
    pub(super) fn new(job: &'a Job<'a>) -> Result<Native<'a>> {
        let survey = &job.plan.survey;
        let reach = if job.request.resources.replay == Replay::Postgres {
            Reach::Nowhere
        } else if job.seals && survey.can_be_sealed() {
            Reach::Seal
        } else {
            let in_seal = survey.unsupported.as_ref().filter(|_| job.seals);
            let reason =
                survey.why_early().or(in_seal.map(|(lsn, why)| format!("{why}, and one follows {lsn}")));
            if let Some(reason) = reason {
                job.ensure_postgres_may_replay(&reason)?;
                tracing::warn!("PostgreSQL takes over early: {reason}");
            }
            let can_pause =
                |checkpoint: &&Checkpoint| job.last_start.is_none_or(|last| checkpoint.redo <= last);
            let mut in_reach =
                survey.checkpoints.iter().filter(|checkpoint| Some(**checkpoint) <= survey.handover());
            in_reach.rfind(can_pause).copied().map_or(Reach::Nowhere, Reach::Handover)
        };
        Ok(Native { job, reach, failed: false, serial: Duration::ZERO })
    }

    /// PostgreSQL replays from here.
    pub(super) fn lsn(&self) -> Lsn {
        match self.reach {
            Reach::Seal => self.job.plan.survey.replayed_to(),
            Reach::Handover(checkpoint) => checkpoint.redo,
            Reach::Nowhere => self.job.plan.backup.start_lsn,
        }
    }

    /// PostgreSQL creates a tablespace at the path in the WAL, and no setting can send it elsewhere.
    pub(super) fn check_tablespaces(&self, destination: &Destination) -> Result<()> {
        let mut left_to_postgres =
            self.job.plan.survey.tablespaces.iter().filter(|(lsn, _)| *lsn >= self.lsn());
        if let Some((lsn, path)) = left_to_postgres.find(|(_, path)| destination.tablespaces()[path] != *path)
        {
            let path = path.display();
            let hint = format!(
                "PostgreSQL replays nothing after a restore that promotes at a target, or with --start. Else restore on a host where that path is free, or to before {lsn}."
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

    /// Lays the backup down and replays onto it. If that fails in a way that PostgreSQL may not, it settles for less
    /// and gives nothing: the files must then be planned again.
    pub(super) fn attempt(
        &mut self,
        files: &Files,
        destination: &Destination,
        progress: &dyn Progress,
    ) -> Result<Option<Outcome>> {
        files.create(destination)?;
        let outcome = match self.replay(files, destination, progress) {
            Ok(outcome) => outcome,
            Err(error) => {
                self.settle_for_less(error.downcast()?)?;
                return self.check_tablespaces(destination).map(|()| None);
            }
        };
        files.fill(progress).map(|()| Some(outcome))
    }

    fn replay(
        &mut self,
        files: &Files,
        destination: &Destination,
        progress: &dyn Progress,
    ) -> Result<Outcome> {
        let Job { plan, backup, request, databases, .. } = *self.job;
        if self.reach == Reach::Nowhere {
            return Ok(Outcome::ToRecover {
                control: backup.control.clone().into(),
                label: backup.label_file.clone(),
            });
        }
        let places = destination.tablespaces().clone();
        let directory = Directory::new(&destination.root, move |_, path| {
            places
                .get(path)
                .cloned()
                .ok_or_else(|| io::Error::other("the plan has no place for this tablespace"))
        })?;
        let mut options = replay::options(backup, request.resources.memory);
        options.filter = databases.map(|databases| databases.filter());
        files.while_deferred(&directory, |storage| {
            let result = pgreel_redo::replay(storage, &options, |mut run| {
                if plan.survey.dropped_databases.is_empty() {
                    run.start_small();
                }
                if let Reach::Handover(checkpoint) = self.reach {
                    let handover = replay::hand_over(run, &plan.wal, checkpoint, progress)?;
                    let label = handover.label.format(backup.control.segment_size()).into_bytes();
                    self.serial += handover.statistics.serial;
                    return Ok(Outcome::ToRecover { control: handover.control.into(), label });
                }
                replay::advance(
                    &mut run,
                    &plan.wal,
                    (plan.survey.replayed_to(), plan.survey.read_to()),
                    progress,
                )?;
                let mut later = None;
                if !late::catch_up(self.job, &mut run, &mut later, (files, destination), progress)? {
                    return Ok(Outcome::Outdated);
                }
                let cluster = &plan.wal.cluster;
                let timeline = crate::seal::next_timeline(cluster)?;
                let sealed = run.seal(timeline, cluster.repository().now().as_second())?;
                self.serial += sealed.statistics.serial;
                Ok(Outcome::Sealed(sealed.into(), later))
            });
            storage.take_failure().map_or(result, Err)
        })
    }

    fn settle_for_less(&mut self, error: RedoError) -> Result<()> {
        let survey = &self.job.plan.survey;
        let notice = match error {
            // PostgreSQL would meet the same trouble.
            RedoError::Fetch(error) => {
                let error = crate::describe(&error.into());
                let hint =
                    "`pgreel verify` says what this affects. --delta --stop-at-gap recovers up to there.";
                bail!(if error.is_loss() { error.with_hint(hint) } else { error })
            }
            RedoError::MinimalWal(_) | RedoError::Wal(_) => return Err(error.into()),
            RedoError::Storage { ref source, .. } if source.kind() == io::ErrorKind::StorageFull => {
                return Err(error.into());
            }
            RedoError::Unsupported { lsn, .. } => {
                let failed =
                    if let Reach::Handover(checkpoint) = self.reach { Some(checkpoint) } else { None };
                self.reach = survey.handover_before(lsn, failed).map_or(Reach::Nowhere, Reach::Handover);
                self.job.ensure_postgres_may_replay(&error.to_string())?;
                format!("PostgreSQL takes over early: {error}")
            }
            error => {
                (self.reach, self.failed) = (Reach::Nowhere, true);
                let cause = format!("{:#}", anyhow::Error::from(error));
                self.job.ensure_postgres_may_replay(&cause)?;
                format!("native replay failed, so PostgreSQL replays all the WAL: {cause}")
            }
        };
        tracing::info!("native replay stopped short, so the backup is laid down again");
        tracing::warn!("{notice}");
        Ok(())
    }
}
