//! The codec from outside: any bytes come back, WAL and pages shrink, and damage is survived.

mod awkward;
mod golden;
mod hostile;
mod lz4;
mod make;
mod properties;
mod records;

use pgreel_codec::{Codec, Coder};

/// Encodes `input`, checks that it decodes over junk, and returns the encoded bytes.
fn round_trip(coder: &mut Coder, codec: Codec, input: &[u8]) -> Vec<u8> {
    let mut packed = b"kept".to_vec();
    let codec = coder.encode(codec, input, &mut packed);
    let packed = packed.strip_prefix(b"kept").expect("encoding appends");
    let mut out = vec![0xa5; input.len()];
    coder.decode(codec, packed, &mut out).expect("it decodes");
    let difference = out.iter().zip(input).position(|(a, b)| a != b);
    assert_eq!(difference, None, "{codec:?} changed one of {} bytes", input.len());
    out.fill(0xa5);
    coder.read_back(codec, packed, &mut out).expect("it is read back");
    assert!(out == input, "{codec:?} was read back as other bytes");
    records::assert_same_as_bytes(coder, codec, packed, input);
    packed.to_vec()
}

/// Like [`round_trip`], and checks that a model did it, in at most `share` of zstd's space.
#[track_caller]
fn shrinks(coder: &mut Coder, codec: Codec, input: &[u8], share: f64) -> Vec<u8> {
    let packed = round_trip(coder, codec, input);
    let zstd = zstd::bulk::compress(input, 3).unwrap();
    assert_eq!(packed[0], 1, "{codec:?} fell back to zstd");
    assert!(packed.len() as f64 <= zstd.len() as f64 * share, "{} bytes, zstd {}", packed.len(), zstd.len());
    packed
}

/// What the repository passes: a frame without its trailing zeros.
fn trimmed(frame: &[u8]) -> &[u8] {
    &frame[..frame.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)]
}
