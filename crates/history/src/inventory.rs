//! What a cluster has in the repository, from listings and the heads of manifests.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::SignedDuration;
use pgreel_base::{Error, ErrorKind, Result, parallel, unless_lost};
use pgreel_repo::Cluster;
use pgreel_repo::backup::{BackupId, BackupInfo};
use pgreel_repo::notes::{self, Abandonment, Arrivals, Confirmation, Horizon, LAST};
use pgreel_repo::wal::{ArchivedSegment, ListedTail};
use pgreel_wal::{Lsn, Segment, Timeline};
use rangemap::RangeSet;

/// An archiver stores at most so many segments at once, in any order.
const IN_FLIGHT: u64 = 256;
/// Holes are taken for gaps once nothing has been archived for this long.
const QUIET: SignedDuration = SignedDuration::from_secs(2);
/// A hole that stays open for this long is a gap, though later segments keep coming.
const LONGEST_WAIT: SignedDuration = SignedDuration::from_secs(10);

pub struct Inventory {
    /// By timeline, then by number.
    pub segments: Vec<ArchivedSegment>,
    /// The numbers of those segments.
    pub runs: BTreeMap<Timeline, RangeSet<u64>>,
    /// What a `sync` has begun to store, and not finished.
    pub arrivals: BTreeMap<Timeline, Arrivals>,
    /// What receivers have streamed, in the same order. The whole segment supersedes a tail, if it is there too.
    pub tails: Vec<ListedTail>,
    /// The timelines whose own WAL is all in tails or in a `.partial` file.
    pub(crate) only_unfinished: Vec<Timeline>,
    /// The timelines that have a history file.
    pub histories: Vec<Timeline>,
    /// The timelines that an operator has called strays.
    pub abandoned: BTreeSet<Timeline>,
    /// In the order of [`Backups::readable`].
    pub backups: Vec<BackupInfo>,
    /// Backups whose manifest is damaged.
    pub unreadable: Vec<(BackupId, Error)>,
    /// The synthetic backups that a drill has confirmed.
    pub confirmed: BTreeSet<BackupId>,
    pub horizon: Horizon,
}

impl Inventory {
    /// Fails on any listing error, so that what it lacks is known to be absent.
    pub fn take(cluster: &Cluster) -> Result<Inventory> {
        // Backups first: all the WAL that a listed one needs is then in the listing below.
        let Backups { readable: backups, unreadable, abandoned } = Backups::read(cluster)?;
        let tails = cluster.tails()?;
        let threads = cluster.repository().lookups();
        let mut segments =
            parallel::map(cluster.segment_folders()?, threads, |folder| cluster.segments_in(folder))?
                .concat();
        let arrivals = Arrivals::read_all(cluster)?;
        arrivals.iter().for_each(|(&timeline, note)| leave_out_early(&mut segments, timeline, note));
        let mut inventory = Inventory {
            runs: runs_of(&segments),
            segments,
            arrivals,
            tails,
            only_unfinished: Vec::new(),
            histories: cluster.histories()?,
            abandoned,
            backups,
            unreadable,
            confirmed: notes::backups_with::<Confirmation>(cluster)?,
            // After the listings: `expire` moves it before it deletes, so it explains whatever they lack.
            horizon: notes::readable(cluster, LAST)?.unwrap_or_default(),
        };
        inventory.await_stragglers(cluster)?;
        cluster.repository().confirm_present()?;
        for timeline in inventory.tails.iter().map(|tail| tail.segment.timeline).collect::<BTreeSet<_>>() {
            if inventory.on(timeline).is_empty() && inventory.has_streamed_own_wal(cluster, timeline)? {
                inventory.only_unfinished.push(timeline);
            }
        }
        Ok(inventory)
    }

