//! Looking inside WAL, in a repository or in a plain directory: `wal events`, `wal stats` and `wal dump`.

mod catalog;
mod dump;
mod events;
mod kinds;
mod scan;
mod source;
mod spans;
mod stats;

pub use catalog::Name;
pub use dump::{BlockReference, Filter, Line, dump};
pub use events::{Event, EventKind, Query, events};
pub use source::{Bound, Source};
pub use stats::{Share, Stats, stats};
