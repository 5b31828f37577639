//! The header that every relation page starts with, and the page checksum.

mod checksum;

use pgreel_wal::Lsn;
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::PAGE_SIZE;
pub use checksum::{checksum, checksum_plain};

pub type Page = [u8; PAGE_SIZE];

pub const HEADER_SIZE: usize = size_of::<Header>();

const LAYOUT_VERSION: u16 = 4;
const KNOWN_FLAGS: u16 = 0x0007;

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Header {
    lsn_high: U32,
    lsn_low: U32,
    pub checksum: U16,
    pub flags: U16,
    /// Where the free space starts.
    pub lower: U16,
    /// Where the free space ends.
    pub upper: U16,
    /// Where the access method's own area starts.
    pub special: U16,
    pub size_and_version: U16,
    pub prune_xid: U32,
}

impl Header {
    /// The end of the last WAL record that changed the page.
    pub fn lsn(&self) -> Lsn {
        Lsn(u64::from(self.lsn_high.get()) << 32 | u64::from(self.lsn_low.get()))
    }

    pub fn set_lsn(&mut self, lsn: Lsn) {
        self.lsn_high.set((lsn.0 >> 32) as u32);
        self.lsn_low.set(lsn.0 as u32);
    }

    fn is_sane(&self) -> bool {
        let special = usize::from(self.special.get());
        self.flags.get() & !KNOWN_FLAGS == 0
            && self.lower <= self.upper
            && self.upper <= self.special
            && special <= PAGE_SIZE
            && special.is_multiple_of(8)
    }
}

#[inline]
pub fn header(page: &Page) -> &Header {
    Header::ref_from_bytes(&page[..HEADER_SIZE]).expect("the slice has the header's size")
}

#[inline]
pub fn header_mut(page: &mut Page) -> &mut Header {
    Header::mut_from_bytes(&mut page[..HEADER_SIZE]).expect("the slice has the header's size")
}

/// Whether the page was allocated but never initialised. Such a page has no LSN and no checksum.
#[inline]
pub fn is_new(page: &Page) -> bool {
    header(page).upper == 0
}

/// Makes `page` an empty page without a special area.
pub fn init(page: &mut Page) {
    page.fill(0);
    let header = header_mut(page);
    header.lower.set(HEADER_SIZE as u16);
    header.upper.set(PAGE_SIZE as u16);
    header.special.set(PAGE_SIZE as u16);
    header.size_and_version.set(PAGE_SIZE as u16 | LAYOUT_VERSION);
}

/// Whether a server without data checksums would accept the page: it is all zeros, or its header makes sense.
pub fn verify_header(page: &Page) -> bool {
    if is_new(page) { *page == [0; PAGE_SIZE] } else { header(page).is_sane() }
}

/// Whether a server with data checksums would accept the page. `block` counts from the start of the fork, not of
/// the file.
pub fn verify(page: &Page, block: u32) -> bool {
    verify_header(page) && (is_new(page) || header(page).checksum == checksum(page, block))
}

/// Stores the page's checksum in its header, unless the page is new.
pub fn set_checksum(page: &mut Page, block: u32) {
    if !is_new(page) {
        let sum = checksum(page, block);
        header_mut(page).checksum.set(sum);
    }
}
