//! What jobs leave in the repository for each other.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use pgreel_repo::backup::{BackupId, BackupInfo, BackupKind};
use pgreel_repo::{Cluster, Note, Result};
use pgreel_wal::{Segment, Timeline};
use serde::{Deserialize, Serialize};

/// The name of a note of which a cluster has only one.
pub const LAST: &str = "last";

/// `expire` keeps the backup that this is named after.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pin {
    pub time: Timestamp,
}

impl Note for Pin {
    const FOLDER: &str = "pins";
}

/// `drill --compare` found that the synthetic backup which this is named after agrees with PostgreSQL's own replay.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Confirmation {
    pub time: Timestamp,
}

impl Note for Confirmation {
    const FOLDER: &str = "confirmations";
}

/// The result of the last drill, named [`LAST`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Drill {
    pub time: Timestamp,
    /// Absent if the drill failed before it had chosen one.
    pub backup: Option<BackupId>,
    pub success: bool,
    /// How long recovery took.
    pub seconds: f64,
    pub compared: bool,
}

impl Note for Drill {
    const FOLDER: &str = "drills";
}

/// The result of the last `verify`, named [`LAST`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Verification {
    pub time: Timestamp,
    pub success: bool,
    /// The backups whose files could not be read back.
    pub broken_backups: Vec<BackupId>,
}

impl Note for Verification {
    const FOLDER: &str = "verifications";
}

/// `verify` could not read back the pack that this is named after, so no new backup may share its extents.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DamagedPack {
    pub time: Timestamp,
}

impl Note for DamagedPack {
    const FOLDER: &str = "damaged-packs";
}

/// How far `expire` has removed WAL, named [`LAST`]. It tells what is absent on purpose from what is lost.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Horizon {
    /// By timeline, the segment number below which only the WAL that a backup needs is kept.
    pub kept_from: BTreeMap<Timeline, u64>,
}

impl Note for Horizon {
    const FOLDER: &str = "horizon";
}

impl Horizon {
    pub fn on(&self, timeline: Timeline) -> u64 {
        self.kept_from.get(&timeline).copied().unwrap_or(0)
    }

    pub fn has_passed(&self, segment: Segment) -> bool {
        segment.number < self.on(segment.timeline)
    }
}

/// The backups that a note of this kind is named after, from one listing.
pub fn backups_with<N: Note>(cluster: &Cluster) -> Result<BTreeSet<BackupId>> {
    Ok(cluster.list_notes::<N>()?.iter().filter_map(|note| note.name.parse().ok()).collect())
}

/// The names of the packs that have a [`DamagedPack`] note.
pub(crate) fn damaged_packs(cluster: &Cluster) -> Result<BTreeSet<String>> {
    Ok(cluster.list_notes::<DamagedPack>()?.into_iter().map(|note| note.name).collect())
}

/// The backups whose files the last `verify` could not read back.
pub(crate) fn broken_backups(cluster: &Cluster) -> Result<Vec<BackupId>> {
    Ok(readable::<Verification>(cluster, LAST)?.map(|last| last.broken_backups).unwrap_or_default())
}

/// Whether a backup was read from a server, or is among the `confirmed`.
pub fn is_trusted(backup: &BackupInfo, confirmed: &BTreeSet<BackupId>) -> bool {
    backup.kind != BackupKind::Synthetic || confirmed.contains(&backup.id)
}

/// The note, unless it is absent or damaged. Reporting the damage is left to `verify`.
pub(crate) fn readable<N: Note>(cluster: &Cluster, name: &str) -> Result<Option<N>> {
    cluster.note(name).or_else(|error| if error.is_loss() { Ok(None) } else { Err(error) })
}
