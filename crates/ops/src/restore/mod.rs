//! `restore`: plans from summaries, lays a backup down and replays WAL natively. It then seals the copy at the target,
//! or leaves a directory in which PostgreSQL does the rest.

mod activate;
mod databases;
mod destination;
mod files;
mod job;
mod lacks;
mod late;
mod native;
mod pause;
mod request;
mod settings;
mod start;

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Result, bail};
use pgreel_base::{Progress, refused};
use pgreel_history::{ClusterHistory, Goal, Plan, Target};
use pgreel_repo::{Cluster, Hold, Work};
use pgreel_snapshot::Snapshot;
use pgreel_wal::{Lsn, Timeline};

pub use activate::activate;
pub use request::{Action, OutsideSettings, Placement, Replay, Report, Request, Resources, Role};
pub use settings::forget_recovery;
pub use start::{Launch, ServerState, Started};

use crate::clusters::copy::Original;
use crate::datadir::{self, path_of};
use crate::scratch::Programs;
use databases::Databases;
use job::{End, Job, Purpose};

/// How often a restore begins anew because the archive turned out different from its plan.
const MOST_PLANS: usize = 3;

pub fn restore(cluster: &Cluster, request: &Request, progress: &dyn Progress) -> Result<Report> {
    if !request.databases.is_empty() {
        databases::check_request(request)?;
    }
    let programs = (request.start || !request.databases.is_empty())
        .then(|| Programs::find(cluster.identity().major, request.resources.bindir.as_deref()))
        .transpose()?;
    let mut request = request.clone();
    for round in 0..MOST_PLANS {
        let result = plan_and_run(cluster, &request, programs.as_ref(), round > 0, progress);
        let result = if request.dry_run { result } else { crate::damage::noting(cluster, result) };
        let advise = |error| destination::hint_at_repair(error, cluster, &request.placement.directory);
        if let Some(report) = result.map_err(advise)? {
            return Ok(report);
        }
        tracing::info!("the plan no longer fits the archive, so the restore begins anew");
        // All that the directory lacked when it was checked is this restore's own.
        request.placement.delta = true;
    }
    bail!(
        refused!("the archive changed under each of {MOST_PLANS} plans")
            .with_hint("give a target, such as --time.")
    )
}

/// Gives nothing if the restore must be planned anew.
fn plan_and_run(
    cluster: &Cluster,
    request: &Request,
    programs: Option<&Programs>,
    is_repeated: bool,
    progress: &dyn Progress,
) -> Result<Option<Report>> {
    // A repository that can only be read can still be restored from.
    let take_lease =
        || cluster.lease(Work::Restore).inspect_err(|error| tracing::debug!("no lease: {error}")).ok();
    let lease = if request.dry_run { None } else { take_lease() };
    let history = ClusterHistory::take(cluster)?;
    let (mut plan, mut last_start) = (Plan::make(&history, &request.goal)?, None);
    if pauses(request, &plan) {
        let (pausing, start) = pause::plan(&history, &request.goal, plan)?;
        (plan, last_start) = (pausing, Some(start));
    }
    plan.warn(&history)?;
    check_original(cluster, request)?;
    let backup = Snapshot::open(cluster, &plan.backup.id)?;
    let end = end_of(&history, &plan, &request.goal);
    let databases = (!request.databases.is_empty())
        .then(|| Databases::choose(&plan, &backup, &request.databases, is_repeated))
        .transpose()?;

    let last = if end == End::AsPlanned {
        cluster.segment_size().start_of(plan.last_segment() + 1)
    } else {
        Lsn(u64::MAX)
    };
    let needed: Range<Lsn> = plan.backup.start_lsn..last;
    let hold = lease.as_ref().and_then(|lease| {
        lease.narrow(Hold::new([plan.backup.id.clone()], needed.clone()));
        let directory = datadir::resolve(&request.placement.directory);
        cluster.hold_wal(&directory, needed).inspect_err(|error| tracing::debug!("no hold: {error}")).ok()
    });
    let name = hold.as_ref().map(|hold| hold.name.as_str());
    // Without a target, a seal would leave out what is archived until the server starts.
    let is_final = end == End::AsPlanned || request.start || databases.is_some();
    let job = Job {
        history: &history,
        plan: &plan,
        backup: &backup,
        request,
        end,
        seals: is_final && !request.role.standby && request.role.action == Action::Promote,
        last_start,
        hold: name,
        databases: databases.as_ref(),
        programs,
        is_scratch: false,
    };
    let release = || {
        if let Some(Err(error)) = name.map(|name| cluster.release_wal(name)) {
            tracing::debug!("the hold stays until it runs out: {error}");
        }
    };
    let Some((mut report, destination)) = job.run(progress).inspect_err(|_| release())? else {
        release();
        return Ok(None);
    };
    match report.sealed_timeline {
        Some(_) => release(),
        None => report.wal_held_until = hold.as_ref().map(|hold| hold.until),
    }
    if let Some(programs) = programs.filter(|_| request.start && !request.dry_run) {
        let root = destination.release();
        check_original(cluster, request)?;
        report.server = Some(start::start(&job, &root, &report.launch, programs)?);
    }
    Ok(Some(report))
}

