//! `expire`: decides which backups stay, finds all that they use, and only then removes the rest.
//!
//! Manifests go first and data last. So wherever it is cut off, every backup that is still listed is whole, and the
//! next run finds the remainder as unused.

mod live;
mod packs;
mod pin;
mod policy;
mod probe;
mod wal;

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, ensure};
use jiff::{SignedDuration, Timestamp};
use pgreel_base::{Progress, parallel, refused};
use pgreel_repo::backup::BackupId;
use pgreel_repo::{Cluster, Lease, Note, ObjectEntry, ObjectKind, SystemId, Work};
use serde::Serialize;

use live::Live;
use pgreel_history::ClusterHistory;
use pgreel_repo::notes::{self, Confirmation, DamagedPack, Pin};
pub use pin::{pin, unpin};
use policy::Choice;
pub use policy::Reason;
use probe::Probe;

/// An interrupted backup is taken up by the next one, unless that is this long in coming.
const DRAFT_LIFETIME: SignedDuration = SignedDuration::from_hours(7 * 24);
/// No writer takes this long over one object.
const STAGED_LIFETIME: SignedDuration = SignedDuration::from_hours(24);

#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// How many of the newest backups that can be restored stay.
    pub keep: Option<usize>,
    /// Every point this far back stays recoverable.
    pub window: Option<Duration>,
    pub dry_run: bool,
}

#[derive(Debug, Serialize)]
pub struct Report {
    pub system_id: SystemId,
    pub dry_run: bool,
    /// Other work that is running. If there is any, nothing was looked at or removed.
    pub deferred_by: Vec<String>,
    /// Oldest first.
    pub kept: Vec<Kept>,
    pub expired: Vec<BackupId>,
    pub removed_segments: u64,
    pub removed_packs: u64,
    pub rewritten_packs: u64,
    /// In a dry run, the part that rewriting packs frees is an estimate.
    pub freed_bytes: u64,
}

#[derive(Debug, Serialize)]
pub struct Kept {
    pub id: BackupId,
    pub reason: Reason,
    /// Whether the WAL after its end is kept too.
    pub continuous: bool,
}

/// The one way to the store for whatever removes. In a dry run it has no lease, and does nothing.
struct Remover<'a> {
    cluster: &'a Cluster,
    lease: Option<Lease>,
}

pub fn expire(cluster: &Cluster, options: Options, progress: &dyn Progress) -> Result<Report> {
    ensure!(
        options.keep.is_some() || options.window.is_some(),
        refused!("nothing says what to keep")
            .with_hint("give --keep N or --window DURATION, or put keep or window into the settings file.")
    );
    let remover =
        Remover { cluster, lease: (!options.dry_run).then(|| cluster.lease(Work::Expire)).transpose()? };
    let others = remover.lease.as_ref().map(Lease::others).transpose()?.unwrap_or_default();
    let mut report = Report {
        system_id: cluster.identity().system_id,
        dry_run: options.dry_run,
        deferred_by: others.iter().map(ToString::to_string).collect(),
        kept: Vec::new(),
        expired: Vec::new(),
        removed_segments: 0,
        removed_packs: 0,
        rewritten_packs: 0,
        freed_bytes: 0,
    };
    if !others.is_empty() {
        return Ok(report);
    }

    // Objects first: the history then knows the timeline of each, and what is archived meanwhile is not touched.
    let (now, objects) = (Timestamp::now(), cluster.objects()?);
    let history = ClusterHistory::take(cluster)?;
    let (choice, mut live) = choose(&history, &objects, options, now)?;
    let is_fresh = |draft: &ObjectEntry| now.duration_since(draft.modified) < DRAFT_LIFETIME;
    let keeps_draft = objects.iter().any(|object| object.kind == ObjectKind::Draft && is_fresh(object))
        && live.add_draft()?;
    let kept_wal = wal::KeptWal::of(&history, &choice, &objects);

    let infos = history.inventory.backups.iter();
    report.kept = infos.filter_map(|info| choice.describe(&info.id)).collect();
    let is_expired = |object: &&ObjectEntry| match &object.kind {
        ObjectKind::Manifest(id) => !choice.keeps(id),
        kind => *kind == ObjectKind::Draft && !keeps_draft,
    };
    let expired: Vec<&ObjectEntry> = objects.iter().filter(is_expired).collect();
    let id_of = |object: &&ObjectEntry| {
        if let ObjectKind::Manifest(id) = &object.kind { Some(id.clone()) } else { None }
    };
    report.expired = expired.iter().filter_map(id_of).collect();
    // Oldest first. Ids alone do not order the backups of one second.
    report.expired.sort_by_cached_key(|id| history.inventory.backups.iter().position(|info| info.id == *id));
    report.freed_bytes += remover.remove(expired.chunks(1))?;

    let is_dead = |object: &&ObjectEntry| matches!(object.kind, ObjectKind::Map(id) if !live.has_map(id));
    report.freed_bytes += remover.remove(objects.iter().filter(is_dead).collect::<Vec<_>>().chunks(1))?;
    kept_wal.remove_the_rest(&remover, &history, &objects, &mut report)?;
    packs::tidy(&remover, &live, &mut report, progress)?;

    remover.remove_notes::<Confirmation>(|name| name.parse().is_ok_and(|id| !choice.keeps(&id)))?;
    let packs: BTreeSet<String> = live.pack_ids().map(|id| id.to_string()).collect();
    remover.remove_notes::<DamagedPack>(|name| !packs.contains(name))?;
    remover.act(|| cluster.repository().sweep(now - STAGED_LIFETIME))?;
    Ok(report)
}

