//! A second repository with a retention of its own, which `sync` fills, and which must do without the first.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use pgreel_history::ClusterHistory;
use pgreel_ops::verify::{verify, verify_and_mend};
use pgreel_repo::backup::BackupId;
use pgreel_repo::notes::{self, Pin};
use pgreel_repo::{Repository, SystemId};
use pgreel_store::{Clock, Memory};

use crate::server::SYSTEM_ID;
use crate::world::World;

pub struct SecondRepository {
    store: Memory,
    repository: Repository,
    /// Every backup that it has ever listed.
    seen: BTreeSet<BackupId>,
    /// Whether the first repository has ever lacked WAL that it was not given before.
    may_have_gaps: bool,
}

impl SecondRepository {
    pub fn new([store_clock, host_clock]: &[Clock; 2]) -> Result<SecondRepository> {
        let store = Memory::new(store_clock.clone());
        let repository = Repository::in_memory(&store, host_clock.clone())?;
        Ok(SecondRepository { store, repository, seen: BTreeSet::new(), may_have_gaps: false })
    }

    fn history(&self) -> Result<Option<ClusterHistory>> {
        Ok(self.repository.cluster(SystemId(SYSTEM_ID))?.as_ref().map(ClusterHistory::take).transpose()?)
    }
}

fn has_gaps(history: &ClusterHistory) -> bool {
    history.timelines.iter().any(|wal| !history.missing(wal).is_empty())
}

impl World {
    /// What may happen to the copy after each step of the first repository.
    pub fn tend_copy(&mut self) -> Result<()> {
        let Some(mut copy) = self.copy.take() else { return Ok(()) };
        match self.random.u8(..10) {
            0..5 => self.sync(&mut copy)?,
            5 => self.in_copy(&mut copy, World::expire).context("in the copy")?,
            6 if self.is_harmed => self.mend(&copy)?,
            _ => {}
        }
        self.copy = Some(copy);
        Ok(())
    }

    /// The first repository is gone, and every point that the copy lists must restore.
    pub fn check_copy(&mut self) -> Result<()> {
        let Some(mut copy) = self.copy.take() else { return Ok(()) };
        self.store.vanish_after(Some(0));
        self.in_copy(&mut copy, World::check_alone).context("in the copy")
    }

    fn check_alone(&mut self) -> Result<()> {
        let report = verify(self.cluster.repository(), None, &())?.clusters.remove(0);
        ensure!(report.faults.is_empty(), "damage was passed on: {:#?}", report.faults);
        let (history, reached) = (ClusterHistory::take(&self.cluster)?, self.tally.points_reached);
        for (id, problem) in history.broken_backups() {
            ensure!(history.failed.contains_key(&id), "backup {id} came without its WAL: {problem}");
        }
        self.status()?.timelines.iter().try_for_each(|timeline| self.check_windows(&history, timeline))?;
        self.tally.points_in_copies += self.tally.points_reached - reached;
        Ok(())
    }

    /// Takes a step with the copy in the place of the first repository.
    fn in_copy(&mut self, copy: &mut SecondRepository, step: fn(&mut World) -> Result<()>) -> Result<()> {
        let Some(cluster) = copy.repository.cluster(SystemId(SYSTEM_ID))? else { return Ok(()) };
        self.steps.push("in the copy:".into());
        let pinned = std::mem::replace(&mut self.pinned, notes::backups_with::<Pin>(&cluster)?);
        let first = (
            std::mem::replace(&mut self.cluster, cluster),
            std::mem::replace(&mut self.store, copy.store.clone()),
        );
        // A copy that lags lacks WAL, as a repository does that has lost some.
        let is_harmed = std::mem::replace(&mut self.is_harmed, true);
        step(self)?;
        ((self.cluster, self.store), self.pinned, self.is_harmed) = (first, pinned, is_harmed);
        Ok(())
    }

