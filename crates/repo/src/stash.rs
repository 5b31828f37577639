//! Stored bytes that were read once, kept in a file on this host so that reading them again costs the store nothing.
//!
//! They stay sealed as they were, and whoever reads them checks them again. Without room, they are simply not kept.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Mutex;

use bytes::Bytes;
use pgreel_base::{lock, temporary};

/// Packs that are read back whole may never be read again, so only this much of them is kept.
const MOST_READ_BACK: u64 = 256 << 20;

pub(crate) struct Stash {
    file: File,
    room: u64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    len: u64,
    pieces: HashMap<String, Vec<Piece>>,
}

struct Piece {
    /// What was asked for. The object may have ended earlier.
    asked: Range<u64>,
    len: u64,
    /// In the file.
    offset: u64,
}

impl Stash {
    /// It takes at most a quarter of the room that the file's disk has now.
    pub(crate) fn new(file: File) -> Stash {
        Stash { room: temporary::room_for(&file) / 4, file, state: Mutex::default() }
    }

    pub(crate) fn get(&self, key: &str, wanted: &Range<u64>) -> Option<Bytes> {
        let (offset, len) = {
            let state = lock(&self.state);
            let covers = |piece: &&Piece| piece.asked.start <= wanted.start && wanted.end <= piece.asked.end;
            let piece = state.pieces.get(key)?.iter().find(covers)?;
            let [from, to] = [wanted.start, wanted.end].map(|bound| piece.len.min(bound - piece.asked.start));
            (piece.offset + from, to - from)
        };
        let mut bytes = vec![0; len as usize];
        self.file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes.into())
    }

    pub(crate) fn keep_read_back(&self, key: &str, asked: Range<u64>, bytes: &[u8]) {
        if lock(&self.state).len < MOST_READ_BACK {
            self.keep(key, asked, bytes);
        }
    }

    pub(crate) fn keep(&self, key: &str, asked: Range<u64>, bytes: &[u8]) {
        let (len, mut state) = (bytes.len() as u64, lock(&self.state));
        let offset = state.len;
        if offset + len <= self.room && self.file.write_all_at(bytes, offset).is_ok() {
            state.len += len;
            state.pieces.entry(key.to_owned()).or_default().push(Piece { asked, len, offset });
        }
    }
}
