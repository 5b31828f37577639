//! PostgreSQL's pglz compression, bit for bit.

#![warn(missing_docs)]

mod compress;
mod decompress;
mod format;
mod strategy;

pub use compress::Compressor;
pub use decompress::{Error, decompress, decompress_prefix, max_prefix_input};
pub use strategy::{Signedness, Strategy};
