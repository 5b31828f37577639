//! zstd, with contexts that outlive a frame.

mod matcher;
mod repeats;
#[allow(unsafe_code)]
mod sequences;

use std::io::Cursor;

use zstd::zstd_safe::{self, CCtx, DCtx};

pub(crate) use self::matcher::Effort;
use crate::input::{Result, ensure};

/// A shorter text has too few repeats to choose from, and zstd's own search does better on it.
const LONG_TEXT: usize = 128 << 10;

#[derive(Default)]
pub(crate) struct Zstd {
    compressor: CCtx<'static>,
    decompressor: DCtx<'static>,
    matcher: matcher::Matcher,
    sequences: sequences::SequenceWriter,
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

    /// Appends one frame to `out`, for the middles of rows.
    pub fn compress_text(&mut self, effort: Effort, text: &[u8], out: &mut Vec<u8>) {
        if text.len() < LONG_TEXT
            || self.sequences.write(text, self.matcher.find(text, effort), out).is_none()
        {
            self.compress(crate::ZSTD_LEVEL, text, out);
        }
    }

    /// Appends one frame to `out`, in which `input` has Huffman codes and no matches.
    pub fn compress_literally(&mut self, input: &[u8], out: &mut Vec<u8>) -> Option<()> {
        self.sequences.write(input, &[], out)
    }

    /// A guess at the compressed size of `input`, for a few percent of the work. A short input gets none.
    pub fn estimate(&mut self, level: i32, input: &[u8]) -> Option<f64> {
        // Whole pages, since their halves differ.
        const SLICE: usize = pgreel_wal::PAGE_SIZE;
        if input.len() < 512 << 10 {
            return None;
        }
        let slices = (input.len() / SLICE / 64).clamp(6, 24);
        let (mut sample, mut packed) = std::mem::take(&mut self.trial);
        sample.clear();
        packed.clear();
        for part in input.chunks_exact(input.len() / slices) {
            sample.extend_from_slice(&part[part.len() / 2..][..SLICE]);
        }
        self.compress(level, &sample, &mut packed);
        let estimate = input.len() as f64 * packed.len() as f64 / sample.len() as f64;
        self.trial = (sample, packed);
        Some(estimate * (1.0 - repeats::distant_share(input)))
    }

    /// Fills `out` exactly. zstd uses `out` as its window, so a frame's header cannot make it allocate.
    pub fn decompress(&mut self, input: &[u8], out: &mut [u8]) -> Result<()> {
        ensure(self.decompressor.decompress(out, input) == Ok(out.len()), "a zstd frame does not decode")
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    /// Noise, runs of one byte and copies from any distance, each of up to `longest` bytes.
    fn patchwork(rng: &mut Rng, len: usize, longest: usize) -> Vec<u8> {
        let mut text = vec![0];
        while text.len() < len {
            let (count, from, byte) = (rng.usize(1..longest), rng.usize(..text.len()), rng.u8(..));
            match rng.u8(..4) {
                0 => text.extend((0..count).map(|_| rng.u8(..))),
                1 => text.resize(text.len() + count, byte),
                _ => (from..from + count).for_each(|at| text.push(text[at])),
            }
        }
        text.truncate(len);
        text
    }

    #[test]
    fn zstd_takes_the_matches_of_any_text_and_gives_the_text_back() {
        let (mut rng, mut zstd) = (Rng::with_seed(1), Zstd::default());
        let small = (0..300).map(|len| (len, 40));
        for (len, longest) in small.chain([(400_000, 9), (400_000, 70), (2 << 20, 400_000), (20 << 20, 3000)])
        {
            let text = patchwork(&mut rng, len, longest);
            for effort in [Effort::Quick, Effort::Thorough] {
                let (mut packed, mut back) = (Vec::new(), vec![0; len]);
                assert_eq!(
                    zstd.sequences.write(&text, zstd.matcher.find(&text, effort), &mut packed),
                    Some(())
                );
                assert_eq!(zstd.decompress(&packed, &mut back), Ok(()));
                assert!(back == text, "{len} bytes differ");
            }
        }
    }

    #[test]
    fn a_match_that_reaches_before_the_text_is_refused() {
        let (mut zstd, mut packed) = (Zstd::default(), Vec::new());
        let matches = [matcher::Match { literals: 10, distance: 500, len: 20 }];
        assert_eq!(zstd.sequences.write(&[0; 100], &matches, &mut packed), None);
        assert_eq!(packed, []);
        assert_eq!(zstd.compress_literally(&[0; 100], &mut packed), Some(()));
    }

    #[test]
    fn values_that_begin_alike_take_less_than_with_zstds_own_search() {
        let mut rng = Rng::with_seed(2);
        let mut word = |len: usize| (0..len).map(|_| rng.lowercase()).collect::<String>();
        let beginnings: Vec<_> = (0..30).map(|_| word(9)).collect();
        let values: Vec<_> =
            (0..1000).map(|index| format!("{}{}", beginnings[index % 30], word(25))).collect();
        let text: String = (0..30_000).map(|_| &values[rng.usize(..values.len())][..]).collect();
        let (mut zstd, mut plain) = (Zstd::default(), Vec::new());
        zstd.compress(crate::ZSTD_LEVEL, text.as_bytes(), &mut plain);
        for effort in [Effort::Quick, Effort::Thorough] {
            let mut packed = Vec::new();
            zstd.compress_text(effort, text.as_bytes(), &mut packed);
            assert!(packed.len() * 10 < plain.len() * 9, "{} bytes, zstd {}", packed.len(), plain.len());
        }
    }
}
