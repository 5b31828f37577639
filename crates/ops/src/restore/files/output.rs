//! One file of a restore, and which of the backup's pages it still lacks.

use std::fs::{File, OpenOptions};
use std::io::{BufReader, Read};
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard};

use anyhow::{Context, Result};
use fixedbitset::FixedBitSet;
use pgreel_base::{if_there, lock};
use pgreel_repo::Cluster;
use pgreel_repo::backup::{FileMap, PAGE_SIZE};
use rustix::fs::{FallocateFlags, FsWord, fallocate, fstatfs};

use super::fetch::Run;

pub(in crate::restore) const EXT4: FsWord = 0xEF53;
pub(in crate::restore) const TMPFS: FsWord = 0x0102_1994;
pub(in crate::restore) const XFS: FsWord = 0x5846_5342;

pub(super) struct OutputFile<'a> {
    /// As the backup has it.
    pub name: &'a [u8],
    pub path: PathBuf,
    pub size: u64,
    pub map: &'a FileMap,
    /// It is filled without waiting for what replay does to it.
    pub is_early: bool,
    /// A page of the backup is written only under this lock, and only while it is listed. So it never covers one that
    /// replay has written.
    lacking: Mutex<PageSet>,
}

/// Pages by their number in a file. Ranges may reach beyond its end.
#[derive(Clone)]
pub(super) struct PageSet(FixedBitSet);

impl PageSet {
    fn clamp(&self, pages: Range<u32>) -> Range<usize> {
        let end = self.0.len().min(pages.end as usize);
        end.min(pages.start as usize)..end
    }

    pub fn within(&self, pages: Range<u32>) -> impl Iterator<Item = u32> {
        self.clamp(pages).filter(|&number| self.0.contains(number)).map(|number| number as u32)
    }

    pub fn has_any(&self, pages: Range<u32>) -> bool {
        self.0.contains_any_in_range(self.clamp(pages))
    }

    pub fn remove(&mut self, pages: Range<u32>) {
        self.0.remove_range(self.clamp(pages));
    }
}

impl<'a> OutputFile<'a> {
    pub fn new(name: &'a [u8], path: PathBuf, size: u64, map: &'a FileMap, is_early: bool) -> Self {
        let mut all = FixedBitSet::with_capacity(size.div_ceil(PAGE_SIZE as u64) as usize);
        all.insert_range(..);
        OutputFile { name, path, size, map, is_early, lacking: Mutex::new(PageSet(all)) }
    }

    pub fn lacking(&self) -> MutexGuard<'_, PageSet> {
        lock(&self.lacking)
    }

    pub fn lacking_bytes(&self) -> u64 {
        self.size.min((self.lacking().0.count_ones(..) * PAGE_SIZE) as u64)
    }

    /// Finds the pages that the old file has right.
    pub fn compare(&self, cluster: &Cluster) -> Result<()> {
        let Some(old) = if_there(fs_err::File::open(&self.path))? else { return Ok(()) };
        let pages = cluster.load_map(self.map, self.size)?;
        let (mut old, mut buffer) = (BufReader::with_capacity(1 << 20, old), [0; PAGE_SIZE]);
        let PageSet(lacking) = &mut *self.lacking();
        for (number, page) in pages.iter().enumerate() {
            let content =
                &mut buffer[..(self.size - (number * PAGE_SIZE) as u64).min(PAGE_SIZE as u64) as usize];
            // What cannot be read is written anew, and so is all that follows it.
            if old.read_exact(content).is_err() {
                break;
            }
            lacking.set(number, cluster.hash_page(content) != page.hash);
        }
        Ok(())
    }

    /// Gives the file its length.
    pub fn create(&self) -> std::io::Result<()> {
        let output =
            OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(&self.path)?;
        if output.metadata()?.len() != self.size {
            preallocate(&output, self.size);
            output.set_len(self.size)?;
        }
        Ok(())
    }

    /// Writes those of these pages that it still lacks.
    pub fn fill(&self, runs: &[Run]) -> Result<()> {
        let (mut lacking, mut output) = (self.lacking(), None);
        for &(offset, content) in runs {
            let first = (offset / PAGE_SIZE as u64) as u32;
            let pages = first..first + content.len().div_ceil(PAGE_SIZE) as u32;
            let numbers: Vec<u32> = lacking.within(pages.clone()).collect();
            for run in numbers.chunk_by(|a, b| a + 1 == *b) {
                let from = (run[0] - first) as usize * PAGE_SIZE;
                let bytes = &content[from..content.len().min(from + run.len() * PAGE_SIZE)];
                let mut write = || {
                    let file =
                        output.take().map_or_else(|| File::options().write(true).open(&self.path), Ok)?;
                    output.insert(file).write_all_at(bytes, offset + from as u64)
                };
                write().with_context(|| self.cannot_write())?;
            }
            lacking.remove(pages);
        }
        Ok(())
    }

    pub fn cannot_write(&self) -> String {
        format!("cannot write {}", self.path.display())
    }
}

/// On ext4 and XFS, writing into blocks that are allocated costs less. Elsewhere it can turn compression off.
fn preallocate(file: &File, size: u64) {
    if size >= 1 << 20 && fstatfs(file).is_ok_and(|system| matches!(system.f_type, EXT4 | XFS)) {
        // Any failure that matters, the writes meet too.
        let _ = fallocate(file, FallocateFlags::empty(), 0, size);
    }
}
