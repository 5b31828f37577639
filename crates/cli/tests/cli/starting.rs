//! `restore --start`.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};

use pgreel_testkit::{Cluster, Postgres, Run, newest, wait_until};
use serde_json::Value;

use crate::support::{Repo, files_under, mark};

/// A server that pgreel may have started, which is stopped when the test ends.
struct Copy<'a> {
    repo: &'a Repo,
    postgres: Postgres,
    directory: String,
}

impl<'a> Copy<'a> {
    fn new(repo: &'a Repo, original: &Cluster) -> Self {
        Copy { repo, postgres: original.postgres().clone(), directory: repo.fresh_directory() }
    }

    fn restore(&self, args: &[&str]) -> Command {
        let sockets = format!("unix_socket_directories={}", self.repo.scratch.path().display());
        let mut restore = self.repo.pgreel.env("PGUSER", "postgres").command();
        restore.args([
            "restore",
            &self.directory,
            "--start",
            "--set",
            "listen_addresses=",
            "--set",
            &sockets,
        ]);
        restore.arg("--bindir").arg(self.postgres.bindir()).args(args);
        restore
    }

    fn started(&self, args: &[&str]) -> Value {
        self.restore(args).arg("--json").outcome().success().json()["server"].clone()
    }

    fn sql(&self, port: &str, sql: &str) -> String {
        let mut psql = self.postgres.command("psql");
        psql.args(["-XAtq", "-U", "postgres", "-p", port, "-c", sql, "-h"])
            .arg(self.repo.scratch.path())
            .succeed()
    }

    fn marks(&self, port: &str) -> String {
        self.sql(port, "select string_agg(n::text, ',' order by n) from mark")
    }
}

impl Drop for Copy<'_> {
    fn drop(&mut self) {
        if Path::new(&self.directory).join("postmaster.pid").exists() {
            self.postgres
                .command("pg_ctl")
                .args(["stop", "-m", "immediate", "-D", &self.directory])
                .outcome();
        }
    }
}

fn original(repo: &Repo) -> (Cluster, String) {
    let server = repo.archiving(&newest()).start();
    repo.backup(&server, &[]);
    let target = mark(&server, 1);
    mark(&server, 2);
    server.archive_now();
    (server, target)
}

#[test]
fn it_returns_when_the_server_is_what_it_was_meant_to_be() {
    let repo = Repo::new();
    let (server, target) = original(&repo);

    let sealed = Copy::new(&repo, &server);
    let said = sealed.restore(&["--xid", &target, "--set", "port=5433"]).outcome().success();
    said.stdout_has("takes writes").stdout_has(&format!("psql -h {} -p 5433", repo.scratch.path().display()));
    assert_eq!(sealed.sql("5433", "insert into mark values (9); select sum(n) from mark"), "10");

    let recovered = Copy::new(&repo, &server);
    assert_eq!(recovered.started(&["--replay", "postgres", "--set", "port=5434"])["state"], "accepts_writes");
    assert_eq!(recovered.sql("5434", "insert into mark values (9); select sum(n) from mark"), "12");

    let paused = Copy::new(&repo, &server);
    assert_eq!(
        paused.started(&["--xid", &target, "--action", "pause", "--set", "port=5435"])["state"],
        "paused"
    );
    assert_eq!(paused.sql("5435", "select pg_get_wal_replay_pause_state(), sum(n) from mark"), "paused|1");

    let standby = Copy::new(&repo, &server);
    assert_eq!(
        standby.started(&["--standby", "-d", &server.conninfo(), "--set", "port=5436"])["state"],
        "streams"
    );
    assert_eq!(standby.sql("5436", "select status from pg_stat_wal_receiver"), "streaming");

    let stopped = Copy::new(&repo, &server);
    assert_eq!(
        stopped.started(&["--xid", &target, "--action", "shutdown", "--set", "port=5437"])["state"],
        "stopped"
    );

    let clashing = Copy::new(&repo, &server);
    let failed = clashing.restore(&["--set", "port=5433"]).outcome().code(1);
    failed.stderr_has("its server did not start").stderr_has(".s.PGSQL.5433.lock").stderr_has("pg_ctl start");
}

#[test]
fn a_replacement_is_not_started_beside_its_original() {
    let repo = Repo::new();
    let (mut server, _) = original(&repo);
    repo.pgreel.server(&server).run(["setup", "--no-module", "--replace"]).success();
    let copy = Copy::new(&repo, &server);
    copy.restore(&["--archive"]).outcome().code(1).stderr_has("the original still runs");
    assert!(!Path::new(&copy.directory).exists());
    server.stop();
    assert_eq!(copy.started(&["--archive"])["state"], "accepts_writes");
}

/// Runs `meanwhile` after the restore has made its plan. A full socket holds up the first line that it logs.
fn restore_around(copy: &Copy, args: &[&str], meanwhile: impl FnOnce()) -> Value {
    let (mut ours, mut theirs) = UnixStream::pair().unwrap();
    theirs.set_nonblocking(true).unwrap();
    while theirs.write(b"\n").is_ok() {}
    theirs.set_nonblocking(false).unwrap();
    let before = files_under(&copy.repo.root()).into_iter().filter(|path| is_hold(path)).count();
    let mut restore = copy.restore(args);
    restore.arg("--json").stdout(Stdio::piped()).stderr(std::os::fd::OwnedFd::from(theirs));
    let process = restore.spawn().unwrap();
    drop(restore);
    wait_until("it holds its WAL", || {
        files_under(&copy.repo.root()).into_iter().filter(|path| is_hold(path)).count() > before
    });
    meanwhile();
    let mut log = String::new();
    ours.read_to_string(&mut log).unwrap();
    let output = process.wait_with_output().unwrap();
    assert!(output.status.success(), "{}", log.trim());
    serde_json::from_slice(&output.stdout).unwrap()
}

fn is_hold(path: &Path) -> bool {
    path.parent().unwrap().ends_with(<pgreel_repo::notes::WalHold as pgreel_repo::Note>::FOLDER)
}

#[test]
fn without_a_target_it_takes_what_was_archived_while_it_ran() {
    let repo = Repo::new();
    let (mut server, _) = original(&repo);
    let grown = Copy::new(&repo, &server);
    let report = restore_around(&grown, &["--set", "port=5433"], || {
        mark(&server, 3);
        server.switch_timeline();
        mark(&server, 4);
        server.archive_now();
    });
    assert_eq!((grown.marks("5433"), report["sealed_timeline"].as_u64()), ("1,2,3,4".into(), Some(3)));

    // A tablespace was not planned for, so that needs a new plan.
    let (old, new) = (repo.path("old"), repo.path("new"));
    std::fs::create_dir(&old).unwrap();
    server.sql(format!("create tablespace first location '{old}'"));
    server.archive_now();
    let replanned = Copy::new(&repo, &server);
    restore_around(&replanned, &["--set", "port=5434", "--tablespace-map", &format!("{old}={new}")], || {
        server.sql("drop tablespace first");
        server.sql(format!(
            "create tablespace second location '{old}'; alter table mark set tablespace second"
        ));
        mark(&server, 5);
        server.archive_now();
    });
    assert_eq!(replanned.marks("5434"), "1,2,3,4,5");
}
