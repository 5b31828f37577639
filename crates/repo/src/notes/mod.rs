//! What jobs leave in the repository for each other: small facts beside the data. Unlike data, they can be replaced.

mod access;
mod copies;
mod divergence;
mod pack_checks;
mod wal_hold;

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use pgreel_base::Result;
use pgreel_wal::{Lsn, Segment, Timeline};
use serde::{Deserialize, Serialize};

pub use access::Note;
pub use copies::{Arrivals, Copied, CopyProgress, LastSync};
pub use divergence::Divergence;
pub use pack_checks::{PackChecks, oldest_check};
pub use wal_hold::WalHold;

use crate::Cluster;
use crate::backup::{BackupId, BackupInfo, BackupKind};

/// The name of a note of which a cluster has only one.
pub const LAST: &str = "last";

/// `expire` keeps the backup that this is named after.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pin {
    pub time: Timestamp,
    pub note: Option<String>,
    pub until: Option<Timestamp>,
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

/// `drill --compare` found that the backup which this is named after differs from PostgreSQL's own replay.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Refutation {
    pub time: Timestamp,
    pub problem: String,
}

impl Note for Refutation {
    const FOLDER: &str = "refutations";
}

/// The files of the backup that this is named after could not all be read back.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BrokenBackup {
    pub time: Timestamp,
    pub problem: String,
}

impl BrokenBackup {
    pub fn new(time: Timestamp, damage: &str) -> BrokenBackup {
        BrokenBackup { time, problem: format!("it was found damaged: {damage}") }
    }
}

impl Note for BrokenBackup {
    const FOLDER: &str = "broken-backups";
}

/// An operator has said that the timeline whose number this is named after is not the cluster's present.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Abandonment {
    pub time: Timestamp,
}

impl Note for Abandonment {
    const FOLDER: &str = "abandoned-timelines";
}

/// In the segment that this is named after, a server began to run with `wal_level = minimal`. No recovery can pass that.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MinimalWal {
    pub lsn: Lsn,
}

impl Note for MinimalWal {
    const FOLDER: &str = "minimal-wal";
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

/// The pack that this is named after could not be read back, so no new backup may share its pages.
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
    // Every `expire` reads this note, and archiving does not. One that knew no bundles would remove sound backups.
    const FORMAT: u16 = 2;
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
pub fn damaged_packs(cluster: &Cluster) -> Result<BTreeSet<String>> {
    Ok(cluster.list_notes::<DamagedPack>()?.into_iter().map(|note| note.name).collect())
}

/// Whether a backup was read from a server, or is among the `confirmed`.
pub fn is_trusted(backup: &BackupInfo, confirmed: &BTreeSet<BackupId>) -> bool {
    backup.kind != BackupKind::Synthetic || confirmed.contains(&backup.id)
}

/// The note, unless it is absent or damaged. Reporting the damage is left to `verify`.
pub fn readable<N: Note>(cluster: &Cluster, name: &str) -> Result<Option<N>> {
    Ok(pgreel_base::unless_lost(cluster.note(name))?.flatten())
}

/// For a note that says where it came from.
pub(crate) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}
