//! `status`: what a cluster can be restored to, from listings and a few summaries.
//!
//! The names of the fields here are those of `status --json`, on which monitoring relies. Add to them; never rename.

use std::collections::BTreeMap;

use anyhow::Result;
use jiff::Timestamp;
use pgreel_repo::backup::{BackupId, BackupInfo};
use pgreel_repo::{Cluster, Repository, SystemId};
use pgreel_wal::{Major, Timeline};
use serde::Serialize;

use crate::clusters::{Registry, choose_cluster};
use pgreel_history::ClusterHistory;
use pgreel_history::{BackupProblem, DamagedSegment, Gap, Reach, Rival, TimelineStatus};
use pgreel_repo::notes::{self, Drill, LAST, Pin, Verification};

#[derive(Debug, Serialize)]
pub struct Status {
    pub repository: String,
    pub encrypted: bool,
    /// What the ages are measured from.
    pub time: Timestamp,
    /// Oldest first.
    pub clusters: Vec<ClusterStatus>,
}

#[derive(Debug, Serialize)]
pub struct ClusterStatus {
    pub system_id: SystemId,
    pub major: Major,
    pub segment_size: u64,
    /// Whether it is live: neither retired nor upgraded.
    pub current: bool,
    /// No gap, no damage, no backup that cannot be restored, no corrupt page in the newest, no competing timelines, and no failure in the last drill or `verify`.
    pub healthy: bool,
    /// Of the newest backup that can be restored.
    pub last_backup_time: Option<Timestamp>,
    pub last_backup_age_seconds: Option<u64>,
    /// All that the newest backup holds was written or read back since then.
    pub oldest_check_time: Option<Timestamp>,
    pub oldest_check_age_seconds: Option<u64>,
    pub last_wal_time: Option<Timestamp>,
    pub last_wal_age_seconds: Option<u64>,
    /// The end of the latest window of any timeline.
    pub last_recoverable_time: Option<Timestamp>,
    /// Oldest first.
    pub backups: Vec<BackupStatus>,
    /// Backups of which only the id is known, since their manifest is damaged.
    pub unreadable_backups: Vec<BackupId>,
    pub timelines: Vec<TimelineStatus>,
    /// Timelines that cannot be reached, since their history file is missing or damaged.
    pub missing_histories: Vec<Timeline>,
    /// Older timelines that went on being written after the newest had begun.
    pub competing_timelines: Vec<Rival>,
    pub gaps: Vec<Gap>,
    pub damage: Vec<DamagedSegment>,
    pub space: Space,
    pub last_drill: Option<Drill>,
    pub last_verify: Option<Verification>,
}

#[derive(Debug, Serialize)]
pub struct BackupStatus {
    #[serde(flatten)]
    pub info: BackupInfo,
    pub pinned: bool,
    /// False for a synthetic backup that no `drill --compare` has confirmed.
    pub trusted: bool,
    pub restorable: bool,
    /// Why it is not.
    pub problem: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct Space {
    pub wal_segments: u64,
    /// As the server wrote them.
    pub wal_bytes: u64,
    pub wal_stored_bytes: u64,
    /// Of all backups, as they would be restored.
    pub backup_bytes: u64,
    pub backup_stored_bytes: u64,
    pub saved_bytes: u64,
}

/// The status of the `wanted` cluster, or else of every one.
pub fn status(repository: &Repository, wanted: Option<SystemId>) -> Result<Status> {
    let live: Vec<SystemId> = Registry::read(repository)?.live().collect();
    let clusters =
        if wanted.is_some() { vec![choose_cluster(repository, wanted)?] } else { repository.clusters()? };
    let time = repository.now();
    let of = |cluster: &Cluster| of_cluster(cluster, live.contains(&cluster.identity().system_id), time);
    Ok(Status {
        repository: repository.location().to_string(),
        encrypted: repository.master_key().is_some(),
        time,
        clusters: clusters.iter().map(of).collect::<Result<_>>()?,
    })
}

fn of_cluster(cluster: &Cluster, current: bool, now: Timestamp) -> Result<ClusterStatus> {
    let history = ClusterHistory::take(cluster)?;
    let (inventory, broken) = (&history.inventory, history.broken_backups());
    let Reach { timelines, gaps, damage } = Reach::of(&history, &broken)?;
    let backups = backups(&history, &broken)?;
    let last_drill: Option<Drill> = notes::readable(cluster, LAST)?;

    let last_backup_time = backups.iter().rfind(|backup| backup.restorable).map(|backup| backup.info.time);
    let archived = inventory.segments.iter().map(|segment| segment.modified);
    let archived = archived.chain(inventory.tails.iter().map(|tail| tail.modified));
    let last_wal_time = archived.chain(timelines.iter().filter_map(|line| line.unfinished_time)).max();
    let age = |time: Timestamp| now.duration_since(time).as_secs().max(0) as u64;
    let oldest_check_time = notes::oldest_check(cluster)?;
    let rivals = history.rivals()?;
    let has_corrupt_pages = backups.last().is_some_and(|backup| backup.info.corrupt_pages > 0);
    let faultless =
        broken.is_empty() && gaps.is_empty() && damage.is_empty() && history.without_history.is_empty();
    Ok(ClusterStatus {
        system_id: cluster.identity().system_id,
        major: cluster.identity().major,
        segment_size: cluster.segment_size().bytes(),
        current,
        healthy: faultless
            && rivals.is_empty()
            && !has_corrupt_pages
            && last_drill.as_ref().is_none_or(|drill| drill.success)
            && history.verification.as_ref().is_none_or(|last| last.success),
        last_backup_time,
        last_backup_age_seconds: last_backup_time.map(age),
        oldest_check_time,
        oldest_check_age_seconds: oldest_check_time.map(age),
        last_wal_time,
        last_wal_age_seconds: last_wal_time.map(age),
        last_recoverable_time: timelines.iter().flat_map(|line| &line.windows).map(|it| it.end_time).max(),
        backups,
        unreadable_backups: inventory.unreadable.iter().map(|(id, _)| id.clone()).collect(),
        timelines,
        competing_timelines: rivals,
        gaps,
        damage,
        space: space(&history)?,
        last_drill,
        missing_histories: history.without_history,
        last_verify: history.verification,
    })
}

fn backups(
    history: &ClusterHistory,
    broken: &BTreeMap<BackupId, BackupProblem>,
) -> Result<Vec<BackupStatus>> {
    let pins = notes::backups_with::<Pin>(&history.cluster)?;
    let describe = |info: &BackupInfo| BackupStatus {
        info: info.clone(),
        pinned: pins.contains(&info.id),
        trusted: notes::is_trusted(info, &history.inventory.confirmed),
        restorable: !broken.contains_key(&info.id),
        problem: broken.get(&info.id).map(ToString::to_string),
    };
    Ok(history.inventory.backups.iter().map(describe).collect())
}

fn space(ClusterHistory { cluster, inventory, .. }: &ClusterHistory) -> Result<Space> {
    let wal_segments = inventory.segments.len() as u64;
    let wal_bytes = wal_segments * cluster.segment_size().bytes();
    let wal_stored_bytes = inventory.segments.iter().map(|segment| segment.stored_bytes).sum();
    let backup_bytes = inventory.backups.iter().map(|backup| backup.bytes).sum();
    let backup_stored_bytes = cluster.stored_backup_bytes()?;
    let saved_bytes = u64::saturating_sub(wal_bytes + backup_bytes, wal_stored_bytes + backup_stored_bytes);
    Ok(Space { wal_segments, wal_bytes, wal_stored_bytes, backup_bytes, backup_stored_bytes, saved_bytes })
}
