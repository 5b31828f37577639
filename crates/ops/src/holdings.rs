//! Every object of a cluster.

use anyhow::Result;
use pgreel_repo::{Cluster, Held};

use crate::parallel;

/// Fails on any listing error.
pub(crate) fn list(cluster: &Cluster) -> Result<Vec<Held>> {
    let (mut folders, mut objects) = (vec![String::new()], Vec::new());
    while !folders.is_empty() {
        let (level, threads) = (std::mem::take(&mut folders), cluster.repository().lookups());
        for (below, found) in parallel::map(level, threads, |folder| cluster.holdings_in(&folder))? {
            folders.extend(below);
            objects.extend(found);
        }
    }
    cluster.repository().confirm_present()?;
    Ok(objects)
}
