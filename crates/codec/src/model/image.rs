//! Page images in records. One that pglz compressed is expanded, if compressing it again gives the same bytes.

use std::ops::Range;

use pgreel_pglz::{Compressor, Signedness, Strategy};
use pgreel_wal::PAGE_SIZE;
use pgreel_wal::layout::ImageHeader;

use super::page::{Page, PageModel, Relation};
use crate::input::scratch;
use crate::table::Channel;

const COMPRESSED: u8 = ImageHeader::PGLZ | ImageHeader::LZ4 | ImageHeader::ZSTD;
/// An image that shrank by more than this stays as it is, which bounds the work per byte of WAL.
const MAX_EXPANSION: usize = 32;

/// Which servers an expanded image can come from. Its choice is the position here plus one.
const SERVERS: [Signedness; 2] = [Signedness::Signed, Signedness::Unsigned];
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
    compressors: [Option<Compressor>; 2],
    /// The server that fitted last, which the encoder tries first.
    likely: usize,
    expanded: Vec<u8>,
    compressed: Vec<u8>,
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
        let expandable = flags & COMPRESSED == ImageHeader::PGLZ && len <= bytes.len() * MAX_EXPANSION;
        let [choice] = io.choice(tables, || [if expandable { self.expand(bytes, len) } else { OPAQUE }]);
        if choice == OPAQUE {
            io.row(tables + 1, bytes);
            return &[];
        }
        if !expandable || usize::from(choice) > SERVERS.len() {
            io.fail();
            return &[];
        }
        self.pages.code(io, relation, Page { bytes: scratch(&mut self.expanded, len), hole, block });
        if !C::ENCODING && len <= self.allowance && self.allowance > 0 {
            self.allowance -= len;
            self.places.push((id, self.kept.len()..self.kept.len() + len));
            self.kept.extend_from_slice(&self.expanded[..len]);
        } else if !C::ENCODING {
            match self.compress(usize::from(choice) - 1, len) {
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

    /// Expands `image` to `len` bytes, and finds the server that would compress them so.
    fn expand(&mut self, image: &[u8], len: usize) -> u8 {
        if pgreel_pglz::decompress(image, scratch(&mut self.expanded, len)).is_ok() {
            for server in [self.likely, 1 - self.likely] {
                if self.compress(server, len) == Some(image) {
                    self.likely = server;
                    return server as u8 + 1;
                }
            }
        }
        OPAQUE
    }

    fn compress(&mut self, server: usize, len: usize) -> Option<&[u8]> {
        let compressor = self.compressors[server]
            .get_or_insert_with(|| Compressor::new(Strategy::Default, SERVERS[server]));
        let out = scratch(&mut self.compressed, 2 * PAGE_SIZE);
        compressor.compress(&self.expanded[..len], out).map(|len| &out[..len])
    }

    /// Forgets what the encoder has learnt, so that its output depends on its input alone.
    pub fn reset(&mut self) {
        self.likely = 0;
    }
}
