//! `restore`: plans from summaries, lays a backup down, replays WAL natively up to the last checkpoint before the
//! target, and leaves a directory in which PostgreSQL does the rest.

mod activate;
mod destination;
mod files;
mod handover;
mod pause;
mod settings;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::ops::Range;
use std::path::PathBuf;

use anyhow::Result;
use pgreel_base::{Progress, parallel};
use pgreel_datadir::BackupLabel;
use pgreel_history::{ClusterHistory, Goal, Plan, Target};
use pgreel_repo::backup::BackupInfo;
use pgreel_repo::{Cluster, Hold, Work};
use pgreel_snapshot::Snapshot;
use pgreel_wal::{Lsn, Timeline};
use serde::Serialize;

pub use activate::activate;
pub use settings::forget_recovery;

use crate::clusters::copy::Original;
use crate::datadir::{self, path_of};
use destination::Destination;
use files::Files;
use handover::Handover;
use settings::Settings;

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
    /// Where `pg_wal` is to lead.
    pub wal_directory: Option<PathBuf>,
}

/// What the copy becomes.
#[derive(Clone, Debug, Default)]
pub struct Role {
    pub standby: bool,
    /// A standby's `primary_conninfo`.
    pub primary: Option<String>,
    pub action: Action,
    pub archive: bool,
    /// Names in lower case, and values.
    pub settings: Vec<(String, String)>,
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
    /// Where `pg_wal` leads, if it is a link.
    pub wal_directory: Option<String>,
    /// Whether recovery goes on past `stop_lsn`, with WAL that is archived before the server starts.
    pub takes_later_wal: bool,
    /// Whether the copy archives nothing, and runs no subscription or job.
    pub inert: bool,
    /// `expire` keeps the WAL that recovery needs until then, or until recovery ends.
    pub wal_held_until: Option<jiff::Timestamp>,
    /// What was changed so that the copy starts and does not harm the original, and what of an old copy went.
    pub changes: Vec<String>,
    /// Whether native replay went wrong, so that PostgreSQL replays all the WAL.
    pub native_replay_failed: bool,
}

/// What the copy is to the original.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    /// It must not act in the original's name.
    Inert,
    /// A standby without a target.
    Follower,
    Replacement,
}

/// Where recovery ends.
#[derive(Clone, Copy, PartialEq, Eq)]
enum End {
    AsPlanned,
    /// With all that the planned timeline has when the server starts.
    OfTimeline,
    /// Likewise, on the timeline that is then the latest.
    OfArchive,
}

/// A restore that is planned.
struct Job<'a> {
    history: &'a ClusterHistory,
    plan: &'a Plan,
    backup: &'a Snapshot,
    request: &'a Request,
    end: End,
    /// PostgreSQL must take over here at the latest, or it could not pause.
    last_start: Option<Lsn>,
    /// The name of what keeps `expire` from the WAL.
    hold: Option<&'a str>,
}

pub fn restore(cluster: &Cluster, request: &Request, progress: &dyn Progress) -> Result<Report> {
    let result = plan_and_run(cluster, request, progress);
    if request.dry_run { result } else { crate::damage::noting(cluster, result) }
}

fn plan_and_run(cluster: &Cluster, request: &Request, progress: &dyn Progress) -> Result<Report> {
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
    if request.role.archive
        && let Some(place) =
            Original::find(cluster, &request.placement.directory)?.and_then(|it| it.running())
    {
        tracing::warn!(
            "the original still runs {place}. Stop it before you start this copy, which replaces it"
        );
    }
    let backup = Snapshot::open(cluster, &plan.backup.id)?;
    let end = end_of(&history, &plan, &request.goal);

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
    let job = Job { history: &history, plan: &plan, backup: &backup, request, end, last_start, hold: name };
    let report = job.run(progress).inspect_err(|_| {
        if let Some(Err(error)) = name.map(|name| cluster.release_wal(name)) {
            tracing::debug!("the hold stays until it runs out: {error}");
        }
    })?;
    Ok(Report { wal_held_until: hold.map(|hold| hold.until), ..report })
}

