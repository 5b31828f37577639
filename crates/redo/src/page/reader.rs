//! Takes layouts off the front of a record's data.
//!
//! Layouts are those of a 64-bit little-endian build, with C's padding spelled out. Nothing in WAL is aligned.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

pub(super) use zerocopy::little_endian::{F64, U16, U32, U64};

use super::Unsupported;

/// Declares structs that can be laid over any bytes.
macro_rules! layouts {
    ($($(#[$meta:meta])* $vis:vis struct $name:ident { $($fields:tt)* })*) => {$(
        $(#[$meta])*
        #[derive(
            Clone,
            Copy,
            zerocopy::FromBytes,
            zerocopy::IntoBytes,
            zerocopy::KnownLayout,
            zerocopy::Immutable,
            zerocopy::Unaligned
        )]
        #[repr(C)]
        $vis struct $name { $($fields)* }
    )*};
}
pub(super) use layouts;

/// A type that can be laid over any bytes.
pub(super) trait Layout:
    FromBytes + IntoBytes + KnownLayout + Immutable + Unaligned + 'static
{
}

impl<T: FromBytes + IntoBytes + KnownLayout + Immutable + Unaligned + 'static> Layout for T {}

layouts! {
    /// A C `bool`.
    pub(super) struct Bool { byte: u8 }
}

impl Bool {
    pub(super) fn get(self) -> bool {
        self.byte != 0
    }
}

/// Returns `flags` if it has no bits beyond `known`.
#[inline]
pub(super) fn known_flags<T: Copy + Into<u16>>(flags: T, known: T) -> Result<T, Unsupported> {
    if flags.into() & !known.into() == 0 { Ok(flags) } else { Err(Unsupported::Flags) }
}

/// The unread part of a record's main data, or of one block's data.
#[derive(Clone, Copy)]
pub(super) struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    pub(super) fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub(super) fn peek<T: Layout>(&self) -> Result<&'a T, Unsupported> {
        Reader(self.0).take()
    }

    #[inline]
    pub(super) fn take<T: Layout>(&mut self) -> Result<&'a T, Unsupported> {
        let (value, rest) = T::ref_from_prefix(self.0).map_err(|_| Unsupported::Length)?;
        self.0 = rest;
        Ok(value)
    }

    #[inline]
    pub(super) fn u16(&mut self) -> Result<u16, Unsupported> {
        Ok(self.take::<U16>()?.get())
    }

    #[inline]
    pub(super) fn u32(&mut self) -> Result<u32, Unsupported> {
        Ok(self.take::<U32>()?.get())
    }

    #[inline]
    pub(super) fn array<T: Layout>(&mut self, count: impl Into<usize>) -> Result<&'a [T], Unsupported> {
        let (values, rest) =
            <[T]>::ref_from_prefix_with_elems(self.0, count.into()).map_err(|_| Unsupported::Length)?;
        self.0 = rest;
        Ok(values)
    }

    #[inline]
    pub(super) fn bytes(&mut self, len: impl Into<usize>) -> Result<&'a [u8], Unsupported> {
        self.0.split_off(..len.into()).ok_or(Unsupported::Length)
    }

    /// Takes all that is left, which must be a whole number of values.
    #[inline]
    pub(super) fn rest<T: Layout>(&mut self) -> Result<&'a [T], Unsupported> {
        <[T]>::ref_from_bytes(std::mem::take(&mut self.0)).map_err(|_| Unsupported::Length)
    }

    /// Checks `count` values of varying length, and returns a reader that holds just them.
    #[inline]
    pub(super) fn repeated<T>(
        &mut self,
        count: impl Into<usize>,
        mut parse: impl FnMut(&mut Self) -> Result<T, Unsupported>,
    ) -> Result<Self, Unsupported> {
        let start = self.0;
        for _ in 0..count.into() {
            parse(self)?;
        }
        Ok(Self(&start[..start.len() - self.0.len()]))
    }

    /// Fails unless everything was read.
    #[inline]
    pub(super) fn finish(self) -> Result<(), Unsupported> {
        if self.0.is_empty() { Ok(()) } else { Err(Unsupported::Length) }
    }
}
