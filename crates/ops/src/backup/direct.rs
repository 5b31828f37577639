//! A backup of a running server whose files are read straight from its data directory.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use pgreel_base::{if_there, refused};
use pgreel_client::{ConnInfo, Connection, Position};
use pgreel_datadir::{BackupLabel, ControlFile};
use pgreel_history::BackupEnd;
use pgreel_repo::backup::BackupInfo;
use pgreel_wal::{FileName, Timeline};

use super::clock::ServerTime;
use super::intake::Intake;
use super::run::{Ending, Job, Run, version_number};
use super::settings::{self, Shown, ThroughServer};
use super::tree::Tree;
use super::{archiving, idle_primary};
use crate::outside::ThisHost;
use crate::{datadir, set_aside};

pub(super) fn backup(job: &Job, server: &ConnInfo, directory: &Path) -> Result<Option<BackupInfo>> {
    let mut session = Connection::connect(server)?;
    lift_time_limits(&mut session)?;
    let is_standby = session.parameter("in_hot_standby") == Some("on");
    if is_standby && job.options.if_primary {
        return Ok(None);
    }
    let before = read_control(directory)?;
    ensure_same_server(&mut session, directory)?;
    let server_version = session.parameter("server_version").and_then(version_number);

    let run = &job.begin(datadir::identity_of(&before))?;
    let sql =
        if is_standby { "select pg_last_wal_replay_lsn()" } else { "select pg_current_wal_flush_lsn()" };
    let lsn = session.query_value(sql, &[])?.unwrap_or_default().parse()?;
    let flushed = Position { lsn, timeline: Timeline(before.checkpoint().timeline.get()) };
    let setting = |name: &str| crate::session::setting(&mut session, name);
    let watch = archiving::check(run, is_standby, flushed, setting)?;

    let ((label, end, time), taken) = run.take(before.checksums_enabled(), watch, |intake| {
        let start = session.query_value("select pg_backup_start('pgreel', fast => true)", &[])?;
        intake.starts_at(start.unwrap_or_default().parse()?);
        let mut tree = Tree::scan(directory, before.layout(), &run.contents)?;
        tree.drop_unlogged();
        tree.read_into(intake, |path| {
            tree.open(path)?.map_or(Ok(()), |file| intake.file_on_disk(path, &file))
        })?;
        let stopped = stop(run, &mut session, directory, intake)?;
        take_settings(&mut session, directory, intake)?;
        Ok(stopped)
    })?;
    archiving::store_histories(run, end.lsn, end.timeline, |timeline| {
        Ok(if_there(fs_err::read(directory.join(format!("pg_wal/{}", FileName::History(timeline)))))?)
    })?;
    let end = BackupEnd::Reported(end.lsn, end.timeline);
    let info = run.finish(Ending { label, end, time: Some(time), server_version }, taken)?;
    set_aside::clear(&run.cluster, directory);
    Ok(Some(info))
}

fn take_settings(session: &mut Connection, directory: &Path, intake: &Intake) -> Result<()> {
    let sql = "select setting from pg_settings where name = $1";
    let shown = Shown::one_by_one(|name| session.query_value(sql, &[name]).ok().flatten());
    let Some(paths) = shown.paths(intake) else { return Ok(()) };
    // A server in a container has other paths than this process.
    if datadir::resolve(&paths.data_directory) == datadir::resolve(directory) {
        settings::take(intake, paths, &mut ThisHost)
    } else {
        settings::take(intake, paths, &mut ThroughServer::new(Ok(session)))
    }
}

/// They are meant for applications, and a backup's session waits for a checkpoint and then idles for hours.
fn lift_time_limits(session: &mut Connection) -> Result<()> {
    let newer = if session.major().has_transaction_timeout() { "set transaction_timeout = 0;" } else { "" };
    session.batch(&format!(
        "{newer} set statement_timeout = 0; set lock_timeout = 0; set idle_session_timeout = 0; \
         set idle_in_transaction_session_timeout = 0; set client_min_messages = warning"
    ))?;
    Ok(())
}

fn read_control(directory: &Path) -> Result<ControlFile> {
    Ok(datadir::read_control(directory)?.ok_or_else(|| {
        refused!("{} is not a data directory", directory.display())
            .with_hint("`show data_directory` names the server's.")
    })?)
}

/// Ends the backup on the server, and takes in the label and the control file.
fn stop(
    run: &Run,
    session: &mut Connection,
    directory: &Path,
    intake: &Intake,
) -> Result<(BackupLabel, Position, ServerTime)> {
    // Last, because on a standby it says how far replay must go to make up for all that was read before.
    let mut control = read_control(directory)?;
    let sql = "select lsn, labelfile, (extract(epoch from clock_timestamp()) * 1000000)::bigint \
               from pg_backup_stop(wait_for_archive => false)";
    let stopped = session.query(sql, &[])?;
    let Some([Some(end), Some(text), Some(now)]) = stopped.first().map(Vec::as_slice) else {
        bail!("pg_backup_stop returned no label");
    };
    let time = ServerTime::now_is(Timestamp::from_microsecond(now.parse()?)?);
    let label = BackupLabel::parse(text.as_bytes())?;
    let mut end = Position { lsn: end.parse()?, timeline: label.timeline };
    if label.from_standby {
        end = Position { lsn: control.min_recovery_point(), timeline: control.min_recovery_timeline() };
        idle_primary::move_end_back(run, &mut control, &mut end, |segment, len| {
            let mut wal = vec![0; len];
            fs_err::File::open(directory.join(format!("pg_wal/{}", run.cluster.name_of(segment))))?
                .read_exact(&mut wal)?;
            Ok(wal)
        })?;
    }
    intake.file(ControlFile::PATH.as_bytes(), control.to_bytes().as_slice())?;
    intake.file(BackupLabel::PATH.as_bytes(), text.as_bytes())?;
    Ok((label, end, time))
}

/// A standby or an old copy on the same host has the same system identifier, and its files would not fit the WAL.
fn ensure_same_server(session: &mut Connection, directory: &Path) -> Result<()> {
    let sql = "select system_identifier, floor(extract(epoch from pg_postmaster_start_time()))::bigint, \
               current_setting('port'), checkpoint_lsn from pg_control_system(), pg_control_checkpoint()";
    let lock_file = if_there(fs_err::read(directory.join("postmaster.pid")))?.unwrap_or_default();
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
