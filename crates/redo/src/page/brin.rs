//! BRIN indexes: summaries of block ranges on regular pages, found through a range map.

use super::pass::{Pass, Redo};
use super::reader::{Reader, U16, U32, layouts};
use super::tuple::Tid;
use super::{PageError, Unsupported};

const CREATE_INDEX: u8 = 0x00;
const INSERT: u8 = 0x10;
const UPDATE: u8 = 0x20;
const UPDATE_IN_PLACE: u8 = 0x30;
const EXTEND_MAP: u8 = 0x40;
const DESUMMARIZE: u8 = 0x50;
/// Added to a kind whose new summary starts a fresh page.
const INIT_PAGE: u8 = 0x80;
const INSERT_INIT: u8 = INSERT | INIT_PAGE;
const UPDATE_INIT: u8 = UPDATE | INIT_PAGE;

pub(super) const KINDS: &[u8] =
    &[CREATE_INDEX, INSERT, UPDATE, UPDATE_IN_PLACE, EXTEND_MAP, DESUMMARIZE, INSERT_INIT, UPDATE_INIT];

const RANGES_PER_MAP_PAGE: usize = 1360;

layouts! {
    struct Special { _unused: [U16; 2], _flags: U16, page_type: U16 }

    struct Meta { magic: U32, version: U32, blocks_per_range: U32, last_map_block: U32 }

    struct CreateIndex { blocks_per_range: U32, version: U16 }

    struct Insert { heap_block: U32, blocks_per_range: U32, item: U16 }

    struct Update { old_item: U16, _pad: [u8; 2], insert: Insert }

    struct Desummarize { blocks_per_range: U32, heap_block: U32, item: U16 }
}

impl Special {
    const META: Self = Self::new(0xF091);
    const MAP: Self = Self::new(0xF092);
    const REGULAR: Self = Self::new(0xF093);

    const fn new(page_type: u16) -> Self {
        Self { _unused: [U16::ZERO; 2], _flags: U16::ZERO, page_type: U16::new(page_type) }
    }
}

pub(super) fn redo(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    match redo.kind() {
        CREATE_INDEX => {
            let &CreateIndex { blocks_per_range, version } = redo.main()?;
            let magic = U32::new(0xA810_9CFA);
            let meta = Meta { magic, version: version.into(), blocks_per_range, last_map_block: U32::ZERO };
            redo.init(0, Special::META, |page| page.set_contents(meta))
        }
        INSERT | INSERT_INIT => insert(redo, redo.main()?),
        UPDATE | UPDATE_INIT => {
            let update: &Update = redo.main()?;
            redo.edit(2, |page| page.remove_keeping_numbers(update.old_item.get()))?;
            insert(redo, &update.insert)
        }
        UPDATE_IN_PLACE => {
            let item = redo.main::<U16>()?.get();
            redo.edit_with(0, Reader::rest, |page, summary| page.overwrite(item, summary))
        }
        EXTEND_MAP => {
            let last_map_block = *redo.main()?;
            redo.edit(0, |page| {
                let meta: Meta = *page.contents()?;
                page.set_contents(Meta { last_map_block, ..meta })
            })?;
            redo.init(1, Special::MAP, |_| Ok(()))
        }
        DESUMMARIZE => {
            let range: &Desummarize = redo.main()?;
            point_range(redo, 0, range.heap_block, range.blocks_per_range, Tid::INVALID)?;
            redo.edit(1, |page| page.remove_keeping_numbers(range.item.get()))
        }
        _ => Err(Unsupported::Kind),
    }
}

/// Block 0 gets the summary, and block 1 is the page of the range map.
fn insert(redo: &mut Redo<impl Pass>, insert: &Insert) -> Result<(), Unsupported> {
    let item = insert.item.get();
    let fresh = (redo.kind() & INIT_PAGE != 0).then_some(Special::REGULAR);
    redo.init_or_edit(0, fresh, Reader::rest, |page, summary: &[u8]| {
        let range = page.claim(item, summary.len())?;
        page.bytes_mut()[range].copy_from_slice(summary);
        Ok(())
    })?;
    point_range(redo, 1, insert.heap_block, insert.blocks_per_range, Tid::new(redo.number(0)?, item))
}

/// Points the map's entry for the range that holds `heap_block` at a summary.
fn point_range(
    redo: &mut Redo<impl Pass>,
    id: u8,
    heap_block: U32,
    blocks_per_range: U32,
    summary: Tid,
) -> Result<(), Unsupported> {
    let range = heap_block.get().checked_div(blocks_per_range.get()).ok_or(Unsupported::Length)?;
    redo.edit(id, |page| {
        if page.special::<Special>()?.page_type != Special::MAP.page_type {
            return Err(PageError::Layout);
        }
        page.contents::<[Tid; RANGES_PER_MAP_PAGE]>()?[range as usize % RANGES_PER_MAP_PAGE] = summary;
        Ok(())
    })
}
