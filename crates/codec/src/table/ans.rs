//! An order-0 entropy coder: tabled asymmetric numeral systems with four interleaved states.
//!
//! Unlike Huffman codes it spends less than a bit on a likely byte, and most planes have one.

use crate::cpu::accelerated;
use crate::input::{Input, Result, ensure, scratch, u64_at};

const MIN_LOG: u32 = 5;
const MAX_LOG: u32 = 11;
const MAX_STATES: usize = 1 << MAX_LOG;
const WAYS: usize = 4;

/// The bytes that occur in a plane, in order, and a number for each: at first how often it occurs.
pub(super) struct Histogram {
    bytes: [u8; 256],
    counts: [u32; 256],
    distinct: usize,
}

impl Histogram {
    const EMPTY: Self = Self { bytes: [0; 256], counts: [0; 256], distinct: 0 };

    /// `bytes` holds at most 65,536.
    #[inline(always)]
    pub fn of(bytes: &[u8]) -> Self {
        // Separate counters keep a run of one byte from waiting on its own stores.
        let mut counts = [[0u16; 256]; 4];
        let (groups, rest) = bytes.as_chunks::<4>();
        for group in groups {
            for (counts, &byte) in counts.iter_mut().zip(group) {
                counts[usize::from(byte)] += 1;
            }
        }
        for &byte in rest {
            counts[0][usize::from(byte)] += 1;
        }
        let mut sums = [0; 256];
        for counts in &counts {
            for (sum, &count) in sums.iter_mut().zip(counts) {
                *sum += u32::from(count);
            }
        }
        let mut histogram = Self::EMPTY;
        for (byte, count) in sums.into_iter().enumerate() {
            histogram.push(byte as u8, count);
        }
        histogram
    }

    /// Does nothing for a count of zero, and takes no branch to find that out.
    #[inline(always)]
    fn push(&mut self, byte: u8, count: u32) {
        (self.bytes[self.distinct % 256], self.counts[self.distinct % 256]) = (byte, count);
        self.distinct += usize::from(count > 0);
    }

    #[inline(always)]
    fn entries(&self) -> impl DoubleEndedIterator<Item = (u8, u32)> {
        self.bytes.iter().copied().zip(self.counts[..self.distinct].iter().copied())
    }

    /// About how many bytes [`Encoder::encode`] writes for these `len` bytes.
    #[inline(always)]
    pub fn estimate(&self, len: usize) -> usize {
        let whole = log2(len as u32);
        let bits = self.counts[..self.distinct]
            .iter()
            .map(|&count| (count as f32 * (whole - log2(count))) as i32 + 7);
        bits.sum::<i32>() as usize / 8 + 6
    }

    /// Shares `1 << log` states among the bytes: at least one each.
    #[inline(always)]
    fn normalise(&mut self, len: usize, log: u32) {
        let (shares, scale) = (&mut self.counts[..self.distinct], (1u64 << (log + 32)) / len as u64);
        for share in shares.iter_mut() {
            *share = (((u64::from(*share) * scale + (1 << 31)) >> 32) as u32).max(1);
        }
        let mut total: u32 = shares.iter().sum();
        while total != 1 << log {
            let largest = shares.iter().copied().max().unwrap_or(0);
            // Rounding is settled by the likeliest bytes, where a state more or less matters least.
            for share in shares.iter_mut().filter(|share| **share * 4 > largest * 3) {
                let step = total.abs_diff(1 << log).min(1 + *share / 16);
                if total < 1 << log {
                    (*share, total) = (*share + step, total + step);
                } else if *share > 1 {
                    (*share, total) = (*share - step, total - step);
                }
            }
        }
    }

    /// Deals the states out to the bytes, each byte's scattered over the whole range.
    #[inline(always)]
    fn spread(&self, log: u32) -> [u8; MAX_STATES] {
        const WORD: usize = 32;
        let (mut in_order, mut at) = ([0; MAX_STATES + WORD], 0);
        for (byte, share) in self.entries() {
            for at in (at..at + share as usize).step_by(WORD) {
                in_order[at..at + WORD].fill(byte);
            }
            at += share as usize;
        }
        let (size, mut owners) = (1 << log, [0; MAX_STATES]);
        let step = size / 2 + size / 8 + 3;
        for (turn, &byte) in in_order[..size].iter().enumerate() {
            owners[((turn * step) & (size - 1)) % MAX_STATES] = byte;
        }
        owners
    }
}