/// Restores for a server that the caller starts at once, under its own lease. Recovery ends where the plan did.
pub(crate) fn carry_out(
    history: &ClusterHistory,
    plan: &Plan,
    backup: &Snapshot,
    request: &Request,
    progress: &dyn Progress,
) -> Result<Report> {
    Job { history, plan, backup, request, end: End::AsPlanned, last_start: None, hold: None }.run(progress)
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

impl Job<'_> {
    fn has_target(&self) -> bool {
        self.plan.target != Target::Latest
    }

    fn pauses(&self) -> bool {
        pauses(self.request, self.plan)
    }

    fn purpose(&self) -> Purpose {
        match self.request.role {
            Role { archive: true, .. } => Purpose::Replacement,
            Role { standby: true, .. } if !self.has_target() => Purpose::Follower,
            _ => Purpose::Inert,
        }
    }

    /// Checks all that can be checked, and only then writes.
    fn run(&self, progress: &dyn Progress) -> Result<Report> {
        let mut destination = Destination::inspect(self)?;
        let mut handover = Handover::new(self);
        handover.check_tablespaces(&destination)?;
        let settings = Settings::decide(self, &destination)?;
        let files = Files::plan(self, &destination, progress)?;
        if destination.holds_a_cluster() {
            files.read_back(progress).and_then(|()| self.read_back_wal()).map_err(|error| {
                crate::describe(&error)
                    .with_detail(format!("Nothing in {} was changed.", destination.root.display()))
            })?;
        }
        let changes = [destination.changes(), files.changes(), settings.changes.clone()].concat();

        if !self.request.dry_run {
            let plan = self.plan;
            tracing::info!(
                "restoring backup {} to {}, on timeline {}",
                plan.backup.id,
                plan.achieved,
                plan.wal.timeline()
            );
            destination.claim()?;
            files.lay_down(&destination, progress)?;
            destination.is_occupied = true;
            let start = loop {
                match handover.attempt(&destination, progress)? {
                    Some(start) => break start,
                    None => Files::plan(self, &destination, progress)?.lay_down(&destination, progress)?,
                }
            };
            datadir::replace_file(&destination.root.join(BackupLabel::PATH), &start.label)?;
            handover.place_unfinished_wal(&destination)?;
            settings.write()?;
            destination.finish(&start.control)?;
            if rustix::process::geteuid().is_root() {
                tracing::warn!(
                    "the files belong to root, as whom PostgreSQL does not run: give them to the server's user with chown -R"
                );
            }
        }
        self.report(&destination, &handover, changes)
    }

    /// Summaries cannot show that a stored segment has rotted.
    fn read_back_wal(&self) -> Result<()> {
        let wal = &self.plan.wal;
        let numbers = wal.numbers(self.plan.backup.start_lsn..self.plan.survey.read_to());
        let checked =
            parallel::map(numbers, wal.cluster.repository().transfers(), |number| wal.open(number)?.check());
        let hint = "`pgreel verify` says what this affects. --stop-at-gap recovers up to there.";
        Ok(checked.map(drop).map_err(|error| if error.is_loss() { error.with_hint(hint) } else { error })?)
    }

    fn report(&self, destination: &Destination, handover: &Handover, changes: Vec<String>) -> Result<Report> {
        let plan = self.plan;
        let (stop_lsn, handover_lsn) = (plan.survey.replayed_to(), handover.lsn());
        let text = |path: &std::path::Path| path.display().to_string();
        Ok(Report {
            directory: text(&std::path::absolute(&self.request.placement.directory)?),
            dry_run: self.request.dry_run,
            system_id: plan.wal.cluster.identity().system_id,
            backup: plan.backup.clone(),
            timeline: plan.wal.timeline(),
            target: plan.achieved.clone(),
            stop_lsn,
            handover_lsn,
            native_wal_bytes: handover_lsn.0 - plan.backup.start_lsn.0,
            postgres_wal_bytes: stop_lsn.0.saturating_sub(handover_lsn.0),
            tablespaces: destination.tablespaces().iter().map(|(old, new)| (text(old), text(new))).collect(),
            wal_directory: destination.wal_directory().map(text),
            takes_later_wal: self.end != End::AsPlanned,
            inert: self.purpose() == Purpose::Inert,
            wal_held_until: None,
            changes,
            native_replay_failed: handover.failed,
        })
    }
}

/// The paths that the tablespaces had on the server: those of the backup, and those that the WAL creates.
pub(crate) fn tablespaces(plan: &Plan, backup: &Snapshot) -> BTreeSet<PathBuf> {
    let created = plan.survey.tablespaces.iter().map(|(_, path)| path.clone());
    backup.tablespaces().map(|tablespace| tablespace.location).chain(created).collect()
}
