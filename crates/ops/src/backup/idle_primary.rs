//! Ending a standby's backup when its primary is idle.
//!
//! Some seconds after its last work, a primary logs which transactions run. `archive_timeout` finishes no segment for
//! such records, so a backup that ends after one would wait for ever. But they change no file, and the backup is just
//! as consistent at the end of the segment before.

use anyhow::Result;
use pgreel_client::Position;
use pgreel_datadir::ControlFile;
use pgreel_history::{TimelineWal, wait_for};
use pgreel_wal::typed::xlog;
use pgreel_wal::{Lsn, PAGE_SIZE, Reader, Rmgr, Segment};

use super::run::Run;

/// More WAL than this in the last segment is not the trace of an idle server.
const MOST_IDLE_BYTES: u64 = 1 << 20;

/// Moves the end of a standby's backup, in `end` and in its control file, back into finished WAL if that changes
/// nothing. `read` gets that many bytes from the start of one of the standby's segments.
pub(super) fn move_end_back(
    run: &Run,
    control: &mut ControlFile,
    end: &mut Position,
    read: impl FnOnce(Segment, usize) -> Result<Vec<u8>>,
) -> Result<()> {
    let (cluster, size) = (&run.cluster, run.cluster.segment_size());
    let last = Segment { timeline: end.timeline, number: size.number_of(end.lsn) };
    let (boundary, len) = (size.start_of(last.number), size.offset_of(end.lsn));
    if len > MOST_IDLE_BYTES
        || control.checkpoint_lsn() >= boundary
        || control.checkpoint().timeline.get() != end.timeline.0
        || cluster.history(end.timeline)?.is_none()
        || cluster.summary(last)?.is_some()
    {
        return Ok(());
    }
    if len > 0 {
        let wal = read(last, len as usize)
            .inspect_err(|error| tracing::debug!("cannot read the last WAL: {error}"));
        if !wal.is_ok_and(|wal| changes_no_file(wal, end.lsn)) {
            return Ok(());
        }
    }
    let before = run.segment_before(boundary, end.timeline);
    wait_for(cluster, before, run.options.wal_timeout)?;
    // Recovery needs a record after the end to stop at, which the switch is.
    let mut previous_end = None;
    let wal = TimelineWal::new(cluster, end.timeline)?;
    let found = wal.find_record(size.start_of(before.number)..boundary, |record| {
        if record.rmgr() == Rmgr::XLOG && record.kind() == xlog::SWITCH {
            return previous_end;
        }
        previous_end = Some(record.end());
        None
    })?;
    if let Some(earlier) = found {
        let checkpoint = *control.checkpoint();
        control.set_restartpoint(&checkpoint, control.checkpoint_lsn(), earlier);
        end.lsn = earlier;
    }
    Ok(())
}

/// Whether a segment's records up to `end` only tell standbys about transactions and locks.
fn changes_no_file(mut segment: Vec<u8>, end: Lsn) -> bool {
    segment.resize(segment.len().next_multiple_of(PAGE_SIZE), 0);
    let mut reader = Reader::new();
    let mut records = reader.feed(&segment);
    while let Ok(Some(record)) = records.next_record() {
        if record.rmgr() != Rmgr::STANDBY {
            return false;
        }
        if record.end() >= end {
            return reader.continuation().is_none();
        }
    }
    false
}
