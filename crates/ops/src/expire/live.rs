//! The pages and maps that kept backups use, at a bit per page.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Mutex;

use pgreel_base::{Result, lock};
use pgreel_repo::Cluster;
use pgreel_repo::backup::{BackupId, Bundle, Entry, FileMap, ListedPack, MapId, Node, PackId, Slots};

pub(super) struct Live<'a> {
    cluster: &'a Cluster,
    /// Every pack that is there.
    pub packs: BTreeMap<PackId, Pack>,
    pub bundles: Vec<Bundle>,
    /// Bundles of which nothing says what they hold.
    pub unreadable_bundles: Vec<Bundle>,
    /// Whether the backups have all their packs, and none of them is known to be damaged.
    pub is_whole: bool,
    backups: usize,
    /// Each with whether all of its packs are there and sound.
    maps: Mutex<HashMap<MapId, bool>>,
}

/// A file of a backup, both by their positions.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct User {
    pub backup: usize,
    file: usize,
}

#[derive(Default)]
pub(super) struct Pack {
    /// Oldest first, and never empty.
    pub generations: Vec<ListedPack>,
    is_damaged: bool,
    slots: Mutex<Slots>,
    first_user: Mutex<Option<User>>,
}

impl Pack {
    pub(super) fn slots(&self) -> Slots {
        lock(&self.slots).clone()
    }

    /// `None` if no backup uses it.
    pub(super) fn first_user(&self) -> Option<User> {
        *lock(&self.first_user)
    }

    pub(super) fn is_dead(&self) -> bool {
        *lock(&self.slots) == Slots::default()
    }
}

impl<'a> Live<'a> {
    pub(super) fn new(cluster: &'a Cluster, damaged: &BTreeSet<String>) -> Result<Live<'a>> {
        let mut packs = BTreeMap::<PackId, Pack>::new();
        let listing = cluster.pack_listing()?;
        for listed in listing.packs {
            let pack = packs.entry(listed.id).or_default();
            pack.generations.push(listed);
            pack.is_damaged = damaged.contains(&listed.id.to_string());
        }
        let (bundles, maps) = (listing.bundles, Mutex::default());
        let unreadable_bundles = listing.unreadable.into_iter().map(|(bundle, _)| bundle).collect();
        Ok(Live { cluster, packs, bundles, unreadable_bundles, is_whole: true, backups: 0, maps })
    }

    /// Says whether all of the backup's packs are there and sound. What it uses of a damaged one is live all the same.
    pub(super) fn add_backup(&mut self, id: &BackupId) -> Result<bool> {
        let is_whole = self.add(&self.cluster.manifest(id)?.entries, false)?;
        self.is_whole &= is_whole;
        self.backups += 1;
        Ok(is_whole)
    }

    /// Says whether the draft is of any use.
    pub(super) fn add_draft(&mut self) -> Result<bool> {
        match self.cluster.draft() {
            Err(error) if error.is_loss() => Ok(false),
            draft => self.add(&draft?, true).map(|_| true),
        }
    }

    fn add(&self, entries: &[Entry], is_draft: bool) -> Result<bool> {
        let add = |(file, entry): (usize, &Entry)| {
            let Node::File { size, map } = &entry.node else { return Ok(true) };
            match self.add_file(map, *size, (!is_draft).then_some(User { backup: self.backups, file })) {
                Err(error) if is_draft && error.is_loss() => Ok(false),
                whole => whole,
            }
        };
        let wholes = self.cluster.map_files(entries.iter().enumerate(), |(_, entry)| entry.size(), add)?;
        Ok(!wholes.contains(&false))
    }

    /// Without a `user`, the file is the draft's.
    fn add_file(&self, map: &FileMap, size: u64, user: Option<User>) -> Result<bool> {
        let shared = if let FileMap::Shared(id) = map { Some(*id) } else { None };
        if let Some(whole) = shared.and_then(|id| lock(&self.maps).get(&id).copied()) {
            return Ok(whole);
        }
        let mut whole = true;
        for run in self.cluster.load_map(map, size)?.chunk_by(|a, b| a.address.pack == b.address.pack) {
            // A backup takes up a draft's pages only from packs that were never rewritten.
            let usable =
                |pack: &&Pack| user.is_some() || pack.generations.iter().all(|it| it.generation == 0);
            match self.packs.get(&run[0].address.pack).filter(usable) {
                Some(pack) => {
                    let mut slots = lock(&pack.slots);
                    run.iter().for_each(|page| slots.insert(page.address.slot));
                    let mut first = lock(&pack.first_user);
                    *first = first.iter().copied().chain(user).min();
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
