//! Archives complete tails and removes them, on a thread of its own, so that no commit waits for compression.

use std::io::{self, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, TryRecvError, bounded};
use pgreel_base::refused;
use pgreel_repo::Cluster;
use pgreel_repo::wal::{FileReader, StoredFile};
use pgreel_wal::{FileName, Segment};

use super::retry::{self, Backoff};
use crate::intake::{self, Edges, Source};

/// Streaming waits when this many tails do, so that they cannot fill the repository.
const BACKLOG: usize = 256;
/// How long a stop waits for the backlog. What is left is safe in its tails, and the next receiver archives it.
const GRACE: Duration = Duration::from_secs(5);
const NICENESS: i32 = 10;

pub(super) struct Finisher {
    queue: Sender<(Cluster, Segment)>,
    /// Yields the failure that ended the thread, and is closed when the thread ends.
    outcome: Receiver<anyhow::Error>,
    abandoned: Arc<AtomicBool>,
}

impl Finisher {
    pub(super) fn start() -> Finisher {
        let ((queue, tails), (failure, outcome)) = (bounded(BACKLOG), bounded(1));
        let abandoned = Arc::new(AtomicBool::new(false));
        let stop = abandoned.clone();
        thread::spawn(move || {
            // On Linux this is the priority of the calling thread alone.
            let _ = rustix::process::nice(NICENESS);
            if let Err(error) = work(&tails, &stop) {
                let _ = failure.send(error);
            }
        });
        Finisher { queue, outcome, abandoned }
    }

    /// Takes on a tail that is complete or superseded.
    pub(super) fn submit(&self, cluster: &Cluster, segment: Segment) {
        let _reported_by_check = self.queue.send((cluster.clone(), segment));
    }

    /// Fails if a segment cannot be archived, and trying again would not help.
    pub(super) fn check(&self) -> Result<()> {
        match self.outcome.try_recv() {
            Ok(error) => Err(error),
            Err(TryRecvError::Empty) => Ok(()),
            Err(TryRecvError::Disconnected) => bail!("archiving the streamed segments ended in a panic"),
        }
    }

    pub(super) fn finish(self) -> Result<()> {
        drop(self.queue);
        let outcome = self.outcome.recv_timeout(GRACE);
        self.abandoned.store(true, Relaxed);
        match outcome {
            Ok(error) => return Err(error),
            Err(RecvTimeoutError::Timeout) => {
                tracing::info!("some finished segments stay in their tails for now")
            }
            Err(RecvTimeoutError::Disconnected) => {}
        }
        Ok(())
    }
}

fn work(tails: &Receiver<(Cluster, Segment)>, stop: &AtomicBool) -> Result<()> {
    let mut edges = Edges::default();
    for (cluster, segment) in tails {
        let mut backoff = Backoff::default();
        while !stop.load(Relaxed) {
            match finish(&mut edges, &cluster, segment) {
                Ok(()) => break,
                Err(error) if retry::may_pass(&error, true) => backoff.pause_after(&error, stop),
                Err(error) => return Err(error),
            }
        }
    }
    Ok(())
}

fn finish(edges: &mut Edges, cluster: &Cluster, segment: Segment) -> Result<()> {
    let (name, tail) = (cluster.name_of(segment), cluster.open_tail(segment)?);
    let is_archived = cluster.has_durably(segment)?;
    if !is_archived && !tail.as_ref().is_some_and(|tail| tail.is_complete()) {
        cluster.repository().confirm_present()?;
        let fact = tail.and_then(|tail| tail.damage()).map_or("its tail was removed".into(), |damage| {
            format!("it has {} at {}", damage.problem, damage.lsn)
        });
        return Err(anyhow!(refused!("{name} was streamed, but cannot be read back: {fact}").with_hint(
            "check the repository's storage. A new receiver asks the server for the segment again."
        )));
    }
    let Some(tail) = tail else { return Ok(()) };
    let (listed, complete) = (tail.listed().clone(), tail.is_complete());
    let len = tail.end().0 - cluster.segment_size().start_of(segment.number).0;
    let tail = StoredFile::from(tail);
    // Beside the archive module, the segment is often there already. Comparing costs far less than compressing.
    if !(is_archived && is_beginning_of_archived(cluster, segment, &tail, len as usize)?) {
        if !complete {
            tracing::warn!("the tail of {name} is kept, since the archived segment does not begin with it");
            return Ok(());
        }
        // Nobody could repair with this copy by hand: it is in no pg_wal for long. The damaged one is kept.
        edges.acknowledge(intake::store(cluster.clone(), &Streamed { name, tail: &tail }, true)?)?;
    }
    // Credentials that may not delete leave every tail to `expire`, which needs no warning.
    if let Err(error) = cluster.delete_tail(&listed) {
        tracing::warn!("the tail of {name} is left for `pgreel expire`: {error}");
    }
    Ok(())
}

fn is_beginning_of_archived(
    cluster: &Cluster,
    segment: Segment,
    tail: &StoredFile,
    len: usize,
) -> Result<bool> {
    let compare = || {
        let mut archived = FileReader::new(cluster.open_segment(segment)?);
        let (mut left, mut same) = (len, true);
        tail.for_each_frame(|frame| {
            let part = &frame[..left.min(frame.len())];
            left -= part.len();
            same = same && archived.compare(part)?.is_none();
            Ok::<(), pgreel_base::Error>(())
        })?;
        Ok::<bool, pgreel_base::Error>(same)
    };
    match compare() {
        Err(error) if error.is_loss() => Ok(false),
        other => Ok(other?),
    }
}

struct Streamed<'a> {
    name: FileName,
    tail: &'a StoredFile,
}

impl Source for Streamed<'_> {
    fn name(&self) -> FileName {
        self.name
    }

    fn size(&self) -> u64 {
        self.tail.size()
    }

    fn open(&self) -> io::Result<impl Read> {
        Ok(FileReader::new(self.tail))
    }

    fn is_in_use(&self) -> bool {
        false
    }
}
