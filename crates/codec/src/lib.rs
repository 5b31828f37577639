//! Lossless compression of WAL segments and relation pages.
//!
//! A [`Coder`] compresses one frame at a time, and each frame decodes alone. It stores no length and no
//! checksum: the caller keeps both. `docs/codec.md` describes the format.
//!
//! ```
//! use pgreel_codec::{Codec, Coder};
//!
//! let (mut coder, mut packed) = (Coder::new(), Vec::new());
//! let pages = vec![0; 1 << 20];
//! coder.encode(Codec::Pages, &pages, &mut packed);
//!
//! let mut restored = vec![0xff; pages.len()];
//! coder.decode(Codec::Pages, &packed, &mut restored)?;
//! assert_eq!(restored, pages);
//! # Ok::<(), pgreel_codec::DecodeError>(())
//! ```
//!
//! Inside, `wal` and `pages` find the records or pages in a frame. The models under `model` deal their bytes
//! out to tables of similar rows, less what can be predicted, and `table` compresses those column by column.

#![warn(missing_docs)]

#[allow(unsafe_code)]
mod cpu;
mod input;
mod lz;
mod lz4;
mod model;
mod pages;
mod records;
mod table;
mod wal;

use input::{Input, ensure};
pub use records::Edges;
use table::Store;

/// The longest input that [`Coder::encode`] takes.
pub const MAX_INPUT: usize = 16 << 20;

const ZSTD_LEVEL: i32 = 3;
/// The first byte of a frame that went through a model. Any other frame is plain zstd, whose magic differs.
const MODELLED: u8 = 1;

/// How a frame is compressed. Each codec takes any bytes, and differs in what it is good at.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Codec {
    /// One zstd frame, at level 3.
    Zstd,
    /// For WAL that starts at a page boundary.
    Wal,
    /// For 8 kB pages of relations.
    Pages,
    /// As [`Wal`](Self::Wal), and also good at page images that lz4 compressed.
    WalLz4,
}

impl Codec {
    /// The number that stands for this codec in stored objects.
    pub const fn id(self) -> u8 {
        match self {
            Self::Zstd => 1,
            Self::Wal => 2,
            Self::Pages => 3,
            Self::WalLz4 => 4,
        }
    }

    /// The codec with this [`id`](Self::id), if this version knows it.
    pub const fn from_id(id: u8) -> Option<Self> {
        match id {
            1 => Some(Self::Zstd),
            2 => Some(Self::Wal),
            3 => Some(Self::Pages),
            4 => Some(Self::WalLz4),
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
    store: Store,
    wal: wal::WalCoder,
    pages: pages::PagesCoder,
}

impl Coder {
    /// Cheap: buffers grow on first use.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends the compressed form of `input`, which may be any bytes, to `out`.
    ///
    /// Returns the codec to record with it: `codec`, or an older one that decodes this frame too.
    ///
    /// # Panics
    ///
    /// If `input` is longer than [`MAX_INPUT`].
    pub fn encode(&mut self, codec: Codec, input: &[u8], out: &mut Vec<u8>) -> Codec {
        let start = out.len();
        self.wal.model.images.forget_reproduced();
        let family = self.select(codec);
        self.encode_as(family, input, out);
        if out[start] == MODELLED && self.wal.model.images.reproduced_lz4() { codec } else { family }
    }

    /// Sets the models up for `codec`, and returns the one that it is a variant of.
    fn select(&mut self, codec: Codec) -> Codec {
        self.wal.model.images.allows_lz4 = codec == Codec::WalLz4;
        if codec == Codec::WalLz4 { Codec::Wal } else { codec }
    }

    fn encode_as(&mut self, codec: Codec, input: &[u8], out: &mut Vec<u8>) {
        assert!(input.len() <= MAX_INPUT, "a frame holds at most 16 MiB");
        let start = out.len();
        out.push(MODELLED);
        let modelled = match codec {
            _ if input.len() < pgreel_wal::PAGE_SIZE => None,
            Codec::Zstd => None,
            Codec::Wal | Codec::WalLz4 => self.wal.encode(&mut self.store, input, out),
            Codec::Pages => self.pages.encode(&mut self.store, input, out),
        };
        if modelled.is_none() {
            out.truncate(start);
            return self.store.zstd.compress(ZSTD_LEVEL, input, out);
        }
        let end = out.len();
        // zstd gets its turn unless it is sure to lose. A backup has less time to spare for that.
        let margin = if codec == Codec::Wal { 0.8 } else { 1.0 };
        if self.store.zstd.estimate(ZSTD_LEVEL, input).is_none_or(|size| (end - start) as f64 > size * margin)
        {
            self.store.zstd.compress(ZSTD_LEVEL, input, out);
            if out.len() - end <= end - start {
                out.drain(start..end);
            } else {
                out.truncate(end);
            }
        }
    }

    /// Overwrites all of `out`, which must have the length of the original, with the original.
    ///
    /// Damage does not always cause an error: it can also give other bytes. After an error `out` holds junk.
    pub fn decode(&mut self, codec: Codec, input: &[u8], out: &mut [u8]) -> Result<(), DecodeError> {
        let mut rest = Input(input.get(1..).unwrap_or_default());
        match (self.select(codec), input.first()) {
            (Codec::Wal, Some(&MODELLED)) => self.wal.decode(&mut self.store, &mut rest, out)?,
            (Codec::Pages, Some(&MODELLED)) => self.pages.decode(&mut self.store, &mut rest, out)?,
            _ => return self.store.zstd.decompress(input, out),
        }
        ensure(rest.0.is_empty(), "bytes follow its end")
    }

    /// As [`decode`](Self::decode), with the same result for any input, but quicker for the frame that was encoded last:
    /// a page that comes back as the encoder had it is not compressed to its image a second time.
    pub fn read_back(&mut self, codec: Codec, input: &[u8], out: &mut [u8]) -> Result<(), DecodeError> {
        self.wal.model.images.reuse_reproduced(true);
        let result = self.decode(codec, input, out);
        self.wal.model.images.reuse_reproduced(false);
        result
    }

    /// Gives `visit` the start, the end and the bytes of each whole record in a frame of WAL that had `len` bytes,
    /// without laying them out over pages. A frame that is not stored as records gives `None`.
    ///
    /// The records have no CRC, and most images that pglz or lz4 compressed come expanded. The end of a switch is that of
    /// its own bytes.
    pub fn decode_records(
        &mut self,
        codec: Codec,
        input: &[u8],
        len: usize,
        visit: impl FnMut(pgreel_wal::Lsn, pgreel_wal::Lsn, &[u8]),
    ) -> Result<Option<Edges>, DecodeError> {
        let (Codec::Wal, [MODELLED, rest @ ..]) = (self.select(codec), input) else { return Ok(None) };
        ensure(len <= MAX_INPUT, "it is too long")?;
        let mut rest = Input(rest);
        let edges = self.wal.decode_records(&mut self.store, &mut rest, len, visit)?;
        ensure(rest.0.is_empty(), "bytes follow its end").map(|()| Some(edges))
    }
}
