//! The content of one file during a merge: a stored file, and the pages that have changed since.

use std::collections::BTreeMap;

use pgreel_base::Result;
use pgreel_repo::Cluster;
use pgreel_repo::backup::{FileMap, Node, PAGE_SIZE, PackWriter, Page};
use pgreel_snapshot::CachedFiles;

use super::scratch::{Bytes, Place, Scratch};

/// What the files of a merge share.
pub(super) struct Backing {
    pub stored: CachedFiles,
    pub scratch: Scratch,
}

impl Backing {
    pub(super) fn cluster(&self) -> &Cluster {
        self.stored.backup.pages.cluster()
    }
}

/// A page that is neither changed nor among the `kept` is zeros.
pub(super) struct Content<'a> {
    backing: &'a Backing,
    size: u64,
    /// The map and the size that the file was last stored with.
    stored: Option<(FileMap, u64)>,
    /// How many of the stored file's first pages were never cut off.
    kept: usize,
    /// By number, each padded with zeros.
    changed: BTreeMap<u32, Place>,
}

impl<'a> Content<'a> {
    pub(super) fn stored(backing: &'a Backing, size: u64, map: FileMap) -> Content<'a> {
        Content { backing, size, stored: Some((map, size)), kept: pages_in(size), changed: BTreeMap::new() }
    }

    pub(super) fn empty(backing: &'a Backing) -> Content<'a> {
        Content { backing, size: 0, stored: None, kept: 0, changed: BTreeMap::new() }
    }

    /// It shares the stored pages.
    pub(super) fn copy(&self) -> Result<Content<'a>> {
        let mut copy = Content { stored: self.stored.clone(), changed: BTreeMap::new(), ..*self };
        for &number in self.changed.keys() {
            copy.put(number as usize, &self.page(number as usize)?)?;
        }
        Ok(copy)
    }

    pub(super) fn size(&self) -> u64 {
        self.size
    }

    pub(super) fn changed(&self) -> usize {
        self.changed.len()
    }

    fn page(&self, number: usize) -> Result<Bytes> {
        let mut bytes = [0; PAGE_SIZE];
        if let Some(&place) = self.changed.get(&(number as u32)) {
            self.backing.scratch.read(place, &mut bytes)?;
        } else if let Some((map, size)) = self.stored.as_ref().filter(|_| number < self.kept) {
            self.backing.stored.read_mapped(map, *size, (number * PAGE_SIZE) as u64, &mut bytes)?;
        }
        Ok(bytes)
    }

    fn put(&mut self, number: usize, bytes: &Bytes) -> Result<()> {
        match self.changed.get(&(number as u32)) {
            Some(&place) => self.backing.scratch.write(place, bytes),
            None => {
                self.backing.scratch.add(bytes).map(|place| _ = self.changed.insert(number as u32, place))
            }
        }
    }

    pub(super) fn resize(&mut self, size: u64) -> Result<()> {
        if size == self.size {
            return Ok(());
        }
        // A page that is or becomes a short last one is a different page afterwards.
        let (number, staying) = split(size.min(self.size));
        if staying != 0 {
            let mut bytes = self.page(number)?;
            bytes[staying..].fill(0);
            self.put(number, &bytes)?;
        }
        self.backing.scratch.release(self.changed.split_off(&(pages_in(size) as u32)).into_values());
        (self.size, self.kept) = (size, self.kept.min(pages_in(size)));
        Ok(())
    }

    pub(super) fn read(&self, buffer: &mut [u8], offset: u64) -> Result<usize> {
        let len = (self.size.saturating_sub(offset)).min(buffer.len() as u64) as usize;
        let mut done = 0;
        while done < len {
            let (number, from) = split(offset + done as u64);
            let count = (PAGE_SIZE - from).min(len - done);
            buffer[done..][..count].copy_from_slice(&self.page(number)?[from..][..count]);
            done += count;
        }
        Ok(len)
    }

    /// A page's old content is fetched only if some of it is to stay.
    pub(super) fn write(&mut self, mut bytes: &[u8], mut offset: u64) -> Result<()> {
        self.resize(self.size.max(offset + bytes.len() as u64))?;
        while !bytes.is_empty() {
            let (number, from) = split(offset);
            let (part, rest) = bytes.split_at((PAGE_SIZE - from).min(bytes.len()));
            match part.try_into() {
                Ok(whole) => self.put(number, whole)?,
                Err(_) => {
                    let mut page = self.page(number)?;
                    page[from..][..part.len()].copy_from_slice(part);
                    self.put(number, &page)?;
                }
            }
            (bytes, offset) = (rest, offset + part.len() as u64);
        }
        Ok(())
    }

    /// Moves what changed into packs, and returns the bytes that the new map took. A page that has ended up as it was is not
    /// stored again. The file cannot be read until the writer is flushed.
    pub(super) fn store(&mut self, packs: &mut PackWriter, is_relation: bool) -> Result<u64> {
        let (cluster, count) = (self.backing.cluster(), pages_in(self.size));
        let old = match &self.stored {
            Some((_, size)) if self.changed.is_empty() && (*size, self.kept) == (self.size, count) => {
                return Ok(0);
            }
            Some((map, size)) => cluster.load_map(map, *size)?,
            None => Vec::new(),
        };
        let (mut pages, mut zeros) = (Vec::with_capacity(count), None);
        for number in 0..count {
            let len = (self.size - (number * PAGE_SIZE) as u64).min(PAGE_SIZE as u64) as usize;
            let is_changed = self.changed.contains_key(&(number as u32));
            let is_zeros = !is_changed && number >= self.kept && len == PAGE_SIZE;
            let known = if !is_changed && number < self.kept {
                Some(old[number])
            } else {
                zeros.filter(|_| is_zeros)
            };
            let page = match known {
                Some(page) => page,
                None => {
                    let content = &self.page(number)?[..len];
                    let hash = cluster.hash_page(content);
                    match old.get(number).filter(|was| was.hash == hash) {
                        Some(same) => *same,
                        None => Page { hash, address: packs.add(content, is_relation)? },
                    }
                }
            };
            if is_zeros {
                zeros = Some(page);
            }
            pages.push(page);
        }
        drop(old);
        let (map, stored_bytes) = cluster.store_map(&pages, self.stored.as_ref().map(|(map, _)| map))?;
        *self = Content::stored(self.backing, self.size, map);
        Ok(stored_bytes)
    }

    /// The file as a manifest has it. Call [`store`](Self::store) first.
    pub(super) fn node(&self) -> Node {
        let (map, size) = self.stored.clone().expect("the file was stored");
        Node::File { size, map }
    }
}

impl Drop for Content<'_> {
    fn drop(&mut self) {
        self.backing.scratch.release(self.changed.values().copied());
    }
}

fn pages_in(size: u64) -> usize {
    size.div_ceil(PAGE_SIZE as u64) as usize
}

/// The page that holds this offset, and the offset in it.
fn split(offset: u64) -> (usize, usize) {
    ((offset / PAGE_SIZE as u64) as usize, (offset % PAGE_SIZE as u64) as usize)
}
