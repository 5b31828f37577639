//! The WAL without which a backup's files are worthless.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use pgreel_datadir::BackupLabel;
use pgreel_repo::Cluster;
use pgreel_repo::wal::Happening;
use pgreel_wal::{Lsn, Segment, Timeline};

use super::End;
use super::intake::Suspect;
use crate::route::WalkEnd;
use crate::{Route, instant};

/// The archive holds sound WAL from a backup's start to its end.
pub(crate) struct Confirmed {
    pub route: Route,
    start: Lsn,
    pub end: Lsn,
    /// The latest time that this WAL bears.
    pub latest_time: jiff::Timestamp,
}

pub(crate) fn confirm_wal(
    cluster: &Cluster,
    label: &BackupLabel,
    end: End,
    timeout: Duration,
) -> Result<Confirmed> {
    let (known_end, timeline, patience) = match end {
        End::Reported(lsn, timeline) => (Some(lsn), timeline, timeout),
        End::Recorded(lsn, timeline) => (Some(lsn), timeline, Duration::ZERO),
        End::InWal => (None, label.timeline, Duration::ZERO),
    };
    let route = Route::new(cluster, timeline.max(label.timeline))?;
    // A quiet standby can report an end before that of the checkpoint record which recovery starts by reading.
    let known_end = known_end.map(|end| end.max(Lsn(label.checkpoint.0 + 1)));
    let numbers = route.numbers(label.start..known_end.unwrap_or(Lsn(u64::MAX >> 1)));
    if !patience.is_zero() {
        wait_for(cluster, route.segment(*numbers.end()), patience)?;
    }

    // On a standby no record marks the end.
    let (mut latest, mut has_start, mut has_end) = (None, false, label.from_standby);
    let walked = loop {
        let walked = route.walk(numbers.clone(), |stretch| {
            let facts = stretch.facts;
            let logged_end =
                facts.events.iter().find(|event| event.what == Happening::BackupEnd { start: label.start });
            has_end |= logged_end.is_some();
            has_start |= facts.events.iter().any(|event| {
                event.lsn == label.checkpoint
                    && matches!(event.what, Happening::Checkpoint { redo, .. } if redo == label.start)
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
            WalkEnd::Absent(segment) if !patience.is_zero() => wait_for(cluster, segment, patience)?,
            walked => break walked,
        }
    };
    let (from, end) = match walked {
        WalkEnd::Stopped(found) => found,
        WalkEnd::Absent(segment) => bail!(
            "the backup needs {}, which is not archived\n  hint: push the WAL from its start to its end with `pgreel wal push`.",
            cluster.name_of(segment)
        ),
        WalkEnd::Damaged(segment, damage) => {
            bail!(
                "the backup needs {}, which has {} at {}",
                cluster.name_of(segment),
                damage.problem,
                damage.lsn
            )
        }
        WalkEnd::Finished => {
            bail!("the archived WAL does not fit the backup: no record ends where the backup does")
        }
    };

    ensure!(
        has_start && has_end,
        "the archived WAL from {} on is not that of the server which was backed up: it lacks the backup's own records\n  \
         hint: is this a clone or a snapshot of the server that archives here? Back up that one, or give the clone a repository of its own.",
        label.start
    );

    let mut facts = pgreel_repo::wal::Facts::default();
    let mut end = end;
    route.find_record(from..end, |record| {
        end = end.max(record.end());
        facts.add(record, cluster.identity().major).err()
    })?;
    let latest_time = instant(latest.max(facts.latest_time()).unwrap_or_default());
    Ok(Confirmed { route, start: label.start, end, latest_time })
}

/// Waits as long as the archiver keeps storing something, since it may have a backlog to work off first.
pub(super) fn wait_for(cluster: &Cluster, segment: Segment, patience: Duration) -> Result<()> {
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
                bail!(
                    "the backup needs {}, which was not archived within {} s\n  \
                     hint: `pgreel check` tests archiving. For a backup of a standby, the primary must finish that \
                     segment: set archive_timeout there.",
                    cluster.name_of(segment),
                    patience.as_secs()
                );
            }
            (deadline, newest) = (Instant::now() + patience, now);
        }
        std::thread::sleep((began.elapsed() / 10).clamp(Duration::from_millis(5), Duration::from_secs(1)));
    }
    Ok(())
}

/// The ancestors of an archived timeline whose own history file is not archived.
pub(super) fn unarchived_ancestors(cluster: &Cluster, timeline: Timeline) -> Result<Vec<Timeline>> {
    let (route, archived) = (Route::new(cluster, timeline)?, cluster.histories()?);
    Ok(route
        .history
        .spans()
        .map(|(ancestor, _)| ancestor)
        .filter(|ancestor| ancestor.0 > 1 && !archived.contains(ancestor))
        .collect())
}

impl Confirmed {
    /// The suspects that are really corrupt. A page that the WAL changes during the backup was merely read torn.
    pub(super) fn without_torn_pages(&self, suspects: Vec<Suspect>) -> Result<Vec<(String, u32)>> {
        let mut left: HashMap<_, _> = suspects
            .into_iter()
            .map(|page| ((page.relation.rel, page.relation.fork, page.block), page.path))
            .collect();
        if !left.is_empty() {
            self.route.find_record(self.start..self.end, |record| {
                record.blocks().for_each(|block| drop(left.remove(&(block.rel, block.fork, block.number))));
                left.is_empty().then_some(())
            })?;
        }
        let mut corrupt: Vec<_> = left.into_iter().map(|((.., block), path)| (path, block)).collect();
        corrupt.sort_unstable();
        Ok(corrupt)
    }
}
