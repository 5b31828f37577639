//! `sync`: brings a second repository up to date with the first, and takes nothing from it.
//!
//! The copy is whole after every write. WAL goes first, a timeline at a time, and a backup's manifest goes last. What
//! cannot be read back from the original is left out and reported, and all else goes on.

mod backups;
mod destination;
mod follow;
mod marks;
mod packs;
mod segments;
mod tails;
mod wal;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use jiff::Timestamp;
use pgreel_base::{Error, ErrorKind, Progress, Result, lock};
use pgreel_history::ClusterHistory;
use pgreel_repo::backup::BackupId;
use pgreel_repo::notes::{self, CopyProgress, LAST, LastSync};
use pgreel_repo::{Cluster, Profile, Repository, SystemId};
use serde::Serialize;

pub use destination::{forget, open_destination};
pub use follow::follow;
use wal::Position;

#[derive(Debug, Serialize)]
pub struct Report {
    pub repository: String,
    pub destination: String,
    /// Nothing was left out for a fault.
    pub complete: bool,
    /// The clusters that could not be read.
    pub faults: Vec<Fault>,
    pub clusters: Vec<ClusterReport>,
}

/// What was copied this time.
#[derive(Debug, Serialize)]
pub struct ClusterReport {
    pub system_id: SystemId,
    pub backups: Vec<BackupId>,
    pub segments: u64,
    pub stored_bytes: u64,
    pub faults: Vec<Fault>,
}

/// Something that the copy should have, and cannot be given.
#[derive(Clone, Debug, Serialize)]
pub struct Fault {
    pub object: String,
    pub problem: String,
}

/// One cluster in the original and in the copy.
#[derive(Clone)]
struct Pair {
    source: Cluster,
    copy: Cluster,
}

/// What one pass has copied, and what it could not.
struct Tally<'a> {
    progress: &'a dyn Progress,
    backups: Mutex<Vec<BackupId>>,
    segments: AtomicU64,
    stored_bytes: AtomicU64,
    /// Each problem by its object.
    faults: Mutex<BTreeMap<String, String>>,
}

/// Copies the `wanted` cluster, or else every one. An outage is an error, and damage is a result.
pub fn sync(
    source: &Repository,
    copy: &Repository,
    wanted: Option<SystemId>,
    progress: &dyn Progress,
) -> anyhow::Result<Report> {
    let (pairs, faults) = Pair::all(source, copy, wanted)?;
    let clusters: Vec<_> = pairs.iter().map(|pair| pair.sync(progress)).collect::<Result<_>>()?;
    Ok(Report {
        repository: source.location().to_string(),
        destination: copy.location().to_string(),
        complete: faults.is_empty() && clusters.iter().all(|cluster| cluster.faults.is_empty()),
        faults,
        clusters,
    })
}

impl Pair {
    /// Registers in the copy each cluster that it lacks. Also gives those that cannot be read.
    fn all(
        source: &Repository,
        copy: &Repository,
        wanted: Option<SystemId>,
    ) -> Result<(Vec<Pair>, Vec<Fault>)> {
        copy.confirm_present()?;
        if copy.take_keyring(source)? {
            tracing::info!("the original's new passphrase now opens the copy, and so does the earlier one");
        }
        let (mut pairs, mut faults) = (Vec::new(), Vec::new());
        for id in wanted.map_or_else(|| source.cluster_ids(), |id| Ok(vec![id]))? {
            match source.listed_cluster(id) {
                Ok(Some(cluster)) => pairs.push(Pair::of(cluster, copy)?),
                Ok(None) => {}
                Err(error) if error.is_loss() || error.kind() == ErrorKind::TooNew => {
                    faults.push(Fault { object: format!("cluster {id}"), problem: error.message().into() });
                }
                Err(error) => return Err(error),
            }
        }
        source.confirm_present()?;
        Ok((pairs, faults))
    }

    fn of(source: Cluster, copy: &Repository) -> Result<Pair> {
        let id = source.identity().system_id;
        if let Err(error) = copy.take_registration(source.repository(), id) {
            source.repository().confirm_present()?;
            return Err(error.while_doing(copy.location()));
        }
        let profile = source.repository().profile(id)?;
        if profile != Profile::default() && profile != copy.profile(id)? {
            copy.put_profile(id, &profile)?;
        }
        let registered = copy.cluster(id)?.ok_or_else(|| Error::missing(format!("cluster {id}")))?;
        let pair = Pair { copy: registered.matching(source.identity())?, source };
        // Before any data, so that the next run knows the copy for one even if this one dies.
        let known: Option<LastSync> = notes::readable(&pair.copy, LAST)?;
        if known.is_none_or(|known| known.repository_id != pair.source.repository().id()) {
            pair.note_in_copy(None, 0)?;
        }
        Ok(pair)
    }

