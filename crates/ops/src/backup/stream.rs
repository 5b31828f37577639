//! A backup that the server sends over a replication connection.

use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use pgreel_base::refused;
use pgreel_client::{BaseBackup, ConnInfo, Connection, Event, Position, Replication};
use pgreel_datadir::{BackupLabel, ControlFile};
use pgreel_history::BackupEnd;
use pgreel_repo::backup::{BackupInfo, Node};
use pgreel_repo::{Identity, SystemId};
use pgreel_wal::{Major, Segment};

use super::clock::ServerTime;
use super::intake::Intake;
use super::run::{Ending, Job, Run, version_number};
use super::settings::{self, Paths, Shown, ThroughServer};
use super::{archiving, contents, idle_primary, links};
use crate::outside::ThisHost;
use crate::{datadir, set_aside};

/// The longest target that a tar header holds.
const LONGEST_LINK: usize = 99;
/// Of a label or a control file.
const LARGEST_START_FILE: u64 = 1 << 20;
const DIRECT_HINT: &str = "`pgreel backup --pgdata DIR` on the server's host reads the files directly";
const INSUFFICIENT_PRIVILEGE: &str = "42501";
const PROGRAM_LIMIT_EXCEEDED: &str = "54000";

/// The two files that are understood before they are stored.
#[derive(Default)]
struct StartFiles {
    /// With the time at which the server wrote it.
    label: Option<(BackupLabel, ServerTime)>,
    control: Option<Vec<u8>>,
}

struct Received {
    label: BackupLabel,
    end: Position,
    time: ServerTime,
    /// The server's data directory, if this process can read it.
    local_directory: Option<PathBuf>,
}

pub(super) fn backup(job: &Job, server: &ConnInfo) -> Result<Option<BackupInfo>> {
    // The session idles while packs are read back. Only its warnings tell which files the server skips.
    let mut server = server.clone();
    server.add_server_options("-c idle_session_timeout=0 -c client_min_messages=warning")?;
    let mut session = Replication::connect(&server)?;
    let is_standby = session.is_standby();
    if is_standby && job.options.if_primary {
        return Ok(None);
    }
    let system = session.identify_system()?;
    let identity = Identity {
        system_id: SystemId(system.system_id),
        major: session.major(),
        segment_size: session.segment_size()?,
    };
    let server_version = version_number(&session.show("server_version")?);
    let has_checksums = session.show("data_checksums")? == "on";

    let run = &job.begin(identity)?;
    let flushed = Position { lsn: system.flushed, timeline: system.timeline };
    let watch = archiving::check(run, is_standby, flushed, |name| Ok(session.show(name)?))?;
    let (Received { label, end, time, local_directory }, taken) =
        run.take(has_checksums, watch, |intake| receive(run, &server, &mut session, intake).map_err(advise))?;
    archiving::store_histories(run, end.lsn, end.timeline, |timeline| {
        match session.timeline_history(timeline) {
            Err(error) if timeline != end.timeline && error.sqlstate().is_some() => Ok(None),
            content => Ok(Some(content?)),
        }
    })?;
    drop(session);
    let end = BackupEnd::Reported(end.lsn, end.timeline);
    let info = run.finish(Ending { label, end, time: Some(time), server_version }, taken)?;
    local_directory.inspect(|directory| set_aside::clear(&run.cluster, directory));
    Ok(Some(info))
}

