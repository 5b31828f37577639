//! Runs one description of a record in two ways.
//!
//! A redo routine reads the record's main data, and then names each block in turn with two closures: one parses
//! the block's data, the other changes the page. [`Inspect`] runs every parser and no change. [`Apply`] runs both
//! closures of one block and skips the rest. Routines are generic over the [`Pass`], so what a pass does not run
//! is compiled away. The rules that all blocks share, about images and LSNs, are here.

use pgreel_wal::{Block, Fork, Lsn, Major, Record, Rmgr};

use super::reader::{Layout, Reader};
use super::slotted::Page;
use super::{Action, Context, Effect, PageError, Unsupported, image, visibility};

/// What a routine does with a block that has no image. With one, the image is restored and, unless said here,
/// that is all.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    /// Changes the page, unless its LSN shows that it has the change.
    Edit,
    /// Like `Edit`, but the page may be new.
    EditOrEmpty,
    /// Like `Edit`, but the change follows an image too: the primary logged the page before making it.
    EditEvenImage,
    /// Builds the page from nothing. There is never an image.
    Init,
    /// There is always an image.
    Image,
    /// Nothing. The block is named so that a standby can lock it.
    Lock,
}

/// Whether a changed page gets the record's LSN.
#[derive(Clone, Copy)]
pub(super) enum Stamp {
    Yes,
    No,
    IfHintBitsLogged,
}

impl Stamp {
    pub(super) fn when(changed: bool) -> Self {
        if changed { Self::Yes } else { Self::No }
    }
}

pub(super) trait Pass {
    /// Whether the pass has anything to do with the block `id`.
    fn wants(&self, id: u8) -> bool;

    fn report(&mut self, effect: Effect);

    /// Handles a wanted block whose flags fit `mode`.
    fn block<T>(
        &mut self,
        block: &Block,
        end: Lsn,
        mode: Mode,
        parse: impl FnOnce() -> Result<T, Unsupported>,
        change: impl FnOnce(&mut Page, T) -> Result<Stamp, PageError>,
    ) -> Result<(), Unsupported>;
}

#[inline]
fn has_image(block: &Block) -> bool {
    block.image.as_ref().is_some_and(|image| image.apply)
}

/// Checks a record and reports its effects.
pub(super) struct Inspect<F>(pub F);

impl<F: FnMut(Effect)> Pass for Inspect<F> {
    #[inline]
    fn wants(&self, _: u8) -> bool {
        true
    }

    #[inline]
    fn report(&mut self, effect: Effect) {
        self.0(effect);
    }

    #[inline]
    fn block<T>(
        &mut self,
        block: &Block,
        _: Lsn,
        mode: Mode,
        parse: impl FnOnce() -> Result<T, Unsupported>,
        _: impl FnOnce(&mut Page, T) -> Result<Stamp, PageError>,
    ) -> Result<(), Unsupported> {
        // An image displaces the block's data.
        let action = if has_image(block) {
            Action::Replace
        } else {
            parse()?;
            match mode {
                Mode::Edit | Mode::EditEvenImage => Action::Edit,
                Mode::EditOrEmpty => Action::EditOrEmpty,
                Mode::Init | Mode::Image => Action::Replace,
                Mode::Lock => return Ok(()),
            }
        };
        self.report(Effect::Block { id: block.id, action });
        Ok(())
    }
}

/// Changes the page of one block.
pub(super) struct Apply<'p> {
    pub block_id: u8,
    pub page: &'p mut Page,
    pub context: &'p Context,
    pub outcome: &'p mut Result<(), PageError>,
}

impl Apply<'_> {
    /// Restores the block's image if it has one, and says whether the page still needs its change.
    #[inline]
    fn prepare(&mut self, block: &Block, end: Lsn, mode: Mode) -> Result<bool, PageError> {
        if let Some(image) = block.image.as_ref().filter(|image| image.apply) {
            image::restore(image, self.page.bytes_mut())?;
            // An LSN would make a page of zeros look damaged.
            if !self.page.is_new() {
                self.page.header.set_lsn(end);
            }
            return Ok(mode == Mode::EditEvenImage);
        }
        match mode {
            Mode::Init => Ok(true),
            Mode::Image | Mode::Lock => Ok(false),
            Mode::Edit | Mode::EditEvenImage if self.page.is_new() => Err(PageError::Uninitialised),
            Mode::Edit | Mode::EditEvenImage | Mode::EditOrEmpty => Ok(self.page.header.lsn() < end),
        }
    }
}

