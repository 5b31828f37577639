//! Choosing, from summaries, the segments that must be read. A segment is left out only where they prove that it is of
//! no interest.
//!
//! A summary bounds the transactions that end in its segment, and names the newest one that wrote to it. So a
//! transaction's records lie between its end and the first place where one as new was seen.

use std::collections::BTreeSet;
use std::ops::{Range, RangeInclusive};

use pgreel_repo::wal::{Facts, NOTABLE_CHANGES, WalEventKind};
use pgreel_wal::typed::xact;
use pgreel_wal::{Lsn, Rmgr, SegmentSize, Xid};

use super::rows::RowAction;

/// Which changes to rows are looked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rows {
    None,
    /// Those of each transaction that deletes or updates this many.
    AtLeast(u64),
    /// Inserts too.
    All,
}

/// A transaction id that goes on counting past a wraparound.
pub(super) type FullXid = i64;

/// What matters here of a run of records: those that lie wholly in one segment, or one that crosses an edge.
#[derive(Debug)]
struct Part {
    bytes: Range<Lsn>,
    /// The most rows that one transaction id deletes or updates in it, unless that id is notable.
    most_changes: u64,
    inserts: bool,
    newest: Option<FullXid>,
    notable: Option<RangeInclusive<FullXid>>,
    /// No transaction that commits in it is older. Absent if none commits.
    oldest_commit: Option<FullXid>,
    may_commit_subtransactions: bool,
    has_event: bool,
    has_relation_map: bool,
    drops_database: bool,
}

/// The summaries of consecutive WAL, in brief.
pub(super) struct Outline {
    size: SegmentSize,
    parts: Vec<Part>,
    /// The id that was seen last.
    near: FullXid,
}

impl Outline {
    pub fn new(size: SegmentSize) -> Outline {
        Outline { size, parts: Vec::new(), near: 0 }
    }

    /// An empty outline, for the WAL just before this one's.
    pub fn begin_earlier(&self) -> Outline {
        let near = self.parts.iter().find_map(|part| part.newest.or(part.oldest_commit));
        Outline { size: self.size, parts: Vec::new(), near: near.unwrap_or(self.near) }
    }

    pub fn first_segment(&self) -> Option<u64> {
        self.parts.first().map(|part| self.size.number_of(part.bytes.start))
    }

    pub fn prepend(&mut self, mut earlier: Outline) {
        // The two may overlap.
        if let Some(first) = self.parts.first() {
            earlier.parts.retain(|part| part.bytes.start < first.bytes.start);
        }
        self.parts.splice(..0, earlier.parts);
    }

    fn widen(&mut self, xid: Xid) -> FullXid {
        self.near += i64::from(xid.0.wrapping_sub(self.near as u32).cast_signed());
        self.near
    }

    /// Takes in the records from `from` on.
    pub fn push(&mut self, from: Lsn, facts: &Facts) {
        let Some((last, end)) = facts.last else { return };
        let has_action = |test: fn(RowAction) -> bool| {
            facts.kinds().filter_map(|(rmgr, kind)| RowAction::of_kind(rmgr, kind)).any(test)
        };
        let most_changes = match has_action(|action| action != RowAction::Insert) {
            false => 0,
            true if last == from => 1,
            true => u64::from(NOTABLE_CHANGES) - 1,
        };
        let commits = || {
            let kinds = facts.kinds().filter(|&(rmgr, _)| rmgr == Rmgr::TRANSACTION).map(|(_, kind)| kind);
            kinds.filter(|kind| matches!(kind & xact::KIND_MASK, xact::COMMIT | xact::COMMIT_PREPARED))
        };
        let outcomes = facts.outcomes.as_ref().filter(|_| commits().next().is_some());
        let happens = |test: fn(&WalEventKind) -> bool| facts.events.iter().any(|event| test(&event.what));
        let part = Part {
            bytes: from..end,
            most_changes,
            inserts: has_action(|action| action == RowAction::Insert),
            newest: facts.newest_xid.map(|xid| self.widen(xid)),
            notable: facts.notable.map(|(oldest, newest)| self.widen(oldest)..=self.widen(newest)),
            oldest_commit: outcomes.map(|all| self.oldest_of(&all.xids)),
            // The kind of a commit with a list of any sort has a flag set.
            may_commit_subtransactions: commits().any(|kind| kind != xact::COMMIT),
            has_event: happens(|what| {
                matches!(what, WalEventKind::RestorePoint { .. } | WalEventKind::Promotion { .. })
            }),
            has_relation_map: facts.kinds().any(|(rmgr, _)| rmgr == Rmgr::RELMAP),
            drops_database: happens(|what| matches!(what, WalEventKind::DatabaseDropped { .. })),
        };
        self.parts.push(part);
    }

