//! The stored format of pgreel, which `docs/format.md` describes.
//!
//! A [`Repository`] is a tree of objects in a directory or a bucket. It holds one [`Cluster`] per system
//! identifier, and everything else hangs off that: archived files with their summaries ([`wal`]), backups
//! ([`backup`]), small [`Note`]s and [`Lease`]s. Each of them is stored in the same envelope, which binds its
//! name, checks its content and, in an encrypted repository, hides it.
//!
//! Every call blocks. Callers hide latency with threads, and the repository lets only `jobs` of them compress or
//! decompress at a time, so that threads which wait cost neither a core nor a codec's buffers.

mod aligned;
pub mod backup;
mod cluster;
mod error;
mod frame;
mod holdings;
mod keys;
mod lease;
pub mod loose;
mod note;
mod object;
mod pool;
mod repository;
mod seal;
mod store;
pub mod wal;

pub use aligned::aligned;
pub use cluster::{Cluster, Identity, SystemId};
pub use error::{Error, Result};
pub use holdings::{Held, Kind, Role};
pub use keys::{Credential, MasterKey};
pub use lease::{Holder, Lease, Work};
pub use note::Note;
pub use repository::{Compression, Options, Repository};
pub use store::{Listed, Location, StoreOptions};

/// The version of the stored format that this release writes, and the newest that it reads.
pub const FORMAT_VERSION: u16 = 1;

fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the system provides random numbers");
    bytes
}

/// A poisoned lock means that another thread is already reporting a panic, and no lock here guards a
/// half-made change.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
