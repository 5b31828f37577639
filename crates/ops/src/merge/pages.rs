//! The content of one file during a merge: pages that stay where they are stored, and pages that changed.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use pgreel_base::Result;
use pgreel_repo::Cluster;
use pgreel_repo::backup::{FileMap, Node, PAGE_SIZE, PackWriter, Page};
use pgreel_snapshot::PageReader;

/// A frame is decoded whole, so the pages around a wanted one cost little more.
const NEIGHBOURS: usize = 64;

type Bytes = Box<[u8; PAGE_SIZE]>;

/// What the files of a merge share.
pub(super) struct Backing<'a> {
    pub cluster: &'a Cluster,
    pub reader: &'a PageReader,
    /// How many changed pages are in memory.
    pub changed: AtomicUsize,
}

impl<'a> Backing<'a> {
    pub(super) fn new(cluster: &'a Cluster, reader: &'a PageReader) -> Backing<'a> {
        Backing { cluster, reader, changed: AtomicUsize::new(0) }
    }
}

#[derive(Clone, Default)]
enum Slot {
    #[default]
    Zeros,
    Stored(Page),
    /// Padded with zeros. If it ends up as it was, it is not stored again.
    Changed {
        bytes: Bytes,
        was: Option<Page>,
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
        let stored = |slot: &Slot| if let Slot::Stored(page) = slot { Some(*page) } else { None };
        let around =
            &self.slots[number.saturating_sub(NEIGHBOURS)..self.slots.len().min(number + NEIGHBOURS)];
        Ok(match &self.slots[number] {
            Slot::Zeros => Box::new([0; PAGE_SIZE]),
            Slot::Changed { bytes, .. } => bytes.clone(),
            Slot::Stored(page) => Box::new(*backing.reader.page(*page, around.iter().filter_map(stored))?),
        })
    }

    /// The page, to be changed. Its old content is fetched only if some of it is to stay.
    fn edit(&mut self, backing: &Backing, number: usize, keep: bool) -> Result<&mut [u8; PAGE_SIZE]> {
        if !matches!(self.slots[number], Slot::Changed { .. }) {
            let bytes = if keep { self.bytes(backing, number)? } else { Box::new([0; PAGE_SIZE]) };
            let was = if let Slot::Stored(page) = self.slots[number] { Some(page) } else { None };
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
        // A page that is or becomes a short last one is a different page afterwards.
        let (number, kept) = split(size.min(self.size));
        if kept != 0 {
            self.edit(backing, number, true)?[kept..].fill(0);
        }
        self.slots.resize(size.div_ceil(PAGE_SIZE as u64) as usize, Slot::Zeros);
        self.size = size;
        Ok(())
    }

    pub(super) fn read(&mut self, backing: &Backing, buffer: &mut [u8], offset: u64) -> Result<usize> {
        self.load(backing)?;
        let len = (self.size.saturating_sub(offset)).min(buffer.len() as u64) as usize;
        let mut done = 0;
        while done < len {
            let (number, from) = split(offset + done as u64);
            let count = (PAGE_SIZE - from).min(len - done);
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
            let (part, rest) = bytes.split_at((PAGE_SIZE - from).min(bytes.len()));
            self.edit(backing, number, part.len() < PAGE_SIZE)?[from..][..part.len()].copy_from_slice(part);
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
            let len = (self.size - (number * PAGE_SIZE) as u64).min(PAGE_SIZE as u64) as usize;
            let (content, was) = match slot {
                Slot::Stored(_) => continue,
                Slot::Zeros => (&[0; PAGE_SIZE][..len], zeros),
                Slot::Changed { bytes, was } => (&bytes[..len], *was),
            };
            let hash = cluster.hash_page(content);
            let page = match was.filter(|was| was.hash == hash) {
                Some(same) => same,
                None => Page { hash, address: packs.add(content, is_relation)? },
            };
            if matches!(slot, Slot::Zeros) {
                zeros = Some(page);
            }
            *slot = Slot::Stored(page);
        }
        Ok(())
    }

    /// The file as a manifest has it, and the bytes that its map took. Call [`store`](Self::store) first.
    pub(super) fn node(&self, cluster: &Cluster) -> Result<(Node, u64)> {
        let page = |slot: &Slot| {
            if let Slot::Stored(page) = slot { *page } else { unreachable!("the file was stored") }
        };
        let (map, stored_bytes) = match &self.untouched {
            Some(map) => (map.clone(), 0),
            None => {
                cluster.store_map(&self.slots.iter().map(page).collect::<Vec<_>>(), self.known.as_ref())?
            }
        };
        Ok((Node::File { size: self.size, map }, stored_bytes))
    }
}

/// The page that holds this offset, and the offset in it.
fn split(offset: u64) -> (usize, usize) {
    ((offset / PAGE_SIZE as u64) as usize, (offset % PAGE_SIZE as u64) as usize)
}
