//! The streamed tail: what a receiver has of a segment that is not yet in the archive.
//!
//! A tail is made of pieces, each with consecutive bytes of the segment. In a directory a piece is a file that grows by
//! one entry per batch. In a bucket each batch is a piece. Pieces may overlap, since every receiver writes its own.

mod piece;
mod read;
mod rest;
mod write;

use jiff::Timestamp;
use pgreel_base::{Result, parallel, random};
use pgreel_wal::{Segment, SegmentName};

pub use read::Tail;
pub use write::TailWriter;

use crate::{Cluster, frame};

const FOLDER: &str = "tail";
/// No piece reaches across a multiple of this, so a tail can be read frame by frame.
pub const FRAME_LEN: usize = frame::MAX_LEN;

/// A tail in a listing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListedTail {
    pub segment: Segment,
    /// With the room that is set aside in its files.
    pub stored_bytes: u64,
    /// When it last grew, by the store's clock.
    pub modified: Timestamp,
    /// By offset.
    pieces: Vec<ListedPiece>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct ListedPiece {
    key: String,
    offset: usize,
    size: u64,
}

impl Cluster {
    /// Every tail, by timeline and then by number. A tail is removed only after its segment is archived, so list
    /// the tails first and the segments second.
    pub fn tails(&self) -> Result<Vec<ListedTail>> {
        let mut tails: Vec<ListedTail> = Vec::new();
        for object in self.list(FOLDER)? {
            let Some((segment, offset)) = self.parse_piece_name(&object.name) else { continue };
            let key = self.key(format_args!("{FOLDER}/{}", object.name));
            let piece = ListedPiece { key, offset, size: object.size };
            match tails.last_mut().filter(|tail| tail.segment == segment) {
                Some(tail) => {
                    tail.stored_bytes += object.size;
                    tail.modified = tail.modified.max(object.modified);
                    tail.pieces.push(piece);
                }
                None => tails.push(ListedTail {
                    segment,
                    stored_bytes: object.size,
                    modified: object.modified,
                    pieces: vec![piece],
                }),
            }
        }
        Ok(tails)
    }

    pub fn tail(&self, segment: Segment) -> Result<Option<ListedTail>> {
        Ok(self.tails()?.into_iter().find(|tail| tail.segment == segment))
    }

    /// Removes the pieces that were listed. False if these credentials may not delete.
    pub fn delete_tail(&self, tail: &ListedTail) -> Result<bool> {
        let delete = |piece: &ListedPiece| self.shared().store.try_delete(&piece.key);
        // A tail in a bucket has thousands of pieces, and one refusal is enough.
        let Some((first, rest)) = tail.pieces.split_first() else { return Ok(true) };
        Ok(delete(first)? && !parallel::map(rest, self.repository().lookups(), delete)?.contains(&false))
    }

    /// Whether the whole segment is archived. If so it is durable too, even if its writer has not yet seen to that.
    pub fn has_durably(&self, segment: Segment) -> Result<bool> {
        self.shared().store.secure(&self.file_key(self.name_of(segment)))
    }

    fn new_piece_name(&self, segment: Segment, offset: usize) -> String {
        format!("{}-{offset:08X}-{}", self.name_of(segment), hex::encode(random::<8>()))
    }

    fn parse_piece_name(&self, name: &str) -> Option<(Segment, usize)> {
        let mut parts = name.split('-');
        let segment = SegmentName::parse(parts.next()?)?.segment(self.segment_size())?;
        let offset = usize::from_str_radix(parts.next()?, 16).ok()?;
        ((offset as u64) < self.segment_size().bytes()).then_some((segment, offset))
    }
}
