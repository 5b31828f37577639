//! Replays the changes to one run of pages.

use std::ops::Range;
use std::sync::Arc;

use pgreel_datadir::PAGE_SIZE;
use pgreel_datadir::page::{self as header, Page};
use pgreel_wal::{Fork, Lsn, RelFile};

use super::fork::{ForkFiles, Segment};
use crate::batch::{Action, Change, Needs, Part, RUN_PAGES};
use crate::page::{self, Context, visibility};
use crate::sort::Sorted;
use crate::{RedoError, Statistics, free_space};

/// A run's records lie far apart in memory, so each is asked for this many changes before its turn.
const LOOKAHEAD: usize = 12;

pub(super) struct PageRun<'a> {
    pub files: ForkFiles<'a>,
    pub first: u32,
    pub parts: &'a [Part],
    pub size: usize,
    pub heap: bool,
}

/// What is the same for all runs of a batch.
pub(super) struct Shared<'a> {
    pub pieces: &'a [Arc<Sorted>],
    pub context: Context,
    pub checksums: bool,
    pub last: bool,
}

/// A page that a record wanted to edit, and that was not there.
pub(super) struct Missing {
    pub rel: RelFile,
    pub fork: Fork,
    pub block: u32,
    pub path: String,
    pub lsn: Lsn,
}

/// On AMD processors the kernel copies four times slower to where a plain allocation of this size begins.
#[repr(align(4096))]
struct Pages([Page; RUN_PAGES as usize]);

/// One thread's buffer, and what it has to report.
pub(super) struct Worker {
    pages: Box<Pages>,
    /// The changes to the current run in order, each with its piece.
    changes: Vec<(u32, Change)>,
    pub statistics: Statistics,
    pub missing: Vec<Missing>,
    /// The free space on each heap page that was written.
    pub ratings: Vec<(RelFile, u32, u8)>,
}

impl Worker {
    pub fn new() -> Self {
        let pages = Box::new(Pages([[0; PAGE_SIZE]; RUN_PAGES as usize]));
        Self {
            pages,
            changes: Vec::new(),
            statistics: Statistics::default(),
            missing: Vec::new(),
            ratings: Vec::new(),
        }
    }

    pub fn replay(&mut self, run: &PageRun, shared: &Shared) -> Result<(), RedoError> {
        let mut changes = std::mem::take(&mut self.changes);
        changes.clear();
        for part in run.parts {
            match part {
                Part::Sorted { piece, changes: range, pages } => {
                    let all =
                        &shared.pieces[*piece as usize].changes[range.start as usize..range.end as usize];
                    changes.extend(all.iter().filter(|it| it.page < *pages).map(|change| (*piece, *change)));
                }
                Part::Single(change) => changes.push((0, *change)),
            }
        }
        let result = self.apply(run, &changes, shared);
        self.changes = changes;
        result
    }

