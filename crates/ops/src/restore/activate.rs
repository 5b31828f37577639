//! `restore --activate`: lets an inert copy replace its original, once that has ended.

use std::path::Path;

use anyhow::{Result, ensure};
use jiff::{SignedDuration, Timestamp};
use pgreel_base::refused;
use pgreel_history::ClusterHistory;
use pgreel_repo::Cluster;
use pgreel_wal::{FileName, History};

use super::settings;
use crate::clusters::copy::{Branch, ensure_original_has_ended, ensure_whole, timeline_is_taken};
use crate::clusters::{contradiction, owner_of};

/// Makes an inert copy the real thing, from its next start on. Gives the names of the settings that are as before.
pub fn activate(cluster: &Cluster, root: &Path) -> Result<Vec<String>> {
    ensure!(
        settings::is_inert(root)?,
        refused!("{} is not an inert copy", root.display())
            .with_detail("Only a directory that `restore` made without --archive is, until it is activated.")
    );
    let wanted = cluster.identity().system_id;
    if let Some(owner) = owner_of(root).filter(|&owner| owner != wanted) {
        return Err(contradiction(&root.display().to_string(), owner, wanted).into());
    }
    let (archive, branch) = (ClusterHistory::take(cluster)?, branch_of(root)?);
    if let Some(timeline) = branch.as_ref().and_then(|branch| branch.history.as_ref()).map(History::timeline)
    {
        ensure!(
            !archive.inventory.histories.contains(&timeline)
                && !archive.inventory.timelines().contains(&timeline),
            timeline_is_taken(
                timeline,
                "This copy has archived nothing, so what the archive has of it is another's."
            )
        );
    }
    ensure_original_has_ended(&archive, root, branch.as_ref())?;
    settings::end_inertness(root)
}

/// `None` until the copy has been promoted.
fn branch_of(root: &Path) -> Result<Option<Branch>> {
    if ["recovery.signal", "standby.signal"].iter().any(|name| root.join(name).exists()) {
        return Ok(None);
    }
    let mut newest = None;
    for entry in fs_err::read_dir(root.join("pg_wal"))? {
        let entry = entry?;
        if let Some(FileName::History(timeline)) = entry.file_name().to_str().and_then(FileName::parse) {
            newest = newest.max(Some((timeline, entry.path())));
        }
    }
    let Some((timeline, path)) = newest else { return Ok(None) };
    // The promotion wrote the file, whose time may be coarse.
    let time = Timestamp::try_from(fs_err::metadata(&path)?.modified()?)? + SignedDuration::from_secs(1);
    let content = fs_err::read(path)?;
    ensure_whole(&content)?;
    Ok(Some(Branch::promoted(History::parse(timeline, &content)?, time)))
}
