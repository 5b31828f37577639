//! Times in the WAL, and the one way from a time to a position.

use std::collections::BTreeSet;
use std::ops::{ControlFlow, Range};

use pgreel_base::Result;
use pgreel_wal::typed::xact;
use pgreel_wal::{Lsn, Major, Record, Timestamp};

use crate::{Scanned, Segments, Stretch, TimelineWal, scan};

/// A time from the WAL. One that no calendar can show becomes the nearest that can.
pub fn instant(time: Timestamp) -> jiff::Timestamp {
    let nearest = if time.0 < 0 { jiff::Timestamp::MIN } else { jiff::Timestamp::MAX };
    jiff::Timestamp::from_microsecond(time.unix_micros()).unwrap_or(nearest)
}

/// A time as the WAL has it, in whole microseconds.
pub fn wal_time(time: jiff::Timestamp) -> Timestamp {
    Timestamp::from_unix_micros(time.as_microsecond())
}

/// As PostgreSQL reads and writes a time in UTC.
pub fn postgres_time(time: jiff::Timestamp) -> String {
    time.strftime("%Y-%m-%d %H:%M:%S%.f+00").to_string()
}

/// Whether the record is a commit or an abort after `limit`. Absent if it is neither.
fn is_late(record: &Record, major: Major, limit: Timestamp) -> Option<bool> {
    Some(xact::parse(record, major).ok()??.time > limit)
}

/// The WAL that may have been written at `time`: from the end of the last transaction before, to the record at which
/// recovery to that time stops. It looks at these segments only, and a side that they do not bound is open.
pub fn span_at(segments: &dyn Segments, numbers: &[u64], time: jiff::Timestamp) -> Result<Range<Lsn>> {
    let (major, limit) = (segments.identity().major, wal_time(time));
    let bound = |(after, before): &mut (Option<Lsn>, Option<Lsn>), record: &Record| match is_late(
        record, major, limit,
    )
    .filter(|_| before.is_none())
    {
        Some(true) => *before = Some(record.lsn()),
        Some(false) => *after = Some(record.end()),
        None => {}
    };
    let mut span = Lsn(0)..Lsn(u64::MAX);
    scan(segments, numbers, bound, |_, scanned| {
        let Scanned::Records((after, before)) = scanned else { return Ok(true) };
        span = after.unwrap_or(span.start)..before.unwrap_or(span.end);
        Ok(before.is_none())
    })?;
    Ok(span)
}

impl TimelineWal {
    /// The start and the end of the stretch's first commit or abort after `limit`. As in PostgreSQL, that record is
    /// where a time lies in the WAL. It decodes only if the summary says that there is one.
    pub(crate) fn first_outcome_after(
        &self,
        stretch: &Stretch,
        limit: Timestamp,
    ) -> Result<Option<(Lsn, Lsn)>> {
        let (Some((_, end)), Some(all)) = (stretch.facts.last, &stretch.facts.outcomes) else {
            return Ok(None);
        };
        if *all.times.end() <= limit {
            return Ok(None);
        }
        let major = self.cluster.identity().major;
        self.find_record(stretch.from..end, |record| {
            is_late(record, major, limit)?.then(|| (record.lsn(), record.end()))
        })
    }

    /// As [`span_at`], from `from` on. It decodes only the segments that the summaries point to.
    pub fn span_at(&self, from: Lsn, time: jiff::Timestamp) -> Result<Range<Lsn>> {
        let (first, limit) = (self.cluster.segment_size().number_of(from), wal_time(time));
        // The last two stretches with a transaction's end.
        let (mut previous, mut last) = (None, None);
        self.walk_past_obstacles(first..u64::MAX, |stretch| {
            let (Some((_, end)), Some(all)) = (stretch.facts.last, &stretch.facts.outcomes) else {
                return ControlFlow::Continue(());
            };
            previous = last.replace(self.numbers(stretch.from..end));
            if *all.times.end() > limit { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })?;
        let numbers: BTreeSet<u64> = previous.into_iter().chain(last).flatten().collect();
        let span = span_at(self, &Vec::from_iter(numbers), time)?;
        Ok(span.start.max(from).min(span.end)..span.end)
    }
}
