//! A plane is one byte from each row of a stripe. Each is stored in whichever of a few ways suits it.

use super::ans;
use crate::DecodeError;
use crate::cpu::accelerated;
use crate::input::{Input, Result, nonzero_bytes, put_number, scratch, u64_at};
use crate::lz::Zstd;

const CONSTANT: u8 = 0;
const RAW: u8 = 1;
const ANS: u8 = 2;
const ZSTD: u8 = 3;
const SPARSE: u8 = 4;

/// Compares many bytes at a time, and stops at the first difference.
pub(super) fn is_constant(plane: &[u8]) -> bool {
    plane.is_empty() || plane[1..] == plane[..plane.len() - 1]
}

#[derive(Default)]
pub(super) struct Encoder {
    ans: ans::Encoder,
    trial: Vec<u8>,
    /// Of a sparse plane: the low and high bytes of the gaps between exceptions, and the exceptions.
    exceptions: [Vec<u8>; 3],
    positions: Vec<u16>,
}

impl Encoder {
    /// `plane` holds 1 to 65,536 bytes.
    #[inline(always)]
    pub fn encode(&mut self, zstd: &mut Zstd, plane: &[u8], out: &mut Vec<u8>) {
        match dominant_byte(plane) {
            Some(usual) if !is_constant(plane) => self.encode_sparse(zstd, plane, usual, out),
            _ => self.encode_dense(zstd, plane, out),
        }
    }

    fn encode_sparse(&mut self, zstd: &mut Zstd, plane: &[u8], usual: u8, out: &mut Vec<u8>) {
        find_exceptions(plane, usual, &mut self.positions);
        let mut parts = std::mem::take(&mut self.exceptions);
        let [low, high, values] = parts.each_mut().map(|part| scratch(part, self.positions.len()));
        let mut next = 0;
        for (i, &position) in self.positions.iter().enumerate() {
            [low[i], high[i]] = (position - next).to_le_bytes();
            values[i] = plane[usize::from(position)];
            next = position.wrapping_add(1);
        }
        out.extend([SPARSE, usual]);
        put_number(out, values.len());
        for part in [low, high, values] {
            self.encode_dense(zstd, part, out);
        }
        self.exceptions = parts;
    }

    fn encode_dense(&mut self, zstd: &mut Zstd, plane: &[u8], out: &mut Vec<u8>) {
        accelerated(
            #[inline(always)]
            || self.encode_dense_inline(zstd, plane, out),
        )
    }

    #[inline(always)]
    fn encode_dense_inline(&mut self, zstd: &mut Zstd, plane: &[u8], out: &mut Vec<u8>) {
        if is_constant(plane) {
            return out.extend([CONSTANT, plane[0]]);
        }
        let mut histogram = None;
        let mut size = plane.len();
        if plane.len() >= 16 && !looks_random(plane) {
            let counts = ans::Histogram::of(plane);
            let estimate = counts.estimate(plane.len());
            // Raw bytes decode much faster, so a small gain is not worth having.
            if estimate < size - size / 32 {
                (histogram, size) = (Some(counts), estimate);
            }
        }
        if size >= 48 && repeats_itself(plane, size) {
            self.trial.clear();
            zstd.compress(1, plane, &mut self.trial);
            if self.trial.len() + 2 < size {
                return self.put_trial(out);
            }
        }
        // Huffman codes are twice as fast as ANS both ways, and as short unless some byte is likely.
        if histogram.is_some() && plane.len() >= 2048 && size * 16 >= plane.len() * 7 {
            self.trial.clear();
            if zstd.compress_literally(plane, &mut self.trial).is_some()
                && self.trial.len() < size + size / 128
            {
                return self.put_trial(out);
            }
        }
        let (method, bytes) = match histogram {
            Some(histogram) => (ANS, self.ans.encode(plane, histogram)),
            None => (RAW, plane),
        };
        out.push(method);
        out.extend_from_slice(bytes);
    }

    fn put_trial(&self, out: &mut Vec<u8>) {
        out.push(ZSTD);
        put_number(out, self.trial.len());
        out.extend_from_slice(&self.trial);
    }
}

/// The byte that fills seven eighths of the plane, if there is one.
#[inline(always)]
fn dominant_byte(plane: &[u8]) -> Option<u8> {
    if plane.len() < 32 {
        return None;
    }
    let (mut leader, mut lead) = (0, 0);
    for &byte in plane.iter().step_by((plane.len() / 24) | 1) {
        if lead == 0 {
            leader = byte;
        }
        lead += if byte == leader { 1 } else { -1 };
    }
    let count = |part: &[u8]| usize::from(part.iter().map(|&byte| u8::from(byte == leader)).sum::<u8>());
    (lead > 4 && plane.chunks(224).map(count).sum::<usize>() * 8 >= plane.len() * 7).then_some(leader)
}

