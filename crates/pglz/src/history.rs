//! The compressor's memory of its input, and the search for a match in it.
//!
//! PostgreSQL files every position under a hash of the four bytes there, and tries the positions of one bucket
//! from the nearest to the farthest. What is filed does not depend on the matches chosen, so here a whole batch
//! is hashed and linked ahead of the search, in loops free of branches.

use crate::format::{GROUP_ITEMS, MAX_MATCH, MAX_OFFSET, Match};
use crate::kernel::{Chunk, Kernel, WIDTH};
use crate::{Signedness, Strategy};

/// An index into the history. The tables span its whole range, so that no look-up needs a bounds check.
pub(crate) type Position = u16;
const POSITIONS: usize = 1 << Position::BITS;

/// Where the input starts. That puts position 0, which ends every chain, out of any match's reach.
pub(crate) const START: usize = 4096;
/// The history slides back to `START` when it is filled this far.
const SLIDE_AT: usize = 60 * 1024;
/// Positions linked at a time: few, because incompressible input is abandoned after about 900.
pub(crate) const BATCH: usize = 512;
const HASHED_BYTES: usize = 4;
const MAX_BUCKETS: usize = 8192;
const LANES: usize = 16;

pub(crate) struct History {
    bytes: Box<[u8; POSITIONS + MAX_MATCH + WIDTH]>,
    /// For each position, the one before it in the same bucket, or 0 if that is out of reach.
    older: Box<[Position; POSITIONS + GROUP_ITEMS]>,
    /// For each bucket, the last position linked.
    newest: Box<[Position; MAX_BUCKETS]>,
    buckets: usize,
    /// Positions below this are linked.
    linked: usize,
    /// The lowest position that holds input.
    first: usize,
}

fn zeroed<T: Clone + Default, const N: usize>() -> Box<[T; N]> {
    vec![T::default(); N].try_into().unwrap_or_else(|_| unreachable!("the length is N"))
}

impl History {
    pub fn new() -> Self {
        Self { bytes: zeroed(), older: zeroed(), newest: zeroed(), buckets: 0, linked: START, first: START }
    }

    #[inline(always)]
    pub fn reset(&mut self, input_len: usize) {
        // The table's size decides which positions share a bucket, and so shows in the output.
        self.buckets = match input_len {
            0..128 => 512,
            128..256 => 1024,
            256..512 => 2048,
            512..1024 => 4096,
            _ => MAX_BUCKETS,
        };
        self.newest[..self.buckets].fill(0);
        (self.first, self.linked) = (START, START);
    }

    /// Takes in more of `rest`, the input from position `at` on. Returns the positions that can now be searched,
    /// of which the first is `at` under what may be a new number.
    #[inline(always)]
    pub fn advance(&mut self, mut at: usize, rest: &[u8], signedness: Signedness) -> std::ops::Range<usize> {
        if self.linked >= SLIDE_AT {
            at -= self.slide(at.min(self.linked));
        }
        let end = at + rest.len();
        // The last match may have run past what is linked, so the copy stays a whole match ahead.
        let from = self.linked.max(at);
        let copied = end.min(self.linked + BATCH + MAX_MATCH + HASHED_BYTES);
        self.bytes[from..copied].copy_from_slice(&rest[from - at..copied - at]);

        let count = BATCH.min(end - self.linked);
        let hashes = self.hash_batch(end, signedness);
        self.link(&hashes[..count]);
        at..if self.linked == end { end } else { self.linked - WIDTH }
    }

    /// Moves `at` to `START`, forgets what is out of its reach, and returns the distance moved.
    #[inline(always)]
    fn slide(&mut self, at: usize) -> usize {
        let distance = at - START;
        self.bytes.copy_within(distance..self.linked + MAX_MATCH + HASHED_BYTES, 0);
        self.older.copy_within(distance..self.linked, 0);
        (self.first, self.linked) = (0, self.linked - distance);
        for table in [&mut self.older[..self.linked], &mut self.newest[..]] {
            for position in table {
                *position = position.saturating_sub(distance as Position);
            }
        }
        distance
    }

    #[inline(always)]
    fn hash_batch(&self, end: usize, signedness: Signedness) -> [u16; BATCH] {
        let bytes = &self.bytes[self.linked..][..BATCH + HASHED_BYTES];
        let mask = (self.buckets - 1) as u16;
        let byte = |at: usize| signedness.widen(bytes[at]);
        let mut hashes = [0; BATCH];
        for (at, hash) in hashes.iter_mut().enumerate() {
            *hash = (byte(at) << 6 ^ byte(at + 1) << 4 ^ byte(at + 2) << 2 ^ byte(at + 3)) & mask;
        }
        // With fewer than four bytes left, the first one is the hash.
        let left = end - self.linked;
        for (at, hash) in hashes.iter_mut().enumerate().take(left).skip(left.saturating_sub(HASHED_BYTES - 1))
        {
            *hash = byte(at) & mask;
        }
        hashes
    }

