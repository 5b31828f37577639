//! What the shim needs of libc and of the server.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

pub const EIO: c_int = 5;
pub const EBADF: c_int = 9;
pub const EACCES: c_int = 13;
pub const ECANCELED: c_int = 125;
pub const O_WRONLY: c_int = 1;
pub const O_ACCMODE: c_int = 3;
pub const O_TRUNC: c_int = 0o1000;

const RTLD_DEFAULT: *mut c_void = ptr::null_mut();
const RTLD_NEXT: *mut c_void = ptr::without_provenance_mut(usize::MAX);

#[repr(C)]
pub struct IoVec {
    pub base: *mut u8,
    pub len: usize,
}

unsafe extern "C" {
    fn dlsym(handle: *mut c_void, name: *const c_char) -> *mut c_void;
    safe fn __errno_location() -> *mut c_int;
}

pub fn errno() -> c_int {
    // SAFETY: libc gives the address of this thread's variable.
    unsafe { *__errno_location() }
}

pub fn set_errno(number: c_int) {
    // SAFETY: as above.
    unsafe { *__errno_location() = number }
}

/// The function that a wrapper hides.
pub struct Next {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl Next {
    pub const fn new(name: &'static CStr) -> Next {
        Next { name, address: AtomicPtr::new(ptr::null_mut()) }
    }

    pub fn address(&self) -> *mut c_void {
        if self.address.load(Relaxed).is_null() {
            // SAFETY: the name is a C string.
            let found = unsafe { dlsym(RTLD_NEXT, self.name.as_ptr()) };
            assert!(!found.is_null(), "libc lacks {:?}", self.name);
            self.address.store(found, Relaxed);
        }
        self.address.load(Relaxed)
    }
}

/// Whether the backend has been told to give up its query or to exit.
pub fn is_cancelled() -> bool {
    [c"QueryCancelPending", c"ProcDiePending"].into_iter().any(|name| {
        // SAFETY: the name is a C string, and the server declares both as `volatile sig_atomic_t`.
        unsafe {
            let flag = dlsym(RTLD_DEFAULT, name.as_ptr()).cast::<c_int>();
            !flag.is_null() && flag.read_volatile() != 0
        }
    })
}
