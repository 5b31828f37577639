//! The one reader of stored pages: in bulk, as a whole file, or one at a time through a cache.

use std::ops::Range;
use std::sync::Arc;

use pgreel_base::{Error, Result};
use pgreel_repo::Cluster;
use pgreel_repo::backup::{Address, FileMap, PAGE_SIZE, Packs, Page, PageHash, StoredIn};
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

    /// The order in which pages are best [read](Self::read).
    pub fn place_of(&self, page: &Page) -> (StoredIn, Address) {
        (self.packs.stored_in(page.address.pack), page.address)
    }

    /// Reads pages that are sorted by [place](Self::place_of), with one or two requests for each object. `visit` gets a
    /// decoded frame at a time, with the position in `pages` and the place in the frame of each wanted page there.
    pub fn read<E: From<Error>>(
        &self,
        pages: &[Page],
        mut visit: impl FnMut(&[u8], &[(usize, Range<usize>)]) -> Result<(), E>,
    ) -> Result<(), E> {
        let by_pack: Vec<&[Page]> = pages.chunk_by(|a, b| a.address.pack == b.address.pack).collect();
        let (pack_of, mut first) = (|group: &&[Page]| group[0].address.pack, 0);
        for groups in
            by_pack.chunk_by(|a, b| self.packs.stored_in(pack_of(a)) == self.packs.stored_in(pack_of(b)))
        {
            let fetched = self.packs.fetch(&groups.iter().map(pack_of).collect::<Vec<_>>())?;
            for group in groups {
                let slots: Vec<u32> = group.iter().map(|page| page.address.slot).collect();
                self.packs.read(&fetched, pack_of(group), &slots, |frame, places| {
                    let is_right = |(index, place): &(usize, Range<usize>)| {
                        self.cluster.hash_page(&frame[place.clone()]) == group[*index].hash
                    };
                    if !places.iter().all(is_right) {
                        return Err(self.packs.misfit(pack_of(group)).into());
                    }
                    let places = places.iter().map(|(index, place)| (first + index, place.clone()));
                    visit(frame, &places.collect::<Vec<_>>())
                })?;
                first += group.len();
            }
        }
        Ok(())
    }

    /// The content of a file that fits into memory.
    pub fn file(&self, map: &FileMap, size: u64) -> Result<Vec<u8>> {
        let mut numbered: Vec<_> = self.cluster.load_map(map, size)?.into_iter().enumerate().collect();
        numbered.sort_unstable_by_key(|(_, page)| self.place_of(page));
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
