//! `pin` and `unpin`.

use jiff::Timestamp;
use pgreel_base::{Result, refused};
use pgreel_repo::backup::BackupId;
use pgreel_repo::notes::{self, Pin};
use pgreel_repo::{Cluster, Work};

use super::no_such_backup;

const LONGEST_NOTE: usize = 1000;

/// Keeps a backup from `expire`. This replaces an earlier pin, whose note stays unless a new one is given.
pub fn pin(cluster: &Cluster, id: &BackupId, note: Option<String>, until: Option<Timestamp>) -> Result<Pin> {
    let time = cluster.repository().now();
    if let Some(until) = until.filter(|until| *until <= time) {
        return Err(refused!("the pin would end at {until:.0}, which has passed")
            .with_hint("give a time in the future, or leave out --until for a pin without an end."));
    }
    if note.as_ref().is_some_and(|note| note.chars().count() > LONGEST_NOTE) {
        return Err(refused!("the note is longer than {LONGEST_NOTE} characters"));
    }
    // An `expire` that has already read the pins must finish first, or the pin would promise what it cannot keep.
    let lease = cluster.lease(Work::Pin)?;
    ensure_exists(cluster, id)?;
    let earlier = notes::readable::<Pin>(cluster, id.as_str())?;
    let pin =
        Pin { time, note: note.or(earlier.and_then(|pin| pin.note)).filter(|note| !note.is_empty()), until };
    cluster.put_note(id.as_str(), &pin)?;
    lease.while_held(|| Ok(pin))
}

/// Leaves a backup to `expire` again.
pub fn unpin(cluster: &Cluster, id: &BackupId) -> Result<()> {
    if notes::backups_with::<Pin>(cluster)?.contains(id) {
        return cluster.delete_note::<Pin>(id.as_str());
    }
    ensure_exists(cluster, id)
}

fn ensure_exists(cluster: &Cluster, id: &BackupId) -> Result<()> {
    if cluster.backup_ids()?.contains(id) { Ok(()) } else { Err(no_such_backup(cluster, id)) }
}
