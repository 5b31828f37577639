//! The settings that decide which bytes the compressor writes. Decompression needs none of them.

/// How hard to look for matches, and when to give up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Strategy {
    /// `PGLZ_strategy_default`, which the server uses for TOAST values and WAL page images.
    ///
    /// Gives up on input shorter than 32 bytes, when the first kilobyte of output holds no match, and unless
    /// more than a quarter is saved.
    #[default]
    Default,
    /// `PGLZ_strategy_always`: searches a little longer, and gives up only if not one byte is saved.
    Always,
}

impl Strategy {
    /// The output must be shorter than this. Zero if an input of this length is not worth a try.
    pub(crate) fn output_limit(self, input_len: usize) -> usize {
        const MAX_INPUT: usize = i32::MAX as usize;
        let (min_input, percent) = match self {
            Self::Default => (32, 75),
            Self::Always => (0, 100),
        };
        if !(min_input..=MAX_INPUT).contains(&input_len) {
            0
        } else if input_len > MAX_INPUT / 100 {
            // The server divides first here to stay within 32 bits, which rounds differently.
            input_len / 100 * percent
        } else {
            input_len * percent / 100
        }
    }

    /// The compressor gives up unless a match starts within this many bytes of input.
    pub(crate) fn first_match_by(self) -> usize {
        match self {
            // As literals, with their 114 control bytes, these make a kilobyte.
            Self::Default => 910,
            Self::Always => usize::MAX / 2,
        }
    }

    /// The match length that ends a search at its first candidate.
    pub(crate) const GOOD_MATCH: usize = 128;

    /// The match length that ends a search at the next candidate, if `good` did not at this one.
    pub(crate) const fn lower(self, good: usize) -> usize {
        let percent = match self {
            Self::Default => 10,
            Self::Always => 6,
        };
        good - good * percent / 100
    }
}

/// Whether C's `char` is signed on the server to imitate.
///
/// PostgreSQL hashes its input through `char`, so the two kinds of server pick different matches in data that
/// has bytes above 127. Each decompresses the other's output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Signedness {
    /// x86 everywhere, and ARM under macOS and Windows.
    #[default]
    Signed,
    /// ARM, POWER, RISC-V and s390x under Linux.
    Unsigned,
}

impl Signedness {
    /// That of a server built for the same target as this program.
    pub const NATIVE: Self = if std::ffi::c_char::MIN == 0 { Self::Unsigned } else { Self::Signed };

    #[inline(always)]
    pub(crate) fn widen(self, byte: u8) -> u16 {
        match self {
            Self::Signed => byte as i8 as u16,
            Self::Unsigned => u16::from(byte),
        }
    }
}
