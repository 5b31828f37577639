//! Passes batches from the scanner to the executor, and shares the memory budget between them.

use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::{Scope, ScopedJoinHandle};

use crate::batch::Batch;
use crate::execute::{Executor, WORKER_MEMORY};
use crate::{Options, RedoError, Statistics, Storage};

const SMALLEST_BATCH: usize = 256 << 10;
/// A few segments.
const SMALL_BATCH: usize = 48 << 20;

pub(crate) struct Pipeline<'scope> {
    /// The memory that one batch may take.
    pub budget: usize,
    /// What that may grow to.
    most: usize,
    mode: Mode<'scope>,
}

enum Mode<'scope> {
    Inline(Box<Executor<'scope>>),
    /// One batch is executed while the next is filled. There is never a third.
    Background {
        batches: SyncSender<Batch>,
        spent: Receiver<Result<usize, RedoError>>,
        busy: bool,
        thread: ScopedJoinHandle<'scope, Statistics>,
    },
}

impl<'scope> Pipeline<'scope> {
    pub fn start(scope: &'scope Scope<'scope, '_>, storage: &'scope dyn Storage, options: &Options) -> Self {
        let workers = options.jobs.min(options.memory / 2 / WORKER_MEMORY).max(1);
        let batches_at_once = if options.jobs > 1 { 2 } else { 1 };
        let budget = options.memory.saturating_sub(workers * WORKER_MEMORY) / batches_at_once;
        let budget = budget.max(SMALLEST_BATCH);

        let mut executor = Executor::new(storage, &options.control, workers);
        if options.jobs <= 1 {
            return Self { budget, most: budget, mode: Mode::Inline(Box::new(executor)) };
        }
        let ((batches, inbox), (outbox, spent)) = (sync_channel(0), sync_channel(1));
        let thread = scope.spawn(move || {
            for batch in inbox {
                // If the scanner has failed, no one is left to tell.
                let _ = outbox.send(executor.run(batch));
            }
            executor.statistics()
        });
        Self { budget, most: budget, mode: Mode::Background { batches, spent, busy: false, thread } }
    }

    /// Takes no more memory than proves useful. On a virtual machine, memory that was never used can cost more than the replay.
    pub fn start_small(&mut self) {
        self.budget = self.most.min(SMALL_BATCH);
    }

    /// A larger batch pays off where pages are read again and again, each time for a few changes.
    fn adapt(&mut self, bytes_read: usize) {
        if bytes_read > self.budget {
            self.budget = self.most.min(2 * self.budget);
        }
    }

    /// Has `batch` executed after all earlier ones.
    pub fn submit(&mut self, batch: Batch) -> Result<(), RedoError> {
        self.wait()?;
        match &mut self.mode {
            Mode::Inline(executor) => executor.run(batch).map(|read| self.adapt(read)),
            Mode::Background { batches, busy, .. } => {
                batches.send(batch).expect("the executor has panicked");
                *busy = true;
                Ok(())
            }
        }
    }

    pub fn finish(mut self) -> Result<Statistics, RedoError> {
        self.wait()?;
        Ok(match self.mode {
            Mode::Inline(executor) => executor.statistics(),
            Mode::Background { batches, thread, .. } => {
                drop(batches);
                thread.join().expect("the executor has panicked")
            }
        })
    }

    /// Returns when all batches are executed.
    pub fn wait(&mut self) -> Result<(), RedoError> {
        match &mut self.mode {
            Mode::Background { spent, busy: busy @ true, .. } => {
                *busy = false;
                spent.recv().expect("the executor has panicked").map(|read| self.adapt(read))
            }
            _ => Ok(()),
        }
    }
}
