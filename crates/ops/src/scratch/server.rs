//! Starting and stopping the server, and why it stopped by itself.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::Duration;

use anyhow::{Context, Result};
use pgreel_base::{Error, ErrorKind};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

use super::{Place, Programs};

/// Nothing that the copy's own configuration says can outrank these.
const SETTINGS: &[&str] = &[
    // It reaches nothing, and nothing reaches it.
    "listen_addresses=",
    "port=5432",
    "unix_socket_group=",
    "unix_socket_permissions=0700",
    "ssl=off",
    "archive_mode=off",
    "archive_cleanup_command=",
    "primary_conninfo=",
    "synchronous_standby_names=",
    "max_wal_senders=0",
    // It changes no page by itself.
    "max_worker_processes=0",
    "max_logical_replication_workers=0",
    "autovacuum=off",
    "hot_standby=off",
    // It stops at damage.
    "ignore_invalid_pages=off",
    "restart_after_crash=off",
    // It fits a smaller host than the original's.
    "huge_pages=off",
    "shared_buffers=256MB",
    "min_dynamic_shared_memory=0",
    // Its log can be read here.
    "logging_collector=off",
    "log_destination=stderr",
    "log_line_prefix=[%e] ",
    "log_min_messages=warning",
    "lc_messages=C",
];

const LOG_LINES_SHOWN: usize = 10;
const LOG_BYTES_READ: u64 = 1 << 16;

/// Stopped at once when dropped.
pub(crate) struct Server {
    process: Child,
    pub(super) setup: Setup,
}

#[derive(Clone)]
pub(super) struct Setup {
    pub programs: Programs,
    pub data: PathBuf,
    pub socket: PathBuf,
}

impl Server {
    /// Starts a server with some more `settings`, and waits until it has recovered and promoted.
    ///
    /// If it does not, the error's kind tells why. `Damaged` means that PostgreSQL found fault with the copy's files.
    /// An outage of the store is told from a fault only if the `restore_command` runs with `--json`.
    pub(crate) fn recover(
        programs: &Programs,
        place: &Place,
        data: &Path,
        settings: &[(&str, &str)],
    ) -> Result<Server> {
        Server::start(programs, place, data, settings, |_| {})
    }

    /// Likewise, but `prepare` has the last word on the command. A hot standby is ready once it takes queries.
    pub(crate) fn start(
        programs: &Programs,
        place: &Place,
        data: &Path,
        settings: &[(&str, &str)],
        prepare: impl FnOnce(&mut Command),
    ) -> Result<Server> {
        Setup { programs: programs.clone(), data: data.to_owned(), socket: place.socket.clone() }
            .start(settings, prepare)
    }

    pub(crate) fn id(&self) -> u32 {
        self.process.id()
    }

    pub(super) fn is_running(&self) -> bool {
        let only_look = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        matches!(waitid(WaitId::Pid(Pid::from_child(&self.process)), only_look), Ok(None))
    }

    /// Has it read its settings files again, which it does before it takes another connection.
    pub(crate) fn reload(&self) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.process), Signal::HUP)?)
    }

    /// Shuts down with a checkpoint, which writes every page.
    pub(crate) fn stop(mut self) -> Result<()> {
        kill_process(Pid::from_child(&self.process), Signal::INT)?;
        match self.process.wait()?.success() {
            true => Ok(()),
            false => Err(self.setup.failure("PostgreSQL did not shut down cleanly").into()),
        }
    }

    fn is_ready(&self) -> bool {
        const STATUS_LINE: usize = 7;
        let lock_file = fs::read(self.setup.data.join("postmaster.pid")).unwrap_or_default();
        lock_file
            .split(|&byte| byte == b'\n')
            .nth(STATUS_LINE)
            .is_some_and(|status| status.starts_with(b"ready"))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Ok(None) = self.process.try_wait() {
            let _ = kill_process(Pid::from_child(&self.process), Signal::QUIT);
            let _ = self.process.wait();
        }
    }
}

