//! The WAL of a sealed cluster: a new timeline that begins with a shutdown checkpoint.
//!
//! It has the form that PostgreSQL gives it when it ends recovery, so standbys follow it and `pg_rewind` reads it.

use std::path::Path;

use anyhow::{Context, Result};
use pgreel_base::unless_lost;
use pgreel_history::TimelineWal;
use pgreel_redo::Sealed;
use pgreel_repo::Cluster;
use pgreel_wal::layout::LongPageHeader;
use pgreel_wal::typed::xlog;
use pgreel_wal::write::{Assembler, Framer, Identity, NewRecord};
use pgreel_wal::{FileName, Lsn, PAGE_SIZE, Rmgr, Segment, Timeline};
use rustix::fs::{FallocateFlags, fallocate};

use fs_err::os::unix::fs::{FileExt, OpenOptionsExt};

/// The first timeline that the archive knows nothing of.
pub(crate) fn next_timeline(cluster: &Cluster) -> pgreel_base::Result<Timeline> {
    let (folders, histories) =
        cluster.repository().both(|| cluster.segment_folders(), || cluster.histories());
    let known = folders?.into_iter().map(|name| name.timeline()).chain(histories?);
    Ok(Timeline(known.max().map_or(1, |newest| newest.0) + 1))
}

/// Writes the new timeline's first segment into `folder`, and its history file, which ends with `reason`.
pub(crate) fn write_wal(wal: &TimelineWal, sealed: &Sealed, reason: &str, folder: &Path) -> Result<()> {
    let (checkpoint, size, end) = (sealed.control.checkpoint(), wal.cluster.segment_size(), sealed.last.end);
    let timeline = Timeline(checkpoint.timeline.get());
    let segment = |lsn: Lsn| {
        let name = Segment { timeline, number: size.number_of(lsn) }.name(size);
        let file = fs_err::File::options()
            .write(true)
            .create(true)
            .mode(0o600)
            .open(folder.join(name.to_string()))?;
        // The server counts on the room being there. Where it cannot be reserved, it cannot be promised either.
        let _ = fallocate(&file, FallocateFlags::empty(), 0, size.bytes());
        file.set_len(size.bytes()).map(|()| file)
    };

    // Up to the fork the segment is a copy of the old timeline's.
    let kept = size.offset_of(end);
    if kept > 0 {
        let (old, new) = (wal.open(size.number_of(end))?, segment(end)?);
        let mut content = Vec::new();
        for (frame, offset) in (0..kept).step_by(wal.frame_len() as usize).enumerate() {
            old.read_frame(frame, &mut content)?;
            new.write_all_at(&content[..content.len().min((kept - offset) as usize)], offset)?;
        }
    }
    for (page, bytes) in checkpoint_pages(sealed, end)? {
        let at = page.max(end);
        segment(at)?.write_all_at(&bytes[(at.0 - page.0) as usize..], size.offset_of(at))?;
    }

    let mut history = ancestry(wal, Timeline(checkpoint.previous_timeline.get()))?;
    history.extend(format!("{}\t{end}\t{reason}\n", checkpoint.previous_timeline).bytes());
    crate::datadir::replace_file(&folder.join(FileName::History(timeline).to_string()), &history)
}

/// Writes only what a standby reads in order to start, and none of the WAL before the checkpoint.
pub(crate) fn write_checkpoint_alone(sealed: &Sealed, folder: &Path) -> Result<()> {
    let (size, end) = (sealed.control.segment_size(), sealed.last.end);
    let timeline = Timeline(sealed.control.checkpoint().timeline.get());
    // It looks at the header of a segment before any other page.
    let (start, mut header) = checkpoint_pages(sealed, size.start_of(size.number_of(end)))?.remove(0);
    header.truncate(LongPageHeader::LEN);
    for (at, bytes) in [(start, header)].into_iter().chain(checkpoint_pages(sealed, end)?) {
        let name = Segment { timeline, number: size.number_of(at) }.name(size);
        let file = fs_err::File::options().write(true).create(true).open(folder.join(name.to_string()))?;
        file.set_len(size.bytes())?;
        file.write_all_at(&bytes, size.offset_of(at))?;
    }
    Ok(())
}

/// The pages that hold the checkpoint if the record before it ends at `end`, each with its position.
fn checkpoint_pages(sealed: &Sealed, end: Lsn) -> Result<Vec<(Lsn, Vec<u8>)>> {
    let control = &sealed.control;
    let timeline = Timeline(control.checkpoint().timeline.get());
    let identity = Identity {
        segment_size: control.segment_size(),
        timeline,
        ..Identity::new(control.major(), control.system_id())
    };
    let used = end.0 as usize % PAGE_SIZE;
    let page = Lsn(end.0 - used as u64);
    let mut framer = Framer::new(vec![0; 2 * PAGE_SIZE], identity, page, sealed.last.start);
    if used > 0 {
        // These stand in for what the page holds already.
        framer.resume(&[0; PAGE_SIZE], (end.0 - control.segment_size().record_start(page).0) as usize);
    }
    let data = control.checkpoint().to_bytes(control.major());
    let record = NewRecord::new(Rmgr::XLOG, xlog::CHECKPOINT_SHUTDOWN).main_data(&data);
    framer.push(Assembler::new().assemble(&record)?);
    Ok((page.0..)
        .step_by(PAGE_SIZE)
        .map(Lsn)
        .zip(framer.take_pages().chunks(PAGE_SIZE).map(<[u8]>::to_vec))
        .collect())
}

/// The lines about the timelines before `parent`, as the history file of the replayed timeline has them.
fn ancestry(wal: &TimelineWal, parent: Timeline) -> Result<Vec<u8>> {
    if parent == Timeline(1) {
        return Ok(Vec::new());
    }
    let name = FileName::History(wal.timeline());
    let content =
        wal.cluster.history_file(wal.timeline())?.with_context(|| format!("{name} is no longer archived"))?;
    let is_earlier = |line: &&[u8]| {
        let number =
            String::from_utf8_lossy(line).split_whitespace().next().and_then(|word| word.parse().ok());
        number.is_some_and(|number| Timeline(number) < parent)
    };
    let lines = content.split(|&byte| byte == b'\n').filter(is_earlier);
    Ok(lines.flat_map(|line| [line, b"\n"].concat()).collect())
}

/// Puts the archive's history files into `folder`. A standby that streams asks for each that it lacks.
pub(crate) fn place_histories(cluster: &Cluster, folder: &Path) -> Result<()> {
    for name in cluster.histories()?.into_iter().map(FileName::History) {
        let path = folder.join(name.to_string());
        if let Some(file) = unless_lost(cluster.open(name))?.flatten().filter(|_| !path.exists()) {
            crate::datadir::deliver(&file, &path)?;
            mark(folder, name, "done")?;
        }
    }
    Ok(())
}

/// Tells the server's archiver that a file is `ready` or `done`.
pub(crate) fn mark(folder: &Path, name: FileName, status: &str) -> Result<()> {
    crate::datadir::replace_file(&folder.join(format!("archive_status/{name}.{status}")), &[])
}
