//! Native replay of archived WAL onto a backup, for `restore` and `merge`.

use std::io;

use pgreel_base::Progress;
use pgreel_history::{Checkpoint, OwnedRecord, TimelineWal};
use pgreel_redo::{Handover, Options, RedoError, Replay};
use pgreel_snapshot::Snapshot;
use pgreel_wal::Lsn;

pub(crate) fn options(base: &Snapshot, memory: u64) -> Options {
    Options {
        control: base.control.clone(),
        label: base.label.clone(),
        tablespaces: base.tablespaces().collect(),
        filter: None,
        jobs: base.pages.cluster().repository().jobs(),
        memory: memory.try_into().unwrap_or(usize::MAX),
    }
}

/// Replays the records that begin before `end`. The WAL is known to be readable up to `read_to`.
pub(crate) fn advance(
    replay: &mut Replay,
    wal: &TimelineWal,
    (end, read_to): (Lsn, Lsn),
    progress: &dyn Progress,
) -> Result<(), RedoError> {
    let (numbers, sorter) = (wal.numbers(replay.position()..read_to), replay.sorter(end));
    progress.begin("replaying", numbers.clone().count() as u64 * wal.cluster.segment_size().bytes());
    wal.sorted_frames(numbers, &sorter, |frames| {
        let frames = frames.map(|frame| frame.map_err(io::Error::other));
        replay.apply(&sorter, frames.inspect(|_| progress.advance(wal.frame_len())))
    })
}

/// Replays up to a checkpoint's redo pointer, and hands over there.
pub(crate) fn hand_over(
    mut replay: Replay,
    wal: &TimelineWal,
    checkpoint: Checkpoint,
    progress: &dyn Progress,
) -> Result<Handover, RedoError> {
    let found = wal.find_record(checkpoint.lsn..checkpoint.end, |record| Some(OwnedRecord::new(record)));
    let record = found.map_err(|error| RedoError::Fetch(io::Error::other(error)))?;
    let record =
        record.ok_or_else(|| RedoError::Plan(format!("there is no record at {}", checkpoint.lsn)))?;
    advance(&mut replay, wal, (checkpoint.redo, Lsn(checkpoint.redo.0 + 1)), progress)?;
    replay.hand_over(&record.record())
}
