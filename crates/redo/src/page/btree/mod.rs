//! B-tree indexes.

mod posting;
mod split;
mod unlink;

use super::pass::{Pass, Redo};
use super::reader::{Bool, F64, Reader, U16, U32, layouts};
use super::slotted::Page;
use super::tuple::{IndexTupleHeader, index_tuple};
use super::{PageError, Unsupported};

const INSERT_LEAF: u8 = 0x00;
const INSERT_UPPER: u8 = 0x10;
const INSERT_META: u8 = 0x20;
const SPLIT_LEFT: u8 = 0x30;
const SPLIT_RIGHT: u8 = 0x40;
const INSERT_POSTING: u8 = 0x50;
const DEDUPLICATE: u8 = 0x60;
const DELETE: u8 = 0x70;
const UNLINK_PAGE: u8 = 0x80;
const UNLINK_PAGE_META: u8 = 0x90;
const NEW_ROOT: u8 = 0xA0;
const MARK_HALF_DEAD: u8 = 0xB0;
const VACUUM: u8 = 0xC0;
const REUSE_PAGE: u8 = 0xD0;
const META_CLEANUP: u8 = 0xE0;

pub(super) const KINDS: &[u8] = &[
    INSERT_LEAF,
    INSERT_UPPER,
    INSERT_META,
    SPLIT_LEFT,
    SPLIT_RIGHT,
    INSERT_POSTING,
    DEDUPLICATE,
    DELETE,
    UNLINK_PAGE,
    UNLINK_PAGE_META,
    NEW_ROOT,
    MARK_HALF_DEAD,
    VACUUM,
    REUSE_PAGE,
    META_CLEANUP,
];

/// The link to a sibling that does not exist. Block 0 is the metapage, so it can be no one's sibling.
const NO_SIBLING: u32 = 0;

layouts! {
    struct Special { left: U32, right: U32, level: U32, flags: U16, vacuum_cycle: U16 }

    /// The version, the root and the fast root with their levels, and the count of deleted pages.
    struct Tree { _fields: [U32; 6] }

    struct LoggedMeta { tree: Tree, all_equal_image: Bool, _pad: [u8; 3] }

    struct Meta {
        magic: U32,
        tree: Tree,
        _pad: [u8; 4],
        obsolete_tuple_count: F64,
        all_equal_image: Bool,
        _pad2: [u8; 7],
    }

    /// How many items go, and how many posting lists shrink.
    struct Removal { deleted: U16, updated: U16 }
}

impl Special {
    const LEAF: u16 = 0x001;
    const ROOT: u16 = 0x002;
    const DELETED: u16 = 0x004;
    const META: u16 = 0x008;
    const HALF_DEAD: u16 = 0x010;
    const HAS_GARBAGE: u16 = 0x040;
    const INCOMPLETE_SPLIT: u16 = 0x080;
    const HAS_FULL_XID: u16 = 0x100;

    /// Adds the leaf flag to a tree page of level 0.
    fn new(left: u32, right: u32, level: u32, flags: u16) -> Self {
        let flags = if level == 0 && flags != Self::META { flags | Self::LEAF } else { flags };
        Self {
            left: left.into(),
            right: right.into(),
            level: level.into(),
            flags: flags.into(),
            vacuum_cycle: U16::ZERO,
        }
    }

    /// Item 1 is the high key, except on the rightmost page of a level.
    fn first_data_item(&self) -> u16 {
        if self.right == NO_SIBLING { 1 } else { 2 }
    }
}

#[inline]
pub(super) fn redo(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    match redo.kind() {
        INSERT_LEAF => insert(redo),
        _ => redo_rare(redo),
    }
}

