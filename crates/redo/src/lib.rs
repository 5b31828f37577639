//! Replays PostgreSQL's write-ahead log onto a base backup, in parallel and without a server.
//!
//! [`replay`] lends a [`Replay`], which applies records from the backup's start to a [`Storage`]. It ends in one of two
//! ways. [`Replay::seal`] stops at any record, and leaves a cluster that needs no recovery. [`Replay::hand_over`] stops
//! at a checkpoint's redo pointer, and lets PostgreSQL replay the rest. [`compare`] checks either against PostgreSQL.
//!
//! The threads that decode WAL also `sort` its changes by page, in `frames`. One thread, the `scanner`, takes those in
//! order. It keeps transaction `state` itself, and files each group of changes in a `batch`, where a later truncation
//! or drop cancels it. When memory is full, workers `execute` the batch while the scanner fills the next: each takes a
//! run of pages, reads those that no image replaces, applies their changes ([`page`]) and writes them once.

mod arena;
mod batch;
mod compare;
mod error;
mod execute;
mod frames;
mod free_space;
mod kinds;
pub mod page;
mod pipeline;
mod replay;
mod scanner;
mod sort;
mod state;
mod statistics;
mod storage;
mod unlogged;

use std::fmt;
use std::sync::Arc;

use pgreel_datadir::{BackupLabel, ControlFile, Tablespace};
use pgreel_wal::RelFile;

pub use compare::{
    Comparison, Difference, FLAGGED_BY_EARLIER_MERGE, Mismatch, Promotion, compare, compare_control_files,
    compare_promoted, compare_seal,
};
pub use error::RedoError;
pub use frames::{Frame, FrameRecords, Sorter};
pub use kinds::supports;
pub use replay::{Handover, Replay, Sealed};
pub use state::database_of_prepared;
pub use statistics::{KindCounts, Statistics};
pub use storage::{Directory, File, Storage, Writeback};

/// What to replay onto, and with which resources.
#[derive(Clone, Debug)]
pub struct Options {
    /// The base backup's control file.
    pub control: ControlFile,
    /// The base backup's label, which says where replay starts.
    pub label: BackupLabel,
    /// The base backup's tablespace map. It is only carried over into [`Handover::tablespaces`].
    pub tablespaces: Vec<Tablespace>,
    /// Without one, all relations are replayed.
    pub filter: Option<Filter>,
    /// How many threads replay pages. With one, that happens on the calling thread.
    pub jobs: usize,
    /// Bytes for pending records and page buffers. Less means that busy pages are read and written more often. A
    /// batch holds at least one frame, however little this is.
    pub memory: usize,
}

/// Says which relations to replay. The files of the others are left as they are, unless their directory goes.
#[derive(Clone)]
pub struct Filter(Arc<dyn Fn(RelFile) -> bool + Send + Sync>);

impl Filter {
    pub fn new(wants: impl Fn(RelFile) -> bool + Send + Sync + 'static) -> Self {
        Self(Arc::new(wants))
    }

    #[inline]
    pub fn wants(&self, rel: RelFile) -> bool {
        self.0(rel)
    }
}

impl fmt::Debug for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Filter")
    }
}

/// Rolls a base backup forward, as `drive` says.
///
/// Keep `global/pg_control` out of the storage until this has succeeded and all is synced, so that a directory
/// which is partly replayed cannot start. It, `backup_label` and `tablespace_map` are not touched here.
pub fn replay<T, E: From<RedoError>>(
    storage: &dyn Storage,
    options: &Options,
    drive: impl FnOnce(Replay<'_>) -> Result<T, E>,
) -> Result<T, E> {
    std::thread::scope(|scope| {
        let pipeline = pipeline::Pipeline::start(scope, storage, options);
        drive(Replay::new(storage, options, scanner::Scanner::new(storage, pipeline, options)?))
    })
}

/// Makes `page` the page of which a record has this image, and says whether the image could be decompressed.
pub fn restore_image(image: &pgreel_wal::Image, page: &mut pgreel_datadir::page::Page) -> bool {
    page::image::restore(image, page).is_ok()
}
