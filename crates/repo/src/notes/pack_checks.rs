//! When the packs that new backups inherit were last read back.

use jiff::Timestamp;
use pgreel_base::Result;
use serde::{Deserialize, Serialize};

use super::{LAST, readable};
use crate::{Cluster, Note};

/// Named [`LAST`]. Packs are read in turn by [group](crate::backup::PackId::group), so this stays small.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PackChecks {
    /// The group that has waited longest.
    next: u8,
    /// By group.
    times: Vec<Timestamp>,
}

impl Note for PackChecks {
    const FOLDER: &str = "read-backs";
}

impl PackChecks {
    pub const GROUPS: usize = 256;

    pub fn all_at(time: Timestamp) -> PackChecks {
        PackChecks { next: 0, times: vec![time; Self::GROUPS] }
    }

    pub fn oldest(&self) -> Timestamp {
        self.times.iter().copied().min().unwrap_or_default()
    }

    pub fn newest(&self) -> Timestamp {
        self.times.iter().copied().max().unwrap_or_default()
    }

    /// Marks the group that has waited longest as checked, and returns it.
    pub fn advance(&mut self, now: Timestamp) -> u8 {
        let group = self.next;
        self.times.resize(Self::GROUPS, Timestamp::UNIX_EPOCH);
        self.times[usize::from(group)] = now;
        self.next = group.wrapping_add(1);
        group
    }
}

/// All that the newest backup holds was written or read back since this time. Absent until a `backup`, `merge` or
/// `verify` has left the note.
pub fn oldest_check(cluster: &Cluster) -> Result<Option<Timestamp>> {
    Ok(readable::<PackChecks>(cluster, LAST)?.map(|checks| checks.oldest()))
}
