//! Calls into the server. None may raise an ERROR, which would jump over Rust frames.

use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr;

const WARNING: c_int = 19;

unsafe extern "C" {
    static PostmasterPid: c_int;
    // Signal handlers set these three.
    static mut ConfigReloadPending: c_int;
    static mut ProcSignalBarrierPending: c_int;
    static mut ShutdownRequestPending: c_int;

    fn GetConfigOption(name: *const c_char, missing_ok: bool, restrict_privileged: bool) -> *const c_char;
    fn ProcessProcSignalBarrier();
    fn errstart(level: c_int, domain: *const c_char) -> bool;
    fn errmsg_internal(format: *const c_char, ...) -> c_int;
    fn errhint(format: *const c_char, ...) -> c_int;
    fn errfinish(file: *const c_char, line: c_int, function: *const c_char);
}

/// The server's major version, or zero if it will not say.
pub fn major() -> c_int {
    // SAFETY: with these flags it raises no error, and returns null or a C string that lasts until its next call.
    let number = unsafe {
        let text = GetConfigOption(c"server_version_num".as_ptr(), true, false);
        (!text.is_null()).then(|| CStr::from_ptr(text))
    };
    number.and_then(|number| number.to_str().ok()?.parse::<c_int>().ok()).unwrap_or(0) / 10_000
}

/// Writes a WARNING to the server's log.
pub fn warn(message: &str, hint: Option<&str>) {
    let text = |text: &str| CString::new(text.replace('\0', " ")).unwrap_or_default();
    let (message, hint) = (text(message), hint.map(text));
    // SAFETY: this is what `ereport` expands to. At this level `errfinish` returns.
    unsafe {
        if errstart(WARNING, ptr::null()) {
            errmsg_internal(c"%s".as_ptr(), message.as_ptr());
            if let Some(hint) = &hint {
                errhint(c"%s".as_ptr(), hint.as_ptr());
            }
            errfinish(c"pgreel".as_ptr(), 0, c"archive_file".as_ptr());
        }
    }
}

pub fn postmaster_is_alive() -> bool {
    // SAFETY: it was set before this process was forked, and never changes.
    std::os::unix::process::parent_id() == unsafe { PostmasterPid }.cast_unsigned()
}

/// Whether the archiver has had a SIGTERM, as when the machine shuts down.
pub fn termination_requested() -> bool {
    // SAFETY: a `volatile sig_atomic_t` in a process with one thread.
    unsafe { ptr::read_volatile(&raw const ShutdownRequestPending) != 0 }
}

/// Whether the archiver will read the configuration again once we return.
pub fn reload_requested() -> bool {
    // SAFETY: a `volatile sig_atomic_t` in a process with one thread.
    unsafe { ptr::read_volatile(&raw const ConfigReloadPending) != 0 }
}

/// Answers a request to close relation files. `DROP DATABASE` waits until every process has, this one included.
pub fn absorb_barrier() {
    // SAFETY: the archiver calls this between files, in the same state. It never opens a relation, so the work
    // is empty and cannot fail.
    unsafe {
        if ptr::read_volatile(&raw const ProcSignalBarrierPending) != 0 {
            ProcessProcSignalBarrier();
        }
    }
}
