//! `expire` never takes a point that the policy keeps, wherever it is cut off.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::{SignedDuration, Span};
use pgreel_base::ErrorKind;
use pgreel_history::{ClusterHistory, Goal, Plan, Target};
use pgreel_ops::expire::{Options, Policy};
use pgreel_repo::backup::{BackupId, BackupInfo};
use pgreel_repo::{Hold, Lease, Work};
use pgreel_snapshot::Snapshot;
use pgreel_wal::{Lsn, Timeline};

use crate::backups::{Backup, read_tables};
use crate::checks::plan;
use crate::world::World;

/// A restore that has listed the packs.
struct Reader {
    snapshot: Snapshot,
    lease: Option<Lease>,
}

impl World {
    pub fn expire(&mut self) -> Result<()> {
        self.wait(24 * 3600);
        let (keep, hours) = (self.random.usize(1..4), self.random.i64(1..120));
        let (keep, hours) =
            [(Some(keep), None), (None, Some(hours)), (Some(keep), Some(hours))][self.random.usize(..3)];
        let changes = (self.random.u8(..4) == 0).then(|| self.random.u64(..11 + self.tables as u64));
        self.steps.push(format!("expire at {} with keep {keep:?} and a window of {hours:?} hours, cut off after {changes:?} changes", self.now));
        let history = ClusterHistory::take(&self.cluster)?;
        let promised = self.promised(&history, keep, hours)?;

        let policy =
            Policy { keep, window: hours.map(|hours| Span::new().hours(hours)), ..Policy::default() };
        let reader = self.begin_reading(&promised)?;
        self.store.limit_changes(changes);
        let outcome =
            pgreel_ops::expire::expire(&self.cluster, &Options { policy, ..Options::default() }, &());
        self.store.limit_changes(None);
        match outcome.map_err(|error| pgreel_ops::describe(&error)) {
            Ok(report) => {
                self.tally.packs_combined += report.combined_packs;
                self.steps.push(format!(
                    "it removes {:?} and {} segments, and combines {} packs",
                    report.expired, report.removed_segments, report.combined_packs
                ))
            }
            Err(error) if changes.is_some() && error.may_pass() => self.tally.crashes += 1,
            Err(error) if self.is_harmed && error.kind() == ErrorKind::Refused => {
                self.steps.push(error.message().into())
            }
            Err(error) => return Err(error.into()),
        }
        reader.map_or(Ok(()), |reader| self.finish_reading(reader))?;
        self.check_independence()?;
        // A lease that was left behind lapses.
        self.pass(Duration::from_mins(11));

        let after = ClusterHistory::take(&self.cluster)?;
        self.tally.backups_expired +=
            (history.inventory.backups.len() - after.inventory.backups.len()) as u64;
        for goal in promised {
            let plan = Plan::make(&after, &goal).with_context(|| format!("expire took {goal:?}"))?;
            self.read_all_of(&plan).with_context(|| format!("expire took a part of {goal:?}"))?;
            self.tally.points_kept += 1;
        }
        let was_broken = history.broken_backups();
        for (id, problem) in after.broken_backups() {
            ensure!(was_broken.contains_key(&id), "expire broke backup {id}: {problem}");
        }
        let has_gaps =
            |history: &ClusterHistory| history.timelines.iter().any(|wal| !history.missing(wal).is_empty());
        ensure!(has_gaps(&history) || !has_gaps(&after), "expire made a gap");
        Ok(())
    }

    /// Now and then a restore runs meanwhile.
    fn begin_reading(&mut self, promised: &[Goal]) -> Result<Option<Reader>> {
        let ids: Vec<&BackupId> = promised.iter().filter_map(|goal| goal.backup.as_ref()).collect();
        let Some(id) = self.random.choice(ids).filter(|_| self.tables > 1 && self.random.bool()) else {
            return Ok(None);
        };
        let hold = Hold::new([id.clone()], Lsn(u64::MAX)..Lsn(u64::MAX));
        let lease = self.random.bool().then(|| self.cluster.lease_on(Work::Restore, hold)).transpose()?;
        self.steps.push(format!(
            "{id} is being read, {} a lease",
            if lease.is_some() { "with" } else { "without" }
        ));
        Ok(Some(Reader { snapshot: Snapshot::open(&self.cluster, id)?, lease }))
    }

