//! `drill`: proves a restore by doing one, in a scratch directory that is removed afterwards.

mod checks;
mod server;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use pgreel_base::{Progress, refused};
use pgreel_history::{ClusterHistory, Goal, Plan, Target};
use pgreel_repo::backup::BackupId;
use pgreel_repo::{Cluster, Work};
use pgreel_wal::Lsn;
use serde::Serialize;

use crate::restore::{self, Replay};
use pgreel_repo::notes::{self, Confirmation, Drill};
use pgreel_snapshot::Snapshot;
use server::{Programs, Server};

pub struct Request {
    /// Also has PostgreSQL replay what was replayed natively, and compares the pages.
    pub compare: bool,
    pub backup: Option<BackupId>,
    /// The scratch directory is made in this one.
    pub scratch: PathBuf,
    pub bindir: Option<PathBuf>,
    /// Fails the drill if it raises an error, or gives a row that begins with false or null.
    pub sql: Option<String>,
    /// Where `sql` runs.
    pub database: String,
    /// A role that can log in.
    pub user: String,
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

#[derive(Debug, Serialize)]
pub struct Comparison {
    /// The backup from which PostgreSQL replayed.
    pub against: BackupId,
    pub lsn: Lsn,
    pub pages: u64,
    /// Whether this confirmed a synthetic backup.
    pub confirmed: bool,
}

struct Run<'a> {
    cluster: &'a Cluster,
    request: &'a Request,
    programs: Programs,
    history: ClusterHistory,
    scratch: &'a Path,
    progress: &'a dyn Progress,
    cancelled: &'a AtomicBool,
}

/// Records its result for `status`, whether that is success or not.
pub fn drill(
    cluster: &Cluster,
    request: &Request,
    progress: &dyn Progress,
    cancelled: &AtomicBool,
) -> Result<Report> {
    ensure!(
        !rustix::process::geteuid().is_root(),
        refused!("PostgreSQL does not run as root")
            .with_hint("run the drill as its user, as in `sudo -u postgres pgreel drill`.")
    );
    let programs = Programs::find(cluster.identity().major, request.bindir.as_deref())?;
    let scratch =
        tempfile::Builder::new().prefix("pgreel-drill-").tempdir_in(std::path::absolute(&request.scratch)?);
    let scratch =
        scratch.with_context(|| format!("cannot make a directory in {}", request.scratch.display()))?;
    // It also covers the WAL that the servers fetch.
    let _lease = cluster.lease(Work::Restore).inspect_err(|error| tracing::debug!("no lease: {error}"));

    let mut note =
        Drill { time: Timestamp::now(), backup: None, success: false, seconds: 0.0, compared: false };
    let result = ClusterHistory::take(cluster).map_err(anyhow::Error::from).and_then(|history| {
        let run = Run { cluster, request, programs, history, scratch: scratch.path(), progress, cancelled };
        let plan = run.plan(&Goal { backup: request.backup.clone(), ..Goal::default() })?;
        plan.warn(&run.history)?;
        note.backup = Some(plan.backup.id.clone());
        run.all(&plan)
    });
    if let Ok(report) = &result {
        (note.success, note.seconds, note.compared) =
            (true, report.recovery_seconds, report.comparison.is_some());
    }
    if !cancelled.load(std::sync::atomic::Ordering::Relaxed)
        && let Err(error) = cluster.put_note(notes::LAST, &note)
    {
        tracing::warn!("the result is not recorded: {error}");
    }
    result
}

