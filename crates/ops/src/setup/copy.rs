//! Telling a restored copy, whose original goes on, from a server that has taken its original's place.
//!
//! Both are on a new timeline. But after a failover or a recovery the old primary had ended first, while the original
//! of a copy still runs, and commits after the copy was promoted.

use std::path::Path;

use anyhow::{Context, Result};
use jiff::Timestamp;
use pgreel_base::{Error, refused, unless_lost};
use pgreel_client::Connection;
use pgreel_datadir::ClusterState;
use pgreel_history::{ClusterHistory, postgres_time};
use pgreel_repo::Cluster;
use pgreel_wal::{FileName, History, Lsn, SegmentName, Timeline};

use crate::clusters::WalEnd;
use crate::datadir;
use crate::session::{read_file, setting};

/// Where the server left the WAL that it was recovered from.
struct Branch {
    /// Absent while it is still recovering.
    history: Option<History>,
    fork: Lsn,
    /// It had left by this time.
    time: Timestamp,
}

/// Another data directory of the cluster, on this host.
struct Neighbour {
    timeline: Timeline,
    running_primary: Option<i32>,
}

/// Fails if the server would archive beside the primary that it was copied from. `original` is the data directory that
/// `setup` last ran on.
pub(super) fn ensure_not_a_copy(
    session: &mut Connection,
    cluster: &Cluster,
    original: Option<&str>,
) -> Result<()> {
    let archive = ClusterHistory::take(cluster)?;
    let branch = match session.parameter("in_hot_standby") == Some("on") {
        true => branch_of_recovery(session)?,
        false => branch_of_primary(session, &archive)?,
    };
    let Some(branch) = branch else { return Ok(()) };
    let is_rival = |timeline: Timeline| {
        branch.history.as_ref().is_none_or(|own| timeline < own.timeline())
            && !archive.inventory.abandoned.contains(&timeline)
    };

    let own_directory = setting(session, "data_directory")?;
    let neighbour = original.and_then(|path| neighbour(path.as_ref(), own_directory.as_ref(), cluster));
    if let Some((path, Neighbour { timeline, running_primary: Some(pid) })) = original.zip(neighbour.as_ref())
        && is_rival(*timeline)
    {
        return Err(copy(format!("The original runs in {path}, as process {pid}."))
            .with_hint("give the copy a repository of its own, or stop the original if the copy replaces it.")
            .into());
    }
    let seen_stopped = neighbour.map(|neighbour| neighbour.timeline);
    for wal in archive.timelines.iter().filter(|wal| is_rival(wal.timeline())) {
        let timeline = wal.timeline();
        let left_at =
            branch.history.as_ref().and_then(|own| own.span(timeline)).map_or(branch.fork, |span| span.end);
        if let Some((time, lsn)) = WalEnd::read(wal)?.last_outcome
            && time > branch.time
            && lsn >= left_at.min(branch.fork)
            && seen_stopped != Some(timeline)
        {
            let (time, left) = (postgres_time(time), postgres_time(branch.time));
            return Err(copy(format!("Timeline {timeline} has a transaction of {time}, and this server left it by {left}."))
                .with_hint(format!(
                    "give the copy a repository of its own. If it replaces the original, stop that and run `pgreel timeline abandon {timeline}`."
                ))
                .into());
        }
    }
    Ok(())
}

fn copy(evidence: String) -> Error {
    refused!("this server is a copy whose original is still archiving").with_detail(evidence)
}

/// `None` for a standby that follows its primary, which archives only once it has replaced that.
fn branch_of_recovery(session: &mut Connection) -> Result<Option<Branch>> {
    let sql = "select pg_last_wal_replay_lsn(), ceil(extract(epoch from pg_postmaster_start_time())) \
               where (pg_stat_file('standby.signal', true)).size is null or exists (select from pg_settings \
               where name ~ '^recovery_target(_(lsn|name|time|xid))?$' and setting <> '')";
    let rows = session.query(sql, &[])?;
    let Some([Some(lsn), Some(seconds)]) = rows.first().map(Vec::as_slice) else { return Ok(None) };
    let fork = lsn.parse().ok().context("the server gave no position")?;
    Ok(Some(Branch { history: None, fork, time: Timestamp::from_second(seconds.parse()?)? }))
}

/// `None` if the server was never promoted. Fails if the archive shows that another server has its timeline.
fn branch_of_primary(session: &mut Connection, archive: &ClusterHistory) -> Result<Option<Branch>> {
    // The listing is older than this position, so the server itself cannot have archived the segment.
    let name = session.query_value("select pg_walfile_name(pg_current_wal_insert_lsn() + 1)", &[])?;
    let name = name.as_deref().and_then(SegmentName::parse).context("the server named no segment")?;
    let (timeline, writing) = (name.timeline(), archive.cluster.segment(name)?);
    let taken = |evidence: String| {
        refused!("another server has archived timeline {timeline}, which this one writes too")
            .with_detail(evidence)
            .with_hint(
                "give this copy a repository of its own, or make it anew with `pgreel restore --archive`.",
            )
    };
    if archive.inventory.on(timeline).last().is_some_and(|last| last.segment >= writing) {
        return Err(taken(format!("The archive reaches {name}, which this server has not finished.")).into());
    }

    let path = format!("pg_wal/{}", FileName::History(timeline));
    let Some(content) = read_file(session, &path)? else { return Ok(None) };
    let history = History::parse(timeline, &content)?;
    if unless_lost(archive.cluster.history(timeline))?.flatten().is_some_and(|archived| archived != history) {
        return Err(taken("The two began it at different positions.".into()).into());
    }
    // The file was written by the promotion, and the server rounds its time down.
    let sql = "select extract(epoch from modification)::bigint + 1 from pg_stat_file($1)";
    let time = Timestamp::from_second(session.query_value(sql, &[&path])?.unwrap_or_default().parse()?)?;
    Ok(Some(Branch { fork: history.span(timeline).unwrap_or_default().start, history: Some(history), time }))
}

fn neighbour(path: &Path, own: &Path, cluster: &Cluster) -> Option<Neighbour> {
    let control = datadir::read_control(path).ok()??;
    let is_own = path == own || path.canonicalize().ok() == own.canonicalize().ok();
    if is_own || datadir::identity_of(&control) != cluster.identity() {
        return None;
    }
    let running_primary =
        datadir::running_server(path).ok()?.filter(|_| control.state() == ClusterState::InProduction);
    Some(Neighbour { timeline: Timeline(control.checkpoint().timeline.get()), running_primary })
}
