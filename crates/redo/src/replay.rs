//! A replay in progress, and the two ways to end it.

use std::io;
use std::ops::Range;

use pgreel_datadir::{BackupLabel, ControlFile, Tablespace};
use pgreel_wal::typed::xlog::{self, Xlog};
use pgreel_wal::write::Identity;
use pgreel_wal::{Lsn, Reader, Record, Records, Timeline, Xid};

use crate::arena::{Arena, Spare};
use crate::frames::{Body, Frame, Sorter};
use crate::scanner::Scanner;
use crate::sort::{Rules, Sorted, Sorting};
use crate::{Options, RedoError, Statistics, Storage, unlogged};

/// Records that come one by one are sorted in pieces of about this size.
const SMALL_PIECE: usize = 256 << 10;

/// What the caller writes once the storage is durable, the control file last.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Handover {
    pub control: ControlFile,
    /// Replaces the backup's label. It makes the result a base backup that is consistent at the end of the
    /// checkpoint's record.
    pub label: BackupLabel,
    /// The tablespaces that exist now. Those created in the WAL have the primary's locations.
    pub tablespaces: Vec<Tablespace>,
    pub statistics: Statistics,
}

/// The storage is that of a server which was promoted and shut down. The caller writes the control file's checkpoint
/// into the WAL behind the last record, and that file last. There must be no label.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sealed {
    pub control: ControlFile,
    /// The last record that was replayed.
    pub last: Range<Lsn>,
    /// The source and the result of each copy of a database's files.
    pub copies: Vec<(u32, u32)>,
    pub statistics: Statistics,
}

pub struct Replay<'a> {
    storage: &'a dyn Storage,
    options: &'a Options,
    scanner: Scanner<'a>,
    spare: Spare,
    /// The last record that was taken in.
    last: Option<Range<Lsn>>,
    /// Every record that begins before this position was.
    reached: Lsn,
}

impl<'a> Replay<'a> {
    pub(crate) fn new(storage: &'a dyn Storage, options: &'a Options, scanner: Scanner<'a>) -> Self {
        Self { storage, options, scanner, spare: Spare::default(), last: None, reached: options.label.start }
    }

    /// Begins with small batches, which leave the pages in the storage sooner and need less memory. They grow as far as
    /// that saves reading pages again. Without this, more of what is dropped later is never written.
    pub fn start_small(&mut self) {
        self.scanner.pipeline.start_small();
    }

    /// Where the WAL is needed from next.
    pub fn position(&self) -> Lsn {
        self.last.as_ref().map_or(self.options.label.start, |last| last.end)
    }

    /// What prepares the frames for replaying the records from here on that begin before `end`.
    pub fn sorter(&self, end: Lsn) -> Sorter {
        let Options { control, label, .. } = self.options;
        let identity = Identity {
            segment_size: control.segment_size(),
            timeline: label.timeline,
            ..Identity::new(control.major(), control.system_id())
        };
        Sorter { rules: self.rules(end), identity, spare: self.spare.clone() }
    }

    fn rules(&self, end: Lsn) -> Rules {
        let Options { control, filter, .. } = self.options;
        let range = self.position()..end;
        Rules { major: control.major(), segment_size: control.segment_size(), range, filter: filter.clone() }
    }

    /// Takes in frames without gaps, from one that begins at or before [`position`](Self::position), each from the
    /// right timeline. It asks for none beyond the sorter's end.
    pub fn apply(
        &mut self,
        sorter: &Sorter,
        frames: impl IntoIterator<Item = io::Result<Frame>>,
    ) -> Result<(), RedoError> {
        let (mut frames, mut reader, end) = (frames.into_iter(), None, sorter.rules.range.end);
        while self.reached < end {
            let frame = frames.next().ok_or_else(|| RedoError::Plan(format!("the WAL ends before {end}")))?;
            let Frame { address, head, body } = frame.map_err(RedoError::Fetch)?;
            let reader = reader.get_or_insert_with(|| Reader::within(sorter.identity, address).abridging());
            let mut records = reader.feed_at(address, &head);
            self.take_edge(
                sorter,
                &mut records,
                body.as_ref().map_or(Lsn(u64::MAX), |body| body.span.first),
            )?;
            if let Some(Body { span, sorted, tail }) = body.filter(|_| self.reached < end) {
                records.pass_over(span).map_err(RedoError::Wal)?;
                self.take_next(sorted?, end)?;
                self.take_edge(sorter, &mut reader.feed_at(span.end, &tail), Lsn(u64::MAX))?;
            }
        }
        Ok(())
    }

    fn take_edge(&mut self, sorter: &Sorter, records: &mut Records, limit: Lsn) -> Result<(), RedoError> {
        let (end, mut has_more) = (sorter.rules.range.end, true);
        while has_more && self.reached < end {
            let mut sorting = small_piece(&sorter.rules)?;
            while has_more && !sorting.sorted.is_last && sorting.sorted.memory() < SMALL_PIECE {
                match records.next_before(limit).map_err(RedoError::Wal)? {
                    Some(record) => sorting.push(&record)?,
                    None => has_more = false,
                }
            }
            self.take_next(sorting.finish(), end)?;
        }
        Ok(())
    }

