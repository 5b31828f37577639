//! `sync --follow`: the same without an end, at a cost that does not grow with the archive.
//!
//! Each round lists only the end of the timelines that are being written. Now and then a few small listings show whether
//! anything else has happened, and only then is everything compared. Backups are copied by a thread of their own, so
//! that WAL does not wait for them.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::thread::{self, Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};
use pgreel_base::{ErrorKind, Result};
use pgreel_history::ClusterHistory;
use pgreel_repo::backup::BackupId;
use pgreel_repo::notes::{self, Horizon, LAST};
use pgreel_repo::wal::ArchivedSegment;
use pgreel_repo::{Cluster, Repository, SystemId};
use pgreel_wal::{Segment, SegmentName, Timeline};

use super::wal::{self, Position};
use super::{Fault, Pair, Tally, backups, ids_of};

/// The pause between rounds, if the original is a directory. Where requests cost money, it is four times as long.
const ROUND: Duration = Duration::from_millis(500);
const ROUNDS_PER_LOOK: u32 = 5;
/// Everything is compared this often, whatever the looks show.
const FULL_PASS: Duration = Duration::from_mins(15);
/// The notes for `status` are written this often while nothing happens.
const HEARTBEAT: Duration = Duration::from_mins(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A timeline that is not the newest is watched for this long after its last segment.
const WATCHED: SignedDuration = SignedDuration::from_hours(24);

/// Outages are waited out. It ends only for what an operator must change.
pub fn follow(source: &Repository, copy: &Repository, wanted: Option<SystemId>) -> Result<Infallible> {
    let (mut pause, mut warned) = (ROUND, BTreeSet::new());
    loop {
        let began = Instant::now();
        let Err(error) =
            thread::scope(|scope| follow_until_failure(scope, (source, copy), wanted, &mut warned));
        if !error.may_pass() {
            return Err(error);
        }
        pause = if began.elapsed() > LONGEST_PAUSE * 2 { ROUND } else { (pause * 2).min(LONGEST_PAUSE) };
        tracing::warn!("trying again in {pause:.0?}: {error}");
        thread::sleep(pause);
    }
}

fn follow_until_failure<'scope>(
    scope: &'scope Scope<'scope, '_>,
    (source, copy): (&Repository, &Repository),
    wanted: Option<SystemId>,
    warned: &mut BTreeSet<String>,
) -> Result<Infallible> {
    let (mut followers, mut known) = (BTreeMap::new(), None);
    let mut warn = |faults: &[Fault]| {
        for Fault { object, problem } in faults.iter().filter(|fault| warned.insert(fault.object.clone())) {
            tracing::warn!("{object} is not copied: {problem}");
        }
    };
    loop {
        let ids = Some(source.cluster_ids()?);
        let is_due = followers.values().any(|follower: &Follower| follower.compared.elapsed() > FULL_PASS);
        if ids != known || is_due || followers.is_empty() {
            let (pairs, faults) = Pair::all(source, copy, wanted)?;
            warn(&faults);
            for pair in pairs {
                if let std::collections::btree_map::Entry::Vacant(new) =
                    followers.entry(pair.source.identity().system_id)
                {
                    new.insert(Follower::begin(pair)?);
                }
            }
            known = ids;
        }
        for round in 1..=ROUNDS_PER_LOOK {
            for follower in followers.values_mut() {
                follower.round(scope, round == ROUNDS_PER_LOOK)?;
                warn(&follower.wal_faults);
                warn(&follower.backup_faults);
            }
            thread::sleep(if source.is_remote() { ROUND * 4 } else { ROUND });
        }
    }
}

/// The names of all in the original that the rounds do not look at.
#[derive(PartialEq, Eq)]
struct Outline {
    backups: Vec<BackupId>,
    files: Vec<String>,
    marks: Vec<(String, Timestamp)>,
}

impl Outline {
    fn of(source: &Cluster) -> Result<Outline> {
        let marks = [
            source.list_notes::<notes::Abandonment>()?,
            source.list_notes::<notes::Pin>()?,
            source.list_notes::<pgreel_repo::wal::Damage>()?,
        ];
        // A label comes just before its backup, and would only double the passes.
        let mut files = source.other_files()?;
        files.retain(|file| !matches!(file.name, pgreel_wal::FileName::Backup(..)));
        Ok(Outline {
            backups: source.backup_ids()?,
            files: files.iter().map(|file| file.key().to_owned()).collect(),
            marks: marks.into_iter().flatten().map(|note| (note.name, note.modified)).collect(),
        })
    }
}