    fn sync(&self, progress: &dyn Progress) -> Result<ClusterReport> {
        let (tally, time) = (Tally::new(progress), self.source.repository().now());
        let (history, mut position) = wal::sync(self, &tally)?;
        position.tails.settle();
        // The first backups may take hours. Meanwhile the original's `expire` must know which WAL the copy lacks.
        let name = CopyProgress::name(self.copy.repository().location());
        if notes::readable::<CopyProgress>(&self.source, &name)?.is_none() {
            self.note_in_original(time, &position, BTreeSet::new(), 0);
        }
        backups::sync(self, &history, &tally)?;
        let report = tally.report(self);
        self.record(time, &position, ids_of(&history), report.faults.len())?;
        Ok(report)
    }

    /// Leaves the notes from which `status` tells the lag, on either side.
    fn record(
        &self,
        time: Timestamp,
        at: &Position,
        backups: BTreeSet<BackupId>,
        faults: usize,
    ) -> Result<()> {
        self.copy.repository().confirm_present()?;
        self.note_in_copy(Some(time), faults as u64)?;
        self.note_in_original(time, at, backups, faults as u64);
        Ok(())
    }

    fn note_in_copy(&self, time: Option<Timestamp>, faults: u64) -> Result<()> {
        let source = self.source.repository();
        let (repository, repository_id) = (source.location().to_string(), source.id().to_owned());
        self.copy.put_note(LAST, &LastSync { repository, repository_id, time, faults })
    }

    fn note_in_original(&self, time: Timestamp, at: &Position, backups: BTreeSet<BackupId>, faults: u64) {
        let copy = self.copy.repository();
        let progress = CopyProgress {
            repository: copy.location().to_string(),
            repository_id: copy.id().to_owned(),
            time,
            next_segments: at.next.clone(),
            streamed_at: at.tails.streamed_at,
            backups,
            faults,
        };
        // The host that keeps the copy may have only the right to read the original.
        if let Err(error) = replace_progress(&self.source, &CopyProgress::name(copy.location()), &progress) {
            tracing::debug!("the original will not show this copy: {error}");
        }
    }
}

/// A copy that was moved, or whose address is now written another way, would otherwise seem to lag for ever.
fn replace_progress(source: &Cluster, name: &str, progress: &CopyProgress) -> Result<()> {
    source.put_note(name, progress)?;
    for other in source.list_notes::<CopyProgress>()?.iter().filter(|other| other.name != name) {
        let known: Option<CopyProgress> = notes::readable(source, &other.name)?;
        if known.is_some_and(|known| known.repository_id == progress.repository_id) {
            source.delete_note::<CopyProgress>(&other.name)?;
        }
    }
    Ok(())
}

fn ids_of(ClusterHistory { inventory, .. }: &ClusterHistory) -> BTreeSet<BackupId> {
    let unreadable = inventory.unreadable.iter().map(|(id, _)| id);
    inventory.backups.iter().map(|info| &info.id).chain(unreadable).cloned().collect()
}

impl<'a> Tally<'a> {
    fn new(progress: &'a dyn Progress) -> Tally<'a> {
        let (backups, segments, stored_bytes, faults) = Default::default();
        Tally { progress, backups, segments, stored_bytes, faults }
    }

    fn add_bytes(&self, bytes: u64) {
        self.stored_bytes.fetch_add(bytes, Relaxed);
    }

    fn add_fault(&self, object: impl ToString, problem: impl ToString) {
        lock(&self.faults).entry(object.to_string()).or_insert_with(|| problem.to_string());
    }

    /// Takes note of damage that keeps `object` from the copy, and passes on any other error.
    fn unless_lost<T>(&self, pair: &Pair, object: impl ToString, result: Result<T>) -> Result<Option<T>> {
        match result {
            Err(error) if error.is_loss() => {
                // A repository that is being removed has lost nothing that is worth a report.
                pair.source.repository().confirm_present()?;
                self.add_fault(object, error.message());
                let _is_the_same_error = crate::damage::noting::<()>(&pair.source, Err(error.into()));
                Ok(None)
            }
            other => other.map(Some),
        }
    }

    fn report(&self, pair: &Pair) -> ClusterReport {
        let faults = lock(&self.faults).clone().into_iter();
        ClusterReport {
            system_id: pair.source.identity().system_id,
            backups: lock(&self.backups).clone(),
            segments: self.segments.load(Relaxed),
            stored_bytes: self.stored_bytes.load(Relaxed),
            faults: faults.map(|(object, problem)| Fault { object, problem }).collect(),
        }
    }
}