/// Base-2 logarithm to within 0.01, for estimates. Plain arithmetic, so every platform chooses alike.
#[inline]
pub(super) const fn log2(n: u32) -> f32 {
    let bits = (n as f32).to_bits();
    let fraction = (bits & 0x7f_ffff) as f32 / 8_388_608.0;
    ((bits >> 23) as i32 - 127) as f32 + fraction + 0.346 * fraction * (1.0 - fraction)
}

/// Writes a bit stream from its end to its start, since ANS encodes in reverse.
struct BitWriter<'a> {
    buffer: &'a mut [u8],
    start: usize,
    pending: u64,
    pending_len: u32,
}

impl BitWriter<'_> {
    /// At most 56 bits may be put between flushes.
    #[inline]
    fn put(&mut self, value: u32, len: u32) {
        self.pending = self.pending << len | u64::from(value);
        self.pending_len += len;
    }

    #[inline]
    fn flush(&mut self) {
        let word = self.pending << 1 << (63 - self.pending_len);
        self.buffer[self.start - 8..self.start].copy_from_slice(&word.to_le_bytes());
        self.start -= self.pending_len as usize / 8;
        self.pending_len %= 8;
    }

    #[inline(always)]
    fn put_gamma(&mut self, value: u32) {
        let log = value.ilog2();
        self.put(value - (1 << log), log);
        self.put(1 << log, log + 1);
        self.flush();
    }
}

struct BitReader<'a> {
    bytes: &'a [u8],
    position: usize,
}

impl BitReader<'_> {
    /// The next 57 bits or more, with zeros past the end.
    #[inline]
    fn peek(&self) -> u64 {
        let at = self.position / 8;
        let word = match self.bytes.get(at..at + 8) {
            Some(word) => u64_at(word, 0),
            None => self.bytes.iter().skip(at).rfold(0, |word, &byte| word << 8 | u64::from(byte)),
        };
        word >> (self.position % 8)
    }

    #[inline(always)]
    fn take(&mut self, len: u32) -> u32 {
        let value = self.peek() & ((1 << len) - 1);
        self.position += len as usize;
        value as u32
    }

    /// Counts zeros, and passes the one that ends them.
    #[inline(always)]
    fn take_unary(&mut self, max: u32) -> Result<u32> {
        let zeros = self.peek().trailing_zeros();
        self.position += zeros as usize + 1;
        ensure(zeros <= max, "a frequency table is malformed").map(|()| zeros)
    }

    #[inline(always)]
    fn take_gamma(&mut self) -> Result<u32> {
        let log = self.take_unary(MAX_LOG)?;
        Ok(1 << log | self.take(log))
    }
}

#[derive(Default)]
pub(super) struct Encoder {
    buffer: Vec<u8>,
}

