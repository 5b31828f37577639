//! Which row each version belongs to, whatever happened to its key and its partition.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};
use pgreel_wal::RelFile;

use super::footprint::{Footprint, Step, Version};
use super::spool::scratch_file;

/// One more than the highest number that a row has on a heap page.
const ITEMS: u64 = 292;
const SLOT: u64 = size_of::<u64>() as u64;

/// Every place on the footprint's pages has a number, and a row is known by that of its first version.
pub(super) struct Lineage {
    /// For the first block of each run, how many blocks the runs before it have.
    runs: BTreeMap<(RelFile, u32), u64>,
    /// A sparse file with the row for each place. Zero stands for the place itself.
    rows: File,
}

impl Lineage {
    /// `tables` has the same value for the files of one table's partitions, and none for files of no interest.
    pub fn trace(footprint: &Footprint, tables: &HashMap<RelFile, u32>, scratch: &Path) -> Result<Lineage> {
        let (mut runs, mut blocks) = (BTreeMap::new(), 0);
        for (&file, ranges) in footprint.blocks.iter().filter(|(file, _)| tables.contains_key(file)) {
            for range in ranges.iter() {
                runs.insert((file, range.start), blocks);
                blocks += range.len() as u64;
            }
        }
        let lineage = Lineage { runs, rows: scratch_file(scratch)? };
        lineage.rows.set_len(blocks * ITEMS * SLOT)?;
        // A trigger may write to other tables between the two halves of a move.
        let mut moving = HashMap::new();
        for step in footprint.steps() {
            match step? {
                Step::Updated { old, new } if tables.contains_key(&old.file()) => lineage.link(old, new)?,
                Step::Updated { .. } => {}
                Step::LeftPartition(old) => moving.extend(tables.get(&old.file()).map(|table| (table, old))),
                Step::Inserted(new) => {
                    if let Some(old) = tables.get(&new.file()).and_then(|table| moving.remove(table)) {
                        lineage.link(old, new)?;
                    }
                }
            }
        }
        Ok(lineage)
    }

    fn place(&self, version: Version) -> Result<u64> {
        let run = self.runs.range(..=(version.file(), version.block)).next_back();
        let is_on_page = (1..ITEMS).contains(&version.item.into());
        let (&(_, first), before) =
            run.filter(|_| is_on_page).context("a row lies at an impossible place")?;
        Ok((before + u64::from(version.block - first)) * ITEMS + u64::from(version.item))
    }

    fn link(&self, old: Version, new: Version) -> Result<()> {
        let written = self.rows.write_all_at(&self.row_of(old)?.to_le_bytes(), self.place(new)? * SLOT);
        written.context("cannot write to the scratch directory")
    }

    pub fn row_of(&self, version: Version) -> Result<u64> {
        let (place, mut slot) = (self.place(version)?, [0; SLOT as usize]);
        self.rows.read_exact_at(&mut slot, place * SLOT)?;
        Ok(Some(u64::from_le_bytes(slot)).filter(|&row| row != 0).unwrap_or(place))
    }
}
