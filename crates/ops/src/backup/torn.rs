//! Telling corrupt pages from those that were read while they were being written.

use std::collections::HashMap;

use anyhow::Result;
use pgreel_history::BackupWal;

use super::intake::Suspect;

/// The suspects that are really corrupt. A page that the WAL changes during the backup was merely read torn.
pub(super) fn without_torn_pages(wal: &BackupWal, suspects: Vec<Suspect>) -> Result<Vec<(String, u32)>> {
    let mut left: HashMap<_, _> = suspects
        .into_iter()
        .map(|page| ((page.relation.rel, page.relation.fork, page.block), page.path))
        .collect();
    if !left.is_empty() {
        wal.wal.find_record(wal.start..wal.end, |record| {
            record.blocks().for_each(|block| drop(left.remove(&(block.rel, block.fork, block.number))));
            left.is_empty().then_some(())
        })?;
    }
    let mut corrupt: Vec<_> = left.into_iter().map(|((.., block), path)| (path, block)).collect();
    corrupt.sort_unstable();
    Ok(corrupt)
}
