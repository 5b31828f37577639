//! Replays WAL onto a base backup.

mod page;
