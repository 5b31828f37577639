//! Copying whole segments, in such a way that the copy never shows a gap which the original lacks.

use std::sync::atomic::Ordering::Relaxed;

use pgreel_base::{Error, ErrorKind, Result, parallel};
use pgreel_repo::notes::{Arrivals, MinimalWal};
use pgreel_repo::wal::ArchivedSegment;

use super::{Pair, Tally};

/// So few go one after the other, which takes fewer requests than to announce them.
const MOST_IN_TURN: usize = 2;

impl Pair {
    /// Copies segments of one timeline that lie beyond all that the copy shows of it. `unfinished` is what an earlier
    /// run left of that timeline.
    pub(super) fn append(
        &self,
        segments: &[ArchivedSegment],
        unfinished: Option<&Arrivals>,
        tally: &Tally,
    ) -> Result<()> {
        let (Some(first), Some(last)) = (segments.first(), segments.last()) else { return Ok(()) };
        if segments.len() <= MOST_IN_TURN && unfinished.is_none() {
            return segments.iter().try_for_each(|archived| self.copy_segment(archived, tally));
        }
        let end = unfinished.map_or(0, |earlier| earlier.numbers.end).max(last.segment.number + 1);
        let name = first.segment.timeline.to_string();
        self.copy.put_note(&name, &Arrivals { numbers: first.segment.number..end })?;
        self.fill(segments, tally)?;
        self.copy.delete_note::<Arrivals>(&name)
    }

    /// Copies segments in any order.
    pub(super) fn fill(&self, segments: &[ArchivedSegment], tally: &Tally) -> Result<()> {
        let largest = segments.iter().map(|archived| archived.object_bytes).max().unwrap_or(0);
        let threads = [&self.source, &self.copy].map(|side| side.repository().transfers_of(largest));
        parallel::map(segments, threads[0].max(threads[1]), |archived| self.copy_segment(archived, tally))?;
        Ok(())
    }

    fn copy_segment(&self, archived: &ArchivedSegment, tally: &Tally) -> Result<()> {
        let (segment, name) = (archived.segment, self.source.name_of(archived.segment).to_string());
        let copy = || {
            let Some(parcel) = self.source.segment_parcel(segment)? else {
                return if self.source.is_expired(segment)? { Ok(()) } else { Err(vanished(&name)) };
            };
            // These notes go first, or the copy would list points that recovery cannot reach.
            if let Some(summary) = parcel.summary()? {
                summary.damage.iter().try_for_each(|damage| self.copy.put_note(&name, damage))?;
                let minimal = summary.facts.minimal_wal().map(|lsn| MinimalWal { lsn });
                minimal.iter().try_for_each(|note| self.copy.put_note(&name, note))?;
            }
            tally.add_bytes(parcel.deliver(&self.copy)?);
            tally.segments.fetch_add(1, Relaxed);
            Ok(())
        };
        tally.unless_lost(self, &name, copy())?;
        tally.progress.advance(archived.stored_bytes);
        Ok(())
    }
}

/// Someone may be removing the whole repository, and to go on would leave the copy with the same holes.
fn vanished(name: &str) -> Error {
    Error::new(ErrorKind::Unavailable, format!("{name} was removed from the repository while sync ran"))
        .with_hint("`pgreel status` says whether it is missed. Then run this again.")
}
