use std::ops::AddAssign;
use std::time::Duration;

use pgreel_wal::typed::xact;
use pgreel_wal::{Record, Rmgr};

const BUILT_IN_RMGRS: usize = Rmgr::LOGICAL_MESSAGE.0 as usize + 1;

/// What a replay did.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Statistics {
    /// Bytes of WAL from the backup's start to the handover or the seal.
    pub wal_bytes: u64,
    /// The records in them.
    pub records: KindCounts,
    /// Changes to pages that those records call for.
    pub changes: u64,
    /// The changes that were carried out. A later image, truncation or drop made the others moot.
    pub changes_applied: u64,
    /// The applied changes that had no image to restore, and so put a resource manager's own logic to work.
    pub edits: KindCounts,
    pub pages_read: u64,
    pub pages_written: u64,
    /// How many times memory filled up or a record forced pending work out, plus one.
    pub batches: u64,
    /// How long the workers waited for the one of them that prepares each batch.
    pub serial: Duration,
}

impl Statistics {
    pub fn changes_skipped(&self) -> u64 {
        self.changes - self.changes_applied
    }
}

impl AddAssign<&Statistics> for Statistics {
    fn add_assign(&mut self, other: &Statistics) {
        self.wal_bytes += other.wal_bytes;
        self.records += &other.records;
        self.changes += other.changes;
        self.changes_applied += other.changes_applied;
        self.edits += &other.edits;
        self.pages_read += other.pages_read;
        self.pages_written += other.pages_written;
        self.batches += other.batches;
        self.serial += other.serial;
    }
}

/// A count for each resource manager and kind of record. A transaction's end counts without the bit of its kind
/// that only says whether flags follow.
#[derive(Clone, Debug, Default)]
pub struct KindCounts([[u64; 16]; BUILT_IN_RMGRS]);

impl KindCounts {
    /// The record is of a supported kind.
    #[inline]
    pub(crate) fn count(&mut self, record: &Record) {
        let mask = if record.rmgr() == Rmgr::TRANSACTION { xact::KIND_MASK } else { 0xF0 };
        self.0[usize::from(record.rmgr().0)][usize::from((record.kind() & mask) >> 4)] += 1;
    }

    pub fn get(&self, rmgr: Rmgr, kind: u8) -> u64 {
        self.0.get(usize::from(rmgr.0)).map_or(0, |kinds| kinds[usize::from(kind >> 4)])
    }

    pub fn total(&self) -> u64 {
        self.0.as_flattened().iter().sum()
    }
}

impl AddAssign<&KindCounts> for KindCounts {
    fn add_assign(&mut self, other: &KindCounts) {
        self.0.as_flattened_mut().iter_mut().zip(other.0.as_flattened()).for_each(|(sum, more)| *sum += more);
    }
}
