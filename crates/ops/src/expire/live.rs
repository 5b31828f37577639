//! The pages and maps that kept backups use, at a bit per page.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Mutex;

use pgreel_base::{Result, lock, parallel};
use pgreel_repo::Cluster;
use pgreel_repo::backup::{BackupId, Entry, FileMap, ListedPack, MapId, Node, PackId, Slots};

pub(super) struct Live<'a> {
    cluster: &'a Cluster,
    /// Every pack that is there.
    pub packs: BTreeMap<PackId, Pack>,
    /// Each with whether all of its packs are there and sound.
    maps: Mutex<HashMap<MapId, bool>>,
}

#[derive(Default)]
pub(super) struct Pack {
    /// Oldest first, and never empty.
    pub generations: Vec<ListedPack>,
    is_damaged: bool,
    slots: Mutex<Slots>,
}

impl Pack {
    pub(super) fn slots(&self) -> Slots {
        lock(&self.slots).clone()
    }

    pub(super) fn is_dead(&self) -> bool {
        *lock(&self.slots) == Slots::default()
    }
}

impl<'a> Live<'a> {
    pub(super) fn new(cluster: &'a Cluster, damaged: &BTreeSet<String>) -> Result<Live<'a>> {
        let mut packs = BTreeMap::<PackId, Pack>::new();
        for listed in cluster.list_packs()? {
            let pack = packs.entry(listed.id).or_default();
            pack.generations.push(listed);
            pack.is_damaged = damaged.contains(&listed.id.to_string());
        }
        Ok(Live { cluster, packs, maps: Mutex::default() })
    }

    /// Says whether all of the backup's packs are there and sound. What it uses of a damaged one is live all the same.
    pub(super) fn add_backup(&mut self, id: &BackupId) -> Result<bool> {
        self.add(&self.cluster.manifest(id)?.entries, false)
    }

    /// Says whether the draft is of any use.
    pub(super) fn add_draft(&mut self) -> Result<bool> {
        match self.cluster.draft() {
            Err(error) if error.is_loss() => Ok(false),
            draft => self.add(&draft?, true).map(|_| true),
        }
    }

    fn add(&self, entries: &[Entry], is_draft: bool) -> Result<bool> {
        let add = |entry: &Entry| match &entry.node {
            Node::File { size, map } => match self.add_file(map, *size, is_draft) {
                Err(error) if is_draft && error.is_loss() => Ok(false),
                whole => whole,
            },
            _ => Ok(true),
        };
        Ok(!parallel::map(entries, self.cluster.repository().lookups(), add)?.contains(&false))
    }

    fn add_file(&self, map: &FileMap, size: u64, is_draft: bool) -> Result<bool> {
        let shared = if let FileMap::Shared(id) = map { Some(*id) } else { None };
        if let Some(whole) = shared.and_then(|id| lock(&self.maps).get(&id).copied()) {
            return Ok(whole);
        }
        let mut whole = true;
        for run in self.cluster.load_map(map, size)?.chunk_by(|a, b| a.address.pack == b.address.pack) {
            // A backup takes up a draft's pages only from packs that were never rewritten.
            let usable = |pack: &&Pack| !is_draft || pack.generations.iter().all(|it| it.generation == 0);
            match self.packs.get(&run[0].address.pack).filter(usable) {
                Some(pack) => {
                    let mut slots = lock(&pack.slots);
                    run.iter().for_each(|page| slots.insert(page.address.slot));
                    whole &= !pack.is_damaged;
                }
                None => whole = false,
            }
        }
        lock(&self.maps).extend(shared.map(|id| (id, whole)));
        Ok(whole)
    }

    pub(super) fn has_map(&self, id: MapId) -> bool {
        lock(&self.maps).contains_key(&id)
    }

    /// The packs that are in use.
    pub(super) fn pack_ids(&self) -> impl Iterator<Item = PackId> {
        self.packs.iter().filter(|(_, pack)| !pack.is_dead()).map(|(id, _)| *id)
    }
}
