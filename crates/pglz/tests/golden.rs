//! Pins the compressor's output, on which stored data depends for ever.
//!
//! `golden.txt` was made by PostgreSQL 18's `pglz_compress`, compiled once with `-fsigned-char` and once with
//! `-funsigned-char`, from the inputs that `input` makes. It is never to be regenerated from this crate.

use pgreel_pglz::{Compressor, Signedness, Strategy, decompress};

fn input(kind: &str, len: usize) -> Vec<u8> {
    let mut state = len as u64;
    let mut random = move || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 33) as usize
    };
    let words = ["the ", "größer ", "été ", "log ", "журнал ", "page ", "pages ", "a ", "日誌 ", "ahead, "];
    let mut bytes = Vec::new();
    while bytes.len() < len {
        let at = bytes.len();
        match kind {
            "same" => bytes.push(0xE7),
            "words" => bytes.extend(words[random() % words.len()].bytes()),
            // Few letters: the buckets are crowded and searches run long.
            "sparse" => bytes.push([0, 0, 0, 0, 0, 1, 0x80, 0xFF][random() % 8]),
            "rows" => bytes
                .extend([at / 24, 0x2809_0002, random() % 700].map(|n| (n as u64).to_le_bytes()).concat()),
            // Noise that repeats at about the greatest offset. Its start lets the default strategy go on.
            "far" if at < 16 => bytes.push(0),
            "far" if at > 4100 => bytes.push(bytes[at - 4093 - at / 300 % 3]),
            // Noise up to about where the default strategy gives up, then zeros.
            "late" if at > 900 + len % 16 => bytes.push(0),
            "far" | "late" | "noise" => bytes.push(random() as u8),
            _ => panic!("unknown kind {kind}"),
        }
    }
    bytes.truncate(len);
    bytes
}

fn fnv1a(bytes: &[u8]) -> u64 {
    bytes
        .iter()
        .fold(0xCBF2_9CE4_8422_2325, |hash, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01B3))
}

#[test]
fn output_is_that_of_postgresql() {
    let mut compressors = [
        Compressor::new(Strategy::Default, Signedness::Signed),
        Compressor::new(Strategy::Default, Signedness::Unsigned),
        Compressor::new(Strategy::Always, Signedness::Signed),
        Compressor::new(Strategy::Always, Signedness::Unsigned),
    ];
    for line in include_str!("golden.txt").lines().filter(|line| !line.starts_with('#')) {
        let fields: Vec<_> = line.split_whitespace().collect();
        let input = input(fields[0], fields[1].parse().unwrap());
        let (mut packed, mut unpacked) = (vec![0; input.len()], vec![0; input.len()]);
        let found = compressors.each_mut().map(|compressor| match compressor.compress(&input, &mut packed) {
            Some(len) => {
                decompress(&packed[..len], &mut unpacked).unwrap();
                assert!(unpacked == input, "{line}");
                format!("{len}:{:016x}", fnv1a(&packed[..len]))
            }
            None => "-".to_owned(),
        });
        assert_eq!(found, fields[2..], "{line}");
    }
}
