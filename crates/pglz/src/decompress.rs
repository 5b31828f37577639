//! Decompression.

use std::fmt;

use crate::format::{GROUP_ITEMS, LONG_MATCH, Match};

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
    let end = finish(input, out, Progress::default())?;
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
    Ok(finish(input, out, Progress::default())?.written)
}

/// How much of a stream is always enough for [`decompress_prefix`] to produce `prefix_len` bytes.
pub const fn max_prefix_input(prefix_len: usize) -> usize {
    // At worst all are literals, but for a last one that comes from a three-byte tag.
    prefix_len.saturating_add(prefix_len.div_ceil(GROUP_ITEMS) + 2)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Progress {
    read: usize,
    written: usize,
}

/// Decodes item by item, from the start of a group until either side runs out.
fn finish(input: &[u8], out: &mut [u8], from: Progress) -> Result<Progress, Error> {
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
