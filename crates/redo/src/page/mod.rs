//! What each WAL record does to the relation pages that it references.
//!
//! No redo routine of PostgreSQL reads one page to compute another, so each block of a record can be replayed
//! alone, on any thread. [`inspect`] says which blocks a record changes and [`apply`] changes one of them. Both
//! run the same routine, one for each kind of record, and so cannot disagree: see `pass`.
//!
//! A page comes out byte for byte as PostgreSQL's replay leaves it, including the stale bytes in its free space.
//! That is what lets the two be compared without masking anything.

mod brin;
mod btree;
mod error;
mod generic;
mod gin;
mod gist;
mod hash;
mod heap;
pub(crate) mod image;
mod pass;
mod reader;
mod sequence;
mod slotted;
mod spgist;
mod tuple;
pub mod visibility;

use pgreel_datadir::PAGE_SIZE;
use pgreel_wal::{Major, Record, RelFile, Rmgr};

pub use error::{PageError, Unsupported};
use pass::{Apply, Inspect, Pass, Redo};
use slotted::Page;

/// Something that replaying a record does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// [`apply`] must be called for the block reference `id`.
    Block { id: u8, action: Action },
    /// [`visibility::clear`] must be called on a map page that the record does not reference, even when the work
    /// on the heap block is skipped.
    ClearVisibility { rel: RelFile, heap_block: u32, bits: u8 },
    /// A file in `pg_logical/mappings` is written.
    LogicalRewrite,
}

/// How a record depends on the earlier contents of a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Not at all: earlier work on the page is moot, and the fork grows to hold it.
    Replace,
    /// The page must exist and be valid.
    Edit,
    /// Like `Edit`, but a missing or invalid page starts as zeros, and the fork grows to hold it.
    EditOrEmpty,
}

/// What redo must know about the cluster.
#[derive(Clone, Copy, Debug)]
pub struct Context {
    pub major: Major,
    /// Whether data checksums or `wal_log_hints` are on.
    pub hint_bits_logged: bool,
}

/// Checks a record's kind, flags, block references and lengths, and reports its effects in order.
///
/// Effects may be reported before an error is found. They must then not be carried out.
#[inline]
pub fn inspect(record: &Record, major: Major, effects: &mut impl FnMut(Effect)) -> Result<(), Unsupported> {
    Redo::with(record, major, Inspect(effects), |redo| {
        run(redo)?;
        redo.check_all_blocks_seen()
    })
}

/// Replays one block of a record that [`inspect`] accepted. Leaves the page's checksum to the caller.
///
/// After an error the page's contents are unspecified.
pub fn apply(
    record: &Record,
    block_id: u8,
    page: &mut [u8; PAGE_SIZE],
    context: &Context,
) -> Result<(), PageError> {
    let mut outcome = Err(Unsupported::Blocks.into());
    let pass = Apply { block_id, page: Page::new(page), context, outcome: &mut outcome };
    Redo::with(record, context.major, pass, run)?;
    outcome
}

#[inline]
fn run(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    match redo.rmgr() {
        Rmgr::HEAP => heap::redo(redo),
        Rmgr::BTREE => btree::redo(redo),
        Rmgr::HEAP2 => heap::redo2(redo),
        Rmgr::XLOG => image::redo(redo),
        Rmgr::HASH => hash::redo(redo),
        Rmgr::GIN => gin::redo(redo),
        Rmgr::GIST => gist::redo(redo),
        Rmgr::SPGIST => spgist::redo(redo),
        Rmgr::BRIN => brin::redo(redo),
        Rmgr::SEQUENCE => sequence::redo(redo),
        Rmgr::GENERIC => generic::redo(redo),
        _ => Err(Unsupported::Kind),
    }
}

/// Whether this module replays records of a kind: the high four bits of `xl_info`, in place.
pub(crate) fn supports(major: Major, rmgr: Rmgr, kind: u8) -> bool {
    let kinds = match rmgr {
        Rmgr::HEAP => heap::KINDS,
        Rmgr::BTREE => btree::KINDS,
        Rmgr::HEAP2 => return heap::supports2(major, kind),
        Rmgr::XLOG => image::KINDS,
        Rmgr::HASH => hash::KINDS,
        Rmgr::GIN => gin::KINDS,
        Rmgr::GIST => gist::KINDS,
        Rmgr::SPGIST => spgist::KINDS,
        Rmgr::BRIN => brin::KINDS,
        Rmgr::SEQUENCE => sequence::KINDS,
        Rmgr::GENERIC => generic::KINDS,
        _ => &[],
    };
    kinds.contains(&kind)
}

/// The room for one more tuple on a heap page, as the free-space map records it. `None` for any other page of a
/// main fork: those are new, or have a special area.
pub(crate) fn heap_free_space(page: &[u8; PAGE_SIZE]) -> Option<usize> {
    heap::free_space(zerocopy::transmute_ref!(page))
}