    /// A kept backup reads to its end. Under a lease, its packs have not even moved.
    fn finish_reading(&mut self, Reader { snapshot, lease }: Reader) -> Result<()> {
        let (id, now) = (&snapshot.manifest.info.id, self.cluster.packs()?);
        read_tables(&snapshot).with_context(|| format!("expire broke the running restore of {id}"))?;
        let held = self.backups.iter().filter(|backup| backup.info.id == *id && lease.is_some());
        for pack in held.flat_map(Backup::packs) {
            ensure!(now.get(pack) == snapshot.pages.packs.get(pack), "expire moved pack {pack} of {id}");
        }
        self.tally.reads_across_expire += 1;
        Ok(())
    }

    /// The loss of one object must not cost backups that descend from different full ones.
    fn check_independence(&self) -> Result<()> {
        let (packs, mut full_of, mut owners) = (self.cluster.packs()?, BTreeMap::new(), BTreeMap::new());
        for backup @ Backup { info, .. } in &self.backups {
            let full = info.parent.as_ref().map_or(&info.id, |parent| full_of[parent]);
            full_of.insert(&info.id, full);
            for bundle in backup.packs().filter_map(|pack| packs.get(pack)?.bundle()) {
                ensure!(
                    *owners.entry(bundle).or_insert(full) == full,
                    "{bundle} holds packs of two full backups"
                );
            }
        }
        Ok(())
    }

    /// What can be restored now, and must be afterwards. It follows from the true order of events, not from the
    /// repository's.
    fn promised(
        &self,
        history: &ClusterHistory,
        keep: Option<usize>,
        hours: Option<i64>,
    ) -> Result<Vec<Goal>> {
        let production = &self.servers[self.production];
        let itself = |backup: &BackupInfo| Goal {
            target: Target::Immediate,
            backup: Some(backup.id.clone()),
            timeline: Some(backup.timeline),
            ..Goal::default()
        };
        let broken = history.broken_backups();
        let listed = self
            .backups
            .iter()
            .map(|backup| &backup.info)
            .filter(|info| history.inventory.backup(&info.id).is_some());
        let sound: Vec<&BackupInfo> = listed.filter(|info| !broken.contains_key(&info.id)).collect();
        let mut goals: Vec<Goal> =
            sound.iter().filter(|info| self.pinned.contains(&info.id)).map(|info| itself(info)).collect();
        goals.retain(|goal| Plan::make(history, goal).is_ok());
        // If its WAL is lost, nothing shows which timeline is production's.
        if self.is_harmed && !history.live_timelines()?.contains(&production.timeline) {
            return Ok(goals);
        }

        let leading: Vec<_> =
            sound.iter().filter(|info| production.descends_from(info.end_timeline, info.end_lsn)).collect();
        // The backups of branches that are over count too, so only production's own are sure of a place.
        let is_counted = |info: &BackupInfo| {
            info.timeline == production.timeline && self.stray.is_none_or(|it| it > self.production)
        };
        let mut kept: Vec<_> =
            leading.iter().rev().take(keep.unwrap_or(0)).filter(|info| is_counted(info)).collect();
        kept.extend(leading.last());
        let from = if hours.is_none() {
            kept.iter().map(|info| info.end_lsn).min()
        } else {
            leading.last().map(|info| info.end_lsn)
        };
        kept.extend(leading.iter().rfind(|info| info.corrupt_pages == 0));
        for info in kept {
            let goal = Goal { timeline: Some(production.timeline), ..itself(info) };
            goals.extend(Plan::make(history, &goal).is_ok().then_some(goal));
        }

        let start = hours.map(|hours| self.now - SignedDuration::from_hours(hours));
        let mut points: Vec<(Timeline, Target)> = Vec::new();
        for commit in production.commits() {
            if from.is_some_and(|from| commit.lsn >= from) || start.is_some_and(|start| commit.time >= start)
            {
                points.push((production.timeline, Target::Lsn(commit.lsn)));
            }
        }
        points.extend(start.map(|start| (production.timeline, Target::Time(start))));
        // Until an operator says which is the stray, it may be either.
        if let Some(stray) = self.stray.filter(|&stray| stray > self.production) {
            points.push((self.servers[stray].timeline, Target::Latest));
        }
        for (timeline, target) in points {
            if plan(history, timeline, target.clone())?.is_some() {
                goals.push(Goal { target, timeline: Some(timeline), ..Goal::default() });
            }
        }
        Ok(goals)
    }
}
