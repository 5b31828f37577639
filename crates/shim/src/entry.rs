//! The functions of libc that the shim takes the place of. Each calls libc first, and steps in only where that fails.
//!
//! The contract of each is that of the function of the same name.

use std::ffi::{CStr, OsStr, c_char, c_int, c_uint, c_void};
use std::fs::{self, File};
use std::mem::{ManuallyDrop, transmute};
use std::os::fd::FromRawFd;
use std::os::unix::ffi::OsStrExt;
use std::slice;

use crate::client;
use crate::os::{EACCES, EBADF, IoVec, Next, O_ACCMODE, O_TRUNC, O_WRONLY, errno, set_errno};

type Open = unsafe extern "C" fn(*const c_char, c_int, ...) -> c_int;
type Pread = unsafe extern "C" fn(c_int, *mut u8, usize, i64) -> isize;
type Preadv = unsafe extern "C" fn(c_int, *const IoVec, c_int, i64) -> isize;

static OPEN: Next = Next::new(c"open");
static PREAD: Next = Next::new(c"pread");
static PREADV: Next = Next::new(c"preadv");

/// The real one is variadic. Linux passes a third integer in the same register either way.
#[unsafe(no_mangle)]
unsafe extern "C" fn open(path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
    // SAFETY: that is the type of libc's function, which gets the caller's arguments. A path that it has refused with
    // EACCES is a C string.
    unsafe {
        let next = transmute::<*mut c_void, Open>(OPEN.address());
        let descriptor = next(path, flags, mode);
        if descriptor >= 0 || errno() != EACCES {
            return descriptor;
        }
        let found = fs::metadata(OsStr::from_bytes(CStr::from_ptr(path).to_bytes()));
        if flags & O_TRUNC == 0 && found.is_ok_and(|metadata| client::is_placeholder(&metadata)) {
            return next(path, flags & !O_ACCMODE | O_WRONLY, mode);
        }
    }
    set_errno(EACCES);
    -1
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pread(descriptor: c_int, buffer: *mut u8, len: usize, offset: i64) -> isize {
    // SAFETY: that is the type of libc's function, which gets the caller's arguments.
    unsafe {
        let length = transmute::<*mut c_void, Pread>(PREAD.address())(descriptor, buffer, len, offset);
        if length >= 0 || errno() != EBADF {
            return length;
        }
        provide(descriptor, &[IoVec { base: buffer, len }], offset)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn preadv(descriptor: c_int, parts: *const IoVec, count: c_int, offset: i64) -> isize {
    // SAFETY: that is the type of libc's function, which gets the caller's arguments. They hold `count` parts.
    unsafe {
        let length = transmute::<*mut c_void, Preadv>(PREADV.address())(descriptor, parts, count, offset);
        if length >= 0 || errno() != EBADF || count <= 0 {
            return length;
        }
        provide(descriptor, slice::from_raw_parts(parts, count as usize), offset)
    }
}

/// The parts must be valid for writing, and not overlap.
unsafe fn provide(descriptor: c_int, parts: &[IoVec], offset: i64) -> isize {
    let mut outcome = None;
    if let (0.., Ok(offset)) = (descriptor, u64::try_from(offset)) {
        // SAFETY: the descriptor is only looked at, and never closed.
        let file = ManuallyDrop::new(unsafe { File::from_raw_fd(descriptor) });
        let filled = parts.iter().filter(|part| part.len > 0);
        // SAFETY: the caller answers for the parts.
        let buffers = filled.map(|part| unsafe { slice::from_raw_parts_mut(part.base, part.len) });
        outcome = client::read(&file, &mut buffers.collect::<Vec<_>>(), offset);
    }
    match outcome.unwrap_or(Err(EBADF)) {
        Ok(length) => length as isize,
        Err(number) => {
            set_errno(number);
            -1
        }
    }
}

/// The names that a server built for large files or with `_FORTIFY_SOURCE` calls instead.
macro_rules! aliases {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = $call:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            // SAFETY: the contracts are the same.
            unsafe { $call }
        }
    )*};
}

aliases! {
    fn open64(path: *const c_char, flags: c_int, mode: c_uint) -> c_int = open(path, flags, mode);
    fn __open_2(path: *const c_char, flags: c_int) -> c_int = open(path, flags, 0);
    fn __open64_2(path: *const c_char, flags: c_int) -> c_int = open(path, flags, 0);
    fn pread64(file: c_int, to: *mut u8, len: usize, at: i64) -> isize = pread(file, to, len, at);
    fn __pread_chk(file: c_int, to: *mut u8, len: usize, at: i64, room: usize) -> isize = pread(file, to, len.min(room), at);
    fn __pread64_chk(file: c_int, to: *mut u8, len: usize, at: i64, room: usize) -> isize = pread(file, to, len.min(room), at);
    fn preadv64(file: c_int, parts: *const IoVec, count: c_int, at: i64) -> isize = preadv(file, parts, count, at);
}
