//! `verify`: reads every object back, and says what any damage costs.
//!
//! What it finds is left as notes, so that `status` shows it, `expire` does not count on it, and no new backup shares it.

mod backups;
mod index;
mod mend;
mod mend_packs;
mod wal;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use anyhow::Result;
use jiff::Timestamp;
use pgreel_base::{Error, ErrorKind, Progress, lock, parallel};
use pgreel_repo::backup::{BackupId, BackupInfo};
use pgreel_repo::{Cluster, Note, ObjectEntry, ObjectKind, Repository, Role, SystemId, Work};
use pgreel_wal::Timeline;
use serde::Serialize;

pub use mend::verify_and_mend;

use crate::choose_cluster;
use pgreel_history::ClusterHistory;
use pgreel_history::{BackupProblem, DamagedSegment, Gap, Loss, Reach, TimelineStatus};
use pgreel_repo::notes::{self, LAST, Pin, Verification};

#[derive(Debug, Serialize)]
pub struct Report {
    /// Nothing is damaged or missing.
    pub sound: bool,
    /// Among the objects that belong to no readable cluster.
    pub faults: Vec<Fault>,
    pub clusters: Vec<ClusterReport>,
    /// What was taken from another repository.
    pub mended: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct ClusterReport {
    pub system_id: SystemId,
    pub sound: bool,
    pub objects: u64,
    pub stored_bytes: u64,
    pub backups: u64,
    pub segments: u64,
    pub faults: Vec<Fault>,
    /// Oldest first, then those whose manifests cannot be read.
    pub broken_backups: Vec<BrokenBackup>,
    pub missing_histories: Vec<Timeline>,
    pub gaps: Vec<Gap>,
    pub damage: Vec<DamagedSegment>,
    /// What can still be recovered.
    pub timelines: Vec<TimelineStatus>,
}

/// An object that is damaged or missing.
#[derive(Debug, Serialize)]
pub struct Fault {
    pub object: String,
    pub problem: String,
}

#[derive(Debug, Serialize)]
pub struct BrokenBackup {
    pub id: BackupId,
    pub problem: String,
    /// Absent if an earlier backup and the WAL make up for it, or if its place in time is unknown.
    pub loss: Option<Loss>,
}

/// The problem of each object that has one, by key.
#[derive(Default)]
struct Faults(Mutex<BTreeMap<String, String>>);

/// One cluster's verification.
struct Check<'a> {
    cluster: &'a Cluster,
    faults: Faults,
    progress: &'a dyn Progress,
}

/// Verifies the `wanted` cluster, or else every one. An outage is an error, and damage is a result.
pub fn verify(repository: &Repository, wanted: Option<SystemId>, progress: &dyn Progress) -> Result<Report> {
    let (faults, ids) = (Faults::default(), repository.cluster_ids()?);
    faults.note(repository.check_keyring())?;
    if faults.note(repository.first_cluster())? == Some(None) && !ids.is_empty() {
        faults.note::<()>(Err(Error::missing("first-cluster")))?;
    }
    let mut clusters = Vec::new();
    if wanted.is_some() {
        clusters.push(choose_cluster(repository, wanted)?);
    } else {
        for id in ids {
            match repository.listed_cluster(id) {
                Err(error) if error.kind() == ErrorKind::TooNew => {
                    tracing::warn!("cluster {id} is not verified: {}", error.message());
                }
                found => clusters.extend(faults.note(found)?.flatten()),
            }
        }
        clusters.sort_by_key(Cluster::registered);
    }
    let run = |cluster| Check { cluster, faults: Faults::default(), progress }.run();
    let clusters: Vec<ClusterReport> = clusters.iter().map(run).collect::<Result<_>>()?;
    let faults = faults.take();
    Ok(Report {
        sound: faults.is_empty() && clusters.iter().all(|cluster| cluster.sound),
        faults,
        clusters,
        mended: Vec::new(),
    })
}

