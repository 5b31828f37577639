//! Times in the WAL, and the one way from a time to a position.

use pgreel_base::Result;
use pgreel_wal::typed::xact;
use pgreel_wal::{Lsn, Timestamp};

use crate::{Stretch, TimelineWal};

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
            let outcome = xact::parse(record, major).ok()??;
            (outcome.time > limit).then(|| (record.lsn(), record.end()))
        })
    }
}
