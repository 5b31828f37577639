//! One record, taken apart.

use std::ops::Range;

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, KnownLayout};

use crate::layout::{BlockHeader, ImageHeader, Locator, RecordHeader, part};
use crate::{Fork, Lsn, PAGE_SIZE, RelFile, Rmgr, Xid};

/// A record's bytes do not have the layout that its kind calls for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("malformed record: {0}")]
pub struct Malformed(pub(crate) &'static str);

/// Splits a `T` off the front of `bytes`.
#[inline]
pub(crate) fn take<'a, T: FromBytes + KnownLayout + Immutable>(
    bytes: &mut &'a [u8],
) -> Result<&'a T, Malformed> {
    let (value, rest) = T::ref_from_prefix(bytes).map_err(|_| Malformed("it ends too early"))?;
    *bytes = rest;
    Ok(value)
}

/// A whole record whose parts are known to fit together.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    lsn: Lsn,
    end: Lsn,
    header: &'a RecordHeader,
    bytes: &'a [u8],
    /// Where the block headers end, and where the blocks' images and data and the main data begin.
    blocks_end: u32,
    payload_start: u32,
    main_start: u32,
    top_xid: u32,
    left_out: u32,
    origin: u16,
}

impl<'a> Record<'a> {
    /// Takes apart the bytes of a record that spans `lsn..end`. The CRC is not looked at.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn parse(lsn: Lsn, end: Lsn, bytes: &'a [u8]) -> Result<Record<'a>, Malformed> {
        let mut rest = bytes;
        let header: &RecordHeader = take(&mut rest)?;
        if header.len.get() as usize != bytes.len() {
            return Err(Malformed("its length is not the one in its header"));
        }
        let (mut payload, mut main_len, mut origin, mut top_xid) = (0, 0, 0, 0);
        let (mut last_id, mut blocks_end) = (None, RecordHeader::LEN);
        while rest.len() > payload {
            let id = rest[0];
            if id <= part::MAX_BLOCK_ID {
                let in_order = last_id < Some(id) && bytes.len() - rest.len() == blocks_end;
                let block = BlockParts::take(&mut rest)?;
                if !in_order || (last_id.is_none() && block.locator.is_none()) {
                    return Err(Malformed("its block references are out of order"));
                }
                block.check()?;
                payload += block.image_len() + usize::from(block.header.data_len.get());
                (last_id, blocks_end) = (Some(id), bytes.len() - rest.len());
                continue;
            }
            rest = &rest[1..];
            match id {
                part::ORIGIN => origin = take::<U16>(&mut rest)?.get(),
                part::TOP_XID => top_xid = take::<U32>(&mut rest)?.get(),
                part::SHORT_MAIN_DATA => main_len = usize::from(*take::<u8>(&mut rest)?),
                part::LONG_MAIN_DATA => main_len = take::<U32>(&mut rest)?.get() as usize,
                _ => return Err(Malformed("it has a part of an unknown kind")),
            }
            if id >= part::LONG_MAIN_DATA {
                break;
            }
        }
        if rest.len() != payload + main_len {
            return Err(Malformed("its parts do not add up to its length"));
        }
        let (payload_start, main_start) =
            ((bytes.len() - rest.len()) as u32, (bytes.len() - main_len) as u32);
        Ok(Record {
            lsn,
            end,
            header,
            bytes,
            blocks_end: blocks_end as u32,
            payload_start,
            main_start,
            top_xid,
            left_out: 0,
            origin,
        })
    }

    #[inline(always)]
    pub(crate) fn abridged_by(self, left_out: usize) -> Record<'a> {
        Record { left_out: left_out as u32, ..self }
    }

    /// Whether `bytes`, a whole record, carry the right CRC.
    #[inline]
    pub fn crc_matches(mut bytes: &[u8]) -> bool {
        take::<RecordHeader>(&mut bytes).is_ok_and(|header| header.checksum_of(bytes) == header.crc.get())
    }

    /// Where the record begins.
    #[inline]
    pub fn lsn(&self) -> Lsn {
        self.lsn
    }

    /// Where it ends, padding included: the LSN that replay stamps on the pages it changes.
    #[inline]
    pub fn end(&self) -> Lsn {
        self.end
    }

    /// Where the record before it begins.
    #[inline]
    pub fn prev(&self) -> Lsn {
        Lsn(self.header.prev.get())
    }

    /// The transaction or subtransaction that wrote it, or 0.
    #[inline]
    pub fn xid(&self) -> Xid {
        Xid(self.header.xid.get())
    }

    /// Its resource manager.
    #[inline]
    pub fn rmgr(&self) -> Rmgr {
        Rmgr(self.header.rmgr)
    }

    /// The four bits of `xl_info` that belong to the resource manager, in their place.
    #[inline]
    pub fn kind(&self) -> u8 {
        self.header.info & 0xF0
    }

    /// The fixed header.
    #[inline]
    pub fn header(&self) -> &'a RecordHeader {
        self.header
    }

    /// All of the record, without page headers or padding.
    #[inline]
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// Its length in the WAL. That is the length of its bytes, unless an [abridging](crate::Reader::abridging) reader has
    /// left some out.
    #[inline]
    pub fn written_len(&self) -> usize {
        self.bytes.len() + self.left_out as usize
    }

    /// The data that belongs to no block.
    #[inline]
    pub fn main_data(&self) -> &'a [u8] {
        &self.bytes[self.main_start as usize..]
    }

    /// The replication origin of the session that wrote it.
    #[inline]
    pub fn origin(&self) -> Option<u16> {
        (self.origin != 0).then_some(self.origin)
    }

    /// The top transaction, which a subtransaction's first record names under `wal_level = logical`.
    #[inline]
    pub fn top_xid(&self) -> Option<Xid> {
        (self.top_xid != 0).then_some(Xid(self.top_xid))
    }

    /// The blocks it refers to, by rising id.
    #[inline]
    pub fn blocks(&self) -> Blocks<'a> {
        Blocks {
            headers: &self.bytes[RecordHeader::LEN..self.blocks_end as usize],
            payload: &self.bytes[self.payload_start as usize..],
            rel: RelFile::default(),
        }
    }

    /// The block with this id.
    #[inline]
    pub fn block(&self, id: u8) -> Option<Block<'a>> {
        self.blocks().find(|block| block.id == id)
    }
}

