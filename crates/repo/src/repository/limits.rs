//! The same repository, for work that must keep to some memory or spare the store.

use std::fs::File;
use std::sync::Arc;

use super::{Repository, Shared};
use crate::budget::Budget;
use crate::frame;
use crate::pool::Pool;
use crate::stash::Stash;

/// What a job's buffers take at most once it has coded a frame of WAL. It keeps them.
const JOB_MEMORY: u64 = 6 * frame::MAX_LEN as u64;

#[derive(Clone)]
pub(crate) struct Limits {
    pub most_threads: usize,
    /// The archived files that are on their way to the store.
    pub sending: Budget,
}

impl Default for Limits {
    fn default() -> Limits {
        Limits { most_threads: usize::MAX, sending: Budget::new(u64::MAX) }
    }
}

impl Repository {
    /// With at most this many jobs, and this many threads that hold megabytes each.
    pub fn with_threads(&self, most: usize) -> Repository {
        let most_threads = most.clamp(1, self.0.limits.most_threads);
        self.varied(|shared| {
            shared.options.jobs = shared.options.jobs.min(most_threads);
            shared.limits.most_threads = most_threads;
        })
    }

    /// Archiving through it takes about this much memory at most, however many threads do it.
    pub fn archiving_within(&self, memory: u64) -> Repository {
        self.varied(|shared| {
            shared.options.jobs = shared.options.jobs.min((memory / 4 * 3 / JOB_MEMORY).max(1) as usize);
            shared.jobs = Arc::new(Pool::new(shared.options.jobs));
            shared.limits.sending = Budget::new(memory / 4);
        })
    }

    /// What it reads of maps and packs it keeps in this empty file and does not ask the store for again.
    pub fn stashing_in(&self, file: File) -> Repository {
        self.varied(|shared| shared.stash = Some(Arc::new(Stash::new(file))))
    }

    fn varied(&self, change: impl FnOnce(&mut Shared)) -> Repository {
        let mut shared = Shared::clone(&self.0);
        change(&mut shared);
        Repository(Arc::new(shared))
    }
}
