//! Whole packs: reading them back, rewriting them without their dead pages, and removing them.

use pgreel_base::{Error, Result};
use pgreel_codec::Codec;

use super::ListedPack;
use super::pack::{MAX_SLOTS, PackBuilder, Run};
use super::pack_reader::OpenPack;
use crate::Cluster;

/// Some of a pack's slots, at a bit each.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Slots(Vec<u64>);

impl Slots {
    /// A slot that no pack can have is left out.
    pub fn insert(&mut self, slot: u32) {
        if slot < MAX_SLOTS {
            let word = slot as usize / 64;
            self.0.resize(self.0.len().max(word + 1), 0);
            self.0[word] |= 1 << (slot % 64);
        }
    }

    pub fn contains(&self, slot: u32) -> bool {
        self.0.get(slot as usize / 64).is_some_and(|word| word >> (slot % 64) & 1 != 0)
    }

    pub fn count(&self) -> u32 {
        self.0.iter().map(|word| word.count_ones()).sum()
    }

    /// Whether it has all of the others.
    pub fn covers(&self, others: &Slots) -> bool {
        let own = self.0.iter().chain(std::iter::repeat(&0));
        others.0.iter().zip(own).all(|(other, own)| other & !own == 0)
    }
}

impl FromIterator<u32> for Slots {
    fn from_iter<I: IntoIterator<Item = u32>>(all: I) -> Slots {
        let mut slots = Slots::default();
        all.into_iter().for_each(|slot| slots.insert(slot));
        slots
    }
}

impl Cluster {
    /// Its name, under which it is sealed. In a bundle it has no object of that name.
    pub fn key_of_pack(&self, pack: &ListedPack) -> String {
        self.pack_key(pack.id, pack.generation)
    }

    /// Fails unless a pack has a sound head, and the length that its head gives, for the price of one small read.
    pub fn check_pack_head(&self, pack: &ListedPack) -> Result<()> {
        self.open_pack(pack)?.head.check_len(pack.stored_bytes)
    }

    /// About how much of a pack's stored size is due to these slots, from 0 to 1, for the price of one small read.
    /// Frames count by their compressed size, since one may shrink ten times as much as another.
    pub fn live_share(&self, pack: &ListedPack, live: &Slots) -> Result<f64> {
        let OpenPack { head, index, .. } = self.open_pack(pack)?;
        let (mut used, mut all) = (0, 0);
        for (runs, frame) in index.iter().zip(&head.frames) {
            let live_bytes = |run: &Run| {
                let count = (run.first..run.first + run.count).filter(|&slot| live.contains(slot)).count();
                count as u64 * u64::from(run.len)
            };
            let (bytes, packed) = (runs.iter().map(live_bytes).sum::<u64>(), u64::from(frame.packed_len));
            used += packed.saturating_mul(bytes) / u64::from(frame.content.len.max(1));
            all += packed;
        }
        Ok(used as f64 / all.max(1) as f64)
    }

    /// Shows `visit` each slot with its page, and whether that was coded as a page. It goes on past a damaged frame,
    /// as a restore that needs only the others would, and reports the damage at the end.
    pub fn scan_pack(&self, pack: &ListedPack, mut visit: impl FnMut(u32, &[u8], bool)) -> Result<()> {
        let (shared, bytes) = (self.shared(), self.whole_packs(&[*pack])?.remove(0));
        let OpenPack { head, index, .. } = self.parse_pack(pack, &bytes)?;
        let mut damage = head.check_len(bytes.len() as u64).err();
        let mut content = Vec::new();
        for (frame, runs) in index.iter().enumerate() {
            let decoded = head.decode(
                &shared.secrets,
                &mut shared.jobs.take().framer,
                frame,
                (0, &bytes),
                &mut content,
            );
            match decoded {
                Err(error) if error.is_loss() => {
                    damage.get_or_insert(error);
                    continue;
                }
                decoded => decoded?,
            }
            let (mut rest, is_page) = (content.as_slice(), head.frames[frame].codec == Codec::Pages.id());
            for run in runs {
                for slot in run.first..run.first + run.count {
                    let (page, after) = rest.split_at(run.len.into());
                    visit(slot, page, is_page);
                    rest = after;
                }
            }
        }
        damage.map_or(Ok(()), Err)
    }

    /// Reads a pack back, and fails unless it has all of these slots. Returns a digest of what they hold.
    pub fn check_pack(&self, pack: &ListedPack, live: &Slots) -> Result<u128> {
        self.scan_live(pack, live, |_, _, _| {})
    }

    /// A sum, since a rewritten pack may hold its frames in another order.
    pub(super) fn add_to_digest(&self, digest: u128, slot: u32, page: &[u8]) -> u128 {
        digest.wrapping_add(u128::from_le_bytes(self.hash_page(page)).wrapping_mul(u128::from(slot) * 2 + 1))
    }

    fn scan_live(
        &self,
        pack: &ListedPack,
        live: &Slots,
        mut visit: impl FnMut(u32, &[u8], bool),
    ) -> Result<u128> {
        let (mut found, mut digest) = (Slots::default(), 0u128);
        self.scan_pack(pack, |slot, page, is_page| {
            if live.contains(slot) {
                found.insert(slot);
                digest = self.add_to_digest(digest, slot, page);
                visit(slot, page, is_page);
            }
        })?;
        if found != *live {
            return Err(Error::damaged(self.key_of_pack(pack), "it lacks a page that a backup needs"));
        }
        Ok(digest)
    }

    /// Writes a pack's next generation, with only these slots, and reads it back. The caller may then remove the old one.
    pub fn repack(&self, pack: &ListedPack, live: &Slots) -> Result<ListedPack> {
        let next = pack.next();
        let mut builder = PackBuilder::new(self, next.id, next.generation);
        let digest =
            self.scan_live(pack, live, |slot, page, is_page| _ = builder.add(slot, page, is_page))?;
        Ok(ListedPack { stored_bytes: self.store_generation(builder, &next, live, digest)?, ..next })
    }

    /// Stores a pack that is to have these slots with this digest, and reads it back. Returns its size.
    pub(super) fn store_generation(
        &self,
        builder: PackBuilder,
        next: &ListedPack,
        slots: &Slots,
        digest: u128,
    ) -> Result<u64> {
        let size = builder.store()?;
        let fault = match self.check_pack(next, slots) {
            Ok(found) if found == digest => return Ok(size),
            Ok(_) => Error::damaged(self.key_of_pack(next), "it does not hold what was written"),
            Err(error) if error.is_loss() => error,
            // In an outage the lease may lapse, and another `expire` may then remove the old generation.
            Err(error) => return Err(error),
        };
        // Readers take the newest generation, so a bad one must not stay.
        self.shared().store.delete(&self.key_of_pack(next))?;
        Err(fault)
    }

    /// It must be an object of its own.
    pub fn remove_pack(&self, pack: &ListedPack) -> Result<()> {
        assert!(pack.within.is_none(), "a pack goes from a bundle only with the bundle");
        self.shared().store.discard(&self.key_of_pack(pack))
    }
}
