//! A throwaway server, and its life cycle.

mod backup;
mod builder;
mod checks;
mod sql;
mod wal;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

pub use builder::Builder;
pub(crate) use checks::{DATABASES, DIGEST};
pub use sql::Session;

use crate::process::{self, Signal};
use crate::{Postgres, Run, TempDir, wait_for, wait_until};

/// Recovery of a benchmark's corpus takes far longer than anything that a test waits for.
const RECOVERY_LIMIT: Duration = Duration::from_secs(900);

/// The modes of `pg_ctl stop`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shutdown {
    Smart,
    Fast,
    Immediate,
}

/// A data directory and, while it runs, its server. Dropping it stops the server, and prints the end of
/// its log if the test is panicking.
#[derive(Debug)]
pub struct Cluster {
    postgres: Postgres,
    data: PathBuf,
    port: u16,
    env: Vec<(String, String)>,
    /// Settings for the command line, which backups do not inherit.
    overrides: Vec<String>,
    /// A child rather than a daemon, so that a test runner that kills the test ends the server too.
    server: Option<Child>,
    dir: TempDir,
}

impl Cluster {
    pub fn builder(postgres: &Postgres) -> Builder {
        Builder::new(postgres)
    }

    pub fn postgres(&self) -> &Postgres {
        &self.postgres
    }

    pub fn data_dir(&self) -> &Path {
        &self.data
    }

    /// The cluster's scratch directory, which holds its socket and log. Tests may put more there.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// How the superuser connects, as a libpq connection string.
    pub fn conninfo(&self) -> String {
        format!("host='{}' port={} user=postgres dbname=postgres", self.dir().display(), self.port)
    }