    /// A busy archiver leaves holes near the end for a moment, and a listing is no snapshot. So holes there are looked
    /// at again for as long as segments keep arriving. What has come behind the listed end is left for the next look.
    fn await_stragglers(&mut self, cluster: &Cluster) -> Result<()> {
        let (repository, mut holes) = (cluster.repository(), self.holes_near_the_end());
        let (began, listed) = (repository.now(), self.segments.len());
        let Some(newest) = self.segments.iter().map(|archived| archived.modified).max() else {
            return Ok(());
        };
        let mut last_arrival = newest.min(began);
        let mut seen = BTreeSet::new();
        while !holes.is_empty() {
            let folders: BTreeSet<_> = holes.iter().map(|&hole| cluster.folder_of(hole)).collect();
            for folder in folders {
                for found in cluster.segments_in(folder)? {
                    if !self.has(found.segment) && seen.insert(found.segment) {
                        last_arrival = repository.now();
                        self.segments.extend(holes.remove(&found.segment).then_some(found));
                    }
                }
            }
            let now = repository.now();
            if holes.is_empty()
                || now.duration_since(last_arrival) > QUIET
                || now.duration_since(began) > LONGEST_WAIT
            {
                break;
            }
            repository.sleep(Duration::from_millis(100));
        }
        if self.segments.len() > listed {
            self.segments.sort_by_key(|archived| archived.segment);
            self.runs = runs_of(&self.segments);
        }
        Ok(())
    }

    fn holes_near_the_end(&self) -> BTreeSet<Segment> {
        let mut holes = BTreeSet::new();
        for (&timeline, runs) in &self.runs {
            let (Some(first), Some(last)) = (runs.first(), runs.last()) else { continue };
            let near =
                last.end.saturating_sub(IN_FLIGHT).max(first.start).max(self.horizon.on(timeline))..last.end;
            if !near.is_empty() {
                holes.extend(runs.gaps(&near).flatten().map(|number| Segment { timeline, number }));
            }
        }
        holes
    }

    /// A timeline's first segment begins with a copy of its parent's WAL. Until its tail is past that, the parent may
    /// have more.
    fn has_streamed_own_wal(&self, cluster: &Cluster, timeline: Timeline) -> Result<bool> {
        match unless_lost(cluster.history(timeline))?.flatten() {
            Some(history) => {
                self.is_streamed_past(cluster, timeline, history.span(timeline).unwrap_or_default().start)
            }
            // Whoever follows the timeline reports this.
            None => Ok(true),
        }
    }

    /// Whether more of a timeline than `lsn` was written to a tail.
    fn is_streamed_past(&self, cluster: &Cluster, timeline: Timeline, lsn: Lsn) -> Result<bool> {
        let Some(last) = self.tails.iter().rfind(|tail| tail.segment.timeline == timeline) else {
            return Ok(false);
        };
        let number = cluster.segment_size().number_of(lsn);
        if last.segment.number != number {
            return Ok(last.segment.number > number);
        }
        Ok(cluster.open_tail(last.segment)?.is_none_or(|tail| tail.end() > lsn || tail.damage().is_some()))
    }

    pub fn backup(&self, id: &BackupId) -> Option<&BackupInfo> {
        self.backups.iter().find(|info| info.id == *id)
    }

    /// A backup, and then those that it was made from or compared with, as far as they are still there.
    pub fn lineage<'a>(&'a self, backup: &'a BackupInfo) -> impl Iterator<Item = &'a BackupInfo> {
        std::iter::successors(Some(backup), |last| self.backup(last.parent.as_ref()?))
            .take(self.backups.len())
    }

    /// The backup that an unconfirmed synthetic one must be checked against: its nearest trusted ancestor.
    pub fn anchor_of<'a>(&'a self, backup: &'a BackupInfo) -> Option<&'a BackupInfo> {
        // The parent of a backup that was read from a server can be on another branch, so the search ends there.
        let unproven = self.lineage(backup).take_while(|info| !self.is_trusted(info));
        // An ancestor may have been confirmed since this backup named its anchor, and the link to it may be expired.
        let named = unproven.flat_map(|info| [&info.parent, &info.anchor]).flatten();
        let named = named.filter_map(|id| self.backup(id));
        named.filter(|info| self.is_trusted(info)).max_by_key(|info| info.end_lsn)
    }

    /// Whether a backup was read from a server, or has been confirmed.
    pub fn is_trusted(&self, backup: &BackupInfo) -> bool {
        notes::is_trusted(backup, &self.confirmed)
    }

