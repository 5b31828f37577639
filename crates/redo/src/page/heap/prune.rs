//! Pruning, vacuuming and freezing: three layouts of record over the same changes.

use super::tuple::TupleHeader;
use super::{mark_all_visible, set_visibility};
use crate::page::pass::{Mode, Pass, Redo, Stamp};
use crate::page::reader::{Layout, Reader, U16, U32, known_flags, layouts};
use crate::page::slotted::{LinePointer, Page};
use crate::page::visibility::{ALL_VISIBLE, BOTH_BITS};
use crate::page::{PageError, Unsupported};

layouts! {
    /// Main data of a prune in 15 and 16.
    struct Prune { _conflict_horizon: U32, redirected: U16, dead: U16 }

    /// Main data of a freeze in 15, which counts tuples, and in 16, which counts plans.
    struct Freeze { _conflict_horizon: U32, count: U16 }

    struct Redirect { from: U16, to: U16 }

    /// How to freeze one tuple, in 15.
    struct FreezeTuple { xmax: U32, item: U16, infomask2: U16, infomask: U16, flags: u8, _pad: u8 }

    /// How to freeze a number of tuples alike.
    struct FreezePlan { xmax: U32, infomask2: U16, infomask: U16, flags: u8, _pad: u8, tuples: U16 }
}

impl FreezePlan {
    // Both concern the xid of a VACUUM FULL before 9.0.
    const FREEZE_MOVER: u8 = 0x02;
    const INVALIDATE_MOVER: u8 = 0x04;

    fn check(flags: u8) -> Result<u8, Unsupported> {
        known_flags(flags, Self::FREEZE_MOVER | Self::INVALIDATE_MOVER)
    }

    fn apply(&self, page: &mut Page, item: u16) -> Result<(), PageError> {
        const FROZEN_XID: u32 = 2;
        let tuple = TupleHeader::on(page, item)?;
        tuple.xmax = self.xmax;
        tuple.infomask = self.infomask;
        tuple.infomask2 = self.infomask2;
        if self.flags & Self::INVALIDATE_MOVER != 0 {
            tuple.command.set(0);
        } else if self.flags & Self::FREEZE_MOVER != 0 {
            tuple.command.set(FROZEN_XID);
        }
        Ok(())
    }
}

/// Plans, and the tuples of each in turn.
struct Freezing<'a> {
    plans: &'a [FreezePlan],
    items: &'a [U16],
}

impl<'a> Freezing<'a> {
    fn parse(plans: &'a [FreezePlan], data: &mut Reader<'a>) -> Result<Self, Unsupported> {
        let mut count = 0;
        for plan in plans {
            FreezePlan::check(plan.flags)?;
            count += usize::from(plan.tuples);
        }
        Ok(Self { plans, items: data.array(count)? })
    }

    fn apply(&self, page: &mut Page) -> Result<(), PageError> {
        let mut items = self.items.iter();
        for plan in self.plans {
            items.by_ref().take(plan.tuples.into()).try_for_each(|item| plan.apply(page, item.get()))?;
        }
        Ok(())
    }
}

/// New states for line pointers.
#[derive(Default)]
struct Pruning<'a> {
    redirected: &'a [Redirect],
    dead: &'a [U16],
    unused: &'a [U16],
}

impl Pruning<'_> {
    fn is_empty(&self) -> bool {
        self.redirected.is_empty() && self.dead.is_empty() && self.unused.is_empty()
    }

    /// Tuples may move only if the primary held a cleanup lock.
    fn apply(&self, page: &mut Page, may_move_tuples: bool) -> Result<(), PageError> {
        for redirect in self.redirected {
            *page.pointer_mut(redirect.from.get())? = LinePointer::redirect(redirect.to.get());
        }
        for item in self.dead {
            *page.pointer_mut(item.get())? = LinePointer::DEAD;
        }
        for item in self.unused {
            *page.pointer_mut(item.get())? = LinePointer::UNUSED;
        }
        if may_move_tuples {
            return page.defragment();
        }
        page.trim_pointers();
        Ok(())
    }
}

fn main_before_17<'a, T: Layout>(redo: &Redo<'a, impl Pass>) -> Result<&'a T, Unsupported> {
    let (main, rest) = redo.main_and_rest()?;
    redo.skip_catalog_flag(rest, 1)?.finish()?;
    Ok(main)
}