impl Pass for Apply<'_> {
    #[inline]
    fn wants(&self, id: u8) -> bool {
        id == self.block_id
    }

    #[inline]
    fn report(&mut self, _: Effect) {}

    #[inline]
    fn block<T>(
        &mut self,
        block: &Block,
        end: Lsn,
        mode: Mode,
        parse: impl FnOnce() -> Result<T, Unsupported>,
        change: impl FnOnce(&mut Page, T) -> Result<Stamp, PageError>,
    ) -> Result<(), Unsupported> {
        *self.outcome = self.prepare(block, end, mode).and_then(|needs_change| {
            if needs_change {
                match change(self.page, parse()?)? {
                    Stamp::No => {}
                    Stamp::IfHintBitsLogged if !self.context.hint_bits_logged => {}
                    Stamp::Yes | Stamp::IfHintBitsLogged => self.page.header.set_lsn(end),
                }
            }
            Ok(())
        });
        Ok(())
    }
}

/// A record as a redo routine sees it.
pub(super) struct Redo<'a, P> {
    pub major: Major,
    record: &'a Record<'a>,
    /// Most records have one block, and every routine asks for it more than once.
    first: Option<&'a Block<'a>>,
    /// Sets of block ids: those in the record, and those that the routine has named.
    present: u64,
    seen: u64,
    pass: P,
}

#[inline]
fn bit(id: u8) -> u64 {
    1u64.unbounded_shl(id.into())
}

impl<'a, P: Pass> Redo<'a, P> {
    /// Lends `routine` a view of a record.
    #[inline]
    pub(super) fn with<T>(
        record: &Record,
        major: Major,
        pass: P,
        routine: impl FnOnce(&mut Redo<P>) -> T,
    ) -> T {
        let mut blocks = record.blocks();
        // Borrowed, since moving a block just after its fields were stored stalls the processor.
        let first = &blocks.next();
        let mut present = first.as_ref().map_or(0, |first| bit(first.id));
        for block in &mut blocks {
            present |= bit(block.id);
        }
        routine(&mut Redo { major, record, first: first.as_ref(), present, seen: 0, pass })
    }

    /// A reference that the routine does not know could stand for any change.
    #[inline]
    pub(super) fn check_all_blocks_seen(&self) -> Result<(), Unsupported> {
        if self.seen == self.present { Ok(()) } else { Err(Unsupported::Blocks) }
    }

    #[inline]
    pub(super) fn rmgr(&self) -> Rmgr {
        self.record.rmgr()
    }

    #[inline]
    pub(super) fn kind(&self) -> u8 {
        self.record.kind()
    }

    #[inline]
    pub(super) fn xid(&self) -> u32 {
        self.record.xid().0
    }

    #[inline]
    pub(super) fn end(&self) -> Lsn {
        self.record.end()
    }

