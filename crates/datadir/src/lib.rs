//! The formats of a PostgreSQL data directory, for versions 15 to 19. Nothing here does I/O.
//!
//! A relation is stored in files named by [`RelationPath`] and made of [`page`]s. [`ControlFile`] says which
//! cluster the directory belongs to and where recovery starts. In a base backup, [`BackupLabel`] overrides that
//! starting point and the [`tablespace_map`] stands in for the links in `pg_tblspc`.

mod control;
mod encoding;
mod label;
pub mod page;
mod path;
mod proven;
mod release;
pub mod tablespace_map;

pub use control::{ClusterState, ControlError, ControlFile};
pub use encoding::Encoding;
pub use label::{BackupLabel, LabelError};
pub use path::{Layout, RelationPath};
pub use proven::{PROVEN, ProvenMinors};
pub use release::Release;
pub use tablespace_map::Tablespace;

/// Bytes in a page of a relation or an SLRU. Clusters built with another size are refused.
pub const PAGE_SIZE: usize = 8192;

/// Pages in each file of a relation fork but the last.
pub const SEGMENT_PAGES: u32 = 131_072;
