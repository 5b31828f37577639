//! The compressor's memory of its input, and the search for a match in it.
//!
//! PostgreSQL files every position under a hash of the four bytes there, and tries the positions of one bucket
//! from the nearest to the farthest. What is filed does not depend on the matches chosen, so here a whole batch
//! is hashed and linked ahead of the search, in loops free of branches.
//!
//! Two positions in one bucket that share three bytes share the fourth too. So, but for the input's last three positions,
//! a match needs the same four bytes. That allows two short cuts: see [`Marked`] and [`History::search`].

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

/// A position, and above it sixteen bits of marks. A second hash of a position's bytes picks a few marks, and a bucket
/// collects those of all its positions. If it lacks one of them, it has no match for these bytes.
type Marked = u32;
const ALL_MARKS: Marked = Marked::MAX << Position::BITS;

pub(crate) struct History {
    bytes: Box<[u8; POSITIONS + MAX_MATCH + WIDTH]>,
    /// For each position, the one before it in the same bucket, or 0 if that is out of reach.
    older: Box<[Position; POSITIONS]>,
    /// The same, but also 0 where the bucket's marks show that none of it begins with the same four bytes.
    promising: Box<[Position; POSITIONS + GROUP_ITEMS]>,
    /// For each bucket, the last position linked, and the marks of all.
    newest: Box<[Marked; MAX_BUCKETS]>,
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
        Self {
            bytes: zeroed(),
            older: zeroed(),
            promising: zeroed(),
            newest: zeroed(),
            buckets: 0,
            linked: START,
            first: START,
        }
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
        let (mut hashes, mut marked) = ([0; BATCH], [0; BATCH]);
        self.hash_batch(end, signedness, &mut hashes, &mut marked);
        self.link(&hashes[..count], &marked);
        at..if self.linked == end { end } else { self.linked - WIDTH }
    }

    /// Moves `at` to `START`, forgets what is out of its reach, and returns the distance moved.
    #[inline(always)]
    fn slide(&mut self, at: usize) -> usize {
        let distance = at - START;
        self.bytes.copy_within(distance..self.linked + MAX_MATCH + HASHED_BYTES, 0);
        self.older.copy_within(distance..self.linked, 0);
        self.promising.copy_within(distance..self.linked, 0);
        (self.first, self.linked) = (0, self.linked - distance);
        for newest in &mut self.newest[..] {
            *newest = ALL_MARKS | Marked::from((*newest as Position).saturating_sub(distance as Position));
        }
        for table in [&mut self.older[..self.linked], &mut self.promising[..self.linked]] {
            for position in table {
                *position = position.saturating_sub(distance as Position);
            }
        }
        distance
    }

    /// Finds the bucket of each position, and its marks.
    #[inline(always)]
    fn hash_batch(
        &self,
        end: usize,
        signedness: Signedness,
        hashes: &mut [u16; BATCH],
        marked: &mut [Marked; BATCH],
    ) {
        let bytes = &self.bytes[self.linked..][..BATCH + HASHED_BYTES];
        let mask = (self.buckets - 1) as u16;
        // A mask keeps the test of the signedness out of the loop.
        let widened = signedness.widen(u8::MAX);
        let byte = |at: usize| bytes[at] as i8 as u16 & widened;
        let mut marks = [0; BATCH];
        for at in 0..BATCH {
            let (a, b, c) = (byte(at), byte(at + 1), byte(at + 2));
            hashes[at] = (a << 6 ^ b << 4 ^ c << 2 ^ byte(at + 3)) & mask;
            let mixed = a.wrapping_mul(0x9E37) ^ b.wrapping_mul(0x6A09) ^ c.wrapping_mul(0x3C6F);
            marks[at] = mixed & mixed.wrapping_mul(0xB505).swap_bytes();
        }
        for at in 0..BATCH {
            marked[at] = Marked::from(marks[at]) << Position::BITS | (self.linked as Marked + at as Marked);
        }
        // With fewer than four bytes left, the first one is the hash, and no marks rule out a match.
        let left = end - self.linked;
        for at in left.saturating_sub(HASHED_BYTES - 1)..left.min(BATCH) {
            (hashes[at], marked[at]) = (byte(at) & mask, marked[at] & !ALL_MARKS);
        }
    }

    #[inline(always)]
    fn link(&mut self, hashes: &[u16], marked: &[Marked; BATCH]) {
        let newest = &mut *self.newest;
        let mut file = |hash: u16, marked: Marked| {
            let bucket = &mut newest[usize::from(hash) % MAX_BUCKETS];
            std::mem::replace(bucket, *bucket & ALL_MARKS | marked)
        };
        let mut before = [0; BATCH];
        let (groups, last_hashes) = hashes.as_chunks::<LANES>();
        for ((before, marked), hashes) in
            before.as_chunks_mut::<LANES>().0.iter_mut().zip(marked.as_chunks::<LANES>().0).zip(groups)
        {
            if *hashes == [hashes[0]; LANES] {
                // In a run of one byte, each position links to its neighbour.
                *before = marked.map(|marked| (marked | ALL_MARKS) - 1);
                before[0] = file(hashes[0], marked[LANES - 1] | ALL_MARKS);
            } else {
                for lane in 0..LANES {
                    before[lane] = file(hashes[lane], marked[lane]);
                }
            }
        }
        for (at, &hash) in (groups.len() * LANES..BATCH).zip(last_hashes) {
            before[at] = file(hash, marked[at]);
        }
        let older = &mut self.older[self.linked..][..BATCH];
        let promising = &mut self.promising[self.linked..][..BATCH];
        let reach = (self.linked - MAX_OFFSET) as Position;
        for at in 0..BATCH {
            let position = before[at] as Position;
            let position = if position < reach + at as Position { 0 } else { position };
            older[at] = position;
            promising[at] = if !before[at] & marked[at] & ALL_MARKS == 0 { position } else { 0 };
        }
        self.linked += hashes.len();
    }

    /// The bytes at `at`, and how many of them in a row, up to a group's worth, have no promising candidate.
    #[inline(always)]
    pub fn unmatched(&self, kernel: impl Kernel, at: Position) -> (&[u8; 2 * GROUP_ITEMS], usize) {
        let at = usize::from(at);
        let promising = self.promising[at..].first_chunk().expect("the history is padded");
        let bytes = self.bytes[at..].first_chunk().expect("the history is padded");
        (bytes, kernel.leading_zero_words(promising))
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
    ///
    /// A candidate that beats the best so far also shares the four bytes that end just past the best's length. Their
    /// bucket is often far emptier, so both are walked in step, and the search ends with the shorter.
    #[inline(always)]
    pub fn search(&self, kernel: impl Kernel, at: Position, left: usize, schedule: &Schedule) -> Match {
        let at = usize::from(at);
        let reach = at.saturating_sub(MAX_OFFSET).max(self.first);
        let wanted = Wanted { at, first: *self.chunk(at), limit: left.min(MAX_MATCH) };
        // The last candidate that PostgreSQL has tried, and how many came before it.
        let (mut tried, mut turn) = (self.older(at), 0);
        let mut best = self.score(kernel, &wanted, tried);
        'search: while best.len() < wanted.limit {
            let last_turn = schedule.last_turn(best.len());
            // No more than `WIDTH` positions ahead are sure to be linked.
            let shift = best.len().saturating_sub(HASHED_BYTES - 1).min(WIDTH - 1);
            let mut shifted = usize::from(self.promising[(at + shift) % POSITIONS]);
            best = loop {
                let next = self.older(tried);
                if (turn >= last_turn) | (next < reach) | (shifted < reach + shift) {
                    break 'search;
                }
                (tried, turn) = (next, turn + 1);
                let score = self.score(kernel, &wanted, tried);
                if score > best {
                    break score;
                }
                let far = shifted - shift;
                let score = self.score(kernel, &wanted, far);
                if score.len() > best.len().max(HASHED_BYTES - 1) {
                    // This is the nearest that is better. It counts if PostgreSQL gets that far.
                    while tried > far && turn < last_turn.min(schedule.turns) {
                        (tried, turn) = (self.older(tried), turn + 1);
                    }
                    if tried > far && turn == last_turn {
                        break 'search;
                    }
                    tried = far;
                    break score;
                }
                shifted = self.older(shifted);
            };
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

/// When a search ends. The length that is good enough falls with each candidate, until rounding stops it.
pub(crate) struct Schedule {
    /// For each length, the first turn at which it is good enough, or `u16::MAX` if it never is.
    last_turns: [u16; MAX_MATCH + 1],
    /// From this turn on the length stays put, so later ones need not be counted.
    turns: usize,
}

impl Schedule {
    pub fn new(strategy: Strategy) -> Self {
        let (mut last_turns, mut good, mut turns) = ([u16::MAX; _], Strategy::GOOD_MATCH, 0);
        last_turns[good..].fill(0);
        while strategy.lower(good) < good {
            turns += 1;
            last_turns[strategy.lower(good)..good].fill(turns);
            good = strategy.lower(good);
        }
        Self { last_turns, turns: turns.into() }
    }

    #[inline(always)]
    fn last_turn(&self, len: usize) -> usize {
        self.last_turns[len.min(MAX_MATCH)].into()
    }
}
