//! WAL that native replay has been shown to get wrong.

use jiff::Timestamp;
use pgreel_base::Result;
use pgreel_wal::{Lsn, Timeline};
use serde::{Deserialize, Serialize};

use super::{Note, readable};
use crate::Cluster;

/// `drill --compare` found that native replay from a sound backup differs from PostgreSQL's. The fault lies with the
/// records, so this holds for every backup before them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Divergence {
    pub time: Timestamp,
    /// The timeline at `agreed_to`.
    pub timeline: Timeline,
    /// Native replay was right up to here.
    pub agreed_to: Lsn,
    /// The redo pointer of the checkpoint at which it was wrong.
    pub found_at: Lsn,
}

impl Note for Divergence {
    const FOLDER: &str = "divergences";
}

impl Divergence {
    pub fn name(&self) -> String {
        format!("{:08X}-{:016X}", self.timeline.0, self.found_at.0)
    }

    pub fn read_all(cluster: &Cluster) -> Result<Vec<Divergence>> {
        let listed = cluster.list_notes::<Divergence>()?;
        listed.iter().filter_map(|note| readable(cluster, &note.name).transpose()).collect()
    }
}
