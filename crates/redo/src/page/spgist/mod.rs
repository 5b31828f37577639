//! SP-GiST indexes: inner tuples whose nodes point to other inner tuples, or to chains of leaf tuples.
//!
//! Tuples are found by their item numbers, so one that goes leaves a stub in its place. These records keep
//! everything in their main data.

mod insert;
mod tuple;
mod vacuum;

use super::Unsupported;
use super::pass::{Pass, Redo};
use super::reader::{Bool, U16, layouts};

const ADD_LEAF: u8 = 0x10;
const MOVE_LEAVES: u8 = 0x20;
const ADD_NODE: u8 = 0x30;
const SPLIT_TUPLE: u8 = 0x40;
const PICK_SPLIT: u8 = 0x50;
const VACUUM_LEAF: u8 = 0x60;
const VACUUM_ROOT: u8 = 0x70;
const VACUUM_REDIRECTS: u8 = 0x80;

pub(super) const KINDS: &[u8] =
    &[ADD_LEAF, MOVE_LEAVES, ADD_NODE, SPLIT_TUPLE, PICK_SPLIT, VACUUM_LEAF, VACUUM_ROOT, VACUUM_REDIRECTS];

layouts! {
    struct Special { flags: U16, redirects: U16, placeholders: U16, page_id: U16 }
}

impl Special {
    const INNER: u16 = 0x00;
    const LEAF: u16 = 0x04;
    const NULLS: u16 = 0x08;

    /// The special area of a fresh page, if the record starts one.
    fn fresh(is_new: Bool, flags: u16, stores_nulls: bool) -> Option<Self> {
        let flags = U16::new(if stores_nulls { flags | Self::NULLS } else { flags });
        let page_id = U16::new(0xFF82);
        is_new.get().then_some(Self { flags, redirects: U16::ZERO, placeholders: U16::ZERO, page_id })
    }

    /// Adjusts the counts of stubs.
    fn count(&mut self, redirects: i16, placeholders: i16) {
        self.redirects.set(self.redirects.get().wrapping_add_signed(redirects));
        self.placeholders.set(self.placeholders.get().wrapping_add_signed(placeholders));
    }
}

pub(super) fn redo(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    match redo.kind() {
        ADD_LEAF => insert::add_leaf(redo),
        MOVE_LEAVES => insert::move_leaves(redo),
        ADD_NODE => insert::add_node(redo),
        SPLIT_TUPLE => insert::split_tuple(redo),
        PICK_SPLIT => insert::pick_split(redo),
        VACUUM_LEAF => vacuum::leaf(redo),
        VACUUM_ROOT => vacuum::root(redo),
        VACUUM_REDIRECTS => vacuum::redirects(redo),
        _ => Err(Unsupported::Kind),
    }
}
