//! PostgreSQL's pglz compression, bit for bit.
//!
//! pglz is the default compression of TOAST values, and what `wal_compression = pglz` does to page images.
//! [`decompress`] reads it, [`decompress_prefix`] reads only the start, and a [`Compressor`] writes the very bytes
//! that a server would, giving up exactly where a server would.
//!
//! ```
//! use pgreel_pglz::{Compressor, decompress};
//!
//! let text = "to be or not to be, ".repeat(20);
//! let mut compressor = Compressor::default();
//! let mut packed = vec![0; text.len()];
//! let len = compressor.compress(text.as_bytes(), &mut packed).expect("this text repeats");
//!
//! let mut unpacked = vec![0; text.len()];
//! decompress(&packed[..len], &mut unpacked)?;
//! assert_eq!(unpacked, text.as_bytes());
//! # Ok::<(), pgreel_pglz::Error>(())
//! ```
//!
//! These functions deal in the bare stream. The original length is kept outside it: in the header of a TOAST
//! value, or implied by the hole of a page image.
//!
//! The compressor's output depends on the input, the [`Strategy`] and the [`Signedness`], and on nothing else: not
//! on the CPU, and not on the version of this crate. It is safe to store data expanded and rebuild the compressed
//! bytes later.
//!
//! No input causes a panic, and no call allocates. AVX2 is used where it is found at run time.

#![warn(missing_docs)]

mod compress;
mod decompress;
mod format;
mod history;
mod kernel;
mod strategy;
#[cfg(test)]
mod twins;

pub use compress::Compressor;
pub use decompress::{Error, decompress, decompress_prefix, max_prefix_input};
pub use strategy::{Signedness, Strategy};

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
