//! What an operator should know of a plan that will work.

use pgreel_base::{Result, unless_lost};
use pgreel_repo::notes::{self, Drill, LAST};

use super::{Plan, Target};
use crate::ClusterHistory;

impl Plan {
    /// Warns of what the plan passes over or leaves out. A job calls it once, for the plan that it carries out.
    pub fn warn(&self, history: &ClusterHistory) -> Result<()> {
        self.warn_of_backups(history);
        if let Some(obstacle) = &self.survey.obstacle {
            tracing::warn!("{obstacle}, so recovery from the archive ends early. {}", self.last_point());
        }
        self.warn_of_drops()?;
        self.warn_of_other_branches(history)
    }

    /// The part of that which also concerns a job on one transaction, for which other timelines change nothing.
    pub fn warn_of_backups(&self, history: &ClusterHistory) {
        for (id, problem) in history.broken_backups() {
            let is_newer = history
                .inventory
                .backup(&id)
                .is_none_or(|it| self.wal.leads_from(it) && it.end_lsn >= self.backup.end_lsn);
            if id != self.backup.id && is_newer {
                tracing::warn!("backup {id} is damaged, and is passed over: {problem}");
            } else if id == self.backup.id {
                tracing::warn!("backup {id} is used though it failed a check: {problem}");
            }
        }
        if let Ok(Some(Drill { success: false, backup: Some(id), .. })) =
            notes::readable(&history.cluster, LAST)
            && id == self.backup.id
        {
            tracing::warn!("backup {id} is used though its last drill failed; --backup chooses another");
        }
        if self.backup.corrupt_pages > 0 {
            tracing::warn!(
                "backup {} holds pages that the server had corrupt ({}), and so will the result, unless the WAL replaces them",
                self.backup.id,
                self.backup.corrupt_pages
            );
        }
    }

    fn warn_of_drops(&self) -> Result<()> {
        let stop = self.survey.replayed_to();
        match (&self.achieved, &self.target) {
            (Target::Xid(xid), Target::Lsn(_)) => tracing::warn!(
                "transaction {xid} is a drop, which takes effect before it commits. Recovery stops where it began, at \
                 {stop}, and leaves out what others committed while it ran"
            ),
            (Target::Time(_), _) => {
                if let Some(xid) = unless_lost(self.survey.drops.running_at(&self.wal, stop))?.flatten() {
                    tracing::warn!(
                        "at that time transaction {xid} was dropping a database or a tablespace, which the result cannot \
                         use; --xid {xid} --exclusive stops before the drop began"
                    );
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn warn_of_other_branches(&self, history: &ClusterHistory) -> Result<()> {
        let (chosen, inventory) = (self.wal.timeline(), &history.inventory);
        for &other in inventory.timelines().difference(&inventory.abandoned).filter(|&&other| other != chosen)
        {
            match (self.wal.history.span(other), history.wal(other)) {
                (Some(span), Some(wal))
                    if self.survey.replayed_to() > span.end && wal.has_work_from(span.end)? =>
                {
                    tracing::warn!(
                        "timeline {other} went on after the restored one branched off it at {}. What was committed on it since is left out; \
                     --timeline {other} restores that instead",
                        span.end
                    )
                }
                (None, _) if other > chosen => tracing::warn!(
                    "timeline {other} is more recent than timeline {chosen}, which is restored"
                ),
                _ => {}
            }
        }
        Ok(())
    }
}
