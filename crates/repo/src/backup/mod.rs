//! Backups.
//!
//! Files are cut into [`Page`]s of 8 kB. Those that the backup before does not have go into packs, and a
//! [`Manifest`] says for every page of every file where it is and what it hashes to. So each backup is complete by
//! itself, whichever run wrote the packs that it points into. Small packs end up in [`Bundle`]s.

mod bundle;
mod listing;
mod manifest;
mod map;
mod pack;
mod pack_reader;
mod repack;
mod transfer;

pub use bundle::{Bundle, BundleId, LiftedPack, NewBundle};
pub use listing::{ListedPack, PackListing};
pub use manifest::{BackupId, BackupInfo, BackupKind, CorruptBlock, Entry, Manifest, Node};
pub use map::{Address, FileMap, MapId, Page, PageHash};
pub use pack::{PackId, PackWriter};
pub use pack_reader::{Fetched, OpenPack, Packs, StoredIn};
pub use repack::Slots;

/// The size of every page but a file's last. It is one page, so that a changed page never drags its neighbours into
/// an incremental backup, and an image in WAL replaces a page without a read.
pub const PAGE_SIZE: usize = pgreel_wal::PAGE_SIZE;
