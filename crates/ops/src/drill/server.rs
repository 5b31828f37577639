//! A PostgreSQL server on a restored copy, cut off from everything but a private socket.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use pgreel_base::refused;
use pgreel_wal::Major;
use rustix::process::{Pid, Signal, kill_process};

/// Nothing that the copy's own configuration says can outrank these.
const ISOLATION: [&str; 16] = [
    "listen_addresses=",
    "port=5432",
    "archive_mode=off",
    "max_worker_processes=0",
    "max_logical_replication_workers=0",
    "max_wal_senders=0",
    "autovacuum=off",
    "hot_standby=off",
    "ssl=off",
    "logging_collector=off",
    "log_destination=stderr",
    "huge_pages=off",
    "shared_buffers=256MB",
    "default_transaction_read_only=off",
    "statement_timeout=0",
    "unix_socket_group=",
];

/// PostgreSQL's programs, of the major that a cluster needs.
pub(super) struct Programs {
    directory: PathBuf,
    pub minor: u32,
}

impl Programs {
    pub(super) fn find(major: Major, chosen: Option<&Path>) -> Result<Programs> {
        let on_path: Vec<PathBuf> =
            std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect();
        let usual = [
            format!("/usr/lib/postgresql/{major}/bin"),
            format!("/usr/pgsql-{major}/bin"),
            "/usr/local/pgsql/bin".into(),
        ];
        let candidates = chosen.map_or_else(
            || on_path.into_iter().chain(usual.map(PathBuf::from)).collect(),
            |path| vec![path.to_owned()],
        );
        let probe = |directory: PathBuf| {
            // The other programs lie beside the real server, not beside a link to it.
            let directory = fs::canonicalize(directory.join("postgres")).ok()?.parent()?.to_owned();
            let output = Command::new(directory.join("postgres")).arg("--version").output().ok()?;
            let version = String::from_utf8(output.stdout).ok()?.split_whitespace().nth(2)?.to_owned();
            let mut numbers =
                version.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
            (numbers.next() == Some(u32::from(major)))
                .then(|| Programs { directory, minor: numbers.next().unwrap_or(0) })
        };
        let found = candidates.into_iter().find_map(probe);
        Ok(found.ok_or_else(|| {
            refused!("cannot find the server of PostgreSQL {major}")
                .with_hint("--bindir names the directory that holds `postgres`.")
        })?)
    }

    pub(super) fn command(&self, program: &str) -> Command {
        let mut command = Command::new(self.directory.join(program));
        // The user's variables describe the way to the production server.
        let is_libpq = |name: &OsStr| {
            name.to_str().is_some_and(|name| name.starts_with("PG") && !name.starts_with("PGREEL_"))
        };
        for (name, _) in std::env::vars_os().filter(|(name, _)| is_libpq(name)) {
            command.env_remove(name);
        }
        command.stdin(Stdio::null());
        command
    }
}

/// Stopped at once when dropped.
pub(super) struct Server {
    process: Child,
    data: PathBuf,
    log: PathBuf,
    /// Its path is short, as that of a socket must be.
    socket: tempfile::TempDir,
}

impl Server {
    /// Starts a server, and waits until it has recovered and promoted.
    pub(super) fn recover(programs: &Programs, data: &Path, cancelled: &AtomicBool) -> Result<Server> {
        let socket = tempfile::Builder::new()
            .prefix("pgreel-")
            .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700))
            .tempdir()?;
        let (log, rules) = (data.with_extension("log"), socket.path().join("pg_hba.conf"));
        fs::write(&rules, "local all all trust\n")?;
        let mut command = programs.command("postgres");
        command
            .arg("-D")
            .arg(data)
            .arg("-k")
            .arg(socket.path())
            .arg(format!("--hba_file={}", rules.display()));
        command.args(ISOLATION.map(|setting| format!("--{setting}")));
        let output = File::create(&log)?;
        let process =
            command.stdout(output.try_clone()?).stderr(output).spawn().context("cannot start postgres")?;

        let mut server = Server { process, data: data.to_owned(), log, socket };
        while !server.is_ready() {
            if server.process.try_wait()?.is_some() {
                bail!("PostgreSQL did not recover the copy. Its log ends with:{}", server.last_words());
            }
            ensure!(!cancelled.load(Relaxed), "interrupted");
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(server)
    }

    fn is_ready(&self) -> bool {
        let lock_file = fs::read(self.data.join("postmaster.pid")).unwrap_or_default();
        lock_file.split(|&byte| byte == b'\n').nth(7).is_some_and(|status| status.starts_with(b"ready"))
    }

    fn last_words(&self) -> String {
        let log = fs::read(&self.log).unwrap_or_default();
        let log = String::from_utf8_lossy(&log[log.len().saturating_sub(1 << 16)..]);
        let lines: Vec<&str> = log.lines().collect();
        lines[lines.len().saturating_sub(10)..].iter().flat_map(|line| ["\n  ", line]).collect()
    }

    pub(super) fn socket_directory(&self) -> &Path {
        self.socket.path()
    }

    /// Shuts down with a checkpoint, which writes every page.
    pub(super) fn stop(mut self) -> Result<()> {
        kill_process(Pid::from_child(&self.process), Signal::INT)?;
        ensure!(
            self.process.wait()?.success(),
            "PostgreSQL did not shut down cleanly. Its log ends with:{}",
            self.last_words()
        );
        Ok(())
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