fn redo_rare(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    match redo.kind() {
        INSERT_UPPER => {
            finish_split(redo, 1)?;
            insert(redo)
        }
        INSERT_META => {
            finish_split(redo, 1)?;
            insert(redo)?;
            rewrite_meta(redo, 2)
        }
        INSERT_POSTING => insert_into_posting(redo),
        SPLIT_LEFT | SPLIT_RIGHT => split::split(redo),
        NEW_ROOT => split::new_root(redo),
        DEDUPLICATE => posting::deduplicate(redo),
        VACUUM => {
            let removal = redo.main()?;
            remove(redo, removal, redo.major.clears_vacuum_cycle())
        }
        DELETE => {
            let (_conflict_horizon, mut rest) = redo.main_and_rest::<U32>()?;
            let removal = rest.take()?;
            redo.skip_catalog_flag(rest, 1)?.finish()?;
            remove(redo, removal, false)
        }
        MARK_HALF_DEAD => unlink::mark_half_dead(redo),
        UNLINK_PAGE => unlink::unlink(redo),
        UNLINK_PAGE_META => {
            unlink::unlink(redo)?;
            rewrite_meta(redo, 4)
        }
        META_CLEANUP => {
            redo.main::<()>()?;
            rewrite_meta(redo, 0)
        }
        // Only queries on a standby need this.
        REUSE_PAGE => redo.skip_catalog_flag(redo.main_and_rest::<[u8; 24]>()?.1, 1)?.finish(),
        _ => Err(Unsupported::Kind),
    }
}

#[inline]
fn insert(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    let number = redo.main::<U16>()?.get();
    redo.edit_with(0, index_tuple, |page, tuple| page.insert(number, tuple))
}

/// Inserts a tuple whose heap TID falls inside the posting list of the item before it.
fn insert_into_posting(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    let number = redo.main::<U16>()?.get();
    redo.edit_with(
        0,
        |data| Ok((data.u16()?, index_tuple(data)?)),
        |page, (position, tuple)| {
            let tid = IndexTupleHeader::of(tuple)?.tid;
            let displaced = posting::displace(page, number.wrapping_sub(1), position, tid)?;
            page.insert(number, tuple)?;
            page.item_header::<IndexTupleHeader>(number)?.tid = displaced;
            Ok(())
        },
    )
}

fn remove(redo: &mut Redo<impl Pass>, removal: &Removal, ends_vacuum_cycle: bool) -> Result<(), Unsupported> {
    fn positions<'a>(data: &mut Reader<'a>) -> Result<&'a [U16], Unsupported> {
        let count = data.u16()?;
        data.array(count)
    }

    redo.edit_with(
        0,
        |data| {
            let deleted = data.array(removal.deleted)?;
            Ok((deleted, data.array::<U16>(removal.updated)?, data.repeated(removal.updated, positions)?))
        },
        |page, (deleted, updated, mut updates)| {
            for number in updated {
                posting::shrink(page, number.get(), positions(&mut updates)?)?;
            }
            page.remove_many(deleted)?;
            let special: &mut Special = page.special()?;
            special.flags &= !Special::HAS_GARBAGE;
            if ends_vacuum_cycle {
                special.vacuum_cycle = U16::ZERO;
            }
            Ok(())
        },
    )
}

/// The parent now links to the right half of a child that split.
fn finish_split(redo: &mut Redo<impl Pass>, child: u8) -> Result<(), Unsupported> {
    redo.edit_special(child, |special: &mut Special| special.flags &= !Special::INCOMPLETE_SPLIT)
}

fn rewrite_meta(redo: &mut Redo<impl Pass>, id: u8) -> Result<(), Unsupported> {
    fn fill(page: &mut Page, logged: &LoggedMeta) -> Result<(), PageError> {
        page.set_contents(Meta {
            magic: 0x0005_3162.into(),
            tree: logged.tree,
            _pad: [0; 4],
            obsolete_tuple_count: F64::new(-1.0),
            all_equal_image: logged.all_equal_image,
            _pad2: [0; 7],
        })
    }

    redo.init_with(id, Special::new(NO_SIBLING, NO_SIBLING, 0, Special::META), Reader::take, fill)
}
