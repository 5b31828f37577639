//! Carrying out one plan: all the checks, and then the writes in their order.

use std::time::Duration;

use anyhow::{Result, ensure};
use pgreel_base::{Progress, parallel, refused};
use pgreel_datadir::BackupLabel;
use pgreel_history::{ClusterHistory, Plan, Target, seals};
use pgreel_redo::Sealed;
use pgreel_snapshot::Snapshot;
use pgreel_wal::{FileName, Lsn, Timeline};
use rustix::time::{ClockId, clock_gettime};

use super::databases::{Databases, Found};
use super::destination::Destination;
use super::files::Files;
use super::lacks::Host;
use super::native::{Native, Outcome, Reach};
use super::settings::{Home, Settings};
use super::{Launch, Report, Request, Role};
use crate::scratch::Programs;
use crate::{datadir, seal};

/// What the copy is to the original.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// It must not act in the original's name.
    Inert,
    /// A standby without a target.
    Follower,
    Replacement,
}

/// Where recovery ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum End {
    AsPlanned,
    /// With all that the planned timeline has when the server starts.
    OfTimeline,
    /// Likewise, on the timeline that is then the latest.
    OfArchive,
}

/// A restore that is planned.
#[derive(Clone, Copy)]
pub(super) struct Job<'a> {
    pub history: &'a ClusterHistory,
    pub plan: &'a Plan,
    pub backup: &'a Snapshot,
    pub request: &'a Request,
    pub end: End,
    /// PostgreSQL must take over here at the latest, or it could not pause.
    pub last_start: Option<Lsn>,
    /// The name of what keeps `expire` from the WAL.
    pub hold: Option<&'a str>,
    /// Whether it is to be sealed, if native replay gets that far.
    pub seals: bool,
    pub databases: Option<&'a Databases>,
    /// Present if the request needs a server.
    pub programs: Option<&'a Programs>,
    /// Whether its server gets settings that fit this host from the caller.
    pub is_scratch: bool,
}

