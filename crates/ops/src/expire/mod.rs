//! `expire`: decides which backups stay, finds all that they and running work use, and only then removes the rest.
//!
//! Manifests go first and data last. So wherever it is cut off, every backup that is still listed is whole, and the
//! next run finds the remainder as unused.

mod bundles;
mod calendar;
mod choice;
mod claims;
mod live;
mod named;
mod packs;
mod pass;
mod pin;
mod policy;
mod present;
mod probe;
mod remover;
mod wal;

use anyhow::Result;
use jiff::Timestamp;
use pgreel_base::{Error, ErrorKind, Progress, refused};
use pgreel_repo::backup::BackupId;
use pgreel_repo::{Cluster, Repository, SystemId, Work};
use serde::Serialize;

pub use choice::Reason;
pub use claims::{HeldForCopy, HeldWal};
pub use pin::{pin, unpin};
pub use policy::Policy;
use remover::{Access, Remover};

/// On a full disk, one pass removes manifests, one removes data, and one has a lease for the rest.
const MOST_PASSES: usize = 5;

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub policy: Policy,
    /// If there are any, these go and all others stay, whatever the policy.
    pub backups: Vec<BackupId>,
    /// Gives up an interrupted backup's data, and the WAL that is held for restored directories.
    pub reclaim: bool,
    pub dry_run: bool,
}

/// What is to go.
#[derive(Clone, Copy)]
enum Scope<'a> {
    Policy(&'a Policy),
    Named(&'a [BackupId]),
    /// Only what failed backups left.
    Leftovers,
}

#[derive(Debug, Serialize)]
pub struct Report {
    pub system_id: SystemId,
    pub dry_run: bool,
    /// Absent if backups were named.
    pub policy: Option<Policy>,
    pub window_start: Option<Timestamp>,
    /// Running work that holds everything. If there is any, nothing was removed.
    pub deferred_by: Vec<String>,
    /// Running work that holds a part.
    pub held_by: Vec<String>,
    pub held_wal: Vec<HeldWal>,
    pub held_for_copies: Vec<HeldForCopy>,
    /// Oldest first.
    pub kept: Vec<Kept>,
    pub expired: Vec<BackupId>,
    pub removed_segments: u64,
    pub removed_packs: u64,
    pub rewritten_packs: u64,
    /// Those that went into a new bundle.
    pub combined_packs: u64,
    /// In a dry run, the part that rewriting packs frees is an estimate.
    pub freed_bytes: u64,
}

#[derive(Debug, Serialize)]
pub struct Kept {
    pub id: BackupId,
    pub reason: Reason,
    /// Whether the WAL after its end is kept too.
    pub continuous: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pin_note: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pinned_until: Option<Timestamp>,
}

pub fn expire(cluster: &Cluster, options: &Options, progress: &dyn Progress) -> Result<Report> {
    let scope = match options.backups.as_slice() {
        [] if options.policy.is_empty() => {
            let hint = "give --keep N, --window DURATION or --keep-daily N and its like, or put them into the settings file.";
            return Err(refused!("nothing says what to keep").with_hint(hint).into());
        }
        [] => Scope::Policy(&options.policy),
        named => Scope::Named(named),
    };
    Ok(run(cluster, scope, options, progress)?)
}

/// If the disk is full or nearly so, frees what failed backups left, so that archiving goes on. No backup and no WAL is
/// removed.
pub fn reclaim(repository: &Repository, progress: &dyn Progress) {
    if !repository.is_short_of_space() {
        return;
    }
    let free = |id| match repository.cluster(id)? {
        Some(cluster) => Ok(run(&cluster, Scope::Leftovers, &Options::default(), progress)?.removed_packs),
        None => Ok(0),
    };
    for id in repository.cluster_ids().unwrap_or_default() {
        match free(id) {
            Ok(0) => {}
            Ok(_) => tracing::info!(
                "the repository's disk is nearly full, so what the failed backup stored was removed"
            ),
            Err::<_, Error>(error) => tracing::warn!("cannot free what a failed backup stored: {error}"),
        }
    }
}

fn run(cluster: &Cluster, scope: Scope, options: &Options, progress: &dyn Progress) -> Result<Report, Error> {
    let mut report = Report {
        system_id: cluster.identity().system_id,
        dry_run: options.dry_run,
        policy: if let Scope::Policy(policy) = scope { Some(*policy) } else { None },
        window_start: None,
        deferred_by: Vec::new(),
        held_by: Vec::new(),
        held_wal: Vec::new(),
        held_for_copies: Vec::new(),
        kept: Vec::new(),
        expired: Vec::new(),
        removed_segments: 0,
        removed_packs: 0,
        rewritten_packs: 0,
        combined_packs: 0,
        freed_bytes: 0,
    };
    for passes in 1..=MOST_PASSES {
        let access = match (!options.dry_run).then(|| cluster.lease(Work::Expire)) {
            None => Access::DryRun,
            Some(Ok(lease)) => Access::Leased(lease),
            Some(Err(error)) if error.kind() == ErrorKind::Full => Access::DiskFull,
            Some(Err(error)) => return Err(error),
        };
        let (remover, before) = (Remover { cluster, access }, (report.freed_bytes, report.expired.len()));
        let outcome = pass::run(&remover, scope, options.reclaim, &mut report, progress);
        match (&remover.access, outcome) {
            // The lease is short, so a slow store can make it lapse. Other work may have run since.
            (Access::Leased(lease), Err(error))
                if error.may_pass() && !lease.is_held() && passes < MOST_PASSES =>
            {
                tracing::info!("beginning again: {}", error.message());
            }
            (_, Err(error)) => return Err(error),
            (Access::DiskFull, Ok(())) if (report.freed_bytes, report.expired.len()) != before => {}
            (Access::DiskFull, Ok(())) => {
                tracing::warn!("the repository's disk is still full, and nothing more may be removed");
                break;
            }
            (_, Ok(())) => break,
        }
    }
    Ok(report)
}

fn no_such_backup(cluster: &Cluster, id: &BackupId) -> Error {
    refused!("cluster {} has no backup {id}", cluster.identity().system_id)
        .with_hint("`pgreel status` lists the backups, and --cluster names another cluster.")
}
