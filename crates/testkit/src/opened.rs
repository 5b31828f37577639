//! A running `pgreel open --serve`.

use std::fs::{self, File};
use std::io::BufReader;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};

use serde_json::Value;

use crate::cluster::{DATABASES, DIGEST};
use crate::process::{self, Background, Signal};
use crate::{Pgreel, Postgres, Run, TempDir, scratch};

/// It is killed on drop, with its server.
#[derive(Debug)]
pub struct Opened {
    process: Background,
    postgres: Postgres,
    /// What it printed.
    pub report: Value,
    dir: TempDir,
}

impl Opened {
    #[track_caller]
    pub fn start(pgreel: &Pgreel, postgres: &Postgres, args: &[&str]) -> Opened {
        let (dir, mut command) = (scratch(), pgreel.command());
        let log = dir.path().join("log");
        command.args(["--json", "open", "--serve"]).args(args).env("PGREEL_BINDIR", postgres.bindir());
        command.stdout(Stdio::piped()).stderr(File::create(&log).expect("create the log"));
        let mut process = Background(command.spawn().expect("start pgreel"));
        let output = BufReader::new(process.0.stdout.take().expect("the output is a pipe"));
        let report = serde_json::Deserializer::from_reader(output).into_iter::<Value>().next();
        match report.and_then(Result::ok).filter(|report| report["variables"].is_object()) {
            Some(report) => Opened { process, postgres: postgres.clone(), report, dir },
            None => {
                panic!("`open {}` failed:\n{}", args.join(" "), fs::read_to_string(log).unwrap_or_default())
            }
        }
    }

    pub fn pid(&self) -> u32 {
        self.process.0.id()
    }

    pub fn socket_directory(&self) -> &Path {
        Path::new(self.report["variables"]["PGHOST"].as_str().expect("it names its socket"))
    }

    /// What pgreel has written to stderr.
    pub fn log(&self) -> String {
        fs::read_to_string(self.dir.path().join("log")).expect("read the log")
    }

    /// One of PostgreSQL's programs, pointed at the server.
    pub fn command(&self, program: &str) -> Command {
        let (mut command, variables) = (self.postgres.command(program), self.report["variables"].as_object());
        command.envs(
            variables.into_iter().flatten().map(|(name, value)| (name, value.as_str().unwrap_or_default())),
        );
        command
    }

    /// `psql` with bare output, stopping at the first error.
    pub fn psql(&self) -> Command {
        let mut psql = self.command("psql");
        psql.args(["-qAtX", "-v", "ON_ERROR_STOP=1"]);
        psql
    }

    #[track_caller]
    pub fn sql(&self, script: &str) -> String {
        let outcome = self.psql().input(script).outcome();
        assert!(outcome.status.success(), "{outcome}--- pgreel\n{}", self.log());
        outcome.stdout.trim_end_matches('\n').to_owned()
    }

    /// As [`Cluster::digest`](crate::Cluster::digest).
    #[track_caller]
    pub fn digest(&self) -> String {
        let of = |database| self.psql().env("PGDATABASE", database).input(DIGEST).outcome().success().stdout;
        self.sql(DATABASES).lines().map(of).collect()
    }

    pub fn wait(&mut self) -> ExitStatus {
        self.process.0.wait().expect("wait for pgreel")
    }

    /// Ends it as a service manager would. It must not have warned.
    #[track_caller]
    pub fn close(mut self) {
        process::signal(self.pid(), Signal::SIGTERM);
        assert_eq!(self.wait().signal(), Some(Signal::SIGTERM as i32), "{}", self.log());
        assert!(
            !self.log().contains("a page cannot be read") && !self.log().contains("index"),
            "{}",
            self.log()
        );
    }
}
