//! The bytes of one piece of a tail: an object without frames, followed by sealed entries and then zeros.
//!
//! Only the process that began a piece ever adds to it, and it never repeats an entry's number. So no key and nonce
//! are used twice, whatever a crash leaves behind.

use pgreel_base::{Error, Result};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::frame::without_trailing_zeros;
use crate::object::{self, Head, PREFIX_LEN};
use crate::seal::{Seal, Secrets, TAG_LEN};

/// Precedes each entry in the clear, so that the entries after a damaged one can be found.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Header {
    number: U32,
    sealed_len: U32,
    crc: U32,
}

/// Begins an entry's content. The WAL follows, without the zeros that it ends in.
#[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
struct Span {
    offset: U32,
    len: U32,
}

/// `len` bytes of a segment from `offset` on: `bytes`, then zeros.
pub(super) struct Entry<'a> {
    pub offset: usize,
    pub len: usize,
    pub bytes: &'a [u8],
}

pub(super) struct Piece {
    seal: Seal,
    /// Differs from piece to piece, so that nothing in the WAL looks like a header.
    salt: u32,
    /// Of the last entry. The head is number 0.
    number: u32,
    scratch: Vec<u8>,
}

impl Piece {
    /// Replaces `out` with the head of a new piece.
    pub(super) fn begin(secrets: &Secrets, key: &str, out: &mut Vec<u8>) -> Piece {
        out.clear();
        out.extend_from_slice(&object::assemble(secrets, key, &[], &[]));
        Piece::with_prefix(secrets, key, &out[..PREFIX_LEN])
    }

    fn with_prefix(secrets: &Secrets, key: &str, prefix: &[u8]) -> Piece {
        let salt = pgreel_wal::crc32c(&prefix[..PREFIX_LEN - 4]);
        Piece { seal: secrets.seal(prefix, key), salt, number: 0, scratch: Vec::new() }
    }

    fn crc(&self, number: u32, sealed_len: u32) -> u32 {
        pgreel_wal::crc32c([self.salt, number, sealed_len].map(u32::to_le_bytes).as_flattened())
    }

    /// Appends the next entry to `out`.
    pub(super) fn add(&mut self, offset: usize, wal: &[u8], out: &mut Vec<u8>) {
        let span = Span { offset: (offset as u32).into(), len: (wal.len() as u32).into() };
        span.as_bytes().clone_into(&mut self.scratch);
        self.scratch.extend_from_slice(without_trailing_zeros(wal));
        self.number += 1;
        let sealed_len = (self.scratch.len() + TAG_LEN) as u32;
        let crc = self.crc(self.number, sealed_len).into();
        out.extend_from_slice(
            Header { number: self.number.into(), sealed_len: sealed_len.into(), crc }.as_bytes(),
        );
        self.seal.close(self.number, &self.scratch, out);
    }

    /// Shows `visit` every sound entry. One that is torn or damaged is passed over, and the hole that it leaves tells
    /// which of the two it was.
    pub(super) fn read(
        secrets: &Secrets,
        key: &str,
        bytes: &[u8],
        mut visit: impl FnMut(Entry),
    ) -> Result<()> {
        let mut position = Head::parse(secrets, key, bytes)?.object_len() as usize;
        let mut piece = Piece::with_prefix(secrets, key, &bytes[..PREFIX_LEN]);
        let written = without_trailing_zeros(bytes).len();
        while position < written {
            position += piece.next(&bytes[position..]).map_or(1, |(entry, len)| {
                visit(entry);
                len
            });
        }
        // The first entry was durable before the piece had its name.
        if piece.number == 0 { Err(Error::damaged(key, "it was altered or cut short")) } else { Ok(()) }
    }

    /// The entry that `bytes` begin with, and how many of them it takes.
    fn next(&mut self, bytes: &[u8]) -> Option<(Entry<'_>, usize)> {
        let (header, rest) = Header::ref_from_prefix(bytes).ok()?;
        let (number, sealed_len) = (header.number.get(), header.sealed_len.get());
        let sealed = rest.get(..sealed_len as usize)?;
        if number <= self.number || header.crc.get() != self.crc(number, sealed_len) {
            return None;
        }
        let mut decrypted = Vec::new();
        self.seal.open(number, sealed, &mut decrypted)?.clone_into(&mut self.scratch);
        let (span, wal) = Span::ref_from_prefix(&self.scratch).ok()?;
        let entry = Entry { offset: span.offset.get() as usize, len: span.len.get() as usize, bytes: wal };
        if wal.len() > entry.len {
            return None;
        }
        self.number = number;
        Some((entry, size_of::<Header>() + sealed.len()))
    }
}
