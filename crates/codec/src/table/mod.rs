//! Tables: the one primitive that the models speak to.
//!
//! A model sorts its input into tables of similar rows. The first and last bytes of each row, where fields
//! line up, are stored column by column. All middles go to one zstd stream, the text. The tables of a stretch
//! of input are stored together as a batch.

mod ans;
mod plan;
mod plane;
mod reader;
mod stripe;
mod writer;

use reader::{Batch, Reader};
use writer::Writer;

use crate::input::{Input, Result};
use crate::lz::{Effort, Zstd};

/// The most tables in a batch.
pub(crate) const MAX_TABLES: usize = 1 << 16;
const MAX_HEAD: usize = 256;
const MAX_FOOT: usize = 32;
/// The most bytes of cells and text in a batch.
pub(crate) const MAX_BATCH: usize = 32 << 20;

/// Both directions, and the buffers that they share.
#[derive(Default)]
pub(crate) struct Store {
    pub writer: Writer,
    pub zstd: Zstd,
    reader: Reader,
    text: Vec<u8>,
}

impl Store {
    /// Appends the writer's rows to `out` as a batch, and starts a new one.
    /// Fails if the batch is beyond what a decoder accepts.
    pub fn write(&mut self, effort: Effort, allowance: &mut Allowance, out: &mut Vec<u8>) -> Option<()> {
        self.writer.finish(&mut self.zstd, effort, &mut self.text, allowance, out).then_some(())
    }

    /// Unpacks the batch at the start of `input`.
    pub fn read(&mut self, allowance: &mut Allowance, input: &mut Input) -> Result<Batch<'_>> {
        self.reader.read(&mut self.zstd, &mut self.text, allowance, input)
    }
}

/// How many more bytes of cells and text a frame may hold, which ties a decoder's work to its output.
pub(crate) struct Allowance(usize);

impl Allowance {
    pub fn for_frame(len: usize) -> Self {
        Self(len * 64 + 4096)
    }

    /// Pays for a batch with `size` bytes of cells and text, if that is allowed.
    fn spend(&mut self, size: usize, tables: usize) -> bool {
        let left = self.0.checked_sub(size + tables * 8).filter(|_| size <= MAX_BATCH);
        left.map(|left| self.0 = left).is_some()
    }
}

/// How many bytes from each end of a table's rows are kept in lanes.
#[derive(Clone, Copy, Default)]
struct Cut {
    head: usize,
    foot: usize,
}

impl Cut {
    #[inline]
    fn width(self) -> usize {
        self.head + self.foot
    }

    /// Where the middle of a row of `len` bytes starts and ends.
    #[inline]
    fn middle(self, len: usize) -> (usize, usize) {
        let start = self.head.min(len);
        (start, len.saturating_sub(self.foot).max(start))
    }
}

/// Carries rows between a model and its tables, in one direction or the other.
///
/// A model is written once against this trait. When encoding, the bytes that it passes are read; when
/// decoding, they are overwritten. So it may only depend on bytes that it has already passed, and it must be
/// ready for those to be anything: a decoder that meets damage notes it and carries on with junk.
pub(crate) trait Channel {
    const ENCODING: bool;

    /// Passes one row. An empty row is no row.
    fn row(&mut self, table: usize, row: &mut [u8]);

    /// Passes whole rows of `N` bytes.
    fn rows<const N: usize>(&mut self, table: usize, rows: &mut [[u8; N]]);

    /// Passes a row less its prediction. `shift` adds the prediction, times the sign it is given, to the row.
    fn predicted(&mut self, table: usize, row: &mut [u8], shift: impl Fn(&mut [u8], i32));

    /// Notes that the tables describe something impossible.
    fn fail(&mut self);

    /// Passes a row that only the encoder can work out.
    #[inline(always)]
    fn choice<const N: usize>(&mut self, table: usize, choose: impl FnOnce() -> [u8; N]) -> [u8; N] {
        let mut row = if Self::ENCODING { choose() } else { [0; N] };
        self.row(table, &mut row);
        row
    }
}

/// `copy_from_slice`, without a call for the short lengths that most rows have.
#[inline(always)]
pub(crate) fn copy(to: &mut [u8], from: &[u8]) {
    #[inline(always)]
    fn ends<const N: usize>(to: &mut [u8], from: &[u8]) {
        let last = from.len() - N;
        to[..N].copy_from_slice(&from[..N]);
        to[last..][..N].copy_from_slice(&from[last..][..N]);
    }
    assert_eq!(to.len(), from.len());
    match from.len() {
        65.. => to.copy_from_slice(from),
        33.. => ends::<32>(to, from),
        16.. => ends::<16>(to, from),
        8.. => ends::<8>(to, from),
        4.. => ends::<4>(to, from),
        2.. => ends::<2>(to, from),
        1 => to[0] = from[0],
        0 => {}
    }
}
