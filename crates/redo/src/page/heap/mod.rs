//! The heap's two resource managers.

mod insert;
mod modify;
mod prune;
mod tuple;

use pgreel_wal::Major;

use super::pass::{Mode, Pass, Redo, Stamp, no_data};
use super::reader::{U32, U64, known_flags, layouts};
use super::slotted::Page;
use super::visibility::{self, BOTH_BITS};
use super::{Effect, PAGE_SIZE, Unsupported};

const INSERT: u8 = 0x00;
const DELETE: u8 = 0x10;
const UPDATE: u8 = 0x20;
const TRUNCATE: u8 = 0x30;
const HOT_UPDATE: u8 = 0x40;
const CONFIRM: u8 = 0x50;
const LOCK: u8 = 0x60;
const INPLACE: u8 = 0x70;
/// Added to a kind whose new tuples start a fresh page.
const INIT_PAGE: u8 = 0x80;
const INSERT_INIT: u8 = INSERT | INIT_PAGE;
const UPDATE_INIT: u8 = UPDATE | INIT_PAGE;

pub(super) const KINDS: &[u8] =
    &[INSERT, DELETE, UPDATE, TRUNCATE, HOT_UPDATE, CONFIRM, LOCK, INPLACE, INSERT_INIT, UPDATE_INIT];

const REWRITE: u8 = 0x00;
// From 17 on these three share one layout, and only tell who pruned.
const PRUNE: u8 = 0x10;
const VACUUM: u8 = 0x20;
const FREEZE: u8 = 0x30;
const VISIBLE: u8 = 0x40;
const MULTI_INSERT: u8 = 0x50;
const LOCK_UPDATED: u8 = 0x60;
const NEW_CID: u8 = 0x70;
const MULTI_INSERT_INIT: u8 = MULTI_INSERT | INIT_PAGE;

/// Whether `major` has this kind of record in the second resource manager.
pub(super) fn supports2(major: Major, kind: u8) -> bool {
    match kind {
        REWRITE | PRUNE | VACUUM | FREEZE | MULTI_INSERT | LOCK_UPDATED | NEW_CID | MULTI_INSERT_INIT => true,
        VISIBLE => !major.sets_visibility_with_changes(),
        _ => false,
    }
}

/// The most line pointers that a heap page may have.
const MAX_TUPLES: u16 = 291;

#[inline]
pub(super) fn redo(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    match redo.kind() {
        INSERT | INSERT_INIT => insert::insert(redo),
        UPDATE | UPDATE_INIT | HOT_UPDATE => insert::update(redo),
        DELETE => modify::delete(redo),
        LOCK => modify::lock(redo, modify::Version::Current),
        CONFIRM => modify::confirm(redo),
        INPLACE => modify::inplace(redo),
        TRUNCATE => truncate(redo),
        _ => Err(Unsupported::Kind),
    }
}

pub(super) fn redo2(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    match redo.kind() {
        PRUNE | VACUUM | FREEZE if redo.major.has_one_prune_layout() => prune::prune_and_freeze(redo),
        PRUNE => prune::prune(redo),
        VACUUM => prune::vacuum(redo),
        FREEZE if redo.major.shares_freeze_plans() => prune::freeze_by_plan(redo),
        FREEZE => prune::freeze_tuples(redo),
        VISIBLE if !redo.major.sets_visibility_with_changes() => visible(redo),
        MULTI_INSERT | MULTI_INSERT_INIT => insert::multi_insert(redo),
        LOCK_UPDATED => modify::lock(redo, modify::Version::Successor),
        // Only logical decoding reads this.
        NEW_CID => redo.main::<[u8; 34]>().map(drop),
        REWRITE => rewrite(redo),
        _ => Err(Unsupported::Kind),
    }
}

