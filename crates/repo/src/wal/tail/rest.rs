//! Reading only what a tail has gained, for one who follows it.

use pgreel_base::{Result, parallel, unless_lost};

use super::piece::{Entry, Piece};
use super::{FRAME_LEN, ListedPiece, ListedTail};
use crate::Cluster;

/// How much is downloaded at a time.
const GROUP_BYTES: u64 = 32 << 20;

/// Unbroken WAL from `start` on.
struct Rest {
    start: usize,
    bytes: Vec<u8>,
    /// It ends here: with its frame, or where two pieces differ.
    limit: usize,
}

impl Rest {
    fn add(&mut self, entry: &Entry) {
        let known_to = self.start + self.bytes.len();
        if entry.offset > known_to {
            return;
        }
        let byte = |position: usize| entry.bytes.get(position - entry.offset).copied().unwrap_or(0);
        let end = entry.offset + entry.len;
        let mut overlap = entry.offset.max(self.start)..end.min(known_to);
        if let Some(position) = overlap.find(|&at| self.bytes[at - self.start] != byte(at)) {
            self.limit = position;
            self.bytes.truncate(position - self.start);
        }
        self.bytes.extend((known_to..end.min(self.limit)).map(byte));
    }
}

impl Cluster {
    /// The sound WAL of a tail from `offset` on, to the end of that frame at most. Pieces that end before are not read.
    pub fn tail_from(&self, tail: &ListedTail, offset: usize) -> Result<Vec<u8>> {
        let limit = (offset + 1).next_multiple_of(FRAME_LEN).min(self.segment_size().bytes() as usize);
        let reaches =
            |piece: &&ListedPiece| piece.offset + piece.size as usize > offset && piece.offset < limit;
        let pieces: Vec<&ListedPiece> = tail.pieces.iter().filter(reaches).collect();
        let largest = pieces.iter().map(|piece| piece.size).max().unwrap_or(0);
        let threads = self.repository().lookups().min((GROUP_BYTES / largest.max(1)).max(1) as usize);
        let (shared, mut rest) = (self.shared(), Rest { start: offset, bytes: Vec::new(), limit });
        for group in pieces.chunks(threads) {
            let contents = parallel::map(group, threads, |piece| shared.store.get(&piece.key, None))?;
            for (piece, bytes) in group.iter().zip(contents) {
                let bytes = bytes.unwrap_or_default();
                unless_lost(Piece::read(&shared.secrets, &piece.key, &bytes, |entry| rest.add(&entry)))?;
            }
        }
        Ok(rest.bytes)
    }
}
