//! Streams written out byte by byte.

use pgreel_pglz::{Error, decompress, decompress_prefix};

/// `ab`, 5 bytes from 2 back, `c`, 20 bytes from 1 back.
const STREAM: &[u8] = &[0b10100, b'a', b'b', 0x02, 2, b'c', 0x0F, 1, 2];
const PLAIN: &[u8; 28] = b"abababaccccccccccccccccccccc";

#[test]
fn matches_may_overlap_their_own_output() {
    let mut out = [0; 28];
    assert_eq!(decompress(STREAM, &mut out), Ok(()));
    assert_eq!(&out, PLAIN);
    assert_eq!(decompress(&[], &mut []), Ok(()));
}

#[test]
fn the_length_must_be_right() {
    assert_eq!(decompress(STREAM, &mut [0; 29]), Err(Error::Truncated));
    assert_eq!(decompress(STREAM, &mut [0; 8]), Err(Error::TrailingInput));
    for len in 0..STREAM.len() {
        assert_eq!(decompress(&STREAM[..len], &mut [0; 28]), Err(Error::Truncated));
    }
}

#[test]
fn a_last_match_that_overshoots_is_cut_as_postgresql_does() {
    assert_eq!(decompress(STREAM, &mut [0; 27]), Ok(()));
}

#[test]
fn offsets_must_point_into_the_output() {
    for offset in [0, 2] {
        assert_eq!(decompress(&[0b10, b'a', 0, offset], &mut [0; 4]), Err(Error::BadOffset));
    }
}

#[test]
fn a_prefix_ends_with_either_buffer() {
    let mut out = [0; 40];
    assert_eq!(decompress_prefix(STREAM, &mut out[..4]), Ok(4));
    assert_eq!(&out[..5], b"abab\0");
    assert_eq!(decompress_prefix(&STREAM[..6], &mut out), Ok(8));
    assert_eq!(decompress_prefix(&STREAM[..7], &mut out), Err(Error::Truncated));
    assert_eq!(decompress_prefix(STREAM, &mut out), Ok(28));
}