pub(super) fn free_space(page: &Page) -> Option<usize> {
    let bounds = page.bounds().ok().filter(|bounds| bounds.special == PAGE_SIZE)?;
    let has_pointer = page.item_count() < MAX_TUPLES
        || page.header.flags & Page::HAS_FREE_POINTERS != 0
            && page.pointers().iter().any(|pointer| !pointer.is_used());
    Some(if has_pointer { (bounds.upper - bounds.lower).saturating_sub(4) } else { 0 })
}

/// Clears visibility bits for the heap page that is block 0.
///
/// The record references the map page as block 1, or leaves it implied.
fn clear_visibility(redo: &mut Redo<impl Pass>, bits: u8) -> Result<(), Unsupported> {
    if redo.major.references_cleared_map_pages() && redo.has(1) {
        clear_on_map_page(redo, 1, &[redo.number(0)?], bits)
    } else {
        redo.clear_visibility(0, bits)
    }
}

fn clear_on_map_page(
    redo: &mut Redo<impl Pass>,
    id: u8,
    heap_blocks: &[u32],
    bits: u8,
) -> Result<(), Unsupported> {
    heap_blocks.iter().try_for_each(|&block| redo.check_map_covers(id, block))?;
    redo.block(id, Mode::Edit, no_data, |page, ()| {
        let mut changed = false;
        for &block in heap_blocks {
            changed |= visibility::clear(page.bytes_mut(), block, bits);
        }
        Ok(Stamp::when(changed))
    })
}

/// Sets visibility bits for the heap page that is block 0, on the map page that is block 1.
fn set_visibility(redo: &mut Redo<impl Pass>, bits: u8) -> Result<(), Unsupported> {
    let heap_block = redo.number(0)?;
    redo.check_map_covers(1, heap_block)?;
    redo.block(1, Mode::EditOrEmpty, no_data, |page, ()| {
        visibility::set(page.bytes_mut(), heap_block, bits);
        Ok(Stamp::Yes)
    })
}

/// Goes with [`set_visibility`]. A page on which all is visible has nothing to prune.
fn mark_all_visible(page: &mut Page) {
    page.set_flag(Page::ALL_VISIBLE, true);
    page.header.prune_xid.set(0);
}

layouts! {
    struct Visible { _conflict_horizon: U32, flags: u8 }

    struct Truncate { _database: U32, relations: U32, _flags: [u8; 4] }

    struct Rewrite { _file: [u8; 16], _offset: U64, mappings: U32, _pad: [u8; 4], _start_lsn: U64 }
}

/// Block 0 is the map page and block 1 the heap page.
fn visible(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    const CATALOG_RELATION: u8 = 0x04;
    let known = if redo.major.flags_catalog_relations() { BOTH_BITS | CATALOG_RELATION } else { BOTH_BITS };
    let bits = known_flags(redo.main::<Visible>()?.flags, known)? & BOTH_BITS;
    let heap_block = redo.number(1)?;
    redo.check_map_covers(0, heap_block)?;
    redo.block(1, Mode::Edit, no_data, |page, ()| {
        page.set_flag(Page::ALL_VISIBLE, true);
        Ok(Stamp::IfHintBitsLogged)
    })?;
    redo.block(0, Mode::EditOrEmpty, no_data, |page, ()| {
        Ok(Stamp::when(visibility::set(page.bytes_mut(), heap_block, bits)))
    })
}

/// Only logical decoding reads this. The files are replaced through storage and commit records.
fn truncate(redo: &Redo<impl Pass>) -> Result<(), Unsupported> {
    let (truncate, mut rest) = redo.main_and_rest::<Truncate>()?;
    rest.array::<U32>(truncate.relations.get() as usize)?;
    rest.finish()
}

/// Part of a file that maps the old places of a rewritten catalog's tuples to the new, for logical decoding.
fn rewrite(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    let (rewrite, mut rest) = redo.main_and_rest::<Rewrite>()?;
    rest.array::<[u8; 36]>(rewrite.mappings.get() as usize)?;
    rest.finish()?;
    redo.report(Effect::LogicalRewrite);
    Ok(())
}