impl Run<'_> {
    fn plan(&self, goal: &Goal) -> Result<Plan> {
        Ok(Plan::make(&self.history, goal)?)
    }

    fn all(&self, plan: &Plan) -> Result<Report> {
        let comparison = if self.request.compare { self.compare(plan)? } else { None };

        // PostgreSQL would create a tablespace at the original's path, so it must not get as far as one.
        let mut goal = Goal { backup: Some(plan.backup.id.clone()), ..Goal::default() };
        let handover = plan.survey.handover().map_or(plan.backup.start_lsn, |checkpoint| checkpoint.redo);
        if let Some((lsn, path)) = plan.survey.tablespaces.iter().find(|(lsn, _)| *lsn >= handover) {
            tracing::warn!(
                "the drill stops at {lsn}, where the tablespace {} is created after the last checkpoint",
                path.display()
            );
            (goal.target, goal.exclusive) = (Target::Lsn(*lsn), true);
        }
        let begun = Instant::now();
        let (server, restored) = self.recover("copy", goal, Replay::Native)?;
        let recovery_seconds = begun.elapsed().as_secs_f64();
        tracing::info!("recovered in {recovery_seconds:.1} s; checking the copy");
        checks::run(&self.programs, &server, self.request, self.cluster.repository().jobs())?;

        let mut comparison = comparison;
        if let Some(comparison) =
            comparison.as_mut().filter(|comparison| comparison.against != plan.backup.id)
        {
            self.cluster.put_note(plan.backup.id.as_str(), &Confirmation { time: Timestamp::now() })?;
            comparison.confirmed = true;
        }
        Ok(Report {
            backup: plan.backup.id.clone(),
            stop_lsn: restored.stop_lsn,
            recovery_seconds,
            comparison,
        })
    }

    /// Restores into `name/data`, with the tablespaces beside it, and starts a server there.
    fn recover(&self, name: &str, goal: Goal, replay: Replay) -> Result<(Server, restore::Report)> {
        let (plan, home) = (self.plan(&goal)?, self.scratch.join(name));
        let base = Snapshot::open(self.cluster, &plan.backup.id)?;
        let places = (0..).map(|index| home.join(format!("tablespace{index}")));
        let placement = restore::Placement {
            directory: home.join("data"),
            tablespace_map: restore::tablespaces(&plan, &base).into_iter().zip(places).collect(),
            delta: false,
        };
        let resources =
            restore::Resources { replay, memory: self.request.memory, program: self.request.program.clone() };
        let request = restore::Request { goal, placement, resources, ..restore::Request::default() };
        let report = restore::carry_out(&self.history, &plan, &base, &request, self.progress)?;
        Ok((Server::recover(&self.programs, &request.placement.directory, self.cancelled)?, report))
    }

    /// Recovers twice to the first point at which native replay's work can be used, and compares the files. Going
    /// further would let later page images cover a mistake.
    fn compare(&self, plan: &Plan) -> Result<Option<Comparison>> {
        let (backup, survey) = (&plan.backup, &plan.survey);
        let (against, lsn) = if notes::is_trusted(backup, &self.history.inventory.confirmed) {
            let mut checkpoints =
                survey.checkpoints.iter().rev().filter(|checkpoint| Some(**checkpoint) <= survey.handover());
            match checkpoints
                .find(|checkpoint| survey.tablespaces.first().is_none_or(|(lsn, _)| checkpoint.end <= *lsn))
            {
                Some(checkpoint) => (&backup.id, checkpoint.end),
                None => {
                    tracing::warn!(
                        "nothing was compared: no WAL after this backup can be replayed both ways"
                    );
                    return Ok(None);
                }
            }
        } else {
            let anchor = self.history.inventory.anchor_of(backup);
            (
                &anchor.context("this synthetic backup has no real or confirmed ancestor left")?.id,
                backup.end_lsn,
            )
        };

        let target = if lsn < survey.reached { Target::Lsn(lsn) } else { Target::Latest };
        let side = |backup: &BackupId| Goal {
            backup: Some(backup.clone()),
            timeline: Some(plan.wal.history.timeline()),
            exclusive: target != Target::Latest,
            target: target.clone(),
            ..Goal::default()
        };
        let stock = side(against);
        if let Some((at, path)) = self.plan(&stock)?.survey.tablespaces.first() {
            bail!(refused!("backup {} cannot be confirmed: PostgreSQL's replay would create the tablespace {} at its original path, at {at}", backup.id, path.display()).with_hint("`pgreel backup` takes a real backup, from which later merges can be confirmed."));
        }
        let (server, native) = self.recover("native", side(&backup.id), Replay::Native)?;
        server.stop()?;
        ensure!(*against != backup.id || native.native_wal_bytes > 0, refused!("native replay failed"));
        self.recover("postgres", stock, Replay::Postgres)?.0.stop()?;

        let [ours, theirs] = ["native", "postgres"].map(|name| self.scratch.join(name));
        let outcome = pgreel_redo::compare(&ours.join("data"), &theirs.join("data"), self.programs.minor)?;
        if outcome.different > 0 {
            let listed: String =
                outcome.differences.iter().take(10).map(|difference| format!("\n  {difference}")).collect();
            bail!(refused!("backup {} with native replay differs from backup {against} with PostgreSQL's, in {} places at {lsn}{listed}", backup.id, outcome.different).with_hint("restore with --replay postgres, take a real backup, and please report this."));
        }
        [ours, theirs].iter().try_for_each(std::fs::remove_dir_all)?;
        Ok(Some(Comparison { against: against.clone(), lsn, pages: outcome.pages, confirmed: false }))
    }
}