/// The backups that were dealt with, and the faults among them.
type BackupsDone = (BTreeSet<BackupId>, Vec<Fault>);

struct Follower<'scope> {
    pair: Pair,
    /// As the last full pass found them.
    outline: Outline,
    folders: Vec<SegmentName>,
    compared: Instant,
    position: Position,
    /// The timelines that are being written, each with the next segment.
    watched: BTreeMap<Timeline, u64>,
    /// How many rounds in a row have seen WAL beyond a hole.
    stuck_rounds: u32,
    wal_faults: Vec<Fault>,
    /// The original, if its backups are still to be looked at.
    backups_due: Option<ClusterHistory>,
    backups_running: Option<ScopedJoinHandle<'scope, Result<BackupsDone>>>,
    backups_done: BTreeSet<BackupId>,
    backup_faults: Vec<Fault>,
    /// Absent if there is news for `status`.
    recorded: Option<Instant>,
}

impl<'scope> Follower<'scope> {
    /// Compares everything.
    fn begin(pair: Pair) -> Result<Follower<'scope>> {
        pair.copy.repository().confirm_present()?;
        let (outline, folders) = (Outline::of(&pair.source)?, pair.source.segment_folders()?);
        let tally = Tally::new(&());
        let (history, position) = wal::sync(&pair, &tally)?;
        let mut backups_done = notes::backups_with::<notes::Copied>(&pair.copy)?;
        backups_done.retain(|id| outline.backups.contains(id));
        Ok(Follower {
            outline,
            folders,
            compared: Instant::now(),
            watched: watched(&history, &position),
            position,
            stuck_rounds: 0,
            wal_faults: tally.report(&pair).faults,
            backups_due: Some(history),
            backups_running: None,
            backups_done,
            backup_faults: Vec::new(),
            recorded: None,
            pair,
        })
    }

    fn round(&mut self, scope: &'scope Scope<'scope, '_>, looks: bool) -> Result<()> {
        let time = self.pair.source.repository().now();
        if looks && self.needs_full_pass()? {
            let (backups_running, backup_faults) =
                (self.backups_running.take(), std::mem::take(&mut self.backup_faults));
            *self = Follower { backups_running, backup_faults, ..Follower::begin(self.pair.clone())? };
        } else {
            self.catch_up()?;
        }
        self.tend_backups(scope)?;
        if looks && self.recorded.is_none_or(|when| when.elapsed() > HEARTBEAT) {
            let faults = self.wal_faults.len() + self.backup_faults.len();
            self.pair.record(time, &self.position, self.backups_done.clone(), faults)?;
            self.recorded = Some(Instant::now());
        }
        Ok(())
    }

    fn needs_full_pass(&self) -> Result<bool> {
        let source = &self.pair.source;
        let is_followed = |folder: &SegmentName| {
            let timeline = folder.timeline();
            let next = self.watched.get(&timeline).map(|&number| Segment { timeline, number });
            self.folders.contains(folder) || next.is_some_and(|next| *folder <= source.folder_of(next))
        };
        Ok(self.compared.elapsed() > FULL_PASS
            || self.stuck_rounds >= ROUNDS_PER_LOOK
            || !source.segment_folders()?.iter().all(is_followed)
            || Outline::of(source)? != self.outline)
    }

    /// Copies the segments that follow on from the copy's, and then the tails.
    fn catch_up(&mut self) -> Result<()> {
        let (pair, tally, mut is_stuck) = (&self.pair, Tally::new(&()), false);
        let streamed = pair.source.tails()?;
        let streamed_at = streamed.iter().map(|tail| tail.modified).max();
        // Another disk may have been mounted in the copy's place.
        let confirmed = LazyCell::new(|| pair.copy.repository().confirm_present());
        if streamed_at != self.position.tails.streamed_at {
            confirmed.clone()?;
        }
        for (&timeline, next) in &mut self.watched {
            let listed =
                pair.source.segments_in(pair.source.folder_of(Segment { timeline, number: *next }))?;
            let new = &listed[listed.partition_point(|archived| archived.segment.number < *next)..];
            // The archiver stores several at once, so a hole is most likely about to fill.
            let follows = |(archived, number): &(&ArchivedSegment, u64)| archived.segment.number == *number;
            let run = &new[..new.iter().zip(*next..).take_while(follows).count()];
            is_stuck |= run.len() < new.len();
            if let Some(last) = run.last() {
                confirmed.clone()?;
                let horizon: Horizon = notes::readable(&pair.copy, LAST)?.unwrap_or_default();
                pair.append(&run[run.partition_point(|it| horizon.has_passed(it.segment))..], None, &tally)?;
                *next = last.segment.number + 1;
                self.position.next.insert(timeline, *next);
            }
            let own = streamed.iter().filter(|tail| tail.segment.timeline == timeline);
            let ahead = own.filter(|tail| tail.segment.number >= *next).zip(*next..);
            let unbroken = ahead.take_while(|(tail, number)| tail.segment.number == *number);
            self.position.tails.extend(pair, unbroken.map(|(tail, _)| tail), &tally)?;
        }
        let is_passed = |at: Segment| self.watched.get(&at.timeline).is_some_and(|&next| at.number < next);
        self.position.tails.remove_superseded(pair, is_passed)?;
        // The first WAL of a cluster may be a tail.
        is_stuck |= self.watched.is_empty() && self.position.disputed.is_empty() && !streamed.is_empty();
        self.stuck_rounds = if is_stuck { self.stuck_rounds + 1 } else { 0 };

        let report = tally.report(pair);
        if report.stored_bytes == 0 {
            self.position.tails.settle();
        }
        if report.stored_bytes > 0 || !report.faults.is_empty() {
            self.recorded = None;
        }
        self.position.tails.streamed_at = streamed_at;
        self.wal_faults.extend(report.faults);
        Ok(())
    }

    fn tend_backups(&mut self, scope: &'scope Scope<'scope, '_>) -> Result<()> {
        if let Some(ended) = self.backups_running.take_if(|running| running.is_finished()) {
            let panicked = |_| pgreel_base::Error::new(ErrorKind::Failed, "the copying of backups panicked");
            (self.backups_done, self.backup_faults) = ended.join().map_err(panicked)??;
            self.recorded = None;
        }
        if self.backups_running.is_none()
            && let Some(history) = self.backups_due.take()
        {
            let pair = self.pair.clone();
            self.backups_running = Some(scope.spawn(move || copy_backups(&pair, &history)));
        }
        Ok(())
    }
}

