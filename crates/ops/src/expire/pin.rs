//! `pin` and `unpin`.

use anyhow::{Result, ensure};
use jiff::Timestamp;
use pgreel_base::refused;
use pgreel_repo::backup::BackupId;
use pgreel_repo::{Cluster, Work};

use pgreel_repo::notes::{self, Pin};

/// Keeps a backup from `expire`.
pub fn pin(cluster: &Cluster, id: &BackupId) -> Result<()> {
    // An `expire` that has already read the pins must finish first, or the pin would promise what it cannot keep.
    let lease = cluster.lease(Work::Pin)?;
    ensure_exists(cluster, id)?;
    cluster.put_note(id.as_str(), &Pin { time: Timestamp::now() })?;
    Ok(lease.confirm()?)
}

/// Leaves a backup to `expire` again.
pub fn unpin(cluster: &Cluster, id: &BackupId) -> Result<()> {
    if notes::backups_with::<Pin>(cluster)?.contains(id) {
        return Ok(cluster.delete_note::<Pin>(id.as_str())?);
    }
    ensure_exists(cluster, id)
}

fn ensure_exists(cluster: &Cluster, id: &BackupId) -> Result<()> {
    ensure!(
        cluster.backup_ids()?.contains(id),
        refused!("cluster {} has no backup {id}", cluster.identity().system_id)
            .with_hint("`pgreel status` lists the backups, and --cluster names another cluster.")
    );
    Ok(())
}
