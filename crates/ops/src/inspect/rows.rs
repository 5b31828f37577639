//! Counting the rows that heap records change.

use std::ops::AddAssign;

use pgreel_wal::typed::heap;
use pgreel_wal::{Record, Rmgr};
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, KnownLayout, Unaligned};

/// Of `Heap2`.
const MULTI_INSERT: u8 = 0x50;
/// The deletion takes back a row that `INSERT … ON CONFLICT` had just inserted.
const WITHDRAWS_INSERT: u8 = 1 << 3;

#[derive(FromBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct MultiInsert {
    flags: u8,
    padding: u8,
    rows: U16,
}

#[derive(FromBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Delete {
    xmax: U32,
    item: U16,
    lock_bits: u8,
    flags: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RowAction {
    Insert,
    Update,
    Delete,
}

impl RowAction {
    /// What records of this kind do to the table of their first block.
    #[inline]
    pub fn of_kind(rmgr: Rmgr, kind: u8) -> Option<RowAction> {
        match (rmgr, kind & heap::KIND_MASK) {
            (Rmgr::HEAP, heap::INSERT) | (Rmgr::HEAP2, MULTI_INSERT) => Some(RowAction::Insert),
            (Rmgr::HEAP, heap::UPDATE | heap::HOT_UPDATE) => Some(RowAction::Update),
            (Rmgr::HEAP, heap::DELETE) => Some(RowAction::Delete),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct RowCounts {
    inserted: u64,
    withdrawn: u64,
    pub updated: u64,
    pub deleted: u64,
}

impl RowCounts {
    #[inline]
    pub fn count(&mut self, action: RowAction, record: &Record) {
        let data = record.main_data();
        match action {
            RowAction::Insert if record.rmgr() == Rmgr::HEAP2 => {
                self.inserted +=
                    MultiInsert::ref_from_prefix(data).map_or(0, |(all, _)| all.rows.get().into())
            }
            RowAction::Insert => self.inserted += 1,
            RowAction::Update => self.updated += 1,
            RowAction::Delete => match Delete::ref_from_prefix(data) {
                Ok((delete, _)) if delete.flags & WITHDRAWS_INSERT != 0 => self.withdrawn += 1,
                _ => self.deleted += 1,
            },
        }
    }

    pub fn inserted(&self) -> u64 {
        self.inserted.saturating_sub(self.withdrawn)
    }

    /// Rows that existed, and were deleted or updated.
    pub fn changed(&self) -> u64 {
        self.updated + self.deleted
    }
}

impl AddAssign for RowCounts {
    fn add_assign(&mut self, more: RowCounts) {
        self.inserted += more.inserted;
        self.withdrawn += more.withdrawn;
        self.updated += more.updated;
        self.deleted += more.deleted;
    }
}
