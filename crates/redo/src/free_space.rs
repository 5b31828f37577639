//! The free space map, which WAL does not describe.
//!
//! The map is a tree of pages three levels deep. Each page holds a binary tree of bytes, in which a leaf is a slot
//! and every other node is the larger of its children. A slot on the bottom level rates a heap page's free space; one
//! further up repeats the root of a page below. Slots that promise too much are corrected by the server when it
//! follows them, but space that the map hides stays unused, so every heap page that replay edits is rated anew.

use pgreel_datadir::PAGE_SIZE;
use pgreel_datadir::page::{self, HEADER_SIZE, Page};

/// After the page header comes a four-byte search cursor.
const NODES_START: usize = HEADER_SIZE + 4;
const INNER_NODES: usize = PAGE_SIZE / 2 - 1;
const SLOTS_START: usize = NODES_START + INNER_NODES;
pub(crate) const SLOTS: u32 = (PAGE_SIZE - SLOTS_START) as u32;
pub(crate) const LEVELS: u32 = 3;

/// Rates free bytes in 256 steps. The top step promises room for the largest tuple.
pub(crate) fn category(free: usize) -> u8 {
    const LARGEST_TUPLE: usize = PAGE_SIZE - 32;
    if free >= LARGEST_TUPLE { 255 } else { (free / 32).min(254) as u8 }
}

/// The block of the fork that holds page `index` of a level, counted from the bottom. Pages are stored depth first.
pub(crate) fn block(level: u32, index: u32) -> u32 {
    let leaf = index * SLOTS.pow(level);
    (0..LEVELS).map(|above| (u64::from(leaf) / u64::from(SLOTS).pow(above)) as u32 + 1).sum::<u32>()
        - level
        - 1
}

/// What cutting the heap to `blocks` does to the map: its new length, and the first slot to clear on its last page.
pub(crate) fn truncation(blocks: u32) -> (u32, Option<u32>) {
    let last = block(0, blocks / SLOTS);
    match blocks % SLOTS {
        0 => (last, None),
        slot => (last + 1, Some(slot)),
    }
}

pub(crate) fn clear_from(page: &mut Page, slot: u32) {
    page[SLOTS_START + slot as usize..].fill(0);
    rebuild(page);
}

/// Sets slots, and returns the page's new root.
pub(crate) fn set(page: &mut Page, slots: impl Iterator<Item = (u32, u8)>) -> u8 {
    if page::is_new(page) {
        page::init(page);
    }
    for (slot, category) in slots {
        page[SLOTS_START + slot as usize] = category;
    }
    rebuild(page)
}

fn rebuild(page: &mut Page) -> u8 {
    let nodes = &mut page[NODES_START..];
    for parent in (0..INNER_NODES).rev() {
        let child = |offset| nodes.get(2 * parent + offset).copied().unwrap_or(0);
        nodes[parent] = child(1).max(child(2));
    }
    nodes[0]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_are_stored_depth_first() {
        assert_eq!(SLOTS, 4069);
        assert_eq!([block(2, 0), block(1, 0), block(0, 0), block(0, 1)], [0, 1, 2, 3]);
        assert_eq!([block(0, SLOTS - 1), block(1, 1), block(0, SLOTS)], [SLOTS + 1, SLOTS + 2, SLOTS + 3]);
    }

    #[test]
    fn the_root_follows_the_largest_slot() {
        let mut page = [0; PAGE_SIZE];
        assert_eq!(set(&mut page, [(0, 7), (SLOTS - 1, 200)].into_iter()), 200);
        clear_from(&mut page, 1);
        assert_eq!(page[NODES_START], 7);
    }
}
