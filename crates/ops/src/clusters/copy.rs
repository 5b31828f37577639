//! Telling a restored copy, whose original goes on, from a server that has taken its original's place.
//!
//! Both are on a new timeline. But after a failover or a recovery the old primary had ended first, while the original
//! of a copy still runs, and commits after the copy was promoted.

use std::path::Path;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use pgreel_base::{Error, refused};
use pgreel_datadir::ClusterState;
use pgreel_history::{ClusterHistory, postgres_time, seals};
use pgreel_repo::Cluster;
use pgreel_wal::{History, Lsn, Timeline};

use super::WalEnd;
use crate::datadir;

/// Fails if a timeline with this history comes from `restore --database`.
pub(crate) fn ensure_whole(history_file: &[u8]) -> Result<()> {
    ensure!(
        !seals::lacks_databases(history_file),
        refused!("this copy was restored with --database, so it can never archive or replace the original")
            .with_hint("move its data with pg_dump, or restore the whole cluster.")
    );
    Ok(())
}

/// Where a server left the WAL that it was recovered from.
pub(crate) struct Branch {
    /// Absent while it is still recovering.
    pub history: Option<History>,
    pub fork: Lsn,
    /// It had left by this time.
    pub time: Timestamp,
}

impl Branch {
    /// That of a server which was promoted by `time`.
    pub(crate) fn promoted(history: History, time: Timestamp) -> Branch {
        let fork = history.span(history.timeline()).unwrap_or_default().start;
        Branch { history: Some(history), fork, time }
    }
}

/// The data directory that `setup` last ran on, if it is on this host.
pub(crate) struct Original {
    path: String,
    timeline: Timeline,
    running_primary: Option<i32>,
}

impl Original {
    /// `None` also if it is the copy's own directory.
    pub(crate) fn find(cluster: &Cluster, copy: &Path) -> Result<Option<Original>> {
        let known = cluster.repository().profile(cluster.identity().system_id)?.data_directory;
        let look = |path: String| {
            let directory = Path::new(&path);
            let control = datadir::read_control(directory).ok()??;
            if datadir::resolve(directory) == datadir::resolve(copy)
                || datadir::identity_of(&control) != cluster.identity()
            {
                return None;
            }
            let running_primary = datadir::running_server(directory)
                .ok()?
                .filter(|_| control.state() == ClusterState::InProduction);
            Some(Original { timeline: Timeline(control.checkpoint().timeline.get()), running_primary, path })
        };
        Ok(known.and_then(look))
    }

    /// Where it runs as a primary, if it does.
    pub(crate) fn running(&self) -> Option<String> {
        self.running_primary.map(|pid| format!("in {}, as process {pid}", self.path))
    }
}

/// Fails if the server in the directory `copy` would archive beside the primary that it was copied from. Without a
/// `branch` it may yet follow that primary to its end.
pub(crate) fn ensure_original_has_ended(
    archive: &ClusterHistory,
    copy: &Path,
    branch: Option<&Branch>,
) -> Result<()> {
    let own = branch.and_then(|branch| branch.history.as_ref());
    let is_rival = |timeline: Timeline| {
        own.is_none_or(|own| timeline < own.timeline()) && !archive.inventory.abandoned.contains(&timeline)
    };
    let original = Original::find(&archive.cluster, copy)?;
    if let Some(place) = original.as_ref().filter(|it| is_rival(it.timeline)).and_then(Original::running) {
        return Err(still_archiving(format!("The original runs {place}."))
            .with_hint("give the copy a repository of its own, or stop the original if the copy replaces it.")
            .into());
    }
    let Some(branch) = branch else { return Ok(()) };
    let seen_stopped = original.map(|original| original.timeline);
    for wal in archive.timelines.iter().filter(|wal| is_rival(wal.timeline())) {
        let timeline = wal.timeline();
        let left_at = own.and_then(|own| own.span(timeline)).map_or(branch.fork, |span| span.end);
        if let Some((time, lsn)) = WalEnd::read(wal)?.last_outcome
            && time > branch.time
            && lsn >= left_at.min(branch.fork)
            && seen_stopped != Some(timeline)
        {
            let (time, left) = (postgres_time(time), postgres_time(branch.time));
            return Err(still_archiving(format!("Timeline {timeline} has a transaction of {time}, and this server left it by {left}."))
                .with_hint(format!(
                    "give the copy a repository of its own. If it replaces the original, stop that and run `pgreel timeline abandon {timeline}`."
                ))
                .into());
        }
    }
    Ok(())
}

fn still_archiving(evidence: String) -> Error {
    refused!("this server is a copy whose original is still archiving").with_detail(evidence)
}

pub(crate) fn timeline_is_taken(timeline: Timeline, evidence: impl Into<String>) -> Error {
    refused!("another server has archived timeline {timeline}, which this one writes too")
        .with_detail(evidence)
        .with_hint("give this copy a repository of its own, or make it anew with `pgreel restore --archive`.")
}
