//! `drill`: proves a restore by doing one, in a scratch directory that is removed afterwards.

mod checks;
mod comparison;
mod copies;
mod point;
mod record;

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use pgreel_base::{ErrorKind, Progress, refused};
use pgreel_history::{ClusterHistory, Goal, Plan};
use pgreel_repo::backup::BackupId;
use pgreel_repo::notes::{Confirmation, Drill, Refutation};
use pgreel_repo::{Cluster, Hold, Work};
use pgreel_wal::{Lsn, Timeline};
use serde::Serialize;

pub use comparison::{ComparedPoint, Comparison};

use crate::restore::{Replay, Resources};
use crate::scratch::{Programs, ScratchDirectory, ensure_scratch_had_room};
use copies::Copies;
use record::Scope;

#[derive(Clone)]
pub struct Request {
    /// Also compares with PostgreSQL's replay, at so many checkpoints and at the end.
    pub compare: Option<usize>,
    pub backup: Option<BackupId>,
    pub timeline: Option<Timeline>,
    /// The scratch directory is made in this one.
    pub scratch: PathBuf,
    pub bindir: Option<PathBuf>,
    /// Fails the drill if it raises an error, or gives a row that begins with false or null.
    pub sql: Option<String>,
    /// Where `sql` runs.
    pub database: String,
    pub memory: u64,
    /// The words that make a server run pgreel on this repository.
    pub program: Vec<OsString>,
}

#[derive(Debug, Serialize)]
pub struct Report {
    pub backup: BackupId,
    pub stop_lsn: Lsn,
    /// From the start of the restore until the server took writes.
    pub recovery_seconds: f64,
    /// Absent without `compare`, or if nothing is replayed natively.
    pub comparison: Option<Comparison>,
}

/// Records for `status` that the drill passed or failed, but nothing if it could not run, or if that would hide more
/// than it tells.
///
/// Once `cancelled` is set it cleans up and returns at once. A thread may then be left, so the process should end.
pub fn drill(
    cluster: &Cluster,
    request: &Request,
    progress: Arc<dyn Progress + Send>,
    cancelled: &AtomicBool,
) -> Result<Report> {
    let programs = Programs::find(cluster.identity().major, request.bindir.as_deref())?;
    programs.require("pg_amcheck")?;
    let scratch = ScratchDirectory::new(&request.scratch)?;
    // It also covers the WAL that the servers fetch. A repository that can only be read can still be drilled.
    let lease = cluster.lease(Work::Restore).inspect_err(|error| tracing::debug!("no lease: {error}"));

    let time = cluster.repository().now();
    let (planned_for, planned_in) = (request.clone(), cluster.clone());
    let (history, plan, scope) = unless_cancelled(cancelled, move || make_plan(&planned_in, &planned_for))?;
    if let Ok(lease) = &lease {
        lease.narrow(hold(&history, &plan));
    }
    let backup = Some(plan.backup.id.clone());

    let mut program = request.program.clone();
    program.push("--json".into());
    let resources = Resources { memory: request.memory, program, ..Resources::default() };
    let copies = Copies { history, programs, place: scratch.place.clone(), resources, progress };
    let request = request.clone();
    let result = unless_cancelled(cancelled, move || run(copies, &plan, &request));
    let result = crate::damage::noting(cluster, result);

    let (success, seconds, compared) = match &result {
        Ok(report) => (true, report.recovery_seconds, report.comparison.is_some()),
        Err(error) if is_finding(error) => (false, 0.0, false),
        Err(_) => return result,
    };
    let reached = result.as_ref().ok().map(|report| report.stop_lsn);
    if let Err(error) = scope.record(cluster, &Drill { time, backup, success, seconds, compared }, reached) {
        tracing::warn!("the result is not recorded: {error}");
    }
    result
}

fn make_plan(cluster: &Cluster, request: &Request) -> Result<(ClusterHistory, Plan, Scope)> {
    let history = ClusterHistory::take(cluster)?;
    let at_gap =
        copies::at_gap(&history, request.backup.as_ref().and_then(|id| history.inventory.backup(id)));
    let goal = Goal { backup: request.backup.clone(), timeline: request.timeline, at_gap, ..Goal::default() };
    let plan = Plan::make(&history, &goal)?;
    plan.warn(&history)?;
    crate::releases::warn_if_unproven(&plan.backup);
    let scope = Scope::of(&history, &goal, &plan);
    Ok((history, plan, scope))
}

