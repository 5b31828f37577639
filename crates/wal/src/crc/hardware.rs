//! The CRC-32C instructions of x86-64 and AArch64, detected at run time.

#![allow(unsafe_code)]

/// The state after `bytes`, or nothing on a CPU without the instruction.
#[inline]
pub(super) fn update(state: u32, bytes: &[u8]) -> Option<u32> {
    #[cfg(target_arch = "x86_64")]
    if std::arch::is_x86_feature_detected!("sse4.2") {
        // SAFETY: the feature was just detected.
        return Some(unsafe { sse42(state, bytes) });
    }
    #[cfg(target_arch = "aarch64")]
    if std::arch::is_aarch64_feature_detected!("crc") {
        // SAFETY: the feature was just detected.
        return Some(unsafe { armv8(state, bytes) });
    }
    let _ = (state, bytes);
    None
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "sse4.2")]
fn sse42(state: u32, bytes: &[u8]) -> u32 {
    use std::arch::x86_64::{_mm_crc32_u8, _mm_crc32_u32, _mm_crc32_u64};
    let (words, mut rest) = bytes.as_chunks();
    let mut state =
        words.iter().fold(state.into(), |crc, word| _mm_crc32_u64(crc, u64::from_le_bytes(*word))) as u32;
    if let Some((half, tail)) = rest.split_first_chunk() {
        (state, rest) = (_mm_crc32_u32(state, u32::from_le_bytes(*half)), tail);
    }
    rest.iter().fold(state, |crc, &byte| _mm_crc32_u8(crc, byte))
}

#[cfg(target_arch = "aarch64")]
#[target_feature(enable = "crc")]
fn armv8(state: u32, bytes: &[u8]) -> u32 {
    use std::arch::aarch64::{__crc32cb, __crc32cd};
    let (words, rest) = bytes.as_chunks();
    let state = words.iter().fold(state, |crc, word| __crc32cd(crc, u64::from_le_bytes(*word)));
    rest.iter().fold(state, |crc, &byte| __crc32cb(crc, byte))
}