/// A record's reference to one page.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Block<'a> {
    /// Its role in the record.
    pub id: u8,
    /// The relation.
    pub rel: RelFile,
    /// Which of the relation's files.
    pub fork: Fork,
    /// The page's number in that fork.
    pub number: u32,
    /// Replay builds the page from nothing.
    pub will_init: bool,
    /// A copy of the page.
    pub image: Option<Image<'a>>,
    /// What the resource manager needs to change the page.
    pub data: &'a [u8],
}

/// A copy of a page inside a record.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Image<'a> {
    /// The page without its hole, compressed or not.
    pub bytes: &'a [u8],
    /// The part of the page that was left out and reads as zeros. It lies within the page.
    pub hole: Range<usize>,
    /// How `bytes` are compressed.
    pub compression: Option<Compression>,
    /// Replay restores the image. Otherwise it is there for `wal_consistency_checking` only.
    pub apply: bool,
}

/// The values of `wal_compression`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Compression {
    Pglz,
    Lz4,
    Zstd,
}

/// Iterates over a record's blocks.
#[derive(Clone, Debug)]
pub struct Blocks<'a> {
    headers: &'a [u8],
    payload: &'a [u8],
    rel: RelFile,
}

impl<'a> Iterator for Blocks<'a> {
    type Item = Block<'a>;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn next(&mut self) -> Option<Block<'a>> {
        let parts = BlockParts::take(&mut self.headers).ok()?;
        if let Some(&locator) = parts.locator {
            self.rel = locator.into();
        }
        let bytes = self.payload.split_off(..parts.image_len())?;
        let image = parts.image.map(|image| Image {
            bytes,
            hole: usize::from(image.hole_offset.get())..usize::from(image.hole_offset.get()) + parts.hole_len,
            compression: match image.flags & COMPRESSED {
                0 => None,
                ImageHeader::PGLZ => Some(Compression::Pglz),
                ImageHeader::LZ4 => Some(Compression::Lz4),
                _ => Some(Compression::Zstd),
            },
            apply: image.flags & ImageHeader::APPLY != 0,
        });
        Some(Block {
            id: parts.header.id,
            rel: self.rel,
            fork: Fork::from_number((parts.header.flags & BlockHeader::FORK_MASK).into())?,
            number: parts.number,
            will_init: parts.header.flags & BlockHeader::WILL_INIT != 0,
            image,
            data: self.payload.split_off(..usize::from(parts.header.data_len.get()))?,
        })
    }
}

const COMPRESSED: u8 = ImageHeader::PGLZ | ImageHeader::LZ4 | ImageHeader::ZSTD;

/// The headers of one block reference.
struct BlockParts<'a> {
    header: &'a BlockHeader,
    image: Option<&'a ImageHeader>,
    hole_len: usize,
    locator: Option<&'a Locator>,
    number: u32,
}

impl<'a> BlockParts<'a> {
    #[inline(always)]
    fn take(bytes: &mut &'a [u8]) -> Result<Self, Malformed> {
        let header: &BlockHeader = take(bytes)?;
        let (mut image, mut hole_len) = (None, 0);
        if header.flags & BlockHeader::HAS_IMAGE != 0 {
            let found: &ImageHeader = take(bytes)?;
            if found.flags & COMPRESSED == 0 {
                hole_len =
                    PAGE_SIZE.checked_sub(found.len.get().into()).ok_or(Malformed("an image is too long"))?;
            } else if found.flags & ImageHeader::HAS_HOLE != 0 {
                hole_len = take::<U16>(bytes)?.get().into();
            }
            image = Some(found);
        }
        let locator = if header.flags & BlockHeader::SAME_RELATION == 0 { Some(take(bytes)?) } else { None };
        Ok(BlockParts { header, image, hole_len, locator, number: take::<U32>(bytes)?.get() })
    }

    #[inline]
    fn image_len(&self) -> usize {
        self.image.map_or(0, |image| image.len.get().into())
    }

    #[inline]
    fn check(&self) -> Result<(), Malformed> {
        let flags = self.header.flags;
        if flags & BlockHeader::FORK_MASK > Fork::Init as u8
            || (flags & BlockHeader::HAS_DATA != 0) != (self.header.data_len != 0)
        {
            return Err(Malformed("a block's flags are impossible"));
        }
        let Some(image) = self.image else { return Ok(()) };
        let offset = usize::from(image.hole_offset.get());
        let hole_fits = if image.flags & ImageHeader::HAS_HOLE != 0 {
            offset != 0 && self.hole_len != 0 && offset + self.hole_len <= PAGE_SIZE
        } else {
            offset == 0 && self.hole_len == 0
        };
        let method = image.flags & !(ImageHeader::HAS_HOLE | ImageHeader::APPLY);
        let method_known = method == 0
            || (method & !COMPRESSED == 0 && method.is_power_of_two() && self.image_len() < PAGE_SIZE);
        if hole_fits && method_known { Ok(()) } else { Err(Malformed("an image's header is impossible")) }
    }
}
