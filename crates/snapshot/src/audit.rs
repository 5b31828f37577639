//! Reading packs back, and holding every page of some backups against the hash that its map names.
//!
//! Packs are decoded once, into a table of what each slot holds. Then each map is read once, and held against it. A pack
//! that is not read only has to be there.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Mutex;

use pgreel_base::{Error, ErrorKind, Progress, Result, lock, parallel};
use pgreel_repo::Cluster;
use pgreel_repo::backup::{
    BackupId, Entry, FileMap, ListedPack, MapId, Node, PAGE_SIZE, PackId, Packs, Page, PageHash,
};

use crate::slot_table::SlotTable;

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
    table: SlotTable,
    /// The shared maps that were held against this table, each with the first object that it cannot do without.
    maps: Mutex<HashMap<MapId, Option<String>>>,
}

impl Audit<'_> {
    pub fn run(&self, to_read: &[ListedPack], backups: &[BackupId]) -> Result<Findings> {
        let findings = Mutex::new(Findings::default());
        let mut unread = to_read.iter();
        // There is a second batch only if the table has no disk to grow on.
        loop {
            let batch = Batch {
                audit: self,
                findings: &findings,
                table: SlotTable::default(),
                maps: Mutex::default(),
            };
            let packs = std::iter::from_fn(|| if batch.table.is_full() { None } else { unread.next() });
            let threads = self.cluster.repository().transfers().min(to_read.len());
            parallel::map(packs, threads, |pack| batch.read_pack(pack))?;
            for id in backups {
                if let Some(problem) = batch.backup(id)? {
                    lock(&findings).broken.entry(id.clone()).or_insert(problem);
                }
            }
            lock(&findings).maps.extend(lock(&batch.maps).keys());
            if unread.len() == 0 {
                return Ok(std::mem::take(&mut *lock(&findings)));
            }
        }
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

    /// Enters the pack in the table, if this is the generation that a restore reads.
    fn read_pack(&self, pack: &ListedPack) -> Result<()> {
        let (Audit { cluster, packs, most_unread, progress }, mut slots) = (self.audit, Vec::new());
        let scanned = cluster.scan_pack(pack, |slot, page, _| {
            slots.resize(slots.len().max(slot as usize + 1), 0);
            slots[slot as usize] = fingerprint(&cluster.hash_page(page), page.len());
        });
        progress.advance(pack.stored_bytes);
        let is_newest = packs.get(pack.id) == Some(pack);
        match scanned {
            Ok(()) => {}
            Err(error) if error.is_loss() => {
                // The pack has no object of its own that an operator could look at.
                if let Some(bundle) = pack.bundle() {
                    self.add_fault(Error::damaged(
                        cluster.bundle_key(bundle),
                        format!("it holds pack {}, which is damaged", pack.id),
                    ));
                }
                self.add_fault(error);
                lock(self.findings).damaged_packs.extend(is_newest.then_some(pack.id));
            }
            Err(error) => {
                let unread = &mut lock(self.findings).unread;
                if error.kind() != ErrorKind::Unavailable || unread.len() >= *most_unread {
                    return Err(error);
                }
                unread.insert(pack.id, error);
                return Ok(());
            }
        }
        if is_newest {
            self.table.insert(pack.id, &slots);
        }
        Ok(())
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
        let lost = cluster.map_files(&manifest.entries, |entry| entry.size(), |entry| self.entry(entry))?;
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
        let (mut lacking, mut left) = (BTreeSet::new(), size);
        let follows = |a: &Page, b: &Page| {
            a.address.pack == b.address.pack && a.address.slot.checked_add(1) == Some(b.address.slot)
        };
        for run in pages.chunk_by(follows) {
            let (pack, lens) =
                (run[0].address.pack, (0..).map(|n| (left - n * PAGE_SIZE as u64).min(PAGE_SIZE as u64)));
            let is_sound = match self.table.get(run[0].address, run.len())? {
                Some(held) => {
                    run.iter().zip(lens).map(|(page, len)| fingerprint(&page.hash, len as usize)).eq(held)
                }
                None => packs.get(pack).is_some(),
            };
            lacking.extend((!is_sound).then_some(pack));
            left = left.saturating_sub((run.len() * PAGE_SIZE) as u64);
        }
        let error = |pack| match packs.get(pack) {
            Some(_) => packs.misfit(pack),
            None => packs.missing(pack),
        };
        let keys: Vec<String> = lacking.iter().map(|&pack| self.add_fault(error(pack))).collect();
        lock(self.findings).damaged_packs.extend(lacking);
        Ok(keys.into_iter().next())
    }
}

#[cfg(test)]
mod tests {
    use pgreel_repo::backup::{BackupInfo, BackupKind, Manifest};
    use pgreel_repo::{Identity, Repository, SystemId};
    use pgreel_store::{Clock, Memory};
    use pgreel_wal::{Lsn, Major, SegmentSize, Timeline};

    use super::*;

    #[test]
    fn each_pack_and_each_map_is_read_once_however_many_packs_there_are() -> Result<()> {
        const PACKS: u64 = 9000;
        let (store, time) = (Memory::new(Clock::System), jiff::Timestamp::UNIX_EPOCH);
        let segment_size = SegmentSize::new(1 << 20).unwrap();
        let identity = Identity { system_id: SystemId(1), major: Major::V18, segment_size };
        let cluster = Repository::in_memory(&store, Clock::System)?.register(identity)?;
        let in_own_pack = |_| {
            let (mut packs, content) = (cluster.pack_writer(), [0; PAGE_SIZE]);
            let address = packs.add(&content, false)?;
            packs.finish().map(|_| Page { hash: cluster.hash_page(&content), address })
        };
        let pages: Vec<Page> = (0..PACKS).map(in_own_pack).collect::<Result<_>>()?;
        let node = Node::File { size: PACKS * PAGE_SIZE as u64, map: cluster.store_map(&pages, None)?.0 };
        let id = BackupId::new(time);
        let info = BackupInfo {
            id: id.clone(),
            kind: BackupKind::Full,
            parent: None,
            anchor: None,
            timeline: Timeline(1),
            start_lsn: Lsn(1 << 20),
            end_lsn: Lsn(2 << 20),
            end_timeline: Timeline(1),
            time,
            duration_seconds: 0,
            from_standby: false,
            files: 1,
            bytes: 0,
            stored_bytes: 0,
            corrupt_pages: 0,
            corrupt_blocks: Vec::new(),
            server_version: None,
        };
        cluster.publish(&Manifest { info, entries: vec![Entry { path: "table".into(), node }] })?;

        let (packs, listed) = (cluster.packs()?, cluster.list_packs()?);
        let audit = Audit { cluster: &cluster, packs: &packs, most_unread: 0, progress: &() };
        // The manifest and the map take one read each.
        for (reads, is_enough) in [(PACKS + 2, true), (PACKS + 1, false)] {
            store.vanish_after(Some(reads));
            assert_eq!(audit.run(&listed, std::slice::from_ref(&id))?.faults.is_empty(), is_enough);
        }
        Ok(())
    }
}
