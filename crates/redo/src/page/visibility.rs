//! Pages of the visibility map: two bits for each heap block.

use super::PAGE_SIZE;
use super::slotted::{HEADER_SIZE, Page};

pub const ALL_VISIBLE: u8 = 0x01;
pub const ALL_FROZEN: u8 = 0x02;
pub const BOTH_BITS: u8 = ALL_VISIBLE | ALL_FROZEN;

pub const HEAP_BLOCKS_PER_PAGE: u32 = (PAGE_SIZE - HEADER_SIZE) as u32 * 4;

/// The map page that covers a heap block.
pub fn map_block(heap_block: u32) -> u32 {
    heap_block / HEAP_BLOCKS_PER_PAGE
}

/// Clears some of a heap block's bits on the map page that covers it, and says whether any was set.
///
/// A page of zeros is initialised first. The page's LSN is neither tested nor changed.
pub fn clear(page: &mut [u8; PAGE_SIZE], heap_block: u32, bits: u8) -> bool {
    let (byte, shift) = locate(page, heap_block);
    let set = page[byte] & (bits & BOTH_BITS) << shift;
    page[byte] ^= set;
    set != 0
}

/// Sets some of a heap block's bits, unless exactly those are set already. Says whether it did.
pub(super) fn set(page: &mut [u8; PAGE_SIZE], heap_block: u32, bits: u8) -> bool {
    let (byte, shift) = locate(page, heap_block);
    let differs = page[byte] >> shift & BOTH_BITS != bits;
    page[byte] |= bits << shift;
    differs
}

/// Clears the bits of `heap_blocks` and all later blocks on page `map_block(heap_blocks)`, when the heap is cut to
/// that length. It is needed only if the page survives: if `heap_blocks` is not its first block.
pub fn truncate(page: &mut [u8; PAGE_SIZE], heap_blocks: u32) {
    let (byte, shift) = locate(page, heap_blocks);
    page[byte] &= (1 << shift) - 1;
    page[byte + 1..].fill(0);
}

/// Initialises the page if it is new, and returns the byte and the bit position of a heap block.
fn locate(page: &mut [u8; PAGE_SIZE], heap_block: u32) -> (usize, u32) {
    let page = Page::new(page);
    if page.is_new() {
        page.init(());
    }
    let slot = heap_block % HEAP_BLOCKS_PER_PAGE;
    (HEADER_SIZE + slot as usize / 4, slot % 4 * 2)
}
