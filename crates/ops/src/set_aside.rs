//! The folders in `pg_wal` into which `restore --delta` moves WAL that the archive may lack, and when they can go.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::Result;
use pgreel_repo::Cluster;
use pgreel_repo::wal::StoredFile;
use pgreel_wal::layout::LongPageHeader;
use pgreel_wal::typed::xlog::{self, Xlog};
use pgreel_wal::{FileName, Reader, SegmentName};

use crate::datadir;

const PREFIX: &str = "set-aside-";

pub(crate) fn new_folder(wal_folder: &Path) -> PathBuf {
    wal_folder.join(format!("{PREFIX}{}", jiff::Timestamp::now().strftime("%Y%m%dT%H%M%S%.6fZ")))
}

/// The folders in which every file [`is_spare`].
pub(crate) fn spare_folders(cluster: &Cluster, wal_folder: &Path) -> Vec<PathBuf> {
    let is_spare_file = |entry: std::io::Result<std::fs::DirEntry>| {
        let Ok(entry) = entry else { return false };
        let name = entry.file_name().to_str().and_then(FileName::parse);
        name.is_some_and(|name| is_spare(cluster, &entry.path(), name))
    };
    let entries = std::fs::read_dir(wal_folder).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes()))
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
        .map(|entry| entry.path())
        .filter(|folder| std::fs::read_dir(folder).is_ok_and(|mut files| files.all(is_spare_file)))
        .collect()
}

/// Removes a data directory's [`spare_folders`]. One that stays does no harm.
pub(crate) fn clear(cluster: &Cluster, data_directory: &Path) {
    for folder in spare_folders(cluster, &data_directory.join("pg_wal")) {
        match fs_err::remove_dir_all(&folder) {
            Ok(()) => tracing::info!("removed {}, whose WAL is archived", folder.display()),
            Err(error) => tracing::debug!("{error}"),
        }
    }
}

/// Whether it is proven that nothing is lost with this file. A name proves nothing: the archive's copy is read back.
pub(crate) fn is_spare(cluster: &Cluster, path: &Path, name: FileName) -> bool {
    let prove = || -> Result<bool> {
        if let FileName::Partial(segment) = name
            && is_spare_ending(cluster, path, segment)?
        {
            return Ok(true);
        }
        let len = fs_err::metadata(path)?.len();
        cluster.open(name)?.map_or(Ok(false), |stored| Ok(stored.size() == len && agree(&stored, path, len)?))
    };
    prove().inspect_err(|error| tracing::debug!("{} stays: {error:#}", path.display())).unwrap_or(false)
}

/// For the segment in which a server ended.
fn is_spare_ending(cluster: &Cluster, path: &Path, name: SegmentName) -> Result<bool> {
    if !datadir::holds_its_segment(path, name, cluster.identity()) {
        return Ok(false);
    }
    let start = cluster.segment_size().start_of(cluster.segment(name)?.number).0;
    let (mut end, mut is_only_shutdown) = (None, false);
    datadir::read_records(&mut Reader::new(), path, |record| {
        let parsed = xlog::parse(record).ok().flatten().map(Xlog::widen);
        is_only_shutdown = record.lsn().0 == start + LongPageHeader::LEN as u64
            && matches!(parsed, Some(Xlog::FullCheckpoint { shutdown: true, .. }));
        end = Some(record.end().0);
    })?;
    // A server that stops cleanly archives its segment, and then begins another with a checkpoint that changes no data.
    if is_only_shutdown {
        return Ok(true);
    }
    // A receiver or a standby may have archived the segment whole.
    match end.zip(cluster.open(FileName::Segment(name))?) {
        Some((end, stored)) => agree(&stored, path, end - start),
        None => Ok(false),
    }
}

/// Whether the first `len` bytes are the same, and all of the stored file is sound.
fn agree(stored: &StoredFile, path: &Path, len: u64) -> Result<bool> {
    let (mut file, mut ours, mut is_same) = (fs_err::File::open(path)?.take(len), Vec::new(), true);
    stored.for_each_frame(|theirs| {
        ours.clear();
        (&mut file).take(theirs.len() as u64).read_to_end(&mut ours)?;
        is_same &= theirs.starts_with(&ours);
        anyhow::Ok(())
    })?;
    Ok(is_same && file.limit() == 0)
}
