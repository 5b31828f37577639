//! `receive`: streams WAL through a slot, as a standby does.
//!
//! Each batch is added to its segment's tail, and confirmed once it is durable there. Another thread archives the
//! tails that are complete. Nothing is carried from one connection to the next: where to go on is worked out anew from
//! the slot and the repository, so that a reconnection, a restart and a crash all take the same path.

mod finisher;
mod resume;
mod retry;
mod sink;
mod stream;

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;

use anyhow::{Result, bail, ensure};
use pgreel_client::{ConnInfo, Replication};
use pgreel_repo::{Cluster, Identity, Repository, SystemId};
use pgreel_wal::{History, Lsn, Segment, Timeline};
use serde::Serialize;

use finisher::Finisher;
use resume::{Proof, Start};
use retry::{Backoff, TICK};
use sink::Sink;
use stream::Ended;

/// The SQLSTATE with which a server says that it no longer has a segment.
const UNDEFINED_FILE: &str = "58P01";
/// The one with which it refuses a physical slot that it has invalidated.
const INVALID_SLOT: &str = "55000";

#[derive(Clone, Debug)]
pub struct Options {
    pub slot: String,
    /// Makes each batch durable and confirms it at once, instead of about once a second.
    pub synchronous: bool,
    /// Refuses any other cluster.
    pub cluster: Option<SystemId>,
}

#[derive(Debug, Default, Serialize)]
pub struct Report {
    /// The last position that was confirmed to a server.
    pub flushed_lsn: Option<Lsn>,
    pub timeline: Option<Timeline>,
    pub received_bytes: u64,
}

/// Streams until `stop` is set. Fails only on what trying again cannot mend.
pub fn receive(
    repository: &Repository,
    server: &ConnInfo,
    options: &Options,
    stop: &AtomicBool,
) -> Result<Report> {
    let mut receiver = Receiver {
        repository,
        options,
        stop,
        finisher: Finisher::start(),
        gone: BTreeSet::new(),
        report: Report::default(),
    };
    let mut backoff = Backoff::default();
    while !stop.load(Relaxed) {
        receiver.finisher.check()?;
        let received = receiver.report.flushed_lsn;
        let outcome = receiver.session(server);
        if receiver.report.flushed_lsn != received {
            backoff = Backoff::default();
        }
        match outcome {
            Ok(()) => backoff.pause(stop),
            Err(error) if retry::may_pass(&error, receiver.report.flushed_lsn.is_some()) => {
                backoff.pause_after(&error, stop);
            }
            Err(error) => return Err(error),
        }
    }
    receiver.finisher.finish()?;
    Ok(receiver.report)
}

struct Receiver<'a> {
    repository: &'a Repository,
    options: &'a Options,
    stop: &'a AtomicBool,
    finisher: Finisher,
    /// Segments that the server was asked for and has removed.
    gone: BTreeSet<Segment>,
    report: Report,
}

