//! Full-page images, and the two kinds of record that carry nothing else.

use std::cell::RefCell;

use pgreel_wal::{Compression, Image};
use zstd::zstd_safe::DCtx;

use super::pass::{Pass, Redo};
use super::{PAGE_SIZE, PageError, Unsupported};

const FOR_HINT: u8 = 0xA0;
const PLAIN: u8 = 0xB0;

pub(super) const KINDS: &[u8] = &[FOR_HINT, PLAIN];

pub(super) fn redo(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    match redo.kind() {
        PLAIN => redo.ids().try_for_each(|id| redo.image(id))?,
        // With full_page_writes off the record is still written, but without its image.
        FOR_HINT => redo.ids().try_for_each(|id| redo.lock(id))?,
        _ => return Err(Unsupported::Kind),
    }
    redo.main::<()>().map(drop)
}

pub(crate) fn restore(image: &Image, page: &mut [u8; PAGE_SIZE]) -> Result<(), PageError> {
    let hole = image.hole.clone();
    page.get_mut(hole.clone()).ok_or(PageError::Image)?;
    let len = PAGE_SIZE - hole.len();
    if let Some(compression) = image.compression {
        decompress(compression, image.bytes, &mut page[..len]).ok_or(PageError::Image)?;
        page.copy_within(hole.start..len, hole.end);
    } else if image.bytes.len() == len {
        let (before, after) = image.bytes.split_at(hole.start);
        page[..hole.start].copy_from_slice(before);
        page[hole.end..].copy_from_slice(after);
    } else {
        return Err(PageError::Image);
    }
    page[hole].fill(0);
    Ok(())
}

/// Fills all of `out`, or fails.
fn decompress(compression: Compression, input: &[u8], out: &mut [u8]) -> Option<()> {
    thread_local! {
        // Making a context costs more than decoding a page.
        static ZSTD: RefCell<DCtx<'static>> = RefCell::new(DCtx::create());
    }

    let len = match compression {
        Compression::Pglz => return pgreel_pglz::decompress(input, out).ok(),
        Compression::Lz4 => lz4_flex::block::decompress_into(input, out).ok()?,
        Compression::Zstd => ZSTD.with_borrow_mut(|context| context.decompress(out, input)).ok()?,
    };
    (len == out.len()).then_some(())
}
