//! Lossless compression of WAL segments and relation pages.

#![forbid(unsafe_code)]

use zstd::zstd_safe::{self, CCtx, DCtx};

/// The longest input that [`Coder::encode`] takes.
pub const MAX_INPUT: usize = 16 << 20;

/// How a frame is compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Codec {
    /// One zstd frame, at level 3.
    Zstd,
}

impl Codec {
    /// The number that stands for this codec in stored objects.
    pub const fn id(self) -> u8 {
        match self {
            Self::Zstd => 1,
        }
    }

    /// The codec with this [`id`](Self::id), if this version knows it.
    pub const fn from_id(id: u8) -> Option<Self> {
        match id {
            1 => Some(Self::Zstd),
            _ => None,
        }
    }
}

/// The input is not what [`Coder::encode`] writes for this codec and length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("compressed data is damaged: {0}")]
pub struct DecodeError(&'static str);

/// Buffers and contexts that are reused from frame to frame. Keep one per thread.
#[derive(Default)]
pub struct Coder {
    compressor: CCtx<'static>,
    decompressor: DCtx<'static>,
}

impl Coder {
    /// Cheap: buffers grow on first use.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends the compressed form of `input`, which may be any bytes, to `out`.
    ///
    /// # Panics
    ///
    /// If `input` is longer than [`MAX_INPUT`].
    pub fn encode(&mut self, codec: Codec, input: &[u8], out: &mut Vec<u8>) {
        assert!(input.len() <= MAX_INPUT, "a frame holds at most 16 MiB");
        match codec {
            Codec::Zstd => {
                out.reserve(zstd_safe::compress_bound(input.len()));
                let start = out.len() as u64;
                let mut tail = std::io::Cursor::new(out);
                tail.set_position(start);
                self.compressor
                    .compress(&mut tail, input, 3)
                    .expect("the output has room for the worst case");
            }
        }
    }

    /// Overwrites all of `out`, which must have the length of the original, with the original.
    pub fn decode(&mut self, codec: Codec, input: &[u8], out: &mut [u8]) -> Result<(), DecodeError> {
        match codec {
            Codec::Zstd => match self.decompressor.decompress(out, input) {
                Ok(len) if len == out.len() => Ok(()),
                _ => Err(DecodeError("bad zstd frame")),
            },
        }
    }
}

#[test]
fn zstd_appends_and_round_trips() {
    let (mut coder, mut packed, mut out) = (Coder::new(), vec![7], [1; 100]);
    coder.encode(Codec::Zstd, &[5; 100], &mut packed);
    coder.decode(Codec::Zstd, &packed[1..], &mut out).unwrap();
    assert_eq!((packed[0], out), (7, [5; 100]));
}
