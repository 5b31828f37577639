//! What the repository already holds of each file, from the last backup and from an interrupted one.

use std::collections::HashMap;

use anyhow::Result;
use pgreel_repo::backup::{Address, BackupId, FileMap, Manifest, Node, Packs, Page, PageHash};
use pgreel_repo::{Cluster, notes};

use pgreel_history::Backups;

pub(super) struct Baseline {
    cluster: Cluster,
    packs: Packs,
    parent: Option<Manifest>,
    draft: HashMap<Vec<u8>, Node>,
    /// A full backup takes up a draft's pages only from packs written after this time, which no backup shares.
    draft_after: Option<jiff::Timestamp>,
}

/// The earlier versions of one file.
#[derive(Default)]
pub(super) struct Known {
    versions: Vec<Vec<Option<Page>>>,
    /// The parent's map, which has just been read back.
    pub map: Option<FileMap>,
}

impl Baseline {
    pub(super) fn load(cluster: &Cluster, full: bool) -> Result<Baseline> {
        let newest = Backups::read(cluster)?.readable.pop();
        let parent = newest
            .as_ref()
            .filter(|_| !full)
            .map(|info| unless_lost(cluster.manifest(&info.id)))
            .transpose()?
            .flatten();
        let draft = unless_lost(cluster.draft())?.unwrap_or_default();
        if !draft.is_empty() {
            tracing::info!("taking up a backup that was interrupted");
        }
        let damaged = notes::damaged_packs(cluster)?;
        Ok(Baseline {
            cluster: cluster.clone(),
            packs: cluster.packs()?.without(|id| damaged.contains(&id.to_string())),
            draft_after: newest.filter(|_| parent.is_none()).map(|info| info.time),
            parent,
            draft: draft.into_iter().map(|entry| (entry.path, entry.node)).collect(),
        })
    }

    pub(super) fn parent(&self) -> Option<&BackupId> {
        self.parent.as_ref().map(|manifest| &manifest.info.id)
    }

    pub(super) fn known(&self, path: &[u8]) -> Result<Known> {
        let mut known = Known::default();
        let of_parent =
            self.parent.as_ref().and_then(|manifest| manifest.entry(path)).map(|entry| &entry.node);
        for (node, is_draft) in [(of_parent, false), (self.draft.get(path), true)] {
            let Some(Node::File { size, map }) = node else { continue };
            let Some(pages) = unless_lost(self.cluster.load_map(map, *size))? else { continue };
            // A draft may name packs that were never written, or that lost its pages when they were rewritten. And a
            // pack that has gone missing must not be missing from this backup too.
            let usable = |page: &Page| {
                let intact = |pack: &pgreel_repo::backup::ListedPack| {
                    pack.generation == 0 && Some(pack.modified) > self.draft_after
                };
                self.packs.get(page.address.pack).is_some_and(|pack| !is_draft || intact(pack))
            };
            known.versions.push(pages.into_iter().map(|page| Some(page).filter(usable)).collect());
            if !is_draft {
                known.map = Some(map.clone());
            }
        }
        Ok(known)
    }
}

impl Known {
    /// Where this page of the file is stored, if it had the same content before.
    pub(super) fn find(&self, number: usize, hash: &PageHash) -> Option<Address> {
        let mut earlier = self.versions.iter().filter_map(|pages| *pages.get(number)?);
        earlier.find(|page| page.hash == *hash).map(|page| page.address)
    }
}

/// Damage to an earlier backup only means that this one stores more.
fn unless_lost<T>(result: pgreel_base::Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.is_loss() => {
            tracing::warn!("{error}");
            Ok(None)
        }
        other => Ok(Some(other?)),
    }
}
