//! The five steps of which an insertion is made.

use super::Special;
use super::tuple::{Mover, Parent, Stub, add, inner_tuple, leaf_tuple, link, replace, retire};
use crate::page::Unsupported;
use crate::page::pass::{Pass, Redo, no_data};
use crate::page::reader::{Bool, U16, layouts};
use crate::page::slotted::Page;
use crate::page::tuple::Tid;

layouts! {
    struct AddLeaf { new_page: Bool, stores_nulls: Bool, item: U16, chain_head: U16, parent: Parent }

    struct MoveLeaves {
        moved: U16,
        new_page: Bool,
        /// The chain was one dead tuple, so only the new tuple arrives.
        replaces_dead: Bool,
        stores_nulls: Bool,
        _pad: u8,
        parent: Parent,
        _pad2: [u8; 2],
        mover: Mover,
    }

    struct AddNode {
        old_item: U16,
        new_item: U16,
        new_page: Bool,
        /// The id of the block that holds the parent.
        parent_id: u8,
        parent: Parent,
        _pad: [u8; 2],
        mover: Mover,
    }

    struct SplitTuple { prefix_item: U16, postfix_item: U16, new_page: Bool, same_page: Bool }

    struct PickSplit {
        splits_root: Bool,
        _pad: u8,
        deleted: U16,
        inserted: U16,
        new_source: Bool,
        new_destination: Bool,
        inner_item: U16,
        new_inner: Bool,
        stores_nulls: Bool,
        inner_page_has_parent: Bool,
        _pad2: u8,
        parent: Parent,
        _pad3: [u8; 2],
        mover: Mover,
    }
}

/// Block 0 gains a leaf tuple. If that starts a chain, block 1 holds the parent.
pub(super) fn add_leaf(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    let (main, mut rest) = redo.main_and_rest::<AddLeaf>()?;
    let tuple = leaf_tuple(&mut rest)?;
    rest.finish()?;
    let fresh = Special::fresh(main.new_page, Special::LEAF, main.stores_nulls.get());
    redo.init_or_edit(0, fresh, no_data, |page, ()| {
        if main.item == main.chain_head {
            return replace(page, main.item, tuple);
        }
        add(page, main.item, tuple)?;
        if main.chain_head == 0 { Ok(()) } else { link(page, main.chain_head, main.item) }
    })?;
    if main.parent.item != 0 {
        let target = Tid::new(redo.number(0)?, main.item.get());
        redo.edit(1, |page| main.parent.point_at(page, target))?;
    }
    Ok(())
}

/// A chain moves from block 0 to block 1, and gains a new head. Block 2 holds the parent.
pub(super) fn move_leaves(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    let (main, mut rest) = redo.main_and_rest::<MoveLeaves>()?;
    let count = if main.replaces_dead.get() { 1 } else { usize::from(main.moved) + 1 };
    let old_items = rest.array(main.moved)?;
    let new_items: &[U16] = rest.array(count)?;
    let mut tuples = rest.repeated(count, leaf_tuple)?;
    rest.finish()?;
    let head = Tid::new(redo.number(1)?, new_items[count - 1].get());
    let fresh = Special::fresh(main.new_page, Special::LEAF, main.stores_nulls.get());
    redo.init_or_edit(1, fresh, no_data, |page, ()| {
        new_items.iter().try_for_each(|&item| add(page, item, leaf_tuple(&mut tuples)?))
    })?;
    redo.edit(0, |page| retire(page, old_items, main.mover.redirect(head), Stub::PLACEHOLDER))?;
    redo.edit(2, |page| main.parent.point_at(page, head))
}

/// An inner tuple on block 0 grows. If it no longer fits it moves to block 1, and its parent must follow.
pub(super) fn add_node(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    let (main, mut rest) = redo.main_and_rest::<AddNode>()?;
    let tuple = inner_tuple(&mut rest)?;
    rest.finish()?;
    if !redo.has(1) {
        return redo.edit(0, |page| replace(page, main.old_item, tuple));
    }
    let target = Tid::new(redo.number(1)?, main.new_item.get());
    let follow =
        |page: &mut Page, id| if id == main.parent_id { main.parent.point_at(page, target) } else { Ok(()) };
    redo.init_or_edit(1, Special::fresh(main.new_page, Special::INNER, false), no_data, |page, ()| {
        add(page, main.new_item, tuple)?;
        follow(page, 1)
    })?;
    redo.edit(0, |page| {
        retire(page, &[main.old_item], main.mover.redirect(target), Stub::PLACEHOLDER)?;
        follow(page, 0)
    })?;
    match main.parent_id {
        0 | 1 => Ok(()),
        2 => redo.edit(2, |page| follow(page, 2)),
        _ => Err(Unsupported::Blocks),
    }
}

/// An inner tuple on block 0 becomes two levels. The lower one may go to block 1.
pub(super) fn split_tuple(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    let (main, mut rest) = redo.main_and_rest::<SplitTuple>()?;
    let (prefix, postfix) = (inner_tuple(&mut rest)?, inner_tuple(&mut rest)?);
    rest.finish()?;
    if !main.same_page.get() {
        let fresh = Special::fresh(main.new_page, Special::INNER, false);
        redo.init_or_edit(1, fresh, no_data, |page, ()| add(page, main.postfix_item, postfix))?;
    }
    redo.edit(0, |page| {
        replace(page, main.prefix_item, prefix)?;
        if main.same_page.get() { add(page, main.postfix_item, postfix) } else { Ok(()) }
    })
}

/// A chain on block 0 is divided into chains there and on block 1, under a new inner tuple on block 2. Block 3
/// holds the parent, unless block 2 does. When the root splits it becomes block 2, and there is no block 0.
pub(super) fn pick_split(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    let (main, mut rest) = redo.main_and_rest::<PickSplit>()?;
    let old_items = rest.array(main.deleted)?;
    let new_items: &[U16] = rest.array(main.inserted)?;
    let moves: &[Bool] = rest.array(main.inserted)?;
    let inner = inner_tuple(&mut rest)?;
    let leaves = rest.repeated(main.inserted, leaf_tuple)?;
    rest.finish()?;

    let target = Tid::new(redo.number(2)?, main.inner_item.get());
    let fresh = |is_new, flags| Special::fresh(is_new, flags, main.stores_nulls.get());
    let add_leaves = |page: &mut Page, is_destination| {
        let mut leaves = leaves;
        new_items.iter().zip(moves).try_for_each(|(&item, moves)| {
            let tuple = leaf_tuple(&mut leaves)?;
            if moves.get() == is_destination { add(page, item, tuple) } else { Ok(()) }
        })
    };
    if !main.splits_root.get() {
        redo.init_or_edit(0, fresh(main.new_source, Special::LEAF), no_data, |page, ()| {
            if !main.new_source.get() {
                retire(page, old_items, main.mover.redirect(target), Stub::PLACEHOLDER)?;
            }
            add_leaves(page, false)
        })?;
    }
    if redo.has(1) {
        redo.init_or_edit(1, fresh(main.new_destination, Special::LEAF), no_data, |page, ()| {
            add_leaves(page, true)
        })?;
    }
    redo.init_or_edit(2, fresh(main.new_inner, Special::INNER), no_data, |page, ()| {
        add(page, main.inner_item, inner)?;
        if main.inner_page_has_parent.get() { main.parent.point_at(page, target) } else { Ok(()) }
    })?;
    if redo.has(3) {
        redo.edit(3, |page| main.parent.point_at(page, target))?;
    }
    Ok(())
}
