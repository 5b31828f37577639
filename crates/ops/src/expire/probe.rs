//! A cheap look at what a backup needs, before others are removed on the strength of it. Only heads are read.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;

use anyhow::Result;
use pgreel_repo::backup::{BackupId, BackupInfo, PackId};
use pgreel_repo::{Held, Kind, Role};
use pgreel_wal::Segment;

use super::live::Live;
use super::packs::unless_damaged;
use crate::coverage::Coverage;
use crate::route::WalkEnd;
use crate::{Route, is_loss, notes, parallel};

pub(super) struct Probe<'a> {
    coverage: &'a Coverage,
    /// The length of each archived segment's object.
    lengths: BTreeMap<Segment, u64>,
    /// By name: those that `verify` noted, and those found here.
    pub damaged_packs: BTreeSet<String>,
    seen_packs: BTreeSet<PackId>,
    seen_backups: BTreeSet<BackupId>,
}

impl<'a> Probe<'a> {
    pub(super) fn new(coverage: &'a Coverage, objects: &[Held]) -> Result<Probe<'a>> {
        let length = |held: &Held| match held.kind {
            Kind::Wal(segment, Role::Whole) => Some((segment, held.size)),
            _ => None,
        };
        Ok(Probe {
            coverage,
            lengths: objects.iter().filter_map(length).collect(),
            damaged_packs: notes::damaged_packs(&coverage.cluster)?,
            seen_packs: BTreeSet::new(),
            seen_backups: BTreeSet::new(),
        })
    }

    /// Looks at the packs in use that it has not seen yet, in the generation that a restore reads.
    pub(super) fn finds_damaged_packs(&mut self, live: &Live) -> Result<bool> {
        let (cluster, known) = (&self.coverage.cluster, self.damaged_packs.len());
        let unseen = live.pack_ids().filter(|&id| self.seen_packs.insert(id));
        let unseen: Vec<_> = unseen.filter_map(|id| live.packs[&id].generations.last()).collect();
        let damaged = parallel::map(unseen, cluster.repository().lookups(), |pack| {
            unless_damaged(cluster.check_pack_head(pack)).map(|sound| sound.is_none().then_some(pack.id))
        })?;
        self.damaged_packs.extend(damaged.iter().flatten().map(PackId::to_string));
        Ok(self.damaged_packs.len() > known)
    }

    /// Looks at a backup's own WAL, unless it has before.
    pub(super) fn finds_lost_wal(&mut self, backup: &BackupInfo) -> Result<bool> {
        if !self.seen_backups.insert(backup.id.clone()) {
            return Ok(false);
        }
        for line in self.coverage.lines.iter().filter(|line| line.route.leads_from(backup)) {
            match self.reaches_end(&line.route, backup) {
                Ok(true) => return Ok(false),
                Err(error) if !is_loss(&error) => return Err(error),
                _ => {}
            }
        }
        Ok(true)
    }

    fn reaches_end(&self, route: &Route, backup: &BackupInfo) -> Result<bool> {
        let (cluster, numbers) = (&route.cluster, route.numbers(backup.start_lsn..backup.end_lsn));
        let archived =
            numbers.clone().filter_map(|number| self.lengths.get_key_value(&route.segment(number)));
        parallel::map(archived, cluster.repository().lookups(), |(&segment, &len)| {
            cluster.check_segment_head(segment, len)
        })?;
        Ok(match route.walk(numbers, |_| Ok(ControlFlow::<()>::Continue(())))? {
            WalkEnd::Finished | WalkEnd::Stopped(()) => true,
            WalkEnd::Damaged(_, damage) => damage.lsn >= backup.end_lsn,
            WalkEnd::Absent(_) => false,
        })
    }
}
