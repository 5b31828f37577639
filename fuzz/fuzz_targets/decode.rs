//! Input: a codec's id, the original length in two bytes, then a frame.

#![no_main]

use std::cell::RefCell;

use pgreel_codec::{Codec, Coder};

thread_local! {
    // Reused as in production, so that whatever one bad frame leaves behind meets the next.
    static CODER: RefCell<Coder> = RefCell::default();
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&[id, low, high], frame)) = input.split_first_chunk() else { return };
    let Some(codec) = Codec::from_id(id) else { return };
    let len = u16::from_le_bytes([low, high]).into();
    let (mut first, mut second) = (vec![0; len], vec![0xFF; len]);
    CODER.with_borrow_mut(|coder| {
        let _ = coder.decode_records(codec, frame, len, |_, _, _| {});
        if coder.decode(codec, frame, &mut first).is_ok() {
            // The result may depend on neither the buffer's old content nor the frames before.
            assert_eq!(coder.decode(codec, frame, &mut second), Ok(()));
            assert!(first == second);
        }
    });
});
