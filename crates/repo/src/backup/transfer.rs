//! Taking manifests, maps and packs from another repository.
//!
//! Each repository rewrites packs for its own backups. So one generation of a pack can hold other slots here than there,
//! and a higher one can lack what a lower one has. Only generation 0 is whole, and a slot always holds the same page.

use std::collections::{BTreeMap, BTreeSet};

use pgreel_base::{Error, Result, unless_lost};

use super::pack::{Index, PackBuilder};
use super::{BackupId, ListedPack, MapId, Slots};
use crate::Cluster;
use crate::object::from_binary;

impl Cluster {
    pub fn map_ids(&self) -> Result<BTreeSet<MapId>> {
        Ok(self.list("maps")?.iter().filter_map(|object| MapId::parse(&object.name)).collect())
    }

    /// The name says what the content is, so a map that is there already can only get better. Returns its size.
    pub fn take_map(&self, from: &Cluster, id: MapId) -> Result<u64> {
        self.repository().accept_instead(&from.repository().parcel(&self.map_key(id))?)
    }

    /// Makes a backup exist here. Its packs, maps and WAL must be durable already.
    pub fn take_manifest(&self, from: &Cluster, id: &BackupId) -> Result<u64> {
        self.repository().accept(&from.repository().parcel(&self.manifest_key(id))?)
    }

    /// Stores a pack of which there is no generation here, unless it lacks one of these slots.
    pub fn take_pack(&self, from: &Cluster, pack: &ListedPack, wanted: &Slots) -> Result<ListedPack> {
        let (key, bytes) = (self.key_of_pack(pack), from.whole_packs(&[*pack])?.remove(0));
        let (parcel, pack) =
            (from.repository().parcel_of(&key, bytes)?, &ListedPack { within: None, ..*pack });
        if !slots_of(&from_binary(&key, &parcel.0.head.meta)?).covers(wanted) {
            return Err(lacks_page(key));
        }
        // Another sync may have been quicker, with other slots under this name.
        if self.repository().accept(&parcel)? == 0 && !self.slots_in(pack)?.covers(wanted) {
            return Err(lacks_page(key));
        }
        Ok(*pack)
    }

    /// The slots that a pack's head lists.
    pub fn slots_in(&self, pack: &ListedPack) -> Result<Slots> {
        let open = self.open_pack(pack)?;
        open.head.check_len(pack.stored_bytes).map(|()| slots_of(&open.index))
    }

    /// Writes the generation after `own`, with all that can be read of that and the `wanted` slots of `theirs`, and reads
    /// it back. `None` if `own` is sound and has them all. Fails if the two together lack one.
    pub fn complete_pack(
        &self,
        own: &ListedPack,
        (from, theirs): (&Cluster, &ListedPack),
        wanted: &Slots,
    ) -> Result<Option<ListedPack>> {
        let mut pages = BTreeMap::new();
        let keep = |slot, page: &[u8], is_page| _ = pages.insert(slot, (page.to_vec(), is_page));
        let is_sound = unless_lost(self.scan_pack(own, keep))?.is_some();
        if is_sound && pages.keys().copied().collect::<Slots>().covers(wanted) {
            return Ok(None);
        }
        let scanned = from.scan_pack(theirs, |slot, page, is_page| {
            if wanted.contains(slot) {
                pages.entry(slot).or_insert_with(|| (page.to_vec(), is_page));
            }
        });
        let slots: Slots = pages.keys().copied().collect();
        if !slots.covers(wanted) {
            return scanned.and(Err(lacks_page(from.key_of_pack(theirs))));
        }

        let next = own.next();
        let (mut builder, mut digest) = (PackBuilder::new(self, next.id, next.generation), 0);
        for (slot, (page, is_page)) in pages {
            digest = self.add_to_digest(digest, slot, &page);
            builder.add(slot, &page, is_page);
        }
        let stored_bytes = self.store_generation(builder, &next, &slots, digest)?;
        Ok(Some(ListedPack { stored_bytes, ..next }))
    }
}

fn slots_of(index: &Index) -> Slots {
    let runs = index.iter().flatten();
    runs.flat_map(|run| run.first..run.first.saturating_add(run.count).min(super::pack::MAX_SLOTS)).collect()
}

fn lacks_page(key: String) -> Error {
    Error::damaged(key, "it lacks a page that a backup needs")
}
