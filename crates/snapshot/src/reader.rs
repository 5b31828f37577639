//! The one reader of stored pages: in bulk, as a whole file, or one at a time through a cache.

use std::ops::Range;
use std::sync::Arc;

use pgreel_base::{Error, Result};
use pgreel_repo::Cluster;
use pgreel_repo::backup::{Address, FileMap, PAGE_SIZE, Packs, Page, PageHash};
use quick_cache::sync::Cache;

/// 64 MiB.
const CACHED_PAGES: usize = 8192;
/// A frame is decoded whole, so this many pages on each side of a wanted one cost little more.
const NEIGHBOURS: u32 = 64;

/// A page, or a file's last piece padded with zeros.
pub type PageBytes = Arc<[u8; PAGE_SIZE]>;

pub struct PageReader {
    cluster: Cluster,
    pub packs: Packs,
    cache: Cache<(Address, PageHash), PageBytes>,
}

impl PageReader {
    pub fn new(cluster: &Cluster) -> Result<PageReader> {
        Ok(PageReader { cluster: cluster.clone(), packs: cluster.packs()?, cache: Cache::new(CACHED_PAGES) })
    }

    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// Reads pages that are sorted by address, with one request for each pack. `visit` gets a decoded frame at a time,
    /// with the position in `pages` and the place in the frame of each wanted page there.
    pub fn read<E: From<Error>>(
        &self,
        pages: &[Page],
        mut visit: impl FnMut(&[u8], &[(usize, Range<usize>)]) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut first = 0;
        for group in pages.chunk_by(|a, b| a.address.pack == b.address.pack) {
            let pack = group[0].address.pack;
            let slots: Vec<u32> = group.iter().map(|page| page.address.slot).collect();
            self.packs.read(pack, &slots, |frame, places| {
                let is_right = |(index, place): &(usize, Range<usize>)| {
                    self.cluster.hash_page(&frame[place.clone()]) == group[*index].hash
                };
                if !places.iter().all(is_right) {
                    return Err(self.packs.misfit(pack).into());
                }
                visit(
                    frame,
                    &places.iter().map(|(index, place)| (first + index, place.clone())).collect::<Vec<_>>(),
                )
            })?;
            first += group.len();
        }
        Ok(())
    }

    /// The content of a file that fits into memory.
    pub fn file(&self, map: &FileMap, size: u64) -> Result<Vec<u8>> {
        let mut numbered: Vec<_> = self.cluster.load_map(map, size)?.into_iter().enumerate().collect();
        numbered.sort_unstable_by_key(|(_, page)| page.address);
        let (numbers, pages): (Vec<usize>, Vec<Page>) = numbered.into_iter().unzip();
        let mut file = vec![0; pages.len() * PAGE_SIZE];
        self.read(&pages, |frame, places| {
            for (index, place) in places {
                file[numbers[*index] * PAGE_SIZE..][..place.len()].copy_from_slice(&frame[place.clone()]);
            }
            Ok::<(), Error>(())
        })?;
        file.truncate(size as usize);
        Ok(file)
    }

    /// One page. If it is not cached, those of `around` that are stored near it are read and cached too.
    pub fn page(&self, wanted: Page, around: impl Iterator<Item = Page>) -> Result<PageBytes> {
        if let Some(bytes) = self.cache.get(&(wanted.address, wanted.hash)) {
            return Ok(bytes);
        }
        let is_near = |page: &Page| {
            page.address.pack == wanted.address.pack
                && page.address.slot.abs_diff(wanted.address.slot) < NEIGHBOURS
        };
        let mut pages: Vec<Page> = around.filter(is_near).chain([wanted]).collect();
        pages.sort_unstable_by_key(|page| page.address);
        pages.dedup();
        let mut found = None;
        self.read(&pages, |frame, places| {
            for (index, place) in places {
                let (page, mut bytes) = (pages[*index], Arc::new([0; PAGE_SIZE]));
                Arc::make_mut(&mut bytes)[..place.len()].copy_from_slice(&frame[place.clone()]);
                if page == wanted {
                    found = Some(bytes.clone());
                }
                self.cache.insert((page.address, page.hash), bytes);
            }
            Ok::<(), Error>(())
        })?;
        found.ok_or_else(|| self.packs.misfit(wanted.address.pack))
    }
}
