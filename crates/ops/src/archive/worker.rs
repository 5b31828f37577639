//! The long-lived process behind the archive module.
//!
//! PostgreSQL asks for one file at a time. The worker stores the segments that follow it meanwhile, as far as they are
//! marked ready, so that most requests find their answer waiting. It finds them by name: listing a backlog for each
//! file would take time that grows with the square of its length.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use pgreel_repo::{Options, Repository};
use pgreel_wal::{FileName, Segment, SegmentSize};

use super::{Archiver, Candidate, Edges, PushOptions, Pushed, open_for};
use crate::intake::Unacknowledged;

/// How often to make sure that the repository is still the one that was opened.
const RECHECK: Duration = Duration::from_secs(5);

type Answer = Result<Unacknowledged>;

pub struct Worker {
    options: Options,
    memory: u64,
    /// Dropped after any error, so that the next request starts afresh.
    session: Option<Session>,
}

struct Session {
    archiver: Arc<Archiver>,
    edges: Edges,
    checked: Instant,
    segment_size: Option<SegmentSize>,
    tasks: Sender<(PathBuf, Sender<Answer>)>,
    queued: Receiver<(PathBuf, Sender<Answer>)>,
    threads: Vec<std::thread::JoinHandle<()>>,
    /// Consecutive segments that are being stored ahead.
    ahead: VecDeque<(PathBuf, Receiver<Answer>)>,
}

impl Worker {
    /// It keeps to `memory`, unless one file alone takes more.
    pub fn new(options: Options, memory: u64) -> Worker {
        Worker { options, memory, session: None }
    }

    /// Returns once the file is durable in the repository.
    pub fn archive(&mut self, path: &Path) -> Result<Pushed> {
        let mut session = match self.session.take() {
            Some(session) => session,
            None => Session::new(&open_for(&self.options, path)?.archiving_within(self.memory)),
        };
        let pushed = session.archive(path)?;
        session.archiver.fill_gap_before(&Candidate::inspect(path)?)?;
        self.session = Some(session);
        Ok(pushed)
    }
}

impl Session {
    fn new(repository: &Repository) -> Session {
        let archiver = Arc::new(Archiver::new(repository, PushOptions::default(), None));
        // `ahead` bounds what is queued.
        let (tasks, queued) = unbounded();
        Session {
            archiver,
            edges: Edges::default(),
            checked: Instant::now(),
            segment_size: None,
            tasks,
            queued,
            threads: Vec::new(),
            ahead: VecDeque::new(),
        }
    }

    fn archive(&mut self, path: &Path) -> Result<Pushed> {
        if self.checked.elapsed() > RECHECK {
            self.archiver.repository().confirm_present()?;
            self.checked = Instant::now();
        }
        let answer = match self.ahead.pop_front_if(|(next, _)| next == path) {
            Some((_, answer)) => answer,
            None => {
                let file = Candidate::inspect(path)?;
                if !matches!(file.name, FileName::Segment(_)) {
                    return self.edges.acknowledge(self.archiver.store(&file)?);
                }
                self.segment_size = SegmentSize::new(file.len);
                self.ahead.clear();
                self.submit(path, file.len)
            }
        };
        self.look_ahead(path);
        self.edges.acknowledge(answer.recv().context("a thread of the worker died")??)
    }

    /// Queues the ready segments after those that are under way.
    fn look_ahead(&mut self, asked: &Path) {
        let Some(size) = self.segment_size else { return };
        while self.ahead.len() < self.archiver.threads(size.bytes()) * 4
            && let Some(next) = ready_successor(self.ahead.back().map_or(asked, |(last, _)| last), size)
        {
            let answer = self.submit(&next, size.bytes());
            self.ahead.push_back((next, answer));
        }
    }

    fn submit(&mut self, path: &Path, len: u64) -> Receiver<Answer> {
        if self.threads.len() < self.archiver.threads(len).min(self.ahead.len() + 2) {
            let (archiver, queued) = (self.archiver.clone(), self.queued.clone());
            self.threads.push(std::thread::spawn(move || {
                for (path, answer) in queued {
                    let _ = answer.send(Candidate::inspect(&path).and_then(|file| archiver.store(&file)));
                }
            }));
        }
        let (answer, answered) = bounded(1);
        let _ = self.tasks.send((path.to_owned(), answer));
        answered
    }
}

/// Waits for the files under way, so that a run of failures cannot pile up threads and their memory.
impl Drop for Session {
    fn drop(&mut self) {
        self.queued.try_iter().for_each(drop);
        self.tasks = unbounded().0;
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

fn ready_successor(path: &Path, size: SegmentSize) -> Option<PathBuf> {
    let FileName::Segment(name) = FileName::parse(path.file_name()?.to_str()?)? else { return None };
    let segment = name.segment(size)?;
    let next = Segment { number: segment.number + 1, ..segment }.name(size);
    path.with_file_name(format!("archive_status/{next}.ready"))
        .exists()
        .then(|| path.with_file_name(next.to_string()))
}
