//! `restore`: plans from summaries, lays a backup down, replays WAL natively up to the last checkpoint before the
//! target, and leaves a directory in which PostgreSQL does the rest.

mod conf;
mod files;
mod native;
mod old_copy;
mod plan;
mod settings;
mod site;
mod survey;
mod target;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use pgreel_datadir::{BackupLabel, ControlFile, Tablespace};
use pgreel_repo::backup::{BackupId, BackupInfo, Manifest, Node, Packs};
use pgreel_repo::{Cluster, Work};
use pgreel_wal::{Lsn, Timeline};
use serde::Serialize;

pub(crate) use native::replay;
pub use plan::Plan;
pub use settings::forget_recovery;
pub use survey::{Checkpoint, Survey};
pub use target::Target;

use crate::{Inventory, Progress};
use site::Site;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Action {
    #[default]
    Promote,
    Pause,
    Shutdown,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Replay {
    #[default]
    Native,
    Postgres,
}

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub directory: PathBuf,
    pub target: Target,
    pub exclusive: bool,
    pub timeline: Option<Timeline>,
    pub backup: Option<BackupId>,
    pub standby: bool,
    /// A standby's `primary_conninfo`.
    pub primary: Option<String>,
    pub action: Action,
    pub replay: Replay,
    /// Bytes for native replay.
    pub memory: u64,
    pub delta: bool,
    pub tablespace_map: Vec<(PathBuf, PathBuf)>,
    pub archive: bool,
    pub stop_at_gap: bool,
    pub dry_run: bool,
    /// The words that make a server run pgreel on this repository.
    pub program: Vec<OsString>,
}

#[derive(Debug, Serialize)]
pub struct Report {
    pub directory: String,
    pub dry_run: bool,
    pub system_id: pgreel_repo::SystemId,
    pub backup: BackupInfo,
    pub timeline: Timeline,
    pub target: Target,
    /// Everything before this position is part of the result.
    pub stop_lsn: Lsn,
    /// PostgreSQL replays from here.
    pub handover_lsn: Lsn,
    pub native_wal_bytes: u64,
    pub postgres_wal_bytes: u64,
    /// Where each tablespace goes, by the path that it had on the server.
    pub tablespaces: BTreeMap<String, String>,
    /// What was changed so that the copy starts, and does not harm the original.
    pub changes: Vec<String>,
    pub warnings: Vec<String>,
}

/// A backup whose manifest, label and control file have been read.
pub(crate) struct Base {
    pub manifest: Manifest,
    pub packs: Packs,
    pub control: ControlFile,
    pub label: Vec<u8>,
}

impl Base {
    pub(crate) fn open(cluster: &Cluster, id: &BackupId) -> Result<Base> {
        let (manifest, packs) = (cluster.manifest(id)?, cluster.packs()?);
        let read = |path: &str| match manifest.entry(path.as_bytes()).map(|entry| &entry.node) {
            Some(Node::File { size: size @ ..0x10_0000, map }) => Ok(packs.read_file(map, *size)?),
            _ => bail!("backup {id} has no usable {path}"),
        };
        let (control, label) = (ControlFile::parse(&read(ControlFile::PATH)?)?, read(BackupLabel::PATH)?);
        Ok(Base { manifest, packs, control, label })
    }
}

pub fn restore(cluster: &Cluster, request: &Request, progress: &dyn Progress) -> Result<Report> {
    // A repository that can only be read can still be restored from.
    let _lease = (!request.dry_run)
        .then(|| cluster.lease(Work::Restore).inspect_err(|error| tracing::debug!("no lease: {error}")));
    let inventory = Inventory::take(cluster)?;
    let plan = Plan::make(cluster, &inventory, request)?;
    let base = Base::open(cluster, &plan.backup.id)?;
    carry_out(&inventory, &plan, &base, request, progress)
}

pub(crate) fn carry_out(
    inventory: &Inventory,
    plan: &Plan,
    base: &Base,
    request: &Request,
    progress: &dyn Progress,
) -> Result<Report> {
    let cluster = &plan.route.cluster;
    let mut site =
        Site::inspect(request, cluster, base.control.layout(), plan.tablespaces(base).into_iter())?;
    let mut replay = native::Replayer::new(plan, request);
    replay.check_tablespaces(&site)?;

    let (mut changes, mut warnings) = (Vec::new(), plan.warnings.clone());
    if !request.dry_run {
        tracing::info!(
            "restoring backup {} to {}, on timeline {}",
            plan.backup.id,
            plan.target,
            plan.route.history.timeline()
        );
        site.claim(cluster)?;
        if let Some(aside) =
            old_copy::clear_wal(&site.root, cluster, inventory).context("cannot clear pg_wal")?
        {
            warnings.push(format!("WAL that may not be archived was moved to {}. If its commits are wanted, give it to `pgreel wal push`, and run this restore again before starting the server", aside.display()));
        }
        let handover = loop {
            files::lay_down(cluster, &base.manifest, &base.packs, &site, progress)?;
            site.occupied = true;
            if let Some(handover) = replay.attempt(base, &site, progress)? {
                break handover;
            }
        };
        settings::append(&site.root.join(BackupLabel::PATH), &handover.label)?;
        place_wal(plan, replay.handover_lsn(), &site)?;
        let configured = settings::configure(&site.root, request, plan, &base.control)?;
        site.finish(&handover.control)?;
        changes = configured.notes;
        warnings.extend(configured.warnings);
        if rustix::process::geteuid().is_root() {
            warnings.push("the files belong to root, as whom PostgreSQL does not run: give them to the server's user with chown -R".into());
        }
    }
    let (stop_lsn, handover_lsn) = (plan.survey.replayed_to(), replay.handover_lsn());
    warnings.extend(replay.notices);
    Ok(Report {
        directory: site.root.display().to_string(),
        dry_run: request.dry_run,
        system_id: cluster.identity().system_id,
        timeline: plan.route.history.timeline(),
        target: plan.target.clone(),
        stop_lsn,
        handover_lsn,
        native_wal_bytes: handover_lsn.0 - plan.backup.start_lsn.0,
        postgres_wal_bytes: stop_lsn.0.saturating_sub(handover_lsn.0),
        tablespaces: site
            .places()
            .iter()
            .map(|(old, new)| (old.display().to_string(), new.display().to_string()))
            .collect(),
        backup: plan.backup.clone(),
        changes,
        warnings,
    })
}

/// Puts into `pg_wal` what `wal fetch` does not serve: the unfinished segments that recovery reads.
fn place_wal(plan: &Plan, from: Lsn, site: &Site) -> Result<()> {
    let (wal, last) = (site.root.join("pg_wal"), plan.last_segment());
    std::fs::create_dir_all(wal.join("archive_status"))?;
    for number in plan.route.cluster.segment_size().number_of(from)..=last {
        if let Some(file) = plan.route.unfinished(number) {
            let name = plan.route.cluster.name_of(plan.route.segment(number));
            crate::fetch::deliver(file, &wal.join(name.to_string()))?;
        }
    }
    Ok(())
}

pub(crate) fn tablespaces_of(manifest: &Manifest) -> impl Iterator<Item = Tablespace> {
    manifest.entries.iter().filter_map(|entry| match &entry.node {
        Node::Tablespace { location } => Some(Tablespace {
            oid: entry.path().file_name()?.to_str()?.parse().ok()?,
            location: path_of(location),
        }),
        _ => None,
    })
}

fn path_of(bytes: &[u8]) -> PathBuf {
    OsStr::from_bytes(bytes).into()
}
