//! Records on disk, in the order of writing or sorted, so that memory does not grow with a transaction.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result};

/// A file that has no name, so that nothing is left behind and no other user can open it.
pub(super) fn scratch_file(directory: &Path) -> Result<File> {
    tempfile::tempfile_in(directory).with_context(|| format!("cannot make a file in {}", directory.display()))
}

pub(super) struct Spool {
    file: BufWriter<File>,
    /// Where the next record goes.
    pub end: u64,
}

impl Spool {
    pub fn new(directory: &Path) -> Result<Spool> {
        Ok(Spool { file: BufWriter::new(scratch_file(directory)?), end: 0 })
    }

    /// Adds one record, made of these pieces.
    pub fn push(&mut self, pieces: &[&[u8]]) -> Result<()> {
        crate::scratch::ensure_scratch_had_room()?;
        let len = pieces.iter().map(|piece| piece.len() as u64).sum::<u64>();
        for piece in [&len.to_le_bytes()[..]].iter().chain(pieces) {
            self.file.write_all(piece).context("cannot write to the scratch directory")?;
        }
        self.end += size_of::<u64>() as u64 + len;
        Ok(())
    }

    /// Makes all records so far readable.
    pub fn flush(&mut self) -> Result<()> {
        self.file.flush().context("cannot write to the scratch directory")
    }

    pub fn read(&self, bytes: Range<u64>) -> Records<'_> {
        Records(BufReader::new(Stretch { file: self.file.get_ref(), bytes }))
    }
}

struct Stretch<'a> {
    file: &'a File,
    bytes: Range<u64>,
}

impl Read for Stretch<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = (self.bytes.end - self.bytes.start).min(buffer.len() as u64) as usize;
        self.file.read_exact_at(&mut buffer[..len], self.bytes.start)?;
        self.bytes.start += len as u64;
        Ok(len)
    }
}

pub(super) struct Records<'a>(BufReader<Stretch<'a>>);

impl Records<'_> {
    fn read(&mut self) -> io::Result<Option<Vec<u8>>> {
        if self.0.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let mut len = [0; size_of::<u64>()];
        self.0.read_exact(&mut len)?;
        let mut record = vec![0; u64::from_le_bytes(len) as usize];
        self.0.read_exact(&mut record).map(|()| Some(record))
    }
}

impl Iterator for Records<'_> {
    type Item = Result<Vec<u8>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().context("cannot read from the scratch directory").transpose()
    }
}

/// Sorts records by their bytes.
pub(super) struct Sorter {
    memory: usize,
    held: Vec<Vec<u8>>,
    held_bytes: usize,
    spool: Spool,
    runs: Vec<Range<u64>>,
}

impl Sorter {
    pub fn new(directory: &Path, memory: usize) -> Result<Sorter> {
        Ok(Sorter {
            memory,
            held: Vec::new(),
            held_bytes: 0,
            spool: Spool::new(directory)?,
            runs: Vec::new(),
        })
    }

    pub fn push(&mut self, pieces: &[&[u8]]) -> Result<()> {
        let record = pieces.concat();
        self.held_bytes += record.len() + 2 * size_of::<Vec<u8>>();
        self.held.push(record);
        if self.held_bytes > self.memory { self.write_run() } else { Ok(()) }
    }

    fn write_run(&mut self) -> Result<()> {
        let start = self.spool.end;
        self.held.sort_unstable();
        for record in std::mem::take(&mut self.held) {
            self.spool.push(&[&record])?;
        }
        self.held_bytes = 0;
        self.runs.push(start..self.spool.end);
        Ok(())
    }

    pub fn finish(mut self, mut visit: impl FnMut(Vec<u8>) -> Result<()>) -> Result<()> {
        self.write_run()?;
        self.spool.flush()?;
        let mut runs: Vec<Records> = self.runs.iter().map(|run| self.spool.read(run.clone())).collect();
        let mut heads = BinaryHeap::new();
        for (index, run) in runs.iter_mut().enumerate() {
            heads.extend(run.next().transpose()?.map(|record| Reverse((record, index))));
        }
        while let Some(Reverse((record, index))) = heads.pop() {
            visit(record)?;
            heads.extend(runs[index].next().transpose()?.map(|record| Reverse((record, index))));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_come_out_sorted_however_little_memory_there_is() {
        let mut records: Vec<Vec<u8>> =
            (0..3000u32).map(|n| (n * 7919 % 1009).to_string().repeat(n as usize % 4).into_bytes()).collect();
        let sorted = [0, 1000, usize::MAX].map(|memory| {
            let mut sorter = Sorter::new(&std::env::temp_dir(), memory).unwrap();
            records.iter().for_each(|record| sorter.push(&[record]).unwrap());
            let mut sorted = Vec::new();
            let keep = |record| {
                sorted.push(record);
                Ok(())
            };
            sorter.finish(keep).unwrap();
            sorted
        });
        records.sort();
        assert!(sorted.iter().all(|sorted| *sorted == records));
    }
}
