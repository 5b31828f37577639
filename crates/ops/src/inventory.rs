//! What a cluster has in the repository, from listings and the heads of manifests.

use std::collections::BTreeSet;

use anyhow::Result;
use pgreel_repo::backup::{BackupId, BackupInfo};
use pgreel_repo::wal::{ArchivedSegment, ListedTail};
use pgreel_repo::{Cluster, Error};
use pgreel_wal::{Lsn, Segment, Timeline};

use crate::notes::{self, Confirmation};
use crate::parallel;

pub struct Inventory {
    /// By timeline, then by number.
    pub segments: Vec<ArchivedSegment>,
    /// What receivers have streamed, in the same order. The whole segment supersedes a tail, if it is there too.
    pub tails: Vec<ListedTail>,
    /// The timelines whose own WAL is all in tails.
    only_streamed: Vec<Timeline>,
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
        let tails = cluster.tails()?;
        let threads = cluster.repository().lookups();
        let segments =
            parallel::map(cluster.segment_folders()?, threads, |folder| cluster.segments_in(folder))?
                .concat();
        let histories = cluster.histories()?;
        let confirmed = notes::backups_with::<Confirmation>(cluster)?;
        cluster.repository().confirm_present()?;
        let mut inventory = Inventory {
            segments,
            tails,
            only_streamed: Vec::new(),
            histories,
            backups,
            unreadable,
            confirmed,
        };
        for timeline in inventory.tails.iter().map(|tail| tail.segment.timeline).collect::<BTreeSet<_>>() {
            if inventory.on(timeline).is_empty() && inventory.has_streamed_own_wal(cluster, timeline)? {
                inventory.only_streamed.push(timeline);
            }
        }
        Ok(inventory)
    }

    /// A timeline's first segment begins with a copy of its parent's WAL. Until its tail is past that, the parent may
    /// have more.
    fn has_streamed_own_wal(&self, cluster: &Cluster, timeline: Timeline) -> Result<bool> {
        match cluster.history(timeline) {
            Ok(Some(history)) => {
                self.is_streamed_past(cluster, timeline, history.span(timeline).unwrap_or_default().start)
            }
            Err(error) if !error.is_loss() => Err(error.into()),
            // Whoever follows the timeline reports this.
            _ => Ok(true),
        }
    }

    /// Whether more of a timeline than `lsn` was written to a tail.
    pub fn is_streamed_past(&self, cluster: &Cluster, timeline: Timeline, lsn: Lsn) -> Result<bool> {
        let Some(last) = self.tails.iter().rfind(|tail| tail.segment.timeline == timeline) else {
            return Ok(false);
        };
        let number = cluster.segment_size().number_of(lsn);
        if last.segment.number != number {
            return Ok(last.segment.number > number);
        }
        Ok(cluster.open_tail(last.segment)?.is_none_or(|tail| tail.end() > lsn || tail.damage().is_some()))
    }

    /// The backup that an unconfirmed synthetic one must be checked against: its nearest trusted ancestor.
    pub(crate) fn anchor_of<'a>(&'a self, backup: &'a BackupInfo) -> Option<&'a BackupInfo> {
        let Inventory { backups, confirmed, .. } = self;
        if notes::is_trusted(backup, confirmed) {
            return None;
        }
        let find = |id: &Option<BackupId>| backups.iter().find(|info| Some(&info.id) == id.as_ref());
        let ancestors = std::iter::successors(Some(backup), |last| find(&last.parent)).take(backups.len());
        // An ancestor may have been confirmed since this backup named its anchor, and the link to it may be expired.
        let named = ancestors.flat_map(|info| [Some(info), find(&info.anchor)]).flatten();
        named.filter(|info| notes::is_trusted(info, confirmed)).max_by_key(|info| info.end_lsn)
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

    /// The timelines that have a segment, a tail or a backup.
    pub fn timelines(&self) -> BTreeSet<Timeline> {
        let of_backups = self.backups.iter().map(|backup| backup.end_timeline);
        let runs = self.segments.chunk_by(|a, b| a.segment.timeline == b.segment.timeline);
        runs.map(|run| run[0].segment.timeline)
            .chain(self.only_streamed.iter().copied())
            .chain(of_backups)
            .collect()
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