    /// The range is in numeric order. Where it holds a wraparound, the oldest may be any id that can still be running.
    fn oldest_of(&mut self, xids: &RangeInclusive<Xid>) -> FullXid {
        let lowest = self.widen(*xids.start());
        if xids.end().precedes(*xids.start()) { lowest - (1 << 31) } else { lowest }
    }

    pub fn has_relation_map(&self) -> bool {
        self.parts.iter().any(|part| part.has_relation_map)
    }

    /// The oldest transaction that commits in `range` and may be of interest.
    pub fn oldest(&self, range: &Range<Lsn>, rows: Rows) -> Option<FullXid> {
        let parts = self.parts.iter().filter(|part| part.overlaps(range));
        parts
            .filter_map(|part| if rows == Rows::None { part.oldest_notable() } else { part.oldest_commit })
            .min()
    }

    /// The segments with the events and catalog changes of `names`, and with the changes to rows that commit in `range`.
    pub fn wanted(&self, names: &Range<Lsn>, range: &Range<Lsn>, rows: Rows) -> BTreeSet<u64> {
        let totals = self.totals();
        // The first part that may have a record of this transaction, or of its subtransactions.
        let first_of = |xid: FullXid| totals[1..].partition_point(|total| total.newest < Some(xid));
        let (mut catalogs_from, mut rows_from) = (usize::MAX, usize::MAX);
        let mut wanted = BTreeSet::new();
        for (index, part) in self.parts.iter().enumerate().rev() {
            let (before, mut is_wanted) = (&totals[index], part.has_event && part.overlaps(range));
            if let Some(oldest) = part.oldest_notable().filter(|_| part.overlaps(names)) {
                let first = first_of(oldest).min(index);
                catalogs_from = catalogs_from.min(first);
                // A database is marked invalid just before its drop has an id.
                if totals[index + 1].database_drops > totals[first].database_drops {
                    wanted.extend(self.size.number_of(self.parts[first].bytes.start).checked_sub(1));
                }
            }
            if let Some(oldest) = part.oldest_commit.filter(|_| part.overlaps(range)) {
                let first = first_of(oldest).min(index);
                let earlier = before.most_changes - totals[first].most_changes;
                // A summary adds up a transaction's subtransactions only in the segment where it commits.
                let is_unbounded =
                    earlier > 0 && (before.notable >= Some(oldest) || part.may_commit_subtransactions);
                let may_be_listed = match rows {
                    Rows::None => false,
                    Rows::AtLeast(least) => is_unbounded || earlier + part.most_changes >= least,
                    Rows::All => true,
                };
                if may_be_listed {
                    rows_from = rows_from.min(first);
                    is_wanted = true;
                }
            }
            let has_rows = part.most_changes > 0 || (rows == Rows::All && part.inserts);
            if is_wanted || catalogs_from <= index || (rows_from <= index && has_rows) {
                let last_byte = Lsn(part.bytes.end.0.saturating_sub(1));
                wanted.extend(self.size.number_of(part.bytes.start)..=self.size.number_of(last_byte));
            }
        }
        wanted
    }

    /// For each part, and for the end, what lies before it.
    fn totals(&self) -> Vec<Totals> {
        let mut totals = vec![Totals::default()];
        for (index, part) in self.parts.iter().enumerate() {
            let before = &totals[index];
            totals.push(Totals {
                newest: before.newest.max(part.newest),
                notable: before.notable.max(part.notable.as_ref().map(|xids| *xids.end())),
                most_changes: before.most_changes + part.most_changes,
                database_drops: before.database_drops + u64::from(part.drops_database),
            });
        }
        totals
    }
}

#[derive(Default)]
struct Totals {
    newest: Option<FullXid>,
    /// The newest notable transaction.
    notable: Option<FullXid>,
    most_changes: u64,
    database_drops: u64,
}

impl Part {
    fn overlaps(&self, range: &Range<Lsn>) -> bool {
        self.bytes.start < range.end && range.start < self.bytes.end
    }

    /// No transaction is older that commits here, and changes a catalog or many rows in this very part.
    fn oldest_notable(&self) -> Option<FullXid> {
        self.oldest_commit.and(self.notable.as_ref()).map(|xids| *xids.start())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_transaction_from_before_a_wraparound_is_older_than_one_after_it() {
        let mut outline = Outline::new(SegmentSize::new(1 << 20).unwrap());
        let ids = [1 << 30, 1 << 31, 3 << 30, u32::MAX - 5, 3].map(|xid| outline.widen(Xid(xid)));
        assert!(ids.is_sorted(), "{ids:?}");
        assert!(outline.oldest_of(&(Xid(3)..=Xid(u32::MAX))) <= ids[2]);
        assert_eq!(outline.oldest_of(&(Xid(3)..=Xid(9))), ids[4]);
    }
}
