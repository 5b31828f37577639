//! Each block index against its segment. An omission would serve a stale page that has a valid checksum.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pgreel_base::{Error, Result};
use pgreel_repo::wal::StoredFile;
use pgreel_repo::wal::index::{SegmentIndex, StoredIndex};
use pgreel_wal::Segment;

use super::Check;

pub(super) struct Indexes<'a> {
    check: &'a Check<'a>,
    /// After one refusal, no more are tried.
    can_write: AtomicBool,
}

impl<'a> Indexes<'a> {
    pub(super) fn new(check: &'a Check<'a>) -> Indexes<'a> {
        Indexes { check, can_write: AtomicBool::new(true) }
    }

    /// Compares what is stored with what `file` gives, and stores that if it is absent or wrong.
    pub(super) fn check(
        &self,
        segment: Segment,
        file: &StoredFile,
        made: Option<SegmentIndex>,
    ) -> Result<()> {
        let (cluster, key) = (self.check.cluster, self.check.cluster.index_key(segment));
        let problem = match cluster.index(segment) {
            Ok(StoredIndex::Unknown) => return Ok(()),
            Ok(StoredIndex::Present(stored)) if Some(&stored) == made.as_ref() => return Ok(()),
            Ok(StoredIndex::Present(_)) => Some("it does not fit its segment".to_owned()),
            Ok(StoredIndex::Absent) => None,
            Err(error) => match error.lost_object() {
                Some((_, problem)) => Some(problem.to_owned()),
                None => return Err(error),
            },
        };
        let is_stored = made.filter(|_| self.can_write.load(Relaxed)).is_some_and(|index| {
            cluster.store_index(segment, file, &index).unwrap_or_else(|error| {
                tracing::debug!("no block index is stored: {error}");
                self.can_write.store(false, Relaxed);
                false
            })
        });
        if let Some(problem) = problem {
            let remedy = if is_stored { "it is now made anew" } else { "it can be deleted" };
            self.check.faults.add(&Error::damaged(key, format!("{problem}. No data is lost, and {remedy}")));
        }
        Ok(())
    }
}
