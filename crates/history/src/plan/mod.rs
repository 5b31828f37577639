//! Choosing the timeline and the backup, and proving that the target can be reached, before a byte is copied.

mod choice;
mod doubts;
mod drops;
mod epoch;
mod remarks;
mod survey;
mod target;

use pgreel_base::{Error, ErrorKind, Result};
use pgreel_repo::backup::{BackupId, BackupInfo};
use pgreel_wal::Timeline;
use pgreel_wal::layout::LongPageHeader;

pub use epoch::FullXid;
pub use survey::{Checkpoint, Survey};
pub use target::{Stop, Target};

use crate::{ClusterHistory, Obstacle, TimelineWal, instant, postgres_time};

/// Where recovery is to lead, and from where it may start.
#[derive(Clone, Debug, Default)]
pub struct Goal {
    pub target: Target,
    /// That of a transaction which is the target, if it is known.
    pub epoch: Option<u32>,
    pub exclusive: bool,
    pub timeline: Option<Timeline>,
    pub backup: Option<BackupId>,
    pub at_gap: AtGap,
    /// Passes over synthetic backups that no drill has confirmed.
    pub trusted_only: bool,
}

/// What to do if WAL is missing or damaged before the target.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum AtGap {
    #[default]
    Refuse,
    /// Makes the last record before the gap the target. All the WAL up to there is read back first.
    Stop,
    /// Without a target, goes as far as the WAL does and sets none: a standby can stream across the gap.
    Follow,
}

#[derive(Clone)]
pub struct Plan {
    pub wal: TimelineWal,
    pub backup: BackupInfo,
    pub survey: Survey,
    /// What PostgreSQL must be told to stop at. Where it would not find the one that was asked for, or would go too
    /// far, this is a position.
    pub target: Target,
    pub exclusive: bool,
    /// The target that the result has: the one that was asked for, unless a gap hides it.
    pub achieved: Target,
}

impl Plan {
    pub fn make(history: &ClusterHistory, goal: &Goal) -> Result<Plan> {
        let mut backups = choice::usable_backups(history, goal)?;
        let wal = choice::choose_wal(history, &backups, goal)?;
        let plan = Plan::from_one_of(history, wal, &backups, goal)?;
        if plan.backup.corrupt_pages == 0 || goal.target == Target::Immediate {
            return Ok(plan);
        }
        // A page that went bad on the server's disk comes out right from an earlier backup and the WAL.
        backups.retain(|backup| backup.corrupt_pages == 0);
        match Plan::from_one_of(history, wal, &backups, goal) {
            Ok(intact) if intact.survey.replayed_to() == plan.survey.replayed_to() => Ok(intact),
            Err(error) if error.may_pass() => Err(error),
            _ => Ok(plan),
        }
    }

    fn from_one_of(
        history: &ClusterHistory,
        wal: &TimelineWal,
        backups: &[&BackupInfo],
        goal: &Goal,
    ) -> Result<Plan> {
        let mut plan = choice::choose_backup(history, wal.clone(), backups, goal)?;
        plan.ensure_epoch(goal)?;
        plan.ensure_unambiguous(history, goal)?;
        if plan.survey.stop.is_none() {
            plan.end_without_stop(history, goal)?;
        } else if let Some(before) = plan.survey.before_drop {
            plan.stop_at(Target::Lsn(before), true)?;
        } else if let (Target::Name(name), Some(stop)) = (&plan.target, plan.survey.stop)
            && !name.is_ascii()
        {
            // PostgreSQL compares bytes, and the WAL may have the name in another encoding.
            plan.stop_at(Target::Lsn(stop.lsn), false)?;
        }
        plan.avoid_divergences(history);
        Ok(plan)
    }

    /// Has native replay hand over before WAL that it was shown to get wrong.
    fn avoid_divergences(&mut self, history: &ClusterHistory) {
        for divergence in &history.divergences {
            let lsn = divergence.agreed_to;
            if self.backup.start_lsn < divergence.found_at
                && self.wal.history.timeline_at(lsn) == divergence.timeline
                && self.survey.unsupported.as_ref().is_none_or(|(first, _)| lsn < *first)
            {
                let reason = "`pgreel drill --compare` found records that native replay gets wrong";
                self.survey.unsupported = Some((lsn, reason.into()));
            }
        }
    }

    /// The number of the last segment that recovery reads.
    pub fn last_segment(&self) -> u64 {
        *self.wal.numbers(self.backup.start_lsn..self.survey.read_to()).end()
    }