    /// It may die after any write, and the first repository may be deleted after any read.
    fn sync(&mut self, copy: &mut SecondRepository) -> Result<()> {
        let (changes, reads) = match self.random.u8(..5) {
            0 => (Some(self.random.u64(..16)), None),
            1 => (None, Some(self.random.u64(..80))),
            _ => (None, None),
        };
        self.steps.push(format!(
            "sync, cut off after {changes:?} changes, or with nothing left after {reads:?} reads"
        ));
        let (source, before, keys) =
            (ClusterHistory::take(&self.cluster)?, copy.history()?, copy.store.keys());
        let has_backup = before.as_ref().is_some_and(|before| !before.inventory.backups.is_empty());
        copy.may_have_gaps |= self.is_harmed
            || has_gaps(&source)
            || before.is_some() && !source.inventory.horizon.kept_from.is_empty();

        copy.store.limit_changes(changes);
        self.store.vanish_after(reads);
        let outcome = pgreel_ops::sync::sync(self.cluster.repository(), &copy.repository, None, &());
        copy.store.limit_changes(None);
        self.store.vanish_after(None);
        self.pass(Duration::from_mins(11));
        let is_complete = match outcome.map_err(|error| pgreel_ops::describe(&error)) {
            Ok(report) => {
                ensure!(
                    report.complete || self.is_harmed || !source.broken_backups().is_empty(),
                    "nothing was harmed, but {report:#?}"
                );
                report.complete && reads.is_none()
            }
            Err(error) if error.may_pass() && changes.or(reads).is_some() => {
                self.tally.syncs_cut_off += 1;
                false
            }
            Err(error) => return Err(error.into()),
        };

        let is_data =
            |key: &&String| ["/wal/", "/packs/", "/backups/", "/pins/"].iter().any(|it| key.contains(it));
        let left = copy.store.keys();
        ensure!(keys.iter().filter(is_data).all(|key| left.contains(key)), "sync removed something");
        let Some(after) = copy.history()? else { return Ok(()) };
        ensure!(copy.may_have_gaps || !has_gaps(&after), "sync left a gap");
        if let Some(before) = before.filter(|_| has_backup) {
            ensure_nothing_returned(&before, &after, &copy.seen, is_complete)?;
        }
        copy.seen.extend(after.inventory.backups.iter().map(|info| info.id.clone()));
        if is_complete {
            ensure_up_to_date(&source, &after, &copy.seen)?;
        } else if self.random.u8(..3) == 0 {
            self.in_copy(copy, World::check_alone).context("in the copy")?;
        }
        Ok(())
    }

    fn mend(&mut self, copy: &SecondRepository) -> Result<()> {
        let offered = copy.store.keys();
        let report = verify_and_mend(self.cluster.repository(), &copy.repository, None, &())?;
        self.steps.push("verify mends from the copy".into());
        // A pack of the copy may lack the pages of backups that it has expired.
        for fault in report.clusters[0].faults.iter().filter(|fault| !fault.object.contains("/packs/")) {
            ensure!(!offered.contains(&fault.object), "the copy has {}, but it is not mended", fault.object);
        }
        self.tally.objects_mended += report.mended.len() as u64;
        Ok(())
    }
}

/// What the copy has expired stays away. WAL may return for the sake of a backup that it never had.
fn ensure_nothing_returned(
    before: &ClusterHistory,
    after: &ClusterHistory,
    seen: &BTreeSet<BackupId>,
    is_complete: bool,
) -> Result<()> {
    let is_new = |id| before.inventory.backup(id).is_none();
    let new: Vec<_> = after.inventory.backups.iter().filter(|info| is_new(&info.id)).collect();
    ensure!(new.iter().all(|info| !seen.contains(&info.id)), "an expired backup came back");
    for segment in after.inventory.segments.iter().map(|archived| archived.segment).filter(|_| is_complete) {
        let has_returned = !before.inventory.has(segment) && before.inventory.horizon.has_passed(segment);
        let is_needed = |info| after.timelines[0].numbers(after.needed_by(info)).contains(&segment.number);
        ensure!(
            !has_returned || new.iter().copied().any(is_needed),
            "{segment:?} was expired, and came back"
        );
    }
    Ok(())
}

fn ensure_up_to_date(
    source: &ClusterHistory,
    copy: &ClusterHistory,
    seen: &BTreeSet<BackupId>,
) -> Result<()> {
    let (broken, inventory) = (source.broken_backups(), &copy.inventory);
    for info in source.inventory.backups.iter().filter(|info| !broken.contains_key(&info.id)) {
        ensure!(seen.contains(&info.id), "backup {} was not copied", info.id);
    }
    for segment in source.inventory.segments.iter().map(|archived| archived.segment) {
        ensure!(
            inventory.has(segment) || inventory.horizon.has_passed(segment),
            "{segment:?} was not copied"
        );
    }
    Ok(())
}
