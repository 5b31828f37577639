//! WAL that was archived after a restore without a target was planned.
//!
//! Recovery takes it too, by the same rules: the timeline that a restore would choose now, as far as its streamed tail,
//! and never into another cluster's tablespace.

use std::path::Path;

use anyhow::{Result, ensure};
use pgreel_base::{Error, ErrorKind, if_there, refused};
use pgreel_history::ClusterHistory;
use pgreel_repo::Cluster;
use pgreel_repo::wal::Unfinished;
use pgreel_wal::typed::tablespace::{self, Tablespace};
use pgreel_wal::{Lsn, Reader, SegmentName, Timeline};

use crate::datadir::{self, path_of, read_records, resolve};

/// The timeline that recovery must follow, which was planned along `planned`.
pub(super) fn latest_timeline(cluster: &Cluster, planned: Timeline) -> Result<Timeline, Error> {
    let history = ClusterHistory::take(cluster)?;
    let latest = history.choose_timeline(None).map_err(|error| match error.kind() {
        ErrorKind::Ambiguous => {
            error.with_hint("mark the stray with `pgreel timeline abandon N`, and start the server again.")
        }
        _ => error,
    })?;
    if latest.history.span(planned).is_none() {
        let message = format!(
            "the latest timeline is now {}, which does not go on from the restored timeline {planned}",
            latest.timeline()
        );
        return Err(Error::new(ErrorKind::Ambiguous, message)
            .with_hint("restore again with --delta; --timeline chooses the branch."));
    }
    Ok(latest.timeline())
}

/// Whether a timeline is abandoned, or competes with another.
pub(super) fn may_be_stray(cluster: &Cluster, timeline: Timeline) -> Result<bool, Error> {
    let history = ClusterHistory::take(cluster)?;
    Ok(history.inventory.abandoned.contains(&timeline) || !history.rivals()?.is_empty())
}

/// Puts an unfinished segment into `pg_wal`, unless the file there goes further. Says whether that one does.
///
/// It is not delivered, since the server would take it for one that is archived whole.
pub(super) fn place_unfinished(
    unfinished: &Unfinished,
    name: SegmentName,
    wal: &Path,
    cluster: &Cluster,
) -> Result<bool> {
    let (path, staged) = (wal.join(name.to_string()), wal.join(".pgreel-unfinished"));
    datadir::deliver(&unfinished.file, &staged)?;
    let is_there = datadir::holds_its_segment(&path, name, cluster.identity());
    let goes_further = is_there && !unfinished.complete && end_of_records(&path)? > end_of_records(&staged)?;
    if goes_further {
        fs_err::remove_file(&staged)?;
    } else {
        fs_err::File::open(&staged)?.sync_all()?;
        fs_err::rename(&staged, &path)?;
    }
    Ok(goes_further)
}

fn end_of_records(path: &Path) -> Result<Lsn> {
    let mut end = Lsn(0);
    read_records(&mut Reader::new().abridging(), path, |record| end = record.end())?;
    Ok(end)
}

/// PostgreSQL creates a tablespace at the path in the WAL, and writes there whatever it finds. On the original's host
/// that is the original's data. `file` holds the segment `name`.
pub(super) fn ensure_tablespaces_are_free(root: &Path, name: SegmentName, file: &Path) -> Result<()> {
    let Some(control) = datadir::read_control(root)? else { return Ok(()) };
    let number_of = |name: SegmentName| name.segment(control.segment_size()).map(|segment| segment.number);
    let wal = root.join("pg_wal");

    // A record can begin in the segment before, which the server has kept.
    let mut kept = Vec::new();
    for entry in fs_err::read_dir(&wal)? {
        kept.extend(entry?.file_name().to_str().and_then(SegmentName::parse));
    }
    let is_before = |other: &SegmentName| {
        other.timeline() <= name.timeline() && number_of(*other).map(|number| number + 1) == number_of(name)
    };
    let mut reader = Reader::new().abridging();
    if let Some(before) = kept.into_iter().filter(is_before).max()
        && !read_records(&mut reader, &wal.join(before.to_string()), |_| ()).unwrap_or(false)
    {
        reader = Reader::new().abridging();
    }
    let mut created = Vec::new();
    read_records(&mut reader, file, |record| {
        if let Ok(Some(Tablespace::Create { oid, path })) = tablespace::parse(record)
            && !path.is_empty()
            && record.lsn().0 >= control.checkpoint().redo.get()
        {
            created.push((record.lsn(), oid, path_of(path)));
        }
    })?;

    let links = root.join("pg_tblspc");
    for (lsn, oid, path) in created {
        let mut is_ours = links.join(oid.to_string()).is_symlink();
        for link in if_there(fs_err::read_dir(&links))?.into_iter().flatten() {
            is_ours |= resolve(&link?.path()) == resolve(&path);
        }
        ensure!(
            is_ours || !path.join(control.layout().version_directory()).exists(),
            refused!(
                "the WAL creates a tablespace at {lsn} in {}, which another cluster uses",
                path.display()
            )
            .with_hint("restore again with --delta, and give it another place with --tablespace-map.")
        );
    }
    Ok(())
}
