//! Native replay in a restored directory, and the ways back from it.

use std::io;

use anyhow::{Result, bail};
use pgreel_datadir::{BackupLabel, ControlFile};
use pgreel_redo::{Directory, RedoError, Storage};
use pgreel_wal::Lsn;

use super::site::Site;
use super::{Base, Checkpoint, Plan, Replay, Request, tablespaces_of};
use crate::{Progress, Route};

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
    pub notices: Vec<String>,
}

impl<'a> Replayer<'a> {
    pub(super) fn new(plan: &'a Plan, request: &Request) -> Replayer<'a> {
        let mut replayer = Replayer { plan, memory: request.memory, checkpoint: None, notices: Vec::new() };
        if request.replay == Replay::Native {
            replayer.checkpoint = plan.survey.handover();
            replayer.notices.extend(
                plan.survey.why_early().map(|reason| format!("PostgreSQL takes over early: {reason}")),
            );
        }
        replayer
    }

    pub(super) fn handover_lsn(&self) -> Lsn {
        self.checkpoint.map_or(self.plan.backup.start_lsn, |checkpoint| checkpoint.redo)
    }

    /// PostgreSQL creates a tablespace at the path in the WAL, and no setting can send it elsewhere.
    pub(super) fn check_tablespaces(&self, site: &Site) -> Result<()> {
        let mut left_to_postgres =
            self.plan.survey.tablespaces.iter().filter(|(lsn, _)| *lsn >= self.handover_lsn());
        match left_to_postgres.find(|(_, path)| site.places()[path] != *path) {
            None => Ok(()),
            Some((lsn, path)) => bail!(
                "the tablespace {} cannot be moved: it is created at {lsn}, in the WAL that PostgreSQL itself replays\n  \
                 hint: restore on a host where that path is free, or to a target after the next checkpoint or before {lsn}.",
                path.display()
            ),
        }
    }

    /// Replays onto the backup as it was just laid down. If that fails in a way that PostgreSQL may not, it settles for
    /// less and gives nothing: the backup must then be laid down again.
    pub(super) fn attempt(
        &mut self,
        base: &Base,
        site: &Site,
        progress: &dyn Progress,
    ) -> Result<Option<Start>> {
        let Some(checkpoint) = self.checkpoint else {
            return Ok(Some(Start { control: base.control.clone(), label: base.label.clone() }));
        };
        let places = site.places().clone();
        let directory = Directory::new(&site.root, move |_, path| {
            places
                .get(path)
                .cloned()
                .ok_or_else(|| io::Error::other("the plan has no place for this tablespace"))
        })?;
        let notice = match replay(&self.plan.route, base, checkpoint, &directory, self.memory, progress) {
            Ok(handover) => {
                let label = handover.label.format(base.control.segment_size()).into_bytes();
                return Ok(Some(Start { control: handover.control, label }));
            }
            // PostgreSQL would meet the same trouble.
            Err(RedoError::Fetch(error))
                if error
                    .get_ref()
                    .and_then(|error| error.downcast_ref())
                    .is_some_and(pgreel_repo::Error::is_loss) =>
            {
                bail!("{error} --delta --stop-at-gap recovers up to there.")
            }
            Err(error @ (RedoError::Fetch(_) | RedoError::MinimalWal(_) | RedoError::Wal(_))) => {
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
                self.checkpoint = None;
                format!(
                    "native replay failed, so PostgreSQL replays all the WAL: {:#}",
                    anyhow::Error::from(error)
                )
            }
        };
        tracing::info!("native replay stopped short, so the backup is laid down again");
        self.notices.push(notice);
        self.check_tablespaces(site).map(|()| None)
    }
}

/// Rolls a backup forward to a checkpoint, wherever its files are kept.
pub(crate) fn replay(
    route: &Route,
    base: &Base,
    checkpoint: Checkpoint,
    storage: &impl Storage,
    memory: u64,
    progress: &dyn Progress,
) -> Result<pgreel_redo::Handover, RedoError> {
    let label = BackupLabel::parse(&base.label).map_err(|error| RedoError::Plan(error.to_string()))?;
    let numbers = route.numbers(label.start..checkpoint.end);
    progress.begin("replaying", numbers.clone().count() as u64 * route.cluster.segment_size().bytes());
    // Larger batches pay by rewriting fewer pages. Where there are few pages, they only delay the workers' start.
    let worthwhile = (base.manifest.info.bytes / 4).max(160 << 20);
    let options = pgreel_redo::Options {
        control: base.control.clone(),
        label,
        tablespaces: tablespaces_of(&base.manifest).collect(),
        redo: checkpoint.redo,
        checkpoint: checkpoint.lsn,
        jobs: route.cluster.repository().jobs(),
        memory: memory.min(worthwhile).try_into().unwrap_or(usize::MAX),
    };
    route.frames(numbers, |frames| {
        let frames = frames.map(|frame| {
            frame.inspect(|pages| progress.advance(pages.len() as u64)).map_err(io::Error::other)
        });
        pgreel_redo::replay(storage, frames, &options)
    })
}
