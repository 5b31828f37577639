//! GiST indexes.

use super::Unsupported;
use super::pass::{Pass, Redo};
use super::reader::{Bool, U16, U32, U64, layouts};
use super::tuple::{IndexTuples, NO_BLOCK};

const UPDATE: u8 = 0x00;
const DELETE: u8 = 0x10;
const REUSE_PAGE: u8 = 0x20;
const SPLIT: u8 = 0x30;
const DELETE_PAGE: u8 = 0x60;

/// The kind that only assigns an LSN is absent: it is written under `wal_level = minimal` alone.
pub(super) const KINDS: &[u8] = &[UPDATE, DELETE, REUSE_PAGE, SPLIT, DELETE_PAGE];

const ROOT_BLOCK: u32 = 0;

layouts! {
    /// An LSN as pages store it: two halves, the high one first.
    struct PageLsn { high: U32, low: U32 }

    struct Special {
        /// When the parent learned of the page's last split.
        split_lsn: PageLsn,
        right: U32,
        flags: U16,
        page_id: U16,
    }

    struct Update { deleted: U16, inserted: U16 }

    struct Delete { _conflict_horizon: U32, deleted: U16 }

    struct Split {
        old_right: U32,
        _pad: [u8; 4],
        old_split_lsn: U64,
        is_leaf: Bool,
        _pad2: u8,
        pages: U16,
        mark_follow_right: Bool,
        _pad3: [u8; 3],
    }

    struct DeletePage { safe_xid: U64, downlink: U16 }
}

impl PageLsn {
    fn new(lsn: u64) -> Self {
        Self { high: U32::new((lsn >> 32) as u32), low: U32::new(lsn as u32) }
    }
}

impl Special {
    const LEAF: u16 = 0x01;
    const DELETED: u16 = 0x02;
    /// The parent does not link to the right sibling yet.
    const FOLLOW_RIGHT: u16 = 0x08;
    const HAS_GARBAGE: u16 = 0x10;

    const PAGE_ID: U16 = U16::new(0xFF81);
}

pub(super) fn redo(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    match redo.kind() {
        UPDATE => update(redo),
        DELETE => delete(redo),
        SPLIT => split(redo),
        DELETE_PAGE => {
            let delete: &DeletePage = redo.main()?;
            redo.edit(0, |page| {
                page.special::<Special>()?.flags |= Special::DELETED;
                page.set_contents(delete.safe_xid)
            })?;
            redo.edit(1, |page| page.remove(delete.downlink.get()))
        }
        // Only queries on a standby need this.
        REUSE_PAGE => redo.skip_catalog_flag(redo.main_and_rest::<[u8; 24]>()?.1, 1)?.finish(),
        _ => Err(Unsupported::Kind),
    }
}

/// Block 0 loses and gains tuples. Block 1 is the child whose split that completes, if any.
fn update(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    let update: &Update = redo.main()?;
    redo.edit_with(
        0,
        |data| Ok((data.array::<U16>(update.deleted)?, IndexTuples::take(data, update.inserted.into())?)),
        |page, (deleted, mut inserted)| {
            if let ([number], 1) = (deleted, inserted.len()) {
                return inserted.try_for_each(|tuple| page.overwrite(number.get(), tuple));
            }
            page.remove_many(deleted)?;
            inserted.try_for_each(|tuple| page.push(tuple))
        },
    )?;
    finish_split(redo, 1)
}

/// An insert found dead tuples in its way.
fn delete(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    let (delete, rest) = redo.main_and_rest::<Delete>()?;
    let mut rest = redo.skip_catalog_flag(rest, 2)?;
    let deleted = rest.array(delete.deleted)?;
    rest.finish()?;
    redo.edit(0, |page| {
        page.special::<Special>()?.flags &= !Special::HAS_GARBAGE;
        page.remove_many(deleted)
    })
}

/// Blocks from 1 on are the resulting pages from left to right, led by the new root if the root split. Block 0 is
/// the child whose split that completes, if any.
fn split(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    let split: &Split = redo.main()?;
    let last = u8::try_from(split.pages.get()).map_err(|_| Unsupported::Blocks)?;
    let splits_root = redo.number(1)? == ROOT_BLOCK;
    for id in 1..=last {
        let leaf = if split.is_leaf.get() { Special::LEAF } else { 0 };
        let (right, flags) = if splits_root && id == 1 {
            (NO_BLOCK, 0)
        } else if id == last {
            (split.old_right.get(), leaf)
        } else if split.mark_follow_right.get() && !splits_root {
            (redo.number(id + 1)?, leaf | Special::FOLLOW_RIGHT)
        } else {
            (redo.number(id + 1)?, leaf)
        };
        let split_lsn = PageLsn::new(split.old_split_lsn.get());
        redo.init_with(
            id,
            Special { split_lsn, right: right.into(), flags: flags.into(), page_id: Special::PAGE_ID },
            |data| {
                let count = data.u32()?;
                IndexTuples::take(data, count as usize)
            },
            |page, mut tuples| tuples.try_for_each(|tuple| page.push(tuple)),
        )?;
    }
    finish_split(redo, 0)
}

/// The new value is this record's LSN, which the primary could not know when it took an image.
fn finish_split(redo: &mut Redo<impl Pass>, child: u8) -> Result<(), Unsupported> {
    if !redo.has(child) {
        return Ok(());
    }
    let lsn = PageLsn::new(redo.end().0);
    redo.edit_special_even_image(child, |special: &mut Special| {
        special.split_lsn = lsn;
        special.flags &= !Special::FOLLOW_RIGHT;
    })
}