impl Setup {
    pub(super) fn start(
        self,
        settings: &[(&str, &str)],
        prepare: impl FnOnce(&mut Command),
    ) -> Result<Server> {
        let mut command = self.command(&[])?;
        command.args(settings.iter().map(|(name, value)| format!("--{name}={value}")));
        command.stdout(File::create(self.output())?);
        prepare(&mut command);
        let mut server = Server { process: command.spawn().context("cannot start postgres")?, setup: self };
        while !server.is_ready() {
            if server.process.try_wait()?.is_some() {
                return Err(server.setup.failure("PostgreSQL did not recover the copy").into());
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(server)
    }

    /// `postgres`, with `mode` as its first arguments.
    pub(super) fn command(&self, mode: &[&str]) -> Result<Command> {
        let (rules, names) = (self.socket.join("pg_hba.conf"), self.socket.join("pg_ident.conf"));
        fs::write(&rules, "local all all trust\n")?;
        fs::write(&names, "")?;
        let mut command = self.programs.command("postgres");
        command.args(mode).arg("-D").arg(&self.data).current_dir(&self.data);
        for (name, path) in [
            ("--data_directory=", &self.data),
            ("--unix_socket_directories=", &self.socket),
            ("--external_pid_file=", &self.socket.join("pid")),
            ("--hba_file=", &rules),
            ("--ident_file=", &names),
        ] {
            command.arg([name.as_ref(), path.as_os_str()].join(std::ffi::OsStr::new("")));
        }
        command.args(SETTINGS.iter().map(|setting| format!("--{setting}")));
        command.args(self.programs.major.has_user_namespaces().then_some("--db_user_namespace=off"));
        command.args(self.programs.major.can_summarize_wal().then_some("--summarize_wal=off"));
        command.stderr(File::create(self.log())?);
        Ok(command)
    }

    fn log(&self) -> PathBuf {
        self.data.with_extension("log")
    }

    /// The server prints nothing itself, so this holds what its `restore_command` printed.
    fn output(&self) -> PathBuf {
        self.data.with_extension("json")
    }

    /// Why the server has exited.
    pub(super) fn failure(&self, message: &str) -> Error {
        let log = self.end_of_log().unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let lines: Vec<&str> = log.lines().collect();
        let kind = self.failure_of_fetch().or_else(|| lines.iter().find_map(|line| kind_of(line)));
        Error::new(kind.unwrap_or(ErrorKind::Failed), message)
            .with_detail("Its log ends with:")
            .with_detail(lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..].join("\n"))
    }

    fn end_of_log(&self) -> std::io::Result<Vec<u8>> {
        let (mut file, mut bytes) = (File::open(self.log())?, Vec::new());
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(LOG_BYTES_READ)))?;
        file.read_to_end(&mut bytes).map(|_| bytes)
    }

    /// `Unavailable` if `wal fetch` met an outage, and `Failed` if it failed otherwise.
    fn failure_of_fetch(&self) -> Option<ErrorKind> {
        let output = fs::read(self.output()).ok()?;
        let results = serde_json::Deserializer::from_slice(&output).into_iter::<serde_json::Value>();
        let kind = results.map_while(Result::ok).find_map(|result| result.pointer("/error/kind").cloned())?;
        let passing = [ErrorKind::Unavailable, ErrorKind::NoRepository, ErrorKind::Full];
        Some(
            passing
                .into_iter()
                .find(|passing| serde_json::json!(passing) == kind)
                .unwrap_or(ErrorKind::Failed),
        )
    }
}

/// What a line of the log says of the cause of an exit, by its SQLSTATE and severity.
fn kind_of(line: &str) -> Option<ErrorKind> {
    let (state, rest) = line.strip_prefix('[')?.split_once("] ")?;
    match (state, rest.split_once(':')?.0) {
        // Insufficient resources, and an error of the disk.
        (_, "FATAL" | "PANIC") if state.starts_with("53") || state == "58030" => Some(ErrorKind::Unavailable),
        // Corrupt data or a corrupt index, and a record that does not fit its page.
        ("XX001" | "XX002", "FATAL" | "PANIC") | ("XX000", "PANIC") => Some(ErrorKind::Damaged),
        (_, "FATAL" | "PANIC") => Some(ErrorKind::Failed),
        _ => None,
    }
}
