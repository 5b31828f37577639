//! Every pack, and every page of every backup against the hash that its map names.
//!
//! Packs are decoded once, a batch at a time, into a table of what each slot holds. Then all maps are held against it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Mutex;

use anyhow::Result;
use jiff::Timestamp;
use pgreel_base::{Error, lock, parallel};
use pgreel_history::Inventory;
use pgreel_repo::backup::{
    BackupId, Entry, FileMap, ListedPack, MapId, Node, PAGE_SIZE, PackId, Packs, PageHash,
};
use pgreel_repo::{ObjectEntry, ObjectKind};

use super::Check;
use pgreel_repo::notes::DamagedPack;

/// The table of this many packs takes at most 512 MB, and a quarter of that for usual data.
const BATCH: usize = 8192;

/// What each slot of some packs holds. A slot that could not be read has 0.
type Table = HashMap<PackId, Vec<u64>>;

struct Audit<'a> {
    check: &'a Check<'a>,
    packs: Packs,
    table: Table,
    /// The shared maps that were held against this table, each with the first object that it cannot do without.
    maps: Mutex<HashMap<MapId, Option<String>>>,
    damaged_packs: Mutex<BTreeSet<PackId>>,
}

/// Returns the backups whose files cannot all be read, each with the reason.
pub(super) fn check(
    check: &Check,
    inventory: &Inventory,
    objects: &[ObjectEntry],
) -> Result<BTreeMap<BackupId, String>> {
    let (cluster, mut broken) = (check.cluster, BTreeMap::new());
    for (id, error) in &inventory.unreadable {
        check.faults.add(error);
        broken.insert(id.clone(), "its manifest is damaged".to_owned());
    }
    let mut audit = Audit {
        check,
        packs: cluster.packs()?,
        table: Table::new(),
        maps: Mutex::default(),
        damaged_packs: Mutex::default(),
    };
    let listed = cluster.list_packs()?;
    // Without any pack there is still one batch, in which the manifests are read.
    for batch in listed.chunks(BATCH).chain(listed.is_empty().then_some(&[][..])) {
        audit.table.clear();
        let tables = parallel::map(batch, cluster.repository().transfers(), |pack| audit.read_pack(pack))?;
        (audit.table, audit.maps) = (tables.into_iter().flatten().collect(), Mutex::default());
        for info in &inventory.backups {
            if let Some(problem) = audit.backup(&info.id)? {
                broken.entry(info.id.clone()).or_insert(problem);
            }
        }
    }
    let maps = std::mem::take(&mut *lock(&audit.maps));
    check.read_back(
        objects.iter().filter(|object| matches!(object.kind, ObjectKind::Map(id) if !maps.contains_key(&id))),
    )?;

    let damaged: BTreeSet<String> = lock(&audit.damaged_packs).iter().map(PackId::to_string).collect();
    for note in cluster.list_notes::<DamagedPack>()?.iter().filter(|note| !damaged.contains(&note.name)) {
        check.leave::<DamagedPack>(&note.name, None);
    }
    damaged.iter().for_each(|name| check.leave(name, Some(&DamagedPack { time: Timestamp::now() })));
    Ok(broken)
}

/// Never 0.
fn fingerprint(hash: &PageHash, len: usize) -> u64 {
    (u128::from_le_bytes(*hash) as u64 ^ (len as u64) << 1) | 1
}

impl Audit<'_> {
    /// Returns the pack's part of the table, if this is the generation that a restore reads.
    fn read_pack(&self, pack: &ListedPack) -> Result<Option<(PackId, Vec<u64>)>> {
        let (cluster, mut slots) = (self.check.cluster, Vec::new());
        let scanned = cluster.scan_pack(pack, |slot, page, _| {
            slots.resize(slots.len().max(slot as usize + 1), 0);
            slots[slot as usize] = fingerprint(&cluster.hash_page(page), page.len());
        });
        self.check.progress.advance(pack.stored_bytes);
        let is_newest = self.packs.get(pack.id).is_some_and(|newest| newest.generation == pack.generation);
        if self.check.faults.note(scanned)?.is_none() && is_newest {
            lock(&self.damaged_packs).insert(pack.id);
        }
        slots.shrink_to_fit();
        Ok(is_newest.then_some((pack.id, slots)))
    }

    /// What is wrong with a backup, as far as this table shows.
    fn backup(&self, id: &BackupId) -> Result<Option<String>> {
        let cluster = self.check.cluster;
        let Some(manifest) = self.check.faults.note(cluster.manifest(id))? else {
            return Ok(Some("its manifest is damaged".into()));
        };
        let lost =
            parallel::map(&manifest.entries, cluster.repository().lookups(), |entry| self.entry(entry))?;
        let mut lost = manifest.entries.iter().zip(lost).filter_map(|(entry, key)| Some((entry, key?)));
        Ok(lost.next().map(|(entry, key)| match lost.count() {
            0 => format!("{} needs {key}", entry.path().display()),
            more => format!("{} needs {key}, and {more} more files are affected", entry.path().display()),
        }))
    }

    /// The first damaged or missing object that a file needs.
    fn entry(&self, entry: &Entry) -> Result<Option<String>> {
        let Node::File { size, map } = &entry.node else { return Ok(None) };
        let shared = if let FileMap::Shared(id) = map { Some(*id) } else { None };
        if let Some(known) = shared.and_then(|id| lock(&self.maps).get(&id).cloned()) {
            return Ok(known);
        }
        let lost = self.file(map, *size)?;
        lock(&self.maps).extend(shared.map(|id| (id, lost.clone())));
        Ok(lost)
    }

    fn file(&self, map: &FileMap, size: u64) -> Result<Option<String>> {
        let (cluster, faults) = (self.check.cluster, &self.check.faults);
        let pages = match cluster.load_map(map, size) {
            Err(error) if error.is_loss() => return Ok(Some(faults.add(&error))),
            pages => pages?,
        };
        let mut lacking = BTreeSet::new();
        for (offset, page) in (0..).step_by(PAGE_SIZE).zip(pages) {
            let (pack, len) = (page.address.pack, u64::min(size - offset, PAGE_SIZE as u64) as usize);
            let sound = match self.table.get(&pack) {
                Some(slots) => slots.get(page.address.slot as usize) == Some(&fingerprint(&page.hash, len)),
                None => self.packs.get(pack).is_some(),
            };
            lacking.extend((!sound).then_some(pack));
        }
        let error = |pack| match self.packs.get(pack) {
            Some(_) => self.packs.misfit(pack),
            None => Error::missing(cluster.pack_key(pack, 0)),
        };
        let keys: Vec<String> = lacking.iter().map(|&pack| faults.add(&error(pack))).collect();
        lock(&self.damaged_packs).extend(lacking);
        Ok(keys.into_iter().next())
    }
}
