//! Compression.

use std::hint::select_unpredictable;

use crate::format::{GROUP_ITEMS, MIN_MATCH, Match};
use crate::history::{BATCH, History, Position, START, Schedule};
use crate::kernel::{self, Job, Kernel};
use crate::{Signedness, Strategy};

/// Compresses exactly as PostgreSQL does.
///
/// Make one and reuse it: making it allocates about 360 kB, and using it allocates nothing. No call has any effect
/// on the output of the next.
pub struct Compressor {
    strategy: Strategy,
    signedness: Signedness,
    schedule: Schedule,
    history: History,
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
        Self { strategy, signedness, schedule: Schedule::new(strategy), history: History::new() }
    }

    /// Compresses `input` into the start of `out`, and returns the compressed length.
    ///
    /// Returns `None` where PostgreSQL gives up (see [`Strategy`]), or if the result does not fit. An `out` as
    /// long as `input` is always enough. The rest of `out` is left with unspecified bytes.
    #[must_use]
    pub fn compress(&mut self, input: &[u8], out: &mut [u8]) -> Option<usize> {
        kernel::run(Compress { compressor: self, input, out })
    }
}

pub(crate) struct Compress<'a> {
    pub compressor: &'a mut Compressor,
    pub input: &'a [u8],
    pub out: &'a mut [u8],
}

impl Job for Compress<'_> {
    type Output = Option<usize>;

    #[inline(always)]
    fn run(self, kernel: impl Kernel) -> Option<usize> {
        let Compressor { strategy, signedness, schedule, history } = self.compressor;
        let room = strategy.output_limit(self.input.len()).checked_sub(1)?.min(self.out.len());
        let out = &mut self.out[..room];
        let mut buffer = [0; STAGE + SLACK];
        let mut stage = Stage::new(&mut buffer);
        let mut give_up_at = START + strategy.first_match_by();
        let (mut rest, mut at, mut written) = (self.input, START, 0);
        history.reset(rest.len());
        while !rest.is_empty() {
            let batch = history.advance(at, rest, *signedness);
            let end = batch.start + rest.len();
            at = batch.start;
            while at < batch.end {
                let (bytes, count) = history.unmatched(kernel, at as Position);
                let count = count.min(batch.end - at);
                stage.push_literals(bytes, count);
                at += count;
                if count == GROUP_ITEMS || at == batch.end {
                    continue;
                }
                // The second test only saves time: the item at hand could not fit.
                if at >= give_up_at || written + stage.len >= room {
                    return None;
                }
                let found = history.search(kernel, at as Position, end - at, schedule);
                if found.len >= MIN_MATCH {
                    stage.push_match(found);
                    give_up_at = usize::MAX;
                    at += found.len;
                } else {
                    stage.push_literal(history.byte(at as Position));
                    at += 1;
                }
            }
            if at >= give_up_at {
                return None;
            }
            rest = &rest[at - batch.start..];
            written += stage.drain(&mut out[written..], rest.is_empty())?;
        }
        Some(written)
    }
}

/// More than one batch can yield.
const STAGE: usize = 2 * BATCH;
const SLACK: usize = 32;

/// Collects one batch of output, where writes may overshoot and need no check for room.
///
/// A group is always open: the next control byte is set aside as soon as a group is full.
struct Stage<'a> {
    bytes: &'a mut [u8; STAGE + SLACK],
    len: usize,
    control_at: usize,
    /// Items in the open group.
    items: usize,
}

impl<'a> Stage<'a> {
    fn new(bytes: &'a mut [u8; STAGE + SLACK]) -> Self {
        bytes[0] = 0;
        Self { bytes, len: 1, control_at: 0, items: 0 }
    }

    #[inline(always)]
    fn write<const N: usize>(&mut self, at: usize, bytes: &[u8; N]) {
        self.bytes[at % STAGE..][..N].copy_from_slice(bytes);
    }

    /// Counts `items` more items. If that fills the group, the next one starts at `next_group`.
    #[inline(always)]
    fn count(&mut self, items: usize, next_group: usize) {
        let full = self.items + items >= GROUP_ITEMS;
        self.write(next_group, &[0]);
        self.control_at = select_unpredictable(full, next_group, self.control_at);
        self.len += usize::from(full);
        self.items = (self.items + items) % GROUP_ITEMS;
    }

    /// Appends the first `count` of `bytes`, at most a group's worth.
    #[inline(always)]
    fn push_literals(&mut self, bytes: &[u8; 2 * GROUP_ITEMS], count: usize) {
        let free = GROUP_ITEMS - self.items % GROUP_ITEMS;
        let next_group = self.len + free;
        self.write(self.len, bytes);
        self.bytes[next_group % STAGE + 1..][..GROUP_ITEMS].copy_from_slice(&bytes[free..][..GROUP_ITEMS]);
        self.len += count;
        self.count(count, next_group);
    }

    #[inline(always)]
    fn push_literal(&mut self, byte: u8) {
        self.write(self.len, &[byte]);
        self.len += 1;
        self.count(1, self.len);
    }

    #[inline(always)]
    fn push_match(&mut self, found: Match) {
        let (tag, size) = found.to_tag();
        self.bytes[self.control_at % STAGE] |= 1 << self.items;
        self.write(self.len, &tag);
        self.len += size;
        self.count(1, self.len);
    }

    /// Moves the full groups, and at the `last` also the open one, to `out`. Returns their length if they fit.
    #[inline(always)]
    fn drain(&mut self, out: &mut [u8], last: bool) -> Option<usize> {
        let len = if last && self.items > 0 { self.len } else { self.control_at };
        out.get_mut(..len)?.copy_from_slice(&self.bytes[..len]);
        self.bytes.copy_within(self.control_at..self.control_at + SLACK, 0);
        self.len -= self.control_at;
        self.control_at = 0;
        Some(len)
    }
}
