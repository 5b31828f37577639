//! Choosing, from summaries, the few segments that events and names must be read from.

use anyhow::Result;
use pgreel_base::parallel;
use pgreel_repo::wal::{Continuations, Facts, WalEventKind};
use pgreel_wal::{Lsn, Rmgr, Xid};

use super::Source;

/// What matters here of one segment.
#[derive(Default)]
struct Outline {
    is_wanted: bool,
    has_relation_map: bool,
    drops_database: bool,
    notable: Option<(Xid, Xid)>,
    newest_xid: Option<Xid>,
    /// The numeric range of the transactions that end in it.
    ended: Option<(Xid, Xid)>,
}

impl Outline {
    fn add(&mut self, facts: &Facts) {
        let happens = |test: fn(&WalEventKind) -> bool| facts.events.iter().any(|event| test(&event.what));
        self.is_wanted |= happens(|what| {
            !matches!(
                what,
                WalEventKind::Checkpoint { .. }
                    | WalEventKind::BackupEnd { .. }
                    | WalEventKind::Parameters { .. }
            )
        });
        self.drops_database |= happens(|what| matches!(what, WalEventKind::DatabaseDropped { .. }));
        self.has_relation_map |= facts.kinds().any(|(rmgr, _)| rmgr == Rmgr::RELMAP);
        let widen = |known: Option<(Xid, Xid)>, more: Option<(Xid, Xid)>| {
            known.into_iter().chain(more).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
        };
        self.notable =
            self.notable.into_iter().chain(facts.notable).reduce(|a, b| (a.0.older(b.0), a.1.newer(b.1)));
        self.ended =
            widen(self.ended, facts.outcomes.as_ref().map(|all| (*all.xids.start(), *all.xids.end())));
        self.newest_xid = self.newest_xid.into_iter().chain(facts.newest_xid).reduce(Xid::newer);
    }
}

pub(super) struct Spans {
    /// Every segment with a record of a notable transaction or an event.
    pub wanted: Vec<u64>,
    /// Those of them in which a catalog moves to another file.
    pub with_relation_maps: Vec<u64>,
}

impl Source {
    /// Looks at the segments from `from` to the end of the range.
    pub(super) fn spans(&self, from: Lsn) -> Result<Spans> {
        let size = self.identity.segment_size;
        let numbers = &self.numbers
            [..self.numbers.partition_point(|&number| number <= size.number_of(self.range.end) + 1)];
        let first = numbers.partition_point(|&number| number < size.number_of(from));
        let mut outlines = self.outlines(&numbers[first..])?;

        // A transaction may have begun before `from`, so what lies there is read as it turns out to be needed.
        let mut earlier = numbers[..first].rchunks(64);
        let oldest = outlines
            .iter()
            .filter_map(|outline| outline.notable)
            .map(|(oldest, _)| oldest)
            .reduce(Xid::older);
        while let Some(oldest) = oldest
            && outlines
                .iter()
                .find_map(|outline| outline.newest_xid)
                .is_some_and(|newest| !newest.precedes(oldest))
            && let Some(more) = earlier.next()
        {
            let plain = self.outlines(more)?.into_iter().map(|outline| Outline {
                notable: None,
                is_wanted: false,
                ..outline
            });
            outlines.splice(..0, plain);
        }
        let numbers = &numbers[numbers.len() - outlines.len()..];

        // No segment before one whose newest xid is older than a transaction has a record of that transaction.
        let mut running: Option<Xid> = None;
        for outline in &mut outlines {
            running = running.into_iter().chain(outline.newest_xid).reduce(Xid::newer);
            outline.newest_xid = running;
        }
        let mut wanted: Vec<bool> = outlines.iter().map(|outline| outline.is_wanted).collect();
        for (index, outline) in outlines.iter().enumerate() {
            let Some((oldest, newest)) = outline.notable else { continue };
            let begun = outlines[..index]
                .iter()
                .rev()
                .take_while(|before| before.newest_xid.is_some_and(|xid| !xid.precedes(oldest)))
                .count();
            let may_end = |after: &Outline| {
                after.ended.is_some_and(|(low, high)| oldest > newest || (low <= newest && oldest <= high))
            };
            // A database is marked invalid just before its drop has an xid, and a new catalog file is filled before it is named.
            let margin = usize::from(outline.drops_database || outline.has_relation_map);
            let ended = outlines[index..].iter().rposition(may_end).unwrap_or(0);
            wanted[(index - begun).saturating_sub(margin)..=index + ended].fill(true);
        }
        let pick = |test: &dyn Fn(usize) -> bool| {
            (0..numbers.len()).filter(|&index| test(index)).map(|index| numbers[index]).collect()
        };
        // The record at an edge is read from both sides.
        let either = |index: usize, test: &dyn Fn(usize) -> bool| {
            test(index) || (index + 1 < numbers.len() && test(index + 1))
        };
        Ok(Spans {
            wanted: pick(&|index| either(index, &|index| wanted[index])),
            with_relation_maps: pick(&|index| either(index, &|index| outlines[index].has_relation_map)),
        })
    }

    fn outlines(&self, numbers: &[u64]) -> Result<Vec<Outline>> {
        let threads = match &self.place {
            super::source::Place::Archive(route) => route.cluster.repository().lookups(),
            super::source::Place::Directory(_) => self.threads,
        };
        parallel::ordered(
            numbers,
            threads,
            |&number| (number, self.summary(number)),
            |summaries| {
                let (mut seams, mut last, mut outlines) =
                    (Continuations::new(self.identity), None, Vec::new());
                for (number, summary) in summaries {
                    if last.replace(number).is_some_and(|last| last + 1 != number) {
                        seams = Continuations::new(self.identity);
                    }
                    let (summary, mut outline) = (summary?, Outline::default());
                    if let Ok(Some(seam)) = seams.cross(self.identity.segment_size.start_of(number), &summary)
                    {
                        outline.add(&seam.facts);
                        outline.is_wanted |= seam.must_decode;
                    }
                    outline.add(&summary.facts);
                    // A promotion after a clean shutdown has no record of its own, but a new timeline.
                    outline.is_wanted |=
                        summary.first_timeline.is_some_and(|first| first != self.segment(number).timeline);
                    outlines.push(outline);
                }
                Ok(outlines)
            },
        )
    }
}
