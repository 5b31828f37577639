//! The known ways in which PostgreSQL's replay leaves other bytes than native replay, which follows current minors.

use std::mem::offset_of;

use pgreel_datadir::page::{self, Header, Page};
use pgreel_datadir::{ControlFile, PAGE_SIZE, RelationPath};
use pgreel_wal::{Fork, Major};

use crate::state::{COMMIT_TIMES_PER_PAGE, PAGES_PER_SEGMENT, precedes};

/// Two pages that differ. Beyond the end of a file a page is zeros.
pub(super) struct Case<'a> {
    pub native: &'a Page,
    pub stock: &'a Page,
    pub path: &'a str,
    /// The page's position in its file.
    pub number: u32,
    /// The control file that native replay gave.
    pub control: &'a ControlFile,
}

pub(super) struct Exemption {
    pub name: &'static str,
    /// For 15 to 18, the first minor that replays as native replay does.
    same_from: [u32; 4],
    applies: fn(&str, Option<RelationPath>) -> bool,
    /// Whether this alone accounts for the difference.
    pub explains: fn(&Case) -> bool,
    /// A page that it explains may be absent on one side.
    pub changes_length: bool,
}

const NEVER: u32 = u32::MAX;

const EXEMPTIONS: &[Exemption] = &[
    Exemption {
        name: "marking a heap page all-visible advances its LSN",
        same_from: [2, 0, 0, 0],
        applies: |_, relation| relation.is_some_and(|relation| relation.fork == Fork::Main),
        explains: only_lsn_of_visible_page,
        changes_length: false,
    },
    Exemption {
        name: "the offset of the next multixact is stored in advance",
        same_from: [16, 12, 8, 2],
        applies: |path, _| path.starts_with("pg_multixact/offsets/"),
        explains: only_next_offsets,
        changes_length: true,
    },
    Exemption {
        name: "commit times from before tracking was turned off linger",
        same_from: [NEVER; 4],
        applies: |path, _| path.starts_with("pg_commit_ts/"),
        explains: only_forgotten_commit_times,
        changes_length: true,
    },
];

pub(super) fn for_file(
    major: Major,
    minor: u32,
    path: &str,
    relation: Option<RelationPath>,
) -> Vec<&'static Exemption> {
    let column = (u32::from(major) - u32::from(Major::V15)) as usize;
    let is_older =
        |exemption: &Exemption| exemption.same_from.get(column).is_some_and(|&first| minor < first);
    EXEMPTIONS.iter().filter(|exemption| is_older(exemption) && (exemption.applies)(path, relation)).collect()
}

/// An all-visible heap page has an older LSN in PostgreSQL, and so another checksum.
pub(super) fn only_lsn_of_visible_page(case: &Case) -> bool {
    const ALL_VISIBLE: u16 = 0x0004;
    let (native, stock, rest) =
        (page::header(case.native), page::header(case.stock), offset_of!(Header, flags));
    let visible_heap = native.flags.get() & ALL_VISIBLE != 0 && native.special == PAGE_SIZE as u16;
    visible_heap && stock.lsn() < native.lsn() && case.native[rest..] == case.stock[rest..]
}

/// PostgreSQL's page lacks only entries that directly follow one that it has.
fn only_next_offsets(case: &Case) -> bool {
    let (native, stock) = (case.native.as_chunks::<4>().0, case.stock.as_chunks::<4>().0);
    let unset = |index: usize| stock[index] == [0; 4];
    // Entry 0 follows the page before, and so does entry 1 where the ids wrap around.
    (0..stock.len())
        .all(|index| native[index] == stock[index] || (unset(index) && (index <= 1 || !unset(index - 1))))
}

/// When tracking ends, PostgreSQL removes the files but later writes back the pages that it had cached. It never
/// reads those again, since they lie before the oldest transaction whose commit time is known.
fn only_forgotten_commit_times(case: &Case) -> bool {
    let segment = case.path.rsplit('/').next().and_then(|name| u32::from_str_radix(name, 16).ok());
    let oldest = case.control.checkpoint().oldest_commit_ts_xid.get();
    *case.native == [0; PAGE_SIZE]
        && segment.is_some_and(|segment| {
            let next_page = segment.wrapping_mul(PAGES_PER_SEGMENT).wrapping_add(case.number + 1);
            oldest == 0 || !precedes(oldest, next_page.wrapping_mul(COMMIT_TIMES_PER_PAGE))
        })
}
