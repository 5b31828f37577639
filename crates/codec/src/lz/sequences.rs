//! Has zstd write a frame from matches that were found elsewhere.

use std::ptr::NonNull;

use zstd::zstd_safe::zstd_sys::{self as sys, ZSTD_cParameter as Parameter};

use super::matcher::Match;
use crate::table::MAX_BATCH;

const VALIDATE_SEQUENCES: Parameter = Parameter::ZSTD_c_experimentalParam12;

pub(super) struct SequenceWriter {
    context: NonNull<sys::ZSTD_CCtx>,
    sequences: Vec<sys::ZSTD_Sequence>,
}

// SAFETY: a context is not tied to a thread, and is only used through `&mut self`.
unsafe impl Send for SequenceWriter {}

impl Default for SequenceWriter {
    fn default() -> Self {
        // SAFETY: the call has no conditions.
        let context = NonNull::new(unsafe { sys::ZSTD_createCCtx() }).expect("memory for a zstd context");
        for (parameter, value) in [
            (VALIDATE_SEQUENCES, 1),
            (Parameter::ZSTD_c_compressionLevel, 1),
            (Parameter::ZSTD_c_minMatch, 4),
            (Parameter::ZSTD_c_windowLog, MAX_BATCH.ilog2() as i32),
        ] {
            // SAFETY: the context is live, and the call checks its values.
            let refused =
                unsafe { sys::ZSTD_isError(sys::ZSTD_CCtx_setParameter(context.as_ptr(), parameter, value)) };
            assert_eq!(refused, 0, "zstd takes {parameter:?}");
        }
        Self { context, sequences: Vec::new() }
    }
}

impl SequenceWriter {
    /// Appends a frame that holds `text`. Fails, and appends nothing, if zstd does not take the matches.
    pub fn write(&mut self, text: &[u8], matches: &[Match], out: &mut Vec<u8>) -> Option<()> {
        self.sequences.clear();
        self.sequences.extend(matches.iter().map(|found| sys::ZSTD_Sequence {
            offset: found.distance,
            litLength: found.literals,
            matchLength: found.len,
            rep: 0,
        }));
        out.reserve(zstd::zstd_safe::compress_bound(text.len()));
        let (context, room) = (self.context.as_ptr(), out.spare_capacity_mut());
        // SAFETY: each pointer comes with its slice's length. zstd checks the sequences against the text's bounds,
        // since the context asks for that, and has written as many bytes as it says.
        unsafe {
            let written = sys::ZSTD_compressSequences(
                context,
                room.as_mut_ptr().cast(),
                room.len(),
                self.sequences.as_ptr(),
                self.sequences.len(),
                text.as_ptr().cast(),
                text.len(),
            );
            (sys::ZSTD_isError(written) == 0).then(|| out.set_len(out.len() + written))
        }
    }
}

impl Drop for SequenceWriter {
    fn drop(&mut self) {
        // SAFETY: the context is live, and is not used again.
        unsafe { sys::ZSTD_freeCCtx(self.context.as_ptr()) };
    }
}