impl Encoder {
    /// `bytes` must not be empty.
    #[inline(always)]
    pub fn encode(&mut self, bytes: &[u8], mut shares: Histogram) -> &[u8] {
        let log = (bytes.len() / 4).max(shares.distinct * 4).ilog2().clamp(MIN_LOG, MAX_LOG);
        let size = 1 << log;
        shares.normalise(bytes.len(), log);

        // States run from `size` to twice that here. Coding a byte sheds low bits until the state is in
        // `share..2 * share`, and looks up what is left in that byte's stretch of `successors`.
        let mut rules = [(0u32, 0u32); 256];
        let (mut next, mut first) = ([0u16; 256], 0u32);
        for (byte, share) in shares.entries() {
            let (byte, most) = (usize::from(byte), log - share.ilog2());
            rules[byte] = ((most << 16).wrapping_sub(share << most), first.wrapping_sub(share));
            next[byte] = first as u16;
            first += share;
        }
        let mut successors = [0u16; MAX_STATES];
        for (state, &byte) in shares.spread(log)[..size].iter().enumerate() {
            successors[usize::from(next[usize::from(byte)]) % MAX_STATES] = (size + state) as u16;
            next[usize::from(byte)] += 1;
        }

        let buffer = scratch(&mut self.buffer, bytes.len() * 3 / 2 + 2048);
        let mut bits = BitWriter { start: buffer.len(), buffer, pending: 0, pending_len: 0 };
        let step = |bits: &mut BitWriter, state: &mut u32, byte: u8| {
            let (len_bias, stretch) = rules[usize::from(byte)];
            let len = state.wrapping_add(len_bias) >> 16;
            bits.put(*state & !(u32::MAX << len), len);
            *state = successors[(*state >> len).wrapping_add(stretch) as usize % MAX_STATES].into();
        };
        let mut states = [size as u32; WAYS];
        let (groups, rest) = bytes.as_chunks::<WAYS>();
        for (way, &byte) in rest.iter().enumerate().rev() {
            step(&mut bits, &mut states[way], byte);
        }
        bits.flush();
        for group in groups.iter().rev() {
            for way in (0..WAYS).rev() {
                step(&mut bits, &mut states[way], group[way]);
            }
            bits.flush();
        }
        for state in states.into_iter().rev() {
            bits.put(state - size as u32, log);
        }
        bits.flush();

        let mut entries = shares.entries().map(|(byte, share)| (u32::from(byte), share)).rev().peekable();
        while let Some((byte, share)) = entries.next() {
            bits.put_gamma(share);
            bits.put_gamma(entries.peek().map_or(byte + 1, |(before, _)| byte - before));
        }
        bits.put(log - MIN_LOG, 3);
        bits.put(1, 1);
        bits.put(0, bits.pending_len.wrapping_neg() % 8);
        bits.flush();
        &bits.buffer[bits.start..]
    }
}

#[derive(Clone, Copy, Default)]
struct Transition {
    byte: u8,
    len: u8,
    base: u16,
}

pub(super) fn decode(input: &mut Input, out: &mut [u8]) -> Result<()> {
    accelerated(
        #[inline(always)]
        || decode_inline(input, out),
    )
}

#[inline(always)]
fn decode_inline(input: &mut Input, out: &mut [u8]) -> Result<()> {
    let mut bits = BitReader { bytes: input.0, position: 0 };
    bits.take_unary(7)?;
    let log = MIN_LOG + bits.take(3);
    ensure(log <= MAX_LOG, "a frequency table is too large")?;
    let size = 1 << log;
    let (mut shares, mut ranks, mut total, mut end) = (Histogram::EMPTY, [0; 256], 0, 0);
    while total < size {
        end += bits.take_gamma()? as usize;
        let share = bits.take_gamma()?;
        total += share;
        ensure(end <= 256 && total <= size, "a frequency table does not add up")?;
        shares.push((end - 1) as u8, share);
        ranks[end - 1] = share;
    }

    let mut transitions = [Transition::default(); MAX_STATES];
    for (transition, &byte) in transitions[..size as usize].iter_mut().zip(&shares.spread(log)) {
        let rank = &mut ranks[usize::from(byte)];
        let len = log - (*rank | 1).ilog2();
        *transition = Transition { byte, len: len as u8, base: ((*rank << len) - size) as u16 };
        *rank += 1;
    }

    let step = |state: &mut usize, word: &mut u64, position: &mut usize| {
        let Transition { byte, len, base } = transitions[*state % MAX_STATES];
        *state = usize::from(base) + (*word & !(u64::MAX << len)) as usize;
        *word >>= len;
        *position += usize::from(len);
        byte
    };
    let [mut a, mut b, mut c, mut d] = [(); WAYS].map(|()| bits.take(log) as usize);
    let (groups, rest) = out.as_chunks_mut::<WAYS>();
    for group in groups {
        let mut word = bits.peek();
        for (out, state) in group.iter_mut().zip([&mut a, &mut b, &mut c, &mut d]) {
            *out = step(state, &mut word, &mut bits.position);
        }
    }
    // An array, indexed by a variable as here, would keep the states above out of registers.
    let (mut states, mut word) = ([a, b, c, d], bits.peek());
    for (out, state) in rest.iter_mut().zip(&mut states) {
        *out = step(state, &mut word, &mut bits.position);
    }
    ensure(states == [0; WAYS] && bits.position.is_multiple_of(8), "an entropy-coded plane ends wrongly")?;
    input.bytes(bits.position / 8).map(drop)
}