    #[inline(always)]
    fn link(&mut self, hashes: &[u16]) {
        let newest = &mut *self.newest;
        let mut file = |hash: u16, at| std::mem::replace(&mut newest[usize::from(hash) % MAX_BUCKETS], at);
        let mut at = self.linked as Position;
        let (older, last_older) = self.older[self.linked..][..hashes.len()].as_chunks_mut::<LANES>();
        let (groups, last_hashes) = hashes.as_chunks::<LANES>();
        for (older, hashes) in older.iter_mut().zip(groups) {
            if *hashes == [hashes[0]; LANES] {
                // In a run of one byte, each position links to its neighbour.
                *older = std::array::from_fn(|lane| at - 1 + lane as Position);
                older[0] = file(hashes[0], at + (LANES - 1) as Position);
            } else {
                for lane in 0..LANES {
                    older[lane] = file(hashes[lane], at + lane as Position);
                }
            }
            at += LANES as Position;
        }
        for (older, &hash) in last_older.iter_mut().zip(last_hashes) {
            *older = file(hash, at);
            at += 1;
        }
        let reach = (self.linked - MAX_OFFSET) as Position;
        for (lane, older) in self.older[self.linked..][..BATCH].iter_mut().enumerate() {
            *older = if *older < reach + lane as Position { 0 } else { *older };
        }
        self.linked += hashes.len();
    }

    /// The bytes at `at`, and how many of them in a row, up to a group's worth, have no candidate at all.
    #[inline(always)]
    pub fn unmatched(&self, kernel: impl Kernel, at: Position) -> (&[u8; 2 * GROUP_ITEMS], usize) {
        let at = usize::from(at);
        let older = self.older[at..].first_chunk().expect("the history is padded");
        let bytes = self.bytes[at..].first_chunk().expect("the history is padded");
        (bytes, kernel.leading_zero_words(older))
    }

    #[inline(always)]
    pub fn byte(&self, at: Position) -> u8 {
        self.bytes[usize::from(at)]
    }

    #[inline(always)]
    fn chunk(&self, at: usize) -> &Chunk {
        self.bytes[at..].first_chunk().expect("the history is padded")
    }

    #[inline(always)]
    fn older(&self, at: usize) -> usize {
        usize::from(self.older[at % POSITIONS])
    }

    /// The match that PostgreSQL settles on at `at`, where `left` bytes of input remain. It may be too short to use.
    /// There must be a candidate.
    #[inline(always)]
    pub fn search(&self, kernel: impl Kernel, at: Position, left: usize, schedule: &Schedule) -> Match {
        let at = usize::from(at);
        let reach = at.saturating_sub(MAX_OFFSET);
        let mut candidate = self.older(at);
        let wanted = Wanted { at, first: *self.chunk(at), limit: left.min(MAX_MATCH) };
        let mut best = Score(0);
        for &good in &schedule.falling {
            best = best.max(self.score(kernel, &wanted, candidate));
            candidate = self.older(candidate);
            if best >= good || candidate < reach {
                return best.into_match(at);
            }
        }

        // From here on the bar stays put, so it no longer matters how many candidates are tried. One that beats the
        // best so far also shares the four bytes that end just past the best's length. Their bucket tends to be far
        // emptier than one that has just yielded dozens of near misses.
        let good = schedule.floor;
        let reach = reach.max(self.first);
        let mut shift = 0;
        loop {
            let before = best;
            best = best.max(self.score(kernel, &wanted, candidate - shift));
            if best >= good || best.len() == wanted.limit {
                break;
            }
            if best.len() >= HASHED_BYTES && (shift == 0 || best != before) {
                shift = best.len() + 1 - HASHED_BYTES;
                candidate = at + shift;
            }
            candidate = self.older(candidate);
            if candidate < reach + shift {
                break;
            }
        }
        best.into_match(at)
    }

    #[inline(always)]
    fn score(&self, kernel: impl Kernel, wanted: &Wanted, candidate: usize) -> Score {
        let candidate = candidate % POSITIONS;
        let mut len = kernel.common_prefix(&wanted.first, self.chunk(candidate), wanted.limit.min(WIDTH));
        if len == WIDTH {
            loop {
                let limit = WIDTH.min(wanted.limit - len);
                let more =
                    kernel.common_prefix(self.chunk(wanted.at + len), self.chunk(candidate + len), limit);
                len += more;
                if more < WIDTH {
                    break;
                }
            }
        }
        Score::new(len, candidate)
    }
}

struct Wanted {
    at: usize,
    first: Chunk,
    limit: usize,
}

/// A candidate's length above its position: the greatest is the longest, and the nearest of those.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Score(u32);

impl Score {
    #[inline(always)]
    const fn new(len: usize, position: usize) -> Self {
        Self((len << Position::BITS | position) as u32)
    }

    #[inline(always)]
    fn len(self) -> usize {
        (self.0 >> Position::BITS) as usize
    }

    #[inline(always)]
    fn into_match(self, at: usize) -> Match {
        Match { offset: at - usize::from(self.0 as Position), len: self.len() }
    }
}

/// The score that ends a search, for each candidate in turn. It falls until rounding stops it.
pub(crate) struct Schedule {
    falling: Vec<Score>,
    floor: Score,
}

impl Schedule {
    pub fn new(strategy: Strategy) -> Self {
        let mut falling = Vec::new();
        let mut good = Strategy::GOOD_MATCH;
        while strategy.lower(good) < good {
            falling.push(Score::new(good, 0));
            good = strategy.lower(good);
        }
        Self { falling, floor: Score::new(good, 0) }
    }
}