    /// How the superuser connects, as `PG*` variables.
    pub fn client_env(&self) -> [(&'static str, String); 4] {
        [
            ("PGHOST", self.dir().display().to_string()),
            ("PGPORT", self.port.to_string()),
            ("PGUSER", "postgres".to_owned()),
            ("PGDATABASE", "postgres".to_owned()),
        ]
    }

    /// One of PostgreSQL's programs, pointed at this cluster.
    pub fn command(&self, program: &str) -> Command {
        let mut command = self.postgres.command(program);
        command.envs(self.client_env()).env("PGDATA", &self.data);
        command
    }

    /// Adds a line to `postgresql.conf`, for the next [`reload`](Self::reload) or start.
    #[track_caller]
    pub fn set(&self, name: &str, value: impl ToString) {
        builder::append_settings(&self.data, &builder::setting_line(name, &value.to_string()));
    }

    /// Passes a setting on the command line of later starts, where it beats every file.
    pub fn override_setting(&mut self, name: &str, value: impl ToString) {
        self.overrides.push(format!("--{name}={}", value.to_string()));
    }

    /// Sets a variable for later starts of the server.
    pub fn set_env(&mut self, name: impl Into<String>, value: impl Into<String>) {
        self.env.push((name.into(), value.into()));
    }

    /// Has the server read its configuration again, and waits until it has.
    #[track_caller]
    pub fn reload(&self) {
        let loaded = || self.sql("select pg_conf_load_time()");
        let before = loaded();
        process::signal(self.pid(), Signal::SIGHUP);
        wait_until("the configuration is reloaded", || loaded() != before);
    }

    /// The postmaster's process id.
    #[track_caller]
    pub fn pid(&self) -> u32 {
        self.server.as_ref().expect("the server is not running").id()
    }

    /// The running processes below the postmaster whose program is called `name`.
    pub fn processes_named(&self, name: &str) -> Vec<u32> {
        let mut pids = process::descendants(self.pid());
        pids.retain(|&pid| process::name(pid).is_some_and(|found| found == name));
        pids
    }

    pub fn is_running(&mut self) -> bool {
        if self.server.as_mut().is_some_and(|server| !matches!(server.try_wait(), Ok(None))) {
            self.server = None;
        }
        self.server.is_some()
    }

    /// Starts the server without waiting for it.
    #[track_caller]
    pub fn spawn(&mut self) {
        assert!(!self.is_running(), "the server is running already");
        let log = File::options().create(true).append(true).open(self.log_path()).expect("open the log");
        let mut server = self.postgres.command("postgres");
        server.arg("-D").arg(&self.data).arg("-k").arg(self.dir()).arg("-p").arg(self.port.to_string());
        server.args(&self.overrides).envs(self.env.iter().cloned());
        server.stdout(log.try_clone().expect("share the log")).stderr(log);
        self.server = Some(server.spawn().expect("start postgres"));
    }

    /// Starts the server and waits as `pg_ctl start` does: it may still be in recovery.
    #[track_caller]
    pub fn start(&mut self) {
        assert!(self.try_start(), "the server did not start");
    }

    /// Like [`start`](Self::start), but false if the server exits instead.
    #[must_use]
    pub fn try_start(&mut self) -> bool {
        self.spawn();
        self.wait_while_running("the server starts", |cluster| {
            matches!(cluster.status().as_deref(), Some("ready" | "standby"))
        })
    }

    /// Starts the server and waits until recovery has ended and it takes writes. Returns how long that took.
    #[track_caller]
    pub fn recover(&mut self) -> Duration {
        self.try_recover().expect("the server exited during recovery")
    }

    /// Like [`recover`](Self::recover), but `None` if the server exits instead.
    #[must_use]
    pub fn try_recover(&mut self) -> Option<Duration> {
        let (start, seen) = (Instant::now(), self.log().len());
        self.spawn();
        let ready =
            |cluster: &Self| cluster.log()[seen..].contains("database system is ready to accept connections");
        self.wait_while_running("recovery ends", ready).then(|| start.elapsed())
    }

    /// Whether `condition` came true before the server exited.
    fn wait_while_running(&mut self, what: &str, condition: impl Fn(&Self) -> bool) -> bool {
        wait_for(what, RECOVERY_LIMIT, || match self.is_running() {
            true => condition(self).then_some(true),
            false => Some(false),
        })
    }

    /// The state in `postmaster.pid`, unless the file is left from an earlier server.
    fn status(&self) -> Option<String> {
        let file = fs::read_to_string(self.data.join("postmaster.pid")).ok()?;
        let lines: Vec<_> = file.lines().collect();
        (lines.first()?.parse() == Ok(self.pid())).then_some(lines.get(7)?.trim().to_owned())
    }

    /// Waits until the server has exited by itself.
    #[track_caller]
    pub fn wait_for_exit(&mut self) {
        wait_until("the server exits", || !self.is_running());
    }

    /// A fast shutdown.
    #[track_caller]
    pub fn stop(&mut self) {
        self.shut_down(Shutdown::Fast);
    }

    #[track_caller]
    pub fn shut_down(&mut self, mode: Shutdown) {
        assert!(self.is_running(), "the server is not running");
        let signal = match mode {
            Shutdown::Smart => Signal::SIGTERM,
            Shutdown::Fast => Signal::SIGINT,
            Shutdown::Immediate => Signal::SIGQUIT,
        };
        process::signal(self.pid(), signal);
        self.wait_for_exit();
    }

    #[track_caller]
    pub fn restart(&mut self) {
        self.stop();
        self.start();
    }

    /// `kill -9` of the postmaster and every process below it.
    #[track_caller]
    pub fn kill(&mut self) {
        process::kill_tree(&mut self.server.take().expect("the server is not running"));
    }

    /// Promotes a standby and waits until it takes writes.
    #[track_caller]
    pub fn promote(&self) {
        self.command("pg_ctl").args(["promote", "--no-wait"]).succeed();
        self.wait_until("not pg_is_in_recovery()");
    }

    /// A running standby with default options; see [`Builder::standby_of`].
    #[track_caller]
    pub fn standby(&self) -> Self {
        Self::builder(&self.postgres).standby_of(self)
    }

    pub fn log_path(&self) -> PathBuf {
        self.dir().join("server.log")
    }

    /// All that the server has logged, over all its starts.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log_path()).unwrap_or_default()).into_owned()
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        wait_until(&format!("the server logs {text:?}"), || self.log().contains(text));
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(80)..].join("\n");
            eprintln!("--- log of PostgreSQL {} in {}\n{tail}", self.postgres, self.data.display());
        }
        if self.is_running() {
            // Unlike SIGKILL, this lets the postmaster free its shared memory. It kills children that linger.
            process::signal(self.pid(), Signal::SIGQUIT);
            let _ = self.server.take().map(|mut server| server.wait());
        }
    }
}
