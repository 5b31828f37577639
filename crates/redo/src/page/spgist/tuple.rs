//! Leaf tuples, inner tuples and stubs. The two lowest bits of each say whether it is live or which stub it is.

use zerocopy::IntoBytes;

use super::Special;
use crate::page::reader::{Bool, Reader, U16, U32, layouts};
use crate::page::slotted::Page;
use crate::page::tuple::{IndexTupleHeader, Tid};
use crate::page::{PageError, Unsupported};

const STATE_BITS: u32 = 2;
const STATE_MASK: u32 = 3;
const REDIRECT: u32 = 1;
const DEAD: u32 = 2;
const PLACEHOLDER: u32 = 3;

layouts! {
    struct LeafHeader {
        state_and_size: U32,
        /// The low 14 bits are the number of the next item in the chain.
        info: U16,
        tid: Tid,
    }

    /// Followed by a prefix, then by the nodes, which are index tuples.
    struct InnerHeader { state_and_node_count: U16, prefix_size: U16, size: U16, _pad: [u8; 2] }

    /// Stands where a tuple was.
    pub(super) struct Stub { header: LeafHeader, xid: U32 }

    /// Who moved tuples.
    pub(super) struct Mover { xid: U32, is_building: Bool, _pad: [u8; 3] }

    /// A node of an inner tuple.
    pub(super) struct Parent { pub item: U16, node: U16 }
}

impl Stub {
    /// Heads a chain whose tuples are all gone.
    pub(super) const DEAD: Self = Self::new(DEAD, Tid::INVALID, U32::ZERO);
    /// Keeps later items at their numbers.
    pub(super) const PLACEHOLDER: Self = Self::new(PLACEHOLDER, Tid::INVALID, U32::ZERO);

    const fn new(state: u32, tid: Tid, xid: U32) -> Self {
        let state_and_size = U32::new((size_of::<Self>() as u32) << STATE_BITS | state);
        Self { header: LeafHeader { state_and_size, info: U16::ZERO, tid }, xid }
    }

    fn state(&self) -> u32 {
        self.header.state_and_size.get() & STATE_MASK
    }

    /// Turns a redirection that no scan can need any more into a placeholder.
    pub(super) fn expire(&mut self) {
        self.header.state_and_size |= PLACEHOLDER;
        self.header.tid = Tid::INVALID;
    }
}

impl Mover {
    /// The stub that sends running scans after moved tuples. An index that is being built has no scans.
    pub(super) fn redirect(&self, target: Tid) -> Stub {
        if self.is_building.get() { Stub::PLACEHOLDER } else { Stub::new(REDIRECT, target, self.xid) }
    }
}

impl Parent {
    pub(super) fn point_at(&self, page: &mut Page, target: Tid) -> Result<(), PageError> {
        let number = self.item.get();
        let header: InnerHeader = *page.item_header(number)?;
        if self.node.get() >= header.state_and_node_count.get() >> 3 {
            return Err(PageError::Item(number));
        }
        let tuple = page.item_mut(number)?;
        let mut offset = size_of::<InnerHeader>() + usize::from(header.prefix_size);
        for _ in 0..self.node.get() {
            offset += IndexTupleHeader::of(tuple.get(offset..).ok_or(PageError::Item(number))?)?.size();
        }
        IndexTupleHeader::of_mut(tuple.get_mut(offset..).ok_or(PageError::Item(number))?)?.tid = target;
        Ok(())
    }
}

pub(super) fn leaf_tuple<'a>(data: &mut Reader<'a>) -> Result<&'a [u8], Unsupported> {
    let size = (data.peek::<LeafHeader>()?.state_and_size.get() >> STATE_BITS) as usize;
    if size < size_of::<LeafHeader>() { Err(Unsupported::Length) } else { data.bytes(size) }
}

pub(super) fn inner_tuple<'a>(data: &mut Reader<'a>) -> Result<&'a [u8], Unsupported> {
    let size = usize::from(data.peek::<InnerHeader>()?.size);
    if size < size_of::<InnerHeader>() { Err(Unsupported::Length) } else { data.bytes(size) }
}

/// Makes `next` follow a leaf tuple in its chain.
pub(super) fn link(page: &mut Page, number: U16, next: U16) -> Result<(), PageError> {
    const NEXT_MASK: u16 = 0x3FFF;
    let leaf: &mut LeafHeader = page.item_header(number.get())?;
    leaf.info = leaf.info & !NEXT_MASK | next & NEXT_MASK;
    Ok(())
}

/// Adds a tuple after the last, or in the place of a placeholder.
pub(super) fn add(page: &mut Page, number: U16, tuple: &[u8]) -> Result<(), PageError> {
    if number > page.item_count() {
        return page.insert(number.get(), tuple);
    }
    if page.item_header::<Stub>(number.get())?.state() != PLACEHOLDER {
        return Err(PageError::Item(number.get()));
    }
    page.special::<Special>()?.count(0, -1);
    replace(page, number, tuple)
}

pub(super) fn replace(page: &mut Page, number: U16, tuple: &[u8]) -> Result<(), PageError> {
    page.remove(number.get())?;
    page.insert(number.get(), tuple)
}

/// Replaces the first of some tuples with the stub `first`, and the others with `rest`.
pub(super) fn retire(page: &mut Page, numbers: &[U16], first: Stub, rest: Stub) -> Result<(), PageError> {
    let mut sorted = numbers.to_vec();
    sorted.sort_unstable();
    page.remove_many(&sorted)?;
    for number in sorted {
        let stub = if number == numbers[0] { first } else { rest };
        page.insert(number.get(), stub.as_bytes())?;
        page.special::<Special>()?
            .count((stub.state() == REDIRECT).into(), (stub.state() == PLACEHOLDER).into());
    }
    Ok(())
}