impl Job<'_> {
    pub fn has_target(&self) -> bool {
        self.plan.target != Target::Latest
    }

    pub fn pauses(&self) -> bool {
        super::pauses(self.request, self.plan)
    }

    pub fn purpose(&self) -> Purpose {
        match self.request.role {
            Role { archive: true, .. } => Purpose::Replacement,
            Role { standby: true, .. } if !self.has_target() => Purpose::Follower,
            _ => Purpose::Inert,
        }
    }

    /// PostgreSQL's recovery needs every database.
    pub fn ensure_postgres_may_replay(&self, reason: &str) -> Result<()> {
        ensure!(
            self.databases.is_none(),
            refused!("--database needs native replay up to the target, but {reason}")
                .with_hint("restore without --database.")
        );
        Ok(())
    }

    /// Checks all that can be checked, and only then writes. Gives nothing if the plan turns out outdated.
    pub fn run(&self, progress: &dyn Progress) -> Result<Option<(Report, Destination)>> {
        let mut destination = Destination::inspect(self)?;
        let mut native = Native::new(self)?;
        native.check_tablespaces(&destination)?;
        let planned = native.reach;
        let home = Home::choose(self, &destination)?;
        let mut settings = Settings::decide(self, &destination, &home, planned == Reach::Seal)?;
        let on_host = self.look_at_host(&destination, &home, &settings)?;
        let mut files = Files::plan(self, &destination, progress)?;
        if destination.holds_a_cluster() {
            files.read_back(progress).and_then(|()| self.read_back_wal()).map_err(|error| {
                crate::describe(&error)
                    .with_detail(format!("Nothing in {} was changed.", destination.root.display()))
            })?;
        }
        let changes = [destination.changes(), files.changes()].concat();
        if self.request.dry_run {
            let timeline =
                (planned == Reach::Seal).then(|| seal::next_timeline(&self.plan.wal.cluster)).transpose()?;
            let report =
                self.report(&destination, &native, timeline, [changes, settings.changes].concat(), on_host)?;
            return Ok(Some((report, destination)));
        }

        let plan = self.plan;
        tracing::info!(
            "restoring backup {} to {}, on timeline {}",
            plan.backup.id,
            plan.achieved,
            plan.wal.timeline()
        );
        destination.claim()?;
        destination.is_occupied = true;
        let outcome = loop {
            match native.attempt(&files, &destination, progress)? {
                Some(outcome) => break outcome,
                None => files = Files::plan(self, &destination, progress)?,
            }
        };
        let (job, timeline) = match &outcome {
            Outcome::Outdated => return Ok(None),
            Outcome::Sealed(sealed, later) => {
                let mut job = *self;
                if let Some(later) = later {
                    (job.history, job.plan) = (&later.history, &later.plan);
                    settings = Settings::decide(&job, &destination, &home, true)?;
                }
                let find =
                    |databases| Databases::find(databases, &destination.root, &sealed.copies, job.plan);
                let found = match self.databases.map(find).transpose()? {
                    Some(None) => return Ok(None),
                    found => found.flatten(),
                };
                job.finish_sealed(sealed, found, &mut settings, &destination)?;
                (job, Some(Timeline(sealed.control.checkpoint().timeline.get())))
            }
            Outcome::ToRecover { control, label } => {
                if planned == Reach::Seal {
                    settings = Settings::decide(self, &destination, &home, false)?;
                }
                datadir::replace_file(&destination.root.join(BackupLabel::PATH), label)?;
                native.place_unfinished_wal(&destination)?;
                settings.write()?;
                destination.finish(control)?;
                (*self, None)
            }
        };
        if rustix::process::geteuid().is_root() {
            tracing::warn!(
                "the files belong to root, as whom PostgreSQL does not run: give them to the server's user with chown -R"
            );
        }
        let report =
            job.report(&destination, &native, timeline, [changes, settings.changes].concat(), on_host)?;
        Ok(Some((report, destination)))
    }

    /// What this host lacks, and how it starts the server.
    fn look_at_host(
        &self,
        destination: &Destination,
        home: &Home,
        settings: &Settings,
    ) -> Result<(Vec<String>, Launch)> {
        if self.is_scratch {
            return Ok((Vec::new(), Launch::new(self, destination, home, None)?));
        }
        let major = self.backup.control.major();
        let locate = || Programs::locate(major, self.request.resources.bindir.as_deref()).ok();
        let programs = self.programs.cloned().or_else(locate);
        let host = Host {
            values: &settings.values,
            root: &destination.root,
            programs: programs.as_ref(),
            is_managed: home.debian_cluster(major).is_some() && !self.request.start,
        };
        Ok((host.check(self.request.start)?, Launch::new(self, destination, home, programs.as_ref())?))
    }

    fn finish_sealed(
        &self,
        sealed: &Sealed,
        databases: Option<Found>,
        settings: &mut Settings,
        destination: &Destination,
    ) -> Result<()> {
        let (root, wal) = (&destination.root, &self.plan.wal);
        let folder = root.join("pg_wal");
        // The time makes the file this copy's alone. If another server takes the same number before this one starts, the
        // archive refuses the file, and with it all of this timeline's WAL.
        let when = format!("at {}, {}", self.plan.achieved, wal.cluster.repository().now());
        let reason = seals::reason(self.databases.is_some(), &when);
        seal::write_wal(wal, sealed, &reason, &folder)?;
        seal::place_histories(&wal.cluster, &folder)?;
        seal::mark(
            &folder,
            FileName::History(Timeline(sealed.control.checkpoint().timeline.get())),
            "ready",
        )?;
        let Some((databases, programs)) = databases.zip(self.programs) else {
            settings.write()?;
            return destination.finish(&sealed.control);
        };
        databases.abort_prepared(root)?;
        settings.withhold(root)?;
        destination.finish_after(&sealed.control, || {
            databases.drop_others(root, programs, &sealed.control)?;
            settings.write()
        })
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

    fn report(
        &self,
        destination: &Destination,
        native: &Native,
        sealed_timeline: Option<Timeline>,
        changes: Vec<String>,
        (lacks, launch): (Vec<String>, Launch),
    ) -> Result<Report> {
        let plan = self.plan;
        let stop_lsn = plan.survey.replayed_to();
        let handover_lsn = if sealed_timeline.is_some() { stop_lsn } else { native.lsn() };
        let cpu = |clock| Duration::try_from(clock_gettime(clock)).unwrap_or_default();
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
            sealed_timeline,
            native_wal_bytes: handover_lsn.0 - plan.backup.start_lsn.0,
            postgres_wal_bytes: stop_lsn.0.saturating_sub(handover_lsn.0),
            tablespaces: destination.tablespaces().iter().map(|(old, new)| (text(old), text(new))).collect(),
            wal_directory: destination.wal_directory().map(text),
            takes_later_wal: self.end != End::AsPlanned && sealed_timeline.is_none(),
            inert: self.purpose() == Purpose::Inert,
            wal_held_until: None,
            changes,
            lacks,
            launch,
            native_replay_failed: native.failed,
            databases: self.request.databases.clone(),
            server: None,
            serial_cpu_seconds: (cpu(ClockId::ThreadCPUTime) + native.serial).as_secs_f64(),
            cpu_seconds: cpu(ClockId::ProcessCPUTime).as_secs_f64(),
        })
    }
}
