//! The page-structured files behind `pg_xact`, `pg_multixact` and `pg_commit_ts`.

use pgreel_datadir::PAGE_SIZE;
use pgreel_datadir::page::Page;
use rustc_hash::FxHashSet;

use crate::error::{At, RedoError};
use crate::storage::Storage;

pub(crate) const PAGES_PER_SEGMENT: u32 = 32;

/// Records mostly touch the newest page, so a few are enough.
const CACHED_PAGES: usize = 16;

/// One SLRU directory, with its recently changed pages held back in memory.
pub(super) struct Slru<'a> {
    storage: &'a dyn Storage,
    directory: &'static str,
    /// The least number of digits in a file's name.
    digits: usize,
    /// Changed pages, the most recently used last.
    cache: Vec<(u32, Box<Page>)>,
    /// Segments that had no file when a record needed them.
    absent: FxHashSet<u32>,
}

impl<'a> Slru<'a> {
    pub fn new(storage: &'a dyn Storage, directory: &'static str) -> Self {
        Self { storage, directory, digits: 4, cache: Vec::new(), absent: FxHashSet::default() }
    }

    /// Gives the files the names of an SLRU whose entries are counted with 64 bits.
    pub fn with_long_names(self) -> Self {
        Self { digits: 15, ..self }
    }

    #[inline]
    pub fn edit(&mut self, number: u32) -> Result<&mut Page, RedoError> {
        if self.cache.last().is_none_or(|(last, _)| *last != number) {
            let page = match self.take(number) {
                Some(page) => page,
                None => self.read(number)?,
            };
            self.insert(number, page)?;
        }
        Ok(&mut self.cache.last_mut().expect("the page was just made the last").1)
    }

    pub fn zero(&mut self, number: u32) -> Result<(), RedoError> {
        self.take(number);
        self.insert(number, Box::new([0; PAGE_SIZE]))
    }

    pub fn exists(&mut self, number: u32) -> Result<bool, RedoError> {
        self.flush()?;
        let (path, offset) = self.locate(number);
        match self.storage.open(&path).at(&path)? {
            Some(file) => Ok(file.length().at(&path)? >= offset + PAGE_SIZE as u64),
            None => Ok(false),
        }
    }

    /// Removes the segments that lie wholly before page `cutoff`, where pages hold `per_page` entries of an
    /// identifier that wraps around at 32 bits.
    pub fn truncate(&mut self, cutoff: u32, per_page: u32) -> Result<(), RedoError> {
        self.remove_segments(|segment| {
            let first = segment.wrapping_mul(PAGES_PER_SEGMENT);
            let last = first.wrapping_add(PAGES_PER_SEGMENT - 1);
            page_precedes(first, cutoff, per_page) && page_precedes(last, cutoff, per_page)
        })
    }

    pub fn remove_segments(&mut self, doomed: impl Fn(u32) -> bool) -> Result<(), RedoError> {
        self.flush()?;
        for name in self.storage.list(self.directory).at(self.directory)? {
            let segment = u32::from_str_radix(&name, 16).ok().filter(|&segment| name == self.name(segment));
            if segment.is_some_and(&doomed) {
                let path = format!("{}/{name}", self.directory);
                self.storage.remove(&path).at(&path)?;
            }
        }
        Ok(())
    }

    pub fn flush(&mut self) -> Result<(), RedoError> {
        std::mem::take(&mut self.cache).iter().try_for_each(|(number, page)| self.write(*number, page))
    }

    fn take(&mut self, number: u32) -> Option<Box<Page>> {
        let index = self.cache.iter().rposition(|(cached, _)| *cached == number)?;
        Some(self.cache.remove(index).1)
    }

    fn insert(&mut self, number: u32, page: Box<Page>) -> Result<(), RedoError> {
        if self.cache.len() == CACHED_PAGES {
            let (oldest, page) = self.cache.remove(0);
            self.write(oldest, &page)?;
        }
        self.cache.push((number, page));
        Ok(())
    }

    fn read(&mut self, number: u32) -> Result<Box<Page>, RedoError> {
        let (path, offset) = self.locate(number);
        let segment = number / PAGES_PER_SEGMENT;
        let mut page = Box::new([0; PAGE_SIZE]);
        match self.storage.open(&path).at(&path)? {
            // A truncation during the backup can remove a segment that earlier records still refer to.
            None => drop(self.absent.insert(segment)),
            Some(file) => {
                let length = file.read_at(&mut page[..], offset).at(&path)?;
                if length < PAGE_SIZE && !self.absent.contains(&segment) {
                    return Err(RedoError::DamagedFile {
                        path,
                        problem: "ends before a page that is in use",
                    });
                }
            }
        }
        Ok(page)
    }

    fn write(&self, number: u32, page: &Page) -> Result<(), RedoError> {
        let (path, offset) = self.locate(number);
        self.storage.create(&path).and_then(|file| file.write_at(page, offset)).at(&path)
    }

    fn name(&self, segment: u32) -> String {
        format!("{segment:00$X}", self.digits)
    }

    fn locate(&self, number: u32) -> (String, u64) {
        let path = format!("{}/{}", self.directory, self.name(number / PAGES_PER_SEGMENT));
        (path, u64::from(number % PAGES_PER_SEGMENT) * PAGE_SIZE as u64)
    }
}

/// Whether `a` comes before `b` on the circle of 32-bit identifiers.
pub(crate) fn precedes(a: u32, b: u32) -> bool {
    (a.wrapping_sub(b) as i32) < 0
}

/// Half a circle away from the cutoff a page is partly before and partly after it, and must count as after.
fn page_precedes(page: u32, cutoff: u32, per_page: u32) -> bool {
    // The first few identifiers are reserved and stand outside the circle.
    const PAST_RESERVED: u32 = 4;
    let id = page.wrapping_mul(per_page).wrapping_add(PAST_RESERVED);
    let limit = cutoff.wrapping_mul(per_page).wrapping_add(PAST_RESERVED);
    precedes(id, limit) && precedes(id, limit.wrapping_add(per_page - 1))
}