    /// Takes in a piece that must follow the last one directly.
    fn take_next(&mut self, piece: Sorted, end: Lsn) -> Result<(), RedoError> {
        let start = self.options.label.start;
        match (piece.first, &self.last) {
            (Some((first, _)), None) if first != start => {
                return Err(RedoError::Plan(format!("the WAL has no record at the backup's start, {start}")));
            }
            (Some((first, prev)), Some(last)) if prev != last.start => {
                return Err(RedoError::Plan(format!("the record at {first} does not follow {}", last.start)));
            }
            _ => {}
        }
        if piece.is_last {
            self.reached = end;
        }
        self.take(piece)
    }

    fn take(&mut self, piece: Sorted) -> Result<(), RedoError> {
        if piece.first.is_some() {
            self.last = Some(piece.last.clone());
        }
        self.scanner.take(piece)
    }

    /// Takes in records in the order of the WAL. The caller answers for any that it leaves out between them.
    pub fn apply_records<'r>(
        &mut self,
        records: impl IntoIterator<Item = Record<'r>>,
    ) -> Result<(), RedoError> {
        let (rules, mut records) = (self.rules(Lsn(u64::MAX)), records.into_iter().peekable());
        while records.peek().is_some() {
            let mut sorting = small_piece(&rules)?;
            while let Some(record) = records.next_if(|_| sorting.sorted.memory() < SMALL_PIECE) {
                sorting.push(&record)?;
            }
            self.take(sorting.finish())?;
        }
        self.reached = self.position();
        Ok(())
    }

    /// Takes in the plain commits and aborts among the records that were left out, and the newest transaction that
    /// wrote any of them. Their commit times and replication origins are lost.
    pub fn apply_outcomes(
        &mut self,
        newest: Xid,
        committed: impl IntoIterator<Item = Xid>,
        aborted: impl IntoIterator<Item = Xid>,
    ) -> Result<(), RedoError> {
        let state = &mut self.scanner.state;
        state.counters.saw_xid(newest);
        committed.into_iter().try_for_each(|xid| state.set_status(xid, true))?;
        aborted.into_iter().try_for_each(|xid| state.set_status(xid, false))
    }

    /// Goes on after the record at this place, which may be one that was left out.
    pub fn pass_over(&mut self, last: Range<Lsn>) {
        (self.reached, self.last) = (last.end, Some(last));
    }

    /// Writes all changes to pages so far into the storage. More WAL may follow.
    pub fn flush(&mut self) -> Result<(), RedoError> {
        self.scanner.submit(self.position(), true)?;
        self.scanner.pipeline.wait()
    }

    /// Leaves the storage as a standby would after a restartpoint at this checkpoint, whose redo pointer was the last
    /// sorter's end. Its record must lie before the one at which recovery is to stop: PostgreSQL does not notice a
    /// target that is already behind it.
    pub fn hand_over(self, record: &Record) -> Result<Handover, RedoError> {
        let (lsn, redo, start) = (record.lsn(), self.reached, self.options.label.start);
        let checkpoint = match xlog::parse(record).ok().flatten().map(Xlog::widen) {
            Some(Xlog::FullCheckpoint { checkpoint, .. }) if checkpoint.redo == redo.0 => checkpoint,
            _ => {
                return Err(RedoError::Plan(format!(
                    "there is no checkpoint at {lsn} with the redo pointer {redo}"
                )));
            }
        };
        let Scanner { mut control, tablespaces, state, mut statistics, pipeline, .. } = self.finish(redo)?;
        statistics += &pipeline.finish()?;
        statistics.wal_bytes = redo.0 - start.0;
        state.finish(&checkpoint)?;
        control.set_restartpoint(&checkpoint, lsn, record.end());
        // With "primary" the server would wait for an end-of-backup record that never comes.
        let timeline = Timeline(checkpoint.timeline.get());
        let label = BackupLabel { start: redo, checkpoint: lsn, timeline, from_standby: true };
        Ok(Handover { control, label, tablespaces, statistics })
    }

    /// Ends recovery after the last record, as a promotion to `timeline` would. `time` is in seconds since 1970.
    pub fn seal(self, timeline: Timeline, time: i64) -> Result<Sealed, RedoError> {
        let (storage, start, end) = (self.storage, self.options.label.start, self.position());
        let last = self.last.clone().unwrap_or(end..end);
        let Scanner { mut control, copies, state, mut statistics, pipeline, .. } = self.finish(end)?;
        statistics += &pipeline.finish()?;
        statistics.wal_bytes = end.0 - start.0;
        let mut checkpoint = state.shutdown_checkpoint(&control)?;
        checkpoint.redo.set(control.segment_size().record_start(end).0);
        checkpoint.timeline.set(timeline.0);
        checkpoint.time.set(time);
        state.finish(&checkpoint)?;
        unlogged::reset(storage, control.layout())?;
        control.set_shutdown(&checkpoint);
        Ok(Sealed { control, last, copies, statistics })
    }

    fn finish(mut self, at: Lsn) -> Result<Scanner<'a>, RedoError> {
        if self.scanner.backup_end.is_none_or(|end| end > at) {
            return Err(RedoError::Plan(format!("{at} lies before the end of the backup")));
        }
        self.scanner.submit(at, true)?;
        Ok(self.scanner)
    }
}

fn small_piece(rules: &Rules) -> Result<Sorting<'_>, RedoError> {
    Ok(Sorting::new(rules, Arena::new(SMALL_PIECE, None).map_err(RedoError::Memory)?))
}
