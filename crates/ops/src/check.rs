//! `check`: proves that what the server writes now arrives in the repository and can be read back.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use pgreel_base::{Error, refused, unless_lost};
use pgreel_client::{ConnInfo, Connection};
use pgreel_history::{Backups, TimelineWal};
use pgreel_repo::backup::BackupKind;
use pgreel_repo::wal::WalEventKind;
use pgreel_repo::{Cluster, Repository, SystemId};
use pgreel_snapshot::Snapshot;
use pgreel_wal::{FileName, SegmentName};
use serde::Serialize;

use crate::clusters::copy::timeline_is_taken;
use crate::session::{identify, setting, warn_if_inert};

#[derive(Debug, Serialize)]
pub struct Report {
    pub system_id: SystemId,
    /// The segment that made the round trip.
    pub segment: String,
    /// False if the server runs none, so that only `receive` stores its WAL.
    pub archiver: bool,
    pub seconds: f64,
    pub backups: usize,
}

/// How the server's WAL may reach the repository.
struct Ways {
    has_archiver: bool,
    /// A receiver may bring what the archiver, if there is one, stores elsewhere.
    may_stream: bool,
}

impl Ways {
    /// Fails if there is none.
    fn of(session: &mut Connection) -> Result<Ways> {
        let holds = |session: &mut Connection, sql| {
            anyhow::Ok(session.query_value(sql, &[])?.as_deref() == Some("t"))
        };
        let is_on = setting(session, "archive_mode")? != "off";
        ensure!(
            is_on || !holds(session, "select pending_restart from pg_settings where name = 'archive_mode'")?,
            refused!("archive_mode is off").with_hint("restart the server, which turns it on.")
        );
        let archiver = setting(session, "archive_library")? + &setting(session, "archive_command")?;
        let has_archiver = is_on && !archiver.is_empty();
        // A receiver can have any name, and can follow a standby.
        let is_streamed = holds(session, "select exists (select from pg_stat_replication)")?;
        let lack =
            if is_on { "neither archive_command nor archive_library is set" } else { "archive_mode is off" };
        ensure!(
            has_archiver || is_streamed,
            refused!("{lack}, and no receiver streams this server's WAL")
                .with_hint("run `pgreel setup`, or start `pgreel receive`.")
        );
        let has_receiver = holds(
            session,
            "select exists (select from pg_stat_replication where application_name = 'pgreel_receive')",
        )?;
        // Beside pgreel's own archiver, any other stream is taken for a standby's, so that a wrong address is named at once.
        let archives_with_pgreel = has_archiver && archiver.contains("pgreel");
        Ok(Ways { has_archiver, may_stream: has_receiver || (is_streamed && !archives_with_pgreel) })
    }
}

