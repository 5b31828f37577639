//! Patroni with an etcd of its own, on loopback.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::process::{self, Background, Signal};
use crate::{Postgres, Run, TempDir, command, free_port, scratch, tools, wait_until};

/// Stands for the node's data directory in the settings that [`Etcd::node`] is given.
pub const DATA_DIR: &str = "/var/lib/postgresql/18/main";

/// Where the nodes of any number of Patroni clusters meet.
pub struct Etcd {
    _server: Background,
    address: String,
    _dir: TempDir,
}

/// A running Patroni and its server. Dropping it ends both, and prints their log if the test is panicking.
pub struct Node {
    pub name: String,
    scope: String,
    postgres: Postgres,
    port: u16,
    env: Vec<(String, String)>,
    patroni: Option<Background>,
    dir: TempDir,
}

impl Etcd {
    pub fn start() -> Etcd {
        let (program, dir) = (tools::etcd().unwrap(), scratch());
        let address = format!("127.0.0.1:{}", free_port());
        let (clients, peers) = (format!("http://{address}"), format!("http://127.0.0.1:{}", free_port()));
        let mut server = command(program);
        server.arg("--data-dir").arg(dir.path().join("data"));
        server.args(["--listen-client-urls", &clients, "--advertise-client-urls", &clients]);
        server.args(["--listen-peer-urls", &peers, "--initial-advertise-peer-urls", &peers]);
        server.arg(format!("--initial-cluster=default={peers}"));
        let etcd = Etcd { _server: spawn(&mut server, &dir.path().join("log")), address, _dir: dir };
        wait_until("etcd answers", || etcd.ctl().args(["endpoint", "health"]).outcome().status.success());
        etcd
    }

    fn ctl(&self) -> Command {
        let mut etcdctl = command(tools::etcd().unwrap().with_file_name("etcdctl"));
        etcdctl.args(["--endpoints", &self.address]);
        etcdctl
    }

    /// Lets the lock of a dead leader run out now, which would take at least 20 seconds.
    pub fn end_lease_of(&self, leader: &Node) {
        self.ctl().args(["del", &format!("/service/{}/leader", leader.scope)]).succeed();
    }

    /// A node that is not started yet. Each of `settings` is YAML that outranks what came before.
    pub fn node(&self, postgres: &Postgres, scope: &str, name: &str, settings: &[&str]) -> Node {
        let (scope, name, postgres) = (scope.to_owned(), name.to_owned(), postgres.clone());
        let node =
            Node { name, scope, postgres, port: free_port(), env: Vec::new(), patroni: None, dir: scratch() };
        let folder = node.path("settings");
        fs::create_dir(&folder).expect("create the folder of settings");
        // JSON is YAML too.
        let own = self.settings_of(&node).to_string();
        let given = settings.iter().map(|text| text.replace(DATA_DIR, &node.data_dir().to_string_lossy()));
        for (index, text) in [own].into_iter().chain(given).enumerate() {
            fs::write(folder.join(format!("{index}.yml")), text).expect("write the settings");
        }
        node
    }

    fn settings_of(&self, node: &Node) -> Value {
        let (api, server) = (format!("127.0.0.1:{}", free_port()), format!("127.0.0.1:{}", node.port));
        let login = |name| json!({ "username": name, "password": "secret" });
        json!({
            "scope": node.scope,
            "name": node.name,
            "etcd3": { "host": self.address },
            "restapi": { "listen": api, "connect_address": api },
            "watchdog": { "mode": "off" },
            "bootstrap": {
                "dcs": { "loop_wait": 1, "ttl": 120, "retry_timeout": 50, "postgresql": { "use_pg_rewind": true } },
                "initdb": ["data-checksums", { "wal-segsize": "1" }, { "encoding": "UTF8" }, { "locale": "C" }],
            },
            "postgresql": {
                "listen": server,
                "connect_address": server,
                "data_dir": node.data_dir(),
                "bin_dir": node.postgres.bindir(),
                "pgpass": node.path("pgpass"),
                "authentication": { "superuser": login("postgres"), "replication": login("replicator") },
                "pg_hba": [
                    "local all all trust",
                    "local replication all trust",
                    "host all all 127.0.0.1/32 scram-sha-256",
                    "host replication all 127.0.0.1/32 scram-sha-256",
                ],
                "parameters": {
                    "unix_socket_directories": node.dir.path(),
                    "shared_buffers": "16MB",
                    "fsync": "off",
                    "wal_retrieve_retry_interval": "100ms",
                },
            },
        })
    }
}

