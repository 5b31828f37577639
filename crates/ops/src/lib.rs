//! The jobs that pgreel does, one module each.
//!
//! Nothing here prints. A job returns a report, tells a [`Progress`] how far it is, and logs through `tracing`. An
//! error's text is a fact, then indented lines of detail and a hint.
//!
//! The jobs share a view of the archive: an [`Inventory`] says what is in it, and a [`Route`] reads the WAL that leads
//! to one timeline, as summaries or as records.

pub mod archive;
pub mod backup;
pub mod check;
pub mod drill;
pub mod expire;
pub mod fetch;
pub mod inspect;
pub mod merge;
pub mod notes;
pub mod receive;
pub mod restore;
pub mod setup;
pub mod status;
pub mod verify;

mod clusters;
mod coverage;
mod datadir;
mod holdings;
mod inventory;
mod parallel;
mod route;
mod text;

pub use clusters::choose_cluster;
pub use inventory::Inventory;
pub use route::Route;
pub use text::{instant, shell_text};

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
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Whether the cause is an object that is missing or damaged.
fn is_loss(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(pgreel_repo::Error::is_loss)
}
