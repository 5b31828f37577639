//! Giving the copy every map and page that a backup uses.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use pgreel_base::{Error, Result, parallel, unless_lost};
use pgreel_repo::backup::{BackupId, Entry, FileMap, ListedPack, MapId, Node, PackId, Packs, Slots};
use pgreel_repo::notes;
use pgreel_snapshot::UsedSlots;

use super::{Pair, Tally};

/// Both sides' leases keep its listings true.
pub(super) struct Packer<'a> {
    pair: &'a Pair,
    tally: &'a Tally<'a>,
    offered: Packs,
    /// The copy's packs, each in its newest generation.
    own: BTreeMap<PackId, ListedPack>,
    /// By name, those of them that failed a check.
    damaged: BTreeSet<String>,
    own_maps: BTreeSet<MapId>,
    /// The maps that the copy is known to have with all their pages.
    finished_maps: HashSet<MapId>,
}

impl<'a> Packer<'a> {
    pub(super) fn new(pair: &'a Pair, tally: &'a Tally) -> Result<Packer<'a>> {
        Ok(Packer {
            pair,
            tally,
            offered: pair.source.packs()?,
            own: pair.copy.list_packs()?.into_iter().map(|pack| (pack.id, pack)).collect(),
            damaged: notes::damaged_packs(&pair.copy)?,
            own_maps: pair.copy.map_ids()?,
            finished_maps: HashSet::new(),
        })
    }

    /// Makes all durable that the backup's manifest names.
    pub(super) fn bring(&mut self, id: &BackupId) -> Result<()> {
        let sides = [&self.pair.source, &self.pair.copy].map(|side| side.repository());
        let (manifest, used) = (self.pair.source.manifest(id)?, UsedSlots::default());
        let slower = if sides[1].is_remote() { &self.pair.copy } else { &self.pair.source };
        let maps = slower.map_files(
            &manifest.entries,
            |entry| entry.size(),
            |entry| self.bring_map(entry, &used),
        )?;

        let used = used.by_pack();
        let lacking =
            used.keys().filter(|id| !self.own.contains_key(id)).filter_map(|&id| self.offered.get(id));
        self.tally.progress.begin("copying a backup", lacking.map(|pack| pack.stored_bytes).sum());
        let transfers = sides[0].transfers().max(sides[1].transfers());
        let written = parallel::map(&used, transfers, |(&id, wanted)| match self.bring_pack(id, wanted) {
            // The other packs are of use to later backups, and must not be forgotten.
            Err(error) if !error.is_loss() => Err(error),
            outcome => Ok(outcome),
        })?;
        self.own.extend(written.iter().flatten().flatten().map(|pack| (pack.id, *pack)));
        written.into_iter().try_for_each(|outcome| outcome.map(drop))?;
        self.finished_maps.extend(maps.into_iter().flatten());
        Ok(())
    }

    /// Returns the map, if it is an object of its own.
    fn bring_map(&self, entry: &Entry, used: &UsedSlots) -> Result<Option<MapId>> {
        let (Pair { source, copy }, Node::File { size, map }) = (self.pair, &entry.node) else {
            return Ok(None);
        };
        let FileMap::Shared(id) = *map else {
            used.add(&source.load_map(map, *size)?);
            return Ok(None);
        };
        if self.finished_maps.contains(&id) {
            return Ok(None);
        }
        let is_there = self.own_maps.contains(&id);
        let pages = match is_there.then(|| unless_lost(copy.load_map(map, *size))).transpose()?.flatten() {
            Some(pages) => pages,
            None => {
                let pages = source.load_map(map, *size)?;
                self.tally.add_bytes(copy.take_map(source, id)?);
                pages
            }
        };
        used.add(&pages);
        Ok(Some(id))
    }

    /// Returns the generation that it had to write.
    fn bring_pack(&self, id: PackId, wanted: &Slots) -> Result<Option<ListedPack>> {
        let Pair { source, copy } = self.pair;
        let offered = self.offered.get(id).ok_or_else(|| Error::missing(source.pack_key(id, 0)));
        let written = match self.own.get(&id) {
            None => {
                let taken = copy.take_pack(source, offered?, wanted)?;
                self.tally.progress.advance(taken.stored_bytes);
                Some(taken)
            }
            Some(own) if self.has_slots(own, wanted)? => None,
            // The old generation stays for whoever is reading it, until the copy's `expire`.
            Some(own) => copy.complete_pack(own, (source, offered?), wanted)?,
        };
        self.tally.add_bytes(written.map_or(0, |pack| pack.stored_bytes));
        Ok(written)
    }

    fn has_slots(&self, own: &ListedPack, wanted: &Slots) -> Result<bool> {
        let is_whole = |pack: &ListedPack| (pack.generation, pack.stored_bytes) == (0, own.stored_bytes);
        if self.damaged.contains(&own.id.to_string()) {
            Ok(false)
        } else if is_whole(own) && self.offered.get(own.id).is_some_and(is_whole) {
            Ok(true)
        } else {
            Ok(unless_lost(self.pair.copy.slots_in(own))?.is_some_and(|slots| slots.covers(wanted)))
        }
    }
}
