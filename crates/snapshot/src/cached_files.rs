//! A backup's files for a reader that jumps about: maps, heads of packs and decoded frames are kept for a while.

use std::collections::BTreeSet;
use std::sync::Arc;

use pgreel_base::{Error, Result, parallel};
use pgreel_repo::backup::{FileMap, MapId, Node, OpenPack, PAGE_SIZE, PackId, Page};
use quick_cache::Weighter;
use quick_cache::sync::Cache;

use crate::Snapshot;

const CACHED_HEADS: usize = 1024;
/// A cache that expects so few items has one shard, in which a single item may be large.
pub(crate) const FEW_ITEMS: usize = 16;

/// A file, by its position among the manifest's entries.
pub type EntryNumber = usize;

#[derive(Clone)]
struct ByLength;

impl<K, T> Weighter<K, Arc<Vec<T>>> for ByLength {
    fn weight(&self, _: &K, items: &Arc<Vec<T>>) -> u64 {
        size_of_val(items.as_slice()) as u64 + 64
    }
}

pub struct CachedFiles {
    pub backup: Snapshot,
    maps: Cache<MapId, Arc<Vec<Page>>, ByLength>,
    heads: Cache<PackId, Arc<OpenPack>>,
    frames: Cache<(PackId, usize), Arc<Vec<u8>>, ByLength>,
}

impl CachedFiles {
    pub fn new(backup: Snapshot, memory: u64) -> CachedFiles {
        CachedFiles {
            backup,
            // The least is room for the map of a file of 1 GB, and for a few frames.
            maps: Cache::with_weighter(FEW_ITEMS, (memory / 4).max(8 << 20), ByLength),
            heads: Cache::new(CACHED_HEADS),
            frames: Cache::with_weighter(FEW_ITEMS, (memory / 4 * 3).max(16 << 20), ByLength),
        }
    }

    /// How many pages may be fetched ahead without pushing each other out.
    pub(crate) fn pages_ahead(&self) -> usize {
        (self.frames.capacity() / 4).min(32 << 20) as usize / PAGE_SIZE
    }

    /// The file at this path, if the backup has one.
    pub fn entry(&self, path: &str) -> Option<EntryNumber> {
        self.backup.manifest.entries.binary_search_by(|entry| entry.path.as_slice().cmp(path.as_bytes())).ok()
    }

    fn pages(&self, map: &FileMap, size: u64) -> Result<Arc<Vec<Page>>> {
        let load = || self.backup.pages.cluster().load_map(map, size).map(Arc::new);
        let FileMap::Shared(id) = map else { return load() };
        let pages = self.maps.get_or_insert_with(id, load)?;
        // Loading gives the error if a manifest names one map for files of different sizes.
        if pages.len() as u64 == size.div_ceil(PAGE_SIZE as u64) { Ok(pages) } else { load() }
    }

    fn map(&self, entry: EntryNumber) -> Result<Arc<Vec<Page>>> {
        match &self.backup.manifest.entries[entry].node {
            Node::File { size, map } => self.pages(map, *size),
            _ => Ok(Arc::default()),
        }
    }

    fn head(&self, pack: PackId) -> Result<Arc<OpenPack>> {
        self.heads.get_or_insert_with(&pack, || self.backup.pages.packs.open(pack).map(Arc::new))
    }

    fn frame(&self, pack: PackId, frame: usize) -> Result<Arc<Vec<u8>>> {
        let read = || self.backup.pages.packs.frame(&*self.head(pack)?, frame).map(Arc::new);
        self.frames.get_or_insert_with(&(pack, frame), read)
    }

    /// Fills `buffer` as far as the file goes, and returns how far that was.
    pub fn read(&self, entry: EntryNumber, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        match &self.backup.manifest.entries[entry].node {
            Node::File { size, map } => self.read_mapped(map, *size, offset, buffer),
            _ => Ok(0),
        }
    }

    /// Likewise for any stored file, whether this backup has it or not.
    pub fn read_mapped(&self, map: &FileMap, size: u64, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        let (reader, map) = (&self.backup.pages, self.pages(map, size)?);
        let len = size.saturating_sub(offset).min(buffer.len() as u64) as usize;
        let mut done = 0;
        while done < len {
            let position = offset as usize + done;
            let (Page { hash, address }, from) = (map[position / PAGE_SIZE], position % PAGE_SIZE);
            let (frame, place) = self.head(address.pack)?.locate(address.slot)?;
            let (frame, count) = (self.frame(address.pack, frame)?, (PAGE_SIZE - from).min(len - done));
            let page = Some(&frame[place]).filter(|page| reader.cluster().hash_page(page) == hash);
            let part = page.and_then(|page| page.get(from..from + count));
            buffer[done..][..count].copy_from_slice(part.ok_or_else(|| reader.packs.misfit(address.pack))?);
            done += count;
        }
        Ok(len)
    }

    /// The content of a file that fits into memory.
    pub fn content(&self, entry: EntryNumber) -> Result<Vec<u8>> {
        let mut content = vec![0; self.backup.manifest.entries[entry].size() as usize];
        self.read(entry, 0, &mut content).map(|_| content)
    }

    /// Fetches these pages of these files, many requests at a time. Whoever reads one that failed meets the error.
    pub fn prefetch(&self, pages: impl IntoIterator<Item = (EntryNumber, usize)>) {
        let stored =
            |(entry, number): (EntryNumber, usize)| Ok(self.map(entry)?.get(number).map(|page| page.address));
        let _met_again = pages.into_iter().map(stored).collect::<Result<Vec<_>>>().and_then(|addresses| {
            let repository = self.backup.pages.cluster().repository();
            let packs: BTreeSet<PackId> = addresses.iter().flatten().map(|address| address.pack).collect();
            let packs: Vec<_> = packs.into_iter().filter(|pack| !self.heads.contains_key(pack)).collect();
            parallel::map(packs, repository.lookups(), |pack| self.head(pack))?;
            let mut frames = BTreeSet::new();
            for address in addresses.iter().flatten() {
                frames.insert((address.pack, self.head(address.pack)?.locate(address.slot)?.0));
            }
            frames.retain(|key| !self.frames.contains_key(key));
            // The pages of an incremental backup can each lie in another frame.
            let frames: Vec<_> = frames.into_iter().take((self.frames.capacity() >> 22) as usize).collect();
            parallel::map(frames, repository.transfers(), |(pack, frame)| self.frame(pack, frame).map(drop))?;
            Ok::<(), Error>(())
        });
    }
}
