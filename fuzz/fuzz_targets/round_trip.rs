//! Input: raw bytes for every codec, which also serve as a script.

#![no_main]

use std::cell::RefCell;

use pgreel_codec::{Codec, Coder};
use pgreel_fuzz::{Script, codecs};

thread_local! {
    static CODERS: RefCell<(Coder, Coder)> = RefCell::default();
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (framed, _) = Script::parse(input).frame();
    for codec in codecs().filter(|&codec| codec != Codec::Zstd) {
        round_trip(codec, input);
        round_trip(codec, &framed);
    }
});

fn round_trip(codec: Codec, original: &[u8]) {
    let (mut frame, mut decoded) = (Vec::new(), vec![0xAA; original.len()]);
    let mut read_back = decoded.clone();
    CODERS.with_borrow_mut(|(encoder, decoder)| {
        let codec = encoder.encode(codec, original, &mut frame);
        decoder.decode(codec, &frame, &mut decoded).unwrap();
        encoder.read_back(codec, &frame, &mut read_back).unwrap();
    });
    assert!(decoded == original && read_back == original, "{codec:?}");
}
