//! Where the pages of one file are.

use std::fmt;

use pgreel_base::{Error, Result, parallel};
use serde::{Deserialize, Serialize};

use super::{PAGE_SIZE, PackId};
use crate::Cluster;
use crate::budget::Budget;
use crate::object::{Object, from_binary, to_binary};

/// A file with more pages has its map in an object of its own, which backups share while the file is unchanged.
const MOST_INLINE: usize = 128;

/// Reading the map of a file of 1 GB takes about 6 MB.
const MOST_LARGE_MAPS: usize = 3;

pub type PageHash = [u8; 16];

/// A page's place. It stays the same when the pack is rewritten without its dead pages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Address {
    pub pack: PackId,
    pub slot: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Page {
    pub hash: PageHash,
    pub address: Address,
}

/// The hash of an encoded map.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct MapId(pub(super) [u8; 16]);

impl MapId {
    pub(crate) fn parse(name: &str) -> Option<MapId> {
        hex::FromHex::from_hex(name).ok().map(MapId)
    }
}

impl fmt::Display for MapId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

/// How a manifest holds the pages of a file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileMap {
    Inline(EncodedMap),
    Shared(MapId),
}

impl FileMap {
    /// The pack of a small file's first page. For a larger file, that takes a request.
    pub fn first_pack(&self) -> Option<PackId> {
        let FileMap::Inline(map) = self else { return None };
        map.runs.first().map(|(address, _)| address.pack)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EncodedMap {
    /// A first address, and how many pages lie in consecutive slots from there.
    runs: Vec<(Address, u32)>,
    hashes: Vec<PageHash>,
}

impl EncodedMap {
    fn of(pages: &[Page]) -> EncodedMap {
        let follows = |a: &Page, b: &Page| {
            a.address.pack == b.address.pack && a.address.slot.checked_add(1) == Some(b.address.slot)
        };
        let runs = pages.chunk_by(follows).map(|run| (run[0].address, run.len() as u32)).collect();
        EncodedMap { runs, hashes: pages.iter().map(|page| page.hash).collect() }
    }

    fn pages(&self, size: u64) -> Option<Vec<Page>> {
        let count = size.div_ceil(PAGE_SIZE as u64);
        if self.hashes.len() as u64 != count
            || self.runs.iter().map(|&(_, len)| u64::from(len)).sum::<u64>() != count
        {
            return None;
        }
        let run = |&(first, len): &(Address, u32)| {
            (0..len).map(move |n| Address { slot: first.slot.wrapping_add(n), ..first })
        };
        let mut pages = Vec::with_capacity(self.hashes.len());
        let addresses = self.runs.iter().flat_map(run);
        pages.extend(addresses.zip(&self.hashes).map(|(address, &hash)| Page { hash, address }));
        Some(pages)
    }
}

impl Cluster {
    pub fn hash_page(&self, content: &[u8]) -> PageHash {
        *self.shared().secrets.hash(content).first_chunk().expect("half of a hash")
    }

    pub(super) fn map_key(&self, id: MapId) -> String {
        self.key(format_args!("maps/{id}"))
    }

    /// The map of these pages, with the number of bytes that had to be stored for it. `known` is a map that was
    /// just read back, and need not be written again.
    pub fn store_map(&self, pages: &[Page], known: Option<&FileMap>) -> Result<(FileMap, u64)> {
        let encoded = EncodedMap::of(pages);
        if pages.len() <= MOST_INLINE {
            return Ok((FileMap::Inline(encoded), 0));
        }
        let content = to_binary(&encoded);
        let id = MapId(self.hash_page(&content));
        let (map, key) = (FileMap::Shared(id), self.map_key(id));
        if known == Some(&map) {
            return Ok((map, 0));
        }
        // The name says what the content is, so a map that is there already can only get better.
        Ok((map, self.shared().replace(&key, &[], &self.shared().encode_all(&key, &content))?))
    }

    /// The pages of a file of `size` bytes.
    pub fn load_map(&self, map: &FileMap, size: u64) -> Result<Vec<Page>> {
        let misfit = |key: &str| Error::damaged(key, "a map does not fit the size of its file");
        match map {
            FileMap::Inline(encoded) => encoded.pages(size).ok_or_else(|| misfit("a manifest")),
            FileMap::Shared(id) => {
                let key = self.map_key(*id);
                let limit = size / PAGE_SIZE as u64 * 40 + 64;
                let shared = self.shared();
                let bytes = shared.get_stashed(&key, None)?.ok_or_else(|| Error::missing(&key))?;
                let content = shared.decode_all(&Object::parse(&shared.secrets, &key, bytes)?, limit)?;
                let encoded: EncodedMap = from_binary(&key, &content)?;
                drop(content);
                encoded.pages(size).ok_or_else(|| misfit(&key))
            }
        }
    }

    /// The results of `work` in the items' order, where each may hold the map of a file that has the size `size_of` gives.
    /// Many small maps are in memory at a time, but few large ones.
    pub fn map_files<T: Send, U: Send, E: Send>(
        &self,
        items: impl IntoIterator<Item = T, IntoIter: Send>,
        size_of: impl Fn(&T) -> u64 + Sync,
        work: impl Fn(T) -> Result<U, E> + Sync,
    ) -> Result<Vec<U>, E> {
        let repository = self.repository();
        let budget = Budget::new((repository.transfers().min(MOST_LARGE_MAPS) as u64) << 30);
        parallel::map(items, repository.lookups(), |item| {
            let _share = budget.take(size_of(&item));
            work(item)
        })
    }
}
