//! Native replay of archived WAL onto a backup, for `restore` and `merge`.

use std::io;

use pgreel_base::Progress;
use pgreel_history::{Checkpoint, TimelineWal};
use pgreel_redo::{RedoError, Storage};
use pgreel_snapshot::Snapshot;

/// Rolls a backup forward to a checkpoint, wherever its files are kept.
pub(crate) fn replay(
    wal: &TimelineWal,
    base: &Snapshot,
    checkpoint: Checkpoint,
    storage: &impl Storage,
    memory: u64,
    progress: &dyn Progress,
) -> Result<pgreel_redo::Handover, RedoError> {
    let label = base.label.clone();
    let numbers = wal.numbers(label.start..checkpoint.end);
    progress.begin("replaying", numbers.clone().count() as u64 * wal.cluster.segment_size().bytes());
    // Larger batches pay by rewriting fewer pages. Where there are few pages, they only delay the workers' start.
    let worthwhile = (base.manifest.info.bytes / 4).max(160 << 20);
    let options = pgreel_redo::Options {
        control: base.control.clone(),
        label,
        tablespaces: base.tablespaces().collect(),
        redo: checkpoint.redo,
        checkpoint: checkpoint.lsn,
        jobs: wal.cluster.repository().jobs(),
        memory: memory.min(worthwhile).try_into().unwrap_or(usize::MAX),
    };
    wal.frames(numbers, |frames| {
        let frames = frames.map(|frame| {
            frame.inspect(|pages| progress.advance(pages.len() as u64)).map_err(io::Error::other)
        });
        pgreel_redo::replay(storage, frames, &options)
    })
}
