//! Finding a transaction in the WAL: its commit, and a position before its first record.

use std::ops::{ControlFlow, Range};

use pgreel_base::{Error, ErrorKind, Result, refused};
use pgreel_history::{ClusterHistory, FullXid, Goal, Plan, Target, TimelineWal, WalkEnd, instant};
use pgreel_repo::wal::WalEventKind;
use pgreel_wal::typed::xact::{self, Outcome};
use pgreel_wal::typed::xlog::{self, Xlog};
use pgreel_wal::{Lsn, Record, Timeline, Xid};

pub(super) struct Commit {
    pub lsn: Lsn,
    pub time: jiff::Timestamp,
    /// The transaction and the subtransactions that committed with it, in numeric order.
    pub xids: Vec<Xid>,
    /// No record of it is earlier.
    pub start: Lsn,
    /// To just before the commit record, or before the first effect of a drop.
    pub before: Plan,
    /// To just after the commit record.
    pub after: Plan,
}

impl Commit {
    pub fn find(history: &ClusterHistory, id: FullXid, timeline: Option<Timeline>) -> Result<Commit> {
        let (xid, epoch) = (id.xid(), id.epoch());
        let goal = Goal { target: Target::Xid(xid), epoch, exclusive: true, timeline, ..Goal::default() };
        let before = match Plan::make(history, &goal) {
            Err(error) if error.kind() == ErrorKind::Unreachable => {
                return Err(explain(history, xid, timeline, error));
            }
            planned => planned?,
        };
        let (wal, backup) = (&before.wal, &before.backup);
        let same_way = Goal { timeline: Some(wal.timeline()), backup: Some(backup.id.clone()), ..goal };
        let after = Plan::make(history, &Goal { exclusive: false, ..same_way })?;
        let lost = || Error::new(ErrorKind::Damaged, format!("the end of transaction {xid} cannot be read"));
        let stop = after.survey.stop.ok_or_else(lost)?;
        let read = |record: &Record| {
            let outcome = outcome_of(wal, record)?;
            Some((
                outcome.committed,
                outcome.time,
                outcome.subtransactions().chain([xid]).collect::<Vec<_>>(),
            ))
        };
        let (committed, time, mut xids) = wal.find_record(stop.lsn..stop.end, read)?.ok_or_else(lost)?;
        if !committed {
            return Err(refused!("transaction {xid} was rolled back, so it changed no rows")
                .with_hint("`pgreel wal events` lists the transactions that committed."));
        }
        xids.sort_unstable();
        let start = find_start(wal, xid, backup.start_lsn..stop.end)?;
        Ok(Commit { lsn: stop.lsn, time: instant(time), xids, start, before, after })
    }
}

fn outcome_of<'a>(wal: &TimelineWal, record: &Record<'a>) -> Option<Outcome<'a>> {
    xact::parse(record, wal.cluster.identity().major).ok().flatten()
}

/// Says more of an id that no plan leads to.
fn explain(history: &ClusterHistory, xid: Xid, timeline: Option<Timeline>, error: Error) -> Error {
    match history.choose_timeline(timeline).and_then(|wal| find_end(wal, xid)) {
        Ok(Some(top)) if top != xid => refused!("{xid} is a subtransaction of transaction {top}")
            .with_hint(format!("--xid {top} takes the whole transaction.")),
        Ok(None) => error.with_hint(
            "`pgreel wal events` lists transactions with their ids. On a running server, pg_switch_wal() archives the \
             newest WAL.",
        ),
        _ => error,
    }
}

/// The transaction whose commit or abort ends this id.
fn find_end(wal: &TimelineWal, xid: Xid) -> Result<Option<Xid>> {
    let mut candidates = Vec::new();
    wal.walk_past_obstacles(0..u64::MAX, |stretch| {
        if stretch.facts.outcomes.as_ref().is_some_and(|all| all.xids.contains(&xid)) {
            candidates.extend(stretch.facts.last.map(|(_, end)| stretch.from..end));
        }
        ControlFlow::Continue(())
    })?;
    let ends_it = |record: &Record| {
        let outcome = outcome_of(wal, record)?;
        outcome.subtransactions().chain([outcome.xid]).any(|ended| ended == xid).then_some(outcome.xid)
    };
    candidates.into_iter().rev().find_map(|bytes| wal.find_record(bytes, ends_it).transpose()).transpose()
}

/// Looks in `likely`, and then ever further back.
fn find_start(wal: &TimelineWal, xid: Xid, likely: Range<Lsn>) -> Result<Lsn> {
    let (mut first, last) = wal.numbers(likely).into_inner();
    let oldest = wal.stored.get(&last).map_or(first, |run| run.start);
    loop {
        if let Some(start) = start_within(wal, xid, first, last)? {
            return Ok(start);
        }
        if first <= oldest {
            let message = format!("transaction {xid} may have begun before the WAL that is archived");
            return Err(Error::new(ErrorKind::Unreachable, message)
                .with_detail(format!("The unbroken WAL before its commit begins with {}.", wal.name(oldest)))
                .with_hint(format!(
                    "`pgreel extract --table NAME --xid {xid} --exclusive` needs none of that WAL."
                )));
        }
        first = first.saturating_sub(last - first + 1).max(oldest);
    }
}

/// The first place where an id as new was written. It counts only if a checkpoint in these segments shows that the id
/// had not been given out, since a transaction may be silent for any length of WAL.
fn start_within(wal: &TimelineWal, xid: Xid, first: u64, last: u64) -> Result<Option<Lsn>> {
    let (from, mut checkpoints) = (wal.cluster.segment_size().start_of(first), Vec::new());
    let walked = wal.walk(first..=last, |stretch| {
        for event in &stretch.facts.events {
            if matches!(event.what, WalEventKind::Checkpoint { redo, .. } if redo >= from) {
                checkpoints.push(event.lsn..event.end);
            }
        }
        let may_have_written = stretch.facts.newest_xid.is_some_and(|newest| !newest.precedes(xid));
        Ok(if may_have_written { ControlFlow::Break(stretch.from) } else { ControlFlow::Continue(()) })
    })?;
    let WalkEnd::Stopped(start) = walked else { return Ok(None) };
    let next_xid = |record: &Record| match xlog::parse(record).ok()??.widen() {
        Xlog::FullCheckpoint { checkpoint, .. } => Some(Xid(checkpoint.next_xid.get() as u32)),
        _ => None,
    };
    // If the earliest had seen the id, so had the others.
    let Some(earliest) = checkpoints.into_iter().next() else { return Ok(None) };
    Ok(wal.find_record(earliest, next_xid)?.filter(|&next| !xid.precedes(next)).map(|_| start))
}
