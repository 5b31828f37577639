//! The ways in which servers compress page images, as far as they can be repeated here bit for bit.

use pgreel_pglz::{Signedness, Strategy};
use pgreel_wal::PAGE_SIZE;

use crate::input::scratch;
use crate::lz4;

/// The numbers are stored.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Method {
    SignedPglz = 1,
    UnsignedPglz = 2,
    Lz4 = 3,
}

impl Method {
    /// Whether `image` filled all of `page`. No decoder depends on this, so a library may do it.
    pub fn expand(self, image: &[u8], page: &mut [u8]) -> bool {
        match self {
            Self::Lz4 => lz4_flex::block::decompress_into(image, page).is_ok_and(|len| len == page.len()),
            Self::SignedPglz | Self::UnsignedPglz => pgreel_pglz::decompress(image, page).is_ok(),
        }
    }
}

/// Each is made when it is first needed.
#[derive(Default)]
pub(super) struct Compressors {
    signed: Option<pgreel_pglz::Compressor>,
    unsigned: Option<pgreel_pglz::Compressor>,
    lz4: Option<Box<lz4::Compressor>>,
    out: Vec<u8>,
}

impl Compressors {
    pub fn compress(&mut self, method: Method, page: &[u8]) -> Option<&[u8]> {
        let (pglz, signedness) = match method {
            Method::SignedPglz => (&mut self.signed, Signedness::Signed),
            Method::UnsignedPglz => (&mut self.unsigned, Signedness::Unsigned),
            Method::Lz4 => return Some(self.lz4.get_or_insert_with(lz4::Compressor::new).compress(page)),
        };
        let pglz = pglz.get_or_insert_with(|| pgreel_pglz::Compressor::new(Strategy::Default, signedness));
        let out = scratch(&mut self.out, 2 * PAGE_SIZE);
        pglz.compress(page, out).map(|len| &out[..len])
    }
}

/// The images that the encoder has expanded and compressed again to the same bytes, in order.
///
/// Reading the frame back need not compress them once more. If the decoder has rebuilt exactly the bytes that the
/// encoder gave to the same compressor, the result is known. Those bytes are not kept, since they can be many times the
/// frame's size, and expanding the image again is cheap.
#[derive(Default)]
pub(super) struct Reproduced {
    images: Vec<u8>,
    /// The method, the page's length and the image's.
    entries: Vec<(Method, usize, usize)>,
    /// The entry that the decoder should come to next, and where its image begins.
    next: Option<(usize, usize)>,
    page: Vec<u8>,
}

impl Reproduced {
    pub fn clear(&mut self) {
        self.images.clear();
        self.entries.clear();
    }

    pub fn push(&mut self, method: Method, page_len: usize, image: &[u8]) {
        self.images.extend_from_slice(image);
        self.entries.push((method, page_len, image.len()));
    }

    pub fn includes(&self, method: Method) -> bool {
        self.entries.iter().any(|entry| entry.0 == method)
    }

    /// Begins to offer the images from the first on, or stops offering them.
    pub fn offer(&mut self, on: bool) {
        self.next = on.then_some((0, 0));
    }

    /// The next image, if it is what `method` makes of `page`.
    pub fn take(&mut self, method: Method, page: &[u8]) -> Option<&[u8]> {
        let (entry, start) = self.next?;
        let &(known_method, page_len, image_len) = self.entries.get(entry)?;
        self.next = Some((entry + 1, start + image_len));
        let (image, known) = (&self.images[start..][..image_len], scratch(&mut self.page, page_len));
        (known_method == method && method.expand(image, known) && known == page).then_some(image)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const METHODS: [Method; 3] = [Method::SignedPglz, Method::UnsignedPglz, Method::Lz4];

    #[test]
    fn an_image_is_reused_only_for_the_same_page_and_method() {
        let page = "to be or not to be, ".repeat(50).into_bytes();
        for method in METHODS {
            let image = Compressors::default().compress(method, &page).unwrap().to_vec();
            let mut reproduced = Reproduced::default();
            reproduced.push(method, page.len(), &image);
            assert_eq!(reproduced.take(method, &page), None, "it was not asked to offer them");
            let mut first = |method, page: &[u8]| {
                reproduced.offer(true);
                reproduced.take(method, page).map(<[u8]>::to_vec)
            };
            for other in METHODS {
                assert_eq!(first(other, &page), (other == method).then(|| image.clone()));
            }
            assert_eq!(first(method, &page[..page.len() - 1]), None);
            for at in 0..page.len() {
                let mut changed = page.clone();
                changed[at] ^= 1;
                assert_eq!(first(method, &changed), None, "byte {at}");
            }
        }
    }
}
