//! The byte-level operations that gain from vector instructions, each with a portable twin.

/// How many bytes the kernels handle at once.
pub(crate) const WIDTH: usize = 32;
pub(crate) const HALF: usize = WIDTH / 2;
pub(crate) type Chunk = [u8; WIDTH];

pub(crate) trait Kernel: Copy {
    /// The number of leading bytes that are equal, up to `limit`, which is at most [`WIDTH`].
    fn common_prefix(self, a: &Chunk, b: &Chunk, limit: usize) -> usize;

    /// The number of words that are zero before the first that is not.
    fn leading_zero_words(self, words: &[u16; 8]) -> usize;

    /// The first `period` bytes of `pattern` over and over, for a `period` from 1 to 16.
    fn repeat(self, pattern: &[u8; HALF], period: usize) -> Chunk;
}

/// Work that is compiled once for each kernel.
pub(crate) trait Job {
    type Output;

    /// Must be `#[inline(always)]`, like all that it calls, to be compiled with the kernel's CPU features.
    fn run(self, kernel: impl Kernel) -> Self::Output;
}

/// Runs `job` with the best kernel that this CPU has.
pub(crate) fn run<J: Job>(job: J) -> J::Output {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = avx2::Avx2::detect() {
        return avx2.run(job);
    }
    job.run(Portable)
}

/// For each period, the index in the pattern of each byte of its repetition.
static REPEATS: [Chunk; 17] = {
    let mut table = [[0; WIDTH]; 17];
    let mut cell = WIDTH;
    while cell < 17 * WIDTH {
        let (period, at) = (cell / WIDTH, cell % WIDTH);
        table[period][at] = (at % period) as u8;
        cell += 1;
    }
    table
};

#[derive(Clone, Copy)]
pub(crate) struct Portable;

impl Kernel for Portable {
    #[inline(always)]
    fn common_prefix(self, a: &Chunk, b: &Chunk, limit: usize) -> usize {
        for (word, (a, b)) in a.as_chunks().0.iter().zip(b.as_chunks().0).enumerate() {
            let difference = u64::from_le_bytes(*a) ^ u64::from_le_bytes(*b);
            if difference != 0 {
                return limit.min(word * 8 + difference.trailing_zeros() as usize / 8);
            }
        }
        limit
    }

    #[inline(always)]
    fn leading_zero_words(self, words: &[u16; 8]) -> usize {
        let packed = words.iter().rfold(0, |packed, &word| packed << u16::BITS | u128::from(word));
        (packed.trailing_zeros() / u16::BITS) as usize
    }

    #[inline(always)]
    fn repeat(self, pattern: &[u8; HALF], period: usize) -> Chunk {
        REPEATS[period].map(|index| pattern[usize::from(index) % 16])
    }
}

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod avx2 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::{Chunk, HALF, Job, Kernel, REPEATS};

    /// Proof that the CPU has AVX2, BMI1 and BMI2.
    #[derive(Clone, Copy)]
    pub(super) struct Avx2(());

    impl Avx2 {
        pub fn detect() -> Option<Self> {
            let found = is_x86_feature_detected!("avx2")
                && is_x86_feature_detected!("bmi1")
                && is_x86_feature_detected!("bmi2");
            found.then_some(Self(()))
        }

        pub fn run<J: Job>(self, job: J) -> J::Output {
            #[target_feature(enable = "avx2,bmi1,bmi2")]
            fn run<J: Job>(kernel: Avx2, job: J) -> J::Output {
                job.run(kernel)
            }
            // SAFETY: `self` proves the features.
            unsafe { run(self, job) }
        }
    }

    impl Kernel for Avx2 {
        #[inline(always)]
        fn common_prefix(self, a: &Chunk, b: &Chunk, limit: usize) -> usize {
            // SAFETY: `self` proves the feature, and each load covers exactly its array.
            let equal = unsafe {
                let (a, b) = (_mm256_loadu_si256(a.as_ptr().cast()), _mm256_loadu_si256(b.as_ptr().cast()));
                _mm256_movemask_epi8(_mm256_cmpeq_epi8(a, b)) as u32
            };
            (u64::from(!equal) | 1 << limit).trailing_zeros() as usize
        }

        #[inline(always)]
        fn leading_zero_words(self, words: &[u16; 8]) -> usize {
            // SAFETY: SSE2 is part of x86-64, and the load covers exactly its array.
            let zero = unsafe {
                _mm_movemask_epi8(_mm_cmpeq_epi16(
                    _mm_loadu_si128(words.as_ptr().cast()),
                    _mm_setzero_si128(),
                ))
            };
            zero.trailing_ones() as usize / 2
        }

        #[inline(always)]
        fn repeat(self, pattern: &[u8; HALF], period: usize) -> Chunk {
            // SAFETY: `self` proves the feature, each load covers exactly its array, and any bits make a `Chunk`.
            unsafe {
                let pattern = _mm256_broadcastsi128_si256(_mm_loadu_si128(pattern.as_ptr().cast()));
                let order = _mm256_loadu_si256(REPEATS[period].as_ptr().cast());
                transmute::<__m256i, Chunk>(_mm256_shuffle_epi8(pattern, order))
            }
        }
    }
}
