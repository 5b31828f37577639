//! Proves native replay against PostgreSQL's: each [`Row`] records a workload, replays it both ways and compares.

mod archive;
mod check;
pub mod coverage;
pub mod pasts;
mod positions;
pub mod rows;
pub mod seals;
mod wraparound;

pub use archive::{Archive, Checkpoint};
pub use check::{HandOver, Report, check};
pub use rows::Row;
pub use wraparound::WRAPAROUND;
