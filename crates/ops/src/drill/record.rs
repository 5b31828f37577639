//! Which drill `status` shows. It stands for the restore that an operator would run now.

use pgreel_base::Result;
use pgreel_history::{ClusterHistory, Goal, Plan, Target};
use pgreel_repo::Cluster;
use pgreel_repo::backup::BackupId;
use pgreel_repo::notes::{self, Drill, LAST};
use pgreel_wal::Lsn;

/// How a drill stands to the cluster's present.
pub(super) struct Scope {
    /// It follows the live timeline to the end, from the backup that `restore` would take or a newer one.
    is_present: bool,
    end: Lsn,
    /// The backups on the same timeline that are newer than the drill's.
    newer: Vec<BackupId>,
}

impl Scope {
    pub(super) fn of(history: &ClusterHistory, goal: &Goal, plan: &Plan) -> Scope {
        let is_as_good = |usual: Plan| {
            usual.wal.timeline() == plan.wal.timeline() && usual.backup.end_lsn <= plan.backup.end_lsn
        };
        let is_usual = goal.backup.is_none() && goal.timeline.is_none();
        let backups = history.inventory.backups.iter();
        let newer = backups.filter(|it| plan.wal.leads_from(it) && it.end_lsn > plan.backup.end_lsn);
        Scope {
            is_present: plan.target == Target::Latest
                && (is_usual || Plan::make(history, &Goal::default()).is_ok_and(is_as_good)),
            end: plan.survey.replayed_to(),
            newer: newer.map(|backup| backup.id.clone()).collect(),
        }
    }

    /// `reached` is where a drill that passed has ended.
    pub(super) fn record(&self, cluster: &Cluster, drill: &Drill, reached: Option<Lsn>) -> Result<()> {
        let failure = notes::readable::<Drill>(cluster, LAST)?.filter(|last| !last.success);
        let failed_backup = failure.as_ref().and_then(|last| last.backup.as_ref());
        if let Some(id) = failed_backup.filter(|id| self.newer.contains(id)) {
            tracing::warn!("status goes on showing the failed drill of backup {id}, which is newer");
        } else if drill.success && !self.is_present {
            tracing::info!(
                "status does not show this drill, since a restore would take another backup or timeline"
            );
        } else if failure.is_some() && reached.is_some_and(|reached| reached < self.end) {
            tracing::warn!("status goes on showing the failed drill, since this one stopped early");
        } else {
            cluster.put_note(LAST, drill)?;
        }
        Ok(())
    }
}
