//! What a range of WAL does, from stored indexes where there are any and from the segments elsewhere.

use std::ops::Range;
use std::sync::Mutex;

use pgreel_base::{Progress, Result, lock, parallel};
use pgreel_history::{Segments, TimelineWal};
use pgreel_repo::wal::index::{Changes, Indexer, Piece, SegmentIndex, StoredIndex};
use pgreel_wal::layout::RecordHeader;
use pgreel_wal::{Lsn, Reader};

use super::unfit;

/// So many stored indexes are in memory at a time.
const AT_A_TIME: usize = 192;

/// Shows `visit`, in order, what the records do that begin in `range`: those that lie wholly in a segment, then the one
/// that leaves it, and so on. No record of each lot begins before the position that comes with it.
///
/// The WAL is known to be readable up to `read_to`.
pub(super) fn visit(
    wal: &TimelineWal,
    (range, read_to): (Range<Lsn>, Lsn),
    threads: usize,
    progress: &dyn Progress,
    mut visit: impl FnMut(Lsn, Changes) -> Result<()>,
) -> Result<()> {
    let (size, numbers) = (wal.cluster.segment_size(), wal.numbers(range.clone()).collect::<Vec<u64>>());
    progress.begin("reading the WAL", numbers.len() as u64 * size.bytes());
    let (mut open, mut reached): (Option<(Lsn, Piece)>, Lsn) = (None, range.start);
    let mut take = |number: u64, SegmentIndex { lead, changes, cut }| {
        // Without a lead, a crash has abandoned the open record.
        if let (Some((lsn, mut piece)), Some(lead)) = (open.take(), lead) {
            piece.append(&lead.piece);
            match lead.end {
                Some(end) => {
                    let changes = shared_record(wal, lsn..end, &piece)?;
                    reached = changes.last.map_or(reached, |(_, end)| end);
                    visit(lsn, changes)?;
                }
                None => open = Some((lsn, piece)),
            }
        }
        open = cut.filter(|(lsn, _)| range.contains(lsn)).or(open.take());
        reached = changes.last.map_or(reached, |(_, end)| end);
        progress.advance(size.bytes());
        visit(size.start_of(number).max(range.start), changes)
    };
    // A quiet server leaves thousands of nearly empty segments, for which new memory would cost more than decoding.
    let spare = Mutex::new(Vec::new());
    for numbers in numbers.chunks(AT_A_TIME) {
        let stored = parallel::map(numbers, wal.cluster.repository().lookups(), |&number| {
            let is_whole = range.start <= size.record_start(size.start_of(number))
                && size.start_of(number + 1) <= range.end;
            let is_usable = is_whole && wal.unfinished(number).is_none();
            if is_usable { stored(wal, number) } else { Ok(None) }.map(|index| (number, index))
        })?;
        let complete = |(number, stored): (u64, Option<SegmentIndex>)| {
            let mut buffer = lock(&spare).pop().unwrap_or_default();
            let index = stored.map_or_else(|| scan(wal, number, &range, &mut buffer), Ok);
            lock(&spare).push(buffer);
            (number, index)
        };
        parallel::ordered(stored, threads, complete, |indexes| {
            for (number, index) in indexes {
                take(number, index?)?;
            }
            Result::<()>::Ok(())
        })?;
    }
    // A record that a crash has abandoned may lie in between.
    let next = || wal.find_record(reached..read_to, |record| Some(record.lsn()));
    match size.record_start(reached) >= range.end || next()? == Some(range.end) {
        true => Ok(()),
        false => Err(unfit(reached, format_args!("its records end before {}", range.end))),
    }
}

fn stored(wal: &TimelineWal, number: u64) -> Result<Option<SegmentIndex>> {
    match wal.cluster.index(wal.segment(number)) {
        Ok(StoredIndex::Present(index)) => Ok(Some(index)),
        Ok(StoredIndex::Absent | StoredIndex::Unknown) => Ok(None),
        Err(error) if error.is_loss() => {
            tracing::warn!(
                "{}\n  The segment is read instead.\n  hint: `pgreel verify` mends an index.",
                error.message()
            );
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

/// The index of those records of a segment that begin in `range`.
fn scan(wal: &TimelineWal, number: u64, range: &Range<Lsn>, buffer: &mut Vec<u8>) -> Result<SegmentIndex> {
    let size = wal.cluster.segment_size();
    let end = range.end.min(size.start_of(number + 1));
    let (mut reader, mut indexer) = (Reader::new(), Indexer::new(wal.cluster.identity().major));
    let (mut broken, mut malformed) = (None, None);
    wal.read(number, buffer, &mut |pages| {
        let mut records = reader.feed(pages);
        loop {
            match records.next_record() {
                Ok(Some(record)) => {
                    if range.contains(&record.lsn()) {
                        malformed = indexer.add(&record).err().map(|problem| unfit(record.lsn(), problem));
                    }
                    if malformed.is_some() || record.end() >= end {
                        return false;
                    }
                }
                Ok(None) => return true,
                Err(error) => {
                    broken = Some(error);
                    return false;
                }
            }
        }
    })?;
    // The last bytes of a switch may be all that a segment holds.
    let ends_switch =
        |lsn: Lsn| reader.continuation().is_some_and(|lead| lead.end == lsn && lead.len < RecordHeader::LEN);
    match broken.filter(|error| error.lsn < end && !ends_switch(error.lsn)) {
        Some(error) => Err(unfit(error.lsn, error.problem)),
        None => malformed.map_or_else(|| Ok(indexer.finish(&reader)), Err),
    }
}

/// What a record does that lies in several segments.
fn shared_record(wal: &TimelineWal, place: Range<Lsn>, piece: &Piece) -> Result<Changes> {
    let major = wal.cluster.identity().major;
    if let Some(changes) = piece.changes(place.clone(), major) {
        return Ok(changes);
    }
    let mut indexer = Indexer::new(major);
    match wal.find_record(place.clone(), |record| Some((record.lsn(), indexer.add(record))))? {
        Some((lsn, Ok(()))) if lsn == place.start => Ok(indexer.into_changes()),
        Some((lsn, Err(malformed))) => Err(unfit(lsn, malformed)),
        _ => Err(unfit(place.start, "no record begins there")),
    }
}
