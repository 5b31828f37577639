//! The header of a heap tuple, and the changes that several kinds of record make to it.

use zerocopy::FromBytes;

use crate::page::reader::{U16, U32, known_flags, layouts};
use crate::page::slotted::Page;
use crate::page::tuple::Tid;
use crate::page::{PageError, Unsupported};

// Bits of `infomask`.
const XMAX_KEY_SHARE_LOCK: u16 = 0x0010;
const COMBO_COMMAND: u16 = 0x0020;
const XMAX_EXCLUSIVE_LOCK: u16 = 0x0040;
const XMAX_LOCK_ONLY: u16 = 0x0080;
const XMIN_FROZEN: u16 = 0x0300;
const XMAX_COMMITTED: u16 = 0x0400;
const XMAX_INVALID: u16 = 0x0800;
const XMAX_IS_MULTI: u16 = 0x1000;
const MOVED: u16 = 0xC000;

// Bits of `infomask2`.
const KEYS_UPDATED: u16 = 0x2000;
const HOT_UPDATED: u16 = 0x4000;

pub(super) const TUPLE_HEADER_SIZE: usize = size_of::<TupleHeader>();

layouts! {
    pub(super) struct TupleHeader {
        pub xmin: U32,
        pub xmax: U32,
        /// A command id or, on a tuple moved by a VACUUM FULL before 9.0, that vacuum's xid.
        pub command: U32,
        /// The tuple's successor, or itself.
        pub next: Tid,
        pub infomask2: U16,
        pub infomask: U16,
        /// Where the columns start, after the null bitmap.
        pub data_offset: u8,
    }

    /// The part of a new tuple's header that WAL carries.
    pub(super) struct LoggedHeader { infomask2: U16, infomask: U16, pub data_offset: u8 }
}

impl LoggedHeader {
    #[inline]
    pub(super) fn is_frozen(&self) -> bool {
        self.infomask.get() & XMIN_FROZEN == XMIN_FROZEN
    }
}

/// What a tuple's `xmax` means, converted from WAL's compact form.
#[derive(Clone, Copy)]
pub(super) struct XmaxBits(u8);

impl XmaxBits {
    #[inline]
    pub(super) fn new(logged: u8) -> Result<Self, Unsupported> {
        known_flags(logged, 0x1F).map(Self)
    }

    fn pick(self, logged: u8, bit: u16) -> u16 {
        if self.0 & logged != 0 { bit } else { 0 }
    }

    fn infomask(self) -> u16 {
        self.pick(0x01, XMAX_IS_MULTI)
            | self.pick(0x02, XMAX_LOCK_ONLY)
            | self.pick(0x04, XMAX_EXCLUSIVE_LOCK)
            | self.pick(0x08, XMAX_KEY_SHARE_LOCK)
    }

    fn infomask2(self) -> u16 {
        self.pick(0x10, KEYS_UPDATED)
    }
}

/// What makes the header of a new tuple.
#[derive(Clone, Copy)]
pub(super) struct NewHeader<'a> {
    pub logged: &'a LoggedHeader,
    pub xmin: u32,
    pub xmax: u32,
    pub block: u32,
    pub item: u16,
}

impl NewHeader<'_> {
    /// Writes the header at the start of a tuple, and returns the rest.
    #[inline]
    pub(super) fn write(self, tuple: &mut [u8]) -> Result<&mut [u8], PageError> {
        let (header, body) = TupleHeader::mut_from_prefix(tuple).map_err(|_| PageError::Item(self.item))?;
        // Field by field: copying a whole header that was just put together stalls the processor.
        header.xmin.set(self.xmin);
        header.xmax.set(self.xmax);
        header.command.set(0);
        header.next = Tid::new(self.block, self.item);
        header.infomask2 = self.logged.infomask2;
        header.infomask = self.logged.infomask & !COMBO_COMMAND;
        header.data_offset = self.logged.data_offset;
        Ok(body)
    }
}

impl TupleHeader {
    /// The header of an item that must be a tuple, not a redirection or a stub.
    #[inline]
    pub(super) fn on(page: &mut Page, number: u16) -> Result<&mut Self, PageError> {
        if !page.pointer(number)?.is_normal() {
            return Err(PageError::Item(number));
        }
        page.item_header(number)
    }

    #[inline]
    pub(super) fn set_xmax_bits(&mut self, bits: XmaxBits) {
        const LOCKS: u16 = XMAX_KEY_SHARE_LOCK | XMAX_EXCLUSIVE_LOCK | XMAX_LOCK_ONLY;
        const STALE: u16 = LOCKS | XMAX_COMMITTED | XMAX_INVALID | XMAX_IS_MULTI | MOVED;
        self.infomask = self.infomask & !STALE | bits.infomask();
        self.infomask2 = self.infomask2 & !KEYS_UPDATED | bits.infomask2();
    }

    /// Command ids are not logged: they mean nothing once their transaction is over.
    #[inline]
    pub(super) fn reset_command(&mut self) {
        self.command = U32::ZERO;
        self.infomask &= !COMBO_COMMAND;
    }

    #[inline]
    pub(super) fn set_hot_updated(&mut self, hot: bool) {
        self.infomask2 = self.infomask2 & !HOT_UPDATED | if hot { HOT_UPDATED } else { 0 };
    }

    pub(super) fn is_only_locked(&self) -> bool {
        let mask = self.infomask.get();
        mask & XMAX_LOCK_ONLY != 0
            || mask & (XMAX_IS_MULTI | XMAX_KEY_SHARE_LOCK | XMAX_EXCLUSIVE_LOCK) == XMAX_EXCLUSIVE_LOCK
    }
}

/// Notes that the page will have something to prune once `xid` is old enough, unless an older xid is noted.
#[inline]
pub(super) fn mark_prunable(page: &mut Page, xid: u32) {
    const FIRST_NORMAL_XID: u32 = 3;
    let noted = page.header.prune_xid.get();
    let wraps = xid >= FIRST_NORMAL_XID && noted >= FIRST_NORMAL_XID;
    let is_older = if wraps { (xid.wrapping_sub(noted) as i32) < 0 } else { xid < noted };
    if noted == 0 || is_older {
        page.header.prune_xid.set(xid);
    }
}
