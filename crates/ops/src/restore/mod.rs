//! `restore`: plans from summaries, lays a backup down, replays WAL natively up to the last checkpoint before the
//! target, and leaves a directory in which PostgreSQL does the rest.

mod conf;
mod destination;
mod files;
mod native;
mod old_copy;
mod settings;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use pgreel_base::Progress;
use pgreel_datadir::BackupLabel;
use pgreel_history::{ClusterHistory, Goal, Plan, Target};
use pgreel_repo::backup::BackupInfo;
use pgreel_repo::{Cluster, Work};
use pgreel_snapshot::Snapshot;
use pgreel_wal::{Lsn, Timeline};
use serde::Serialize;

pub use settings::forget_recovery;

use destination::Destination;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Action {
    #[default]
    Promote,
    Pause,
    Shutdown,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Replay {
    #[default]
    Native,
    Postgres,
}

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub goal: Goal,
    pub placement: Placement,
    pub role: Role,
    pub resources: Resources,
    pub dry_run: bool,
}

/// Where the copy goes.
#[derive(Clone, Debug, Default)]
pub struct Placement {
    pub directory: PathBuf,
    pub delta: bool,
    pub tablespace_map: Vec<(PathBuf, PathBuf)>,
}

/// What the copy becomes.
#[derive(Clone, Debug, Default)]
pub struct Role {
    pub standby: bool,
    /// A standby's `primary_conninfo`.
    pub primary: Option<String>,
    pub action: Action,
    pub archive: bool,
}

/// What does the work.
#[derive(Clone, Debug, Default)]
pub struct Resources {
    pub replay: Replay,
    /// Bytes for native replay.
    pub memory: u64,
    /// The words that make a server run pgreel on this repository.
    pub program: Vec<OsString>,
}

#[derive(Debug, Serialize)]
pub struct Report {
    pub directory: String,
    pub dry_run: bool,
    pub system_id: pgreel_repo::SystemId,
    pub backup: BackupInfo,
    pub timeline: Timeline,
    pub target: Target,
    /// Everything before this position is part of the result.
    pub stop_lsn: Lsn,
    /// PostgreSQL replays from here.
    pub handover_lsn: Lsn,
    pub native_wal_bytes: u64,
    pub postgres_wal_bytes: u64,
    /// Where each tablespace goes, by the path that it had on the server.
    pub tablespaces: BTreeMap<String, String>,
    /// What was changed so that the copy starts, and does not harm the original.
    pub changes: Vec<String>,
    /// Whether native replay went wrong, so that PostgreSQL replays all the WAL.
    pub native_replay_failed: bool,
}

pub fn restore(cluster: &Cluster, request: &Request, progress: &dyn Progress) -> Result<Report> {
    // A repository that can only be read can still be restored from.
    let _lease = (!request.dry_run)
        .then(|| cluster.lease(Work::Restore).inspect_err(|error| tracing::debug!("no lease: {error}")));
    let history = ClusterHistory::take(cluster)?;
    let plan = Plan::make(&history, &request.goal)?;
    plan.warn(&history)?;
    let base = Snapshot::open(cluster, &plan.backup.id)?;
    carry_out(&history, &plan, &base, request, progress)
}

pub(crate) fn carry_out(
    history: &ClusterHistory,
    plan: &Plan,
    base: &Snapshot,
    request: &Request,
    progress: &dyn Progress,
) -> Result<Report> {
    let cluster = &plan.wal.cluster;
    let mut destination =
        Destination::inspect(request, cluster, base.control.layout(), tablespaces(plan, base).into_iter())?;
    let mut replay = native::Replayer::new(plan, &request.resources);
    replay.check_tablespaces(&destination)?;

    let mut changes = Vec::new();
    if !request.dry_run {
        tracing::info!(
            "restoring backup {} to {}, on timeline {}",
            plan.backup.id,
            plan.achieved,
            plan.wal.history.timeline()
        );
        destination.claim(cluster)?;
        if let Some(aside) = old_copy::clear_wal(&destination.root, cluster, &history.inventory)
            .context("cannot clear pg_wal")?
        {
            tracing::warn!(
                "WAL that may not be archived was moved to {}. If its commits are wanted, give it to `pgreel wal push`, and run this restore again before starting the server",
                aside.display()
            );
        }
        let handover = loop {
            files::lay_down(base, &destination, progress)?;
            destination.occupied = true;
            if let Some(handover) = replay.attempt(base, &destination, progress)? {
                break handover;
            }
        };
        settings::append(&destination.root.join(BackupLabel::PATH), &handover.label)?;
        place_wal(plan, replay.handover_lsn(), &destination)?;
        let configured = settings::configure(&destination.root, request, plan, &base.control)?;
        destination.finish(&handover.control)?;
        changes = configured.notes;
        if rustix::process::geteuid().is_root() {
            tracing::warn!(
                "the files belong to root, as whom PostgreSQL does not run: give them to the server's user with chown -R"
            );
        }
    }
    let (stop_lsn, handover_lsn) = (plan.survey.replayed_to(), replay.handover_lsn());
    Ok(Report {
        directory: destination.root.display().to_string(),
        dry_run: request.dry_run,
        system_id: cluster.identity().system_id,
        timeline: plan.wal.history.timeline(),
        target: plan.achieved.clone(),
        stop_lsn,
        handover_lsn,
        native_wal_bytes: handover_lsn.0 - plan.backup.start_lsn.0,
        postgres_wal_bytes: stop_lsn.0.saturating_sub(handover_lsn.0),
        tablespaces: destination
            .places()
            .iter()
            .map(|(old, new)| (old.display().to_string(), new.display().to_string()))
            .collect(),
        backup: plan.backup.clone(),
        changes,
        native_replay_failed: replay.failed,
    })
}

/// Puts into `pg_wal` what `wal fetch` does not serve: the unfinished segments that recovery reads.
fn place_wal(plan: &Plan, from: Lsn, destination: &Destination) -> Result<()> {
    let (wal, last) = (destination.root.join("pg_wal"), plan.last_segment());
    std::fs::create_dir_all(wal.join("archive_status"))?;
    for number in plan.wal.cluster.segment_size().number_of(from)..=last {
        if let Some(file) = plan.wal.unfinished(number) {
            let name = plan.wal.cluster.name_of(plan.wal.segment(number));
            crate::datadir::deliver(file, &wal.join(name.to_string()))?;
        }
    }
    Ok(())
}

/// The paths that the tablespaces had on the server: those of the backup, and those that the WAL creates.
pub(crate) fn tablespaces(plan: &Plan, base: &Snapshot) -> BTreeSet<PathBuf> {
    let created = plan.survey.tablespaces.iter().map(|(_, path)| path.clone());
    base.tablespaces().map(|tablespace| tablespace.location).chain(created).collect()
}

fn path_of(bytes: &[u8]) -> PathBuf {
    OsStr::from_bytes(bytes).into()
}
