//! The ways in which older minors of PostgreSQL replay differently from current ones, which native replay follows.

use pgreel_datadir::RelationPath;
use pgreel_datadir::page::Page;
use pgreel_wal::Major;

pub(super) struct Exemption {
    pub name: &'static str,
    /// For 15 to 18, the first minor that replays as native replay does.
    same_from: [u32; 4],
    applies: fn(&str, Option<RelationPath>) -> bool,
    /// Whether this alone accounts for the difference between a native page and PostgreSQL's.
    pub explains: fn(&Page, &Page) -> bool,
    /// Native replay may have a page that PostgreSQL lacks, which is then taken as zeros.
    pub may_lengthen: bool,
}

const EXEMPTIONS: &[Exemption] = &[Exemption {
    name: "the offset of the next multixact is stored in advance",
    same_from: [16, 12, 8, 2],
    applies: |path, _| path.starts_with("pg_multixact/offsets/"),
    explains: only_next_offsets,
    may_lengthen: true,
}];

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

/// PostgreSQL's page lacks only entries that directly follow one that it has.
fn only_next_offsets(native: &Page, stock: &Page) -> bool {
    let (native, stock) = (native.as_chunks::<4>().0, stock.as_chunks::<4>().0);
    let unset = |index: usize| stock[index] == [0; 4];
    // Entry 0 follows the page before, and so does entry 1 where the ids wrap around.
    (0..stock.len())
        .all(|index| native[index] == stock[index] || (unset(index) && (index <= 1 || !unset(index - 1))))
}
