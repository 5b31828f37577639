//! The headers of pages and records as they lie on disk, for code that works below [`Reader`](crate::Reader).

#![allow(missing_docs)]

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::{Crc32c, RelFile};

/// Records begin at multiples of this.
pub const ALIGNMENT: usize = 8;
/// PostgreSQL neither writes nor reads a longer record.
pub const MAX_RECORD_LEN: usize = 1 << 30;

/// Begins every page.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned,
)]
#[repr(C)]
pub struct PageHeader {
    pub magic: U16,
    pub flags: U16,
    pub timeline: U32,
    /// The LSN of the page's first byte.
    pub address: U64,
    /// How much of a continued record is still to come, on this page and later ones.
    pub remaining: U32,
    pub padding: U32,
}

impl PageHeader {
    pub const LEN: usize = size_of::<Self>();
    /// The page begins with the rest of a record.
    pub const CONTINUES: u16 = 1;
    /// The header is a [`LongPageHeader`].
    pub const LONG: u16 = 2;
    /// No backup was running. Up to PostgreSQL 18; see [`images_removable_flag`](crate::Major::images_removable_flag).
    pub const IMAGES_REMOVABLE: u16 = 4;
    /// The record that should continue here was lost in a crash. Up to PostgreSQL 18; see
    /// [`overwrites_flag`](crate::Major::overwrites_flag).
    pub const OVERWRITES: u16 = 8;
}

/// Begins the first page of a segment.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned,
)]
#[repr(C)]
pub struct LongPageHeader {
    pub page: PageHeader,
    pub system_id: U64,
    pub segment_size: U32,
    pub page_size: U32,
}

impl LongPageHeader {
    pub const LEN: usize = size_of::<Self>();
}

/// Begins every record.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned,
)]
#[repr(C)]
pub struct RecordHeader {
    /// Of the whole record, this header included.
    pub len: U32,
    pub xid: U32,
    /// The LSN of the record before.
    pub prev: U64,
    /// The kind in the high four bits, flags in the low four.
    pub info: u8,
    pub rmgr: u8,
    pub padding: U16,
    pub crc: U32,
}

impl RecordHeader {
    pub const LEN: usize = size_of::<Self>();

    /// The value for [`crc`](Self::crc), given the state after all bytes that follow the header.
    #[inline]
    pub fn checksum(&self, body: Crc32c) -> u32 {
        body.update(&self.as_bytes()[..std::mem::offset_of!(Self, crc)]).finish()
    }

    /// The value for [`crc`](Self::crc), given all bytes that follow the header in one piece.
    #[inline]
    pub fn checksum_of(&self, body: &[u8]) -> u32 {
        const COVERED: usize = std::mem::offset_of!(RecordHeader, crc);
        let covered = self.as_bytes().first_chunk::<COVERED>().expect("a field lies within its struct");
        Crc32c::new().update_both(body, covered).finish()
    }
}

/// The byte that begins each part of the headers after a [`RecordHeader`].
pub mod part {
    /// Lower ids begin a [`BlockHeader`](super::BlockHeader).
    pub const MAX_BLOCK_ID: u8 = 32;
    pub const TOP_XID: u8 = 252;
    pub const ORIGIN: u8 = 253;
    pub const LONG_MAIN_DATA: u8 = 254;
    pub const SHORT_MAIN_DATA: u8 = 255;
}

/// Followed by an [`ImageHeader`] and a [`Locator`], as its flags say, and by the block number.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned,
)]
#[repr(C)]
pub struct BlockHeader {
    pub id: u8,
    pub flags: u8,
    pub data_len: U16,
}

impl BlockHeader {
    pub const FORK_MASK: u8 = 0x0F;
    pub const HAS_IMAGE: u8 = 0x10;
    pub const HAS_DATA: u8 = 0x20;
    pub const WILL_INIT: u8 = 0x40;
    pub const SAME_RELATION: u8 = 0x80;
}

/// Followed by the hole's length if the image has one and is compressed.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned,
)]
#[repr(C)]
pub struct ImageHeader {
    pub len: U16,
    pub hole_offset: U16,
    pub flags: u8,
}

impl ImageHeader {
    pub const HAS_HOLE: u8 = 0x01;
    pub const APPLY: u8 = 0x02;
    pub const PGLZ: u8 = 0x04;
    pub const LZ4: u8 = 0x08;
    pub const ZSTD: u8 = 0x10;
}

/// A [`RelFile`] on disk.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned,
)]
#[repr(C)]
pub struct Locator {
    pub tablespace: U32,
    pub database: U32,
    pub number: U32,
}

impl From<Locator> for RelFile {
    #[inline]
    fn from(Locator { tablespace, database, number }: Locator) -> RelFile {
        RelFile { tablespace: tablespace.get(), database: database.get(), number: number.get() }
    }
}

impl From<RelFile> for Locator {
    #[inline]
    fn from(RelFile { tablespace, database, number }: RelFile) -> Locator {
        Locator { tablespace: tablespace.into(), database: database.into(), number: number.into() }
    }
}
