//! From the versions that only one side sees to rows that were deleted, inserted and updated.
//!
//! An update is paired by what the WAL says. What is left is paired by key, so that deleting a row and inserting it
//! again counts as an update, or as nothing.

use std::hash::BuildHasher;
use std::ops::Range;
use std::path::Path;

use anyhow::Result;
use pgreel_base::Progress;
use rustc_hash::FxBuildHasher;
use serde::Serialize;

use super::catalog::Written;
use super::footprint::{Footprint, Version};
use super::lineage::Lineage;
use super::sides::{Side, Sides};
use super::spool::{Sorter, Spool};
use crate::verbatim::columns;

const PAGE_SIZE: u64 = 8192;
/// For each of the two sorts.
const SORT_MEMORY: usize = 32 << 20;
const FILTER_BITS: usize = 1 << 27;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Counts {
    pub deleted: u64,
    pub inserted: u64,
    pub updated: u64,
}

impl Counts {
    pub fn total(&self) -> u64 {
        self.deleted + self.inserted + self.updated
    }
}

/// A row before and after, as lines of `COPY`.
pub(crate) struct Lines {
    pub old: Option<Vec<u8>>,
    pub new: Option<Vec<u8>>,
}

impl Lines {
    /// A line that is there ends with a newline, and no line holds a zero byte.
    fn write(old: Option<&[u8]>, new: Option<&[u8]>, spool: &mut Spool) -> Result<()> {
        let end = |line: Option<&[u8]>| if line.is_some() { &b"\n"[..] } else { b"" };
        spool.push(&[old.unwrap_or_default(), end(old), b"\0", new.unwrap_or_default(), end(new)])
    }

    pub(super) fn read(record: &[u8]) -> Lines {
        let mut lines =
            record.split(|&byte| byte == 0).map(|line| line.strip_suffix(b"\n").map(<[u8]>::to_vec));
        Lines { old: lines.next().flatten(), new: lines.next().flatten() }
    }
}

pub(super) struct Pairing<'a> {
    pub sides: &'a mut Sides,
    pub footprint: &'a Footprint,
    pub lineage: &'a Lineage,
    pub scratch: &'a Path,
    pub spool: &'a mut Spool,
    pub progress: &'a dyn Progress,
}

impl Pairing<'_> {
    pub fn bytes(footprint: &Footprint, written: &Written) -> u64 {
        let ranges = written.files.iter().flat_map(|(file, _)| footprint.blocks[file].iter());
        ranges.map(|range| range.len() as u64 * PAGE_SIZE).sum()
    }

    /// Adds a table's changes to the spool, as [`Lines`].
    pub fn changes(&mut self, written: &Written) -> Result<Counts> {
        let (mut by_row, values) = (Sorter::new(self.scratch, SORT_MEMORY)?, written.table.values());
        for (file, relation) in &written.files {
            let mut last_block = None;
            self.sides.subtract(
                relation,
                &self.footprint.blocks[file],
                &values,
                |side, (block, item), line| {
                    if last_block < Some(block) {
                        last_block = Some(block);
                        self.progress.advance(PAGE_SIZE);
                    }
                    let row = self.lineage.row_of(Version::new(*file, block, item))?;
                    by_row.push(&[hex::encode(row.to_be_bytes()).as_bytes(), &[0, side as u8], line])
                },
            )?;
        }
        let (mut by_key, mut counts) = (Sorter::new(self.scratch, SORT_MEMORY)?, Counts::default());
        let mut keep = |old: Option<&[u8]>, new: Option<&[u8]>| {
            *match (old, new) {
                _ if old == new => return Ok(()),
                (_, None) => &mut counts.deleted,
                (None, _) => &mut counts.inserted,
                _ => &mut counts.updated,
            } += 1;
            Lines::write(old, new, self.spool)
        };
        pair(by_row, |old, new| match (old, new) {
            (Some(line), None) => by_key.push(&[&key_of(written, line), &[0, Side::Before as u8], line]),
            (None, Some(line)) => by_key.push(&[&key_of(written, line), &[0, Side::After as u8], line]),
            _ => keep(old, new),
        })?;
        pair(by_key, keep)?;
        self.spool.flush()?;
        Ok(counts)
    }

    /// Adds to the spool every row that the table had after the commit and that equals either side of one of these
    /// `changes`, and by chance a few more. Rows without a key can only be told apart by counting them.
    pub fn lookalikes(&mut self, written: &Written, changes: Range<u64>) -> Result<()> {
        let bit_of = |line: &[u8]| FxBuildHasher.hash_one(line) as usize % FILTER_BITS;
        let mut filter = vec![0u8; FILTER_BITS / 8];
        for record in self.spool.read(changes) {
            let Lines { old, new } = Lines::read(&record?);
            for bit in old.iter().chain(&new).map(|line| bit_of(line)) {
                filter[bit / 8] |= 1 << (bit % 8);
            }
        }
        let values = written.table.values().join(", ");
        // Equal rows lie in the same partition.
        for (_, relation) in &written.files {
            let sql = format!("copy (select {values} from only {relation} t) to stdout");
            self.sides.on(Side::After).lines(&sql, |line| {
                let bit = bit_of(line);
                if filter[bit / 8] & 1 << (bit % 8) != 0 { self.spool.push(&[line]) } else { Ok(()) }
            })?;
        }
        self.spool.flush()
    }
}

/// The key's columns, or else the whole row. Whole numbers sort by their value.
fn key_of(written: &Written, line: &[u8]) -> Vec<u8> {
    if written.table.key.is_empty() {
        return line.to_vec();
    }
    let (all, mut key) = (columns(line).collect::<Vec<_>>(), Vec::new());
    for column in written.table.key.iter().filter_map(|(index, _)| all.get(*index)) {
        if column.iter().all(u8::is_ascii_digit) {
            key.extend(format!("{:02}", column.len()).bytes());
        }
        key.extend(column.iter().chain(b"\t"));
    }
    key
}

/// Shows `visit` each old line with a new one of the same key, and those that have no partner. A record is a key, a zero
/// byte, the side and a line.
fn pair(sorter: Sorter, mut visit: impl FnMut(Option<&[u8]>, Option<&[u8]>) -> Result<()>) -> Result<()> {
    fn split(record: &[u8]) -> (&[u8], bool, &[u8]) {
        let (key, rest) = record.split_at(record.iter().take_while(|&&byte| byte != 0).count());
        (key, rest[1] == Side::Before as u8, &rest[2..])
    }
    // The latest old record, and how many copies of it have no partner yet.
    let (mut waiting, mut copies) = (Vec::new(), 0u64);
    sorter.finish(|record| {
        let (key, is_old, line) = split(&record);
        if copies > 0 && !is_old && split(&waiting).0 == key {
            copies -= 1;
            return visit(Some(split(&waiting).2), Some(line));
        }
        if record != waiting {
            (0..std::mem::take(&mut copies)).try_for_each(|_| visit(Some(split(&waiting).2), None))?;
        }
        if !is_old {
            return visit(None, Some(line));
        }
        (waiting, copies) = (record, copies + 1);
        Ok(())
    })?;
    (0..copies).try_for_each(|_| visit(Some(split(&waiting).2), None))
}
