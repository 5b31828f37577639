//! Small workloads that exist to put replay to the test.

mod concurrent;
mod databases;
mod segments;
mod transactions;

pub use concurrent::CONCURRENT;
pub use databases::DATABASES;
pub use segments::SEGMENTS;
pub use transactions::TRANSACTIONS;

use super::{LOGICAL, PAGES};
use crate::Workload;

pub const SEALS: Workload = Workload::script("seals", &[include_str!("seals.sql")]);

/// With the oracle's own wraparound, these write every kind of record that is replayed natively, in a few seconds each.
pub const REDO: &[Workload] = &[CONCURRENT, DATABASES, LOGICAL, PAGES, TRANSACTIONS];
