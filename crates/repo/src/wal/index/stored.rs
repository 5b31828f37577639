//! The objects that hold indexes. Each names the content that it was made from, so it may be written at any time
//! before or after its segment, and one that a repair has left behind is never used.

use pgreel_base::{Error, Result};
use pgreel_wal::Segment;
use serde::{Deserialize, Serialize};

use super::SegmentIndex;
use crate::Cluster;
use crate::frame::{Content, Frame};
use crate::object::{from_binary, to_binary};
use crate::wal::{Meta, StoredFile};

const VERSION: u32 = 1;

/// A segment with fewer bytes of WAL gets no index. It is read as quickly itself.
const SMALLEST_INDEXED: u64 = 128 << 10;

#[derive(PartialEq, Eq, Serialize, Deserialize)]
struct IndexMeta {
    version: u32,
    /// Of the segment's contents.
    hash: [u8; 16],
}

/// What the repository has as a segment's index.
#[derive(Debug)]
pub enum StoredIndex {
    Present(SegmentIndex),
    /// There is none, or it was made from another segment of this name.
    Absent,
    /// It has a version that this release does not know.
    Unknown,
}

/// An index that is ready to be stored.
pub(in crate::wal) struct PreparedIndex {
    key: String,
    meta: Vec<u8>,
    frames: Vec<Frame>,
}

impl Cluster {
    pub fn index_key(&self, segment: Segment) -> String {
        let name = self.name_of(segment).to_string();
        self.key(format_args!("index/{}/{name}.index", &name[..16]))
    }

    fn index_meta(&self, contents: &[Content]) -> IndexMeta {
        IndexMeta { version: VERSION, hash: self.hash_page(&to_binary(&contents)) }
    }

    /// The index of the segment that is archived under this name.
    pub fn index(&self, segment: Segment) -> Result<StoredIndex> {
        let (shared, key) = (self.shared(), self.index_key(segment));
        let segment_key = self.file_key(self.name_of(segment));
        let (object, head) = self.repository().both(|| shared.object(&key), || shared.head(&segment_key));
        let (Some(object), Some(head)) = (object?, head?) else { return Ok(StoredIndex::Absent) };
        if from_binary::<u32>(&key, &object.head.meta)? != VERSION {
            return Ok(StoredIndex::Unknown);
        }
        let mut contents: Vec<Content> = head.frames.iter().map(|frame| frame.content).collect();
        contents.extend(from_binary::<Meta>(&segment_key, &head.meta)?.parts);
        if from_binary::<IndexMeta>(&key, &object.head.meta)? != self.index_meta(&contents) {
            return Ok(StoredIndex::Absent);
        }
        let content = shared.decode_all(&object, 2 * self.segment_size().bytes())?;
        from_binary(&key, &content).map(StoredIndex::Present)
    }

    /// Stores the index that was made from `file`, in the place of any other. Says whether the segment is worth one.
    pub fn store_index(&self, segment: Segment, file: &StoredFile, index: &SegmentIndex) -> Result<bool> {
        let Some(prepared) = self.prepare_index(segment, &file.contents(), index) else { return Ok(false) };
        prepared.replace(self).map(|()| true)
    }

    pub(in crate::wal) fn prepare_index(
        &self,
        segment: Segment,
        contents: &[Content],
        index: &SegmentIndex,
    ) -> Option<PreparedIndex> {
        if !is_worthwhile(contents) {
            return None;
        }
        let key = self.index_key(segment);
        let frames = self.shared().encode_all(&key, &to_binary(index));
        Some(PreparedIndex { key, meta: to_binary(&self.index_meta(contents)), frames })
    }
}

impl PreparedIndex {
    pub(in crate::wal) fn create(&self, cluster: &Cluster) -> Result<()> {
        cluster.shared().create(&self.key, &self.meta, &self.frames).map(drop)
    }

    pub(in crate::wal) fn replace(&self, cluster: &Cluster) -> Result<()> {
        cluster.shared().replace(&self.key, &self.meta, &self.frames).map(drop)
    }
}

/// Whether a segment with these frames gets an index.
pub(in crate::wal) fn is_worthwhile(contents: &[Content]) -> bool {
    contents.iter().map(|content| u64::from(content.used)).sum::<u64>() >= SMALLEST_INDEXED
}

/// Archiving goes on without an index.
pub(in crate::wal) fn warn_of(error: &Error) {
    tracing::warn!("a block index is not stored, which only makes `pgreel open` slower: {}", error.message());
}
