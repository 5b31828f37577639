//! What every layer of pgreel shares: one [`Error`], one way to work in [`parallel`], and a few helpers for files.
//!
//! Warnings have one channel, `tracing::warn!`. The binary prints them, and adds them to a result in JSON.

mod aligned;
mod error;
mod files;
pub mod parallel;
pub mod temporary;

pub use aligned::aligned;
pub use error::{Error, ErrorKind, Result, unless_lost};
pub use files::{if_there, read_text, sync_folder};

/// Is told how long work is getting on.
pub trait Progress: Sync {
    /// A new stage begins, of about `bytes` bytes.
    fn begin(&self, stage: &'static str, bytes: u64);
    fn advance(&self, bytes: u64);
}

/// For work that nobody watches.
impl Progress for () {
    fn begin(&self, _: &'static str, _: u64) {}
    fn advance(&self, _: u64) {}
}

/// A poisoned lock means that another thread is already reporting a panic.
pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the system provides random numbers");
    bytes
}
