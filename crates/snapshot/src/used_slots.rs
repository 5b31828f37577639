//! Which slots of which packs some files point into.

use std::collections::BTreeMap;
use std::sync::Mutex;

use pgreel_base::lock;
use pgreel_repo::backup::{PackId, Page, Slots};

/// It takes a bit per page, and threads can add to it together.
#[derive(Default)]
pub struct UsedSlots(Mutex<BTreeMap<PackId, Slots>>);

impl UsedSlots {
    pub fn add(&self, pages: &[Page]) {
        let mut packs = lock(&self.0);
        for run in pages.chunk_by(|a, b| a.address.pack == b.address.pack) {
            let slots = packs.entry(run[0].address.pack).or_default();
            run.iter().for_each(|page| slots.insert(page.address.slot));
        }
    }

    pub fn by_pack(self) -> BTreeMap<PackId, Slots> {
        std::mem::take(&mut *lock(&self.0))
    }
}
