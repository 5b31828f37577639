//! Noticing that a fork is read from front to back.

use std::ops::Range;
use std::sync::Mutex;

use pgreel_base::lock;

/// So many scans of one fork are told apart.
const MOST_SCANS: usize = 4;
/// A scan does not ask for the pages that the server still has in its buffers.
const LARGEST_GAP: u32 = 32;
/// A scan is expected to go on for so many times as far as it has come. Each window costs a pass over the WAL.
const GROWTH: u32 = 32;

/// The most recent last.
#[derive(Default)]
pub(super) struct Scans(Mutex<Vec<Scan>>);

struct Scan {
    next: u32,
    pages: u32,
    fetched_to: u32,
}

/// What is likely to be read next.
pub(super) struct Ahead {
    /// If a page must be replayed, so should those up to here.
    pub to_replay: u32,
    /// These should be fetched from the backup now.
    pub to_fetch: Option<Range<u32>>,
}

impl Scans {
    pub fn notice(&self, read: Range<u32>, most_fetched: u32) -> Ahead {
        let mut scans = lock(&self.0);
        let known = scans.iter().rposition(|scan| read.start.wrapping_sub(scan.next) < LARGEST_GAP);
        let mut scan = known.map_or(Scan { next: 0, pages: 0, fetched_to: 0 }, |index| scans.remove(index));
        // Two pages in a row can be chance.
        let span = if scan.pages < 2 { 0 } else { scan.pages.saturating_mul(GROWTH) };
        let to_fetch = (span > 0 && read.end > scan.fetched_to).then(|| {
            scan.fetched_to = read.end.saturating_add(span.min(most_fetched));
            read.start..scan.fetched_to
        });
        (scan.next, scan.pages) = (read.end, scan.pages.saturating_add(read.end - read.start));
        if scans.len() == MOST_SCANS {
            scans.remove(0);
        }
        scans.push(scan);
        Ahead { to_replay: read.end.saturating_add(span), to_fetch }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lookups_get_their_own_page_and_scans_ever_more() {
        let scans = Scans::default();
        for block in [0, 290, 7000, 3] {
            let ahead = scans.notice(block..block + 1, 100);
            assert_eq!((ahead.to_replay, ahead.to_fetch), (block + 1, None));
        }
        let mut ahead = (50_000..50_011).map(|block| {
            // Another scan runs beside it.
            scans.notice(block * 2..block * 2 + 2, 100);
            scans.notice(block..block + 1, 100)
        });
        assert_eq!(ahead.nth(2).unwrap().to_fetch, Some(50_002..50_067));
        assert_eq!(ahead.next_back().unwrap().to_replay, 50_011 + 3 * GROWTH);
    }
}