impl Check<'_> {
    fn run(self) -> Result<ClusterReport> {
        let cluster = self.cluster;
        // A repository that can only be read can still be verified.
        let _lease = cluster.lease(Work::Verify).inspect_err(|error| tracing::debug!("no lease: {error}"));
        let pins = notes::backups_with::<Pin>(cluster)?;
        // Backups first: all that a listed one uses is then among the objects.
        let mut history = ClusterHistory::take(cluster)?;
        let objects = cluster.objects()?;
        let stored_bytes = objects.iter().map(|object| object.size).sum();
        self.progress.begin("verifying", stored_bytes);

        let stands_alone = |object: &&ObjectEntry| {
            matches!(
                object.kind,
                ObjectKind::Other
                    | ObjectKind::Draft
                    | ObjectKind::Wal(_, Role::Superseded | Role::DamageNote)
            )
        };
        self.read_back(objects.iter().filter(stands_alone))?;
        wal::check(&self, &mut history, &objects)?;
        history.failed.retain(|_, problem| !matches!(problem, BackupProblem::Damaged(_)));
        let mut broken = history.broken_backups();
        let mut damaged = backups::check(&self, &history.inventory, &objects)?;
        let inventory = &history.inventory;
        let listed = inventory.backups.iter().map(|info| &info.id);
        let listed: BTreeSet<_> = listed.chain(inventory.unreadable.iter().map(|(id, _)| id)).collect();
        for id in pins.iter().filter(|id| !listed.contains(id)) {
            damaged.insert(id.clone(), "it is pinned, but its manifest is missing".into());
        }
        // Faults of WAL are not listed in the note: they have their own, which a repair removes at once.
        let noted = damaged.keys().cloned().collect();
        broken.extend(damaged.into_iter().map(|(id, reason)| (id, BackupProblem::Damaged(reason))));

        let Reach { timelines, gaps, damage } = Reach::of(&history, &broken)?;
        let dated = inventory.backups.iter().filter_map(|info| {
            let (id, problem) = broken.remove_entry(&info.id)?;
            Some(BrokenBackup { id, problem: problem.to_string(), loss: loss_of(info, &history, &timelines) })
        });
        let mut broken_backups: Vec<BrokenBackup> = dated.collect();
        broken_backups.extend(broken.into_iter().map(|(id, problem)| BrokenBackup {
            id,
            problem: problem.to_string(),
            loss: None,
        }));
        let (faults, missing_histories) = (self.faults.take(), history.without_history.clone());
        let counts = [faults.len(), broken_backups.len(), missing_histories.len(), gaps.len(), damage.len()];
        let sound = counts == [0; 5];
        cluster.repository().confirm_present()?;
        self.leave(
            LAST,
            Some(&Verification { time: Timestamp::now(), success: sound, broken_backups: noted }),
        );
        Ok(ClusterReport {
            system_id: cluster.identity().system_id,
            sound,
            objects: objects.len() as u64,
            stored_bytes,
            backups: listed.len() as u64,
            segments: inventory.segments.len() as u64,
            faults,
            broken_backups,
            missing_histories,
            gaps,
            damage,
            timelines,
        })
    }

    /// Checks objects for which nothing else has a use.
    fn read_back<'a>(&self, objects: impl Iterator<Item = &'a ObjectEntry> + Send) -> Result<()> {
        parallel::map(objects, self.cluster.repository().transfers(), |object| {
            self.progress.advance(object.size);
            self.faults.note(self.cluster.check(object))
        })?;
        Ok(())
    }

    /// Writes or removes a note. The result of verifying stands even if that fails.
    fn leave<N: Note>(&self, name: &str, note: Option<&N>) {
        let left = match note {
            Some(note) => self.cluster.put_note(name, note),
            None => self.cluster.delete_note::<N>(name),
        };
        if let Err(error) = left {
            tracing::warn!("the result is not recorded in the repository: {error}");
        }
    }
}

/// The span that only this backup could have restored.
fn loss_of(backup: &BackupInfo, history: &ClusterHistory, timelines: &[TimelineStatus]) -> Option<Loss> {
    let leading = history.timelines.iter().zip(timelines).filter(|(line, _)| line.leads_from(backup));
    let covers = |status: &TimelineStatus| {
        status.windows.iter().any(|window| (window.start_lsn..=window.end_lsn).contains(&backup.end_lsn))
    };
    if leading.clone().any(|(_, status)| covers(status)) {
        return None;
    }
    let lost_until = leading.filter_map(|(_, status)| status.loss_at(backup.end_lsn).lost_until).min();
    Some(Loss { lost_from: Some(backup.time), lost_until })
}

impl Faults {
    /// Takes note of damage, and passes on any other error.
    fn note<T>(&self, result: pgreel_base::Result<T>) -> pgreel_base::Result<Option<T>> {
        match result {
            Err(error) if error.is_loss() => {
                self.add(&error);
                Ok(None)
            }
            other => other.map(Some),
        }
    }

    fn add(&self, loss: &Error) {
        let (key, problem) = loss.lost_object().unwrap_or(("", loss.message()));
        lock(&self.0).entry(key.to_owned()).or_insert_with(|| problem.to_owned());
    }

    fn take(&self) -> Vec<Fault> {
        std::mem::take(&mut *lock(&self.0))
            .into_iter()
            .map(|(object, problem)| Fault { object, problem })
            .collect()
    }
}
