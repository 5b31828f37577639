//! Every pack, every page of every backup against its hash, and the files that a restore parses.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use pgreel_base::parallel;
use pgreel_history::Inventory;
use pgreel_repo::backup::{BackupId, PackId, PackListing};
use pgreel_repo::notes::{self, BrokenBackup, DamagedPack};
use pgreel_repo::{ObjectEntry, ObjectKind};
use pgreel_snapshot::{Audit, Findings, PageReader, check_start_files};

use super::Check;

/// Returns the backups whose files are not all usable, each with the reason.
pub(super) fn check(
    check: &Check,
    inventory: &Inventory,
    objects: &[ObjectEntry],
) -> Result<BTreeMap<BackupId, String>> {
    let (cluster, pages) = (check.cluster, PageReader::new(check.cluster)?);
    let ids: Vec<BackupId> = inventory.backups.iter().map(|info| info.id.clone()).collect();
    let audit = Audit { cluster, packs: &pages.packs, most_unread: 0, progress: check.progress };
    let listing = cluster.pack_listing()?;
    let Findings { faults, damaged_packs, mut broken, maps, .. } = audit.run(&listing.packs, &ids)?;
    check_bundles(check, &listing)?;
    for id in &ids {
        if !broken.contains_key(id)
            && let Some(problem) = check_start_files(&pages, &cluster.manifest(id)?)?
        {
            broken.insert(id.clone(), problem);
        }
    }
    faults.values().for_each(|fault| check.faults.add(fault));
    for (id, error) in &inventory.unreadable {
        check.faults.add(error);
        broken.insert(id.clone(), "its manifest is damaged".to_owned());
    }
    check.read_back(
        objects.iter().filter(|object| matches!(object.kind, ObjectKind::Map(id) if !maps.contains(&id))),
    )?;

    let time = cluster.repository().now();
    let damaged_packs: BTreeSet<String> = damaged_packs.iter().map(PackId::to_string).collect();
    for mended in notes::damaged_packs(cluster)?.difference(&damaged_packs) {
        check.leave::<DamagedPack>(mended, None);
    }
    damaged_packs.iter().for_each(|name| check.leave(name, Some(&DamagedPack { time })));
    let noted = notes::backups_with::<BrokenBackup>(cluster)?;
    for id in &ids {
        let note = broken.get(id).map(|problem| BrokenBackup::new(time, problem));
        if note.is_some() || noted.contains(id) {
            check.leave(id.as_str(), note.as_ref());
        }
    }
    if !ids.is_empty() {
        pgreel_snapshot::note_all_checked(cluster);
    }
    Ok(broken)
}

/// All of the bundles but the packs in them.
fn check_bundles(check: &Check, listing: &PackListing) -> Result<()> {
    let unreadable = listing.unreadable.iter().map(|(_, error)| error);
    unreadable.chain(&listing.contents_fault).for_each(|fault| check.faults.add(fault));
    parallel::map(&listing.bundles, check.cluster.repository().lookups(), |bundle| {
        check.faults.note(check.cluster.check_bundle_head(bundle))
    })?;
    Ok(())
}
