//! Turns a stripe of equally wide rows on its side: into four-byte lanes, filtered and split into planes.

use super::plane;
use crate::DecodeError;
use crate::input::{Input, Result, ensure, scratch, u32_at};
use crate::lz::Zstd;

/// Bytes in a lane.
pub(super) const LANE: usize = 4;
/// Rows in a stripe, except a table's last.
pub(super) const STRIPE: usize = 16384;
/// Rows transposed at a time, so that they stay in the first-level cache from one lane to the next.
const TILE: usize = 256;

/// How a lane's value is told from the one in the row before.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Filter {
    None,
    /// Counters, timestamps and other little-endian numbers.
    Difference,
    /// Pairs of 16-bit numbers.
    Halves,
    /// Sorted strings.
    BigEndian,
}

/// Differences are written in signed bytes, so that a small negative one leaves the upper planes zero.
const BIAS: u32 = 0x8080_8080;

impl Filter {
    pub const ALL: [Self; 4] = [Self::None, Self::Difference, Self::Halves, Self::BigEndian];

    #[inline(always)]
    pub fn apply(self, previous: u32, value: u32) -> u32 {
        let difference = |previous: u32, value: u32| value.wrapping_sub(previous).wrapping_add(BIAS) ^ BIAS;
        match self {
            Self::None => value,
            Self::Difference => difference(previous, value),
            Self::Halves => {
                difference(previous, value) & 0xffff | difference(previous >> 16, value >> 16) << 16
            }
            Self::BigEndian => value.swap_bytes().wrapping_sub(previous.swap_bytes()),
        }
    }

    #[inline(always)]
    fn undo(self, previous: u32, residue: u32) -> u32 {
        let sum = |previous: u32, residue: u32| previous.wrapping_add((residue ^ BIAS).wrapping_sub(BIAS));
        match self {
            Self::None => residue,
            Self::Difference => sum(previous, residue),
            Self::Halves => sum(previous, residue) & 0xffff | sum(previous >> 16, residue >> 16) << 16,
            Self::BigEndian => previous.swap_bytes().wrapping_add(residue).swap_bytes(),
        }
    }
}

/// Runs `$body` with `$name` a constant equal to `$filter`, so that its loop has no branch.
macro_rules! specialise {
    ($name:ident = $filter:expr, $body:expr) => {
        specialise!($name = $filter, $body, None Difference Halves BigEndian)
    };
    ($name:ident = $filter:expr, $body:expr, $($variant:ident)*) => {
        match $filter {
            $(Filter::$variant => {
                const $name: Filter = Filter::$variant;
                $body
            })*
        }
    };
}

/// Room for a stripe's planes. Their spacing is no power of two, which would put them in one cache set.
fn planes(buffer: &mut Vec<u8>, rows: usize, width: usize) -> (&mut [u8], usize) {
    let spacing = rows.next_multiple_of(128) + 64;
    (scratch(buffer, spacing * width), spacing)
}

/// The same `len` rows of each of a lane's planes.
fn tile(lane: &mut [u8], first: usize, len: usize) -> [&mut [u8]; LANE] {
    let mut planes = lane.chunks_exact_mut(lane.len() / LANE);
    [(); LANE].map(|()| &mut planes.next().unwrap_or_default()[first..][..len])
}

#[derive(Default)]
pub(super) struct Encoder {
    planes: Vec<u8>,
    plane: plane::Encoder,
}

impl Encoder {
    /// `cells` holds at least one row, of a lane for each filter.
    pub fn encode(&mut self, zstd: &mut Zstd, filters: &[Filter], cells: &[u8], out: &mut Vec<u8>) {
        let width = filters.len() * LANE;
        let rows = cells.len() / width;
        let (planes, spacing) = planes(&mut self.planes, rows, width);
        let words = cells.as_chunks::<LANE>().0;
        let (mut values, mut residues) = ([0; TILE + 1], [0; TILE]);
        for first in (0..rows).step_by(TILE) {
            let len = TILE.min(rows - first);
            for (lane, planes) in planes.chunks_exact_mut(spacing * LANE).enumerate() {
                values[0] = u32::from_le_bytes(words[first.saturating_sub(1) * filters.len() + lane]);
                let mut at = first * filters.len() + lane;
                for value in &mut values[1..=len] {
                    *value = u32::from_le_bytes(words[at]);
                    at += filters.len();
                }
                specialise!(FILTER = filters[lane], {
                    for i in 0..len {
                        residues[i] = FILTER.apply(values[i], values[i + 1]);
                    }
                });
                for (byte, plane) in tile(planes, first, len).into_iter().enumerate() {
                    for (out, residue) in plane.iter_mut().zip(&residues) {
                        *out = (residue >> (8 * byte)) as u8;
                    }
                }
            }
        }
        for (lane, planes) in planes.chunks_exact(spacing * LANE).enumerate() {
            let descriptor = out.len();
            out.push((filters[lane] as u8) << LANE);
            if filters[lane] != Filter::None {
                out.extend(u32_at(cells, lane * LANE).to_le_bytes());
            }
            for (byte, plane) in planes.chunks_exact(spacing).map(|plane| &plane[..rows]).enumerate() {
                if plane[0] != 0 || !plane::is_constant(plane) {
                    out[descriptor] |= 1 << byte;
                    self.plane.encode(zstd, plane, out);
                }
            }
        }
    }
}

