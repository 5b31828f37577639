//! `status`: what a cluster can be restored to, from listings and a few summaries.
//!
//! The names of the fields here are those of `status --json`, on which monitoring relies. Add to them; never rename.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use pgreel_base::Error;
use pgreel_repo::backup::{BackupId, BackupInfo};
use pgreel_repo::{ClusterName, Repository, SystemId};
use pgreel_wal::{Major, Timeline};
use serde::Serialize;

pub use crate::copies::CopyStatus;

use crate::clusters::{Registered, Registry, Standing, Unreadable, choose_cluster};
use pgreel_history::ClusterHistory;
use pgreel_history::{BackupProblem, DamagedSegment, Gap, Reach, Rival, TimelineStatus};
use pgreel_repo::notes::{self, Drill, LAST, LastSync, Pin, Verification};

/// A backup from a server whose clock was this far ahead has no known age. An age of 0 would silence the alert.
const FAR_AHEAD: SignedDuration = SignedDuration::from_hours(1);

#[derive(Debug, Serialize)]
pub struct Status {
    pub repository: String,
    pub encrypted: bool,
    /// What the ages are measured from.
    pub time: Timestamp,
    /// Oldest first.
    pub clusters: Vec<ClusterStatus>,
    pub unreadable_clusters: Vec<UnreadableCluster>,
}

/// A cluster whose registration is damaged, or is of a major that only a later release knows.
#[derive(Debug, Serialize)]
pub struct UnreadableCluster {
    pub system_id: SystemId,
    pub name: Option<ClusterName>,
    pub current: bool,
    pub error: Error,
}

#[derive(Debug, Serialize)]
pub struct ClusterStatus {
    pub system_id: SystemId,
    pub name: Option<ClusterName>,
    pub major: Major,
    pub segment_size: u64,
    /// Whether it is live: neither retired nor upgraded.
    pub current: bool,
    /// The cluster that `pg_upgrade` made from it.
    pub upgraded_to: Option<SystemId>,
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
    /// Objects that the newest backup needs, and that are gone though no job has noted it yet.
    pub missing_objects: BTreeSet<String>,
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
    /// The repositories that `sync` has copied this one to.
    pub copies: Vec<CopyStatus>,
    /// Present if this repository is such a copy.
    pub last_sync: Option<LastSync>,
}

#[derive(Debug, Serialize)]
pub struct BackupStatus {
    #[serde(flatten)]
    pub info: BackupInfo,
    pub pinned: bool,
    pub pin_note: Option<String>,
    pub pinned_until: Option<Timestamp>,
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
    let registry = Registry::read(repository)?;
    if wanted.is_some_and(|wanted| registry.ids().all(|id| id != wanted)) {
        // Its error lists the clusters that there are.
        choose_cluster(repository, wanted)?;
    }
    let is_wanted = |id| wanted.is_none_or(|wanted| wanted == id);
    let clusters = registry.clusters.iter().filter(|it| is_wanted(it.id()));
    let unreadable = registry.unreadable.into_iter().filter(|it| is_wanted(it.system_id));
    let report = |Unreadable { system_id, name, live, error }| UnreadableCluster {
        system_id,
        name,
        current: live,
        error,
    };
    let time = repository.now();
    Ok(Status {
        repository: repository.location().to_string(),
        encrypted: repository.master_key().is_some(),
        time,
        clusters: clusters.map(|it| of_cluster(it, time)).collect::<Result<_>>()?,
        unreadable_clusters: unreadable.map(report).collect(),
    })
}

