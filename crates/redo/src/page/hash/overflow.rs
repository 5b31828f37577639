//! Lengthening and shortening a bucket's chain. Bitmap pages say which overflow pages are in use.

use super::Special;
use super::meta::{BITMAP_ROOM, Meta};
use crate::page::pass::{Pass, Redo};
use crate::page::reader::{Bool, Reader, U16, U32, layouts};
use crate::page::slotted::{HEADER_SIZE, Page};
use crate::page::tuple::IndexTuples;
use crate::page::{PageError, Unsupported};

layouts! {
    struct Add { bitmap_bytes: U16, reuses_page: Bool }

    struct Move { tuples: U16, target_is_first_page: Bool }

    struct Squeeze { _previous: U32, next: U32, moved: Move, target_is_previous: Bool }
}

/// Builds a bitmap page with every bit set.
pub(super) fn init_bitmap(redo: &mut Redo<impl Pass>, id: u8, len: U16) -> Result<(), Unsupported> {
    if usize::from(len) > BITMAP_ROOM {
        return Err(Unsupported::Length);
    }
    redo.init(id, Special::new(Special::BITMAP), |page| {
        page.bytes_mut()[HEADER_SIZE..][..len.into()].fill(0xFF);
        page.header.lower = len + HEADER_SIZE as u16;
        Ok(())
    })
}

fn set_bit(redo: &mut Redo<impl Pass>, id: u8, in_use: bool) -> Result<(), Unsupported> {
    redo.edit_with(id, Reader::u32, |page, bit| {
        let byte =
            page.contents::<[u8; BITMAP_ROOM]>()?.get_mut(bit as usize / 8).ok_or(PageError::Layout)?;
        *byte = *byte & !(1 << (bit % 8)) | u8::from(in_use) << (bit % 8);
        Ok(())
    })
}

/// Block 0 is the new page and block 1 the chain's old end. Block 2 is the bitmap if a free page was found, block 3
/// a new bitmap if all were full, and block 4 the metapage.
pub(super) fn add(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    let add: &Add = redo.main()?;
    let (new, previous) = (redo.number(0)?, redo.number(1)?);
    let special = Special { previous: previous.into(), ..Special::new(Special::OVERFLOW) };
    redo.init_with(0, special, Reader::u32, |page, bucket| {
        page.special().map(|special: &mut Special| special.bucket.set(bucket))
    })?;
    redo.edit_special(1, |special: &mut Special| special.next.set(new))?;
    if redo.has(2) {
        set_bit(redo, 2, true)?;
    }
    let new_bitmap = redo.number(3).ok();
    if new_bitmap.is_some() {
        init_bitmap(redo, 3, add.bitmap_bytes)?;
    }
    redo.edit_with(4, Reader::u32, |page, first_free| {
        let meta: &mut Meta = page.contents()?;
        meta.first_free.set(first_free);
        if !add.reuses_page.get() {
            meta.add_spare()?;
            if let Some(block) = new_bitmap {
                meta.add_bitmap(block)?;
                meta.add_spare()?;
            }
        }
        Ok(())
    })
}

impl Move {
    /// Block 1 receives the tuples, and then `also` changes it.
    fn fill_target(
        &self,
        redo: &mut Redo<impl Pass>,
        also: impl FnOnce(&mut Page) -> Result<(), PageError>,
    ) -> Result<(), Unsupported> {
        redo.edit_with(
            1,
            |data| Ok((data.array::<U16>(self.tuples)?, IndexTuples::take(data, self.tuples.into())?)),
            |page, (numbers, tuples)| {
                numbers
                    .iter()
                    .zip(tuples)
                    .try_for_each(|(number, tuple)| page.insert(number.get(), tuple))?;
                also(page)
            },
        )
    }

    /// Block 0 is the first page of the bucket, unless that is the target.
    fn lock_bucket(&self, redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
        if self.target_is_first_page.get() { Ok(()) } else { redo.lock(0) }
    }
}

/// Moves some tuples from block 2 to an earlier page of its chain.
pub(super) fn move_tuples(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    let moved: &Move = redo.main()?;
    moved.lock_bucket(redo)?;
    moved.fill_target(redo, |_| Ok(()))?;
    redo.edit_with(2, Reader::rest, |page, deleted| page.remove_many(deleted))
}

/// Moves the last tuples off block 2, the end of its chain, and frees it. Block 3 is the page before it, block 5
/// its bitmap, and block 6 the metapage. Block 4 would be the page after it, which no server has reason to write.
pub(super) fn squeeze(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    let squeeze: &Squeeze = redo.main()?;
    let target_is_previous = squeeze.target_is_previous.get();
    squeeze.moved.lock_bucket(redo)?;
    if squeeze.moved.tuples != 0 || target_is_previous || redo.major.stamps_unchanged_squeeze_target() {
        squeeze.moved.fill_target(redo, |page| {
            if target_is_previous {
                page.special::<Special>()?.next = squeeze.next;
            }
            Ok(())
        })?;
    } else if squeeze.moved.target_is_first_page.get() {
        redo.lock(1)?;
    }
    redo.edit(2, |page| {
        page.init(Special::new(Special::UNUSED));
        Ok(())
    })?;
    if !target_is_previous {
        redo.edit_special(3, |special: &mut Special| special.next = squeeze.next)?;
    }
    set_bit(redo, 5, false)?;
    if redo.has(6) {
        redo.edit_with(6, Reader::u32, |page, first_free| {
            page.contents().map(|meta: &mut Meta| meta.first_free.set(first_free))
        })?;
    }
    Ok(())
}
