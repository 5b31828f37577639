//! The stream: groups of one control byte and up to eight items.
//!
//! Bit `n` of the control byte tells what item `n` is. A clear bit is one literal byte. A set bit is a match:
//!
//! ```text
//! OOOOLLLL oooooooo             offset OOOOoooooooo, length LLLL + 3
//! OOOO1111 oooooooo llllllll    offset OOOOoooooooo, length llllllll + 18
//! ```

pub(crate) const GROUP_ITEMS: usize = 8;
pub(crate) const MIN_MATCH: usize = 3;
/// The shortest match that takes a third byte.
pub(crate) const LONG_MATCH: usize = 18;
pub(crate) const MAX_MATCH: usize = LONG_MATCH + u8::MAX as usize;
/// The farthest that PostgreSQL's compressor looks back: one less than the format allows.
pub(crate) const MAX_OFFSET: usize = 4094;

/// An order to repeat `len` bytes that start `offset` bytes back. The two ranges may overlap.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Match {
    pub offset: usize,
    pub len: usize,
}

impl Match {
    /// Reads the first two bytes of a tag. A `len` of [`LONG_MATCH`] still lacks the third.
    #[inline(always)]
    pub fn from_tag([first, second]: [u8; 2]) -> Self {
        let first = usize::from(first);
        Self { offset: (first >> 4) << 8 | usize::from(second), len: (first & 0x0F) + MIN_MATCH }
    }

    /// The tag, and how many of its bytes count.
    #[inline(always)]
    pub fn to_tag(self) -> ([u8; 3], usize) {
        let first = (self.offset >> 8) << 4 | (self.len.min(LONG_MATCH) - MIN_MATCH);
        let tag = [first as u8, self.offset as u8, self.len.wrapping_sub(LONG_MATCH) as u8];
        (tag, 2 + usize::from(self.len >= LONG_MATCH))
    }
}
