//! The workloads that tests and benchmarks record.
//!
//! To add one, write a psql script (see [`Workload::script`]) or a Rust file beside this one, and list it
//! in [`ALL`]. Benchmark figures stay comparable only while the existing ones keep their SQL and sizes.

mod dropdb;
mod gigabyte;
mod narrow;
mod pages;
mod pgbench;
mod redo;
mod regress;
mod shop;
mod tenants;

pub use dropdb::DROPDB;
pub use gigabyte::{SHOPS, TOKENS};
pub use narrow::NARROW;
pub use pages::{LOGICAL, PAGES};
pub use pgbench::{LARGE, PGBENCH};
pub use redo::{CONCURRENT, DATABASES, REDO, SEALS, SEGMENTS, TRANSACTIONS};
pub use regress::REGRESS;
pub use shop::SHOP;
pub use tenants::TENANTS;

use crate::Workload;

pub const BULK: Workload = Workload::script("bulk", &[include_str!("bulk.sql")]);

pub const ALL: &[Workload] =
    &[BULK, DROPDB, LARGE, LOGICAL, NARROW, PAGES, PGBENCH, REGRESS, SHOP, SHOPS, TENANTS, TOKENS];

pub fn named(name: &str) -> Option<&'static Workload> {
    ALL.iter().chain(REDO).chain([&SEALS, &SEGMENTS]).find(|workload| workload.name == name)
}
