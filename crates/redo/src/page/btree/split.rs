//! Growing the tree.

use super::{NO_SIBLING, SPLIT_LEFT, Special, finish_split, posting, rewrite_meta};
use crate::page::pass::{Pass, Redo};
use crate::page::reader::{U16, U32, layouts};
use crate::page::slotted::Page;
use crate::page::tuple::{IndexTupleHeader, IndexTuples, index_tuple};
use crate::page::{PageError, Unsupported};

layouts! {
    struct Split {
        level: U32,
        /// The first item of the old page that goes right.
        first_right: U16,
        /// Where on the old page the new item belongs.
        new_item: U16,
        /// Where the new item falls in the posting list of the item before it, or 0.
        posting_position: U16,
    }

    struct NewRoot { _block: U32, level: U32 }
}

/// Block 0 splits and keeps the left half, block 1 gets the right, block 2 is the old right sibling, and block 3
/// is the child whose split caused this one.
pub(super) fn split(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    let split: &Split = redo.main()?;
    let level = split.level.get();
    let new_goes_left = redo.kind() == SPLIT_LEFT;
    let (left, right) = (redo.number(0)?, redo.number(1)?);
    let sibling = redo.number(2).unwrap_or(NO_SIBLING);
    if level > 0 {
        finish_split(redo, 3)?;
    }
    init_with_items(redo, 1, Special::new(left, sibling, level, 0))?;
    redo.edit_with(
        0,
        |data| {
            let has_new = new_goes_left || split.posting_position != 0;
            Ok((if has_new { index_tuple(data)? } else { &[] }, index_tuple(data)?))
        },
        |page, (new, high_key)| {
            let old_special: Special = *page.special()?;
            let mut old = *page;
            let flags = Special::new(left, right, level, Special::INCOMPLETE_SPLIT).flags;
            page.init(Special { right: right.into(), flags, vacuum_cycle: U16::ZERO, ..old_special });
            page.push(high_key)?;
            fill_left(page, &mut old, old_special.first_data_item(), split, new, new_goes_left)
        },
    )?;
    if sibling != NO_SIBLING {
        redo.edit_special(2, |special: &mut Special| special.left.set(right))?;
    }
    Ok(())
}

fn fill_left(
    page: &mut Page,
    old: &mut Page,
    first: u16,
    split: &Split,
    new: &[u8],
    new_goes_left: bool,
) -> Result<(), PageError> {
    let (new_item, first_right) = (split.new_item.get(), split.first_right.get());
    let displaced = match split.posting_position.get() {
        0 => None,
        position => {
            Some(posting::displace(old, new_item.wrapping_sub(1), position, IndexTupleHeader::of(new)?.tid)?)
        }
    };
    let mut next = first;
    if new_goes_left {
        if !(first..=first_right).contains(&new_item) {
            return Err(PageError::Item(new_item));
        }
        (first..new_item).try_for_each(|number| page.push(old.item(number)?))?;
        page.push(new)?;
        if let Some(tid) = displaced {
            page.item_header::<IndexTupleHeader>(page.item_count())?.tid = tid;
        }
        next = new_item;
    }
    (next..first_right).try_for_each(|number| page.push(old.item(number)?))
}

/// Block 0 is the root, block 1 the left half of the old root if there was one, and block 2 the metapage.
pub(super) fn new_root(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    let level = redo.main::<NewRoot>()?.level.get();
    init_with_items(redo, 0, Special::new(NO_SIBLING, NO_SIBLING, level, Special::ROOT))?;
    if level > 0 {
        finish_split(redo, 1)?;
    }
    rewrite_meta(redo, 2)
}

/// Builds a page from its item area, which is logged as it lay in memory, without the line pointers.
fn init_with_items(redo: &mut Redo<impl Pass>, id: u8, special: Special) -> Result<(), Unsupported> {
    redo.init_with(
        id,
        special,
        |data| Ok((data.len(), IndexTuples::rest(data)?)),
        |page, (len, tuples)| page.fill_backwards(tuples, len),
    )
}
