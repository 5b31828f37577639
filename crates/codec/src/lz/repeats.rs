//! Looks for copies of whole pages and records, which are where columns lose to plain matching.

use pgreel_wal::PAGE_SIZE;

use crate::input::u64_at;

/// Too far back to show in a sample, but within zstd's reach.
const DISTANT: std::ops::Range<usize> = 4 << 10..2 << 20;
/// Only every `STEP`th position is indexed, so a probe tries that many in a row.
const STEP: usize = 509;
const MATCH: usize = 192;

/// The share of `input`, which has at least 512 kB, that repeats from far back.
pub(super) fn distant_share(input: &[u8]) -> f64 {
    let hash = |at: usize| {
        let mixed =
            u64_at(input, at).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(23) ^ u64_at(input, at + 24);
        let hash = mixed.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((hash >> 51) as usize, (hash >> 19) as u32)
    };
    let probes = (input.len() >> 19).clamp(12, 32);
    let span = (input.len() - STEP - MATCH) / probes;
    let (mut seen, mut indexed, mut cheap, mut far) = (vec![(0u32, 0u32); 1 << 13], 0, 0, 0);
    for probe in 1..=probes {
        // Each probe looks at another part of a page.
        let start = (probe * span / PAGE_SIZE - 1) * PAGE_SIZE + probe * PAGE_SIZE / probes;
        while indexed < start {
            let (slot, check) = hash(indexed);
            seen[slot] = (indexed as u32, check);
            indexed += STEP;
        }
        let distance_at = |at: usize| {
            let ((slot, check), here) = (hash(at), &input[at..][..MATCH]);
            let earlier = seen[slot].0 as usize;
            (seen[slot].1 == check && input[earlier..][..MATCH] == *here).then_some((at - earlier, here))
        };
        match (start..start + STEP).filter_map(distance_at).min_by_key(|&(distance, _)| distance) {
            Some((distance, bytes)) if distance < DISTANT.start || is_column(bytes) => cheap += 1,
            Some((distance, _)) if distance < DISTANT.end => far += 1,
            _ => {}
        }
    }
    // Columns, and what repeats nearby, cost next to nothing either way.
    f64::from(far) / (probes - cheap).max(1) as f64
}

/// Line pointers are the same on page after page, and cost nothing in columns.
fn is_column(bytes: &[u8]) -> bool {
    bytes.iter().zip(&bytes[4..]).filter(|(a, b)| a == b).count() * 3 > bytes.len()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_of_pages_count_and_their_line_pointers_do_not() {
        let mut pages = vec![0; 2 << 20];
        fastrand::Rng::with_seed(1).fill(&mut pages);
        for page in pages.chunks_mut(PAGE_SIZE) {
            for (item, pointer) in (0..400u32).zip(page[24..].as_chunks_mut().0) {
                *pointer = ((8160 - item * 16) | 1 << 15 | 16 << 17).to_le_bytes();
            }
        }
        assert_eq!(distant_share(&pages), 0.0);
        assert!(distant_share(&pages[..64 << 10].repeat(32)) > 0.7);
    }
}