    /// No record of the reachable WAL makes PostgreSQL stop.
    fn end_without_stop(&mut self, history: &ClusterHistory, goal: &Goal) -> Result<()> {
        let (lsn, exclusive) = self.survey.last_stop;
        if self.has_passed_target(history) {
            let (lsn, exclusive) = self.survey.before_drop.map_or((lsn, exclusive), |before| (before, true));
            return self.stop_at(Target::Lsn(lsn), exclusive);
        }
        if self.survey.obstacle.is_none() {
            self.survey.obstacle = self.proof_of_more_wal(history);
        }
        match (self.survey.obstacle.clone(), goal.at_gap) {
            (None, _) if self.target == Target::Latest => Ok(()),
            (None, _) => Err(self.not_found(history)),
            (Some(_), AtGap::Follow) if self.target == Target::Latest => Ok(()),
            (Some(obstacle), AtGap::Stop) => {
                self.achieved = Target::Lsn(lsn);
                self.stop_at(Target::Lsn(lsn), exclusive)?;
                self.survey.obstacle = Some(obstacle);
                Ok(())
            }
            (Some(obstacle), _) => {
                let message = format!("{} cannot be reached: {obstacle}", self.target);
                Err(Error::new(ErrorKind::Unreachable, message)
                    .with_detail(self.last_point())
                    .with_hint(self.remedy(history, &obstacle)))
            }
        }
    }

    /// Whether the reachable WAL shows that it holds everything up to the target, though no record stops there.
    fn has_passed_target(&self, history: &ClusterHistory) -> bool {
        match self.target {
            Target::Lsn(lsn) => lsn <= self.survey.reached,
            Target::Time(time) => {
                let mut backups = history.inventory.backups.iter();
                self.survey.latest_time.is_some_and(|latest| instant(latest) >= time)
                    || backups.any(|backup| {
                        backup.time >= time
                            && (self.backup.end_lsn..=self.survey.reached).contains(&backup.end_lsn)
                            && self.wal.leads_from(backup)
                    })
            }
            _ => false,
        }
    }

    fn stop_at(&mut self, target: Target, exclusive: bool) -> Result<()> {
        self.survey =
            Survey::take(&self.wal, &self.backup, &target, exclusive, self.wal.last().unwrap_or(0))?;
        (self.target, self.exclusive) = (target, exclusive);
        Ok(())
    }

    /// A promotion from or to this timeline, or a later backup on it, proves that WAL is missing from the archive's end.
    fn proof_of_more_wal(&self, history: &ClusterHistory) -> Option<Obstacle> {
        let (timeline, reached) = (self.wal.timeline(), self.survey.reached);
        let children = history.timelines.iter().filter(|child| child.timeline() > timeline);
        let forks = children.filter_map(|child| Some((child.history.span(timeline)?.end, child.timeline())));
        for (fork, began) in forks.chain([(self.wal.fork(), timeline)]) {
            // The position of a fork may lie a page header beyond the end of the last record.
            if fork.0 > reached.0 + LongPageHeader::LEN as u64 {
                return Some(Obstacle::ForkBeyond(fork, began));
            }
        }
        let mut backups = history.inventory.backups.iter();
        let later = backups.find(|later| self.wal.leads_from(later) && later.end_lsn > reached)?;
        Some(Obstacle::BackupBeyond(later.end_lsn, later.id.clone()))
    }

    fn last_point(&self) -> String {
        let commit = match self.survey.last_commit {
            Some(time) => format!("its last commit at {}", postgres_time(instant(time))),
            None => "no commit since the backup".into(),
        };
        format!("The last reachable point is {}, with {commit}.", self.survey.reached)
    }

    fn remedy(&self, history: &ClusterHistory, obstacle: &Obstacle) -> String {
        let size = self.wal.cluster.segment_size();
        match obstacle {
            Obstacle::Missing(name) if name.segment(size).is_some_and(|at| history.inventory.horizon.has_passed(at)) => format!(
                "`pgreel expire` has removed the WAL after this backup. `--backup {} --immediate` restores the backup itself.",
                self.backup.id
            ),
            Obstacle::MinimalWal(_) => "only a backup from after that time leads further. --stop-at-gap recovers as far as it can.".into(),
            _ => "`pgreel wal push` takes missing WAL from any server that has it. --stop-at-gap recovers as far as it can.".into(),
        }
    }

    fn not_found(&self, history: &ClusterHistory) -> Error {
        let (target, timeline) = (&self.target, self.wal.timeline());
        let (message, to_archive) = match target {
            Target::Time(_) => (
                format!("nothing after {target} is archived, so commits up to then may be missing"),
                "`pgreel check`",
            ),
            Target::Lsn(_) => {
                (format!("{target} lies beyond the archived WAL of timeline {timeline}"), "pg_switch_wal()")
            }
            _ => (
                format!("{target} is not in the WAL that leads from a backup to timeline {timeline}"),
                "pg_switch_wal()",
            ),
        };
        let others =
            if history.inventory.timelines().len() > 1 { " --timeline chooses another branch." } else { "" };
        Error::new(ErrorKind::Unreachable, message).with_detail(self.last_point()).with_hint(format!(
            "without a target, all that is archived is restored. On a running server, {to_archive} archives the newest WAL.{others}"
        ))
    }
}
