//! The lz4 block that a server makes of a page.
//!
//! Servers call liblz4's `LZ4_compress_default`. Stored frames are rebuilt with this imitation of it, so its output is
//! part of the format and must never change, whatever that library comes to do. `docs/codec.md` has the rules.

use pgreel_wal::PAGE_SIZE;

const MIN_MATCH: usize = 4;
/// No match begins in so many last bytes, and none reaches into `LAST_LITERALS`.
const LAST_UNSEARCHED: usize = 11;
const LAST_LITERALS: usize = 5;
const HASH_BITS: u32 = 13;
/// After a match, so many positions are tried one by one. Then the stride grows by one every `TRIES_PER_STRIDE`.
const DENSE_TRIES: usize = 66;
const TRIES_PER_STRIDE: usize = 64;
/// The most that a length's half of a token can say.
const NIBBLE: usize = 15;

/// Room after the buffers for loads and stores that overshoot.
const MARGIN: usize = 32;
/// Indexes are cut to 16 bits, which they never exceed. With buffers this long, that spares the bounds checks.
const SPAN: usize = 1 << u16::BITS;

pub(crate) struct Compressor {
    page: Padded,
    /// For each hash, the last position that was filed under it.
    latest: [u16; 1 << HASH_BITS],
    out: [u8; SPAN + MARGIN],
}

struct Padded([u8; SPAN + MARGIN]);

impl Padded {
    #[inline(always)]
    fn bytes<const N: usize>(&self, at: usize) -> [u8; N] {
        *self.0[at % SPAN..].first_chunk().expect("the page is padded")
    }

    /// How many bytes agree from `a` and `b` on, up to `limit`.
    #[inline(always)]
    fn agreeing_from(&self, a: usize, b: usize, limit: usize) -> usize {
        let mut len = 0;
        loop {
            let difference =
                u64::from_le_bytes(self.bytes(a + len)) ^ u64::from_le_bytes(self.bytes(b + len));
            if difference != 0 {
                return limit.min(len + difference.trailing_zeros() as usize / 8);
            }
            len += 8;
            if len >= limit {
                return limit;
            }
        }
    }

    /// How many bytes agree just before `a` and `b`, up to `limit`.
    #[inline(always)]
    fn agreeing_before(&self, a: usize, b: usize, limit: usize) -> usize {
        let mut len = 0;
        while len < limit && self.bytes::<1>(a - len - 1) == self.bytes(b - len - 1) {
            len += 1;
        }
        len
    }
}

impl Compressor {
    pub fn new() -> Box<Self> {
        Box::new(Self { page: Padded([0; _]), latest: [0; _], out: [0; _] })
    }

    /// Compresses at most a page. No call has any effect on the output of the next.
    pub fn compress(&mut self, input: &[u8]) -> &[u8] {
        self.page.0[..PAGE_SIZE][..input.len()].copy_from_slice(input);
        // Every hash starts out at position 0, so that one needs no filing.
        self.latest.fill(0);
        let searched = input.len().saturating_sub(LAST_UNSEARCHED);
        let (mut done, mut written) = (0, 0);
        while let Some((at, earlier)) = self.search(done, searched) {
            let ahead = self.ahead(at, earlier, input.len());
            let behind = self.page.agreeing_before(at, earlier, earlier.min(at - done));
            written = self.put_literals(written, done, at - behind - done, behind + ahead);
            written = self.put_match(written, at - earlier, behind + ahead);
            done = at + MIN_MATCH + ahead;
            self.file(done - 2);
            // Many matches follow the last one at once. A loop of their own is easier on the branch predictor.
            while done < searched
                && let Some(earlier) = self.file(done)
            {
                let ahead = self.ahead(done, earlier, input.len());
                self.put(written, [ahead.min(NIBBLE) as u8]);
                written = self.put_match(written + 1, done - earlier, ahead);
                done += MIN_MATCH + ahead;
                self.file(done - 2);
            }
        }
        written = self.put_literals(written, done, input.len() - done, 0);
        &self.out[..written]
    }

    /// Files `at` under the hash of its four bytes. Returns the position that it displaces, if that has the same four.
    #[inline(always)]
    fn file(&mut self, at: usize) -> Option<usize> {
        let bytes = self.page.bytes(at);
        let hash = u32::from_le_bytes(bytes).wrapping_mul(2_654_435_761) >> (u32::BITS - HASH_BITS);
        let earlier = std::mem::replace(&mut self.latest[hash as usize], at as u16).into();
        (self.page.bytes(earlier) == bytes).then_some(earlier)
    }

    /// How far a match at `at` goes beyond its first four bytes, in a page of `len` bytes.
    #[inline(always)]
    fn ahead(&self, at: usize, earlier: usize, len: usize) -> usize {
        self.page.agreeing_from(at + MIN_MATCH, earlier + MIN_MATCH, len - LAST_LITERALS - at - MIN_MATCH)
    }

    /// The first position tried after `done` that repeats an earlier one, and that one.
    #[inline(always)]
    fn search(&mut self, done: usize, end: usize) -> Option<(usize, usize)> {
        let mut at = done + 1;
        while at < end.min(done + DENSE_TRIES) {
            if let Some(earlier) = self.file(at) {
                return Some((at, earlier));
            }
            at += 1;
        }
        let mut tries = 2 * TRIES_PER_STRIDE;
        while at + tries / TRIES_PER_STRIDE <= end {
            if let Some(earlier) = self.file(at) {
                return Some((at, earlier));
            }
            at += tries / TRIES_PER_STRIDE;
            tries += 1;
        }
        None
    }

    #[inline(always)]
    fn put<const N: usize>(&mut self, at: usize, bytes: [u8; N]) {
        self.out[at % SPAN..][..N].copy_from_slice(&bytes);
    }

    /// Writes a token at `at`, and the `len` literals that begin at `start`. Returns where they end.
    #[inline(always)]
    fn put_literals(&mut self, at: usize, start: usize, len: usize, match_code: usize) -> usize {
        self.put(at, [(len.min(NIBBLE) << 4 | match_code.min(NIBBLE)) as u8]);
        let at = self.put_excess(at + 1, len);
        let mut copied = 0;
        loop {
            self.put(at + copied, self.page.bytes::<MARGIN>(start + copied));
            copied += MARGIN;
            if copied >= len {
                return at + len;
            }
        }
    }

    /// Writes at `at` what follows a match's literals. Returns where that ends.
    #[inline(always)]
    fn put_match(&mut self, at: usize, offset: usize, match_code: usize) -> usize {
        self.put(at, (offset as u16).to_le_bytes());
        self.put_excess(at + 2, match_code)
    }

    /// Writes at `at` what a token cannot say of `len`, if anything. Returns where that ends.
    #[inline(always)]
    fn put_excess(&mut self, at: usize, len: usize) -> usize {
        if len >= NIBBLE + 255 {
            return self.put_long_excess(at, len - NIBBLE);
        }
        self.put(at, [len.wrapping_sub(NIBBLE) as u8]);
        at + usize::from(len >= NIBBLE)
    }

    #[cold]
    fn put_long_excess(&mut self, at: usize, excess: usize) -> usize {
        let last = at + excess / 255;
        self.out[at..last].fill(255);
        self.out[last] = (excess % 255) as u8;
        last + 1
    }
}