impl Receiver<'_> {
    /// One connection, through any number of timelines.
    fn session(&mut self, server: &ConnInfo) -> Result<()> {
        let Some(mut replication) = self.connect(server)? else { return Ok(()) };
        loop {
            let (cluster, start) = self.prepare(&mut replication)?;
            let (timeline, lsn) =
                (start.segment.timeline, cluster.segment_size().start_of(start.segment.number));
            let mut stream = match replication.start_replication(Some(&self.options.slot), lsn, timeline) {
                // One that idle_replication_slot_timeout invalidated still shows a position, so only this tells.
                Err(error) if error.sqlstate() == Some(INVALID_SLOT) => {
                    tracing::warn!(
                        "the server has invalidated slot {}, so it is made anew",
                        self.options.slot
                    );
                    Replication::connect(server)?.drop_slot(&self.options.slot)?;
                    return Ok(());
                }
                started => started?,
            };
            tracing::info!(
                "streaming from {lsn} on timeline {timeline}, through slot {} as {:?}",
                self.options.slot,
                server.application_name()
            );
            let mut sink = Sink::new(&cluster, &start, &self.finisher);
            let ended = stream::follow(&mut stream, &mut sink, self.options.synchronous, self.stop);
            self.report.received_bytes += stream.received().0 - lsn.0;
            if let Some(flushed) = sink.flushed() {
                (self.report.flushed_lsn, self.report.timeline) = (Some(flushed), Some(timeline));
            }
            match ended {
                Ok(Ended::Timeline(next)) => {
                    tracing::info!("timeline {} begins at {}", next.timeline, next.lsn);
                }
                Ok(Ended::Shutdown) => {
                    tracing::info!("the server has shut down; waiting for it");
                    return Ok(());
                }
                Ok(Ended::Stopped) => return Ok(()),
                Err(error) if retry::sqlstate(&error) == Some(UNDEFINED_FILE) => {
                    let number = cluster.segment_size().number_of(stream.received());
                    self.gone.insert(Segment { timeline, number });
                    if matches!(start.proof, Proof::Overlap) && number == start.segment.number {
                        return Ok(());
                    }
                    tracing::warn!(
                        "the server no longer has {}, so the repository's WAL has a gap from there\n  \
                         hint: take a new backup now, unless `pgreel wal push` can fill the gap from another server.",
                        cluster.name_of(Segment { timeline, number })
                    );
                    return Ok(());
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Connects on another thread, since a host that does not answer must not delay a stop.
    fn connect(&self, server: &ConnInfo) -> Result<Option<Replication>> {
        let ((sender, outcome), server) = (mpsc::channel(), server.clone());
        thread::spawn(move || drop(sender.send(Replication::connect(&server))));
        while !self.stop.load(Relaxed) {
            match outcome.recv_timeout(TICK) {
                Ok(connected) => return Ok(Some(connected?)),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => bail!("the attempt to connect ended in a panic"),
            }
        }
        Ok(None)
    }

    fn prepare(&self, replication: &mut Replication) -> Result<(Cluster, Start)> {
        let system = replication.identify_system()?;
        let system_id = SystemId(system.system_id);
        if let Some(wanted) = self.options.cluster {
            ensure!(system_id == wanted, "the server is of cluster {system_id}, not of {wanted}");
        }
        let identity =
            Identity { system_id, major: replication.major(), segment_size: replication.segment_size()? };
        self.repository.confirm_present()?;
        let cluster = self.repository.admit(identity)?;
        let history = save_histories(replication, &cluster, system.timeline)?;
        let kept_from = self.open_slot(replication)?;
        let server = resume::Server { history, kept_from, flushed: system.flushed, gone: &self.gone };
        let start = resume::find_start(&cluster, &server, &self.finisher)?;
        Ok((cluster, start))
    }

    /// Makes sure that the slot exists, and gives the position from which it keeps WAL.
    fn open_slot(&self, replication: &mut Replication) -> Result<Option<Lsn>> {
        let name = &self.options.slot;
        match replication.read_slot(name)?.map(|slot| slot.restart) {
            Some(Some(restart)) => return Ok(Some(restart.lsn)),
            // It was made without reserving WAL, or has lost it to max_slot_wal_keep_size.
            Some(None) => {
                tracing::warn!("slot {name} keeps no WAL, so it is made anew");
                replication.drop_slot(name)?;
            }
            None => {}
        }
        if replication.create_slot(name)? {
            tracing::info!("created slot {name}");
            if replication.show("max_slot_wal_keep_size")? == "-1" {
                tracing::warn!(
                    "slot {name} keeps WAL without limit while this receiver is away, which can fill the server's disk\n  \
                     hint: set max_slot_wal_keep_size on the server."
                );
            }
        }
        Ok(replication.read_slot(name)?.and_then(|slot| slot.restart).map(|restart| restart.lsn))
    }
}

/// Archives the history files of the server's timeline and of its ancestors, and gives the former.
fn save_histories(replication: &mut Replication, cluster: &Cluster, timeline: Timeline) -> Result<History> {
    let archived = cluster.histories()?;
    if let Some(newer) = archived.last().filter(|&&newest| newest > timeline) {
        tracing::warn!(
            "the server is on timeline {timeline}, but the repository knows of timeline {newer}\n  \
             hint: is this a former primary? target_session_attrs=primary picks among several hosts."
        );
    }
    if timeline == Timeline(1) {
        return Ok(History::root(timeline));
    }
    let content = replication.timeline_history(timeline)?;
    crate::clusters::copy::ensure_whole(&content)?;
    let history = History::parse(timeline, &content)?;
    for (ancestor, _) in history.spans().filter(|(ancestor, _)| (2..timeline.0).contains(&ancestor.0)) {
        if !archived.contains(&ancestor) {
            match replication.timeline_history(ancestor) {
                Ok(content) => cluster.store_history(ancestor, &content)?,
                // A server needs only its own, and so does a restore.
                Err(error) if error.sqlstate() == Some(UNDEFINED_FILE) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }
    cluster.store_history(timeline, &content)?;
    Ok(history)
}
