//! Input: the expected length in two bytes, then a stream. All of it also serves as data to compress.

#![no_main]

use std::sync::{LazyLock, Mutex};

use pgreel_pglz::{Compressor, Signedness, Strategy, decompress, decompress_prefix, max_prefix_input};

static COMPRESSORS: LazyLock<Mutex<[Compressor; 2]>> = LazyLock::new(|| {
    Mutex::new([Compressor::default(), Compressor::new(Strategy::Always, Signedness::Unsigned)])
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&len, stream)) = input.split_first_chunk() else { return };
    let mut out = vec![0; u16::from_le_bytes(len).into()];
    let whole = decompress(stream, &mut out).is_ok();
    let mut again = vec![0xFF; out.len()];
    let produced = decompress_prefix(stream, &mut again);
    assert!(!whole || produced == Ok(out.len()));
    if let Ok(len) = produced {
        // What the buffer held before must not show through.
        assert!(out[..len] == again[..len]);
        round_trip(&out[..len]);
    }
    round_trip(input);
});

fn round_trip(data: &[u8]) {
    let (mut packed, mut unpacked) = (vec![0; data.len()], vec![0; data.len()]);
    let Some(len) = COMPRESSORS.lock().unwrap()[data.len() % 2].compress(data, &mut packed) else { return };
    decompress(&packed[..len], &mut unpacked).unwrap();
    assert!(unpacked == data);

    let mut half = vec![0; data.len() / 2];
    let needed = max_prefix_input(half.len()).min(len);
    assert_eq!(decompress_prefix(&packed[..needed], &mut half), Ok(half.len()));
    assert!(data.starts_with(&half));
}
