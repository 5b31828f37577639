//! Deleting pages, in two steps: cutting a branch off its parent, then unlinking each page from its siblings.

use zerocopy::IntoBytes;

use super::posting::TID_REPURPOSED;
use super::{NO_SIBLING, Special};
use crate::page::Unsupported;
use crate::page::pass::{Pass, Redo};
use crate::page::reader::{U16, U32, U64, layouts};
use crate::page::tuple::{IndexTupleHeader, Tid};

layouts! {
    /// The leaf at the bottom of a branch that is being deleted.
    struct HalfDeadLeaf {
        left: U32,
        right: U32,
        /// The highest page of the branch that is still linked to its siblings.
        top_parent: U32,
    }

    struct MarkHalfDead { parent_item: U16, _pad: [u8; 2], _leaf_block: U32, leaf: HalfDeadLeaf }

    struct Unlink {
        left: U32,
        right: U32,
        level: U32,
        _pad: [u8; 4],
        /// The page can be reused once no transaction is this old.
        safe_xid: U64,
        leaf: HalfDeadLeaf,
    }
}

/// Block 0 is the leaf, and block 1 the parent of its branch.
pub(super) fn mark_half_dead(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    let mark: &MarkHalfDead = redo.main()?;
    redo.edit(1, |page| {
        // The right sibling takes over the key space: its downlink moves under the deleted branch's key.
        let item = mark.parent_item.get();
        let next = item.wrapping_add(1);
        let sibling = page.item_header::<IndexTupleHeader>(next)?.tid.block;
        page.item_header::<IndexTupleHeader>(item)?.tid.block = sibling;
        page.remove(next)
    })?;
    rewrite_leaf(redo, 0, &mark.leaf)
}

/// Block 0 is the page, blocks 1 and 2 are its siblings, and block 3 is the leaf if the page lies above it.
pub(super) fn unlink(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    let unlink: &Unlink = redo.main()?;
    if unlink.left != NO_SIBLING {
        redo.edit_special(1, |special: &mut Special| special.right = unlink.right)?;
    }
    let flags = Special::DELETED | Special::HAS_FULL_XID;
    let special = Special::new(unlink.left.get(), unlink.right.get(), unlink.level.get(), flags);
    redo.init(0, special, |page| page.set_contents(unlink.safe_xid))?;
    redo.edit_special(2, |special: &mut Special| special.left = unlink.left)?;
    if redo.has(3) {
        rewrite_leaf(redo, 3, &unlink.leaf)?;
    }
    Ok(())
}

/// A half-dead leaf holds only a high key without columns, which points to the top of its branch.
fn rewrite_leaf(redo: &mut Redo<impl Pass>, id: u8, leaf: &HalfDeadLeaf) -> Result<(), Unsupported> {
    let high_key = IndexTupleHeader {
        tid: Tid::new(leaf.top_parent.get(), 0),
        info: U16::new(size_of::<IndexTupleHeader>() as u16 | TID_REPURPOSED),
    };
    let special = Special::new(leaf.left.get(), leaf.right.get(), 0, Special::HALF_DEAD);
    redo.init(id, special, |page| page.push(high_key.as_bytes()))
}
