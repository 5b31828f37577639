//! Freeing the space of dead pages.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use pgreel_base::{Error, ErrorKind, Progress, Result, parallel};
use pgreel_repo::backup::{BackupId, Bundle, ListedPack, PackId};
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
    /// Work reads a pack in the generation that it listed, so these are not rewritten or moved. `None` means all.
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
            let is_old = |pack: &&ListedPack| keys.contains(cluster.object_of_pack(pack).as_str());
            Some(cluster.list_packs()?.iter().filter(is_old).map(|pack| pack.id).collect())
        } else {
            None
        };
        Ok(Limits {
            removable,
            held: Some(packs_of(cluster, &Vec::from_iter(claims.backups.iter().cloned()))?),
        })
    }

    pub(super) fn may_remove(&self, id: &PackId) -> bool {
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

/// Returns the bytes that this frees. One that lies in a bundle stays until the bundle is replaced.
fn remove(remover: &Remover, pack: &ListedPack) -> Result<u64> {
    match pack.within {
        None => remover.act(|| remover.cluster.remove_pack(pack)).map(|_| pack.stored_bytes),
        Some(_) => Ok(0),
    }
}

/// Removes the packs, and the whole bundles, that nothing uses. This needs no room.
pub(super) fn remove_dead(
    remover: &Remover,
    live: &mut Live,
    limits: &Limits,
    report: &mut Report,
) -> Result<()> {
    let (cluster, threads) = (remover.cluster, remover.cluster.repository().lookups());
    let dead: BTreeMap<_, _> =
        live.packs.iter().filter(|(id, pack)| pack.is_dead() && limits.may_remove(id)).collect();
    let generations = dead.values().flat_map(|pack| &pack.generations);
    let sizes = parallel::map(generations, threads, |pack| remove(remover, pack))?;

    let is_dead = |bundle: &mut Bundle| bundle.packs().all(|pack| dead.contains_key(&pack.id));
    let mut bundles: Vec<Bundle> = live.bundles.extract_if(.., is_dead).collect();
    // Whatever an unreadable bundle holds, no backup misses it.
    if live.is_whole && limits.removable.is_none() {
        bundles.append(&mut live.unreadable_bundles);
    }
    parallel::map(&bundles, threads, |bundle| remover.act(|| cluster.remove_bundle(bundle.id)))?;

    let staying: BTreeSet<PackId> = live.bundles.iter().flat_map(Bundle::packs).map(|pack| pack.id).collect();
    report.removed_packs += dead.keys().filter(|id| !staying.contains(id)).count() as u64;
    report.freed_bytes +=
        sizes.into_iter().chain(bundles.iter().map(|bundle| bundle.stored_bytes)).sum::<u64>();
    Ok(())
}

/// What [`rewrite_sparse`] leaves.
#[derive(Default)]
pub(super) struct Settled {
    /// The live packs that may be moved, each in the one place that counts.
    pub packs: BTreeMap<PackId, ListedPack>,
    /// The size of the new generations whose old ones still lie in bundles.
    pub doubled_bytes: u64,
}

pub(super) fn rewrite_sparse(
    remover: &Remover,
    live: &Live,
    limits: &Limits,
    report: &mut Report,
    progress: &dyn Progress,
) -> Result<Settled> {
    let (cluster, repository) = (remover.cluster, remover.cluster.repository());
    let (mut settled, mut newest) = (Settled::default(), Vec::new());
    for (id, pack) in live.packs.iter().filter(|(id, pack)| !pack.is_dead() && limits.may_rewrite(id)) {
        let Some(best) = best_generation(cluster, pack)? else { continue };
        let others = pack.generations.iter().filter(|&other| other != best);
        report.freed_bytes += others.map(|other| remove(remover, other)).sum::<Result<u64>>()?;
        settled.packs.insert(*id, *best);
        // The next generation's name must be free.
        if pack.generations.iter().all(|other| other.generation <= best.generation || other.within.is_none())
        {
            newest.push((pack, best));
        }
    }

    let shares = parallel::map(newest, repository.lookups(), |(pack, listed)| {
        let share = unless_damaged(cluster.live_share(listed, &pack.slots()))?;
        Ok::<_, Error>(share.filter(|&share| share < WORTH_KEEPING).map(|share| (pack, listed, share)))
    })?;
    let mut sparse: Vec<_> = shares.into_iter().flatten().collect();
    // The emptiest first, since they need the least room and free the most.
    sparse.sort_by(|a, b| a.2.total_cmp(&b.2).then(a.0.first_user().cmp(&b.0.first_user())));
    progress.begin("rewriting packs", sparse.iter().map(|(_, listed, _)| listed.stored_bytes).sum());
    let rewritten = parallel::map(sparse, repository.transfers(), |(pack, listed, share)| {
        let written = match remover.act(|| cluster.repack(listed, &pack.slots())) {
            Err(error) if error.kind() == ErrorKind::Full => {
                tracing::warn!("there is no room to rewrite pack {}, so a later run does that", listed.id);
                None
            }
            written => unless_damaged(written)?,
        };
        progress.advance(listed.stored_bytes);
        let Some(written) = written else { return Ok(None) };
        let estimate =
            ListedPack { stored_bytes: (listed.stored_bytes as f64 * share) as u64, ..listed.next() };
        remove(remover, listed).map(|removed| Some((written.unwrap_or(estimate), removed)))
    })?;
    for (written, removed) in rewritten.into_iter().flatten() {
        report.rewritten_packs += 1;
        report.freed_bytes += removed.saturating_sub(written.stored_bytes);
        settled.doubled_bytes += written.stored_bytes.saturating_sub(removed);
        settled.packs.insert(written.id, written);
    }
    Ok(settled)
}

/// The generation to keep. A run that was cut off leaves two, or one in two places, and may not have read the newer one back.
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
