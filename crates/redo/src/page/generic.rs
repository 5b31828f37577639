//! Generic records, with which extensions such as `bloom` log the bytes that they changed.

use super::pass::{Pass, Redo};
use super::reader::Reader;
use super::{PAGE_SIZE, Unsupported};

const DELTA: u8 = 0x00;

pub(super) const KINDS: &[u8] = &[DELTA];

pub(super) fn redo(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    if redo.kind() != DELTA {
        return Err(Unsupported::Kind);
    }
    redo.main::<()>()?;
    for id in redo.ids() {
        redo.edit_with(id, fragments, |page, mut fragments| {
            while !fragments.is_empty() {
                let (offset, bytes) = fragment(&mut fragments)?;
                page.bytes_mut()[offset..][..bytes.len()].copy_from_slice(bytes);
            }
            // Changes to the free space are not logged, so both sides clear it.
            let bounds = page.bounds()?;
            page.bytes_mut()[bounds.lower..bounds.upper].fill(0);
            Ok(())
        })?;
    }
    Ok(())
}

fn fragments<'a>(data: &mut Reader<'a>) -> Result<Reader<'a>, Unsupported> {
    let all = *data;
    while !data.is_empty() {
        fragment(data)?;
    }
    Ok(all)
}

/// Takes an offset, and bytes that fit on a page there.
fn fragment<'a>(data: &mut Reader<'a>) -> Result<(usize, &'a [u8]), Unsupported> {
    let (offset, len) = (usize::from(data.u16()?), usize::from(data.u16()?));
    if offset + len > PAGE_SIZE {
        return Err(Unsupported::Length);
    }
    Ok((offset, data.bytes(len)?))
}
