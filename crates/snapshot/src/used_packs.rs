//! Which packs some files point into.

use std::collections::BTreeSet;

use pgreel_base::{Result, unless_lost};
use pgreel_repo::Cluster;
use pgreel_repo::backup::{BackupId, Entry, Node, PackId};

/// The missing objects that a backup needs, as far as a listing raises the suspicion. Only then are its maps read.
pub fn missing_objects(cluster: &Cluster, id: &BackupId) -> Result<BTreeSet<String>> {
    if !cluster.packs()?.is_suspect() {
        return Ok(BTreeSet::new());
    }
    let Some(manifest) = unless_lost(cluster.manifest(id))? else { return Ok(BTreeSet::new()) };
    // The first listing may have been taken while `expire` moved packs.
    let (used, packs) = (used_packs(cluster, manifest.entries.iter())?, cluster.packs()?);
    let missing = used.into_iter().filter(|&pack| packs.get(pack).is_none()).map(|pack| packs.missing(pack));
    Ok(missing.filter_map(|error| Some(error.lost_object()?.0.to_owned())).collect())
}

/// A file whose map is lost counts for nothing.
pub(crate) fn used_packs<'a>(
    cluster: &Cluster,
    entries: impl Iterator<Item = &'a Entry> + Send,
) -> Result<BTreeSet<PackId>> {
    let packs_of = |entry: &Entry| -> Result<BTreeSet<PackId>> {
        let Node::File { size, map } = &entry.node else { return Ok(BTreeSet::new()) };
        let pages = unless_lost(cluster.load_map(map, *size))?.unwrap_or_default();
        let runs = pages.chunk_by(|a, b| a.address.pack == b.address.pack);
        Ok(runs.map(|run| run[0].address.pack).collect())
    };
    Ok(cluster.map_files(entries, |entry| entry.size(), packs_of)?.into_iter().flatten().collect())
}
