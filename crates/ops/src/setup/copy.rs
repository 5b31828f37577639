//! Asking a running server where it left the WAL that it was recovered from.

use anyhow::{Context, Result};
use jiff::Timestamp;
use pgreel_base::unless_lost;
use pgreel_client::Connection;
use pgreel_history::{ClusterHistory, seals};
use pgreel_repo::Cluster;
use pgreel_wal::{FileName, History, SegmentName};

use crate::clusters::copy::{Branch, ensure_original_has_ended, ensure_whole, timeline_is_taken};
use crate::session::{read_file, setting};

/// Fails if the server would archive beside the primary that it was copied from.
pub(super) fn ensure_not_a_copy(session: &mut Connection, cluster: &Cluster) -> Result<()> {
    let archive = ClusterHistory::take(cluster)?;
    let branch = match session.parameter("in_hot_standby") == Some("on") {
        true => branch_of_recovery(session)?,
        false => branch_of_primary(session, &archive)?,
    };
    match branch {
        Some(branch) => {
            ensure_original_has_ended(&archive, setting(session, "data_directory")?.as_ref(), Some(&branch))
        }
        None => Ok(()),
    }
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
    if archive.inventory.on(timeline).last().is_some_and(|last| last.segment >= writing) {
        return Err(timeline_is_taken(
            timeline,
            format!("The archive reaches {name}, which this server has not finished."),
        )
        .into());
    }

    let path = format!("pg_wal/{}", FileName::History(timeline));
    let Some(content) = read_file(session, &path)? else { return Ok(None) };
    ensure_whole(&content)?;
    let history = History::parse(timeline, &content)?;
    let fork = history.span(timeline).unwrap_or_default().start;
    let archived = unless_lost(archive.cluster.history_file(timeline))?.flatten();
    let is_sealed = seals::is_sealed_at(&content, fork);
    if let Some(archived) = &archived {
        if History::parse(timeline, archived).is_ok_and(|archived| archived != history) {
            return Err(timeline_is_taken(timeline, "The two began it at different positions.").into());
        }
        if is_sealed && *archived != content {
            return Err(timeline_is_taken(timeline, "Two restores began it.").into());
        }
    }
    // A promotion writes the file. A seal does so early, and its server archives the file when it starts.
    let began = if is_sealed && archived.is_some() { "pg_postmaster_start_time()" } else { "modification" };
    // The server rounds the file's time down.
    let sql = format!("select extract(epoch from {began})::bigint + 1 from pg_stat_file($1)");
    let time = Timestamp::from_second(session.query_value(&sql, &[&path])?.unwrap_or_default().parse()?)?;
    Ok(Some(Branch::promoted(history, time)))
}
