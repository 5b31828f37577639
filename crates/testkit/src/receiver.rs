//! A running `pgreel receive`.

use std::fs::{self, File};
use std::process::ExitStatus;
use std::time::Duration;

use crate::process::{self, Background, Signal};
use crate::{Cluster, Pgreel, TempDir, scratch, wait_for, wait_until};

/// It is killed with SIGKILL on drop, and its log is printed if the test is panicking.
#[derive(Debug)]
pub struct Receiver {
    process: Background,
    dir: TempDir,
}

impl Receiver {
    /// Its application name, for `synchronous_standby_names`.
    pub const NAME: &str = "pgreel_receive";

    #[track_caller]
    pub fn start(pgreel: &Pgreel, args: &[&str]) -> Self {
        let dir = scratch();
        let log = File::create(dir.path().join("log")).expect("create the log");
        let mut command = pgreel.command();
        command.arg("receive").args(args).stdout(log.try_clone().expect("share the log")).stderr(log);
        Self { process: Background(command.spawn().expect("start the receiver")), dir }
    }

    /// Starts a synchronous receiver, and waits until it has all that `server` has flushed.
    #[track_caller]
    pub fn attach(pgreel: &Pgreel, server: &Cluster) -> Self {
        let mut receiver = Self::start(&pgreel.server(server), &["--synchronous"]);
        receiver.catch_up_with(server);
        receiver
    }

    /// Waits until it, and any other of its name, has confirmed all that `server` has flushed.
    #[track_caller]
    pub fn catch_up_with(&mut self, server: &Cluster) {
        let lsn = server.sql("select pg_current_wal_flush_lsn()");
        let name = Self::NAME;
        let query = format!(
            "select bool_and(flush_lsn >= '{lsn}') from pg_stat_replication where application_name = '{name}'"
        );
        wait_until("the receiver has caught up", || {
            assert!(self.status().is_none(), "the receiver has exited");
            server.sql(&query) == "t"
        });
    }

    pub fn pid(&self) -> u32 {
        self.process.0.id()
    }

    /// All that it has printed.
    pub fn log(&self) -> String {
        fs::read_to_string(self.dir.path().join("log")).unwrap_or_default()
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        wait_until(&format!("the receiver logs {text:?}"), || self.log().contains(text));
    }

    fn status(&mut self) -> Option<ExitStatus> {
        self.process.0.try_wait().expect("look at the receiver")
    }

    /// Waits until it exits with this code, and returns its log.
    #[track_caller]
    pub fn exits_with(mut self, code: i32) -> String {
        let status = wait_for("the receiver exits", Duration::from_secs(120), || self.status());
        assert_eq!(status.code(), Some(code));
        self.log()
    }

    /// Asks it to stop, which must succeed, and returns its log.
    #[track_caller]
    pub fn stop(self, signal: Signal) -> String {
        process::signal(self.pid(), signal);
        self.exits_with(0)
    }

    /// `kill -9`.
    #[track_caller]
    pub fn kill(mut self) {
        assert!(self.status().is_none(), "the receiver has exited");
        self.process.0.kill().expect("kill the receiver");
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- log of the receiver\n{}", self.log());
        }
    }
}
