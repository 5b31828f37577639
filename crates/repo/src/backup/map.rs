//! Where the pages of one file are.

use std::fmt;

use pgreel_base::{Error, Result};
use serde::{Deserialize, Serialize};

use super::{PAGE_SIZE, PackId};
use crate::Cluster;
use crate::object::{from_binary, to_binary};

/// A file with more pages has its map in an object of its own, which backups share while the file is unchanged.
const MOST_INLINE: usize = 128;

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
        Some(
            self.runs
                .iter()
                .flat_map(run)
                .zip(&self.hashes)
                .map(|(address, &hash)| Page { hash, address })
                .collect(),
        )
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
                let content = self.shared().decode_all(&self.shared().required(&key)?, limit)?;
                from_binary::<EncodedMap>(&key, &content)?.pages(size).ok_or_else(|| misfit(&key))
            }
        }
    }
}
