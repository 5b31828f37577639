//! How far each copy of a repository lags, from the note that `sync` leaves. No copy is reached.

use jiff::Timestamp;
use pgreel_base::Result;
use pgreel_history::ClusterHistory;
use pgreel_repo::notes::{self, CopyProgress};
use serde::Serialize;

#[derive(Debug, Serialize)]
pub struct CopyStatus {
    pub repository: String,
    pub last_sync_time: Timestamp,
    /// The age of the oldest WAL or backup that the copy lacks, and 0 if it lacks none.
    pub lag_seconds: u64,
    pub lacking_segments: u64,
    pub lacking_backups: u64,
    /// How many objects and backups `sync` could not copy.
    pub faults: u64,
}

pub(crate) fn lags(history: &ClusterHistory, now: Timestamp) -> Result<Vec<CopyStatus>> {
    let mut copies = Vec::new();
    for listed in history.cluster.list_notes::<CopyProgress>()? {
        copies.extend(notes::readable(&history.cluster, &listed.name)?.map(|note| lag(history, note, now)));
    }
    copies.sort_by(|a, b| a.repository.cmp(&b.repository));
    Ok(copies)
}

fn lag(ClusterHistory { inventory, .. }: &ClusterHistory, copy: CopyProgress, now: Timestamp) -> CopyStatus {
    let segments = inventory.segments.iter().filter(|it| copy.lacks(it.segment));
    let backups = inventory.backups.iter().filter(|info| !copy.backups.contains(&info.id));
    // A tail does not say when each part of it came, so this one counts from the last look at it.
    let has_streamed = inventory.tails.iter().any(|tail| Some(tail.modified) > copy.streamed_at);
    let times =
        segments.clone().map(|archived| archived.modified).chain(backups.clone().map(|info| info.time));
    let oldest = times.chain(has_streamed.then_some(copy.time)).min();
    CopyStatus {
        lag_seconds: oldest.map_or(0, |time| now.duration_since(time).as_secs().max(1) as u64),
        lacking_segments: segments.count() as u64,
        lacking_backups: backups.count() as u64,
        last_sync_time: copy.time,
        faults: copy.faults,
        repository: copy.repository,
    }
}
