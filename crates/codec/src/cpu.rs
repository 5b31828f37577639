//! Runs the inner loops with the wider vectors and cheaper shifts of the processor at hand.

/// Calls `work`. Only code that is inlined into it is compiled a second time, so mark the closure `#[inline(always)]`.
#[inline(always)]
pub(crate) fn accelerated<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if has_avx2() {
        #[target_feature(enable = "avx2,bmi1,bmi2,lzcnt")]
        fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: the processor has these features.
        return unsafe { with_avx2(work) };
    }
    work()
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("bmi1")
        && is_x86_feature_detected!("bmi2")
        && is_x86_feature_detected!("lzcnt")
}

/// A bit for each position at which the two agree, the first in the lowest bit.
#[inline(always)]
pub(crate) fn equal_bytes(a: &[u8; 32], b: &[u8; 32]) -> u32 {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{_mm_cmpeq_epi8, _mm_loadu_si128, _mm_movemask_epi8};
        // SAFETY: every x86-64 processor has SSE2, and 16 bytes lie at either offset.
        let half = |at: usize| unsafe {
            let [a, b] = [a, b].map(|bytes| _mm_loadu_si128(bytes[at..].as_ptr().cast()));
            _mm_movemask_epi8(_mm_cmpeq_epi8(a, b)) as u32
        };
        half(0) | half(16) << 16
    }
    #[cfg(not(target_arch = "x86_64"))]
    equal_bytes_portable(a, b)
}

#[cfg(any(test, not(target_arch = "x86_64")))]
#[inline(always)]
fn equal_bytes_portable(a: &[u8; 32], b: &[u8; 32]) -> u32 {
    (0..4).fold(0, |mask, word| {
        let [a, b] = [a, b].map(|bytes| crate::input::u64_at(bytes, word * 8));
        mask | u32::from(!crate::input::nonzero_bytes(a ^ b)) << (word * 8)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_comparisons_mark_the_equal_bytes() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let (a, wanted): ([u8; 32], _) = (std::array::from_fn(|_| random.u8(..)), random.u32(..));
            let b =
                std::array::from_fn(|at| if wanted >> at & 1 == 1 { a[at] } else { a[at] ^ random.u8(1..) });
            assert_eq!([equal_bytes(&a, &b), equal_bytes_portable(&a, &b)], [wanted; 2]);
        }
    }
}
