//! Page images in records. One that pglz or lz4 compressed is expanded, if compressing it again gives the same bytes.

use std::ops::Range;

use pgreel_wal::PAGE_SIZE;
use pgreel_wal::layout::ImageHeader;

use super::method::{Compressors, Method, Reproduced};
use super::page::{Page, PageModel, Relation};
use crate::input::scratch;
use crate::table::Channel;

const COMPRESSED: u8 = ImageHeader::PGLZ | ImageHeader::LZ4 | ImageHeader::ZSTD;
/// An image that shrank by more than this stays as it is, which bounds the work per byte of WAL.
const MAX_EXPANSION: usize = 32;

/// The choice for an image that stays as it is. Any other is a [`Method`].
const OPAQUE: u8 = 0;

pub(super) struct Image<'a> {
    pub bytes: &'a mut [u8],
    /// That of its block in the record.
    pub id: u8,
    pub flags: u8,
    pub hole_offset: u16,
    /// Only recorded for a compressed image.
    pub hole_len: usize,
    pub block: u32,
}

#[derive(Default)]
pub(crate) struct ImageModel {
    pages: PageModel,
    compressors: Compressors,
    /// Whether the frame's codec knows [`Method::Lz4`].
    pub allows_lz4: bool,
    /// Whether unsigned pglz fitted last, so that the encoder tries it first.
    likely_unsigned: bool,
    reproduced: Reproduced,
    expanded: Vec<u8>,
    /// How many more bytes of images the decoder may leave expanded.
    allowance: usize,
    /// Those of the current record, and for each its block's id and its place here.
    kept: Vec<u8>,
    places: Vec<(u8, Range<usize>)>,
}

impl ImageModel {
    /// Uses the tables `tables` and `tables + 1`. Returns the page without its hole, or nothing if it is opaque.
    pub(super) fn code<'a, C: Channel>(
        &'a mut self,
        io: &mut C,
        relation: &mut Relation,
        tables: usize,
        image: Image<'a>,
    ) -> &'a [u8] {
        let Image { bytes, id, flags, hole_offset: hole, hole_len, block } = image;
        if flags & COMPRESSED == 0 {
            self.pages.code(io, relation, Page { bytes, hole, block });
            return bytes;
        }
        let len = PAGE_SIZE.saturating_sub(hole_len);
        let candidates = if len <= bytes.len() * MAX_EXPANSION { self.candidates(flags) } else { &[] };
        let [choice] =
            io.choice(tables, || [self.expand(candidates, bytes, len).map_or(OPAQUE, |method| method as u8)]);
        if choice == OPAQUE {
            io.row(tables + 1, bytes);
            return &[];
        }
        let Some(&method) = candidates.iter().find(|&&method| method as u8 == choice) else {
            io.fail();
            return &[];
        };
        self.pages.code(io, relation, Page { bytes: scratch(&mut self.expanded, len), hole, block });
        if !C::ENCODING && len <= self.allowance && self.allowance > 0 {
            self.allowance -= len;
            self.places.push((id, self.kept.len()..self.kept.len() + len));
            self.kept.extend_from_slice(&self.expanded[..len]);
        } else if !C::ENCODING {
            let page = &self.expanded[..len];
            match self.reproduced.take(method, page).or_else(|| self.compressors.compress(method, page)) {
                Some(compressed) if compressed.len() == bytes.len() => bytes.copy_from_slice(compressed),
                _ => io.fail(),
            }
        }
        &self.expanded[..len]
    }

    /// Has the decoder keep so many bytes of images expanded, and leave junk in their place in the records.
    pub fn allow_expanding(&mut self, bytes: usize) {
        self.allowance = bytes;
        self.forget_expanded();
    }

    #[inline]
    pub fn has_expanded(&self) -> bool {
        !self.places.is_empty()
    }

    /// The page of this block without its hole, if it was kept.
    pub fn expanded(&self, id: u8) -> Option<&[u8]> {
        self.places.iter().find(|(of, _)| *of == id).map(|(_, place)| &self.kept[place.clone()])
    }

    pub fn forget_expanded(&mut self) {
        self.kept.clear();
        self.places.clear();
    }

    /// The methods that an image with these flags may come from, the likelier first.
    fn candidates(&self, flags: u8) -> &'static [Method] {
        match flags & COMPRESSED {
            ImageHeader::PGLZ if self.likely_unsigned => &[Method::UnsignedPglz, Method::SignedPglz],
            ImageHeader::PGLZ => &[Method::SignedPglz, Method::UnsignedPglz],
            ImageHeader::LZ4 if self.allows_lz4 => &[Method::Lz4],
            _ => &[],
        }
    }

    /// Expands `image` to `len` bytes, and finds the method that would compress them so.
    fn expand(&mut self, candidates: &[Method], image: &[u8], len: usize) -> Option<Method> {
        let page = scratch(&mut self.expanded, len);
        if !candidates.first()?.expand(image, page) {
            return None;
        }
        let &method =
            candidates.iter().find(|&&method| self.compressors.compress(method, page) == Some(image))?;
        self.likely_unsigned = method == Method::UnsignedPglz;
        self.reproduced.push(method, len, image);
        Some(method)
    }

    /// Starts to encode a frame.
    pub fn forget_reproduced(&mut self) {
        self.reproduced.clear();
    }

    /// Whether the frame that was encoded last has an expanded lz4 image.
    pub fn reproduced_lz4(&self) -> bool {
        self.reproduced.includes(Method::Lz4)
    }

    /// Whether the decoder may take compressed images from the encoding of the last frame.
    pub fn reuse_reproduced(&mut self, on: bool) {
        self.reproduced.offer(on);
    }

    /// Forgets what the encoder has learnt, so that its output depends on its input alone.
    pub fn reset(&mut self) {
        self.likely_unsigned = false;
    }
}
