//! Mending packs: the lost pages come from the other repository, and then the damaged objects go.

use std::collections::{BTreeMap, BTreeSet};

use pgreel_base::{Result, unless_lost};
use pgreel_repo::backup::{BackupId, Bundle, Entry, ListedPack, Node, PackId, Slots};
use pgreel_repo::{Cluster, Lease};
use pgreel_snapshot::UsedSlots;

use super::ClusterReport;

/// Returns the names of what it has written, and of the damaged objects that it has replaced.
pub(super) fn run(
    ours: &Cluster,
    theirs: &Cluster,
    found: &ClusterReport,
    lease: &Lease,
) -> Result<Vec<String>> {
    let names: Vec<&str> =
        found.faults.iter().filter_map(|it| Some(it.object.split_once("/packs/")?.1)).collect();
    if names.is_empty() {
        return Ok(Vec::new());
    }
    let is_faulty = |key: &str| found.faults.iter().any(|fault| fault.object == key);
    let mut faulty: BTreeSet<PackId> =
        names.iter().filter_map(|name| name.split('-').next()?.parse().ok()).collect();
    for bundle in ours.pack_listing()?.lost.iter().filter(|bundle| is_faulty(&ours.bundle_key(bundle.id))) {
        faulty.extend(bundle.packs().map(|pack| pack.id));
    }
    let mut mended = take_pages(ours, theirs, &faulty)?;
    let listing = ours.pack_listing()?;
    let replaced = replaced_packs(ours, &listing.packs, &faulty)?;

    for pack in replaced.iter().filter(|pack| pack.within.is_none()) {
        lease.while_held(|| ours.remove_pack(pack))?;
        mended.push(ours.key_of_pack(pack));
    }
    for bundle in listing.bundles.iter().filter(|bundle| is_faulty(&ours.bundle_key(bundle.id))) {
        if rewrite(ours, bundle, &replaced, lease)? {
            mended.push(ours.bundle_key(bundle.id));
        }
    }
    // Whatever an unreadable bundle holds, no backup misses it.
    for (bundle, _) in listing.unreadable.iter().filter(|_| found.broken_backups.is_empty()) {
        lease.while_held(|| ours.remove_bundle(bundle.id))?;
        mended.push(ours.bundle_key(bundle.id));
    }
    if ours.record_bundles(&ours.pack_listing()?, false)? && listing.contents_fault.is_some() {
        mended.push(ours.contents_key());
    }
    Ok(mended)
}

/// The slots of these packs that the backups use, as far as their manifests and maps can be read.
fn used_slots(
    ours: &Cluster,
    backups: &[BackupId],
    packs: &BTreeSet<PackId>,
) -> Result<BTreeMap<PackId, Slots>> {
    let used = UsedSlots::default();
    for id in backups {
        let Some(manifest) = unless_lost(ours.manifest(id))? else { continue };
        let add = |entry: &Entry| {
            let Node::File { size, map } = &entry.node else { return Ok(()) };
            unless_lost(ours.load_map(map, *size)).map(|pages| used.add(&pages.unwrap_or_default()))
        };
        ours.map_files(&manifest.entries, |entry| entry.size(), add)?;
    }
    Ok(used.by_pack().into_iter().filter(|(pack, _)| packs.contains(pack)).collect())
}

/// Backup by backup, since the other repository may have the pages of only some.
fn take_pages(ours: &Cluster, theirs: &Cluster, faulty: &BTreeSet<PackId>) -> Result<Vec<String>> {
    let (offered, mut written) = (theirs.packs()?, Vec::new());
    for id in ours.backup_ids()? {
        let own = ours.packs()?;
        for (pack, wanted) in used_slots(ours, &[id], faulty)? {
            let Some(offered) = offered.get(pack) else { continue };
            let outcome = match own.get(pack) {
                None => ours.take_pack(theirs, offered, &wanted).map(Some),
                Some(own) => ours.complete_pack(own, (theirs, offered), &wanted),
            };
            written.extend(unless_lost(outcome)?.flatten().map(|pack| ours.key_of_pack(&pack)));
        }
    }
    Ok(written)
}

/// The damaged generations that readers do not use, and from which nothing can be read that the one in use lacks and a
/// backup needs. Sound ones stay for whoever is reading them, until `expire`.
fn replaced_packs(
    ours: &Cluster,
    listed: &[ListedPack],
    faulty: &BTreeSet<PackId>,
) -> Result<Vec<ListedPack>> {
    let (used, mut replaced) = (used_slots(ours, &ours.backup_ids()?, faulty)?, Vec::new());
    for all in listed.chunk_by(|a, b| a.id == b.id).filter(|all| all.len() > 1 && faulty.contains(&all[0].id))
    {
        let Some((newest, older)) = all.split_last() else { continue };
        let (Some(wanted), (kept, true)) = (used.get(&newest.id), readable_slots(ours, newest)?) else {
            continue;
        };
        for pack in older {
            let (slots, is_sound) = readable_slots(ours, pack)?;
            if !is_sound && (kept.covers(wanted) || kept.covers(&slots)) {
                replaced.push(*pack);
            }
        }
    }
    Ok(replaced)
}

/// With whether that is all of the pack.
fn readable_slots(ours: &Cluster, pack: &ListedPack) -> Result<(Slots, bool)> {
    let mut slots = Slots::default();
    let is_sound = unless_lost(ours.scan_pack(pack, |slot, _, _| slots.insert(slot)))?.is_some();
    Ok((slots, is_sound))
}

/// Replaces a bundle by one without these packs, unless another pack in it is damaged. Says whether it did.
fn rewrite(ours: &Cluster, bundle: &Bundle, without: &[ListedPack], lease: &Lease) -> Result<bool> {
    let staying: Vec<ListedPack> = bundle.packs().filter(|pack| !without.contains(pack)).collect();
    let Some(packs) = unless_lost(ours.lift_packs(&staying))? else { return Ok(false) };
    if !packs.is_empty() {
        let new = ours.new_bundle(packs);
        if !ours.store_bundle(&new)? {
            return lease.while_held(|| ours.remove_bundle(new.id)).map(|()| false);
        }
    }
    lease.while_held(|| ours.remove_bundle(bundle.id)).map(|()| true)
}
