//! A cursor over compressed bytes, and the variable-length integers in them.

use crate::DecodeError;

pub(crate) type Result<T> = std::result::Result<T, DecodeError>;

/// Fails with `problem` unless `condition` holds.
pub(crate) fn ensure(condition: bool, problem: &'static str) -> Result<()> {
    if condition { Ok(()) } else { Err(DecodeError(problem)) }
}

/// The bytes that are yet to be read.
pub(crate) struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    pub fn bytes(&mut self, len: usize) -> Result<&'a [u8]> {
        self.0.split_off(..len).ok_or(DecodeError("it ends early"))
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.bytes(N).map(|bytes| std::array::from_fn(|i| bytes[i]))
    }

    pub fn byte(&mut self) -> Result<u8> {
        self.array().map(|[byte]| byte)
    }

    /// Reads what [`put_number`] wrote, and refuses more than `max`.
    pub fn number(&mut self, max: usize) -> Result<usize> {
        let mut number = 0;
        for shift in [0, 7, 14, 21] {
            let byte = self.byte()?;
            number |= usize::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return ensure(number <= max, "a number is out of range").map(|()| number);
            }
        }
        Err(DecodeError("a number is too long"))
    }

    /// Bytes that follow their length.
    pub fn counted(&mut self) -> Result<&'a [u8]> {
        let len = self.number(usize::MAX)?;
        self.bytes(len)
    }
}

/// Appends a number below 2^28, seven bits at a time from the lowest.
pub(crate) fn put_number(out: &mut Vec<u8>, mut number: usize) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

/// The first `len` bytes of a scratch buffer, with whatever they held before.
#[inline]
pub(crate) fn scratch(buffer: &mut Vec<u8>, len: usize) -> &mut [u8] {
    if buffer.len() < len {
        buffer.resize(len, 0);
    }
    &mut buffer[..len]
}

#[inline]
pub(crate) fn u16_at(bytes: &[u8], at: usize) -> u16 {
    u16::from_le_bytes(array_at(bytes, at))
}

#[inline]
pub(crate) fn u32_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(array_at(bytes, at))
}

#[inline]
pub(crate) fn u64_at(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(array_at(bytes, at))
}

/// Zeros if the array does not lie within `bytes`.
#[inline]
fn array_at<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    bytes.get(at..).and_then(<[u8]>::first_chunk).copied().unwrap_or([0; N])
}

/// A bit for each byte of `word` that is not zero.
#[inline(always)]
pub(crate) fn nonzero_bytes(word: u64) -> u8 {
    const LOW_BITS: u64 = u64::from_le_bytes([0x7f; 8]);
    let top_bits = (((word & LOW_BITS) + LOW_BITS) | word) & !LOW_BITS;
    // The product gathers the top bit of each byte in the highest byte.
    (top_bits.wrapping_mul(0x0002_0408_1020_4081) >> 56) as u8
}
