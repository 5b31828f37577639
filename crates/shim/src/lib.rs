//! The library that `pgreel open` preloads into its own server, so that pages come from a provider and not from disk.
//!
//! Each such file is a *placeholder*: sparse, of its true length, and of mode 0200. The kernel therefore refuses any read
//! of it, and one that this library misses is an error instead of zeros. When `open` is refused, the library opens the
//! placeholder for writing only. When `pread` is refused on that descriptor, it asks the provider. It keeps no state.

#[cfg(not(all(
    target_os = "linux",
    target_pointer_width = "64",
    not(any(target_arch = "mips64", target_arch = "sparc64"))
)))]
compile_error!("the shim needs 64-bit Linux with its generic error numbers");

mod client;
#[allow(unsafe_code)]
mod entry;
#[allow(unsafe_code)]
mod os;
mod protocol;
