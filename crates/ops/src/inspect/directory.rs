//! A plain archive, or a server's `pg_wal`.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use pgreel_base::{Error, ErrorKind, aligned, if_there};
use pgreel_history::Segments;
use pgreel_repo::Identity;
use pgreel_wal::layout::LongPageHeader;
use pgreel_wal::{FileName, History, Origin, SegmentName, Timeline};

use crate::datadir;

/// Small enough to stay in the CPU's cache between being read and being checked.
const READ_SIZE: usize = 256 << 10;

pub(super) struct Directory {
    path: PathBuf,
    identity: Identity,
    pub history: History,
    /// The segments that lead to the timeline, in order.
    pub numbers: Vec<u64>,
    threads: usize,
}

impl Directory {
    /// The latest timeline unless one is given.
    pub fn open(path: &Path, timeline: Option<Timeline>, threads: usize) -> Result<Directory> {
        let path = Some(path.join("pg_wal")).filter(|wal| wal.is_dir()).unwrap_or(path.to_owned());
        let mut names = Vec::new();
        for entry in fs::read_dir(&path).with_context(|| format!("cannot list {}", path.display()))? {
            if let Some(FileName::Segment(name)) = entry?.file_name().to_str().and_then(FileName::parse) {
                names.push(name);
            }
        }
        names.sort_unstable();
        let first = *names.first().with_context(|| format!("{} holds no WAL segments", path.display()))?;
        let origin = match names.iter().find_map(|&name| origin_of(&path, name).ok()) {
            Some(origin) => origin,
            None => origin_of(&path, first).with_context(|| format!("cannot use {first}"))?,
        };
        let (identity, size) = (Identity::from(origin), origin.segment_size);
        // A server keeps old segments under future names, to be written over.
        names.retain(|&name| datadir::holds_its_segment(&path.join(name.to_string()), name, identity));

        let timeline = timeline.or(names.last().map(|name| name.timeline())).unwrap_or(first.timeline());
        let history = match if_there(fs::read(path.join(FileName::History(timeline).to_string())))? {
            Some(content) => History::parse(timeline, &content)?,
            None => History::root(timeline),
        };
        let segments = names.iter().filter_map(|name| name.segment(size));
        let numbers: Vec<u64> = segments
            .filter(|&segment| history.segment(segment.number, size) == segment)
            .map(|segment| segment.number)
            .collect();
        ensure!(!numbers.is_empty(), "{} holds no WAL of timeline {timeline}", path.display());
        Ok(Directory { path, identity, history, numbers, threads })
    }
}

fn origin_of(directory: &Path, name: SegmentName) -> Result<Origin> {
    let mut header = Vec::new();
    File::open(directory.join(name.to_string()))?
        .take(LongPageHeader::LEN as u64)
        .read_to_end(&mut header)?;
    Ok(Origin::parse(&header)?)
}

impl Segments for Directory {
    fn identity(&self) -> Identity {
        self.identity
    }

    fn threads(&self) -> usize {
        self.threads
    }

    fn read(
        &self,
        number: u64,
        buffer: &mut Vec<u8>,
        visit: &mut dyn FnMut(&[u8]) -> bool,
    ) -> Result<(), Error> {
        let size = self.identity.segment_size;
        let path = self.path.join(self.history.segment(number, size).name(size).to_string());
        let cannot_read =
            |error| Error::new(ErrorKind::Failed, format!("cannot read {}: {error}", path.display()));
        let mut file = File::open(&path).map_err(cannot_read)?;
        let buffer = aligned(buffer, READ_SIZE);
        for _ in 0..size.bytes() / READ_SIZE as u64 {
            file.read_exact(buffer).map_err(cannot_read)?;
            if !visit(buffer) {
                break;
            }
        }
        Ok(())
    }
}
