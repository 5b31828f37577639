//! Starts writing dirty pages to the disk without waiting for them, so that the final sync finds little to do.

use std::fs::File;

#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
pub(super) fn start(file: &File, offset: u64, length: u64) {
    use std::os::fd::AsRawFd;

    // A failure is ignored: without the WAIT flags this call consumes no write error, so fsync still reports it.
    // SAFETY: the call takes no pointers, and the descriptor is open for as long as `file` is borrowed.
    unsafe { libc::sync_file_range(file.as_raw_fd(), offset as _, length as _, libc::SYNC_FILE_RANGE_WRITE) };
}

#[cfg(not(target_os = "linux"))]
pub(super) fn start(_file: &File, _offset: u64, _length: u64) {}
