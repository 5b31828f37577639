//! What `sync` leaves in a repository and in its copy.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use jiff::Timestamp;
use pgreel_base::Result;
use pgreel_store::Location;
use pgreel_wal::{Segment, Timeline};
use serde::{Deserialize, Serialize};

use super::{Note, readable};
use crate::Cluster;
use crate::backup::BackupId;

/// In the original: how far one copy has come.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CopyProgress {
    pub repository: String,
    pub repository_id: String,
    /// When `sync` looked at the original.
    pub time: Timestamp,
    /// By timeline, the number after the last segment that it has dealt with.
    pub next_segments: BTreeMap<Timeline, u64>,
    /// When the streamed WAL that it copied last grew, by the original's store.
    pub streamed_at: Option<Timestamp>,
    /// The original's backups that it has dealt with.
    pub backups: BTreeSet<BackupId>,
    /// How many objects and backups it could not copy.
    pub faults: u64,
}

impl Note for CopyProgress {
    const FOLDER: &str = "copies";
}

impl CopyProgress {
    pub fn lacks(&self, segment: Segment) -> bool {
        self.next_segments.get(&segment.timeline).is_none_or(|&next| segment.number >= next)
    }

    pub fn name(copy: &Location) -> String {
        hex::encode(&blake3::hash(copy.to_string().as_bytes()).as_bytes()[..8])
    }
}

/// In a copy, named [`LAST`](super::LAST): what it is a copy of.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LastSync {
    pub repository: String,
    pub repository_id: String,
    /// When `sync` looked at the original. Absent until one has finished.
    pub time: Option<Timestamp>,
    pub faults: u64,
}

impl Note for LastSync {
    const FOLDER: &str = "syncs";
}

/// In a copy: the backup that this is named after has been here. It outlives the backup, so that `sync` can tell what
/// was expired from what is new.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Copied {
    /// The time of the last pin that came from the original.
    pub pin_time: Option<Timestamp>,
}

impl Note for Copied {
    const FOLDER: &str = "copied-backups";
}

/// In a copy: these segments of the timeline whose number this is named after are being stored, in any order. While
/// nothing lies beyond them, the timeline ends at the first that is absent. So a `sync` that dies leaves no gap.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Arrivals {
    pub numbers: Range<u64>,
}

impl Note for Arrivals {
    const FOLDER: &str = "arrivals";
}

impl Arrivals {
    pub fn read_all(cluster: &Cluster) -> Result<BTreeMap<Timeline, Arrivals>> {
        let mut all = BTreeMap::new();
        for note in cluster.list_notes::<Arrivals>()? {
            all.extend(note.name.parse().ok().map(Timeline).zip(readable(cluster, &note.name)?));
        }
        Ok(all)
    }

    /// Whether an absent segment is only late, though its timeline has the `last`.
    pub fn explain(cluster: &Cluster, absent: Segment, last: Segment) -> Result<bool> {
        let note: Option<Arrivals> = readable(cluster, &absent.timeline.to_string())?;
        let spans = |numbers: Range<u64>| numbers.contains(&absent.number) && numbers.contains(&last.number);
        Ok(absent < last && note.is_some_and(|note| spans(note.numbers)))
    }
}