    fn apply(&mut self, run: &PageRun, changes: &[(u32, Change)], shared: &Shared) -> Result<(), RedoError> {
        // For each page, the last change that replaces it whole. Everything before that is moot.
        let mut starts = [0; RUN_PAGES as usize];
        let (mut touched, mut replaced) = (0u64, 0u64);
        for (index, (_, change)) in changes.iter().enumerate() {
            touched |= 1 << change.page;
            if let Action::Redo { needs: Needs::Nothing, .. } = change.action {
                replaced |= 1 << change.page;
                starts[usize::from(change.page)] = index;
            }
        }

        let segment = run.files.segment_of(run.first)?;
        self.read(run, &segment, touched & !replaced, shared.checksums)?;

        // The whole run fits the processor's cache, so there is nothing to gain from sorting by page.
        let (mut dirty, mut missing) = (0u64, 0u64);
        for (index, (piece, change)) in changes.iter().enumerate() {
            if let Some(&(piece, Change { action: Action::Redo { record, .. }, .. })) =
                changes.get(index + LOOKAHEAD)
            {
                shared.pieces[piece as usize].records.prefetch(record);
            }
            if index < starts[usize::from(change.page)] {
                continue;
            }
            let (page, bit) = (&mut self.pages.0[usize::from(change.page)], 1 << change.page);
            let block = run.first + u32::from(change.page);
            self.statistics.changes_applied += 1;
            match change.action {
                Action::Redo { record, block_id, needs } => {
                    let record = shared.pieces[*piece as usize].records.get(record);
                    if needs == Needs::Page && header::is_new(page) {
                        if missing & bit == 0 {
                            let ForkFiles { rel, fork, .. } = run.files;
                            self.missing.push(Missing {
                                rel,
                                fork,
                                block,
                                path: segment.path.clone(),
                                lsn: record.lsn(),
                            });
                        }
                        missing |= bit;
                        continue;
                    }
                    page::apply(&record, block_id, page, &shared.context).map_err(|error| {
                        RedoError::Mismatch {
                            lsn: record.lsn(),
                            path: segment.path.clone(),
                            block,
                            reason: error.to_string(),
                        }
                    })?;
                    let has_image = || {
                        record.block(block_id).and_then(|block| block.image).is_some_and(|image| image.apply)
                    };
                    if needs != Needs::Nothing || !has_image() {
                        self.statistics.edits.count(&record);
                    }
                }
                Action::ClearVisibility { heap_block, bits } => {
                    if !visibility::clear(page, heap_block, bits) {
                        continue;
                    }
                }
                // The map may be shorter than the page to clear, and must not grow.
                Action::TruncateVisibility { .. } | Action::TruncateFreeSpace { .. }
                    if header::is_new(page) =>
                {
                    continue;
                }
                Action::TruncateVisibility { heap_blocks } => visibility::truncate(page, heap_blocks),
                Action::TruncateFreeSpace { slot } => free_space::clear_from(page, slot),
            }
            dirty |= bit;
        }

        self.write(run, &segment, dirty, shared.checksums)?;
        // A run that was written from end to end without being read belongs to a bulk load, which moves on.
        if shared.last || replaced == u64::MAX {
            segment.start_writeback(run.first, RUN_PAGES);
        }
        Ok(())
    }

    fn read(
        &mut self,
        run: &PageRun,
        segment: &Segment,
        wanted: u64,
        checksums: bool,
    ) -> Result<(), RedoError> {
        for span in spans(wanted) {
            segment.read(run.first + span.start as u32, &mut self.pages.0[span.clone()])?;
            for index in span {
                let (page, block) = (&mut self.pages.0[index], run.first + index as u32);
                if is_valid(page, block, checksums) {
                    continue;
                }
                // The maps change without images, so a backup can hold torn pages of them. Empty is always safe.
                if !matches!(run.files.fork, Fork::Visibility | Fork::FreeSpace) {
                    return Err(RedoError::DamagedPage { path: segment.path.clone(), block });
                }
                page.fill(0);
            }
        }
        self.statistics.pages_read += u64::from(wanted.count_ones());
        Ok(())
    }

    fn write(
        &mut self,
        run: &PageRun,
        segment: &Segment,
        dirty: u64,
        checksums: bool,
    ) -> Result<(), RedoError> {
        for span in spans(dirty) {
            for index in span.clone() {
                let (page, block) = (&mut self.pages.0[index], run.first + index as u32);
                if checksums {
                    header::set_checksum(page, block);
                }
                if run.heap
                    && let Some(free) = page::heap_free_space(page)
                {
                    self.ratings.push((run.files.rel, block, free_space::category(free)));
                }
            }
            segment.write(run.first + span.start as u32, &self.pages.0[span])?;
        }
        self.statistics.pages_written += u64::from(dirty.count_ones());
        Ok(())
    }
}

pub(super) fn is_valid(page: &Page, block: u32, checksums: bool) -> bool {
    if checksums { header::verify(page, block) } else { header::verify_header(page) }
}

/// The spans of set bits.
fn spans(mut bits: u64) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        let start = bits.trailing_zeros();
        let end = start + bits.checked_shr(start)?.trailing_ones();
        bits &= u64::MAX.checked_shl(end).unwrap_or(0);
        Some(start as usize..end as usize)
    })
}