/// The backups to keep, and what they use. One that turns out to have lost a pack or WAL does not count, and the choice is
/// made again.
fn choose<'a>(
    history: &'a ClusterHistory,
    objects: &[ObjectEntry],
    options: Options,
    now: Timestamp,
) -> Result<(Choice<'a>, Live<'a>)> {
    let pins = notes::backups_with::<Pin>(&history.cluster)?;
    let mut broken: BTreeSet<BackupId> = history.broken_backups().into_keys().collect();
    let mut probe = Probe::new(history)?;
    loop {
        let choice = Choice::make(history, objects, &broken, &pins, options, now)?;
        let (mut live, known) = (Live::new(&history.cluster, &probe.damaged_packs)?, broken.len());
        for id in choice.ids() {
            if !live.add_backup(id)? {
                broken.insert(id.clone());
            }
        }
        for info in history.inventory.backups.iter().filter(|info| choice.keeps(&info.id)) {
            if !broken.contains(&info.id) && probe.finds_lost_wal(info)? {
                broken.insert(info.id.clone());
            }
        }
        if !probe.finds_damaged_packs(&live)? && broken.len() == known {
            for id in choice.ids().filter(|id| broken.contains(id)) {
                tracing::warn!(
                    "backup {id} cannot be restored, so it does not count; `pgreel verify` says why"
                );
            }
            return Ok((choice, live));
        }
    }
}

impl Remover<'_> {
    /// Changes the repository, if this is no dry run and the lease still holds.
    fn act<T>(&self, change: impl FnOnce() -> pgreel_base::Result<T>) -> pgreel_base::Result<Option<T>> {
        self.lease.as_ref().map(|lease| lease.confirm().and_then(|()| change())).transpose()
    }

    /// Removes groups in parallel, and each group's objects in order. Returns their size.
    fn remove<'a>(&self, groups: impl Iterator<Item = &'a [&'a ObjectEntry]> + Send) -> Result<u64> {
        let remove = |object: &&ObjectEntry| self.act(|| self.cluster.remove(object)).map(|_| object.size);
        let sizes = parallel::map(groups, self.cluster.repository().lookups(), |group| {
            group.iter().map(remove).sum::<pgreel_base::Result<u64>>()
        })?;
        Ok(sizes.into_iter().sum())
    }

    fn remove_notes<N: Note>(&self, is_stale: impl Fn(&str) -> bool) -> Result<()> {
        for note in self.cluster.list_notes::<N>()?.iter().filter(|note| is_stale(&note.name)) {
            self.act(|| self.cluster.delete_note::<N>(&note.name))?;
        }
        Ok(())
    }
}
