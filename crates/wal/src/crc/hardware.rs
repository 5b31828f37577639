//! The CRC-32C instructions of x86-64 and AArch64, detected at run time.

#![allow(unsafe_code)]

/// The state after `bytes` and then `trailer`, or nothing on a CPU without the instructions.
///
/// A record's CRC ends with its header. Taking that in the same call, with its length known, halves the overhead.
#[inline]
pub(super) fn update<const N: usize>(state: u32, bytes: &[u8], trailer: &[u8; N]) -> Option<u32> {
    #[cfg(target_arch = "x86_64")]
    if std::arch::is_x86_feature_detected!("sse4.2") && std::arch::is_x86_feature_detected!("pclmulqdq") {
        // SAFETY: the features were just detected.
        return Some(unsafe { x86::update(state, bytes, trailer) });
    }
    #[cfg(target_arch = "aarch64")]
    if std::arch::is_aarch64_feature_detected!("crc") {
        // SAFETY: the feature was just detected.
        return Some(unsafe { armv8(armv8(state, bytes), trailer) });
    }
    let _ = (state, bytes, trailer);
    None
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    /// From here on, three streams repay the cost of joining them.
    const INTERLEAVED: usize = 192;
    /// The most words in one stream.
    const MAX_STREAM: usize = 128;

    /// Multiplying a state by entry `n`, and reducing, advances it over `n + 1` words of zeros.
    static ADVANCE: [u32; 2 * MAX_STREAM] = {
        // Entry `n` is x^(64n + 31) modulo the polynomial, with the bits reflected.
        let (mut table, mut power, mut bit) = ([0; 2 * MAX_STREAM], 1, 0);
        while bit < 64 * table.len() {
            if bit % 64 == 0 {
                table[bit / 64] = power;
            }
            power = (power >> 1) ^ (0x82F6_3B78 * (power & 1));
            bit += 1;
        }
        table
    };

    #[target_feature(enable = "sse4.2,pclmulqdq")]
    pub fn update<const N: usize>(state: u32, bytes: &[u8], trailer: &[u8; N]) -> u32 {
        if bytes.len() < INTERLEAVED {
            serial(state, bytes, trailer)
        } else {
            interleaved(state, bytes, trailer)
        }
    }

    /// For fewer than `INTERLEAVED` bytes.
    #[inline]
    #[target_feature(enable = "sse4.2")]
    fn serial<const N: usize>(state: u32, bytes: &[u8], trailer: &[u8; N]) -> u32 {
        let (words, tail) = bytes.as_chunks();
        let mut wide = u64::from(state);
        // With a constant bound, this unrolls into a line with one exit to mispredict, not two loops.
        for at in 0..INTERLEAVED / 8 {
            let Some(&word) = words.get(at) else { break };
            wide = _mm_crc32_u64(wide, u64::from_le_bytes(word));
        }
        let state = match bytes.last_chunk() {
            Some(&last) => partial_word(wide as u32, u64::from_le_bytes(last), tail.len()),
            None => short(state, tail),
        };
        let (words, tail) = trailer.as_chunks();
        short(
            words.iter().fold(state.into(), |crc, &word| _mm_crc32_u64(crc, u64::from_le_bytes(word))) as u32,
            tail,
        )
    }

    /// For fewer than 8 bytes.
    #[inline]
    #[target_feature(enable = "sse4.2")]
    fn short(mut state: u32, mut bytes: &[u8]) -> u32 {
        if let Some((&half, rest)) = bytes.split_first_chunk() {
            (state, bytes) = (_mm_crc32_u32(state, u32::from_le_bytes(half)), rest);
        }
        if let Some((&quarter, rest)) = bytes.split_first_chunk() {
            (state, bytes) = (_mm_crc32_u16(state, u16::from_le_bytes(quarter)), rest);
        }
        bytes.first().map_or(state, |&byte| _mm_crc32_u8(state, byte))
    }

    /// Takes in the last `len` bytes of `word`, up to 7, with no branch on a length that cannot be predicted.
    ///
    /// Leading zeros leave a zero state alone, so the state is folded into the bytes and those go in as one word.
    #[inline]
    #[target_feature(enable = "sse4.2")]
    fn partial_word(state: u32, word: u64, len: usize) -> u32 {
        let (state, bits) = (u64::from(state), 8 * len);
        let folded = (word & !(u64::MAX >> bits)) ^ (state << 1 << (63 - bits));
        (_mm_crc32_u64(0, folded) ^ (state >> bits)) as u32
    }

    /// Runs three streams side by side, since the instruction takes three cycles but can start on each.
    #[inline(never)]
    #[target_feature(enable = "sse4.2,pclmulqdq")]
    fn interleaved<const N: usize>(mut state: u32, mut bytes: &[u8], trailer: &[u8; N]) -> u32 {
        while bytes.len() >= INTERLEAVED {
            let len = MAX_STREAM.min(bytes.len() / 24);
            let (first, rest) = bytes.as_chunks().0.split_at(len);
            let (second, third) = rest.split_at(len);
            let (mut a, mut b, mut c) = (state.into(), 0, 0);
            for ((&first, &second), &third) in first.iter().zip(second).zip(third) {
                a = _mm_crc32_u64(a, u64::from_le_bytes(first));
                b = _mm_crc32_u64(b, u64::from_le_bytes(second));
                c = _mm_crc32_u64(c, u64::from_le_bytes(third));
            }
            let moved = _mm_xor_si128(advance(a, 2 * len), advance(b, len));
            state = (_mm_crc32_u64(0, _mm_cvtsi128_si64(moved) as u64) ^ c) as u32;
            bytes = &bytes[24 * len..];
        }
        serial(state, bytes, trailer)
    }

    /// `state` after this many words of zeros, not yet reduced.
    #[inline]
    #[target_feature(enable = "pclmulqdq")]
    fn advance(state: u64, words: usize) -> __m128i {
        _mm_clmulepi64_si128::<0>(
            _mm_cvtsi64_si128(state as i64),
            _mm_cvtsi64_si128(ADVANCE[words - 1].into()),
        )
    }
}

#[cfg(target_arch = "aarch64")]
#[target_feature(enable = "crc")]
fn armv8(state: u32, bytes: &[u8]) -> u32 {
    use std::arch::aarch64::{__crc32cb, __crc32cd};
    let (words, rest) = bytes.as_chunks();
    let state = words.iter().fold(state, |crc, word| __crc32cd(crc, u64::from_le_bytes(*word)));
    rest.iter().fold(state, |crc, &byte| __crc32cb(crc, byte))
}
