//! How many threads suit a store.

use pgreel_store::Location;

use super::Repository;

impl Repository {
    pub fn jobs(&self) -> usize {
        self.0.options.jobs
    }

    /// Whether each request takes a round trip over a network.
    pub fn is_remote(&self) -> bool {
        is_remote(self.location())
    }

    /// How many threads keep the jobs busy when each request brings megabytes.
    pub fn transfers(&self) -> usize {
        self.threads(self.jobs() + 1, self.jobs() * 3 + 6).min(self.0.limits.most_threads)
    }

    /// How many threads keep the jobs busy with files of this length. Small ones spend their time waiting: for a round
    /// trip, or for a sync, which those that wait together share.
    pub fn transfers_of(&self, file_len: u64) -> usize {
        let most_per_job = self.threads(8, 16);
        let per_job = ((16 << 20) / file_len.max(1)).min(most_per_job as u64) as usize;
        self.transfers().max((self.jobs() * per_job).min(64))
    }

    /// How many threads to use for many small requests.
    pub fn lookups(&self) -> usize {
        self.threads(self.jobs().max(4), 48)
    }

    /// How many small requests a thread should make before it hands their results on. In a directory, one costs less
    /// than passing it between threads.
    pub fn lookups_per_turn(&self) -> usize {
        self.threads(32, 1)
    }

    /// Makes two requests, at the same time if that saves a round trip.
    pub fn both<A, B: Send>(&self, first: impl FnOnce() -> A, second: impl FnOnce() -> B + Send) -> (A, B) {
        both(self.location(), first, second)
    }

    /// Makes two writes at the same time, so that they wait for the disk or the network together.
    pub(crate) fn both_writes<A, B: Send>(
        &self,
        first: impl FnOnce() -> A,
        second: impl FnOnce() -> B + Send,
    ) -> (A, B) {
        if matches!(self.location(), Location::Memory) { (first(), second()) } else { at_once(first, second) }
    }

    /// A store in memory gets one thread, so that a simulation takes the same course each time.
    fn threads(&self, in_directory: usize, when_remote: usize) -> usize {
        match self.location() {
            Location::Memory => 1,
            Location::Directory(_) => in_directory,
            _ => when_remote,
        }
    }
}

fn is_remote(location: &Location) -> bool {
    !matches!(location, Location::Memory | Location::Directory(_))
}

pub(crate) fn both<A, B: Send>(
    location: &Location,
    first: impl FnOnce() -> A,
    second: impl FnOnce() -> B + Send,
) -> (A, B) {
    if is_remote(location) { at_once(first, second) } else { (first(), second()) }
}

fn at_once<A, B: Send>(first: impl FnOnce() -> A, second: impl FnOnce() -> B + Send) -> (A, B) {
    std::thread::scope(|scope| {
        let second = scope.spawn(second);
        (first(), second.join().expect("a request panicked"))
    })
}
