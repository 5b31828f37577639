//! Looking inside WAL, in a repository or in a plain directory: `wal events`, `wal stats` and `wal dump`.

mod directory;
mod dump;
mod events;
mod extent;
mod kinds;
mod names;
mod outline;
mod reading;
mod recovery;
mod rows;
mod source;
mod stats;

pub use dump::{BlockReference, Filter, Line, dump};
pub use events::{Event, EventKind, Findings, MANY_ROWS, NamedTable, Query, events};
pub use extent::{Extent, Gap, OtherTimeline};
pub use pgreel_snapshot::catalog::Name;
pub use recovery::{Recovery, Verdict};
pub use source::{Bound, Source};
pub use stats::{Share, Stats, stats};
