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
    /// For each major, oldest first, the first minor that replays as native replay does.
    same_from: [u32; Major::ALL.len()],
    applies: fn(&str, Option<RelationPath>) -> bool,
    /// Whether this alone accounts for the difference.
    pub explains: fn(&Case) -> bool,
    /// A page that it explains may be absent on one side.
    pub changes_length: bool,
}

const NEVER: u32 = u32::MAX;

/// The one difference that only a synthetic backup of pgreel 0.1.0 can show. Today's replay never causes it.
pub const FLAGGED_BY_EARLIER_MERGE: &str = "an earlier pgreel flagged a GiST page that lost tuples";

const EXEMPTIONS: &[Exemption] = &[
    Exemption {
        name: "marking a heap page all-visible advances its LSN",
        same_from: [2, 0, 0, 0, 0],
        applies: is_main_fork,
        explains: only_lsn_of_visible_page,
        changes_length: false,
    },
    Exemption {
        name: "a GiST page that loses tuples is not flagged",
        same_from: [20, 16, 12, 7, 0],
        applies: is_main_fork,
        explains: |case| only_gist_flag(case.stock, case.native),
        changes_length: false,
    },
    Exemption {
        name: FLAGGED_BY_EARLIER_MERGE,
        same_from: [NEVER, NEVER, NEVER, NEVER, 0],
        applies: is_main_fork,
        explains: |case| only_gist_flag(case.native, case.stock),
        changes_length: false,
    },
    Exemption {
        name: "the offset of the next multixact is stored in advance",
        same_from: [16, 12, 8, 2, 0],
        applies: |path, _| path.starts_with("pg_multixact/offsets/"),
        explains: only_next_offsets,
        changes_length: true,
    },
    Exemption {
        name: "commit times from before tracking was turned off linger",
        same_from: [NEVER; 5],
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
    let is_older = |exemption: &Exemption| {
        Major::ALL.iter().zip(exemption.same_from).any(|(&column, first)| column == major && minor < first)
    };
    EXEMPTIONS.iter().filter(|exemption| is_older(exemption) && (exemption.applies)(path, relation)).collect()
}

fn is_main_fork(_: &str, relation: Option<RelationPath>) -> bool {
    relation.is_some_and(|relation| relation.fork == Fork::Main)
}

/// Of two GiST pages, `flagged` alone has `F_TUPLES_DELETED`, which no server reads, and so another checksum.
fn only_gist_flag(flagged: &Page, plain: &Page) -> bool {
    // The special area ends with the flags and the page id.
    const SPECIAL: u16 = PAGE_SIZE as u16 - 16;
    const FLAGS: usize = PAGE_SIZE - 4;
    const PAGE_ID: [u8; 2] = 0xFF81_u16.to_le_bytes();
    const TUPLES_DELETED: u8 = 0x04;

    let mut expected = *plain;
    expected[FLAGS] |= TUPLES_DELETED;
    let (header, rest) = (page::header(plain), offset_of!(Header, flags));
    let is_gist = header.special == SPECIAL && plain.ends_with(&PAGE_ID);
    is_gist
        && expected != *plain
        && header.lsn() == page::header(flagged).lsn()
        && expected[rest..] == flagged[rest..]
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
