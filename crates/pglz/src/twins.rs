//! Holds each fast path, with each kernel, to a plain twin.

use proptest::collection::vec;
use proptest::prelude::{ProptestConfig, Strategy as _, any, prop_oneof, proptest};
use proptest::test_runner::RngSeed;

use crate::compress::Compress;
use crate::decompress::{Decompress, Progress, finish};
use crate::format::{GROUP_ITEMS, MAX_MATCH, MAX_OFFSET, MIN_MATCH, Match};
use crate::kernel::{self, Job, Portable};
use crate::{Compressor, Signedness, Strategy, decompress, decompress_prefix, max_prefix_input};

/// The definition of the compressor's output.
fn plain_compress(input: &[u8], strategy: Strategy, signedness: Signedness) -> Option<Vec<u8>> {
    let bucket_count = 4 * (input.len() + 1).next_power_of_two().clamp(128, 2048);
    let bucket = |at: usize| {
        let hashed = input.get(at..at + 4).unwrap_or(&input[at..=at]);
        usize::from(hashed.iter().fold(0, |hash, &byte| hash << 2 ^ signedness.widen(byte))) % bucket_count
    };
    let mut buckets = vec![Vec::new(); bucket_count];
    let (mut out, mut at, mut control, mut items, mut matched) = (Vec::new(), 0, 0, 0, false);
    while at < input.len() {
        if strategy == Strategy::Default && !matched && out.len() >= 1024 {
            return None;
        }
        let (mut best, mut good) = (Match::default(), Strategy::GOOD_MATCH);
        for &from in buckets[bucket(at)].iter().rev().take_while(|&&from| at - from <= MAX_OFFSET) {
            let len =
                input[at..].iter().zip(&input[from..]).take(MAX_MATCH).take_while(|(a, b)| a == b).count();
            if len > best.len {
                best = Match { offset: at - from, len };
            }
            if best.len >= good {
                break;
            }
            good = strategy.lower(good);
        }
        if items % GROUP_ITEMS == 0 {
            control = out.len();
            out.push(0);
        }
        let mut len = 1;
        if best.len >= MIN_MATCH {
            let (tag, size) = best.to_tag();
            out.extend(&tag[..size]);
            out[control] |= 1 << (items % GROUP_ITEMS);
            (len, matched) = (best.len, true);
        } else {
            out.push(input[at]);
        }
        (at..at + len).for_each(|at| buckets[bucket(at)].push(at));
        at += len;
        items += 1;
    }
    (out.len() < strategy.output_limit(input.len())).then_some(out)
}

/// Up to `pieces` stretches of noise, of few letters (which crowd the buckets), and of copies from near and far.
fn compressible(pieces: usize) -> impl proptest::strategy::Strategy<Value = Vec<u8>> {
    (0..pieces, any::<u64>()).prop_map(|(pieces, mut state)| {
        let mut below = |bound: usize| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 33) as usize % bound
        };
        let mut input = Vec::new();
        for _ in 0..pieces {
            match below(4) {
                0 => input.extend((0..below(60)).map(|_| below(256) as u8)),
                1 => input.extend((0..below(300)).map(|_| [0, 0, 0, 1, 0xC4][below(5)])),
                _ => {
                    input.push(below(256) as u8);
                    let offset = [1 + below(40), 1 + below(5000), 4090 + below(10)][below(3)];
                    for _ in 0..[below(40), below(700)][below(2)] {
                        input.push(input[input.len().saturating_sub(offset)]);
                    }
                }
            }
        }
        input
    })
}

fn check_compression(input: &[u8]) {
    for strategy in [Strategy::Default, Strategy::Always] {
        for signedness in [Signedness::Signed, Signedness::Unsigned] {
            let expected = plain_compress(input, strategy, signedness);
            let compressor = &mut Compressor::new(strategy, signedness);
            let out = &mut vec![0xAA; input.len()];
            // Leaves the tables full of near misses.
            let _ = compressor.compress(&input[input.len() / 7..], out);

            let len = compressor.compress(input, out);
            assert_eq!(len.map(|len| &out[..len]), expected.as_deref());
            let len = Compress { compressor, input, out }.run(Portable);
            assert_eq!(len.map(|len| &out[..len]), expected.as_deref());

            let Some(packed) = expected else { continue };
            assert_eq!(compressor.compress(input, &mut out[..packed.len()]), Some(packed.len()));
            assert_eq!(compressor.compress(input, &mut out[..packed.len() - 1]), None);
            decompress(&packed, out).unwrap();
            assert_eq!(out, input);
        }
    }
}

fn check_decompression(input: &[u8], len: usize) {
    let outcome = |decode: &dyn Fn(&mut [u8]) -> Result<Progress, crate::Error>| {
        let mut out = vec![0xAA; len];
        decode(&mut out).map(|end| (end, out[..end.written].to_vec()))
    };
    let expected = outcome(&|out| finish(input, out, Progress::default()));
    assert_eq!(outcome(&|out| kernel::run(Decompress { input, out })), expected);
    assert_eq!(outcome(&|out| Decompress { input, out }.run(Portable)), expected);
}

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() }
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn compression_matches_the_definition(input in prop_oneof![compressible(8), compressible(80)]) {
        check_compression(&input);
    }

    #[test]
    fn any_prefix_needs_no_more_input_than_promised(input in compressible(40), cut: usize) {
        if let Some(packed) = plain_compress(&input, Strategy::Always, Signedness::Signed) {
            let mut prefix = vec![0; cut % input.len()];
            let needed = max_prefix_input(prefix.len()).min(packed.len());
            assert_eq!(decompress_prefix(&packed[..needed], &mut prefix), Ok(prefix.len()));
            assert!(input.starts_with(&prefix));
        }
    }

    #[test]
    fn damaged_streams_decode_alike(input in compressible(60), damage in vec(any::<(usize, u8)>(), 0..4), len: usize) {
        let mut packed = plain_compress(&input, Strategy::Always, Signedness::Signed).unwrap_or(vec![0]);
        let packed_len = packed.len();
        damage.into_iter().for_each(|(at, byte)| packed[at % packed_len] = byte);
        check_decompression(&packed, input.len());
        check_decompression(&packed, len % (2 * input.len() + 1));
        check_decompression(&packed[..len % packed_len], input.len());
    }
}

proptest! {
    #![proptest_config(seeded(6))]

    #[test]
    fn compression_matches_the_definition_as_the_history_slides(input in compressible(2000)) {
        check_compression(&input);
    }
}

#[test]
fn every_short_offset_and_length_decodes_alike() {
    for offset in 1..=40 {
        for len in MIN_MATCH..=MAX_MATCH {
            let mut stream: Vec<u8> = (0..45).map(|at| if at % 9 == 0 { 0 } else { at }).collect();
            let (tag, size) = Match { offset, len }.to_tag();
            stream.extend([&[1], &tag[..size], &[0; 60][..]].concat());
            check_decompression(&stream, 400);
        }
    }
}
