//! The WAL without which a backup's files are worthless.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use pgreel_base::{Result, refused};
use pgreel_datadir::BackupLabel;
use pgreel_repo::Cluster;
use pgreel_repo::wal::WalEventKind;
use pgreel_wal::{Lsn, Segment, Timeline};

use crate::WalkEnd;
use crate::{Obstacle, TimelineWal, instant};

/// Where a backup's files become consistent.
pub enum BackupEnd {
    /// As a running server said just now.
    Reported(Lsn, Timeline),
    /// As the control file of a standby's finished backup says.
    Recorded(Lsn, Timeline),
    /// At a record that is yet to be found.
    InWal,
}

/// The archive holds sound WAL from a backup's start to its end.
pub struct BackupWal {
    pub wal: TimelineWal,
    pub start: Lsn,
    pub end: Lsn,
    /// The latest time that this WAL bears.
    pub latest_time: jiff::Timestamp,
}

impl BackupWal {
    /// Waits for WAL that a server has just reported, for as long as the archiver stores something every `timeout`.
    pub fn confirm(
        cluster: &Cluster,
        label: &BackupLabel,
        end: BackupEnd,
        timeout: Duration,
    ) -> Result<BackupWal> {
        let (known_end, timeline, patience) = match end {
            BackupEnd::Reported(lsn, timeline) => (Some(lsn), timeline, timeout),
            BackupEnd::Recorded(lsn, timeline) => (Some(lsn), timeline, Duration::ZERO),
            BackupEnd::InWal => (None, label.timeline, Duration::ZERO),
        };
        let wal = TimelineWal::new(cluster, timeline.max(label.timeline))?;
        // A quiet standby can report an end before that of the checkpoint record which recovery starts by reading.
        let known_end = known_end.map(|end| end.max(Lsn(label.checkpoint.0 + 1)));
        let numbers = wal.numbers(label.start..known_end.unwrap_or(Lsn(u64::MAX >> 1)));
        if !patience.is_zero() {
            wait_for(cluster, wal.segment(*numbers.end()), patience)?;
        }

        // On a standby no record marks the end.
        let (mut latest, mut has_start, mut has_end) = (None, false, label.from_standby);
        let walked = loop {
            let walked = wal.walk(numbers.clone(), |stretch| {
                let facts = stretch.facts;
                let logged_end = facts
                    .events
                    .iter()
                    .find(|event| event.what == WalEventKind::BackupEnd { start: label.start });
                has_end |= logged_end.is_some();
                has_start |= facts.events.iter().any(|event| {
                    event.lsn == label.checkpoint
                        && matches!(event.what, WalEventKind::Checkpoint { redo, .. } if redo == label.start)
                });
                let end = known_end
                    .or(logged_end.map(|event| event.end))
                    .filter(|&end| facts.last.is_some_and(|(_, last)| last >= end));
                match end {
                    // Later commits in the same segment are not in the backup.
                    Some(end) => Ok(ControlFlow::Break((stretch.from, end))),
                    None => {
                        latest = latest.max(facts.latest_time());
                        Ok(ControlFlow::Continue(()))
                    }
                }
            })?;
            match walked {
                // Segments are archived in parallel, so the last one is not always the last to arrive.
                WalkEnd::Blocked(Obstacle::Missing(name)) if !patience.is_zero() => {
                    wait_for(cluster, cluster.segment(name)?, patience)?
                }
                walked => break walked,
            }
        };
        let (from, end) = match walked {
            WalkEnd::Stopped(found) => found,
            WalkEnd::Blocked(Obstacle::Missing(name)) => {
                return Err(refused!("the backup needs {name}, which is not archived")
                    .with_hint("push the WAL from its start to its end with `pgreel wal push`."));
            }
            WalkEnd::Blocked(Obstacle::Damaged(name, damage)) => {
                return Err(refused!(
                    "the backup needs {name}, which has {} at {}",
                    damage.problem,
                    damage.lsn
                ));
            }
            WalkEnd::Blocked(_) | WalkEnd::Finished => {
                return Err(refused!(
                    "the archived WAL does not fit the backup: no record ends where the backup does"
                ));
            }
        };
        if !(has_start && has_end) {
            return Err(refused!("the archived WAL from {} on is not that of the server which was backed up: it lacks the backup's own records", label.start)
            .with_hint("is this a clone or a snapshot of the server that archives here? Back up that one, or give the clone a repository of its own."));
        }

        let facts = wal.facts_in(from..end)?;
        let end = facts.last.map_or(end, |(_, last)| last.max(end));
        let latest_time = instant(latest.max(facts.latest_time()).unwrap_or_default());
        Ok(BackupWal { wal, start: label.start, end, latest_time })
    }
}

/// Waits as long as the archiver keeps storing something, since it may have a backlog to work off first.
pub fn wait_for(cluster: &Cluster, segment: Segment, patience: Duration) -> Result<()> {
    let (began, mut deadline, mut newest) =
        (Instant::now(), Instant::now() + patience, cluster.last_segment(segment.timeline)?);
    let mut announced = false;
    while cluster.summary(segment)?.is_none() {
        if began.elapsed() > Duration::from_secs(2) && !std::mem::replace(&mut announced, true) {
            tracing::info!(
                "waiting for {} to be archived; if this goes on, `pgreel check` tests archiving",
                cluster.name_of(segment)
            );
        }
        if Instant::now() > deadline {
            let now = cluster.last_segment(segment.timeline)?;
            if now == newest || now.is_some_and(|now| now.segment > segment) {
                return Err(refused!("the backup needs {}, which was not archived within {} s", cluster.name_of(segment), patience.as_secs()).with_hint("`pgreel check` tests archiving. For a backup of a standby, the primary must finish that segment: set archive_timeout there."));
            }
            (deadline, newest) = (Instant::now() + patience, now);
        }
        std::thread::sleep((began.elapsed() / 10).clamp(Duration::from_millis(5), Duration::from_secs(1)));
    }
    Ok(())
}

/// The ancestors of an archived timeline whose own history file is not archived.
pub fn unarchived_ancestors(cluster: &Cluster, timeline: Timeline) -> Result<Vec<Timeline>> {
    let (wal, archived) = (TimelineWal::new(cluster, timeline)?, cluster.histories()?);
    Ok(wal
        .history
        .spans()
        .map(|(ancestor, _)| ancestor)
        .filter(|ancestor| ancestor.0 > 1 && !archived.contains(ancestor))
        .collect())
}
