//! What the repository already holds of each file, from the last backup and from an interrupted one.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use jiff::Timestamp;
use pgreel_base::Progress;
use pgreel_history::Backups;
use pgreel_repo::backup::{Address, BackupId, FileMap, Manifest, Node, PackId, Packs, Page, PageHash};
use pgreel_repo::{Cluster, Hold};
use pgreel_wal::Lsn;

pub(super) struct Baseline {
    cluster: Cluster,
    /// Those that may be shared.
    packs: Packs,
    parent: Option<Manifest>,
    draft: HashMap<Vec<u8>, Node>,
    /// The packs from which the draft's pages may be taken up.
    drafted_packs: BTreeSet<PackId>,
}

/// The earlier versions of one file.
#[derive(Default)]
pub(super) struct Known {
    versions: Vec<Vec<Option<Page>>>,
    /// The parent's map, which has just been read back.
    pub map: Option<FileMap>,
    /// The blocks that the parent found corrupt, with its pages.
    corrupt_blocks: Vec<u32>,
    parents_hashes: Vec<PageHash>,
}

impl Baseline {
    pub(super) fn load(cluster: &Cluster, full: bool, progress: &dyn Progress) -> Result<Baseline> {
        let parent = match Backups::read(cluster)?.readable.pop().filter(|_| !full) {
            Some(info) => match unless_lost(cluster.manifest(&info.id))? {
                None => pgreel_snapshot::note_damage(cluster, |_| false).map(|()| None)?,
                readable => readable,
            },
            None => None,
        };
        let mut unusable = BTreeSet::new();
        if let Some(parent) = &parent {
            unusable = pgreel_snapshot::read_back(cluster, parent, progress)?.unusable_packs;
        }
        let damaged = pgreel_repo::notes::damaged_packs(cluster)?;
        let packs =
            cluster.packs()?.without(|id| unusable.contains(&id) || damaged.contains(&id.to_string()));

        let draft = unless_lost(cluster.draft())?.unwrap_or_default();
        let mut drafted_packs = BTreeSet::new();
        if !draft.is_empty() {
            tracing::info!("taking up a backup that was interrupted");
            // A pack from before the last manifest may be shared with a backup, which a full one must not be.
            let after: Option<Timestamp> =
                if parent.is_none() { cluster.last_manifest_time()? } else { None };
            // A draft may name packs that were never written, or that lost its pages when they were rewritten.
            let is_intact =
                |pack: &pgreel_repo::backup::ListedPack| pack.generation == 0 && Some(pack.modified) > after;
            drafted_packs = pgreel_snapshot::read_back_draft(cluster, &packs, &draft, is_intact, progress)?;
        }
        let draft = draft.into_iter().map(|entry| (entry.path, entry.node)).collect();
        Ok(Baseline { cluster: cluster.clone(), packs, parent, draft, drafted_packs })
    }

    pub(super) fn parent(&self) -> Option<&BackupId> {
        self.parent.as_ref().map(|manifest| &manifest.info.id)
    }

    /// What `expire` must leave alone for a backup that starts at `start`.
    pub(super) fn hold(&self, start: Lsn) -> Hold {
        Hold {
            draft: !self.drafted_packs.is_empty(),
            ..Hold::new(self.parent().cloned(), start..Lsn(u64::MAX))
        }
    }

    pub(super) fn known(&self, path: &[u8]) -> Result<Known> {
        let mut known = Known::default();
        if let Some(parent) = &self.parent
            && let Some(Node::File { size, map }) = parent.entry(path).map(|entry| &entry.node)
            && let Some(pages) = unless_lost(self.cluster.load_map(map, *size))?
        {
            let corrupt = parent.info.corrupt_blocks.iter().filter(|corrupt| corrupt.path.as_bytes() == path);
            known.corrupt_blocks = corrupt.map(|corrupt| corrupt.block).collect();
            if !known.corrupt_blocks.is_empty() {
                known.parents_hashes = pages.iter().map(|page| page.hash).collect();
            }
            known.map = Some(map.clone());
            known.add(pages, |pack| self.packs.get(pack).is_some());
        }
        if let Some(Node::File { size, map }) = self.draft.get(path)
            && let Some(pages) = unless_lost(self.cluster.load_map(map, *size))?
        {
            known.add(pages, |pack| self.drafted_packs.contains(&pack));
        }
        Ok(known)
    }
}

impl Known {
    fn add(&mut self, pages: Vec<Page>, is_usable: impl Fn(PackId) -> bool) {
        self.versions
            .push(pages.into_iter().map(|page| is_usable(page.address.pack).then_some(page)).collect());
    }

    /// Where this page of the file is stored, if it had the same content before.
    pub(super) fn find(&self, number: usize, hash: &PageHash) -> Option<Address> {
        let mut earlier = self.versions.iter().filter_map(|pages| *pages.get(number)?);
        earlier.find(|page| page.hash == *hash).map(|page| page.address)
    }

    /// Whether the parent found this very content corrupt. It stays so, also if checksums are turned off.
    pub(super) fn was_corrupt(&self, number: usize, block: u32, hash: &PageHash) -> bool {
        self.corrupt_blocks.contains(&block) && self.parents_hashes.get(number) == Some(hash)
    }
}

/// Damage to an earlier backup only means that this one stores more.
fn unless_lost<T>(result: pgreel_base::Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.is_loss() => {
            tracing::warn!("{}", error.message());
            Ok(None)
        }
        other => Ok(Some(other?)),
    }
}
