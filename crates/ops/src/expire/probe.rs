//! A cheap look at what a backup needs, before others are removed on the strength of it. Only heads are read.

use std::collections::BTreeSet;

use pgreel_base::{Result, parallel, unless_lost};
use pgreel_history::ClusterHistory;
use pgreel_repo::backup::{BackupId, BackupInfo, PackId};
use pgreel_repo::notes;
use pgreel_snapshot::Snapshot;

use super::live::Live;
use super::packs::unless_damaged;

pub(super) struct Probe<'a> {
    history: &'a ClusterHistory,
    /// By name: those that `verify` noted, and those found here.
    pub damaged_packs: BTreeSet<String>,
    seen_packs: BTreeSet<PackId>,
    seen_backups: BTreeSet<BackupId>,
}

impl<'a> Probe<'a> {
    pub(super) fn new(history: &'a ClusterHistory) -> Result<Probe<'a>> {
        Ok(Probe {
            history,
            damaged_packs: notes::damaged_packs(&history.cluster)?,
            seen_packs: BTreeSet::new(),
            seen_backups: BTreeSet::new(),
        })
    }

    /// Looks at the packs in use that it has not seen yet, in the generation that a restore reads.
    pub(super) fn finds_damaged_packs(&mut self, live: &Live) -> Result<bool> {
        let (cluster, known) = (&self.history.cluster, self.damaged_packs.len());
        let unseen = live.pack_ids().filter(|&id| self.seen_packs.insert(id));
        let unseen: Vec<_> = unseen.filter_map(|id| live.packs[&id].generations.last()).collect();
        let damaged = parallel::map(unseen, cluster.repository().lookups(), |pack| {
            unless_damaged(cluster.check_pack_head(pack)).map(|sound| sound.is_none().then_some(pack.id))
        })?;
        self.damaged_packs.extend(damaged.iter().flatten().map(PackId::to_string));
        Ok(self.damaged_packs.len() > known)
    }

    /// Looks at a backup's label, control file and own WAL, unless it has before.
    pub(super) fn finds_fault(&mut self, backup: &BackupInfo) -> Result<bool> {
        if !self.seen_backups.insert(backup.id.clone()) {
            return Ok(false);
        }
        let opens = unless_lost(Snapshot::open(&self.history.cluster, &backup.id))?.is_some();
        Ok(!opens || self.history.probe_wal(backup)?.is_some())
    }
}
