//! Gathers WAL into batches and makes them durable.

use anyhow::{Result, bail};
use pgreel_base::refused;
use pgreel_repo::Cluster;
use pgreel_repo::wal::{FileReader, StoredFile, Summarizer, TailWriter};
use pgreel_wal::{Lsn, Problem, Segment};

use super::finisher::Finisher;
use super::resume::{Proof, Start};

/// A batch is written when it has grown to this, whatever else is waiting.
const BATCH_LEN: usize = 4 << 20;
const WAL_PAGE_LEN: usize = 8192;

pub(super) struct Sink<'a> {
    cluster: &'a Cluster,
    finisher: &'a Finisher,
    writer: TailWriter,
    segment: Segment,
    /// How much of the segment is durable.
    offset: usize,
    /// The bytes that follow.
    batch: Vec<u8>,
    new_from: u64,
    known: Option<Known>,
    /// What the first record must fit. Nothing is written until it does.
    link: Option<pgreel_history::Walker>,
    /// So much of the batch was too little to tell.
    held: usize,
    /// A position is confirmed only once the server is known to have it, since the slot moves there, and to have the
    /// same WAL as the repository.
    is_anchored: bool,
}

/// What the repository had of the segment before.
struct Known {
    reader: FileReader<StoredFile>,
    len: usize,
}

impl<'a> Sink<'a> {
    pub(super) fn new(cluster: &'a Cluster, start: &Start, finisher: &'a Finisher) -> Sink<'a> {
        Sink {
            cluster,
            finisher,
            writer: cluster.tail_writer(),
            segment: start.segment,
            offset: 0,
            batch: Vec::new(),
            new_from: start.new_from,
            known: None,
            link: if let Proof::Link(walker) = &start.proof { Some(walker.clone()) } else { None },
            held: 0,
            is_anchored: start.is_kept && matches!(start.proof, Proof::None),
        }
    }

    fn position(&self) -> Lsn {
        Lsn(self.cluster.segment_size().start_of(self.segment.number).0 + self.offset as u64)
    }

    /// Everything before this is durable in the repository.
    pub(super) fn flushed(&self) -> Option<Lsn> {
        self.is_anchored.then(|| self.position())
    }

    pub(super) fn has_batch(&self) -> bool {
        self.batch.len() > self.held
    }

    /// Takes the bytes that follow those taken before.
    pub(super) fn take(&mut self, mut wal: &[u8]) -> Result<()> {
        let size = self.cluster.segment_size().bytes() as usize;
        while !wal.is_empty() {
            let room = (size - self.offset).min(BATCH_LEN) - self.batch.len();
            let (now, later) = wal.split_at(wal.len().min(room));
            self.batch.extend_from_slice(now);
            if now.len() == room {
                self.flush()?;
            }
            wal = later;
        }
        Ok(())
    }

    pub(super) fn flush(&mut self) -> Result<()> {
        if self.batch.is_empty() || !self.is_linked()? {
            return Ok(());
        }
        if self.offset == 0 && self.segment.number < self.new_from {
            self.known = self.look_up()?;
        }
        let old = self.compare()?;
        self.writer.append(self.segment, self.offset + old, &self.batch[old..])?;
        self.offset += self.batch.len();
        self.batch.clear();
        self.is_anchored = true;
        if self.offset as u64 == self.cluster.segment_size().bytes() {
            self.finisher.submit(self.cluster, self.segment);
            (self.segment.number, self.offset) = (self.segment.number + 1, 0);
        }
        Ok(())
    }

    /// Does what can wait for a quiet moment.
    pub(super) fn settle(&mut self) -> Result<()> {
        Ok(self.writer.settle()?)
    }

    /// Fails if the finished segments cannot be archived.
    pub(super) fn check(&self) -> Result<()> {
        self.finisher.check()
    }

    /// Whether the batch may be written. Fails if it does not go on from the segment before.
    fn is_linked(&mut self) -> Result<bool> {
        let (start, len) = (self.position(), self.batch.len());
        let Some(walker) = &mut self.link else { return Ok(true) };
        let mut pages = self.batch.clone();
        pages.resize(len.next_multiple_of(WAL_PAGE_LEN), 0);
        let mut summarizer = Summarizer::new(self.cluster.identity(), start);
        summarizer.feed(&pages);
        let summary = summarizer.finish();
        let is_full = len == BATCH_LEN.min(self.cluster.segment_size().bytes() as usize);
        if !is_full && !summary.ends_a_record_by(Lsn(start.0 + len as u64)) {
            self.held = len;
            return Ok(false);
        }
        // That nothing follows the first record yet is no fault.
        if let Err(damage) = walker.cross(self.segment, &summary)
            && damage.problem != Problem::Unwritten.to_string()
        {
            bail!(
                refused!(
                    "the server's {} does not go on from the WAL in the repository",
                    self.cluster.name_of(self.segment)
                )
                .with_detail(format!("Joined, they have {} at {}.", damage.problem, damage.lsn))
                .with_hint(self.hint())
            );
        }
        (self.link, self.held) = (None, 0);
        Ok(true)
    }

    fn hint(&self) -> String {
        format!(
            "two servers may have run as the primary of timeline {}. Was one cloned, or started from a \
             snapshot? Promoting it from a standby gives it a timeline of its own.",
            self.segment.timeline
        )
    }

    fn look_up(&self) -> Result<Option<Known>> {
        let (name, size) = (self.cluster.name_of(self.segment), self.cluster.segment_size());
        let tail = self.cluster.open_tail(self.segment)?;
        if self.cluster.has_durably(self.segment)? {
            match self.cluster.open_segment(self.segment).and_then(|file| file.check().map(|()| file)) {
                Ok(file) if file.damage()?.is_none() => {
                    return Ok(Some(Known { reader: FileReader::new(file), len: size.bytes() as usize }));
                }
                Err(error) if !error.is_loss() => return Err(error.into()),
                // The streamed copy will take its place.
                _ => {}
            }
        }
        let Some(tail) = tail else { return Ok(None) };
        if tail.is_disputed() {
            bail!(refused!("two servers have streamed different WAL into {name}, from {} on", tail.end()).with_hint("was a primary cloned? `pgreel wal push` of the right server's finished segment settles it."));
        }
        if let Some(damage) = tail.damage() {
            tracing::warn!("{name} has {} at {}, so it is streamed again", damage.problem, damage.lsn);
        }
        let len = (tail.end().0 - size.start_of(self.segment.number).0) as usize;
        Ok((len > 0 && tail.secure()?).then(|| Known { reader: FileReader::new(tail.into()), len }))
    }

    /// How many bytes of the batch the repository has already. Fails unless they are the same.
    fn compare(&mut self) -> Result<usize> {
        let position = self.position();
        let Some(known) = &mut self.known else { return Ok(0) };
        let old = self.batch.len().min(known.len - self.offset);
        if let Some(index) = known.reader.compare(&self.batch[..old])? {
            bail!(
                refused!(
                    "the server's {} differs from the one in the repository",
                    self.cluster.name_of(self.segment)
                )
                .with_detail(format!("The two copies first differ at {}.", Lsn(position.0 + index as u64)))
                .with_hint(self.hint())
            );
        }
        if self.offset + old == known.len {
            self.known = None;
        }
        Ok(old)
    }
}
