//! Pages of a tree of heap TIDs. They have no line pointers: after the page's upper bound comes an array of
//! downlinks or, on a leaf, a series of segments.

use zerocopy::FromBytes;

use super::Special;
use super::segments::Edits;
use crate::page::pass::{Pass, Redo};
use crate::page::reader::{Reader, U16, U32, layouts};
use crate::page::slotted::{HEADER_SIZE, Page, align};
use crate::page::tuple::{SplitBlock, Tid};
use crate::page::{PAGE_SIZE, PageError, Unsupported};

const DATA_START: usize = HEADER_SIZE + align(size_of::<Tid>());
const DATA_END: usize = PAGE_SIZE - size_of::<Special>();

layouts! {
    struct Downlink { child: SplitBlock, _upper_bound: Tid }

    struct InsertDownlink { number: U16, downlink: Downlink }

    struct DeletePage { parent_item: U16, _pad: [u8; 2], right: U32, safe_xid: U32 }
}

/// All the room that a page has for data.
fn room(page: &mut Page) -> &mut [u8] {
    &mut page.bytes_mut()[DATA_START..DATA_END]
}

fn set_data_len(page: &mut Page, len: usize) {
    page.header.lower.set((DATA_START + len) as u16);
}

pub(super) fn create_tree(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    let (len, mut rest) = redo.main_and_rest::<U32>()?;
    let segments = rest.bytes(len.get() as usize)?;
    rest.finish()?;
    redo.init(0, Special::new(Special::DATA | Special::LEAF | Special::COMPRESSED), |page| {
        room(page).get_mut(..segments.len()).ok_or(PageError::Full)?.copy_from_slice(segments);
        set_data_len(page, segments.len());
        Ok(())
    })
}

pub(super) fn edit_leaf(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    redo.edit_with(0, Edits::parse, |page, edits| {
        // Only pg_upgrade can bring such a page here, so no supported server could test its conversion.
        if page.special::<Special>()?.flags & Special::COMPRESSED == 0 {
            return Err(PageError::OldGinFormat);
        }
        let old = *page;
        let segments = old.bytes().get(DATA_START..old.bounds()?.lower).ok_or(PageError::Layout)?;
        let len = edits.apply(segments, room(page))?;
        set_data_len(page, len);
        Ok(())
    })
}

/// Lets `change` edit an inner page's downlinks, given all their slots, the index of item `number` and how many
/// are taken. It returns the new count, or nothing if the page is full.
fn edit_downlinks(
    page: &mut Page,
    number: U16,
    change: impl FnOnce(&mut [Downlink], usize, usize) -> Option<usize>,
) -> Result<(), PageError> {
    let count = usize::from(page.special::<Special>()?.count);
    let (slots, _) = <[Downlink]>::mut_from_prefix(room(page)).map_err(|_| PageError::Layout)?;
    let index = usize::from(number).wrapping_sub(1);
    if index >= count || count > slots.len() {
        return Err(PageError::Item(number.get()));
    }
    let count = change(slots, index, count).ok_or(PageError::Full)?;
    page.special::<Special>()?.count.set(count as u16);
    set_data_len(page, count * size_of::<Downlink>());
    Ok(())
}

pub(super) fn insert_downlink(
    redo: &mut Redo<impl Pass>,
    right_child: SplitBlock,
) -> Result<(), Unsupported> {
    redo.edit_with(0, Reader::take, |page, insert: &InsertDownlink| {
        edit_downlinks(page, insert.number, |slots, index, count| {
            slots.get_mut(..=count)?.copy_within(index..count, index + 1);
            slots[index] = insert.downlink;
            slots[index + 1].child = right_child;
            Some(count + 1)
        })
    })
}

/// Block 0 is the page, block 1 its parent and block 2 its left sibling.
pub(super) fn delete_page(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    let delete: &DeletePage = redo.main()?;
    redo.edit_special(2, |special: &mut Special| special.right = delete.right)?;
    redo.edit(0, |page| {
        page.special::<Special>()?.flags |= Special::DELETED;
        page.header.prune_xid = delete.safe_xid;
        Ok(())
    })?;
    redo.edit(1, |page| {
        edit_downlinks(page, delete.parent_item, |slots, index, count| {
            slots.copy_within(index + 1..count, index);
            Some(count - 1)
        })
    })
}