#[derive(Default)]
pub(super) struct Decoder {
    planes: Vec<u8>,
    /// Each lane's latest value, and its filter unless all rows have that value.
    lanes: Vec<(Option<Filter>, u32)>,
    plane: plane::Decoder,
}

impl Decoder {
    /// Fills `cells` with rows of `width` bytes, a positive multiple of [`LANE`].
    pub fn decode(
        &mut self,
        zstd: &mut Zstd,
        input: &mut Input,
        width: usize,
        cells: &mut [u8],
    ) -> Result<()> {
        let rows = cells.len() / width;
        ensure(rows <= STRIPE, "a stripe is too long")?;
        let (planes, spacing) = planes(&mut self.planes, rows, width);
        self.lanes.clear();
        for planes in planes.chunks_exact_mut(spacing * LANE) {
            let descriptor = input.byte()?;
            let filter = Filter::ALL.get(usize::from(descriptor >> LANE));
            let filter = *filter.ok_or(DecodeError("a lane has an unknown filter"))?;
            let start = if filter == Filter::None { 0 } else { u32::from_le_bytes(input.array()?) };
            let (mut planes, mut constants) = (tile(planes, 0, rows), [Some(0); LANE]);
            for byte in (0..LANE).filter(|byte| descriptor >> byte & 1 != 0) {
                constants[byte] = plane::take_constant(input);
                if constants[byte].is_none() {
                    self.plane.decode(zstd, input, planes[byte])?;
                }
            }
            self.lanes.push(match (filter, constants) {
                (_, [Some(0), Some(0), Some(0), Some(0)]) => (None, start),
                (Filter::None, [Some(a), Some(b), Some(c), Some(d)]) => {
                    (None, u32::from_le_bytes([a, b, c, d]))
                }
                _ => {
                    for (plane, constant) in planes.iter_mut().zip(constants) {
                        constant.inspect(|&byte| plane.fill(byte));
                    }
                    (Some(filter), start)
                }
            });
        }
        let words = cells.as_chunks_mut::<LANE>().0;
        let lanes = self.lanes.len();
        let mut residues = [0; TILE];
        for first in (0..rows).step_by(TILE) {
            let len = TILE.min(rows - first);
            if self.lanes.iter().any(|(filter, _)| filter.is_none()) {
                repeat(
                    self.lanes.iter().map(|(_, value)| value.to_le_bytes()),
                    &mut words[first * lanes..][..len * lanes],
                );
            }
            for (lane, planes) in planes.chunks_exact_mut(spacing * LANE).enumerate() {
                let (Some(filter), mut value) = self.lanes[lane] else { continue };
                let [a, b, c, d] = tile(planes, first, len);
                for (residue, (((a, b), c), d)) in
                    residues.iter_mut().zip(a.iter().zip(&*b).zip(&*c).zip(&*d))
                {
                    *residue = u32::from(*a) | u32::from(*b) << 8 | u32::from(*c) << 16 | u32::from(*d) << 24;
                }
                let mut at = first * lanes + lane;
                specialise!(FILTER = filter, {
                    for &residue in &residues[..len] {
                        value = FILTER.undo(value, residue);
                        words[at] = value.to_le_bytes();
                        at += lanes;
                    }
                });
                self.lanes[lane].1 = value;
            }
        }
        Ok(())
    }
}

/// Fills `words` with copies of a row. For lanes that never change, that is far quicker than a word at a time.
fn repeat(row: impl ExactSizeIterator<Item = [u8; LANE]>, words: &mut [[u8; LANE]]) {
    let mut filled = row.len();
    words.iter_mut().zip(row).for_each(|(word, value)| *word = value);
    while filled < words.len() {
        words.copy_within(..filled.min(words.len() - filled), filled);
        filled *= 2;
    }
}
