//! Decompression.

use std::fmt;

use crate::format::{GROUP_ITEMS, LONG_MATCH, Match};
use crate::kernel::{self, Chunk, HALF, Job, Kernel, WIDTH};

/// Why input could not be decompressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
    /// The input ends inside a match, or before the output is full.
    Truncated,
    /// A match has offset zero, or points before the start of the output.
    BadOffset,
    /// The output is full and input is left over.
    TrailingInput,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Truncated => "pglz data ends too early",
            Self::BadOffset => "pglz data refers to bytes that do not precede it",
            Self::TrailingInput => "pglz data goes on past the expected length",
        })
    }
}

impl std::error::Error for Error {}

/// Decompresses all of `input` into `out`, which must have exactly the original length.
///
/// The stream does not record that length: PostgreSQL keeps it beside the data.
///
/// # Errors
///
/// Fails on exactly the input that PostgreSQL calls corrupt, and leaves unspecified bytes in `out`. The format
/// has no checksum, so damage can also yield wrong bytes and no error.
pub fn decompress(input: &[u8], out: &mut [u8]) -> Result<(), Error> {
    let end = kernel::run(Decompress { input, out })?;
    if end.written < out.len() {
        Err(Error::Truncated)
    } else if end.read < input.len() {
        Err(Error::TrailingInput)
    } else {
        Ok(())
    }
}

/// Decompresses until `out` is full or `input` ends, and returns the number of bytes produced.
///
/// This is how PostgreSQL reads a slice of a TOAST value. Bytes of `out` past that number are unspecified.
///
/// # Errors
///
/// Fails if a match that is needed is cut short or has a bad offset.
pub fn decompress_prefix(input: &[u8], out: &mut [u8]) -> Result<usize, Error> {
    Ok(kernel::run(Decompress { input, out })?.written)
}

/// How much of a stream is always enough for [`decompress_prefix`] to produce `prefix_len` bytes.
pub const fn max_prefix_input(prefix_len: usize) -> usize {
    // At worst all are literals, but for a last one that comes from a three-byte tag.
    prefix_len.saturating_add(prefix_len.div_ceil(GROUP_ITEMS) + 2)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Progress {
    pub read: usize,
    pub written: usize,
}

pub(crate) struct Decompress<'a> {
    pub input: &'a [u8],
    pub out: &'a mut [u8],
}

impl Job for Decompress<'_> {
    type Output = Result<Progress, Error>;

    #[inline(always)]
    fn run(self, kernel: impl Kernel) -> Self::Output {
        let mut progress = Progress::default();
        while let Some(next) = whole_group(kernel, self.input, self.out, progress) {
            progress = next;
        }
        finish(self.input, self.out, progress)
    }
}

/// Decodes one group with copies of a fixed size, whose excess the next item overwrites.
///
/// Returns `None` near the end of either buffer and at any damage. [`finish`] then does the group over.
#[inline(always)]
fn whole_group(kernel: impl Kernel, input: &[u8], out: &mut [u8], from: Progress) -> Option<Progress> {
    // A group takes at most 25 bytes. The rest lets an index that is reduced modulo 32 go without a check.
    let group: &[u8; 32 + GROUP_ITEMS] = input.get(from.read..)?.first_chunk()?;
    let last_start = out.len().checked_sub(GROUP_ITEMS + HALF)?;
    // The loop's end is often mispredicted. Clearing bits, not shifting them, lets it be known soonest.
    let mut matches = group[0];
    // Item `n` begins at `n + skew` in the group.
    let (mut item, mut skew, mut written) = (0, 1, from.written);
    while written <= last_start {
        out[written..written + GROUP_ITEMS].copy_from_slice(&group[(item + skew) % 32..][..GROUP_ITEMS]);
        if matches == 0 {
            return Some(Progress {
                read: from.read + GROUP_ITEMS + skew,
                written: written + GROUP_ITEMS - item,
            });
        }
        let next = matches.trailing_zeros() as usize;
        matches &= matches - 1;
        written += next - item;
        let tag = &group[(next + skew) % 32..];
        let Match { offset, mut len } = Match::from_tag([tag[0], tag[1]]);
        (item, skew) = (next + 1, skew + 1);

        let source = written.wrapping_sub(offset);
        if source >= written {
            return None;
        }
        if len <= offset.min(HALF) {
            let chunk: [u8; HALF] = *out.get(source..source + HALF)?.first_chunk()?;
            out.get_mut(written..written + HALF)?.copy_from_slice(&chunk);
        } else {
            if len == LONG_MATCH {
                len += usize::from(tag[2]);
                skew += 1;
            }
            copy_long(kernel, out.get_mut(source..written + len + WIDTH)?, offset, len);
        }
        written += len;
    }
    None
}

/// Extends the first `offset` bytes of `span` by `len`, and spoils up to [`WIDTH`] more.
#[inline(always)]
fn copy_long(kernel: impl Kernel, span: &mut [u8], offset: usize, len: usize) {
    /// For each period, its greatest multiple that fits in a chunk.
    const STRIDES: [u8; WIDTH] = {
        let mut strides = [0; WIDTH];
        let mut period = 1;
        while period < WIDTH {
            strides[period] = (WIDTH / period * period) as u8;
            period += 1;
        }
        strides
    };
    let mut done = 0;
    if offset < WIDTH {
        let first: &Chunk = span.first_chunk().expect("the span has slack");
        let chunk = match first.first_chunk() {
            Some(pattern) if offset <= pattern.len() => kernel.repeat(pattern, offset),
            _ => *first,
        };
        while done < len {
            span[offset + done..][..WIDTH].copy_from_slice(&chunk);
            done += usize::from(STRIDES[offset]);
        }
    } else {
        while done < len {
            span.copy_within(done..done + WIDTH, offset + done);
            done += WIDTH;
        }
    }
}

/// Decodes item by item, from the start of a group until either side runs out.
pub(crate) fn finish(input: &[u8], out: &mut [u8], from: Progress) -> Result<Progress, Error> {
    let Progress { mut read, mut written } = from;
    while read < input.len() && written < out.len() {
        let control = input[read];
        read += 1;
        for item in 0..GROUP_ITEMS {
            if read == input.len() || written == out.len() {
                break;
            }
            if control >> item & 1 == 0 {
                out[written] = input[read];
                read += 1;
                written += 1;
                continue;
            }
            let mut found = Match::from_tag(*input[read..].first_chunk().ok_or(Error::Truncated)?);
            read += 2;
            if found.len == LONG_MATCH {
                found.len += usize::from(*input.get(read).ok_or(Error::Truncated)?);
                read += 1;
            }
            if !(1..=written).contains(&found.offset) {
                return Err(Error::BadOffset);
            }
            // Like PostgreSQL, cut a match that overshoots instead of refusing it.
            let end = out.len().min(written + found.len);
            let source = written - found.offset;
            while written < end {
                let len = (written - source).min(end - written);
                out.copy_within(source..source + len, written);
                written += len;
            }
        }
    }
    Ok(Progress { read, written })
}