fn spawn(command: &mut Command, log: &Path) -> Background {
    let log = File::options().create(true).append(true).open(log).expect("open the log");
    command.stdout(log.try_clone().expect("share the log")).stderr(log);
    Background(command.spawn().expect("start the program"))
}

impl Node {
    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn data_dir(&self) -> PathBuf {
        self.path("data")
    }

    /// Sets a variable for Patroni, and so for all that it runs.
    pub fn set_env(&mut self, name: impl Into<String>, value: impl Into<String>) {
        self.env.push((name.into(), value.into()));
    }

    /// How the superuser connects, as `PG*` variables.
    pub fn client_env(&self) -> [(&'static str, String); 3] {
        let host = self.dir.path().display().to_string();
        [("PGHOST", host), ("PGPORT", self.port.to_string()), ("PGUSER", "postgres".into())]
    }

    /// Starts Patroni without waiting for it.
    pub fn start(&mut self) {
        let mut patroni = command(tools::patroni().unwrap());
        patroni.arg(self.path("settings")).envs(self.env.iter().cloned());
        self.patroni = Some(spawn(&mut patroni, &self.path("log")));
    }

    pub fn has_exited(&mut self) -> bool {
        self.patroni.as_mut().is_none_or(|patroni| !matches!(patroni.0.try_wait(), Ok(None)))
    }

    /// Ends Patroni and its server as a crash would.
    pub fn crash(&mut self) {
        self.patroni = None;
        // Patroni detaches the postmaster.
        let lock_file = fs::read_to_string(self.data_dir().join("postmaster.pid")).unwrap_or_default();
        if let Some(pid) = lock_file.lines().next().and_then(|line| line.parse().ok()) {
            process::signal(pid, Signal::SIGQUIT);
            wait_until("the server exits", || !process::is_running(pid));
        }
    }

    /// Runs a command of `patronictl` on this node's cluster.
    #[track_caller]
    pub fn ctl(&self, action: &str, args: &[&str]) -> String {
        let mut patronictl = command(tools::patroni().unwrap().with_file_name("patronictl"));
        patronictl.arg("-c").arg(self.path("settings")).args([action, &self.scope]).args(args).succeed()
    }

    /// The rows of a script, or else psql's message.
    pub fn try_sql(&self, script: &str) -> Result<String, String> {
        let mut psql = self.postgres.command("psql");
        let outcome =
            psql.envs(self.client_env()).args(["-qAtX", "-v", "ON_ERROR_STOP=1"]).input(script).outcome();
        if outcome.status.success() { Ok(outcome.stdout.trim_end().to_owned()) } else { Err(outcome.stderr) }
    }

    #[track_caller]
    pub fn sql(&self, script: &str) -> String {
        self.try_sql(script).unwrap_or_else(|error| panic!("{error}in: {script}"))
    }

    /// Waits until the server is up and an SQL expression is true.
    #[track_caller]
    pub fn wait_until(&self, expression: &str) {
        let holds = || self.try_sql(&format!("select {expression}")).as_deref() == Ok("t");
        wait_until(&format!("{expression} on {}", self.name), holds);
    }

    /// What Patroni, its server and the commands of both have said.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.path("log")).unwrap_or_default()).into_owned()
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().filter(|line| !line.contains("no action")).collect();
            eprintln!(
                "--- log of node {}\n{}",
                self.name,
                lines[lines.len().saturating_sub(80)..].join("\n")
            );
        }
        self.crash();
    }
}