    /// The main data, which must be exactly a `T`.
    #[inline]
    pub(super) fn main<T: Layout>(&self) -> Result<&'a T, Unsupported> {
        T::ref_from_bytes(self.record.main_data()).map_err(|_| Unsupported::Length)
    }

    #[inline]
    pub(super) fn main_and_rest<T: Layout>(&self) -> Result<(&'a T, Reader<'a>), Unsupported> {
        let mut rest = Reader::new(self.record.main_data());
        Ok((rest.take()?, rest))
    }

    /// Skips the flag that 16 added to many records, saying whether the relation is a catalog. `len` counts it
    /// and any padding after it.
    pub(super) fn skip_catalog_flag(&self, mut data: Reader<'a>, len: u8) -> Result<Reader<'a>, Unsupported> {
        if self.major.flags_catalog_relations() {
            data.bytes(len)?;
        }
        Ok(data)
    }

    #[inline]
    pub(super) fn has(&self, id: u8) -> bool {
        self.present & bit(id) != 0
    }

    /// The ids of all blocks, in order.
    pub(super) fn ids(&self) -> impl Iterator<Item = u8> + use<P> {
        let present = self.present;
        (0..(u64::BITS - present.leading_zeros()) as u8).filter(move |&id| present & bit(id) != 0)
    }

    /// Finds a block. Any but the first is parsed again, into `slot`.
    #[inline]
    fn find<'s>(&self, id: u8, slot: &'s mut Option<Block<'a>>) -> Result<&'s Block<'a>, Unsupported> {
        if let Some(first) = self.first.filter(|first| first.id == id) {
            return Ok(first);
        }
        *slot = self.find_later(id);
        slot.as_ref().ok_or(Unsupported::Blocks)
    }

    #[inline(never)]
    fn find_later(&self, id: u8) -> Option<Block<'a>> {
        self.record.block(id)
    }

    /// The page number of a block.
    #[inline]
    pub(super) fn number(&self, id: u8) -> Result<u32, Unsupported> {
        Ok(self.find(id, &mut None)?.number)
    }

    /// Checks that a block is the page of the visibility map that covers `heap_block`.
    pub(super) fn check_map_covers(&self, id: u8, heap_block: u32) -> Result<(), Unsupported> {
        let slot = &mut None;
        let block = self.find(id, slot)?;
        let covers = block.fork == Fork::Visibility && block.number == visibility::map_block(heap_block);
        if covers { Ok(()) } else { Err(Unsupported::Blocks) }
    }

    pub(super) fn report(&mut self, effect: Effect) {
        self.pass.report(effect);
    }

    /// Reports that the heap page of block `id` loses bits on a map page that the record does not reference.
    pub(super) fn clear_visibility(&mut self, id: u8, bits: u8) -> Result<(), Unsupported> {
        let slot = &mut None;
        let block = self.find(id, slot)?;
        self.report(Effect::ClearVisibility { rel: block.rel, heap_block: block.number, bits });
        Ok(())
    }

    /// Names a block, which must be there. `parse` must read all of its data. The methods below are shorthands.
    #[inline]
    pub(super) fn block<T>(
        &mut self,
        id: u8,
        mode: Mode,
        parse: impl FnOnce(&mut Reader<'a>) -> Result<T, Unsupported>,
        change: impl FnOnce(&mut Page, T) -> Result<Stamp, PageError>,
    ) -> Result<(), Unsupported> {
        self.seen |= bit(id);
        if !self.pass.wants(id) {
            return Ok(());
        }
        let slot = &mut None;
        let block = self.find(id, slot)?;
        let forbidden = if has_image(block) { Mode::Init } else { Mode::Image };
        if mode == forbidden || block.will_init != (mode == Mode::Init) {
            return Err(Unsupported::Blocks);
        }
        let parse_all = || {
            let mut data = Reader::new(block.data);
            let parsed = parse(&mut data)?;
            data.finish().map(|()| parsed)
        };
        self.pass.block(block, self.end(), mode, parse_all, change)
    }

    /// Builds a page on an empty one with the special area `fresh` or, given none, edits the page.
    #[inline]
    pub(super) fn init_or_edit<T>(
        &mut self,
        id: u8,
        fresh: Option<impl Layout>,
        parse: impl FnOnce(&mut Reader<'a>) -> Result<T, Unsupported>,
        change: impl FnOnce(&mut Page, T) -> Result<(), PageError>,
    ) -> Result<(), Unsupported> {
        self.block(id, if fresh.is_some() { Mode::Init } else { Mode::Edit }, parse, |page, parsed| {
            if let Some(special) = fresh {
                page.init(special);
            }
            change(page, parsed).map(|()| Stamp::Yes)
        })
    }

    #[inline]
    pub(super) fn edit_with<T>(
        &mut self,
        id: u8,
        parse: impl FnOnce(&mut Reader<'a>) -> Result<T, Unsupported>,
        change: impl FnOnce(&mut Page, T) -> Result<(), PageError>,
    ) -> Result<(), Unsupported> {
        self.init_or_edit(id, None::<()>, parse, change)
    }

    /// Edits a page whose block has no data.
    #[inline]
    pub(super) fn edit(
        &mut self,
        id: u8,
        change: impl FnOnce(&mut Page) -> Result<(), PageError>,
    ) -> Result<(), Unsupported> {
        self.edit_with(id, no_data, |page, ()| change(page))
    }

    pub(super) fn edit_special<S: Layout>(
        &mut self,
        id: u8,
        change: impl FnOnce(&mut S),
    ) -> Result<(), Unsupported> {
        self.edit(id, |page| page.special().map(change))
    }

    pub(super) fn edit_special_even_image<S: Layout>(
        &mut self,
        id: u8,
        change: impl FnOnce(&mut S),
    ) -> Result<(), Unsupported> {
        self.block(id, Mode::EditEvenImage, no_data, |page, ()| {
            page.special().map(change).map(|()| Stamp::Yes)
        })
    }

    pub(super) fn init_with<T>(
        &mut self,
        id: u8,
        special: impl Layout,
        parse: impl FnOnce(&mut Reader<'a>) -> Result<T, Unsupported>,
        fill: impl FnOnce(&mut Page, T) -> Result<(), PageError>,
    ) -> Result<(), Unsupported> {
        self.init_or_edit(id, Some(special), parse, fill)
    }

    /// Builds a page whose block has no data.
    pub(super) fn init(
        &mut self,
        id: u8,
        special: impl Layout,
        fill: impl FnOnce(&mut Page) -> Result<(), PageError>,
    ) -> Result<(), Unsupported> {
        self.init_with(id, special, no_data, |page, ()| fill(page))
    }

    /// Names a block that must have an image.
    pub(super) fn image(&mut self, id: u8) -> Result<(), Unsupported> {
        self.block(id, Mode::Image, no_data, |_, ()| Ok(Stamp::No))
    }

    /// Names a block that changes only if it has an image.
    pub(super) fn lock(&mut self, id: u8) -> Result<(), Unsupported> {
        self.block(id, Mode::Lock, no_data, |_, ()| Ok(Stamp::No))
    }
}

/// The parser for a block that has no data.
#[inline]
pub(super) fn no_data(_: &mut Reader) -> Result<(), Unsupported> {
    Ok(())
}
