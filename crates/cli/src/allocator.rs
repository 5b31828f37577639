//! Keeping the C library's allocator to what `--memory` allows.

/// glibc keeps apart what each thread has freed, in up to eight arenas a core. With the many threads that fill and empty
/// the caches of a server on the past, that doubles their memory. Call this before any thread is started.
pub fn share_freed_memory() {
    #[cfg(target_env = "gnu")]
    {
        use std::ffi::c_int;

        const M_ARENA_MAX: c_int = -8;
        // SAFETY: that is its type in glibc, and it takes any two numbers.
        unsafe extern "C" {
            safe fn mallopt(parameter: c_int, value: c_int) -> c_int;
        }
        mallopt(M_ARENA_MAX, 2);
    }
}
