//! The files of one fork, seen as one array of pages.

use pgreel_datadir::page::Page;
use pgreel_datadir::{Layout, PAGE_SIZE, RelationPath, SEGMENT_PAGES};
use pgreel_wal::{Fork, RelFile};

use crate::error::{At, RedoError};
use crate::storage::{File, Storage};

#[derive(Clone, Copy)]
pub(super) struct ForkFiles<'a> {
    pub storage: &'a dyn Storage,
    pub layout: Layout,
    pub rel: RelFile,
    pub fork: Fork,
}

impl<'a> ForkFiles<'a> {
    pub fn path(&self, segment: u32) -> String {
        RelationPath { rel: self.rel, fork: self.fork, segment }.format(self.layout)
    }

    /// Removes the files from `segment` on.
    pub fn remove_from(&self, segment: u32) -> Result<(), RedoError> {
        for path in (segment..).map(|segment| self.path(segment)) {
            if !self.storage.remove(&path).at(&path)? {
                break;
            }
        }
        Ok(())
    }

    /// Cuts the fork to `blocks`, if it is longer.
    pub fn truncate(&self, blocks: u32) -> Result<(), RedoError> {
        let (last, length) = (blocks / SEGMENT_PAGES, offset(blocks));
        let path = self.path(last);
        if let Some(file) = self.storage.open(&path).at(&path)?
            && file.length().at(&path)? > length
        {
            file.set_length(length).at(&path)?;
        }
        self.remove_from(last + 1)
    }

    /// Creates the fork if it is absent, and adds zeros if it is shorter than `blocks`.
    pub fn extend(&self, blocks: u32) -> Result<(), RedoError> {
        // PostgreSQL takes the first file that is not full for the last.
        for segment in 0..blocks.div_ceil(SEGMENT_PAGES).max(1) {
            let length = u64::from((blocks - segment * SEGMENT_PAGES).min(SEGMENT_PAGES)) * PAGE_SIZE as u64;
            let path = self.path(segment);
            let file = self.storage.create(&path).at(&path)?;
            if file.length().at(&path)? < length {
                file.set_length(length).at(&path)?;
            }
        }
        Ok(())
    }

    /// Opens the file that holds `block`, which need not exist.
    pub fn segment_of(&self, block: u32) -> Result<Segment<'a>, RedoError> {
        let path = self.path(block / SEGMENT_PAGES);
        Ok(Segment { file: self.storage.open(&path).at(&path)?, path })
    }
}

pub(super) struct Segment<'a> {
    pub path: String,
    file: Option<Box<dyn File + 'a>>,
}

impl Segment<'_> {
    pub fn exists(&self) -> bool {
        self.file.is_some()
    }

    /// Pages that the file lacks, even in part, read as zeros.
    pub fn read(&self, block: u32, pages: &mut [Page]) -> Result<(), RedoError> {
        let length = match &self.file {
            Some(file) => file.read_at(pages.as_flattened_mut(), offset(block)).at(&self.path)?,
            None => 0,
        };
        pages[length / PAGE_SIZE..].as_flattened_mut().fill(0);
        Ok(())
    }

    /// The fork has been extended to hold the pages.
    pub fn write(&self, block: u32, pages: &[Page]) -> Result<(), RedoError> {
        let file = self.file.as_ref().ok_or_else(|| std::io::ErrorKind::NotFound.into());
        file.and_then(|file| file.write_at(pages.as_flattened(), offset(block))).at(&self.path)
    }

    pub fn start_writeback(&self, block: u32, pages: u32) {
        if let Some(file) = &self.file {
            file.start_writeback(offset(block), u64::from(pages) * PAGE_SIZE as u64);
        }
    }
}

/// Where a block is in its file.
fn offset(block: u32) -> u64 {
    u64::from(block % SEGMENT_PAGES) * PAGE_SIZE as u64
}