/// The server must be the `wanted` cluster.
pub fn check(
    repository: &Repository,
    server: &ConnInfo,
    wanted: Option<SystemId>,
    timeout: Duration,
) -> Result<Report> {
    let session = &mut Connection::connect(server)?;
    let identity = identify(session, wanted)?;
    ensure!(
        session.parameter("in_hot_standby") != Some("on"),
        refused!("this server is a standby, which writes no WAL to test with")
            .with_hint("check its primary.")
    );
    warn_if_inert(session)?;
    warn_of_idle_slots(session)?;
    let Ways { has_archiver, may_stream } = Ways::of(session)?;
    repository.admit(identity)?;
    let failures = |session: &mut Connection| {
        let count = session.query_value("select failed_count from pg_stat_archiver", &[])?;
        anyhow::Ok(count.unwrap_or_default().parse::<u64>()?)
    };
    let (began, failed_before) = (Instant::now(), failures(session)?);
    let marker = format!("pgreel check {}", jiff::Timestamp::now());
    let name = session
        .query_value("select pg_walfile_name(pg_create_restore_point($1) - 1)", &[&marker])
        .map_err(|error| match error.sqlstate() {
            Some("42501") => anyhow::anyhow!(refused!("{}", error.message()).with_hint(
                "connect as a superuser, or grant execute on pg_create_restore_point and pg_switch_wal."
            )),
            _ => error.into(),
        })?;
    let name = name.as_deref().and_then(SegmentName::parse).context("the server named no segment")?;
    session.batch("select pg_switch_wal()")?;

    let (cluster, segment) = loop {
        // A receiver may bring the segment too, so the archiver's own word comes first.
        let sql = "select last_archived_wal >= $1 and length(last_archived_wal) = 24 or left(last_archived_wal, 24) > $1 from pg_stat_archiver";
        let is_left_to_receiver =
            !has_archiver || session.query_value(sql, &[&name.to_string()])?.as_deref() == Some("t");
        if is_left_to_receiver {
            if let Some(cluster) = repository.cluster(identity.system_id)?
                && let segment = cluster.segment(name)?
                && cluster.summary(segment)?.is_some()
            {
                break (cluster, segment);
            }
            let waits = may_stream && began.elapsed() <= timeout;
            ensure!(
                waits || !has_archiver,
                refused!("the server archived {name}, but not to {}", repository.location())
                    .with_hint("`pgreel setup --replace` points it there.")
            );
            ensure!(
                waits,
                refused!(
                    "the server runs no archiver, and no receiver stored {name} within {} s",
                    timeout.as_secs()
                )
                .with_hint(format!(
                    "run `pgreel setup`, or see whether `pgreel receive` runs with {}.",
                    repository.location()
                ))
            );
        }
        // PostgreSQL tries three times before it rests for a minute.
        if failures(session)? >= failed_before + 3 {
            let last = session.query_value("select last_failed_wal from pg_stat_archiver", &[])?;
            if let Some(FileName::History(timeline)) = last.as_deref().and_then(FileName::parse)
                && let Some(cluster) = repository.cluster(identity.system_id)?
                && cluster.histories()?.contains(&timeline)
            {
                bail!(timeline_is_taken(timeline, "The archive refuses this server's history file."));
            }
            bail!(refused!("the server fails to archive").with_hint(format!(
                "its log has the reason. Is it pointed at {}, and can its user run pgreel and write there?",
                repository.location()
            )));
        }
        if !is_left_to_receiver && began.elapsed() > timeout {
            let waiting = session
                .query_value("select count(*) from pg_ls_archive_statusdir() where name like '%.ready'", &[]);
            let waiting =
                waiting.ok().flatten().map(|count| format!("{count} files are waiting to be archived."));
            let error = refused!("{name} was not archived within {} s", timeout.as_secs())
                .with_hint("see the server's log. Has `pgreel setup` been run?");
            bail!(waiting.into_iter().fold(error, Error::with_detail));
        }
        std::thread::sleep(Duration::from_millis(20));
    };

    let summary = cluster.open_segment(segment)?.summarize(segment)?;
    if let Some(damage) = summary.damage {
        bail!("{name} arrived damaged: it has {} at {}", damage.problem, damage.lsn);
    }
    let is_marker = |what: &WalEventKind| matches!(what, WalEventKind::RestorePoint { name, .. } if name == marker.as_bytes());
    // The record may have begun in the segment before, which need not be archived.
    let (wal, mut found) = (TimelineWal::new(&cluster, segment.timeline)?, false);
    for first in [segment.number, segment.number.saturating_sub(1)] {
        wal.walk(first..=segment.number, |stretch| {
            found |= stretch.facts.events.iter().any(|event| is_marker(&event.what));
            Ok(std::ops::ControlFlow::<()>::Continue(()))
        })?;
    }
    ensure!(
        found,
        refused!("the archived {name} was not written by this server")
            .with_hint("two servers may be archiving as the same primary.")
    );
    let seconds = began.elapsed().as_secs_f64();
    compare_checksums(session, &cluster)?;
    Ok(Report {
        system_id: identity.system_id,
        segment: name.to_string(),
        archiver: has_archiver,
        seconds,
        backups: cluster.backup_ids()?.len(),
    })
}

/// A receiver's slot can have any name, so this speaks of every physical one.
fn warn_of_idle_slots(session: &mut Connection) -> Result<()> {
    let sql = "select slot_name, pg_size_pretty(pg_current_wal_lsn() - restart_lsn) from pg_replication_slots \
               where slot_type = 'physical' and not active and restart_lsn is not null order by 1";
    let has_limit = setting(session, "max_slot_wal_keep_size")? != "-1";
    for row in session.query(sql, &[])? {
        let [Some(name), Some(size)] = row.as_slice() else { continue };
        let mut warning = refused!("slot {name} is inactive, and keeps {size} of WAL on the server")
            .with_hint(format!(
                "start its receiver or standby, or run `select pg_drop_replication_slot('{name}')`."
            ));
        if !has_limit {
            warning =
                warning.with_detail("max_slot_wal_keep_size sets no limit, so that WAL can fill the disk.");
        }
        tracing::warn!("{warning}");
    }
    Ok(())
}

/// `pg_checksums` writes no WAL, so only a backup that is read from the server learns of it.
fn compare_checksums(session: &mut Connection, cluster: &Cluster) -> Result<()> {
    let backups = Backups::read(cluster)?.readable;
    let Some(last) = backups.iter().rfind(|backup| backup.kind != BackupKind::Synthetic) else {
        return Ok(());
    };
    let Some(snapshot) = unless_lost(Snapshot::open(cluster, &last.id))? else { return Ok(()) };
    let differs = |now: &str, restored: &str| {
        refused!(
            "data checksums were turned {now} after backup {}, the last that was read from a server",
            last.id
        )
        .with_detail(format!("Archiving works, but a restored server would have them {restored}."))
        .with_hint("run `pgreel backup`.")
    };
    match (snapshot.control.checksums_enabled(), setting(session, "data_checksums")? == "on") {
        (false, true) => bail!(differs("on", "off")),
        (true, false) => tracing::warn!("{}", differs("off", "on")),
        _ => {}
    }
    Ok(())
}
