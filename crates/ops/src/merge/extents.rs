//! The content of one file during a merge: extents that stay where they are stored, and extents that changed.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pgreel_repo::backup::{Address, EXTENT_SIZE, Extent, FileMap, Node, PackWriter, Packs};
use pgreel_repo::{Cluster, Result};

use crate::lock;

/// A frame is decoded whole, so the extents around a wanted one cost little more.
const NEIGHBOURS: usize = 64;
const MOST_CACHED: usize = 8192;

type Bytes = Box<[u8; EXTENT_SIZE]>;

/// What the files of a merge share.
pub(super) struct Backing<'a> {
    pub cluster: &'a Cluster,
    pub packs: &'a Packs,
    cache: Mutex<HashMap<Address, Bytes>>,
    /// How many changed extents are in memory.
    pub changed: AtomicUsize,
}

impl<'a> Backing<'a> {
    pub(super) fn new(cluster: &'a Cluster, packs: &'a Packs) -> Backing<'a> {
        Backing { cluster, packs, cache: Mutex::default(), changed: AtomicUsize::new(0) }
    }
}

#[derive(Clone, Default)]
enum Slot {
    #[default]
    Zeros,
    Stored(Extent),
    /// Padded with zeros. If it ends up as it was, it is not stored again.
    Changed {
        bytes: Bytes,
        was: Option<Extent>,
    },
}

#[derive(Clone)]
pub(super) struct Content {
    size: u64,
    /// The file's map in the parent backup, for as long as `slots` has not been filled from it.
    untouched: Option<FileMap>,
    slots: Vec<Slot>,
    /// The parent's map once it has been read back.
    known: Option<FileMap>,
}

impl Content {
    pub(super) fn stored(size: u64, map: FileMap) -> Content {
        Content { size, untouched: Some(map), slots: Vec::new(), known: None }
    }

    pub(super) fn empty() -> Content {
        Content { size: 0, untouched: None, slots: Vec::new(), known: None }
    }

    pub(super) fn size(&self) -> u64 {
        self.size
    }

    pub(super) fn changed(&self) -> usize {
        self.slots.iter().filter(|slot| matches!(slot, Slot::Changed { .. })).count()
    }

    fn load(&mut self, backing: &Backing) -> Result<()> {
        if let Some(map) = &self.untouched {
            self.slots = backing.cluster.load_map(map, self.size)?.into_iter().map(Slot::Stored).collect();
            self.known = self.untouched.take();
        }
        Ok(())
    }

    fn bytes(&self, backing: &Backing, number: usize) -> Result<Bytes> {
        let wanted = match &self.slots[number] {
            Slot::Zeros => return Ok(Box::new([0; EXTENT_SIZE])),
            Slot::Changed { bytes, .. } => return Ok(bytes.clone()),
            Slot::Stored(extent) => extent.address,
        };
        if let Some(bytes) = lock(&backing.cache).get(&wanted) {
            return Ok(bytes.clone());
        }
        let around =
            &self.slots[number.saturating_sub(NEIGHBOURS)..self.slots.len().min(number + NEIGHBOURS)];
        let stored = around
            .iter()
            .filter_map(|slot| if let Slot::Stored(extent) = slot { Some(*extent) } else { None });
        let is_near = |extent: &Extent| {
            extent.address.pack == wanted.pack
                && (extent.address.slot.abs_diff(wanted.slot) as usize) < NEIGHBOURS
        };
        let mut extents: Vec<Extent> = stored.filter(is_near).collect();
        extents.sort_unstable_by_key(|extent| extent.address);

        let mut found = HashMap::new();
        backing.packs.read_extents(&extents, |position, content| {
            let mut bytes = Box::new([0; EXTENT_SIZE]);
            bytes[..content.len()].copy_from_slice(content);
            found.insert(extents[position].address, bytes);
        })?;
        let (bytes, mut cache) = (found[&wanted].clone(), lock(&backing.cache));
        if cache.len() > MOST_CACHED {
            cache.clear();
        }
        cache.extend(found);
        Ok(bytes)
    }

