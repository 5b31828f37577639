//! What running work, restored directories and pins ask `expire` to leave alone.

use std::collections::BTreeSet;
use std::ops::Range;

use jiff::Timestamp;
use pgreel_base::Result;
use pgreel_repo::backup::BackupId;
use pgreel_repo::notes::{self, Pin};
use pgreel_repo::{Cluster, Holder, WalHold};
use pgreel_wal::Lsn;
use serde::Serialize;

use super::present::Present;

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
}
