//! `status`, planning and `verify`, each held against the others and against what truly happened.

use anyhow::{Context, Result, bail, ensure};
use pgreel_base::{ErrorKind, unless_lost};
use pgreel_history::{ClusterHistory, Goal, Plan, Target, TimelineStatus};
use pgreel_ops::status::ClusterStatus;
use pgreel_snapshot::Snapshot;
use pgreel_wal::{Lsn, Segment, Timeline};

use crate::backups::read_tables;
use crate::server::{Kind, Server, segment_size};
use crate::world::World;

/// The plan, or `None` if planning says that the target cannot be reached.
pub fn plan(history: &ClusterHistory, timeline: Timeline, target: Target) -> Result<Option<Plan>> {
    match Plan::make(history, &Goal { target, timeline: Some(timeline), ..Goal::default() }) {
        Err(error) if error.kind() == ErrorKind::Unreachable || error.is_loss() => Ok(None),
        made => Ok(Some(made?)),
    }
}

impl World {
    pub fn check_all(&mut self) -> Result<()> {
        // `verify` first, since it takes back the marks of what has been mended.
        let (status, history) = (self.check_verify()?, ClusterHistory::take(&self.cluster)?);
        for timeline in &status.timelines {
            self.steps.push(format!("timeline {} has the windows {:?}", timeline.timeline, timeline.windows));
            self.check_windows(&history, timeline)?;
        }
        self.check_branch(&history, &status)?;
        self.check_outage(&history)
    }

    pub fn status(&self) -> Result<ClusterStatus> {
        Ok(pgreel_ops::status::status(self.cluster.repository(), None)?.clusters.remove(0))
    }

    /// `verify` reads everything, and `status` only what `verify` has noted. Both must see the same.
    pub fn check_verify(&mut self) -> Result<ClusterStatus> {
        let verified = pgreel_ops::verify::verify(self.cluster.repository(), None, &())?.clusters.remove(0);
        let status = self.status()?;
        let [ours, theirs] = [&verified.timelines, &status.timelines]
            .map(|all| all.iter().map(|it| &it.windows).collect::<Vec<_>>());
        ensure!(ours == theirs, "verify finds the windows {ours:#?}, and status {theirs:#?}");
        ensure!(
            verified.gaps.len() == status.gaps.len() && verified.damage.len() == status.damage.len(),
            "verify and status find other faults"
        );
        ensure!(verified.sound || !status.healthy, "status is healthy, though verify found {verified:#?}");
        ensure!(
            self.is_harmed || verified.faults.is_empty(),
            "nothing was harmed, but verify found {:#?}",
            verified.faults
        );
        self.tally.faults_found += verified.faults.len() as u64;
        Ok(status)
    }

    /// A point lies in a window exactly if a plan reaches it.
    pub fn check_windows(&mut self, history: &ClusterHistory, status: &TimelineStatus) -> Result<()> {
        let (server, windows) = (self.servers[status.timeline.0 as usize - 1].clone(), &status.windows);
        let mut commits: Vec<_> = server.commits().collect();
        self.random.shuffle(&mut commits);
        let ends = windows.iter().flat_map(|it| {
            [
                Target::Lsn(it.start_lsn),
                Target::Lsn(it.end_lsn),
                Target::Time(it.start_time),
                Target::Time(it.end_time),
            ]
        });
        for target in
            commits.iter().take(4).flat_map(|it| [Target::Lsn(it.lsn), Target::Time(it.time)]).chain(ends)
        {
            let is_shown = windows.iter().any(|window| match target {
                Target::Time(time) => (window.start_time..=window.end_time).contains(&time),
                Target::Lsn(lsn) => (window.start_lsn..=window.end_lsn).contains(&lsn),
                _ => false,
            });
            match plan(history, status.timeline, target.clone())? {
                Some(plan) if is_shown => {
                    self.check_plan(&server, &plan, &target).with_context(|| format!("for {target}"))?
                }
                None if !is_shown => self.tally.points_refused += 1,
                Some(plan) => bail!(
                    "a plan reaches {target} from {}, which status does not call recoverable",
                    plan.backup.id
                ),
                None => bail!("status calls {target} recoverable, but no plan reaches it"),
            }
        }
        Ok(())
    }