    /// The extent, to be changed. Its old content is fetched only if some of it is to stay.
    fn edit(&mut self, backing: &Backing, number: usize, keep: bool) -> Result<&mut [u8; EXTENT_SIZE]> {
        if !matches!(self.slots[number], Slot::Changed { .. }) {
            let bytes = if keep { self.bytes(backing, number)? } else { Box::new([0; EXTENT_SIZE]) };
            let was = if let Slot::Stored(extent) = self.slots[number] { Some(extent) } else { None };
            self.slots[number] = Slot::Changed { bytes, was };
            backing.changed.fetch_add(1, Relaxed);
        }
        match &mut self.slots[number] {
            Slot::Changed { bytes, .. } => Ok(bytes),
            _ => unreachable!("it was made so above"),
        }
    }

    pub(super) fn resize(&mut self, backing: &Backing, size: u64) -> Result<()> {
        if size == self.size {
            return Ok(());
        }
        self.load(backing)?;
        // An extent that is or becomes a short last one is a different extent afterwards.
        let (number, kept) = split(size.min(self.size));
        if kept != 0 {
            self.edit(backing, number, true)?[kept..].fill(0);
        }
        self.slots.resize(size.div_ceil(EXTENT_SIZE as u64) as usize, Slot::Zeros);
        self.size = size;
        Ok(())
    }

    pub(super) fn read(&mut self, backing: &Backing, buffer: &mut [u8], offset: u64) -> Result<usize> {
        self.load(backing)?;
        let len = (self.size.saturating_sub(offset)).min(buffer.len() as u64) as usize;
        let mut done = 0;
        while done < len {
            let (number, from) = split(offset + done as u64);
            let count = (EXTENT_SIZE - from).min(len - done);
            buffer[done..][..count].copy_from_slice(&self.bytes(backing, number)?[from..][..count]);
            done += count;
        }
        Ok(len)
    }

    pub(super) fn write(&mut self, backing: &Backing, mut bytes: &[u8], mut offset: u64) -> Result<()> {
        self.load(backing)?;
        self.resize(backing, self.size.max(offset + bytes.len() as u64))?;
        while !bytes.is_empty() {
            let (number, from) = split(offset);
            let (part, rest) = bytes.split_at((EXTENT_SIZE - from).min(bytes.len()));
            self.edit(backing, number, part.len() < EXTENT_SIZE)?[from..][..part.len()].copy_from_slice(part);
            (bytes, offset) = (rest, offset + part.len() as u64);
        }
        Ok(())
    }

    /// Moves what changed into packs. The file cannot be read again until the writer is flushed.
    pub(super) fn store(
        &mut self,
        cluster: &Cluster,
        packs: &mut PackWriter,
        is_relation: bool,
    ) -> Result<()> {
        let mut zeros = None;
        for (number, slot) in self.slots.iter_mut().enumerate() {
            let len = (self.size - (number * EXTENT_SIZE) as u64).min(EXTENT_SIZE as u64) as usize;
            let (content, was) = match slot {
                Slot::Stored(_) => continue,
                Slot::Zeros => (&[0; EXTENT_SIZE][..len], zeros),
                Slot::Changed { bytes, was } => (&bytes[..len], *was),
            };
            let hash = cluster.hash_extent(content);
            let extent = match was.filter(|was| was.hash == hash) {
                Some(same) => same,
                None => Extent { hash, address: packs.add(content, is_relation)? },
            };
            if matches!(slot, Slot::Zeros) {
                zeros = Some(extent);
            }
            *slot = Slot::Stored(extent);
        }
        Ok(())
    }

    /// The file as a manifest has it, and the bytes that its map took. Call [`store`](Self::store) first.
    pub(super) fn node(&self, cluster: &Cluster) -> Result<(Node, u64)> {
        let extent = |slot: &Slot| {
            if let Slot::Stored(extent) = slot { *extent } else { unreachable!("the file was stored") }
        };
        let (map, stored_bytes) = match &self.untouched {
            Some(map) => (map.clone(), 0),
            None => {
                cluster.store_map(&self.slots.iter().map(extent).collect::<Vec<_>>(), self.known.as_ref())?
            }
        };
        Ok((Node::File { size: self.size, map }, stored_bytes))
    }
}

/// The extent that holds this offset, and the offset in it.
fn split(offset: u64) -> (usize, usize) {
    ((offset / EXTENT_SIZE as u64) as usize, (offset % EXTENT_SIZE as u64) as usize)
}
