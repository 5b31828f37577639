//! Removing dead tuples, and stubs that are no longer needed.

use super::Special;
use super::tuple::{Mover, Stub, link, retire};
use crate::page::Unsupported;
use crate::page::pass::{Pass, Redo};
use crate::page::reader::{U16, U32, layouts};

layouts! {
    struct VacuumLeaf { dead: U16, placeholders: U16, moved: U16, relinked: U16, _mover: Mover }

    struct VacuumRoot { deleted: U16, _pad: [u8; 2], _mover: Mover }

    struct VacuumRedirects {
        expired: U16,
        /// The start of the placeholders at the page's end, or 0.
        first_trailing: U16,
        _conflict_horizon: U32,
    }
}

pub(super) fn leaf(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    let (main, mut rest) = redo.main_and_rest::<VacuumLeaf>()?;
    let mut list = |count| rest.array::<U16>(count);
    let (dead, placeholders) = (list(main.dead)?, list(main.placeholders)?);
    let (moved, heads) = (list(main.moved)?, list(main.moved)?);
    let (relinked, successors) = (list(main.relinked)?, list(main.relinked)?);
    rest.finish()?;
    redo.edit(0, |page| {
        retire(page, dead, Stub::DEAD, Stub::DEAD)?;
        retire(page, placeholders, Stub::PLACEHOLDER, Stub::PLACEHOLDER)?;
        // A chain's first live tuple takes over the item number of its dead head, which the parent points to.
        for (live, head) in moved.iter().zip(heads) {
            let pointer = page.pointer(live.get())?;
            *page.pointer_mut(live.get())? = std::mem::replace(page.pointer_mut(head.get())?, pointer);
        }
        retire(page, moved, Stub::PLACEHOLDER, Stub::PLACEHOLDER)?;
        relinked.iter().zip(successors).try_for_each(|(&item, &next)| link(page, item, next))
    })
}

/// A root that is still a leaf has no chains, and nothing points to its items.
pub(super) fn root(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    let (main, mut rest) = redo.main_and_rest::<VacuumRoot>()?;
    let deleted = rest.array(main.deleted)?;
    rest.finish()?;
    redo.edit(0, |page| page.remove_many(deleted))
}

pub(super) fn redirects(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    let (main, rest) = redo.main_and_rest::<VacuumRedirects>()?;
    let mut rest = redo.skip_catalog_flag(rest, 2)?;
    let expired: &[U16] = rest.array(main.expired)?;
    rest.finish()?;
    redo.edit(0, |page| {
        for item in expired {
            page.item_header::<Stub>(item.get())?.expire();
            page.special::<Special>()?.count(-1, 1);
        }
        if main.first_trailing == 0 {
            return Ok(());
        }
        let trailing: Vec<U16> = (main.first_trailing.get()..=page.item_count()).map(U16::new).collect();
        page.special::<Special>()?.count(0, -(trailing.len() as i16));
        page.remove_many(&trailing)
    })
}