pub(super) fn prune(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    let prune: &Prune = main_before_17(redo)?;
    redo.edit_with(
        0,
        |data| {
            let redirected = data.array(prune.redirected)?;
            Ok(Pruning { redirected, dead: data.array(prune.dead)?, unused: data.rest()? })
        },
        |page, pruning| pruning.apply(page, true),
    )
}

pub(super) fn vacuum(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    let count = *redo.main::<U16>()?;
    redo.edit_with(
        0,
        |data| data.array(count),
        |page, unused| Pruning { unused, ..Pruning::default() }.apply(page, false),
    )
}

pub(super) fn freeze_tuples(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    let freeze: &Freeze = main_before_17(redo)?;
    redo.edit_with(
        0,
        |data| {
            let tuples: &[FreezeTuple] = data.array(freeze.count)?;
            tuples.iter().try_for_each(|tuple| FreezePlan::check(tuple.flags).map(drop))?;
            Ok(tuples)
        },
        |page, tuples| {
            tuples.iter().try_for_each(|&FreezeTuple { xmax, item, infomask2, infomask, flags, .. }| {
                FreezePlan { xmax, infomask2, infomask, flags, _pad: 0, tuples: 1.into() }
                    .apply(page, item.get())
            })
        },
    )
}

pub(super) fn freeze_by_plan(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    let freeze: &Freeze = main_before_17(redo)?;
    redo.edit_with(
        0,
        |data| Freezing::parse(data.array(freeze.count)?, data),
        |page, freezing| freezing.apply(page),
    )
}

pub(super) fn prune_and_freeze(redo: &mut Redo<impl Pass>) -> Result<(), Unsupported> {
    const CLEANUP_LOCK: u16 = 0x004;
    const HAS_CONFLICT_HORIZON: u16 = 0x008;
    const HAS_PLANS: u16 = 0x010;
    const HAS_REDIRECTED: u16 = 0x020;
    const HAS_DEAD: u16 = 0x040;
    const HAS_UNUSED: u16 = 0x080;
    const SETS_VISIBLE: u16 = 0x100;
    const SETS_FROZEN: u16 = 0x200;
    const KNOWN: u16 = 0x3FE;

    /// Takes an array that is either absent or led by a count and `padding` bytes.
    fn list<'a, T: Layout>(
        data: &mut Reader<'a>,
        present: bool,
        padding: u8,
    ) -> Result<&'a [T], Unsupported> {
        if !present {
            return Ok(&[]);
        }
        let count = data.u16()?;
        data.bytes(padding)?;
        data.array(count)
    }

    let (&first, mut rest) = redo.main_and_rest::<U16>()?;
    // Where the flags are a single byte, an unused one comes before it.
    let flags = if redo.major.sets_visibility_with_changes() { first.get() } else { first.get() >> 8 };
    known_flags(flags, KNOWN)?;
    let has = |flag| flags & flag != 0;
    if has(HAS_CONFLICT_HORIZON) {
        rest.u32()?;
    }
    rest.finish()?;
    match (has(SETS_VISIBLE), has(SETS_FROZEN)) {
        (true, true) => set_visibility(redo, BOTH_BITS)?,
        (true, false) => set_visibility(redo, ALL_VISIBLE)?,
        (false, true) => return Err(Unsupported::Flags),
        (false, false) => {}
    }
    redo.block(
        0,
        Mode::Edit,
        |data| {
            let plans = list(data, has(HAS_PLANS), 2)?;
            let pruning = Pruning {
                redirected: list(data, has(HAS_REDIRECTED), 0)?,
                dead: list(data, has(HAS_DEAD), 0)?,
                unused: list(data, has(HAS_UNUSED), 0)?,
            };
            Ok((pruning, Freezing::parse(plans, data)?))
        },
        |page, (pruning, freezing)| {
            if !pruning.is_empty() {
                pruning.apply(page, has(CLEANUP_LOCK))?;
            }
            freezing.apply(page)?;
            if !has(SETS_VISIBLE) {
                return Ok(Stamp::Yes);
            }
            mark_all_visible(page);
            let only_visibility = pruning.is_empty() && freezing.plans.is_empty();
            Ok(if only_visibility { Stamp::IfHintBitsLogged } else { Stamp::Yes })
        },
    )
}