fn receive(run: &Run, server: &ConnInfo, session: &mut Replication, intake: &Intake) -> Result<Received> {
    let mut backup = session.base_backup("pgreel")?;
    intake.starts_at(backup.start_position().lsn);
    ensure_tablespaces_can_be_sent(&backup, run.cluster.identity().major)?;
    // The server has been through all files once, to add up their sizes.
    skipped_files(&backup, intake)?;
    intake.expect(backup.tablespaces().iter().map(|tablespace| tablespace.size).sum());

    let mut start_files = StartFiles::default();
    while let Some(archive) = backup.next_archive()? {
        let tablespace = archive.tablespace();
        let prefix = tablespace.oid.map_or(String::new(), |oid| format!("pg_tblspc/{oid}"));
        match &tablespace.location {
            Some(location) if location.is_absolute() => {
                let location = location.as_os_str().as_bytes().to_vec();
                intake.node(prefix.as_bytes(), Node::Tablespace { location });
            }
            Some(_) => intake.node(prefix.as_bytes(), Node::Directory),
            None => {}
        }
        unpack(archive, prefix.as_bytes(), intake, &mut start_files)?;
    }
    let skipped = skipped_files(&backup, intake)?;
    let mut end = backup.finish()?;

    let (label, written) = start_files.label.context("the server sent no backup_label")?;
    let time = written.now_from_whole_second();
    let control = start_files.control.context("the server sent no pg_control")?;
    let mut control = ControlFile::parse(&control).map_err(|error| {
        refused!("the server sent a control file that could not be restored: {error}")
            .with_hint("run the backup again: a server can send this file while it is rewriting it.")
    })?;
    // Asked for by name, a setting that the role may not see is an error in the server's log. But all of them cannot be
    // had if one is in another encoding.
    let shown = match session.show_all() {
        Err(error) if error.sqlstate().is_some() => Shown::one_by_one(|name| session.show(name).ok()),
        all => Shown(all?.into_iter().collect()),
    };
    let local_directory =
        shown.data_directory().filter(|it| is_the_servers(it, &control)).map(Path::to_owned);
    if !skipped.is_empty() {
        match &local_directory {
            Some(root) => skipped.iter().try_for_each(|path| links::take(intake, root, path.as_bytes()))?,
            None => tracing::warn!(
                "the backup lacks {}, since the server sends no links; {DIRECT_HINT}, and keeps linked settings",
                skipped.join(", ")
            ),
        }
    }
    match shown.paths(intake) {
        Some(paths) if local_directory.is_some() => settings::take(intake, paths, &mut ThisHost)?,
        Some(paths) => take_settings_from_afar(server, session, paths, intake)?,
        None => {}
    }
    if label.from_standby {
        idle_primary::move_end_back(run, &mut control, &mut end, |segment, len| {
            read_wal(run, server, segment, len)
        })?;
    }
    intake.file(ControlFile::PATH.as_bytes(), control.to_bytes().as_slice())?;
    Ok(Received { label, end, time, local_directory })
}

/// A replication connection cannot read a file, so this takes a second one.
fn take_settings_from_afar(
    server: &ConnInfo,
    first: &mut Replication,
    paths: Paths,
    intake: &Intake,
) -> Result<()> {
    let mut connect = || {
        ensure!(first.show("is_superuser")? == "on", settings::OUT_OF_REACH);
        Ok(Connection::connect(server)?)
    };
    let mut session = connect().map_err(|error| crate::describe(&error).message().to_owned());
    settings::take(intake, paths, &mut ThroughServer::new(session.as_mut().map_err(|reason| reason.clone())))
}

fn ensure_tablespaces_can_be_sent(backup: &BaseBackup, major: Major) -> Result<()> {
    let mut locations = backup.tablespaces().iter().filter_map(|tablespace| tablespace.location.as_ref());
    if !major.maps_tablespaces_safely()
        && let Some(long) = locations.find(|location| location.as_os_str().len() > LONGEST_LINK)
    {
        bail!(
            refused!(
                "PostgreSQL 15 cannot send the tablespace {}, whose path has over {LONGEST_LINK} bytes",
                long.display()
            )
            .with_hint(format!("{DIRECT_HINT}."))
        );
    }
    Ok(())
}

