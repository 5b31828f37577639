//! Input: a page, or less, to compress.

#![no_main]

#[path = "../../crates/codec/src/lz4.rs"]
mod lz4;

use std::cell::RefCell;

thread_local! {
    static COMPRESSOR: RefCell<Box<lz4::Compressor>> = RefCell::new(lz4::Compressor::new());
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let page = &input[..input.len().min(pgreel_wal::PAGE_SIZE)];
    let expected = liblz4::block::compress(page, None, false).unwrap();
    COMPRESSOR.with_borrow_mut(|compressor| assert!(compressor.compress(page) == expected));
});
