//! What a cluster has in the repository, from listings and the heads of manifests.

use std::collections::BTreeSet;

use anyhow::Result;
use pgreel_repo::backup::{BackupId, BackupInfo};
use pgreel_repo::wal::ArchivedSegment;
use pgreel_repo::{Cluster, Error};
use pgreel_wal::{Segment, Timeline};

use crate::notes::{self, Confirmation};
use crate::parallel;

pub struct Inventory {
    /// By timeline, then by number.
    pub segments: Vec<ArchivedSegment>,
    /// The timelines that have a history file.
    pub histories: Vec<Timeline>,
    /// Oldest first.
    pub backups: Vec<BackupInfo>,
    /// Backups whose manifest is damaged.
    pub unreadable: Vec<(BackupId, Error)>,
    /// The synthetic backups that a drill has confirmed.
    pub confirmed: BTreeSet<BackupId>,
}

impl Inventory {
    /// Fails on any listing error, so that what it lacks is known to be absent.
    pub fn take(cluster: &Cluster) -> Result<Inventory> {
        // Backups first: all the WAL that a listed one needs is then in the listing below.
        let Backups { sound: backups, unreadable } = Backups::read(cluster)?;
        let threads = cluster.repository().lookups();
        let segments =
            parallel::map(cluster.segment_folders()?, threads, |folder| cluster.segments_in(folder))?
                .concat();
        let histories = cluster.histories()?;
        let confirmed = notes::backups_with::<Confirmation>(cluster)?;
        cluster.repository().confirm_present()?;
        Ok(Inventory { segments, histories, backups, unreadable, confirmed })
    }

    pub fn has(&self, segment: Segment) -> bool {
        self.segments.binary_search_by_key(&segment, |archived| archived.segment).is_ok()
    }

    /// The segments of one timeline, in order.
    pub fn on(&self, timeline: Timeline) -> &[ArchivedSegment] {
        let from = self.segments.partition_point(|archived| archived.segment.timeline < timeline);
        let to = self.segments.partition_point(|archived| archived.segment.timeline <= timeline);
        &self.segments[from..to]
    }

    /// The timelines that have a segment or a backup.
    pub fn timelines(&self) -> BTreeSet<Timeline> {
        let of_backups = self.backups.iter().map(|backup| backup.end_timeline);
        let runs = self.segments.chunk_by(|a, b| a.segment.timeline == b.segment.timeline);
        runs.map(|run| run[0].segment.timeline).chain(of_backups).collect()
    }
}

pub(crate) struct Backups {
    /// Oldest first.
    pub sound: Vec<BackupInfo>,
    pub unreadable: Vec<(BackupId, Error)>,
}

impl Backups {
    pub(crate) fn read(cluster: &Cluster) -> Result<Backups> {
        let read = |id: BackupId| match cluster.backup_info(&id) {
            Err(error) if !error.is_loss() => Err(error),
            info => Ok((id, info)),
        };
        let mut backups = Backups { sound: Vec::new(), unreadable: Vec::new() };
        for (id, info) in parallel::map(cluster.backup_ids()?, cluster.repository().lookups(), read)? {
            match info {
                Ok(info) => backups.sound.push(info),
                // Expired since it was listed.
                Err(Error::Missing { .. }) => {}
                Err(error) => backups.unreadable.push((id, error)),
            }
        }
        backups.sound.sort_by_key(|info| (info.time, info.end_lsn));
        Ok(backups)
    }
}
