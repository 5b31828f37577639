/// `len` bytes of `buffer` that begin at a page boundary, to read a file into.
///
/// A large allocation begins 16 bytes past one. The kernel copies from the page cache to such an address four times
/// slower on AMD processors.
pub fn aligned(buffer: &mut Vec<u8>, len: usize) -> &mut [u8] {
    const PAGE: usize = 4096;
    if buffer.len() < len + PAGE {
        *buffer = vec![0; len + PAGE];
    }
    let start = buffer.as_ptr().addr().wrapping_neg() % PAGE;
    &mut buffer[start..][..len]
}