    pub fn has(&self, segment: Segment) -> bool {
        self.runs.get(&segment.timeline).is_some_and(|runs| runs.contains(&segment.number))
    }

    /// The segments of one timeline, in order.
    pub fn on(&self, timeline: Timeline) -> &[ArchivedSegment] {
        let from = self.segments.partition_point(|archived| archived.segment.timeline < timeline);
        let to = self.segments.partition_point(|archived| archived.segment.timeline <= timeline);
        &self.segments[from..to]
    }

    /// The timelines that have a segment, a tail or a backup.
    pub fn timelines(&self) -> BTreeSet<Timeline> {
        let of_backups = self.backups.iter().map(|backup| backup.end_timeline);
        self.runs.keys().chain(&self.only_unfinished).copied().chain(of_backups).collect()
    }
}

/// Leaves out the segments that a `sync` has stored ahead of one that it has not.
fn leave_out_early(segments: &mut Vec<ArchivedSegment>, timeline: Timeline, arrivals: &Arrivals) {
    let position = |number| segments.partition_point(|it| it.segment < Segment { timeline, number });
    let (start, end) = (position(arrivals.numbers.start), position(u64::MAX));
    if position(arrivals.numbers.end) == end {
        let expected = segments[start..end].iter().zip(arrivals.numbers.start..);
        let in_order = expected.take_while(|(archived, number)| archived.segment.number == *number).count();
        segments.drain(start + in_order..end);
    }
}

fn runs_of(segments: &[ArchivedSegment]) -> BTreeMap<Timeline, RangeSet<u64>> {
    let follows = |a: &ArchivedSegment, b: &ArchivedSegment| {
        b.segment == Segment { number: a.segment.number + 1, ..a.segment }
    };
    let mut runs = BTreeMap::<Timeline, RangeSet<u64>>::new();
    for run in segments.chunk_by(follows) {
        let first = run[0].segment;
        runs.entry(first.timeline).or_default().insert(first.number..first.number + run.len() as u64);
    }
    runs
}

/// A cluster's backups, without a look at its WAL.
pub struct Backups {
    /// Oldest first, by timeline and position and never by a clock. Those of an abandoned timeline come before all.
    pub readable: Vec<BackupInfo>,
    pub unreadable: Vec<(BackupId, Error)>,
    abandoned: BTreeSet<Timeline>,
}

impl Backups {
    pub fn read(cluster: &Cluster) -> Result<Backups> {
        let read = |id: BackupId| match cluster.backup_info(&id) {
            Err(error) if !error.is_loss() => Err(error),
            info => Ok((id, info)),
        };
        let (mut readable, mut unreadable) = (Vec::new(), Vec::new());
        for (id, info) in parallel::map(cluster.backup_ids()?, cluster.repository().lookups(), read)? {
            match info {
                Ok(info) => readable.push(info),
                // Expired since it was listed.
                Err(error) if error.kind() == ErrorKind::Missing => {}
                Err(error) => unreadable.push((id, error)),
            }
        }
        let marks = cluster.list_notes::<Abandonment>()?;
        let abandoned: BTreeSet<Timeline> =
            marks.iter().filter_map(|note| note.name.parse().ok()).map(Timeline).collect();
        sort_backups(cluster, &mut readable, &abandoned)?;
        Ok(Backups { readable, unreadable, abandoned })
    }
}

pub(crate) fn sort_backups(
    cluster: &Cluster,
    backups: &mut [BackupInfo],
    abandoned: &BTreeSet<Timeline>,
) -> Result<()> {
    // What an abandoned timeline had before another branched off it is that one's past as well.
    let mut heirs = Vec::new();
    if !abandoned.is_empty() {
        for timeline in cluster.histories()?.into_iter().filter(|timeline| !abandoned.contains(timeline)) {
            heirs.extend(unless_lost(cluster.history(timeline))?.flatten());
        }
    }
    backups.sort_by_cached_key(|info: &BackupInfo| {
        let is_inherited = heirs
            .iter()
            .any(|heir| heir.span(info.end_timeline).is_some_and(|span| info.end_lsn <= span.end));
        (is_inherited || !abandoned.contains(&info.end_timeline), info.end_timeline, info.end_lsn, info.time)
    });
    Ok(())
}