/// Two primaries must not archive side by side.
fn check_original(cluster: &Cluster, request: &Request) -> Result<()> {
    if !request.role.archive {
        return Ok(());
    }
    match Original::find(cluster, &request.placement.directory)?.and_then(|it| it.running()) {
        Some(place) if request.start && !request.role.standby => bail!(
            refused!("the original still runs {place}, so the copy that replaces it cannot be started")
                .with_hint(
                    "stop the original first. Without --archive the copy is inert, and can run beside it."
                )
        ),
        Some(place) => {
            tracing::warn!(
                "the original still runs {place}. Stop it before you start this copy, which replaces it"
            )
        }
        None => {}
    }
    Ok(())
}

/// Restores for a server that the caller starts at once, under its own lease. Recovery ends where the plan did.
pub(crate) fn carry_out(
    history: &ClusterHistory,
    (plan, backup): (&Plan, &Snapshot),
    request: &Request,
    seals: bool,
    progress: &dyn Progress,
) -> Result<Report> {
    let (end, last_start, hold, databases, programs) = (End::AsPlanned, None, None, None, None);
    let is_scratch = true;
    let job =
        Job { history, plan, backup, request, end, seals, last_start, hold, databases, programs, is_scratch };
    Ok(job.run(progress)?.expect("a plan with a fixed end and all databases is never outdated").0)
}

fn pauses(request: &Request, plan: &Plan) -> bool {
    request.role.action == Action::Pause && plan.target != Target::Latest
}

fn end_of(history: &ClusterHistory, plan: &Plan, goal: &Goal) -> End {
    if plan.target != Target::Latest {
        return End::AsPlanned;
    }
    let timeline = plan.wal.timeline();
    let is_latest = goal.timeline.is_none()
        && history.choose_timeline(None).is_ok_and(|latest| latest.timeline() == timeline);
    // PostgreSQL finds the latest by counting up until a history file is absent.
    let mut on_the_way = (plan.backup.timeline.0 + 1..=timeline.0).map(Timeline);
    let can_be_found = on_the_way.all(|timeline| history.inventory.histories.contains(&timeline));
    if is_latest && can_be_found { End::OfArchive } else { End::OfTimeline }
}

/// The paths that the tablespaces had on the server: those of the backup, and those that the WAL creates.
pub(crate) fn tablespaces(plan: &Plan, backup: &Snapshot) -> BTreeSet<PathBuf> {
    let created = plan.survey.tablespaces.iter().map(|(_, path)| path.clone());
    backup.tablespaces().map(|tablespace| tablespace.location).chain(created).collect()
}
