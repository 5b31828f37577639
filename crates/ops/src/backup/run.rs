//! One backup in the making, whatever its source.

use std::collections::HashMap;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use jiff::Timestamp;
use pgreel_base::{Progress, refused, unless_lost};
use pgreel_datadir::BackupLabel;
use pgreel_history::{BackupEnd, BackupWal, instant};
use pgreel_repo::backup::{BackupId, BackupInfo, BackupKind, CorruptBlock, Manifest};
use pgreel_repo::{Cluster, Identity, Lease, Repository, Work};
use pgreel_snapshot::{PageReader, check_start_files, note_all_checked};
use pgreel_wal::{Lsn, Segment, Timeline};

use super::archiving::Watch;
use super::baseline::Baseline;
use super::clock::ServerTime;
use super::intake::{self, Intake, Suspect, Taken};
use super::{Contents, Options, own_repository};

/// How many corrupt pages a backup names, beside counting them all.
const MOST_NAMED: usize = 100;
const MOST_LOGGED: usize = 20;

/// What is known before the source has said which cluster it is.
pub(super) struct Job<'a> {
    pub repository: &'a Repository,
    pub options: &'a Options,
    pub progress: &'a dyn Progress,
}

pub(super) struct Run<'a> {
    pub cluster: Cluster,
    pub lease: Lease,
    /// Those of the options, without the repository itself.
    pub contents: Contents,
    pub options: &'a Options,
    pub progress: &'a dyn Progress,
    begun: Instant,
}

/// What a source knows once it has handed over all files.
pub(super) struct Ending {
    pub label: BackupLabel,
    pub end: BackupEnd,
    /// Absent without a running server, and so is the version.
    pub time: Option<ServerTime>,
    pub server_version: Option<String>,
}

impl<'a> Job<'a> {
    pub(super) fn begin(&self, identity: Identity) -> Result<Run<'a>> {
        let Job { repository, options, progress } = *self;
        if let Some(wanted) = options.cluster {
            ensure!(
                identity.system_id == wanted,
                crate::clusters::contradiction("this", identity.system_id, wanted)
            );
        }
        let cluster = repository.admit(identity)?;
        // The lease comes first, so that `expire` leaves alone whatever the baseline points to.
        let lease = cluster.lease(Work::Backup)?;
        let contents = own_repository::leave_out(&cluster, &options.contents);
        Ok(Run { cluster, lease, contents, options, progress, begun: Instant::now() })
    }
}

impl Run<'_> {
    /// The segment that holds the last byte before `end`.
    pub(super) fn segment_before(&self, end: Lsn, timeline: Timeline) -> Segment {
        Segment { timeline, number: self.cluster.segment_size().number_of(Lsn(end.0.saturating_sub(1))) }
    }

    /// Reads back what the backup may inherit, and then stores the files that `read` hands over.
    pub(super) fn take<T>(
        &self,
        has_checksums: bool,
        watch: Option<Watch>,
        read: impl FnOnce(&Intake) -> Result<T>,
    ) -> Result<(T, Taken)> {
        let baseline = Baseline::load(&self.cluster, self.options.full, self.progress)?;
        intake::run(self, &baseline, has_checksums, watch, read)
    }

    pub(super) fn finish(&self, ending: Ending, taken: Taken) -> Result<BackupInfo> {
        let (cluster, Ending { label, end, time: server_time, server_version }) = (&self.cluster, ending);
        let wal = BackupWal::confirm(cluster, &label, end, self.options.wal_timeout)?;
        let (begun, time) = match server_time {
            Some(ended) => (ended.at(self.begun), ended.time.max(wal.latest_time)),
            None => {
                let time =
                    self.last_time_before(&label)?.map_or(wal.latest_time, |last| last.max(wal.latest_time));
                (time, time)
            }
        };
        let mut corrupt = corrupt_blocks(&wal, taken.suspects)?;
        let corrupt_pages = corrupt.len() as u64;
        corrupt.truncate(MOST_NAMED);
        let info = BackupInfo {
            id: BackupId::new(begun),
            kind: if taken.parent.is_some() { BackupKind::Incremental } else { BackupKind::Full },
            parent: taken.parent,
            anchor: None,
            timeline: label.timeline,
            start_lsn: label.start,
            end_lsn: wal.end,
            end_timeline: wal.wal.timeline(),
            time,
            duration_seconds: self.begun.elapsed().as_secs(),
            from_standby: label.from_standby,
            files: taken.files,
            bytes: taken.bytes,
            stored_bytes: taken.stored_bytes,
            corrupt_pages,
            corrupt_blocks: corrupt,
            server_version,
        };
        let manifest = Manifest { info, entries: taken.entries };
        if let Some(problem) = check_start_files(&PageReader::new(cluster)?, &manifest)? {
            bail!(
                refused!("the backup could not be restored, and is not kept: {problem}")
                    .with_hint("run it again: a running server can send a file while it is rewriting it. If this stays, the original is damaged.")
            );
        }
        self.lease.while_held(|| cluster.publish(&manifest))?;
        if let Err(error) = cluster.delete_draft() {
            tracing::warn!("{error}");
        }
        if manifest.info.parent.is_none() {
            note_all_checked(cluster);
        }
        Ok(manifest.info)
    }

    /// A checkpoint's time is cut to the second, so commits just before the backup can bear a later one than its own WAL.
    fn last_time_before(&self, label: &BackupLabel) -> Result<Option<Timestamp>> {
        let size = self.cluster.segment_size();
        let before = self.segment_before(size.start_of(size.number_of(label.start)), label.timeline);
        let summary = unless_lost(self.cluster.summary(before))?.flatten();
        Ok(summary.and_then(|summary| summary.facts.latest_time()).map(instant))
    }
}

/// A page that changed during the backup may merely have been read torn, and replay overwrites it.
fn corrupt_blocks(wal: &BackupWal, mut suspects: Vec<Suspect>) -> Result<Vec<CorruptBlock>> {
    suspects.retain(|page| !(wal.start..=wal.end).contains(&page.lsn));
    let mut left: HashMap<_, _> = suspects
        .into_iter()
        .map(|page| ((page.relation.rel, page.relation.fork, page.block), page.path))
        .collect();
    if !left.is_empty() {
        wal.wal.find_record(wal.start..wal.end, |record| {
            for block in record.blocks() {
                left.remove(&(block.rel, block.fork, block.number));
            }
            left.is_empty().then_some(())
        })?;
    }
    let mut corrupt: Vec<_> =
        left.into_iter().map(|((.., block), path)| CorruptBlock { path, block }).collect();
    corrupt.sort_unstable();
    for CorruptBlock { path, block } in corrupt.iter().take(MOST_LOGGED) {
        tracing::warn!(
            "block {block} of {path} has a wrong checksum, header or length; it is stored as it is"
        );
    }
    Ok(corrupt)
}

/// The number alone, from a `server_version` such as "18.7 (Debian 18.7-1)".
pub(super) fn version_number(server_version: &str) -> Option<String> {
    server_version.split(|c: char| !c.is_ascii_alphanumeric() && c != '.').next().map(str::to_owned)
}