/// A comparison may restore any backup from the last trusted one on.
fn hold(history: &ClusterHistory, plan: &Plan) -> Hold {
    let first = history.inventory.anchor_of(&plan.backup).unwrap_or(&plan.backup);
    let backups = history.inventory.backups.iter();
    let between = backups.filter(|backup| (first.end_lsn..=plan.backup.end_lsn).contains(&backup.end_lsn));
    Hold::new(between.map(|backup| backup.id.clone()), first.start_lsn..Lsn(u64::MAX))
}

fn run(mut copies: Copies, chosen: &Plan, request: &Request) -> Result<Report> {
    let (backup, timeline) = (&chosen.backup, chosen.wal.timeline());
    let mut comparison = match request.compare {
        Some(checkpoints) => comparison::compare(&mut copies, backup, timeline, checkpoints)?,
        None => None,
    };

    let mut plan = copies.plan(backup, timeline, None)?;
    // PostgreSQL would create a tablespace at the original's path, so it must not get as far as one.
    let handover = plan.survey.handover().map_or(backup.start_lsn, |checkpoint| checkpoint.redo);
    let late = plan.survey.tablespaces.iter().find(|(lsn, _)| *lsn >= handover);
    let seals = late.is_some() && plan.survey.can_be_sealed();
    if let Some((lsn, path)) = late.filter(|_| !seals) {
        tracing::warn!(
            "the drill stops at {lsn}, where the tablespace {} is created after the last checkpoint",
            path.display()
        );
        plan = copies.plan(backup, timeline, Some(*lsn))?;
    }
    let begun = Instant::now();
    let copy = copies.restore("copy", &plan, Replay::Native, seals)?;
    let server = copies.recover(&copy, &[])?;
    let recovery_seconds = begun.elapsed().as_secs_f64();

    tracing::info!("recovered in {recovery_seconds:.1} s; checking the copy");
    let (login, cluster) = (server.let_in()?, &copies.history.cluster);
    checks::amcheck(&login, cluster.repository().jobs())?;
    if let Some(sql) = &request.sql {
        checks::own_sql(&login, &request.database, sql)?;
    }

    if let Some(comparison) = comparison.as_mut().filter(|comparison| comparison.against != backup.id) {
        cluster.put_note(backup.id.as_str(), &Confirmation { time: cluster.repository().now() })?;
        cluster.delete_note::<Refutation>(backup.id.as_str())?;
        comparison.confirmed = true;
    }
    Ok(Report {
        backup: backup.id.clone(),
        stop_lsn: plan.survey.replayed_to(),
        recovery_seconds,
        comparison,
    })
}

/// Whether a failure says something about the backup, and not about this host, the request or the store's condition.
fn is_finding(error: &anyhow::Error) -> bool {
    use io::ErrorKind::{OutOfMemory, PermissionDenied, QuotaExceeded, ReadOnlyFilesystem, StorageFull};
    let is_of_host = |cause: &io::Error| {
        matches!(
            cause.kind(),
            StorageFull | QuotaExceeded | OutOfMemory | PermissionDenied | ReadOnlyFilesystem
        )
    };
    matches!(crate::describe(error).kind(), ErrorKind::Failed | ErrorKind::Missing | ErrorKind::Damaged)
        && !error.chain().filter_map(|link| link.downcast_ref()).any(is_of_host)
}

/// Does `work` on another thread, and waits for it only until `cancelled` is set or room runs out. A restore or a query
/// can take hours.
fn unless_cancelled<T: Send + 'static>(
    cancelled: &AtomicBool,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let worker = std::thread::spawn(work);
    while !worker.is_finished() && !cancelled.load(Relaxed) && ensure_scratch_had_room().is_ok() {
        std::thread::sleep(Duration::from_millis(20));
    }
    // The signal may have reached the server too, and failed the work.
    if cancelled.load(Relaxed) {
        bail!(refused!("the drill was interrupted"));
    }
    ensure_scratch_had_room()?;
    worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
