//! `backup`: reads a cluster's files from one of three sources, stores what the last backup lacks, waits for the WAL
//! that makes the files consistent, and only then writes the manifest.

mod baseline;
mod direct;
mod intake;
mod stream;
mod torn;
mod tree;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use pgreel_base::{Progress, refused};
use pgreel_client::ConnInfo;
use pgreel_datadir::BackupLabel;
use pgreel_repo::backup::{BackupId, BackupInfo, BackupKind, Manifest};
use pgreel_repo::{Cluster, Identity, Lease, Repository, SystemId, Work};
use pgreel_wal::{Lsn, Segment, Timeline};

use crate::datadir;
use baseline::Baseline;
use intake::{Intake, Taken};
use pgreel_history::{BackupEnd, BackupWal};

/// A receiver that is not synchronous writes about once a second.
const RECEIVER_PATIENCE: Duration = Duration::from_secs(3);

pub enum Source {
    /// The server sends its files over a replication connection.
    Stream(ConnInfo),
    /// The server is told that a backup runs, and its files are read from this directory.
    Direct(ConnInfo, PathBuf),
    /// A finished, plain `pg_basebackup`.
    Adopt(PathBuf),
}

#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// Shares nothing with earlier backups.
    pub full: bool,
    /// Bytes read per second.
    pub max_rate: Option<u64>,
    /// How long to wait for the backup's WAL while nothing new is archived.
    pub wal_timeout: Duration,
    /// Refuses any other cluster.
    pub cluster: Option<SystemId>,
}

pub fn backup(
    repository: &Repository,
    source: &Source,
    options: Options,
    progress: &dyn Progress,
) -> Result<BackupInfo> {
    let begin = |identity| Run::begin(repository, identity, options, progress);
    match source {
        Source::Stream(server) => stream::backup(server, begin),
        Source::Direct(server, directory) => direct::backup(server, directory, begin),
        Source::Adopt(directory) => adopt(directory, begin),
    }
}

/// One backup in the making, whatever its source.
struct Run<'a> {
    cluster: Cluster,
    lease: Lease,
    baseline: Baseline,
    options: Options,
    progress: &'a dyn Progress,
    id: BackupId,
    begun: Instant,
}

