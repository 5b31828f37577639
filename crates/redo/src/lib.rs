//! Replays PostgreSQL's write-ahead log onto a base backup, in parallel and without a server.
//!
//! [`replay`] applies every record from the backup's start up to a checkpoint's redo pointer, and leaves the
//! [`Storage`] as a standby would after a restartpoint there. The caller makes that durable, writes the files of
//! the [`Handover`], and lets PostgreSQL replay the rest. [`compare`] checks the outcome against PostgreSQL's own.
//!
//! One thread scans the WAL. It keeps transaction state itself (`state`), and files each change to a page in a
//! `batch`, where a later truncation or drop cancels it. When memory is full, workers `execute` the batch while the
//! scanner fills the next: each takes a run of pages, reads those that no image replaces, applies their changes
//! (`page`) and writes them once.

mod arena;
mod batch;
mod compare;
mod error;
mod execute;
mod free_space;
mod kinds;
mod page;
mod pipeline;
mod scanner;
mod state;
mod statistics;
mod storage;

use std::io;

use pgreel_datadir::{BackupLabel, ControlFile, Tablespace};
use pgreel_wal::Lsn;

pub use compare::{
    Comparison, Difference, FLAGGED_BY_EARLIER_MERGE, Mismatch, Promotion, compare, compare_control_files,
    compare_promoted,
};
pub use error::RedoError;
pub use kinds::supports;
pub use statistics::{KindCounts, Statistics};
pub use storage::{Directory, File, Storage};

/// What to replay, and with which resources.
#[derive(Clone, Debug)]
pub struct Options {
    /// The base backup's control file.
    pub control: ControlFile,
    /// The base backup's label, which says where replay starts.
    pub label: BackupLabel,
    /// The base backup's tablespace map. It is only carried over into [`Handover::tablespaces`].
    pub tablespaces: Vec<Tablespace>,
    /// The redo pointer of the checkpoint to hand over at. Records that start before it are replayed. It must not lie
    /// before the end of the backup.
    pub redo: Lsn,
    /// Where that checkpoint's record starts. It must lie before the record at which recovery is to stop: PostgreSQL
    /// does not notice a target that is already behind it.
    pub checkpoint: Lsn,
    /// How many threads replay pages. With one, everything happens on the calling thread.
    pub jobs: usize,
    /// Bytes for pending records and page buffers. Less means that busy pages are read and written more often. It is
    /// exceeded only below about 1 MB, or by a single record that is larger.
    pub memory: usize,
}

/// What the caller writes once the storage is durable, the control file last.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Handover {
    pub control: ControlFile,
    /// Replaces the backup's label. It makes the result a base backup that is consistent at the end of the
    /// checkpoint's record.
    pub label: BackupLabel,
    /// The tablespaces that exist now. Those created in the WAL have the primary's locations.
    pub tablespaces: Vec<Tablespace>,
    pub statistics: Statistics,
}

/// Rolls a base backup forward to a checkpoint.
///
/// `wal` yields whole WAL pages without gaps, from the beginning of the segment that holds the backup's start, each
/// segment from the right timeline. It is read once, up to the end of the checkpoint's record.
///
/// Keep `global/pg_control` out of the storage until this has succeeded and all is synced, so that a directory
/// which is partly replayed cannot start. It, `backup_label` and `tablespace_map` are not touched here.
pub fn replay(
    storage: &impl Storage,
    wal: impl IntoIterator<Item = io::Result<impl AsRef<[u8]>>>,
    options: &Options,
) -> Result<Handover, RedoError> {
    std::thread::scope(|scope| {
        let pipeline = pipeline::Pipeline::start(scope, storage, options);
        let mut scanner = scanner::Scanner::new(storage, pipeline, options)?;
        let mut reader = pgreel_wal::Reader::new();
        for chunk in wal {
            if let Some(reached) = scanner.scan(&mut reader, chunk.map_err(RedoError::Fetch)?.as_ref())? {
                return scanner.finish(&reached);
            }
        }
        Err(RedoError::Plan(format!("the WAL ends before the checkpoint at {}", options.checkpoint)))
    })
}

/// Makes `page` the page of which a record has this image, and says whether the image could be decompressed.
pub fn restore_image(image: &pgreel_wal::Image, page: &mut pgreel_datadir::page::Page) -> bool {
    page::image::restore(image, page).is_ok()
}
