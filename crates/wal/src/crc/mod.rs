//! CRC-32C, by the CPU's own instruction where it has one.

mod hardware;

use crc_fast::{CrcAlgorithm::Crc32Iscsi, Digest};

/// From here on, folding by carry-less multiplication repays its setup. Only on x86-64 are the instructions
/// interleaved, which keeps them ahead for longer.
const LONG: usize = if cfg!(target_arch = "x86_64") { 32 * 1024 } else { 1024 };

/// The CRC-32C of `bytes`.
#[inline]
pub fn crc32c(bytes: &[u8]) -> u32 {
    Crc32c::new().update(bytes).finish()
}

/// A CRC-32C over several pieces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Crc32c(u32);

impl Default for Crc32c {
    fn default() -> Self {
        Self::new()
    }
}

impl Crc32c {
    /// The state before any bytes.
    #[inline]
    pub const fn new() -> Crc32c {
        Crc32c(!0)
    }

    /// Takes in the next piece.
    #[inline]
    #[must_use]
    pub fn update(self, bytes: &[u8]) -> Crc32c {
        self.update_both(bytes, &[])
    }

    /// Takes in two pieces, of which the second is short.
    #[inline]
    pub(crate) fn update_both<const N: usize>(self, bytes: &[u8], trailer: &[u8; N]) -> Crc32c {
        let direct = if bytes.len() < LONG { hardware::update(self.0, bytes, trailer) } else { None };
        Crc32c(direct.unwrap_or_else(|| portable(portable(self.0, bytes), trailer)))
    }

    /// Takes in a piece of which only the CRC and the length are known.
    #[must_use]
    pub fn combine(self, crc: u32, len: u64) -> Crc32c {
        Crc32c(!(crc_fast::checksum_combine(Crc32Iscsi, self.finish().into(), crc.into(), len) as u32))
    }

    /// The CRC of all pieces so far.
    #[inline]
    pub const fn finish(self) -> u32 {
        !self.0
    }
}

/// Works on any CPU, and uses carry-less multiplication where there is some.
fn portable(state: u32, bytes: &[u8]) -> u32 {
    let mut digest = Digest::new_with_init_state(Crc32Iscsi, state.into());
    digest.update(bytes);
    digest.get_state() as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bit_by_bit(bytes: &[u8]) -> u32 {
        let step = |crc: u32, _| (crc >> 1) ^ (0x82F6_3B78 * (crc & 1));
        !bytes.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), step))
    }

    #[test]
    fn every_path_agrees_with_the_definition() {
        assert_eq!(crc32c(b"123456789"), 0xE306_9283);
        let bytes: Vec<u8> = (0..40_000u32).map(|n| (n.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
        for len in (0..300).chain([3071, 3072, 3300, LONG - 1, LONG, 39_999]) {
            let (whole, expected) = (&bytes[1..=len], bit_by_bit(&bytes[1..=len]));
            let (head, tail) = whole.split_at(len / 3);
            assert_eq!(crc32c(whole), expected);
            assert_eq!(!portable(!0, whole), expected);
            assert_eq!(Crc32c::new().update(head).update(tail).finish(), expected);
            assert_eq!(
                Crc32c::new().update(head).combine(crc32c(tail), tail.len() as u64).finish(),
                expected
            );
        }
    }
}
