//! Noticing early that the server's WAL does not arrive, without which a backup is of no use.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use pgreel_base::refused;
use pgreel_client::Position;
use pgreel_history::{unarchived_ancestors, wait_for};
use pgreel_repo::Cluster;
use pgreel_wal::{Lsn, Segment, Timeline};

use super::run::Run;

/// A receiver that is not synchronous writes about once a second.
const RECEIVER_PATIENCE: Duration = Duration::from_secs(3);

/// Looks out for a segment that is finished by the time that a backup has begun.
pub(super) struct Watch {
    segment: Segment,
    patience: Duration,
    /// When to look again, and the number of the newest segment at the last look.
    next_look: Option<(Instant, Option<u64>)>,
    has_arrived: bool,
}

/// Fails if a primary has neither an archiver nor a receiver. `setting` asks the server, whose WAL ends at `flushed`.
pub(super) fn check(
    run: &Run,
    is_standby: bool,
    flushed: Position,
    mut setting: impl FnMut(&str) -> Result<String>,
) -> Result<Option<Watch>> {
    // On a standby, the primary's settings are what counts.
    if !is_standby {
        if setting("archive_mode")? == "off" {
            ensure_streamed(run, flushed, "archive_mode is off")?;
        } else if setting("archive_command")?.is_empty() && setting("archive_library")?.is_empty() {
            ensure_streamed(run, flushed, "neither archive_command nor archive_library is set,")?;
        }
    }
    let size = run.cluster.segment_size();
    let current = size.number_of(flushed.lsn);
    let number = match is_standby {
        true => current.checked_sub(1),
        // The backup finishes the current segment, unless that is empty.
        false => (size.offset_of(flushed.lsn) != 0).then_some(current),
    };
    let patience = run.options.wal_timeout;
    Ok(number.filter(|_| !patience.is_zero()).map(|number| Watch {
        segment: Segment { timeline: flushed.timeline, number },
        patience,
        next_look: None,
        has_arrived: false,
    }))
}

fn ensure_streamed(run: &Run, flushed: Position, reason: &str) -> Result<()> {
    let deadline = Instant::now() + RECEIVER_PATIENCE;
    // Just after a switch, a receiver that has everything has no tail.
    while !run.cluster.tails()?.iter().any(|tail| tail.segment.timeline == flushed.timeline)
        && run.cluster.summary(run.segment_before(flushed.lsn, flushed.timeline))?.is_none()
    {
        ensure!(
            Instant::now() < deadline,
            refused!(
                "{reason} and no receiver streams this server's WAL, without which a backup is of no use"
            )
            .with_hint("run `pgreel setup`, unless this is a restored copy whose original still runs.")
        );
        std::thread::sleep(RECEIVER_PATIENCE / 50);
    }
    Ok(())
}

impl Watch {
    /// Fails once nothing has been archived for too long. It is cheap enough to call for every file.
    pub(super) fn look(&mut self, cluster: &Cluster) -> Result<()> {
        if self.has_arrived || self.next_look.is_some_and(|(due, _)| Instant::now() < due) {
            return Ok(());
        }
        let newest = self.newest_number(cluster)?;
        self.has_arrived = newest >= Some(self.segment.number);
        ensure!(
            self.has_arrived || self.next_look.is_none_or(|(_, before)| before != newest),
            refused!(
                "{} was not archived within {} s, so the backup's own WAL would not arrive either",
                cluster.name_of(self.segment),
                self.patience.as_secs()
            )
            .with_hint("`pgreel check` on the primary tests archiving.")
        );
        self.next_look = Some((Instant::now() + self.patience, newest));
        Ok(())
    }

    /// Of later timelines too, since a control file names a new one only after a checkpoint.
    fn newest_number(&self, cluster: &Cluster) -> Result<Option<u64>> {
        let later = cluster.histories()?.into_iter().filter(|&timeline| timeline > self.segment.timeline);
        let mut newest = None;
        for timeline in later.chain([self.segment.timeline]) {
            newest = newest.max(cluster.last_segment(timeline)?.map(|last| last.segment.number));
        }
        Ok(newest)
    }
}

/// Stores the history files that lead to a backup's end, since archiving may have begun after a promotion. `read`
/// gets one from the server.
pub(super) fn store_histories(
    run: &Run,
    end: Lsn,
    timeline: Timeline,
    mut read: impl FnMut(Timeline) -> Result<Option<Vec<u8>>>,
) -> Result<()> {
    if timeline == Timeline(1) {
        return Ok(());
    }
    let cluster = &run.cluster;
    // A history file in the archive leads every standby onto its timeline, so none is stored before WAL of that timeline is.
    wait_for(cluster, run.segment_before(end, timeline), run.options.wal_timeout)?;
    if let Some(content) = read(timeline)? {
        cluster.store_history(timeline, &content)?;
    }
    for ancestor in unarchived_ancestors(cluster, timeline)? {
        if let Some(content) = read(ancestor)? {
            cluster.store_history(ancestor, &content)?;
        }
    }
    Ok(())
}
