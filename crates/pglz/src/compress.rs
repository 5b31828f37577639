//! Compression.

use crate::format::{GROUP_ITEMS, MAX_MATCH, MAX_OFFSET, MIN_MATCH, Match};
use crate::{Signedness, Strategy};

const WINDOW: usize = 4096;
const MAX_BUCKETS: usize = 8192;
const NONE: u32 = u32::MAX;

/// Compresses exactly as PostgreSQL does. Make one and reuse it: only making it allocates.
#[derive(Clone)]
pub struct Compressor {
    strategy: Strategy,
    signedness: Signedness,
    newest: Vec<u32>,
    older: Vec<u32>,
}

impl Default for Compressor {
    fn default() -> Self {
        Self::new(Strategy::default(), Signedness::default())
    }
}

impl std::fmt::Debug for Compressor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Compressor")
            .field("strategy", &self.strategy)
            .field("signedness", &self.signedness)
            .finish_non_exhaustive()
    }
}

impl Compressor {
    /// A compressor that imitates a server of the given `signedness`.
    pub fn new(strategy: Strategy, signedness: Signedness) -> Self {
        Self { strategy, signedness, newest: vec![NONE; MAX_BUCKETS], older: vec![NONE; WINDOW] }
    }

    /// Compresses `input` into the start of `out`, and returns the compressed length.
    ///
    /// Returns `None` where PostgreSQL gives up (see [`Strategy`]), or if the result does not fit. An `out` as
    /// long as `input` is always enough. The rest of `out` is left with unspecified bytes.
    #[must_use]
    pub fn compress(&mut self, input: &[u8], out: &mut [u8]) -> Option<usize> {
        let room = self.strategy.output_limit(input.len()).checked_sub(1)?.min(out.len());
        let out = &mut out[..room];
        let buckets = (input.len().min(1024) + 1).next_power_of_two().clamp(128, 2048) * 4;
        self.newest[..buckets].fill(NONE);
        let signedness = self.signedness;
        let bucket = |at: usize| {
            let hash = match input[at..].first_chunk::<4>() {
                Some(bytes) => bytes.iter().fold(0, |hash, &byte| hash << 2 ^ signedness.widen(byte)),
                None => signedness.widen(input[at]),
            };
            usize::from(hash) & (buckets - 1)
        };
        let (mut at, mut written, mut control, mut items, mut matched) = (0, 0, 0, 0, false);
        while at < input.len() {
            if !matched && written >= self.strategy.first_match_by() {
                return None;
            }
            if items % GROUP_ITEMS == 0 {
                control = written;
                *out.get_mut(control)? = 0;
                written += 1;
            }
            let best = self.search(input, at, self.newest[bucket(at)]);
            let mut len = 1;
            if best.len >= MIN_MATCH {
                let (tag, size) = best.to_tag();
                out.get_mut(written..written + size)?.copy_from_slice(&tag[..size]);
                out[control] |= 1 << (items % GROUP_ITEMS);
                written += size;
                len = best.len;
                matched = true;
            } else {
                *out.get_mut(written)? = input[at];
                written += 1;
            }
            for at in at..at + len {
                self.older[at % WINDOW] = std::mem::replace(&mut self.newest[bucket(at)], at as u32);
            }
            at += len;
            items += 1;
        }
        Some(written)
    }

    fn search(&self, input: &[u8], at: usize, mut candidate: u32) -> Match {
        let wanted = &input[at..input.len().min(at + MAX_MATCH)];
        let mut best = Match::default();
        let mut good = Strategy::GOOD_MATCH;
        while candidate != NONE && at - candidate as usize <= MAX_OFFSET {
            let from = candidate as usize;
            let len = wanted.iter().zip(&input[from..]).take_while(|(a, b)| a == b).count();
            if len > best.len {
                best = Match { offset: at - from, len };
            }
            if best.len >= good {
                break;
            }
            good = self.strategy.lower(good);
            candidate = self.older[from % WINDOW];
        }
        best
    }
}
