//! Finds the repeats in the text of rows. Nothing here is part of the format.
//!
//! Values in rows repeat whole, and many begin alike. zstd's quick levels take the latest place that shares eight
//! bytes, and so cut a value into pieces. This looks for a longer agreement first, and lets a match that reaches back
//! over the one before take its place.

use std::hint::select_unpredictable;

use crate::cpu::{accelerated, equal_bytes};
use crate::input::u64_at;

/// How many bytes each of the two tables hashes.
const LONG: usize = 12;
const SHORT: usize = 6;
/// Bytes compared at a time. So many at either end of the text are never part of a match.
const WINDOW: usize = 32;
type Window = [u8; WINDOW];
/// After so many bytes without a match the search takes longer steps, so that noise costs little.
const PATIENCE: usize = 64;

/// Some bytes as they are, and then `len` bytes from `distance` bytes back.
#[derive(Clone, Copy)]
pub(super) struct Match {
    pub literals: u32,
    pub distance: u32,
    pub len: u32,
}

/// How hard to look for matches.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Effort {
    Quick,
    /// Half as long again, for text that is about 4% smaller.
    Thorough,
}

#[derive(Default)]
pub(super) struct Matcher {
    slots: Vec<u32>,
    matches: Vec<Match>,
}

impl Matcher {
    pub fn find(&mut self, text: &[u8], effort: Effort) -> &[Match] {
        match effort {
            Effort::Quick => accelerated(
                #[inline(always)]
                || self.search(text, Effort::Quick),
            ),
            Effort::Thorough => accelerated(
                #[inline(always)]
                || self.search(text, Effort::Thorough),
            ),
        }
        &self.matches
    }

    #[inline(always)]
    fn search(&mut self, text: &[u8], effort: Effort) {
        let is_thorough = effort == Effort::Thorough;
        let mut index = Index::new(&mut self.slots, if is_thorough { 18 } else { 16 });
        let window = |at: usize| -> &Window { text[at..at + WINDOW].try_into().expect("a window") };
        let agreement =
            |from: usize, at: usize| equal_bytes(window(from), window(at)).trailing_ones() as usize;
        let end = text.len().saturating_sub(2 * WINDOW);
        self.matches.clear();
        // The bytes from `settled` to `at` have no match so far.
        let (mut at, mut settled) = (WINDOW + 1, 0);
        while at < end {
            let (far, near) = (index.note_long(window(at), at), index.note_short(window(at), at));
            let (far_len, near_len) = (agreement(far, at), agreement(near, at));
            let (mut from, mut len) =
                select_unpredictable(far_len > near_len, (far, far_len), (near, near_len));
            if len < SHORT {
                at += 1 + (at - settled) / PATIENCE;
                continue;
            }
            if is_thorough {
                let next = index.note_long(window(at + 1), at + 1);
                let after_next = index.note_long(window(at + 2), at + 2);
                for (step, other) in [(1, next), (2, after_next)].map(|(step, other)| (at + step, other)) {
                    let other_len = agreement(other, step);
                    (at, from, len) = select_unpredictable(
                        other_len > len + 2 * (step - at),
                        (step, other, other_len),
                        (at, from, len),
                    );
                }
            }
            let mut step = len;
            while step == WINDOW && at + len < end {
                step = agreement(from + len, at + len);
                len += step;
            }

            let behind = equal_bytes(window(from - WINDOW), window(at - WINDOW)).leading_ones() as usize;
            if let Some(last) = self.matches.pop_if(|last| behind >= at - settled + last.len as usize) {
                settled -= (last.literals + last.len) as usize;
            }
            let back = behind.min(at - settled);
            self.matches.push(Match {
                literals: (at - back - settled) as u32,
                distance: (at - from) as u32,
                len: (back + len) as u32,
            });
            at += len;
            settled = at;
            if is_thorough && at < end {
                index.note_long(window(at - 2), at - 2);
                index.note_short(window(at - 1), at - 1);
            }
        }
    }
}

/// The latest position of each hash of [`LONG`] and of [`SHORT`] bytes.
struct Index<'a> {
    long: &'a mut [u32],
    short: &'a mut [u32],
}

impl<'a> Index<'a> {
    #[inline(always)]
    fn new(slots: &'a mut Vec<u32>, log: u32) -> Self {
        let (long, short) = (1 << log, 1 << (log - 2));
        slots.clear();
        slots.resize(long + short, WINDOW as u32);
        let (long, short) = slots[..long + short].split_at_mut(long);
        Self { long, short }
    }

    /// Returns the position that `at` replaces.
    #[inline(always)]
    fn note_long(&mut self, bytes: &Window, at: usize) -> usize {
        let hash = u64_at(bytes, 0).wrapping_mul(0x9e37_79b9_7f4a_7c15)
            ^ u64_at(bytes, LONG - 8).wrapping_mul(0xc2b2_ae3d_27d4_eb4f);
        note(self.long, hash, at)
    }

    #[inline(always)]
    fn note_short(&mut self, bytes: &Window, at: usize) -> usize {
        note(self.short, (u64_at(bytes, 0) << (64 - 8 * SHORT)).wrapping_mul(0x9e37_79b9_7f4a_7c15), at)
    }
}

#[inline(always)]
fn note(slots: &mut [u32], hash: u64, at: usize) -> usize {
    std::mem::replace(&mut slots[(hash >> (64 - slots.len().ilog2())) as usize], at as u32) as usize
}
