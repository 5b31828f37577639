//! What running work, restored directories, copies and pins ask `expire` to leave alone.

use std::collections::BTreeSet;
use std::ops::Range;

use jiff::{SignedDuration, Timestamp};
use pgreel_base::Result;
use pgreel_history::ClusterHistory;
use pgreel_repo::backup::BackupId;
use pgreel_repo::notes::{self, CopyProgress, Pin};
use pgreel_repo::{Cluster, Holder, WalHold};
use pgreel_wal::Lsn;
use serde::Serialize;

use super::present::Present;

/// WAL waits this long for a copy. Any longer, and one that has failed would fill the original's disk.
const WAIT_FOR_COPY: SignedDuration = SignedDuration::from_hours(7 * 24);

/// A copy for which WAL stays.
#[derive(Debug, Serialize)]
pub struct HeldForCopy {
    pub repository: String,
    /// Those that it lacks.
    pub segments: u64,
    pub until: Timestamp,
}

/// A restored directory whose WAL stays.
#[derive(Debug, Serialize)]
pub struct HeldWal {
    pub host: String,
    pub directory: String,
    pub until: Timestamp,
}

#[derive(Default)]
pub(super) struct Claims {
    pub pinned: BTreeSet<BackupId>,
    pub ended_pins: Vec<BackupId>,
    /// By running work.
    pub backups: BTreeSet<BackupId>,
    pub wal: Vec<Range<Lsn>>,
    /// Running work stores packs and maps that no manifest names yet.
    pub has_writer: bool,
    /// Running work may use any pack.
    pub all_packs: bool,
    pub directories: Vec<HeldWal>,
    /// By name.
    pub ended_holds: Vec<String>,
}

impl Claims {
    /// With `reclaim`, restored directories have no claim.
    pub(super) fn read(
        cluster: &Cluster,
        running: &[Holder],
        present: Present,
        reclaim: bool,
    ) -> Result<Claims> {
        let mut claims = Claims::default();
        for holder in running {
            let Some(hold) = holder.hold() else { continue };
            claims.backups.extend(hold.backups.iter().cloned());
            claims.wal.push(hold.wal.clone());
            claims.has_writer |= holder.work.makes_a_backup() || hold.draft;
            claims.all_packs |= hold.draft;
        }
        for listed in cluster.list_notes::<WalHold>()?.into_iter().filter(|note| !note.name.starts_with('.'))
        {
            let has_ended = reclaim || present.is_older(listed.modified, WalHold::LIFETIME);
            match notes::readable(cluster, &listed.name)?.filter(|_| !has_ended) {
                Some(WalHold { host, directory, wal, until, .. }) => {
                    claims.wal.push(wal);
                    claims.directories.push(HeldWal { host, directory, until });
                }
                None => claims.ended_holds.push(listed.name),
            }
        }
        for id in notes::backups_with::<Pin>(cluster)? {
            // A pin that cannot be read has no end.
            let until = notes::readable::<Pin>(cluster, id.as_str())?.and_then(|pin| pin.until);
            if until.is_some_and(|until| until < present.now) {
                claims.ended_pins.push(id);
            } else {
                claims.pinned.insert(id);
            }
        }
        Ok(claims)
    }

    /// Keeps the WAL that `sync` has yet to copy, since each copy would have a gap there for all of its own retention.
    pub(super) fn hold_for_copies(
        &mut self,
        history: &ClusterHistory,
        present: Present,
    ) -> Result<Vec<HeldForCopy>> {
        let (cluster, inventory, mut held) = (&history.cluster, &history.inventory, Vec::new());
        for listed in cluster.list_notes::<CopyProgress>()? {
            let Some(copy) = notes::readable::<CopyProgress>(cluster, &listed.name)? else { continue };
            let lacking = inventory.segments.iter().filter(|archived| copy.lacks(archived.segment));
            let Some(oldest) = lacking.clone().map(|archived| archived.modified).min() else { continue };
            let since = oldest.min(listed.modified);
            if !present.is_older(since, WAIT_FOR_COPY) {
                let first = lacking.clone().map(|archived| archived.segment.number).min().unwrap_or(0);
                self.wal.push(cluster.segment_size().start_of(first)..Lsn(u64::MAX));
                let (segments, until) = (lacking.count() as u64, since + WAIT_FOR_COPY);
                held.push(HeldForCopy { repository: copy.repository, segments, until });
            }
        }
        Ok(held)
    }
}
