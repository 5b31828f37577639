//! Writing packs: objects that hold many pages, each in a numbered slot.

use std::fmt;

use pgreel_base::{Result, refused};
use pgreel_codec::Codec;
use serde::{Deserialize, Serialize};

use super::{Address, PAGE_SIZE};
use crate::Cluster;
use crate::frame::Frame;
use crate::object::{self, to_binary};

/// Larger frames compress better, and smaller ones waste less when a single page is wanted.
const FRAME_SIZE: usize = 2 << 20;
const PACK_SIZE: usize = 8 << 20;
/// No pack has more slots.
pub(super) const MAX_SLOTS: u32 = 1 << 13;

/// Random.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PackId(pub(super) [u8; 8]);

impl PackId {
    /// Packs are spread evenly over the groups, and read back a group at a time.
    pub fn group(self) -> u8 {
        self.0[0]
    }
}

impl std::str::FromStr for PackId {
    type Err = hex::FromHexError;

    fn from_str(text: &str) -> Result<PackId, Self::Err> {
        hex::FromHex::from_hex(text).map(PackId)
    }
}

impl fmt::Display for PackId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

/// Pages of one length in consecutive slots, one after the other in their frame.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Run {
    pub first: u32,
    pub count: u32,
    pub len: u16,
}

/// A pack's metadata: the runs of each frame.
pub(super) type Index = Vec<Vec<Run>>;

#[derive(Default)]
struct OpenFrame {
    content: Vec<u8>,
    runs: Vec<Run>,
}

/// One pack in the making.
pub(super) struct PackBuilder {
    cluster: Cluster,
    key: String,
    /// One for pages and one for everything else, since each has its own codec.
    open: [OpenFrame; 2],
    frames: Vec<Frame>,
    index: Index,
}

impl PackBuilder {
    pub(super) fn new(cluster: &Cluster, id: PackId, generation: u32) -> PackBuilder {
        let key = cluster.pack_key(id, generation);
        PackBuilder {
            cluster: cluster.clone(),
            key,
            open: Default::default(),
            frames: Vec::new(),
            index: Vec::new(),
        }
    }

    /// Says whether this filled a frame.
    pub(super) fn add(&mut self, slot: u32, page: &[u8], is_page: bool) -> bool {
        assert!(!page.is_empty() && page.len() <= PAGE_SIZE);
        let is_page = is_page && page.len() == PAGE_SIZE;
        let open = &mut self.open[usize::from(is_page)];
        match open.runs.last_mut() {
            Some(run) if run.first + run.count == slot && usize::from(run.len) == page.len() => {
                run.count += 1
            }
            _ => open.runs.push(Run { first: slot, count: 1, len: page.len() as u16 }),
        }
        open.content.extend_from_slice(page);
        let full = open.content.len() >= FRAME_SIZE;
        if full {
            self.close_frame(is_page);
        }
        full
    }

    fn close_frame(&mut self, pages: bool) {
        let (shared, open) = (self.cluster.shared(), &mut self.open[usize::from(pages)]);
        if !open.runs.is_empty() {
            let codec = if pages { shared.codec(Codec::Pages) } else { Codec::Zstd };
            let mut frame = shared.encode(&self.key, codec, &open.content);
            frame.packed.shrink_to_fit();
            self.frames.push(frame);
            self.index.push(std::mem::take(&mut open.runs));
            open.content.clear();
        }
    }

    /// Returns the size of the object, which is durable now.
    pub(super) fn store(mut self) -> Result<u64> {
        self.close_frame(true);
        self.close_frame(false);
        let PackBuilder { cluster, key, open, frames, index } = self;
        drop(open);
        let object = object::assemble(&cluster.shared().secrets, &key, &to_binary(&index), &frames);
        // An upload can take long, and needs only the one copy.
        drop(frames);
        let len = object.len() as u64;
        if !cluster.shared().store.create(&key, object)? {
            return Err(refused!("{key} exists already").with_hint("run this again."));
        }
        Ok(len)
    }
}

/// Fills one pack after another. An address is known at once, but holds nothing until [`finish`](Self::finish).
pub struct PackWriter {
    cluster: Cluster,
    current: Option<(Address, PackBuilder)>,
    stored_bytes: u64,
}

impl Cluster {
    pub fn pack_writer(&self) -> PackWriter {
        PackWriter { cluster: self.clone(), current: None, stored_bytes: 0 }
    }

    pub fn pack_key(&self, id: PackId, generation: u32) -> String {
        self.key(format_args!("packs/{id}-{generation}"))
    }
}

impl PackWriter {
    /// `is_page` says that the page comes from a relation's file.
    pub fn add(&mut self, page: &[u8], is_page: bool) -> Result<Address> {
        let (next, pack) = self.current.get_or_insert_with(|| {
            let id = PackId(self.cluster.repository().new_id());
            (Address { pack: id, slot: 0 }, PackBuilder::new(&self.cluster, id, 0))
        });
        let address = *next;
        next.slot += 1;
        let grew = pack.add(address.slot, page, is_page);
        if next.slot == MAX_SLOTS
            || (grew && pack.frames.iter().map(|frame| frame.packed.len()).sum::<usize>() >= PACK_SIZE)
        {
            self.flush()?;
        }
        Ok(address)
    }

    fn flush(&mut self) -> Result<()> {
        if let Some((_, pack)) = self.current.take() {
            self.stored_bytes += pack.store()?;
        }
        Ok(())
    }

    /// How many bytes are durable so far.
    pub fn stored_bytes(&self) -> u64 {
        self.stored_bytes
    }

    /// Makes every page durable, and returns the size of all packs.
    pub fn finish(mut self) -> Result<u64> {
        self.flush().map(|()| self.stored_bytes)
    }
}
