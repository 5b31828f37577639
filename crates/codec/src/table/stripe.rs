//! Turns a stripe of equally wide rows on its side: into four-byte lanes, filtered and split into planes.

use super::{MAX_FOOT, MAX_HEAD, plane};
use crate::DecodeError;
use crate::cpu::accelerated;
use crate::input::{Input, Result, ensure, scratch};
use crate::lz::Zstd;

/// Bytes in a lane.
pub(super) const LANE: usize = 4;
const MAX_LANES: usize = (MAX_HEAD + MAX_FOOT) / LANE;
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
#[inline(always)]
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
    /// `cells` holds at least one row of `width` bytes, which are padded with zeros to a lane for each filter.
    pub fn encode(
        &mut self,
        zstd: &mut Zstd,
        filters: &[Filter],
        cells: &[u8],
        width: usize,
        out: &mut Vec<u8>,
    ) {
        accelerated(
            #[inline(always)]
            || self.encode_inline(zstd, filters, cells, width, out),
        )
    }

    #[inline(always)]
    fn encode_inline(
        &mut self,
        zstd: &mut Zstd,
        filters: &[Filter],
        cells: &[u8],
        width: usize,
        out: &mut Vec<u8>,
    ) {
        let rows = cells.len() / width;
        let (planes, spacing) = planes(&mut self.planes, rows, filters.len() * LANE);
        let varying = varying_lanes(cells, width);
        let (mut values, mut residues) = ([0; TILE + 1], [0; TILE]);
        for first in (0..rows).step_by(TILE) {
            let len = TILE.min(rows - first);
            for (lane, planes) in planes.chunks_exact_mut(spacing * LANE).enumerate() {
                if !varying[lane] {
                    continue;
                }
                values[0] = lane_of(&cells[first.saturating_sub(1) * width..][..width], lane);
                gather(&cells[first * width..][..len * width], width, lane, &mut values[1..=len]);
                specialise!(FILTER = filters[lane], {
                    for i in 0..len {
                        residues[i] = FILTER.apply(values[i], values[i + 1]);
                    }
                });
                let [a, b, c, d] = tile(planes, first, len);
                for ((((a, b), c), d), residue) in a.iter_mut().zip(b).zip(c).zip(d).zip(&residues) {
                    [*a, *b, *c, *d] = residue.to_le_bytes();
                }
            }
        }
        for (lane, planes) in planes.chunks_exact(spacing * LANE).enumerate() {
            let (descriptor, start) = (out.len(), lane_of(&cells[..width], lane));
            out.push((filters[lane] as u8) << LANE);
            if filters[lane] != Filter::None {
                out.extend(start.to_le_bytes());
            }
            let constants = filters[lane].apply(start, start).to_le_bytes();
            for (byte, plane) in planes.chunks_exact(spacing).map(|plane| &plane[..rows]).enumerate() {
                let plane =
                    if varying[lane] && !plane::is_constant(plane) { plane } else { &constants[byte..=byte] };
                if plane != [0] {
                    out[descriptor] |= 1 << byte;
                    self.plane.encode(zstd, plane, out);
                }
            }
        }
    }
}

/// Which lanes differ between rows. In wide tables most do not, and need not be turned.
#[inline(always)]
fn varying_lanes(cells: &[u8], width: usize) -> [bool; MAX_LANES] {
    // Several rows are taken as one, so that narrow ones fill a vector.
    let mut changes = [0; 4 * MAX_LANES * LANE];
    let span = (changes.len().min(cells.len() + width) / width) * width;
    for (before, after) in cells.chunks(span).zip(cells[width..].chunks(span)) {
        for ((change, before), after) in changes.iter_mut().zip(before).zip(after) {
            *change |= before ^ after;
        }
    }
    let mut varying = [false; MAX_LANES];
    for row in changes[..span].chunks(width) {
        for (lane, varies) in varying[..width.div_ceil(LANE)].iter_mut().enumerate() {
            *varies = *varies || lane_of(row, lane) != 0;
        }
    }
    varying
}

#[inline(always)]
fn lane_of(row: &[u8], lane: usize) -> u32 {
    match row[lane * LANE..] {
        [a, b, c, d, ..] => u32::from_le_bytes([a, b, c, d]),
        [a, b, c] => u32::from_le_bytes([a, b, c, 0]),
        [a, b] => u32::from_le_bytes([a, b, 0, 0]),
        [a] => a.into(),
        [] => 0,
    }
}

/// Copies one lane of `rows` to `values`.
#[inline(always)]
fn gather(rows: &[u8], width: usize, lane: usize, values: &mut [u32]) {
    #[inline(always)]
    fn copy(rows: &[u8], width: usize, lane: usize, values: &mut [u32]) {
        for (value, row) in values.iter_mut().zip(rows.chunks_exact(width)) {
            *value = lane_of(row, lane);
        }
    }
    // With constants, the commonest cases become vector code.
    match (width, lane) {
        (1, 0) => copy(rows, 1, 0, values),
        (2, 0) => copy(rows, 2, 0, values),
        (4, 0) => copy(rows, 4, 0, values),
        (8, 0) => copy(rows, 8, 0, values),
        (8, 1) => copy(rows, 8, 1, values),
        _ if (lane + 1) * LANE <= width => {
            for (value, row) in values.iter_mut().zip(rows.chunks_exact(width)) {
                *value = u32::from_le_bytes(row[lane * LANE..][..LANE].try_into().expect("a lane"));
            }
        }
        _ => copy(rows, width, lane, values),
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
        accelerated(
            #[inline(always)]
            || self.decode_inline(zstd, input, width, cells),
        )
    }

    #[inline(always)]
    fn decode_inline(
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
                let rows = &mut words[first * lanes..][..len * lanes];
                specialise!(FILTER = filter, {
                    for (row, &residue) in rows.chunks_exact_mut(lanes).zip(&residues) {
                        value = FILTER.undo(value, residue);
                        row[lane] = value.to_le_bytes();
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
