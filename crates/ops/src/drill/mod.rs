//! `drill`: proves a restore by doing one, in a scratch directory that is removed afterwards.

mod checks;
mod server;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use pgreel_repo::backup::BackupId;
use pgreel_repo::{Cluster, Work};
use pgreel_wal::Lsn;
use serde::Serialize;

use crate::notes::{self, Confirmation, Drill};
use crate::restore::{self, Base, Plan, Replay, Target};
use crate::{Inventory, Progress};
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
    pub warnings: Vec<String>,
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
    inventory: Inventory,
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
        "PostgreSQL does not run as root\n  hint: run the drill as its user, as in `sudo -u postgres pgreel drill`."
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
    let result = Inventory::take(cluster).and_then(|inventory| {
        let run = Run { cluster, request, programs, inventory, scratch: scratch.path(), progress, cancelled };
        let plan = run.plan(&restore::Request { backup: request.backup.clone(), ..run.restoring() })?;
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
    fn restoring(&self) -> restore::Request {
        restore::Request {
            memory: self.request.memory,
            program: self.request.program.clone(),
            ..restore::Request::default()
        }
    }

    fn plan(&self, request: &restore::Request) -> Result<Plan> {
        Plan::make(self.cluster, &self.inventory, request)
    }

    fn all(&self, plan: &Plan) -> Result<Report> {
        let mut warnings = plan.warnings.clone();
        let comparison = if self.request.compare { self.compare(plan, &mut warnings)? } else { None };

        // PostgreSQL would create a tablespace at the original's path, so it must not get as far as one.
        let mut request = restore::Request { backup: Some(plan.backup.id.clone()), ..self.restoring() };
        let handover = plan.survey.handover().map_or(plan.backup.start_lsn, |checkpoint| checkpoint.redo);
        if let Some((lsn, path)) = plan.survey.tablespaces.iter().find(|(lsn, _)| *lsn >= handover) {
            warnings.push(format!(
                "the drill stops at {lsn}, where the tablespace {} is created after the last checkpoint",
                path.display()
            ));
            (request.target, request.exclusive) = (Target::Lsn(*lsn), true);
        }
        let begun = Instant::now();
        let (server, restored) = self.recover("copy", request)?;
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
            warnings,
        })
    }

    /// Restores into `name/data`, with the tablespaces beside it, and starts a server there.
    fn recover(&self, name: &str, mut request: restore::Request) -> Result<(Server, restore::Report)> {
        let (plan, home) = (self.plan(&request)?, self.scratch.join(name));
        let base = Base::open(self.cluster, &plan.backup.id)?;
        let places = (0..).map(|index| home.join(format!("tablespace{index}")));
        (request.directory, request.tablespace_map) =
            (home.join("data"), plan.tablespaces(&base).into_iter().zip(places).collect());
        let report = restore::carry_out(&self.inventory, &plan, &base, &request, self.progress)?;
        Ok((Server::recover(&self.programs, &request.directory, self.cancelled)?, report))
    }

    /// Recovers twice to the first point at which native replay's work can be used, and compares the files. Going
    /// further would let later page images cover a mistake.
    fn compare(&self, plan: &Plan, warnings: &mut Vec<String>) -> Result<Option<Comparison>> {
        let (backup, survey) = (&plan.backup, &plan.survey);
        let (against, lsn) = if notes::is_trusted(backup, &self.inventory.confirmed) {
            let mut checkpoints =
                survey.checkpoints.iter().rev().filter(|checkpoint| Some(**checkpoint) <= survey.handover());
            match checkpoints
                .find(|checkpoint| survey.tablespaces.first().is_none_or(|(lsn, _)| checkpoint.end <= *lsn))
            {
                Some(checkpoint) => (&backup.id, checkpoint.end),
                None => {
                    warnings.push(
                        "nothing was compared: no WAL after this backup can be replayed both ways".into(),
                    );
                    return Ok(None);
                }
            }
        } else {
            let anchor = self.inventory.anchor_of(backup);
            (
                &anchor.context("this synthetic backup has no real or confirmed ancestor left")?.id,
                backup.end_lsn,
            )
        };

        let target = if lsn < survey.reached { Target::Lsn(lsn) } else { Target::Latest };
        let side = |backup: &BackupId, replay| restore::Request {
            backup: Some(backup.clone()),
            timeline: Some(plan.route.history.timeline()),
            exclusive: target != Target::Latest,
            target: target.clone(),
            replay,
            ..self.restoring()
        };
        let stock = side(against, Replay::Postgres);
        if let Some((at, path)) = self.plan(&stock)?.survey.tablespaces.first() {
            bail!(
                "backup {} cannot be confirmed: PostgreSQL's replay would create the tablespace {} at its original path, at {at}\n  \
                 hint: `pgreel backup` takes a real backup, from which later merges can be confirmed.",
                backup.id,
                path.display()
            );
        }
        let (server, native) = self.recover("native", side(&backup.id, Replay::Native))?;
        server.stop()?;
        ensure!(
            *against != backup.id || native.native_wal_bytes > 0,
            "native replay failed:\n  {}",
            native.warnings.join("\n  ")
        );
        self.recover("postgres", stock)?.0.stop()?;

        let [ours, theirs] = ["native", "postgres"].map(|name| self.scratch.join(name));
        let outcome = pgreel_redo::compare(&ours.join("data"), &theirs.join("data"), self.programs.minor)?;
        if outcome.different > 0 {
            let listed: String =
                outcome.differences.iter().take(10).map(|difference| format!("\n  {difference}")).collect();
            bail!(
                "backup {} with native replay differs from backup {against} with PostgreSQL's, in {} places at {lsn}{listed}\n  \
                 hint: restore with --replay postgres, take a real backup, and please report this.",
                backup.id,
                outcome.different
            );
        }
        [ours, theirs].iter().try_for_each(std::fs::remove_dir_all)?;
        Ok(Some(Comparison { against: against.clone(), lsn, pages: outcome.pages, confirmed: false }))
    }
}
