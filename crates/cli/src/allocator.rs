//! Keeping the C library's allocator to the memory that a command promises.

/// glibc keeps apart what each thread has freed, in up to eight arenas a core. With many threads that take turns to
/// read maps, or to fill the caches of a server on the past, that doubles the memory or worse. Call this before any thread
/// is started.
pub fn share_freed_memory() {
    #[cfg(target_env = "gnu")]
    glibc::mallopt(glibc::M_ARENA_MAX, 2);
}

/// Once glibc has seen a buffer of up to 32 MB freed, it keeps such buffers for each thread. Threads that take turns to
/// upload megabytes would then all hold their most at once.
pub fn return_large_buffers() {
    #[cfg(target_env = "gnu")]
    {
        glibc::mallopt(glibc::M_MMAP_THRESHOLD, 4 << 20);
        // The first call ends the tuning of this one too, and smaller buffers should be used again without page faults.
        glibc::mallopt(glibc::M_TRIM_THRESHOLD, 4 << 20);
    }
}

#[cfg(target_env = "gnu")]
mod glibc {
    use std::ffi::c_int;

    pub const M_TRIM_THRESHOLD: c_int = -1;
    pub const M_MMAP_THRESHOLD: c_int = -3;
    pub const M_ARENA_MAX: c_int = -8;

    // SAFETY: that is its type in glibc, and it takes any two numbers.
    unsafe extern "C" {
        pub safe fn mallopt(parameter: c_int, value: c_int) -> c_int;
    }
}
