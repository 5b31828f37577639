//! `restore --start`: starting the copy's server, and waiting until it is what it was meant to be.

use std::io::{Read, Seek, SeekFrom};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Child;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use fs_err::os::unix::fs::OpenOptionsExt;
use pgreel_base::{Error, ErrorKind};
use pgreel_client::{ConnInfo, Connection};
use pgreel_datadir::ClusterState;
use serde::Serialize;

use super::destination::Destination;
use super::settings::Home;
use super::{Action, Job};
use crate::scratch::Programs;
use crate::{debian, shell_text};

/// A standby that neither streams nor replays for this long is taken to be stuck.
const PATIENCE: Duration = Duration::from_secs(30);
const LOG_LINES_SHOWN: usize = 10;
const LOG_BYTES_READ: u64 = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ServerState {
    AcceptsWrites,
    Streams,
    /// A standby that has no primary to stream from, or that could not be asked.
    Recovers,
    Paused,
    /// As `--action shutdown` asks.
    Stopped,
}

#[derive(Debug, Serialize)]
pub struct Started {
    pub state: ServerState,
    pub pid: u32,
    /// The directory of its socket, or else the first address that it listens on.
    pub host: String,
    pub port: String,
    pub log: String,
}

/// How the copy's server is started.
#[derive(Clone, Debug, Serialize)]
pub struct Launch {
    /// For a person to type.
    pub start_command: String,
    /// How that person must spell `pg_ctl`.
    #[serde(skip)]
    pub pg_ctl: String,
    /// The main settings file, unless the server finds it by itself.
    #[serde(skip)]
    config_file: Option<PathBuf>,
}

impl Launch {
    pub(super) fn new(
        job: &Job,
        destination: &Destination,
        home: &Home,
        programs: Option<&Programs>,
    ) -> Result<Launch> {
        let last = destination.config_file().filter(|path| path.is_file()).map(Path::to_owned);
        let config_file = home.main.clone().or(last);
        let pg_ctl = programs.map_or("pg_ctl".into(), |programs| programs.typed("pg_ctl"));
        let directory = std::path::absolute(&job.request.placement.directory)?;
        let plain = format!("{pg_ctl} start -D {}", shell_text(&directory.to_string_lossy()));
        let major = job.backup.control.major();
        let start_command = match (home.debian_cluster(major), &config_file) {
            (Some(name), _) => debian::start_command(major, name),
            // `pg_ctl` gives its options to a shell.
            (None, Some(path)) => {
                let option = format!("-c config_file={}", shell_text(&path.to_string_lossy()));
                format!("{plain} -o {}", shell_text(&option))
            }
            (None, None) => plain,
        };
        Ok(Launch { start_command, pg_ctl, config_file })
    }
}

/// What `postmaster.pid` says once the server takes connections, or is as ready as a standby without queries gets.
struct LockFile {
    host: String,
    port: String,
    takes_queries: bool,
}

struct Server<'a> {
    process: Child,
    root: &'a Path,
    launch: &'a Launch,
    log: PathBuf,
}

pub(super) fn start(job: &Job, root: &Path, launch: &Launch, programs: &Programs) -> Result<Started> {
    // Backups leave this folder's contents out.
    let log = root.join("log/pgreel-start.log");
    super::destination::make_folder(&root.join("log"))?;
    let output = fs_err::File::options()
        .create(true)
        .write(true)
        .truncate(true)
        .mode(0o600)
        .open(&log)?
        .into_parts()
        .0;
    let mut postgres = programs.command("postgres");
    postgres.arg("-D").arg(root).current_dir(root);
    if let Some(path) = &launch.config_file {
        postgres.arg("-c").arg(["config_file=".as_ref(), path.as_os_str()].join(std::ffi::OsStr::new("")));
    }
    // In a group of its own, Ctrl-C does not reach it.
    postgres.stdout(output.try_clone()?).stderr(output).process_group(0);
    let mut server =
        Server { process: postgres.spawn().context("cannot start postgres")?, root, launch, log };

    let role = &job.request.role;
    let action =
        if job.has_target() { Some(role.action) } else { (!role.standby).then_some(Action::Promote) };
    let (state, place) = server.wait(action)?;
    let (host, port) = place.map(|place| (place.host, place.port)).unwrap_or_default();
    Ok(Started { state, pid: server.process.id(), host, port, log: server.log_file().display().to_string() })
}

