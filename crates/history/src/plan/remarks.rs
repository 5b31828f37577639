//! What an operator should know of a plan that will work.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use pgreel_base::Result;
use pgreel_datadir::Encoding;
use pgreel_repo::wal::WalEventKind;

use super::{Plan, Target};
use crate::{ClusterHistory, instant, postgres_time};

impl Plan {
    /// Warns of what the plan passes over or leaves out. A job calls it once, for the plan that it carries out.
    pub fn warn(&self, history: &ClusterHistory) -> Result<()> {
        self.warn_of_backups(history);
        if let Some(obstacle) = &self.survey.obstacle {
            tracing::warn!("{obstacle}, so recovery from the archive ends early. {}", self.last_point());
        }
        self.warn_of_namesakes(history)?;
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
        if self.backup.corrupt_pages > 0 {
            tracing::warn!(
                "backup {} holds pages that the server had corrupt ({}), and so will the result, unless the WAL replaces them",
                self.backup.id,
                self.backup.corrupt_pages
            );
        }
    }

    fn warn_of_namesakes(&self, history: &ClusterHistory) -> Result<()> {
        let (Target::Name(wanted), Some(stop)) = (&self.achieved, self.survey.stop) else { return Ok(()) };
        let (mut points, mut to) = (BTreeSet::new(), self.wal.last().unwrap_or(0));
        for backup in history.inventory.backups.iter().rev().filter(|backup| self.wal.leads_from(backup)) {
            let from = self.wal.cluster.segment_size().number_of(backup.start_lsn);
            self.wal.walk(from..=to, |stretch| {
                points.extend(stretch.facts.events.iter().filter_map(|event| match &event.what {
                    WalEventKind::RestorePoint { name, time } if Encoding::any_spells(name, wanted) => {
                        Some((event.lsn, *time))
                    }
                    _ => None,
                }));
                Ok(ControlFlow::<()>::Continue(()))
            })?;
            to = from;
        }
        if points.len() > 1 {
            let last = points.iter().skip(points.len().saturating_sub(10));
            let list: Vec<String> =
                last.map(|&(lsn, time)| format!("{lsn} at {}", postgres_time(instant(time)))).collect();
            tracing::warn!(
                "{} restore points have this name, and the one at {} is taken; --lsn takes another. The last are: {}",
                points.len(),
                stop.lsn,
                list.join(", ")
            );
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