    /// The plan starts in the server's own past, gives the right commits, and needs nothing that is lost.
    fn check_plan(&mut self, server: &Server, plan: &Plan, target: &Target) -> Result<()> {
        let (backup, stop) = (&plan.backup, plan.survey.replayed_to());
        ensure!(
            server.descends_from(backup.end_timeline, backup.end_lsn),
            "backup {} is of another branch",
            backup.id
        );
        ensure!(backup.end_lsn <= stop, "backup {} ends after the stop at {stop}", backup.id);
        for commit in server.commits() {
            let is_wanted = match *target {
                Target::Time(time) => commit.time <= time,
                // The first record from there on is part of the result, if it is archived.
                Target::Lsn(lsn) if commit.lsn > lsn => continue,
                Target::Lsn(lsn) => commit.lsn < lsn || commit.end <= plan.survey.reached,
                _ => continue,
            };
            ensure!(
                is_wanted == (commit.end <= stop),
                "the stop at {stop} is wrong for the commit at {}",
                commit.lsn
            );
        }
        let mut replayed =
            server.records.iter().filter(|record| (backup.start_lsn..stop).contains(&record.lsn));
        ensure!(
            replayed.all(|record| record.kind != Kind::MinimalWal),
            "it replays WAL that leaves changes out"
        );
        if self.is_harmed || self.tally.backups_expired > 0 {
            self.read_all_of(plan)?;
        }
        self.tally.points_reached += 1;
        Ok(())
    }

    pub fn read_all_of(&self, plan: &Plan) -> Result<()> {
        read_tables(&Snapshot::open(&self.cluster, &plan.backup.id)?)?;
        for number in plan.wal.numbers(plan.backup.start_lsn..plan.survey.read_to()) {
            plan.wal.open(number)?.check()?;
        }
        Ok(())
    }

    fn is_readable(&self, server: &Server, lsn: Lsn) -> Result<bool> {
        let segment = Segment { timeline: server.timeline, number: segment_size().number_of(lsn) };
        Ok(unless_lost(self.cluster.open_segment(segment).and_then(|file| file.check()))?.is_some())
    }

    /// Without `--timeline`, a plan follows production, or refuses because of a stray.
    fn check_branch(&mut self, history: &ClusterHistory, status: &ClusterStatus) -> Result<()> {
        let production = &self.servers[self.production];
        // If all that would show production is lost, nothing can tell.
        let since = self
            .stray
            .and_then(|stray| self.servers[stray].commits().find(|it| it.timeline.0 as usize == stray + 1));
        let mut own = production.commits().filter(|it| {
            it.timeline == production.timeline && since.is_none_or(|since| it.time > since.time)
        });
        let is_known = !self.is_harmed
            || own.try_fold(false, |any, it| anyhow::Ok(any || self.is_readable(production, it.lsn)?))?;
        match Plan::make(history, &Goal::default()) {
            Ok(plan) => ensure!(
                plan.wal.timeline() == production.timeline
                    || !is_known
                    || self.is_harmed && self.stray.is_some(),
                "the latest is taken to be timeline {}, but production is on {}",
                plan.wal.timeline(),
                production.timeline
            ),
            Err(error) if error.kind() == ErrorKind::Ambiguous => {
                ensure!(self.stray.is_some(), "there is no stray, but {error}");
                ensure!(!status.healthy, "status is healthy, though {error}");
                self.tally.branches_refused += 1;
            }
            Err(error) => ensure!(
                !status.healthy || status.backups.is_empty() || self.servers.len() > 1,
                "status is healthy, though {error}"
            ),
        }
        Ok(())
    }

    /// An outage fails a plan or leaves it as it is. It is never taken for absence or damage.
    fn check_outage(&mut self, history: &ClusterHistory) -> Result<()> {
        let server = &self.servers[self.production];
        let Some(commit) = server.commits().next_back() else { return Ok(()) };
        let goal =
            Goal { target: Target::Time(commit.time), timeline: Some(server.timeline), ..Goal::default() };
        let outline = |plan: pgreel_base::Result<Plan>| {
            plan.map(|it| (it.survey.replayed_to(), it.backup.id)).map_err(|error| error.kind())
        };
        let expected = outline(Plan::make(history, &goal));
        let keys: Vec<String> = self
            .store
            .keys()
            .into_iter()
            .filter(|key| !key.contains("/packs/") && !key.contains("/leases/"))
            .collect();
        let key = self.random.choice(keys);
        self.store.fail_reads(key.as_deref());
        let found =
            outline(ClusterHistory::take(&self.cluster).and_then(|history| Plan::make(&history, &goal)));
        self.store.fail_reads(None);
        ensure!(
            found == expected || found == Err(ErrorKind::Unavailable),
            "with an outage of {key:?}, {expected:?} became {found:?}"
        );
        Ok(())
    }
}
