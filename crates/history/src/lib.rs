//! A cluster's timelines, backups and WAL, and what they can reach. Every job judges by this one model.
//!
//! An [`Inventory`] is what the repository lists. A [`ClusterHistory`] arranges it: one [`TimelineWal`] for each
//! timeline, which reads the WAL that leads there as summaries or as records. On that stand two questions:
//!
//! - What can be recovered? [`Reach`] gives every window, from listings and notes.
//! - How is this target reached? A [`Plan`] names the backup and the record at which recovery stops.
//!
//! When the answer is no, an [`Obstacle`] or a [`BackupProblem`] says why.

mod backup_wal;
mod branches;
mod cluster;
mod inventory;
mod obstacle;
mod plan;
mod records;
pub mod seals;
mod time;
mod timeline;
mod walk;
mod windows;

pub use backup_wal::{BackupEnd, BackupWal, unarchived_ancestors, wait_for};
pub use branches::Rival;
pub use cluster::ClusterHistory;
pub use inventory::{Backups, Inventory};
pub use obstacle::{BackupProblem, Obstacle};
pub use plan::{AtGap, Checkpoint, FullXid, Goal, Plan, Stop, Survey, Target};
pub use records::{OwnedRecord, Scanned, Segments, WalPages, scan};
pub use time::{instant, postgres_time, span_at, wal_time};
pub use timeline::TimelineWal;
pub use walk::{Stretch, WalkEnd, Walker};
pub use windows::{DamagedSegment, Gap, Loss, Reach, TimelineStatus, Window};
