//! The page checksum: 32 interleaved FNV-like hashes, which compilers turn into vector code.

use std::mem::offset_of;

use super::{Header, Page};

const LANES: usize = 32;
const ROW: usize = LANES * 4;
const PRIME: u32 = 16_777_619;

#[rustfmt::skip]
const SEEDS: [u32; LANES] = [
    0x5B1F36E9, 0xB8525960, 0x02AB50AA, 0x1DE66D2A, 0x79FF467A, 0x9BB9F8A3, 0x217E7CD2, 0x83E13D2C,
    0xF8D4474F, 0xE39EB970, 0x42C6AE16, 0x993216FA, 0x7B093B5D, 0x98DAFF3C, 0xF718902A, 0x0B1C9CDB,
    0xE58F764B, 0x187636BC, 0x5D7B3BB1, 0xE73DE7DE, 0x92BEC979, 0xCCA6C0B2, 0x304A0979, 0x85AA43D4,
    0x783125BB, 0x6CA8EAA2, 0xE407EAC6, 0x4B5CFC3E, 0x9FBF8C76, 0x15CA20BE, 0xF2CA9FD3, 0x959BD756,
];

/// The checksum that `page` should carry as block `block` of its fork, whatever it carries now.
pub fn checksum(page: &Page, block: u32) -> u16 {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[allow(unsafe_code)]
        // SAFETY: the processor has AVX2, which is all that the function requires.
        return unsafe { checksum_avx2(page, block) };
    }
    checksum_plain(page, block)
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn checksum_avx2(page: &Page, block: u32) -> u16 {
    checksum_plain(page, block)
}

/// [`checksum`] in the instructions that every processor of the target has.
#[inline(always)]
pub fn checksum_plain(page: &Page, block: u32) -> u16 {
    let (rows, _) = page.as_chunks::<ROW>();
    let mut first = rows[0];
    first[offset_of!(Header, checksum)..][..2].fill(0);

    let mut sums = SEEDS;
    mix(&mut sums, &first);
    for row in &rows[1..] {
        mix(&mut sums, row);
    }
    mix(&mut sums, &[0; ROW]);
    mix(&mut sums, &[0; ROW]);

    let folded = sums.iter().fold(block, |all, sum| all ^ sum);
    (folded % 65_535 + 1) as u16
}

#[inline(always)]
fn mix(sums: &mut [u32; LANES], row: &[u8; ROW]) {
    let (words, _) = row.as_chunks::<4>();
    for lane in 0..LANES {
        let mixed = sums[lane] ^ u32::from_le_bytes(words[lane]);
        sums[lane] = mixed.wrapping_mul(PRIME) ^ (mixed >> 17);
    }
}
