//! Reading packs back, and holding every page of some backups against the hash that its map names.
//!
//! Packs are decoded once, a batch at a time, into a table of what each slot holds. Then all maps are held against it.
//! A pack that is not read only has to be there.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Mutex;

use pgreel_base::{Error, ErrorKind, Progress, Result, lock, parallel};
use pgreel_repo::Cluster;
use pgreel_repo::backup::{
    BackupId, Entry, FileMap, ListedPack, MapId, Node, PAGE_SIZE, PackId, Packs, PageHash,
};

/// The table of this many packs takes at most 512 MB, and a quarter of that for usual data.
const BATCH: usize = 8192;

pub struct Audit<'a> {
    pub cluster: &'a Cluster,
    /// Those that a restore would find.
    pub packs: &'a Packs,
    /// How many packs the store may fail to deliver before that is an outage.
    pub most_unread: usize,
    pub progress: &'a dyn Progress,
}

#[derive(Default)]
pub struct Findings {
    /// The objects that are damaged or missing, by key.
    pub faults: BTreeMap<String, Error>,
    pub damaged_packs: BTreeSet<PackId>,
    /// Packs of which nothing is known, since the store failed.
    pub unread: BTreeMap<PackId, Error>,
    /// The backups whose files cannot all be read, each with the reason.
    pub broken: BTreeMap<BackupId, String>,
    /// The shared maps that were read.
    pub maps: HashSet<MapId>,
}

struct Batch<'a> {
    audit: &'a Audit<'a>,
    findings: &'a Mutex<Findings>,
    /// What each slot of some packs holds. A slot that could not be read has 0.
    table: HashMap<PackId, Vec<u64>>,
    /// The shared maps that were held against this table, each with the first object that it cannot do without.
    maps: Mutex<HashMap<MapId, Option<String>>>,
}

impl Audit<'_> {
    pub fn run(&self, to_read: &[ListedPack], backups: &[BackupId]) -> Result<Findings> {
        let findings = Mutex::new(Findings::default());
        // Without any pack there is still one batch, in which the manifests are read.
        for packs in to_read.chunks(BATCH).chain(to_read.is_empty().then_some(&[][..])) {
            let mut batch =
                Batch { audit: self, findings: &findings, table: HashMap::new(), maps: Mutex::default() };
            let tables =
                parallel::map(packs, self.cluster.repository().transfers(), |pack| batch.read_pack(pack))?;
            batch.table = tables.into_iter().flatten().collect();
            for id in backups {
                if let Some(problem) = batch.backup(id)? {
                    lock(&findings).broken.entry(id.clone()).or_insert(problem);
                }
            }
            lock(&findings).maps.extend(lock(&batch.maps).keys());
        }
        Ok(std::mem::take(&mut *lock(&findings)))
    }
}

/// Never 0.
fn fingerprint(hash: &PageHash, len: usize) -> u64 {
    (u128::from_le_bytes(*hash) as u64 ^ (len as u64) << 1) | 1
}

impl Batch<'_> {
    /// Returns the object's key.
    fn add_fault(&self, loss: Error) -> String {
        let key = loss.lost_object().map_or(loss.message(), |(key, _)| key).to_owned();
        lock(self.findings).faults.entry(key.clone()).or_insert(loss);
        key
    }

    /// Returns the pack's part of the table, if this is the generation that a restore reads.
    fn read_pack(&self, pack: &ListedPack) -> Result<Option<(PackId, Vec<u64>)>> {
        let (Audit { cluster, packs, most_unread, progress }, mut slots) = (self.audit, Vec::new());
        let scanned = cluster.scan_pack(pack, |slot, page, _| {
            slots.resize(slots.len().max(slot as usize + 1), 0);
            slots[slot as usize] = fingerprint(&cluster.hash_page(page), page.len());
        });
        progress.advance(pack.stored_bytes);
        let is_newest = packs.get(pack.id).is_some_and(|newest| newest.generation == pack.generation);
        match scanned {
            Ok(()) => {}
            Err(error) if error.is_loss() => {
                self.add_fault(error);
                lock(self.findings).damaged_packs.extend(is_newest.then_some(pack.id));
            }
            Err(error) => {
                let unread = &mut lock(self.findings).unread;
                if error.kind() != ErrorKind::Unavailable || unread.len() >= *most_unread {
                    return Err(error);
                }
                unread.insert(pack.id, error);
                return Ok(None);
            }
        }
        slots.shrink_to_fit();
        Ok(is_newest.then_some((pack.id, slots)))
    }

    /// What is wrong with a backup, as far as this table shows.
    fn backup(&self, id: &BackupId) -> Result<Option<String>> {
        let cluster = self.audit.cluster;
        let manifest = match cluster.manifest(id) {
            Err(error) if error.is_loss() => {
                self.add_fault(error);
                return Ok(Some("its manifest is damaged".into()));
            }
            manifest => manifest?,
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
        let Audit { cluster, packs, .. } = self.audit;
        let pages = match cluster.load_map(map, size) {
            Err(error) if error.is_loss() => return Ok(Some(self.add_fault(error))),
            pages => pages?,
        };
        let mut lacking = BTreeSet::new();
        for (offset, page) in (0..).step_by(PAGE_SIZE).zip(pages) {
            let (pack, len) = (page.address.pack, u64::min(size - offset, PAGE_SIZE as u64) as usize);
            let is_sound = match self.table.get(&pack) {
                Some(slots) => slots.get(page.address.slot as usize) == Some(&fingerprint(&page.hash, len)),
                None => packs.get(pack).is_some(),
            };
            lacking.extend((!is_sound).then_some(pack));
        }
        let error = |pack| match packs.get(pack) {
            Some(_) => packs.misfit(pack),
            None => Error::missing(cluster.pack_key(pack, 0)),
        };
        let keys: Vec<String> = lacking.iter().map(|&pack| self.add_fault(error(pack))).collect();
        lock(self.findings).damaged_packs.extend(lacking);
        Ok(keys.into_iter().next())
    }
}
