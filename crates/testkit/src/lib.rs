//! Real servers for tests and benchmarks.
//!
//! [`tools`] finds or installs a [`Postgres`]. A [`Cluster`] is a throwaway server of that version, and
//! [`Pgreel`] runs the binary under test. A [`Corpus`] is a base backup with the WAL of a [`Workload`].
//! [`Minio`] and [`Azurite`] are object stores on loopback, and a [`FaultyProxy`] makes them misbehave.
//! A [`Miniature`] is a few tiny backups with their WAL, which [`faults`] stores under seeded faults.
//!
//! ```no_run
//! use pgreel_testkit::{Cluster, majors};
//!
//! for postgres in majors() {
//!     let cluster = Cluster::builder(&postgres).segment_size_mb(1).start();
//!     assert_eq!(cluster.sql("show wal_segment_size"), "1MB");
//! }
//! ```
//!
//! Helpers panic with the failed command's output; those whose failure a test may expect begin with `try_`.
//!
//! # Running as root
//!
//! PostgreSQL refuses root, so the first call that makes a file or starts a program turns the *whole
//! process* into `postgres` or `nobody`. Take directories from [`scratch`], and embed fixtures with
//! `include_bytes!`: the checkout may be unreadable afterwards. Tools cannot be installed after that
//! point either, which is why `cargo xtask test` installs them first.
//!
//! # Environment
//!
//! | Variable | Meaning |
//! |---|---|
//! | `PGREEL_TEST_TOOLS` | The cache of tools and corpora; see [`cache`]. |
//! | `PGREEL_TEST_MAJORS` | The majors to test, such as `15,18`. All by default. |
//! | `PGREEL_TEST_REGRESS` | A `src/test/regress` directory of PostgreSQL's source, instead of a download. |
//! | `CI` | If `true`, a missing major is a failure. |

mod cache;
mod cluster;
mod command;
mod corpus;
mod crashes;
pub mod faults;
mod files;
mod majors;
mod miniature;
mod opened;
pub mod patroni;
mod pgreel;
pub mod process;
mod receiver;
mod store;
pub mod tools;
mod user;
mod wait;
mod workload;
#[path = "../../../workloads/mod.rs"]
pub mod workloads;

pub use cache::{cache, scratch, stage};
pub use cluster::{Builder, Cluster, Session, Shutdown};
pub use command::{Outcome, Run, command};
pub use corpus::{Corpus, Options};
pub use crashes::{Crash, Crashes};
pub use files::{copy_tree, file_names, is_segment_name, tree_size};
pub use majors::{
    MAJOR_COUNT, all_majors, in_ci, major_upgrade, majors, minor_upgrade, newest, newest_minor, newest_with,
    newest_with_compression, oldest_minor, requested_majors, with_major,
};
pub use miniature::Miniature;
pub use opened::Opened;
pub use pgreel::Pgreel;
pub use receiver::Receiver;
pub use store::{Azurite, Fault, FaultyProxy, Gcs, Minio, Mock, Request, Sshd};
pub use tempfile::TempDir;
pub use tools::Postgres;
pub use user::drop_root;
pub use wait::{free_port, wait_for, wait_until};
pub use workload::{Recording, Workload};
