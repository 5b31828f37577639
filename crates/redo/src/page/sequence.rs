//! Sequences: a page with one tuple, which every record rebuilds.

use super::Unsupported;
use super::pass::{Pass, Redo};
use super::reader::U32;

const LOG: u8 = 0x00;

pub(super) const KINDS: &[u8] = &[LOG];

const MAGIC: U32 = U32::new(0x1717);

pub(super) fn redo(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    if redo.kind() != LOG {
        return Err(Unsupported::Kind);
    }
    let (_relation, mut rest) = redo.main_and_rest::<[U32; 3]>()?;
    let tuple = rest.rest()?;
    redo.init(0, MAGIC, |page| page.push(tuple))
}