fn copy_backups(pair: &Pair, source: &ClusterHistory) -> Result<BackupsDone> {
    let tally = Tally::new(&());
    backups::sync(pair, source, &tally)?;
    let report = tally.report(pair);
    report.backups.iter().for_each(|id| tracing::info!("backup {id} is copied"));
    Ok((ids_of(source), report.faults))
}

/// Where WAL is to be expected.
fn watched(source: &ClusterHistory, position: &Position) -> BTreeMap<Timeline, u64> {
    let (inventory, size) = (&source.inventory, source.cluster.segment_size());
    let newest = inventory.segments.iter().map(|archived| archived.modified).max();
    let mut watched = BTreeMap::new();
    for wal in source.timelines.iter().filter(|wal| !position.disputed.contains(&wal.timeline())) {
        let timeline = wal.timeline();
        let first_tail = inventory.tails.iter().find(|tail| tail.segment.timeline == timeline);
        let is_newest = source.timelines.last().is_some_and(|last| last.timeline() == timeline);
        let next = match inventory.on(timeline).last() {
            Some(last) => {
                let is_recent = newest.is_some_and(|newest| newest.duration_since(last.modified) < WATCHED);
                (is_recent || is_newest).then_some(last.segment.number + 1)
            }
            None => {
                first_tail.map(|tail| tail.segment.number).or(is_newest.then(|| size.number_of(wal.fork())))
            }
        };
        watched.extend(next.map(|number| (timeline, number)));
    }
    watched
}
