//! Which kinds of record a run has put to the test.

use pgreel_redo::{Statistics, supports};
use pgreel_wal::typed::xact;
use pgreel_wal::{Major, Rmgr};

/// One kind of record that native replay accepts.
#[derive(Clone, Copy, Debug)]
pub struct Kind {
    pub rmgr: Rmgr,
    pub kind: u8,
    pub records: u64,
    /// Pages that were changed by the kind's own logic: neither skipped nor restored from an image.
    pub edits: u64,
    /// The kind has such logic.
    needs_edits: bool,
}

impl Kind {
    pub fn is_covered(&self) -> bool {
        self.records > 0 && (self.edits > 0 || !self.needs_edits)
    }
}

/// The kinds of page records that change no page, or whose pages are always images.
const WITHOUT_EDITS: &[(Rmgr, u8)] = &[
    (Rmgr::HEAP, 0x30),  // TRUNCATE
    (Rmgr::HEAP2, 0x00), // REWRITE
    (Rmgr::HEAP2, 0x70), // NEW_CID
    (Rmgr::BTREE, 0xD0), // REUSE_PAGE
    (Rmgr::HASH, 0x50),  // SPLIT_PAGE
    (Rmgr::GIN, 0x30),   // SPLIT
    (Rmgr::GIN, 0x40),   // VACUUM_PAGE
    (Rmgr::GIST, 0x20),  // PAGE_REUSE
    (Rmgr::GIST, 0x70),  // ASSIGN_LSN
];

/// Every kind that is supported on `major`, with its counts.
pub fn kinds(major: Major, statistics: &Statistics) -> Vec<Kind> {
    let all = (0..=u8::MAX).map(Rmgr).flat_map(|rmgr| (0..16).map(move |kind| (rmgr, kind << 4)));
    all.filter(|&(rmgr, kind)| {
        supports(major, rmgr, kind) && (rmgr != Rmgr::TRANSACTION || kind <= xact::KIND_MASK)
    })
    .map(|(rmgr, kind)| {
        let about_pages = (Rmgr::HEAP2..=Rmgr::BRIN).contains(&rmgr) || rmgr == Rmgr::GENERIC;
        Kind {
            rmgr,
            kind,
            records: statistics.records.get(rmgr, kind),
            edits: statistics.edits.get(rmgr, kind),
            needs_edits: about_pages && !WITHOUT_EDITS.contains(&(rmgr, kind)),
        }
    })
    .collect()
}

/// The kinds that are supported but were not tested, as in `Gin 0x50`.
pub fn uncovered(major: Major, statistics: &Statistics) -> Vec<String> {
    let kinds = kinds(major, statistics).into_iter().filter(|kind| !kind.is_covered());
    kinds.map(|Kind { rmgr, kind, .. }| format!("{rmgr} {kind:#04X}")).collect()
}
