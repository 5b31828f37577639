//! What time it is, for the purpose of removing things. No one clock is believed.

use jiff::{SignedDuration, Timestamp};

/// Clocks are believed only this far beyond the latest time in the WAL.
const TOLERANCE: SignedDuration = SignedDuration::from_mins(5);

#[derive(Clone, Copy, Debug)]
pub(super) struct Present {
    /// It is at least this late. Ages are measured from here, so a wrong clock can only make things look younger.
    pub now: Timestamp,
    /// It is no later by any clock.
    latest: Timestamp,
}

impl Present {
    /// From this host's clock, the store's, and the server's as the WAL last shows it. For a local directory the first
    /// two are one clock.
    pub(super) fn new(host: Timestamp, store: Option<Timestamp>, wal: Option<Timestamp>) -> Present {
        let (store, wal) = (store.unwrap_or(host), wal.unwrap_or(Timestamp::UNIX_EPOCH));
        let clocks = host.min(store);
        let now = if clocks.duration_since(wal) > TOLERANCE { wal } else { clocks };
        Present { now, latest: host.max(store).max(wal) }
    }

    pub(super) fn is_future(&self, time: Timestamp) -> bool {
        time.duration_since(self.latest) > TOLERANCE
    }

    pub(super) fn is_older(&self, time: Timestamp, age: SignedDuration) -> bool {
        self.now.duration_since(time) > age
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_wrong_clock_makes_it_later_or_real_times_future() {
        let real: Timestamp = "2026-03-14T12:00:00Z".parse().unwrap();
        for error in [-9000, -1, 1, 9000].map(SignedDuration::from_hours) {
            let wrong = real + error;
            let cases = [(wrong, real, real), (real, wrong, real), (real, real, wrong), (wrong, wrong, real)];
            for (host, store, wal) in cases {
                let present = Present::new(host, Some(store), Some(wal));
                assert!(present.now <= real && !present.is_future(real), "{host} {store} {wal}");
            }
        }
        assert_eq!(Present::new(real, None, Some(real - SignedDuration::from_mins(1))).now, real);
    }
}