fn find_exceptions(plane: &[u8], usual: u8, positions: &mut Vec<u16>) {
    positions.clear();
    let (blocks, rest) = plane.as_chunks::<64>();
    for (block, bytes) in blocks.iter().enumerate().filter(|(_, bytes)| **bytes != [usual; 64]) {
        let mut mask = 0;
        for (i, word) in bytes.as_chunks().0.iter().enumerate() {
            let difference = u64::from_le_bytes(*word) ^ u64::from_le_bytes([usual; 8]);
            mask |= u64::from(nonzero_bytes(difference)) << (i * 8);
        }
        while mask != 0 {
            positions.push(block as u16 * 64 + mask.trailing_zeros() as u16);
            mask &= mask - 1;
        }
    }
    let start = plane.len() - rest.len();
    positions.extend((start..plane.len()).filter(|&at| plane[at] != usual).map(|at| at as u16));
}

/// Whether a sample of a long plane is so even that counting all of it would be wasted.
fn looks_random(plane: &[u8]) -> bool {
    if plane.len() < 2048 {
        return false;
    }
    let (mut seen, mut pairs) = ([0u32; 256], 0);
    for run in plane.chunks_exact(plane.len() / 32) {
        for &byte in &run[..16] {
            pairs += seen[usize::from(byte)];
            seen[usize::from(byte)] += 1;
        }
    }
    // 512 random bytes hold 511 equal pairs on average.
    pairs < 590
}

/// Whether any of a few places in the plane repeats at a length where a match beats coding it in `size` bytes.
fn repeats_itself(plane: &[u8], size: usize) -> bool {
    const STEP: usize = 16;
    let worthwhile = (plane.len() * 6 / size).max(8);
    let probes = (plane.len() / 128).clamp(2, 16);
    let Some(span) = plane.len().checked_sub(worthwhile + STEP).map(|len| len / probes) else { return false };
    let slot = |at| (u64_at(plane, at).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 54) as usize;
    let (mut seen, mut indexed) = ([0u16; 1024], 0);
    (1..=probes).map(|probe| probe * span).any(|start| {
        // Only every `STEP`th position is indexed, so a probe tries that many in a row.
        while indexed < start {
            seen[slot(indexed)] = indexed as u16;
            indexed += STEP;
        }
        (start..start + STEP).any(|at| {
            let earlier = usize::from(seen[slot(at)]);
            u64_at(plane, earlier) == u64_at(plane, at)
                && plane[earlier..][..worthwhile] == plane[at..][..worthwhile]
        })
    })
}

/// Passes over the next plane if it is one byte throughout, and returns that byte.
pub(super) fn take_constant(input: &mut Input) -> Option<u8> {
    let &[CONSTANT, byte, ref rest @ ..] = input.0 else { return None };
    input.0 = rest;
    Some(byte)
}

#[derive(Default)]
pub(super) struct Decoder {
    exceptions: [Vec<u8>; 3],
}

impl Decoder {
    pub fn decode(&mut self, zstd: &mut Zstd, input: &mut Input, plane: &mut [u8]) -> Result<()> {
        if input.0.first() != Some(&SPARSE) {
            return decode_dense(zstd, input, plane);
        }
        let [_, usual] = input.array()?;
        let count = input.number(plane.len())?;
        let mut parts = self.exceptions.each_mut().map(|part| scratch(part, count));
        for part in &mut parts {
            decode_dense(zstd, input, part)?;
        }
        let [low, high, values] = parts;
        plane.fill(usual);
        let mut at = 0;
        for ((&low, &high), &value) in low.iter().zip(&*high).zip(&*values) {
            at += usize::from(u16::from_le_bytes([low, high]));
            *plane.get_mut(at).ok_or(DecodeError("an exception lies outside its plane"))? = value;
            at += 1;
        }
        Ok(())
    }
}

fn decode_dense(zstd: &mut Zstd, input: &mut Input, plane: &mut [u8]) -> Result<()> {
    match input.byte()? {
        CONSTANT => plane.fill(input.byte()?),
        RAW => plane.copy_from_slice(input.bytes(plane.len())?),
        ANS => ans::decode(input, plane)?,
        ZSTD => zstd.decompress(input.counted()?, plane)?,
        _ => return Err(DecodeError("a plane has an unknown method")),
    }
    Ok(())
}