/// Takes in the members of a tar archive.
fn unpack(archive: impl Read, prefix: &[u8], intake: &Intake, start_files: &mut StartFiles) -> Result<()> {
    for member in tar::Archive::new(archive).entries()? {
        let mut member = member?;
        let name = member.path_bytes().into_owned();
        let parts = [prefix].into_iter().chain(name.split(|&byte| byte == b'/'));
        let path = parts.filter(|part| !matches!(*part, b"" | b".")).collect::<Vec<_>>().join(&b'/');
        match member.header().entry_type() {
            tar::EntryType::Regular if path == BackupLabel::PATH.as_bytes() => {
                // The server makes this member up, and dates it by its clock.
                let written = Timestamp::from_second(member.header().mtime()?.try_into()?)?;
                let content = read_start_file(&mut member)?;
                start_files.label = Some((BackupLabel::parse(&content)?, ServerTime::now_is(written)));
                intake.file(&path, content.as_slice())?;
            }
            tar::EntryType::Regular if path == ControlFile::PATH.as_bytes() => {
                start_files.control = Some(read_start_file(&mut member)?);
            }
            kind if intake.contents().leaves_out(&path, kind.is_dir()) => {}
            // The tablespace has an archive of its own, or is so new that the WAL creates it.
            tar::EntryType::Symlink if path.starts_with(b"pg_tblspc/") => {}
            tar::EntryType::Directory => intake.node(&path, Node::Directory),
            tar::EntryType::Regular => intake.file(&path, member)?,
            other => {
                bail!("the server sent {} as a {other:?}, which a backup cannot hold", path.escape_ascii())
            }
        }
    }
    Ok(())
}

fn read_start_file(member: impl Read) -> io::Result<Vec<u8>> {
    let mut content = Vec::new();
    member.take(LARGEST_START_FILE).read_to_end(&mut content)?;
    Ok(content)
}

/// The links and other special files that the server has passed over so far. Fails if one of them is data.
fn skipped_files(backup: &BaseBackup, intake: &Intake) -> Result<Vec<String>> {
    let mut skipped = Vec::new();
    // The protocol has no field for the path. In every language, the warning has it between some kind of quotes.
    let quoted = backup.warnings().flat_map(|warning| warning.split(['"', '«', '»', '“', '”', '„']));
    for path in quoted.map(str::trim).filter(|part| part.starts_with("./") || part.starts_with('/')) {
        let (is_in_tablespace, path) = (path.starts_with('/'), path.trim_start_matches("./"));
        if !is_in_tablespace
            && (intake.contents().leaves_out(path.as_bytes(), false) || contents::is_emptied(path.as_bytes()))
        {
            continue;
        }
        if is_in_tablespace || contents::is_data(path.as_bytes()) {
            bail!(
                refused!("{path} is a link, which the server does not follow, so the backup would lack data")
                    .with_hint(format!("{DIRECT_HINT}, and follows it."))
            );
        }
        skipped.push(path.to_owned());
    }
    Ok(skipped)
}

/// Whether this process can read the very data directory that the server has sent. A standby or a copy may have its path.
fn is_the_servers(directory: &Path, sent: &ControlFile) -> bool {
    matches!(datadir::read_control(directory), Ok(Some(control)) if control == *sent)
}

/// The first `len` bytes of one of the server's segments.
fn read_wal(run: &Run, server: &ConnInfo, segment: Segment, len: usize) -> Result<Vec<u8>> {
    let mut session = Replication::connect(server)?;
    let start = run.cluster.segment_size().start_of(segment.number);
    let mut stream = session.start_replication(None, start, segment.timeline)?;
    let mut wal = Vec::new();
    while wal.len() < len {
        match stream.next(Duration::from_secs(5))? {
            Event::Wal { data, .. } => wal.extend_from_slice(data),
            Event::Keepalive { .. } => {}
            _ => bail!("the server stopped sending"),
        }
    }
    wal.truncate(len);
    Ok(wal)
}

/// The server gives up at a file that it may not read or whose name is too long, however little that file matters.
fn advise(error: anyhow::Error) -> anyhow::Error {
    let of_server = error.chain().find_map(|cause| {
        let inner = cause.downcast_ref::<io::Error>().and_then(io::Error::get_ref);
        inner.and_then(|inner| inner.downcast_ref()).or(cause.downcast_ref::<pgreel_client::Error>())
    });
    match of_server {
        Some(cause) if matches!(cause.sqlstate(), Some(INSUFFICIENT_PRIVILEGE | PROGRAM_LIMIT_EXCEEDED)) => {
            refused!("the server cannot send its files: {}", cause.message())
                .with_hint(format!("{DIRECT_HINT}. It passes over lost+found, and whatever --exclude names."))
                .into()
        }
        _ => error,
    }
}
