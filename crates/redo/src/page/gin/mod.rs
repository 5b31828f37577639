//! GIN indexes: a tree of entries, trees of heap TIDs for frequent entries, and a list of pending entries.

mod data;
mod pending;
mod segments;

use super::Unsupported;
use super::pass::{Pass, Redo};
use super::reader::{Bool, U16, U32, known_flags, layouts};
use super::tuple::{IndexTupleHeader, NO_BLOCK, SplitBlock, Tid, index_tuple};

const CREATE_DATA_TREE: u8 = 0x10;
const INSERT: u8 = 0x20;
const SPLIT: u8 = 0x30;
const VACUUM_ENTRY_PAGE: u8 = 0x40;
const DELETE_PAGE: u8 = 0x50;
const UPDATE_META: u8 = 0x60;
const INSERT_LIST_PAGE: u8 = 0x70;
const DELETE_LIST_PAGES: u8 = 0x80;
const VACUUM_DATA_LEAF: u8 = 0x90;

pub(super) const KINDS: &[u8] = &[
    CREATE_DATA_TREE,
    INSERT,
    SPLIT,
    VACUUM_ENTRY_PAGE,
    DELETE_PAGE,
    UPDATE_META,
    INSERT_LIST_PAGE,
    DELETE_LIST_PAGES,
    VACUUM_DATA_LEAF,
];

// Flags of inserts and splits.
const IS_DATA: u16 = 0x01;
const IS_LEAF: u16 = 0x02;
const IS_ROOT: u16 = 0x04;

layouts! {
    struct Special {
        right: U32,
        /// Downlinks on an inner data page, or heap rows on a page of the pending list.
        count: U16,
        flags: U16,
    }

    /// The halves of the child whose split an insert into an inner page completes.
    struct Children { _left: SplitBlock, right: SplitBlock }

    struct InsertEntry { item: U16, replaces: Bool, _pad: u8 }

    struct Split { _relation: [U32; 3], _links: [U32; 3], flags: U16, _pad: [u8; 2] }
}

impl Special {
    const DATA: u16 = 0x01;
    const LEAF: u16 = 0x02;
    const DELETED: u16 = 0x04;
    const META: u16 = 0x08;
    const LIST: u16 = 0x10;
    const LIST_HAS_WHOLE_ROWS: u16 = 0x20;
    const INCOMPLETE_SPLIT: u16 = 0x40;
    const COMPRESSED: u16 = 0x80;

    fn new(flags: u16) -> Self {
        Self { right: NO_BLOCK.into(), count: U16::ZERO, flags: flags.into() }
    }
}

pub(super) fn redo(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    match redo.kind() {
        INSERT => insert(redo),
        SPLIT => split(redo),
        VACUUM_ENTRY_PAGE => {
            redo.main::<()>()?;
            redo.image(0)
        }
        CREATE_DATA_TREE => data::create_tree(redo),
        VACUUM_DATA_LEAF => {
            redo.main::<()>()?;
            data::edit_leaf(redo)
        }
        DELETE_PAGE => data::delete_page(redo),
        UPDATE_META => pending::update_meta(redo),
        INSERT_LIST_PAGE => pending::insert_page(redo),
        DELETE_LIST_PAGES => pending::delete_pages(redo),
        _ => Err(Unsupported::Kind),
    }
}

/// Block 0 gains something. If it is an inner page, block 1 is the child that split.
fn insert(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    let (flags, mut rest) = redo.main_and_rest::<U16>()?;
    let flags = known_flags(flags.get(), IS_DATA | IS_LEAF)?;
    let right_child = if flags & IS_LEAF == 0 {
        finish_split(redo, 1)?;
        Some(rest.take::<Children>()?.right)
    } else {
        None
    };
    rest.finish()?;
    match right_child {
        _ if flags & IS_DATA == 0 => insert_entry(redo, right_child),
        Some(right_child) => data::insert_downlink(redo, right_child),
        None => data::edit_leaf(redo),
    }
}

fn insert_entry(redo: &mut Redo<impl Pass>, right_child: Option<SplitBlock>) -> Result<(), Unsupported> {
    redo.edit_with(
        0,
        |data| Ok((data.take::<InsertEntry>()?, index_tuple(data)?)),
        |page, (insert, tuple)| {
            let number = insert.item.get();
            // The child's old downlink passes to its right half, and the new one is for the left.
            if let Some(block) = right_child {
                page.item_header::<IndexTupleHeader>(number)?.tid = Tid { block, item: U16::ZERO };
            }
            if insert.replaces.get() {
                page.remove(number)?;
            }
            page.insert(number, tuple)
        },
    )
}

/// Blocks 0 and 1 are the halves and block 2 a new root. Block 3 is the child whose split caused this one.
fn split(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    let flags = known_flags(redo.main::<Split>()?.flags.get(), IS_DATA | IS_LEAF | IS_ROOT)?;
    if flags & IS_LEAF == 0 {
        finish_split(redo, 3)?;
    }
    let pages = if flags & IS_ROOT == 0 { 2 } else { 3 };
    (0..pages).try_for_each(|id| redo.image(id))
}

fn finish_split(redo: &mut Redo<impl Pass>, child: u8) -> Result<(), Unsupported> {
    redo.edit_special(child, |special: &mut Special| special.flags &= !Special::INCOMPLETE_SPLIT)
}
