//! A stored file as a stream of bytes.

use std::borrow::Borrow;
use std::io::{self, Read};

use super::StoredFile;

/// Reads a stored file from its beginning, with one frame in memory.
pub struct FileReader<F> {
    file: F,
    next_frame: usize,
    frame: Vec<u8>,
    position: usize,
}

impl<F: Borrow<StoredFile>> FileReader<F> {
    pub fn new(file: F) -> FileReader<F> {
        FileReader { file, next_frame: 0, frame: Vec::new(), position: 0 }
    }

    /// The next bytes, at most `limit` of them, and none only at the end.
    fn next(&mut self, limit: usize) -> pgreel_base::Result<&[u8]> {
        let file = self.file.borrow();
        if self.position == self.frame.len() && self.next_frame < file.frames() {
            self.position = 0;
            file.read_frame(self.next_frame, &mut self.frame).inspect_err(|_| self.frame.clear())?;
            self.next_frame += 1;
        }
        let start = self.position;
        self.position = self.frame.len().min(start + limit);
        Ok(&self.frame[start..self.position])
    }

    /// Reads as much as `other` holds, and gives the index of the first byte that differs from it.
    pub fn compare(&mut self, other: &[u8]) -> pgreel_base::Result<Option<usize>> {
        let mut done = 0;
        while done < other.len() {
            let ours = self.next(other.len() - done)?;
            if ours.is_empty() || !other[done..].starts_with(ours) {
                return Ok(Some(done + ours.iter().zip(&other[done..]).take_while(|(a, b)| a == b).count()));
            }
            done += ours.len();
        }
        Ok(None)
    }
}

impl<F: Borrow<StoredFile>> Read for FileReader<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.next(buffer.len()).map_err(io::Error::other)?.read(buffer)
    }
}
