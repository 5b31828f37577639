//! Freeing the space of dead pages.

use std::collections::{BTreeSet, HashSet};

use pgreel_base::{Error, ErrorKind, Progress, Result, parallel};
use pgreel_repo::backup::{BackupId, ListedPack, PackId};
use pgreel_repo::{Cluster, ObjectEntry, ObjectKind};

use super::Report;
use super::choice::Choice;
use super::claims::Claims;
use super::live::{Live, Pack};
use super::remover::Remover;

/// A pack is rewritten if less of it is live. So dead pages take about as much room as live ones at most, and
/// rewriting frees about as much as it writes at least.
const WORTH_KEEPING: f64 = 0.5;

/// Which packs may be touched while other work runs.
pub(super) struct Limits {
    /// Of the packs that no kept backup uses, those that may go. `None` means all.
    removable: Option<BTreeSet<PackId>>,
    /// Work reads a pack in the generation that it listed, so these are not rewritten. `None` means all.
    held: Option<BTreeSet<PackId>>,
}

impl Limits {
    /// The manifests of the `expired` backups must still be there.
    pub(super) fn of(
        remover: &Remover,
        claims: &Claims,
        choice: &Choice,
        expired: &[BackupId],
        objects: &[ObjectEntry],
    ) -> Result<Limits> {
        let cluster = remover.cluster;
        // If a held backup has no manifest, there is no telling what it uses.
        if claims.all_packs || claims.backups.iter().any(|id| !choice.keeps(id)) {
            return Ok(Limits { removable: Some(BTreeSet::new()), held: None });
        }
        let removable = if claims.has_writer {
            // The new packs of a running backup look as dead as the leftovers of a failed one.
            Some(packs_of(cluster, expired)?)
        } else if remover.is_disk_full() {
            // A backup may have begun since the look at the leases.
            let packs = objects.iter().filter(|object| object.kind == ObjectKind::Pack);
            let keys: HashSet<&str> = packs.map(ObjectEntry::key).collect();
            let is_old = |pack: &&ListedPack| keys.contains(cluster.key_of_pack(pack).as_str());
            Some(cluster.list_packs()?.iter().filter(is_old).map(|pack| pack.id).collect())
        } else {
            None
        };
        Ok(Limits {
            removable,
            held: Some(packs_of(cluster, &Vec::from_iter(claims.backups.iter().cloned()))?),
        })
    }

    fn may_remove(&self, id: &PackId) -> bool {
        self.removable.as_ref().is_none_or(|removable| removable.contains(id))
    }

    fn may_rewrite(&self, id: &PackId) -> bool {
        self.held.as_ref().is_some_and(|held| !held.contains(id))
    }
}

/// As far as their manifests and maps can be read.
fn packs_of(cluster: &Cluster, backups: &[BackupId]) -> Result<BTreeSet<PackId>> {
    if backups.is_empty() {
        return Ok(BTreeSet::new());
    }
    let mut live = Live::new(cluster, &BTreeSet::new())?;
    for id in backups {
        pgreel_base::unless_lost(live.add_backup(id))?;
    }
    Ok(live.pack_ids().collect())
}

fn remove(remover: &Remover, pack: &ListedPack) -> Result<u64> {
    remover.act(|| remover.cluster.remove_pack(pack)).map(|_| pack.stored_bytes)
}

pub(super) fn remove_dead(
    remover: &Remover,
    live: &Live,
    limits: &Limits,
    report: &mut Report,
) -> Result<()> {
    let dead: Vec<_> =
        live.packs.iter().filter(|(id, pack)| pack.is_dead() && limits.may_remove(id)).collect();
    let generations = dead.iter().flat_map(|(_, pack)| &pack.generations);
    let sizes =
        parallel::map(generations, remover.cluster.repository().lookups(), |pack| remove(remover, pack))?;
    report.removed_packs += dead.len() as u64;
    report.freed_bytes += sizes.iter().sum::<u64>();
    Ok(())
}

pub(super) fn rewrite_sparse(
    remover: &Remover,
    live: &Live,
    limits: &Limits,
    report: &mut Report,
    progress: &dyn Progress,
) -> Result<()> {
    let (cluster, repository) = (remover.cluster, remover.cluster.repository());
    let mut settled: Vec<(&Pack, &ListedPack)> = Vec::new();
    for (_, pack) in live.packs.iter().filter(|(id, pack)| !pack.is_dead() && limits.may_rewrite(id)) {
        let Some(best) = best_generation(cluster, pack)? else { continue };
        let others = pack.generations.iter().filter(|&other| other != best);
        report.freed_bytes += others.map(|other| remove(remover, other)).sum::<Result<u64>>()?;
        settled.push((pack, best));
    }

    let shares = parallel::map(settled, repository.lookups(), |(pack, listed)| {
        let share = unless_damaged(cluster.live_share(listed, &pack.slots()))?;
        Ok::<_, Error>(share.filter(|&share| share < WORTH_KEEPING).map(|share| (pack, listed, share)))
    })?;
    let mut sparse: Vec<_> = shares.into_iter().flatten().collect();
    // The emptiest first, since they need the least room and free the most.
    sparse.sort_by(|(.., a), (.., b)| a.total_cmp(b));
    progress.begin("rewriting packs", sparse.iter().map(|(_, listed, _)| listed.stored_bytes).sum());
    let freed = parallel::map(sparse, repository.transfers(), |(pack, listed, share)| {
        let written = match remover.act(|| cluster.repack(listed, &pack.slots())) {
            Err(error) if error.kind() == ErrorKind::Full => {
                tracing::warn!("there is no room to rewrite pack {}, so a later run does that", listed.id);
                None
            }
            written => unless_damaged(written)?,
        };
        progress.advance(listed.stored_bytes);
        let Some(written) = written else { return Ok(None) };
        let written = written.unwrap_or((listed.stored_bytes as f64 * share) as u64);
        remove(remover, listed).map(|removed| Some(removed.saturating_sub(written)))
    })?;
    report.rewritten_packs += freed.iter().flatten().count() as u64;
    report.freed_bytes += freed.iter().flatten().sum::<u64>();
    Ok(())
}

/// The generation to keep. A run that was cut off leaves two, and may not have read the newer one back.
fn best_generation<'a>(cluster: &Cluster, pack: &'a Pack) -> Result<Option<&'a ListedPack>> {
    if let [only] = pack.generations.as_slice() {
        return Ok(Some(only));
    }
    for listed in pack.generations.iter().rev() {
        if unless_damaged(cluster.check_pack(listed, &pack.slots()))?.is_some() {
            return Ok(Some(listed));
        }
    }
    Ok(None)
}

/// A damaged pack is left as it is, for whatever can still be read from it.
pub(super) fn unless_damaged<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.is_loss() => {
            tracing::warn!("{error}");
            Ok(None)
        }
        other => other.map(Some),
    }
}
