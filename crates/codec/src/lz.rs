//! zstd, with contexts that outlive a frame.

use std::io::Cursor;

use zstd::zstd_safe::{self, CCtx, DCtx};

use crate::input::{Result, ensure, u64_at};

#[derive(Default)]
pub(crate) struct Zstd {
    compressor: CCtx<'static>,
    decompressor: DCtx<'static>,
    /// A sample, and its compressed form.
    trial: (Vec<u8>, Vec<u8>),
}

impl Zstd {
    /// Appends one frame to `out`.
    pub fn compress(&mut self, level: i32, input: &[u8], out: &mut Vec<u8>) {
        out.reserve(zstd_safe::compress_bound(input.len()));
        let start = out.len() as u64;
        let mut tail = Cursor::new(out);
        tail.set_position(start);
        self.compressor.compress(&mut tail, input, level).expect("the output has room for the worst case");
    }

    /// A guess at the compressed size of `input`, for a few percent of the work. A short input gets none.
    pub fn estimate(&mut self, level: i32, input: &[u8]) -> Option<f64> {
        // Whole pages, since their halves differ.
        const SLICE: usize = pgreel_wal::PAGE_SIZE;
        if input.len() < 512 << 10 {
            return None;
        }
        let slices = (input.len() / SLICE / 32).clamp(8, 32);
        let (mut sample, mut packed) = std::mem::take(&mut self.trial);
        sample.clear();
        packed.clear();
        for part in input.chunks_exact(input.len() / slices) {
            sample.extend_from_slice(&part[part.len() / 2..][..SLICE]);
        }
        self.compress(level, &sample, &mut packed);
        let estimate = input.len() as f64 * packed.len() as f64 / sample.len() as f64;
        self.trial = (sample, packed);
        Some(estimate * (1.0 - distant_repeats(input)))
    }

    /// Fills `out` exactly. zstd uses `out` as its window, so a frame's header cannot make it allocate.
    pub fn decompress(&mut self, input: &[u8], out: &mut [u8]) -> Result<()> {
        ensure(self.decompressor.decompress(out, input) == Ok(out.len()), "a zstd frame does not decode")
    }
}

/// The share of `input` that repeats from too far back to show in a sample, but within zstd's reach. Copies
/// of whole pages are like that, and they are where columns lose to plain matching.
fn distant_repeats(input: &[u8]) -> f64 {
    const REACH: std::ops::Range<usize> = 4 << 10..2 << 20;
    const STEP: usize = 251;
    const MATCH: usize = 192;
    let slot = |at: usize| {
        let mixed = (0..64).step_by(16).fold(0, |hash: u64, i| {
            (hash.rotate_left(23) ^ u64_at(input, at + i)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        });
        (mixed >> 50) as usize
    };
    let probes = (input.len() >> 17).clamp(16, 64);
    let span = (input.len() - STEP - MATCH) / probes;
    let (mut seen, mut indexed, mut near, mut far) = (vec![0u32; 1 << 14], 0, 0, 0);
    for start in (1..=probes).map(|probe| probe * span) {
        // Only every `STEP`th position is indexed, so a probe tries that many in a row.
        while indexed < start {
            seen[slot(indexed)] = indexed as u32;
            indexed += STEP;
        }
        let matches = (start..start + STEP).map(|at| (seen[slot(at)] as usize, at));
        let matches = matches.filter(|&(earlier, at)| input[earlier..][..MATCH] == input[at..][..MATCH]);
        match matches.map(|(earlier, at)| at - earlier).min() {
            Some(distance) if distance < REACH.start => near += 1,
            Some(distance) if distance < REACH.end => far += 1,
            _ => {}
        }
    }
    // What repeats nearby costs next to nothing either way.
    f64::from(far) / (probes - near).max(1) as f64
}
