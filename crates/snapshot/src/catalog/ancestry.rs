//! Whether `pg_upgrade` made a cluster, and from what.
//!
//! `pg_upgrade` leaves no name of the old cluster behind. But it hands the new one the old one's next transaction id,
//! and its first act there is to write that id into `relfrozenxid` of every catalog. In `template0`, which nobody
//! changes afterwards, those rows stay for good. A cluster that was not upgraded still has the rows of the bootstrap.

use pgreel_base::{Result, unless_lost};
use pgreel_datadir::PAGE_SIZE;
use pgreel_repo::backup::Node;
use pgreel_repo::{Ancestry, Cluster};
use pgreel_wal::Xid;

use super::heap::tuples;
use crate::PageReader;

/// `pg_class` of `template0`.
pub const TEMPLATE_CATALOG: &str = "base/4/1259";
const MAX_CATALOG_LEN: u64 = 16 << 20;
/// The TOAST table of `pg_rewrite`. Unlike that of a table, its row is not rewritten by `initdb`.
const WITNESS: u32 = 2838;
const BOOTSTRAP_XID: Xid = Xid(1);
/// `pg_upgrade` uses fewer transactions than this before it comes to `template0`.
const SLACK: u32 = 12;

/// What the content of [`TEMPLATE_CATALOG`] shows, if anything.
pub fn ancestry_in(catalog: &[u8]) -> Option<Ancestry> {
    let tuples = catalog.as_chunks::<PAGE_SIZE>().0.iter().flat_map(tuples);
    let versions =
        tuples.filter(|(.., row)| row.oid() == WITNESS).map(|(_, written_by, _, row)| (written_by, row));
    // The row of the bootstrap may not have been pruned.
    let (written_by, row) = versions.max_by_key(|(written_by, _)| *written_by != BOOTSTRAP_XID)?;
    if written_by == BOOTSTRAP_XID {
        return Some(Ancestry::Initdb);
    }
    // The row ends with relfrozenxid and relminmxid, since all later columns are null.
    let frozen = u32::from_le_bytes(*row.0.last_chunk::<8>()?.first_chunk()?);
    Some(match written_by.0.wrapping_sub(frozen) {
        1..=SLACK => Ancestry::Upgrade { next_xid: frozen, uncertainty: 0 },
        // A vacuum against wraparound has moved it on, in place.
        _ => Ancestry::Upgrade { next_xid: written_by.0, uncertainty: SLACK },
    })
}

/// For a cluster that `setup` has not looked at. Each of its backups tells, so a damaged one is passed over.
pub fn ancestry_in_backups(cluster: &Cluster) -> Result<Option<Ancestry>> {
    for id in cluster.backup_ids()? {
        let Some(manifest) = unless_lost(cluster.manifest(&id))? else { continue };
        let Some(Node::File { size: size @ ..MAX_CATALOG_LEN, map }) =
            manifest.entry(TEMPLATE_CATALOG.as_bytes()).map(|entry| &entry.node)
        else {
            return Ok(None);
        };
        if let Some(catalog) = unless_lost(PageReader::new(cluster)?.file(map, *size))? {
            return Ok(ancestry_in(&catalog));
        }
    }
    Ok(None)
}
