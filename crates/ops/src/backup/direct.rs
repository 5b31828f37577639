//! A backup of a running server whose files are read straight from its data directory.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use pgreel_base::refused;
use pgreel_client::{ConnInfo, Connection};
use pgreel_datadir::{BackupLabel, ControlFile};
use pgreel_repo::Identity;
use pgreel_repo::backup::BackupInfo;
use pgreel_wal::{FileName, Lsn, Timeline};

use super::Run;
use super::tree::Tree;
use crate::datadir;
use pgreel_history::BackupEnd;

pub(super) fn backup<'a>(
    server: &ConnInfo,
    directory: &Path,
    begin: impl FnOnce(Identity) -> Result<Run<'a>>,
) -> Result<BackupInfo> {
    let control = || {
        datadir::read_control(directory)?
            .with_context(|| format!("{} is not a data directory", directory.display()))
    };
    let mut session = Connection::connect(server)?;
    session.batch(
        "set statement_timeout = 0; set idle_session_timeout = 0; set client_min_messages = warning",
    )?;
    let before = control()?;
    ensure_same_server(&mut session, directory)?;
    let run = begin(datadir::identity_of(&before))?;

    if session.parameter("in_hot_standby") != Some("on")
        && crate::session::setting(&mut session, "archive_mode")? == "off"
    {
        let flushed = session.query_value("select pg_current_wal_flush_lsn()", &[])?;
        run.ensure_streamed(
            flushed.unwrap_or_default().parse()?,
            Timeline(before.checkpoint().timeline.get()),
        )?;
    }
    let start =
        session.query_value("select pg_backup_start($1, fast => true)", &[&format!("pgreel {}", run.id)])?;
    let start: Lsn = start.unwrap_or_default().parse()?;

    let tree = Tree::scan(directory, before.layout())?;
    let ((label, end), taken) =
        run.take(tree.bytes(), before.checksums_enabled().then_some(start), |intake| {
            tree.read_into(intake)?;
            // Last, because on a standby it says how far replay must go to make up for all that was read before.
            let control = control()?;
            intake.file(ControlFile::PATH.as_bytes(), control.to_bytes().as_slice())?;

            let stopped =
                session.query("select lsn, labelfile from pg_backup_stop(wait_for_archive => false)", &[])?;
            let Some([Some(end), Some(text)]) = stopped.first().map(Vec::as_slice) else {
                anyhow::bail!("pg_backup_stop returned no label");
            };
            intake.file(BackupLabel::PATH.as_bytes(), text.as_bytes())?;
            let label = BackupLabel::parse(text.as_bytes())?;
            let end = match label.from_standby {
                true => (control.min_recovery_point(), control.min_recovery_timeline()),
                false => (end.parse()?, label.timeline),
            };
            Ok((label, end))
        })?;

    let history = |timeline| {
        pgreel_base::if_there(std::fs::read(
            directory.join(format!("pg_wal/{}", FileName::History(timeline))),
        ))
    };
    let push = |timeline| {
        anyhow::Ok(
            history(timeline)?.map_or(Ok(()), |content| run.cluster.store_history(timeline, &content))?,
        )
    };
    if end.1 > Timeline(1) {
        run.await_wal(end.0, end.1)?;
        push(end.1)?;
        pgreel_history::unarchived_ancestors(&run.cluster, end.1)?.into_iter().try_for_each(push)?;
    }
    run.finish(&label, BackupEnd::Reported(end.0, end.1), taken)
}

/// A standby or an old copy on the same host has the same system identifier, and its files would not fit the WAL.
fn ensure_same_server(session: &mut Connection, directory: &Path) -> Result<()> {
    let sql = "select system_identifier, floor(extract(epoch from pg_postmaster_start_time()))::bigint, \
               current_setting('port'), checkpoint_lsn from pg_control_system(), pg_control_checkpoint()";
    let lock_file =
        pgreel_base::if_there(std::fs::read(directory.join("postmaster.pid")))?.unwrap_or_default();
    let lock_file = String::from_utf8_lossy(&lock_file);
    let lines: Vec<&str> = lock_file.lines().map(str::trim).collect();
    let mut same = false;
    // A checkpoint may end between the two looks.
    for _ in 0..3 {
        let row: Vec<String> = session.query(sql, &[])?.into_iter().flatten().flatten().collect();
        let control = datadir::read_control(directory)?.context("the control file has gone")?;
        if let ([id, started, port, checkpoint], [_, _, locked, locked_port, ..]) =
            (row.as_slice(), lines.as_slice())
        {
            // The lock file is written at the start, and the time that SQL gives is taken once memory is set up.
            let in_order = matches!((locked.parse::<i64>(), started.parse::<i64>()), (Ok(a), Ok(b)) if (0..600).contains(&(b - a)));
            same = same
                || (*id == control.system_id().to_string()
                    && port == locked_port
                    && in_order
                    && checkpoint.parse().ok() == Some(control.checkpoint_lsn()));
        }
    }
    // Where the role may see it, the server's own word settles the matter.
    if let Ok(Some(own)) = session.query_value("show data_directory", &[]) {
        let own = std::fs::canonicalize(own).ok();
        same &= own.is_none() || own == std::fs::canonicalize(directory).ok();
    }
    ensure!(
        same,
        refused!("{} is not the data directory of the server that was connected to", directory.display())
            .with_hint("`show data_directory` names that.")
    );
    Ok(())
}
