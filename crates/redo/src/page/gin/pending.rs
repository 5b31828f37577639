//! The list of entries that wait to be merged into the tree, and the metapage, which points to its ends.

use super::Special;
use crate::page::Unsupported;
use crate::page::pass::{Pass, Redo};
use crate::page::reader::{U32, layouts};
use crate::page::tuple::{IndexTuples, NO_BLOCK};

layouts! {
    /// Records carry the metapage's contents whole.
    struct Meta { _bytes: [u8; 56] }

    struct UpdateMeta {
        _relation: [U32; 3],
        _pad: [u8; 4],
        meta: Meta,
        old_tail: U32,
        new_pages: U32,
        tuples: U32,
        _pad2: [u8; 4],
    }

    struct InsertPage { right: U32, tuples: U32 }

    struct DeletePages { meta: Meta, pages: U32, _pad: [u8; 4] }
}

fn rewrite_meta(redo: &mut Redo<impl Pass>, meta: Meta) -> Result<(), Unsupported> {
    redo.init(0, Special::new(Special::META), |page| page.set_contents(meta))
}

/// Block 1, if there is one, is the list's last page. It gains either a row's tuples or a link to new pages.
pub(super) fn update_meta(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    let update: &UpdateMeta = redo.main()?;
    rewrite_meta(redo, update.meta)?;
    if update.tuples != 0 {
        redo.edit_with(
            1,
            |data| IndexTuples::take(data, update.tuples.get() as usize),
            |page, mut tuples| {
                let rows = &mut page.special::<Special>()?.count;
                rows.set(rows.get().wrapping_add(1));
                tuples.try_for_each(|tuple| page.push(tuple))
            },
        )?;
    } else if update.old_tail != NO_BLOCK {
        redo.edit_special(1, |special: &mut Special| special.right = update.new_pages)?;
    }
    Ok(())
}

/// Builds one of the pages that hold a single row's tuples. The row counts on the last of them.
pub(super) fn insert_page(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    let insert: &InsertPage = redo.main()?;
    let special = if insert.right == NO_BLOCK {
        Special { count: 1.into(), ..Special::new(Special::LIST | Special::LIST_HAS_WHOLE_ROWS) }
    } else {
        Special { right: insert.right, ..Special::new(Special::LIST) }
    };
    redo.init_with(
        0,
        special,
        |data| IndexTuples::take(data, insert.tuples.get() as usize),
        |page, mut tuples| tuples.try_for_each(|tuple| page.push(tuple)),
    )
}

/// The blocks from 1 on leave the head of the list.
pub(super) fn delete_pages(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    let delete: &DeletePages = redo.main()?;
    rewrite_meta(redo, delete.meta)?;
    let last = u8::try_from(delete.pages.get()).map_err(|_| Unsupported::Blocks)?;
    (1..=last).try_for_each(|id| redo.init(id, Special::new(Special::DELETED), |_| Ok(())))
}
