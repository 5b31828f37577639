//! Which blocks each stretch of WAL refers to. The lists grow with the WAL, so they are kept in a file.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

use pgreel_base::{Error, ErrorKind, Result};
use pgreel_repo::wal::index::{BlockList, ForkBlocks, ForkId};

use super::forks::Lineage;
use super::of_disk;

pub(super) struct BlockLists {
    file: File,
    end: u64,
    /// In the order of the WAL.
    places: HashMap<ForkId, Vec<ListPlace>>,
}

#[derive(Clone, Copy)]
pub(super) struct ListPlace {
    offset: u64,
    len: u32,
    pub stretch: u32,
}

/// One bit for each block.
pub(super) struct BlockSet(Vec<u64>);

impl BlockSet {
    pub fn contains(&self, block: u32) -> bool {
        self.0.get(block as usize / 64).is_some_and(|word| word >> (block % 64) & 1 == 1)
    }
}

impl BlockLists {
    pub fn new(file: File) -> BlockLists {
        BlockLists { file, end: 0, places: HashMap::new() }
    }

    pub fn add(&mut self, stretch: usize, lists: &[ForkBlocks]) -> Result<()> {
        let mut bytes = Vec::new();
        for ForkBlocks { fork, blocks: BlockList(list), .. } in lists {
            let (offset, len) = (self.end + bytes.len() as u64, list.len() as u32);
            self.places.entry(*fork).or_default().push(ListPlace { offset, len, stretch: stretch as u32 });
            bytes.extend(list);
        }
        self.file.write_all_at(&bytes, self.end).map_err(of_disk)?;
        self.end += bytes.len() as u64;
        Ok(())
    }

    pub fn of(&self, fork: ForkId) -> &[ListPlace] {
        self.places.get(&fork).map_or(&[], Vec::as_slice)
    }

    /// The blocks in rising order, each with whether the stretch replaces it.
    pub fn read(&self, place: ListPlace) -> Result<Vec<(u32, bool)>> {
        let mut list = BlockList(vec![0; place.len as usize]);
        self.file.read_exact_at(&mut list.0, place.offset).map_err(of_disk)?;
        list.decode()
            .ok_or_else(|| Error::new(ErrorKind::Damaged, "a block index has a list that cannot be read"))
    }

    /// Those of a fork's blocks that any record may have changed.
    pub fn referred(&self, lineage: &Lineage) -> Result<BlockSet> {
        let mut words: Vec<u64> = Vec::new();
        for place in lineage.generations().flat_map(|(generation, _)| self.of(generation.fork)) {
            words.resize(lineage.length.div_ceil(64) as usize, 0);
            for (block, _) in self.read(*place)?.into_iter().take_while(|(block, _)| *block < lineage.length)
            {
                words[block as usize / 64] |= 1 << (block % 64);
            }
        }
        Ok(BlockSet(words))
    }
}
