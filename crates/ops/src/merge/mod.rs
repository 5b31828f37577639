//! `merge`: rolls the newest backup forward through the archived WAL, and stores the result as a new backup.
//!
//! Replay works on an overlay of the backup in the repository. A page that an image in the WAL replaces is never read,
//! and a page that nothing touches is neither read nor written.

mod overlay;
mod pages;
mod scratch;

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use pgreel_base::{Progress, temporary};
use pgreel_datadir::{BackupLabel, ControlFile};
use pgreel_history::{AtGap, BackupEnd, BackupWal, Checkpoint, ClusterHistory, Goal, Plan};
use pgreel_redo::{Handover, RedoError, Storage};
use pgreel_repo::backup::{BackupId, BackupInfo, BackupKind, Manifest, Node};
use pgreel_repo::{Cluster, Hold, Work};
use pgreel_snapshot::{CachedFiles, Snapshot};
use pgreel_wal::{Lsn, Timeline};
use serde::Serialize;

use crate::replay;
use overlay::Overlay;
use pages::Backing;
use scratch::Scratch;

#[derive(Debug, Serialize)]
pub struct Report {
    pub parent: BackupId,
    /// Absent if the archive has no checkpoint to roll forward to.
    pub backup: Option<BackupInfo>,
    pub wal_bytes: u64,
}

/// `memory` is shared between replay, the pages that wait to be stored, and those that were read.
pub fn merge(
    cluster: &Cluster,
    timeline: Option<Timeline>,
    memory: u64,
    progress: &dyn Progress,
) -> Result<Report> {
    crate::damage::noting(cluster, roll_forward(cluster, timeline, memory, progress))
}

fn roll_forward(
    cluster: &Cluster,
    timeline: Option<Timeline>,
    memory: u64,
    progress: &dyn Progress,
) -> Result<Report> {
    let begun = Instant::now();
    let lease = cluster.lease(Work::Merge)?;
    let history = ClusterHistory::take(cluster)?;
    let inventory = &history.inventory;
    let mut plan = Plan::make(&history, &Goal { timeline, at_gap: AtGap::Follow, ..Goal::default() })?;
    plan.warn(&history)?;
    // A backup needs its WAL in whole segments, and a record after its checkpoint for recovery to stop at.
    let (wal, reached) = (&plan.wal, plan.survey.reached);
    let is_whole =
        |checkpoint: &Checkpoint| wal.unfinished(cluster.segment_size().number_of(checkpoint.end)).is_none();
    plan.survey.checkpoints.retain(|checkpoint| checkpoint.end < reached && is_whole(checkpoint));

    let (parent, survey) = (&plan.backup, &plan.survey);
    lease.narrow(Hold::new([parent.id.clone()], parent.start_lsn..Lsn(u64::MAX)));
    let report = Report { parent: parent.id.clone(), backup: None, wal_bytes: 0 };
    let mut next = survey.handover();
    if let Some(reason) = survey.why_early() {
        tracing::warn!("the merge stops early: {reason}");
    }
    let reading = match temporary::file() {
        Ok(file) if cluster.repository().is_remote() => cluster.through(|it| it.stashing_in(file)),
        _ => cluster.clone(),
    };
    pgreel_snapshot::read_back(&reading, &cluster.manifest(&parent.id)?, progress)?.ensure_sound()?;
    let backing = backing(&reading, &parent.id, memory / 2)?;
    let (overlay, handover, checkpoint) = loop {
        let Some(checkpoint) = next else { return Ok(report) };
        let overlay = Overlay::new(&backing);
        let options = replay::options(&backing.stored.backup, memory / 2);
        match pgreel_redo::replay(&overlay, &options, |run| replay::hand_over(run, wal, checkpoint, progress))
        {
            Ok(handover) => break (overlay, handover, checkpoint),
            Err(ref error @ RedoError::Unsupported { lsn, .. }) => {
                tracing::warn!("the merge stops early: {error}");
                next = survey.handover_before(lsn, Some(checkpoint));
            }
            Err(error) => {
                return Err(error).with_context(|| format!("cannot roll backup {} forward", parent.id));
            }
        }
    };

    write_start_files(&overlay, &handover)?;
    let (entries, stored_bytes) = overlay.finish()?;
    // Recovery from a shutdown checkpoint does not replay that record, and so cannot stop before the next.
    let end = if checkpoint.redo == checkpoint.lsn { Lsn(checkpoint.end.0 + 1) } else { checkpoint.end };
    let own_wal = BackupWal::confirm(
        cluster,
        &handover.label,
        BackupEnd::Recorded(end, wal.history.timeline_at(Lsn(end.0 - 1))),
        Duration::ZERO,
    )?;
    let sizes = || {
        entries
            .iter()
            .filter_map(|entry| if let Node::File { size, .. } = entry.node { Some(size) } else { None })
    };
    let time = own_wal.latest_time.max(parent.time);
    let info = BackupInfo {
        id: BackupId::new(time),
        kind: BackupKind::Synthetic,
        parent: Some(parent.id.clone()),
        anchor: if inventory.is_trusted(parent) {
            Some(parent.id.clone())
        } else {
            inventory.anchor_of(parent).map(|anchor| anchor.id.clone())
        },
        timeline: handover.label.timeline,
        start_lsn: checkpoint.redo,
        end_lsn: own_wal.end,
        end_timeline: own_wal.wal.timeline(),
        time,
        duration_seconds: begun.elapsed().as_secs(),
        from_standby: parent.from_standby,
        files: sizes().count() as u64,
        bytes: sizes().sum(),
        stored_bytes,
        corrupt_pages: parent.corrupt_pages,
        corrupt_blocks: parent.corrupt_blocks.clone(),
        server_version: parent.server_version.clone(),
    };
    let manifest = Manifest { info, entries };
    lease.while_held(|| cluster.publish(&manifest))?;
    Ok(Report { backup: Some(manifest.info), wal_bytes: checkpoint.redo.0 - parent.start_lsn.0, ..report })
}

/// Without a temporary file a merge still works, but may store a page more than once.
fn backing(cluster: &Cluster, parent: &BackupId, memory: u64) -> Result<Backing> {
    let file = temporary::file().ok();
    // The disk may be the database's or the repository's, and must not be filled.
    let room = file.as_ref().map_or(0, temporary::room_for) / 2;
    Ok(Backing {
        stored: CachedFiles::new(Snapshot::open(cluster, parent)?, memory / 4),
        scratch: Scratch::new(memory / 4 * 3, file, room),
    })
}

/// With these two, PostgreSQL takes the files for a backup of a standby that is consistent after the checkpoint.
fn write_start_files(overlay: &Overlay, handover: &Handover) -> std::io::Result<()> {
    let label = handover.label.format(handover.control.segment_size());
    for (path, content) in
        [(BackupLabel::PATH, label.into_bytes()), (ControlFile::PATH, handover.control.to_bytes())]
    {
        overlay.remove(path)?;
        overlay.create(path)?.write_at(&content, 0)?;
    }
    Ok(())
}
