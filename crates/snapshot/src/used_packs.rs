//! Which packs some files point into.

use std::collections::BTreeSet;

use pgreel_base::{Result, unless_lost};
use pgreel_repo::Cluster;
use pgreel_repo::backup::{Entry, Node, PackId};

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
