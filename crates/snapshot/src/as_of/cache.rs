//! Replayed pages in a file of bounded length. The oldest gives way to the next.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Mutex;

use pgreel_base::{Result, lock};
use pgreel_datadir::PAGE_SIZE;
use pgreel_datadir::page::Page;
use rustc_hash::FxHashMap;

use super::{ForkNumber, of_disk};

type Key = (u32, u32);

pub(super) struct PageCache {
    file: File,
    capacity: usize,
    slots: Mutex<Slots>,
}

#[derive(Default)]
struct Slots {
    by_page: FxHashMap<Key, usize>,
    pages: Vec<Option<Key>>,
    next: usize,
}

impl PageCache {
    pub fn new(file: File, bytes: u64) -> PageCache {
        PageCache { file, capacity: (bytes as usize / PAGE_SIZE).max(1), slots: Mutex::default() }
    }

    /// In pages.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn has(&self, fork: ForkNumber, block: u32) -> bool {
        lock(&self.slots).by_page.contains_key(&(fork as u32, block))
    }

    /// Says whether the page was there.
    pub fn get(&self, fork: ForkNumber, block: u32, page: &mut Page) -> Result<bool> {
        let slots = lock(&self.slots);
        let Some(slot) = slots.by_page.get(&(fork as u32, block)) else { return Ok(false) };
        self.file.read_exact_at(page, (slot * PAGE_SIZE) as u64).map(|()| true).map_err(of_disk)
    }

    /// The page must not be there yet.
    pub fn put(&self, fork: ForkNumber, block: u32, page: &Page) -> Result<()> {
        let Slots { by_page, pages, next } = &mut *lock(&self.slots);
        if *next == pages.len() {
            pages.push(None);
        }
        // The slot is nobody's while it is written, since a write can fail halfway.
        if let Some(oldest) = pages[*next].take() {
            by_page.remove(&oldest);
        }
        self.file.write_all_at(page, (*next * PAGE_SIZE) as u64).map_err(of_disk)?;
        pages[*next] = Some((fork as u32, block));
        by_page.insert((fork as u32, block), *next);
        *next = (*next + 1) % self.capacity;
        Ok(())
    }
}
