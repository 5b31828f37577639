//! The server's time. It is the one in the WAL, so a backup's id and time come from it and not from this host.

use std::time::Instant;

use jiff::{SignedDuration, Timestamp};

const SECOND: SignedDuration = SignedDuration::from_secs(1);

/// What the server's clock showed at some moment.
#[derive(Clone, Copy)]
pub(super) struct ServerTime {
    pub time: Timestamp,
    moment: Instant,
}

impl ServerTime {
    pub(super) fn now_is(time: Timestamp) -> ServerTime {
        ServerTime { time, moment: Instant::now() }
    }

    /// The time now, if this reading was cut to the second. This host's clock gives the fraction if it agrees with
    /// the server's. Otherwise it is rounded up, since no commit in a backup may be later than its time.
    pub(super) fn now_from_whole_second(self) -> ServerTime {
        let (earliest, own) = (self.at(Instant::now()), Timestamp::now());
        let agrees = (SignedDuration::ZERO..SECOND * 2).contains(&own.duration_since(earliest));
        ServerTime::now_is(if agrees { own } else { earliest.checked_add(SECOND).unwrap_or(earliest) })
    }

    pub(super) fn at(self, moment: Instant) -> Timestamp {
        let moved = match moment.checked_duration_since(self.moment) {
            Some(later) => self.time.checked_add(later),
            None => self.time.checked_sub(self.moment - moment),
        };
        moved.unwrap_or(self.time)
    }
}
