//! Hash indexes: buckets, each a chain of pages.

mod meta;
mod overflow;

use super::pass::{Pass, Redo};
use super::reader::{Bool, F64, Reader, U16, U32, known_flags, layouts};
use super::tuple::{NO_BLOCK, index_tuple};
use super::{PageError, Unsupported};
use meta::Meta;

const INIT_META: u8 = 0x00;
const INIT_BITMAP: u8 = 0x10;
const INSERT: u8 = 0x20;
const ADD_OVERFLOW: u8 = 0x30;
const SPLIT_ALLOCATE: u8 = 0x40;
const SPLIT_PAGE: u8 = 0x50;
const SPLIT_COMPLETE: u8 = 0x60;
const MOVE_TUPLES: u8 = 0x70;
const SQUEEZE: u8 = 0x80;
const DELETE: u8 = 0x90;
const SPLIT_CLEANUP: u8 = 0xA0;
const UPDATE_META: u8 = 0xB0;
const VACUUM_ONE_PAGE: u8 = 0xC0;

pub(super) const KINDS: &[u8] = &[
    INIT_META,
    INIT_BITMAP,
    INSERT,
    ADD_OVERFLOW,
    SPLIT_ALLOCATE,
    SPLIT_PAGE,
    SPLIT_COMPLETE,
    MOVE_TUPLES,
    SQUEEZE,
    DELETE,
    SPLIT_CLEANUP,
    UPDATE_META,
    VACUUM_ONE_PAGE,
];

layouts! {
    struct Special {
        /// On a bucket's first page, the highest bucket at the time of its last split.
        previous: U32,
        next: U32,
        bucket: U32,
        flags: U16,
        page_id: U16,
    }

    struct InitMeta { expected_tuples: F64, hash_function: U32, fill_factor: U16 }

    struct BucketFlags { old: U16, new: U16 }

    struct SplitAllocate { new_bucket: U32, bucket_flags: BucketFlags, flags: u8 }

    struct Delete { clears_dead_mark: Bool, is_first_page: Bool }

    /// The last two bytes are the high half of the count in 15, and a flag for standbys since.
    struct VacuumOnePage { _conflict_horizon: U32, deleted: U16, _unused: [u8; 2] }
}

impl Special {
    const UNUSED: u16 = 0x00;
    const OVERFLOW: u16 = 0x01;
    const BITMAP: u16 = 0x04;
    const META: u16 = 0x08;
    const NEEDS_SPLIT_CLEANUP: u16 = 0x40;
    const HAS_DEAD_TUPLES: u16 = 0x80;

    /// For a page that is in no bucket.
    fn new(flags: u16) -> Self {
        let none = U32::new(NO_BLOCK);
        Self { previous: none, next: none, bucket: none, flags: flags.into(), page_id: U16::new(0xFF80) }
    }
}

pub(super) fn redo(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    match redo.kind() {
        INIT_META => {
            let init = redo.main()?;
            redo.init(0, Special::new(Special::META), |page| page.set_contents(Meta::new(init)))
        }
        INIT_BITMAP => {
            overflow::init_bitmap(redo, 0, *redo.main()?)?;
            edit_meta(redo, 1, |meta| meta.add_bitmap(meta.max_bucket.get().wrapping_add(2)))
        }
        INSERT => {
            let number = redo.main::<U16>()?.get();
            redo.edit_with(0, index_tuple, |page, tuple| page.insert(number, tuple))?;
            count_tuples(redo, 1.0)
        }
        ADD_OVERFLOW => overflow::add(redo),
        MOVE_TUPLES => overflow::move_tuples(redo),
        SQUEEZE => overflow::squeeze(redo),
        SPLIT_ALLOCATE => split_allocate(redo),
        SPLIT_PAGE => {
            redo.main::<()>()?;
            redo.image(0)
        }
        SPLIT_COMPLETE => {
            let flags: &BucketFlags = redo.main()?;
            redo.edit_special_even_image(0, |special: &mut Special| special.flags = flags.old)?;
            redo.edit_special_even_image(1, |special: &mut Special| special.flags = flags.new)
        }
        SPLIT_CLEANUP => {
            redo.main::<()>()?;
            redo.edit_special(0, |special: &mut Special| special.flags &= !Special::NEEDS_SPLIT_CLEANUP)
        }
        DELETE => delete(redo),
        VACUUM_ONE_PAGE => vacuum_one_page(redo),
        UPDATE_META => {
            let tuples = *redo.main()?;
            edit_meta(redo, 0, |meta| {
                meta.tuples = tuples;
                Ok(())
            })
        }
        _ => Err(Unsupported::Kind),
    }
}

fn edit_meta(
    redo: &mut Redo<impl Pass>,
    id: u8,
    change: impl FnOnce(&mut Meta) -> Result<(), PageError>,
) -> Result<(), Unsupported> {
    redo.edit(id, |page| change(page.contents()?))
}

/// Adds to the tuple count on the metapage, which is block 1.
fn count_tuples(redo: &mut Redo<impl Pass>, added: f64) -> Result<(), Unsupported> {
    edit_meta(redo, 1, |meta| {
        meta.tuples.set(meta.tuples.get() + added);
        Ok(())
    })
}

/// Block 0 is the bucket that splits, block 1 the new bucket, and block 2 the metapage.
fn split_allocate(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    const HAS_MASKS: u8 = 0x01;
    const HAS_SPLIT_POINT: u8 = 0x02;

    let &SplitAllocate { new_bucket, bucket_flags, flags } = redo.main()?;
    known_flags(flags, HAS_MASKS | HAS_SPLIT_POINT)?;
    redo.edit_special_even_image(0, |special: &mut Special| {
        special.flags = bucket_flags.old;
        special.previous = new_bucket;
    })?;
    let special =
        Special { previous: new_bucket, bucket: new_bucket, ..Special::new(bucket_flags.new.get()) };
    redo.init(1, special, |_| Ok(()))?;
    redo.edit_with(
        2,
        |data| {
            let mut pair = |flag| (flags & flag != 0).then(|| data.take::<[U32; 2]>()).transpose();
            Ok((pair(HAS_MASKS)?, pair(HAS_SPLIT_POINT)?))
        },
        |page, (masks, split_point)| {
            let meta: &mut Meta = page.contents()?;
            meta.max_bucket = new_bucket;
            if let Some(&[low, high]) = masks {
                (meta.low_mask, meta.high_mask) = (low, high);
            }
            if let Some(&[split_point, spares]) = split_point {
                meta.split_point = split_point;
                *meta.current_spares()? = spares;
            }
            Ok(())
        },
    )
}

/// Block 1 loses tuples. Block 0 is the first page of its bucket, unless that is the same page.
fn delete(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    let delete: &Delete = redo.main()?;
    if !delete.is_first_page.get() {
        redo.lock(0)?;
    }
    redo.edit_with(1, Reader::rest, |page, deleted| {
        if delete.clears_dead_mark.get() {
            page.special::<Special>()?.flags &= !Special::HAS_DEAD_TUPLES;
        }
        page.remove_many(deleted)
    })
}

/// An insert found dead tuples in its way.
fn vacuum_one_page(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    let (vacuum, mut rest) = redo.main_and_rest::<VacuumOnePage>()?;
    let deleted = rest.array(vacuum.deleted)?;
    rest.finish()?;
    redo.edit(0, |page| {
        page.special::<Special>()?.flags &= !Special::HAS_DEAD_TUPLES;
        page.remove_many(deleted)
    })?;
    count_tuples(redo, -f64::from(vacuum.deleted.get()))
}
