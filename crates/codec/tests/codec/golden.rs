//! Frames that were stored once and must decode for ever. Add to them; never change or remove one.
//!
//! Most are a few pages from the workload they are named for. The others hold what those lack: several batches,
//! every kind of image and of action, changing page headers, and records with nonsense in them.

use pgreel_codec::{Codec, Coder};

use crate::round_trip;

struct Golden {
    name: &'static str,
    codec: Codec,
    packed: &'static [u8],
    len: usize,
    crc: u32,
}

macro_rules! golden {
    ($name:literal, $codec:ident, $len:literal, $crc:literal) => {
        Golden {
            name: $name,
            codec: Codec::$codec,
            packed: include_bytes!(concat!("../golden/", $name)),
            len: $len,
            crc: $crc,
        }
    };
}

const FRAMES: &[Golden] = &[
    golden!("shop.wal", Wal, 393216, 0xe9be_c606),
    golden!("shop-pglz.wal", Wal, 49152, 0xcf64_e076),
    golden!("shop-15.wal", Wal, 81920, 0xaf5e_836b),
    golden!("pgbench.wal", Wal, 327680, 0x69a6_dfa9),
    golden!("narrow.wal", Wal, 1638400, 0x4a29_b7ba),
    golden!("bulk.wal", Wal, 40960, 0xa0e2_fb01),
    golden!("crafted.wal", Wal, 344064, 0x995c_1707),
    golden!("kinds.wal", Wal, 49152, 0x00c4_59db),
    golden!("shop.pages", Pages, 106496, 0xc644_4ae4),
    golden!("crafted.pages", Pages, 81924, 0x0b97_4223),
    golden!("tiny.wal", Wal, 600, 0x9b64_b55a),
    golden!("lz4.wal", WalLz4, 32768, 0xe1f9_5bd5),
];

impl Golden {
    fn decode(&self, coder: &mut Coder) -> Vec<u8> {
        let mut out = vec![0xa5; self.len];
        assert_eq!(coder.decode(self.codec, self.packed, &mut out), Ok(()), "{}", self.name);
        out
    }
}

#[test]
fn stored_frames_still_decode() {
    let mut coder = Coder::new();
    for golden in FRAMES {
        assert_eq!(pgreel_wal::crc32c(&golden.decode(&mut coder)), golden.crc, "{}", golden.name);
    }
}

/// The encoder is free to choose otherwise, but not to do worse.
#[test]
fn their_contents_still_compress_as_well() {
    let mut coder = Coder::new();
    for golden in FRAMES {
        let original = golden.decode(&mut coder);
        let size = round_trip(&mut coder, golden.codec, &original).len();
        assert!(size * 100 <= golden.packed.len() * 103, "{} takes {size} bytes", golden.name);
    }
}
