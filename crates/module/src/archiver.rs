//! Keeping a worker running, and knowing when to stop waiting for it.
//!
//! The postmaster waits for the archiver without limit. Once the last WAL is written it sends SIGUSR2, and the
//! archiver drains its backlog and exits. From that signal on, the worker may take as long as it likes while it
//! archives files, but only `pgreel.stall_timeout` without archiving one. What is left waits in `pg_wal` for the
//! next start.
//!
//! At any time, a worker that takes over `pgreel.worker_timeout` for one file is replaced.

use std::process::{Child, ExitStatus};
use std::time::{Duration, Instant};

use crate::worker::{Fault, Reply, Worker};
use crate::{os, postgres, settings};

/// How often to look around while waiting. A reply or a signal ends the wait at once.
const TICK: Duration = Duration::from_millis(100);

struct Failure {
    reason: String,
    hint: Option<&'static str>,
}

impl Failure {
    fn new(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), hint: None }
    }
}

pub struct Archiver {
    worker: Option<Worker>,
    /// Killed workers that have yet to exit.
    dying: Vec<Child>,
    /// Whether a shutdown was under way before we listened, so that its SIGUSR2 may have been missed.
    started_in_shutdown: bool,
    /// Since when the final round has gone without an archived file. It spans PostgreSQL's retries.
    stalled_since: Option<Instant>,
    /// How many times `pgreel.worker_timeout` the worker gets. It doubles with each that is killed for this, until one
    /// archives a file, so that a store which is only slow is not cut off for ever.
    patience: u32,
}

impl Archiver {
    pub fn new() -> Self {
        os::watch_sigusr2();
        // This line is no substitute for the signal: a smart shutdown sets it while sessions go on for hours.
        let lock_file = std::fs::read("postmaster.pid").unwrap_or_default();
        let status = lock_file.split(|&byte| byte == b'\n').nth(7);
        let started_in_shutdown = status.is_some_and(|status| status.starts_with(b"stopping"));
        Self { worker: None, dying: Vec::new(), started_in_shutdown, stalled_since: None, patience: 1 }
    }

    /// Returns true once the worker has made the file durable. Otherwise logs why not.
    pub fn archive(&mut self, name: &str, path: &str) -> bool {
        match self.try_archive(name, path) {
            Ok(()) => {
                self.stalled_since = None;
                self.patience = 1;
                true
            }
            Err(Failure { reason, hint }) => {
                postgres::warn(&format!("pgreel could not archive {name}: {reason}"), hint);
                false
            }
        }
    }

    fn try_archive(&mut self, name: &str, path: &str) -> Result<(), Failure> {
        let start = Instant::now();
        loop {
            if let Err(failure) = self.check_shutdown(start) {
                self.stop_worker();
                return Err(failure);
            }
            let limit = settings::worker_timeout().saturating_mul(self.patience);
            let worker = self.worker_for(path)?;
            match worker.request(path).and_then(|()| worker.reply(name, TICK)) {
                Ok(Some(Reply::Archived)) => return Ok(()),
                Ok(Some(Reply::Failed(message))) => return Err(Failure::new(message)),
                Ok(None) if worker.busy_for() >= limit => {
                    self.patience = self.patience.saturating_mul(2);
                    return Err(self.dismiss(Fault::Hung(limit)));
                }
                Ok(None) => postgres::absorb_barrier(),
                Err(fault) => return Err(self.dismiss(fault)),
            }
            // New settings may be the cure for a hang, and take effect only once we return. If they leave ours
            // as they are, PostgreSQL's retry finds the worker still at this file.
            if postgres::reload_requested() && start.elapsed() >= settings::stall_timeout() {
                return Err(Failure::new("the worker is still busy; pausing to reload the configuration"));
            }
        }
    }

    /// Fails if the server should wait no longer for a request that began at `start`.
    fn check_shutdown(&mut self, start: Instant) -> Result<(), Failure> {
        if !postgres::postmaster_is_alive() {
            return Err(Failure::new("the postmaster has died"));
        }
        let since = if os::sigusr2_seen() || postgres::termination_requested() {
            *self.stalled_since.get_or_insert_with(Instant::now)
        } else if self.started_in_shutdown {
            // This may be a long smart shutdown, so each attempt gets its own time.
            start
        } else {
            return Ok(());
        };
        let timeout = settings::stall_timeout();
        if since.elapsed() < timeout {
            return Ok(());
        }
        Err(Failure {
            reason: format!(
                "the server is shutting down, and the worker has archived nothing for {timeout:?}"
            ),
            hint: Some(
                "The file stays in pg_wal until the next start. pgreel.stall_timeout sets how long to wait.",
            ),
        })
    }

    fn worker_for(&mut self, path: &str) -> Result<&mut Worker, Failure> {
        let command_line = settings::command_line();
        if self.worker.as_mut().is_some_and(Worker::died_idle) {
            postgres::warn(
                &format!("pgreel is restarting its worker, which {}", ending(self.stop_worker())),
                None,
            );
        } else if self.worker.as_ref().is_some_and(|worker| !worker.suits(&command_line, path)) {
            self.stop_worker();
        }
        let worker = match self.worker.take() {
            Some(worker) => worker,
            None => Worker::start(&command_line).map_err(|error| Failure {
                reason: format!("could not start {}: {error}", command_line[0].display()),
                hint: Some("Set pgreel.executable to a pgreel binary that the server's user can run."),
            })?,
        };
        Ok(self.worker.insert(worker))
    }

    fn dismiss(&mut self, fault: Fault) -> Failure {
        let status = self.stop_worker();
        match fault {
            Fault::Gone => Failure {
                reason: format!("the worker {}", ending(status)),
                hint: Some("Anything that it said is above in this log. It will be restarted."),
            },
            Fault::Hung(limit) => Failure {
                reason: format!("the worker gave no answer for {limit:?}, and was killed"),
                hint: Some(
                    "Does the repository's disk or store respond? A new worker gets twice as long. pgreel.worker_timeout sets the limit.",
                ),
            },
            Fault::Garbled(reply) => Failure {
                reason: format!("the worker was killed for the garbled reply {reply:?}"),
                hint: Some(
                    "Check that pgreel.executable is pgreel, and that no wrapper writes to standard output.",
                ),
            },
        }
    }

    /// Ends the worker, if there is one, within a bounded time.
    pub fn stop_worker(&mut self) -> Option<ExitStatus> {
        self.dying.retain_mut(|child| matches!(child.try_wait(), Ok(None)));
        self.worker.take()?.stop().map_err(|child| self.dying.push(child)).ok()
    }
}

fn ending(status: Option<ExitStatus>) -> String {
    status.map_or_else(|| "closed its pipe".into(), |status| format!("ended with {status}"))
}