impl<'a> Run<'a> {
    fn begin(
        repository: &Repository,
        identity: Identity,
        options: Options,
        progress: &'a dyn Progress,
    ) -> Result<Run<'a>> {
        if let Some(wanted) = options.cluster {
            ensure!(identity.system_id == wanted, "this is cluster {}, not {wanted}", identity.system_id);
        }
        let cluster = repository.admit(identity)?;
        // The lease comes first, so that `expire` leaves alone whatever the baseline points to.
        let lease = cluster.lease(Work::Backup)?;
        let baseline = Baseline::load(&cluster, options.full)?;
        Ok(Run {
            cluster,
            lease,
            baseline,
            options,
            progress,
            id: BackupId::new(Timestamp::now()),
            begun: Instant::now(),
        })
    }

    /// For a primary that does not archive, and has flushed its WAL up to `flushed`: fails unless a receiver takes it.
    fn ensure_streamed(&self, flushed: Lsn, timeline: Timeline) -> Result<()> {
        let deadline = Instant::now() + RECEIVER_PATIENCE;
        // Just after a switch, a receiver that has everything has no tail.
        while !self.cluster.tails()?.iter().any(|tail| tail.segment.timeline == timeline)
            && self.cluster.summary(self.segment_before(flushed, timeline))?.is_none()
        {
            ensure!(Instant::now() < deadline, refused!("archive_mode is off and no receiver streams this server's WAL, without which a backup is of no use").with_hint("run `pgreel setup` and restart the server, unless it is a restored copy whose original still runs."));
            std::thread::sleep(RECEIVER_PATIENCE / 50);
        }
        Ok(())
    }

    /// A history file in the archive leads every standby onto its timeline, so none is stored before WAL of that timeline is.
    fn await_wal(&self, end: Lsn, timeline: Timeline) -> Result<()> {
        Ok(pgreel_history::wait_for(
            &self.cluster,
            self.segment_before(end, timeline),
            self.options.wal_timeout,
        )?)
    }

    /// The segment that holds the last byte before `end`.
    fn segment_before(&self, end: Lsn, timeline: Timeline) -> Segment {
        Segment { timeline, number: self.cluster.segment_size().number_of(Lsn(end.0.saturating_sub(1))) }
    }

    /// Stores the files that `read` hands over, which are about `bytes` long. Pages last changed before
    /// `checksums_before` must have a right checksum.
    fn take<T>(
        &self,
        bytes: u64,
        checksums_before: Option<Lsn>,
        read: impl FnOnce(&Intake) -> Result<T>,
    ) -> Result<(T, Taken)> {
        self.progress.begin("backing up", bytes);
        intake::run(self, checksums_before, read)
    }

    fn finish(self, label: &BackupLabel, end: BackupEnd, taken: Taken) -> Result<BackupInfo> {
        let clock = matches!(end, BackupEnd::Reported(..)).then(Timestamp::now);
        let wal = BackupWal::confirm(&self.cluster, label, end, self.options.wal_timeout)?;
        let corrupt = torn::without_torn_pages(&wal, taken.suspects)?;
        for (path, block) in corrupt.iter().take(20) {
            tracing::warn!("block {block} of {path} has a wrong checksum; it is stored as it is");
        }
        let info = BackupInfo {
            id: self.id,
            kind: if self.baseline.parent().is_some() { BackupKind::Incremental } else { BackupKind::Full },
            parent: self.baseline.parent().cloned(),
            anchor: None,
            timeline: label.timeline,
            start_lsn: label.start,
            end_lsn: wal.end,
            end_timeline: wal.wal.timeline(),
            time: wal.latest_time.max(clock.unwrap_or(Timestamp::MIN)),
            duration_seconds: self.begun.elapsed().as_secs(),
            from_standby: label.from_standby,
            files: taken.files,
            bytes: taken.bytes,
            stored_bytes: taken.stored_bytes,
            corrupt_pages: corrupt.len() as u64,
        };
        let manifest = Manifest { info, entries: taken.entries };
        for needed in [BackupLabel::PATH, pgreel_datadir::ControlFile::PATH] {
            ensure!(manifest.entry(needed.as_bytes()).is_some(), "the backup has no {needed}");
        }
        self.lease.confirm()?;
        self.cluster.publish(&manifest)?;
        if let Err(error) = self.cluster.delete_draft() {
            tracing::warn!("{error}");
        }
        Ok(manifest.info)
    }
}

fn adopt<'a>(directory: &Path, begin: impl FnOnce(Identity) -> Result<Run<'a>>) -> Result<BackupInfo> {
    let not_a_backup = |missing: &str| {
        format!(
            "{} is not a plain base backup: it has no {missing}\n  \
             hint: give the output of `pg_basebackup --format=plain`, in which no server has run since.",
            directory.display()
        )
    };
    let control = datadir::read_control(directory)?.with_context(|| not_a_backup("global/pg_control"))?;
    let label = pgreel_base::if_there(std::fs::read(directory.join(BackupLabel::PATH)))?;
    let label = BackupLabel::parse(&label.with_context(|| not_a_backup(BackupLabel::PATH))?)?;
    ensure!(!directory.join("postmaster.pid").exists(), "a server runs or ran in {}", directory.display());
    let map = pgreel_base::if_there(std::fs::read(directory.join(pgreel_datadir::tablespace_map::PATH)))?;
    for tablespace in pgreel_datadir::tablespace_map::parse(&map.unwrap_or_default())? {
        let link = format!("pg_tblspc/{}", tablespace.oid);
        ensure!(directory.join(&link).is_dir(), not_a_backup(&link));
    }
    let end = || match label.from_standby {
        true => BackupEnd::Recorded(control.min_recovery_point(), control.min_recovery_timeline()),
        false => BackupEnd::InWal,
    };

    let run = begin(datadir::identity_of(&control))?;
    // Before the copying, so that forgetting to push the WAL costs no time.
    BackupWal::confirm(&run.cluster, &label, end(), Duration::ZERO)?;
    let tree = tree::Tree::scan(directory, control.layout())?;
    let ((), taken) =
        run.take(tree.bytes(), control.checksums_enabled().then_some(label.start), |intake| {
            tree.read_into(intake)?;
            [BackupLabel::PATH, pgreel_datadir::ControlFile::PATH]
                .iter()
                .try_for_each(|path| tree.read_file(intake, path.as_bytes()))
        })?;
    run.finish(&label, end(), taken)
}
