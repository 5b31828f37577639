//! zstd, with contexts that outlive a frame.

use std::io::Cursor;

use zstd::zstd_safe::{self, CCtx, DCtx};

use crate::input::{Result, ensure};

#[derive(Default)]
pub(crate) struct Zstd {
    compressor: CCtx<'static>,
    decompressor: DCtx<'static>,
}

impl Zstd {
    /// Appends one frame to `out`.
    pub fn compress(&mut self, level: i32, input: &[u8], out: &mut Vec<u8>) {
        out.reserve(zstd_safe::compress_bound(input.len()));
        let start = out.len() as u64;
        let mut tail = Cursor::new(out);
        tail.set_position(start);
        self.compressor.compress(&mut tail, input, level).expect("the output has room for the worst case");
    }

    /// Whether compressing `input` is worth a try, when it has been brought to `size` bytes another way.
    pub fn might_beat(&mut self, _level: i32, input: &[u8], _size: usize) -> bool {
        input.len() < 512 << 10
    }

    /// Fills `out` exactly. zstd uses `out` as its window, so a frame's header cannot make it allocate.
    pub fn decompress(&mut self, input: &[u8], out: &mut [u8]) -> Result<()> {
        ensure(self.decompressor.decompress(out, input) == Ok(out.len()), "a zstd frame does not decode")
    }
}
