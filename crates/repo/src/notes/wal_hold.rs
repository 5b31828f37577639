//! A restored directory fetches WAL when its server starts, which can be long after `restore` and its lease have ended.

use std::ops::Range;
use std::path::Path;

use jiff::{SignedDuration, Timestamp};
use pgreel_base::{Result, random};
use pgreel_wal::{Lsn, Segment};
use serde::{Deserialize, Serialize};

use crate::notes::{self, Horizon, LAST, host_name};
use crate::{Cluster, Note};

/// `expire` keeps this WAL, on every timeline, until recovery ends or for [`WalHold::LIFETIME`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WalHold {
    pub name: String,
    pub host: String,
    pub directory: String,
    pub wal: Range<Lsn>,
    /// By the clock of the host that restored. `expire` does not judge by it.
    pub until: Timestamp,
}

impl WalHold {
    /// It outlasts a weekend.
    pub const LIFETIME: SignedDuration = SignedDuration::from_hours(72);
}

impl Note for WalHold {
    const FOLDER: &str = "holds";
}

impl Cluster {
    /// Holds WAL for a restored directory. The caller has a lease on that WAL, so no `expire` is removing it.
    pub fn hold_wal(&self, directory: &Path, wal: Range<Lsn>) -> Result<WalHold> {
        let hold = WalHold {
            name: hex::encode(random::<8>()),
            host: host_name(),
            directory: directory.display().to_string(),
            wal,
            until: self.repository().now() + WalHold::LIFETIME,
        };
        self.put_note(&hold.name, &hold).map(|()| hold)
    }

    /// It is no error if there is no such hold.
    pub fn release_wal(&self, name: &str) -> Result<()> {
        // The name comes from a settings file, so it is not made into a path unseen.
        match self.list_notes::<WalHold>()?.iter().any(|note| note.name == name) {
            true => self.delete_note::<WalHold>(name),
            false => Ok(()),
        }
    }

    /// Whether `expire` has passed this segment, which explains why it is absent.
    pub fn is_expired(&self, segment: Segment) -> Result<bool> {
        Ok(notes::readable::<Horizon>(self, LAST)?.is_some_and(|horizon| horizon.has_passed(segment)))
    }
}