fn of_cluster(registered: &Registered, now: Timestamp) -> Result<ClusterStatus> {
    let cluster = &registered.cluster;
    let history = ClusterHistory::take(cluster)?;
    let (inventory, broken) = (&history.inventory, history.broken_backups());
    let Reach { timelines, gaps, damage } = Reach::of(&history, &broken)?;
    let backups = backups(&history, &broken)?;
    if let Some(newest) = inventory.backups.iter().rfind(|backup| backup.server_version.is_some()) {
        crate::releases::warn_if_unproven(newest);
    }
    let last_drill: Option<Drill> = notes::readable(cluster, LAST)?;

    let last_backup_time = backups.iter().rfind(|backup| backup.restorable).map(|backup| backup.info.time);
    let archived = inventory.segments.iter().map(|segment| segment.modified);
    let archived = archived.chain(inventory.tails.iter().map(|tail| tail.modified));
    let last_wal_time = archived.chain(timelines.iter().filter_map(|line| line.unfinished_time)).max();
    let age = |time: Timestamp| now.duration_since(time).as_secs().max(0) as u64;
    let oldest_check_time = notes::oldest_check(cluster)?;
    let rivals = history.rivals()?;
    let has_corrupt_pages = backups.last().is_some_and(|backup| backup.info.corrupt_pages > 0);
    let is_cut_off = gaps.is_empty() && broken.is_empty() && is_cut_off(&history, &timelines);
    if is_cut_off {
        tracing::warn!(
            "no backup leads to the end of the archive: the last was lost after `expire` had removed the WAL before it. Take a backup"
        );
    }
    let newest = inventory.backups.last().filter(|newest| !broken.contains_key(&newest.id));
    let missing_objects = newest
        .map(|newest| pgreel_snapshot::missing_objects(cluster, &newest.id))
        .transpose()?
        .unwrap_or_default();
    let faultless = broken.is_empty()
        && missing_objects.is_empty()
        && gaps.is_empty()
        && damage.is_empty()
        && history.without_history.is_empty();
    Ok(ClusterStatus {
        system_id: cluster.identity().system_id,
        name: registered.name.clone(),
        major: cluster.identity().major,
        segment_size: cluster.segment_size().bytes(),
        current: registered.is_live(),
        upgraded_to: match registered.standing {
            Standing::UpgradedTo(successor) => Some(successor),
            Standing::Live | Standing::Retired => None,
        },
        healthy: faultless
            && !is_cut_off
            && rivals.is_empty()
            && !has_corrupt_pages
            && last_drill.as_ref().is_none_or(|drill| drill.success)
            && history.verification.as_ref().is_none_or(|last| last.success),
        last_backup_time,
        last_backup_age_seconds: last_backup_time
            .filter(|time| time.duration_since(now) < FAR_AHEAD)
            .map(age),
        oldest_check_time,
        oldest_check_age_seconds: oldest_check_time.map(age),
        last_wal_time,
        last_wal_age_seconds: last_wal_time.map(age),
        last_recoverable_time: timelines.iter().flat_map(|line| &line.windows).map(|it| it.end_time).max(),
        backups,
        unreadable_backups: inventory.unreadable.iter().map(|(id, _)| id.clone()).collect(),
        missing_objects,
        timelines,
        competing_timelines: rivals,
        gaps,
        damage,
        space: space(&history)?,
        last_drill,
        copies: crate::copies::lags(&history, now)?,
        last_sync: notes::readable(cluster, LAST)?,
        missing_histories: history.without_history,
        last_verify: history.verification,
    })
}

fn backups(
    history: &ClusterHistory,
    broken: &BTreeMap<BackupId, BackupProblem>,
) -> Result<Vec<BackupStatus>> {
    let pins = notes::backups_with::<Pin>(&history.cluster)?;
    let describe = |info: &BackupInfo| {
        let pinned = pins.contains(&info.id);
        let pin: Option<Pin> =
            if pinned { notes::readable(&history.cluster, info.id.as_str())? } else { None };
        Ok(BackupStatus {
            info: info.clone(),
            pinned,
            pinned_until: pin.as_ref().and_then(|pin| pin.until),
            pin_note: pin.and_then(|pin| pin.note),
            trusted: notes::is_trusted(info, &history.inventory.confirmed),
            restorable: !broken.contains_key(&info.id),
            problem: broken.get(&info.id).map(ToString::to_string),
        })
    };
    history.inventory.backups.iter().map(describe).collect()
}

/// Whether the newest timeline can be recovered only up to WAL that `expire` has removed, which counts as no gap.
fn is_cut_off(history: &ClusterHistory, timelines: &[TimelineStatus]) -> bool {
    let newest = timelines.iter().find(|line| Some(line.timeline) == history.newest_timeline());
    let last_run = newest.and_then(|line| history.wal(line.timeline)?.stored.last().cloned());
    let last_window = newest.and_then(|line| line.windows.last());
    last_run
        .zip(last_window)
        .is_some_and(|(run, window)| window.start_lsn < history.cluster.segment_size().start_of(run.start))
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
