//! The choice of codec.

use pgreel_codec::Codec;

/// How new data is compressed. Any repository can hold both.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Compression {
    /// Understands records and pages.
    #[default]
    Pgreel,
    Zstd,
}

impl Compression {
    pub(crate) fn codec(self, preferred: Codec) -> Codec {
        if self == Compression::Zstd { Codec::Zstd } else { preferred }
    }
}