impl Server<'_> {
    /// Without an action, it is a standby that goes on following.
    fn wait(&mut self, action: Option<Action>) -> Result<(ServerState, Option<LockFile>)> {
        let (mut session, mut progress) = (None, (None, Instant::now()));
        loop {
            if let Some(status) = self.process.try_wait()? {
                return match status.success() && action == Some(Action::Shutdown) {
                    true => Ok((ServerState::Stopped, None)),
                    false => Err(self.failure("the copy is restored, but its server did not start").into()),
                };
            }
            let state = match (self.lock_file(), action) {
                (None, _) | (_, Some(Action::Shutdown)) => None,
                (Some(place), Some(Action::Promote)) => {
                    let control = crate::datadir::read_control(self.root)?;
                    let is_primary =
                        control.is_some_and(|control| control.state() == ClusterState::InProduction);
                    (place.takes_queries && is_primary).then_some(ServerState::AcceptsWrites)
                }
                (Some(LockFile { takes_queries: false, .. }), _) => Some(ServerState::Recovers),
                (Some(place), _) => match session.take().map_or_else(|| place.connect(), Ok) {
                    Ok(open) => self.ask(session.insert(open), action.is_some(), &mut progress)?,
                    Err(error) => {
                        tracing::warn!(
                            "the server takes queries, but could not be asked how far it is: {error}"
                        );
                        Some(ServerState::Recovers)
                    }
                },
            };
            if let Some(state) = state {
                return Ok((state, self.lock_file()));
            }
            std::thread::sleep(Duration::from_millis(if session.is_some() { 50 } else { 5 }));
        }
    }

    /// `progress` is how far it had replayed, and since when.
    fn ask(
        &self,
        session: &mut Connection,
        is_to_pause: bool,
        progress: &mut (Option<String>, Instant),
    ) -> Result<Option<ServerState>> {
        let sql = "select pg_get_wal_replay_pause_state() = 'paused', current_setting('primary_conninfo') = '', \
                   exists (select from pg_stat_wal_receiver where status = 'streaming'), pg_last_wal_replay_lsn()";
        let rows = session.query(sql, &[]);
        let rows =
            rows.map_err(|_| self.failure("the copy is restored, but its server stopped answering"))?;
        let holds = |column: usize| rows[0][column].as_deref() == Some("t");
        if rows[0][3] != progress.0 {
            *progress = (rows[0][3].clone(), Instant::now());
        }
        Ok(match (is_to_pause, holds(1), holds(2)) {
            (true, ..) => holds(0).then_some(ServerState::Paused),
            (false, true, _) => Some(ServerState::Recovers),
            (false, false, true) => Some(ServerState::Streams),
            _ if progress.1.elapsed() < PATIENCE => None,
            _ => {
                let error = self.failure("the standby runs, but does not stream from its primary");
                return Err(error
                    .with_hint("it goes on trying. Check primary_conninfo, and the primary's pg_hba.conf.")
                    .into());
            }
        })
    }

    fn lock_file(&self) -> Option<LockFile> {
        let content = std::fs::read(self.root.join("postmaster.pid")).ok()?;
        let content = String::from_utf8_lossy(&content);
        let [pid, _, _, port, socket, address, _, status] =
            *content.lines().map(str::trim).collect::<Vec<_>>()
        else {
            return None;
        };
        let host = [socket, address]
            .into_iter()
            .find(|host| !host.is_empty() && *host != "*")
            .unwrap_or("localhost");
        (pid.parse() == Ok(self.process.id()) && matches!(status, "ready" | "standby")).then(|| LockFile {
            host: host.into(),
            port: port.into(),
            takes_queries: status == "ready",
        })
    }

    /// The one that the logging collector writes, if it runs.
    fn log_file(&self) -> PathBuf {
        let current = std::fs::read_to_string(self.root.join("current_logfiles")).unwrap_or_default();
        let named =
            current.lines().find_map(|line| line.split_once(' ')).map(|(_, path)| self.root.join(path));
        named.unwrap_or_else(|| self.log.clone())
    }

    fn failure(&self, message: &str) -> Error {
        let end_of = |path: &Path| -> std::io::Result<Vec<u8>> {
            let (mut file, mut bytes) = (std::fs::File::open(path)?, Vec::new());
            file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(LOG_BYTES_READ)))?;
            file.read_to_end(&mut bytes).map(|_| bytes)
        };
        let path = self.log_file();
        let log = end_of(&path).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let lines: Vec<&str> = log.lines().collect();
        let start = &self.launch.start_command;
        Error::new(ErrorKind::Failed, message)
            .with_detail(format!("{} ends with:", path.display()))
            .with_detail(lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..].join("\n"))
            .with_hint(format!(
                "mend the cause, and run `{start}`. What --set gave is in the copy's postgresql.auto.conf. If the port is taken, add `port = 5433` there."
            ))
    }
}

impl LockFile {
    /// As the user's own psql would, but to this server.
    fn connect(&self) -> pgreel_client::Result<Connection> {
        let to = |database: &str| {
            let variable = |name: &str| match name {
                "PGHOST" => Some(self.host.clone()),
                "PGPORT" => Some(self.port.clone()),
                "PGDATABASE" => Some(database.to_owned()),
                "PGHOSTADDR" | "PGSERVICE" | "PGTARGETSESSIONATTRS" => None,
                _ => std::env::var(name).ok(),
            };
            Connection::connect(&ConnInfo::resolve_with(None, variable)?)
        };
        to("postgres").or_else(|error| to("template1").map_err(|_| error))
    }
}
