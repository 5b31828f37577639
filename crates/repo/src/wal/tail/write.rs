//! Adding to a tail.

use pgreel_base::{Error, Result};
use pgreel_wal::Segment;

use super::piece::Piece;
use super::{FOLDER, FRAME_LEN};
use crate::Cluster;
use pgreel_store::Appender;

/// The size of a piece's file, unless segments are smaller.
const FILE_LEN: u64 = 4 << 20;

/// Makes batches of WAL durable, one at a time.
pub struct TailWriter {
    cluster: Cluster,
    /// Absent where objects cannot grow.
    appender: Option<Box<dyn Appender>>,
    open: Option<Open>,
    buffer: Vec<u8>,
}

/// The piece that can still grow.
struct Open {
    piece: Piece,
    segment: Segment,
    end: usize,
    /// Whether an empty entry follows the last batch.
    settled: bool,
}

impl Cluster {
    pub fn tail_writer(&self) -> TailWriter {
        let capacity = FILE_LEN.min(self.segment_size().bytes() / 4 * 5);
        let appender = self.shared().store.appender(&self.key(FOLDER), capacity);
        TailWriter { cluster: self.clone(), appender, open: None, buffer: Vec::new() }
    }
}

impl TailWriter {
    /// Stores bytes of a segment from `offset` on. They are durable when this returns.
    pub fn append(&mut self, segment: Segment, mut offset: usize, mut wal: &[u8]) -> Result<()> {
        while !wal.is_empty() {
            let (entry, rest) = wal.split_at(wal.len().min(FRAME_LEN - offset % FRAME_LEN));
            if !self.extend(segment, offset, entry)? {
                self.begin(segment, offset, entry)?;
            }
            (offset, wal) = (offset + entry.len(), rest);
        }
        Ok(())
    }

    /// Records that the last batch was written whole, so that damage to it is not taken for a torn write. It costs a
    /// sync, so it is for when the stream is quiet.
    pub fn settle(&mut self) -> Result<()> {
        let unsettled = self.open.as_ref().filter(|open| !open.settled);
        let Some((segment, end)) = unsettled.map(|open| (open.segment, open.end)) else { return Ok(()) };
        self.extend(segment, end, &[]).map(drop)
    }

    /// Adds to the open piece, if these bytes belong there and fit. A piece that was not added to is closed.
    fn extend(&mut self, segment: Segment, offset: usize, wal: &[u8]) -> Result<bool> {
        let follows = |open: &Open| (open.segment, open.end) == (segment, offset);
        let Some((mut open, appender)) = self.open.take().filter(follows).zip(self.appender.as_mut()) else {
            return Ok(false);
        };
        self.buffer.clear();
        open.piece.add(offset, wal, &mut self.buffer);
        let added = appender.append(&self.buffer)?;
        if added {
            self.keep_open(Open { end: offset + wal.len(), settled: wal.is_empty(), ..open });
        }
        Ok(added)
    }

    fn begin(&mut self, segment: Segment, offset: usize, wal: &[u8]) -> Result<()> {
        let (shared, name) = (self.cluster.shared(), self.cluster.new_piece_name(segment, offset));
        let key = self.cluster.key(format_args!("{FOLDER}/{name}"));
        let mut piece = Piece::begin(&shared.secrets, &key, &mut self.buffer);
        piece.add(offset, wal, &mut self.buffer);
        match &mut self.appender {
            Some(appender) => {
                appender.begin(&name, &self.buffer)?;
                self.keep_open(Open { piece, segment, end: offset + wal.len(), settled: false });
            }
            None if shared.store.create(&key, std::mem::take(&mut self.buffer).into())? => {}
            None => return Err(Error::damaged(&key, "another object has taken its random name")),
        }
        Ok(())
    }

    fn keep_open(&mut self, open: Open) {
        // A piece ends with its frame, and a finished segment's pieces may be removed at any moment.
        let frame_len = FRAME_LEN.min(self.cluster.segment_size().bytes() as usize);
        self.open = Some(open).filter(|open| !open.end.is_multiple_of(frame_len));
    }
}
