//! The stored format of pgreel, which `docs/format.md` describes.
//!
//! A [`Repository`] is a tree of objects in a directory or a bucket. It holds one [`Cluster`] per system
//! identifier, and everything else hangs off that: archived files with their summaries ([`wal`]), backups
//! ([`backup`]), small [`Note`]s and [`Lease`]s. Each of them is stored in the same envelope, which binds its
//! name, checks its content and, in an encrypted repository, hides it.
//!
//! Every call blocks. Callers hide latency with threads, and the repository lets only `jobs` of them compress or
//! decompress at a time, so that threads which wait cost neither a core nor a codec's buffers.

pub mod backup;
mod budget;
mod cluster;
mod compression;
mod frame;
mod holdings;
mod init;
mod keys;
mod lease;
pub mod loose;
mod marker;
pub mod notes;
mod object;
mod open;
mod parcel;
mod passphrase;
mod pool;
mod profile;
mod repository;
mod seal;
mod stash;
pub mod wal;

pub use cluster::{Cluster, Identity, SystemId};
pub use compression::Compression;
pub use holdings::{ObjectEntry, ObjectKind, Role};
pub use keys::{Credential, MasterKey};
pub use lease::{Hold, Holder, Lease, Work, release_leases_for_exit};
pub use notes::{Note, WalHold};
pub use profile::{Ancestry, ClusterName, ClusterRef, Profile};
pub use repository::{Options, Repository};
