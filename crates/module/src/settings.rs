//! The `pgreel.*` settings.

use std::ffi::{CStr, CString, OsStr, OsString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::ptr::{self, null};
use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicPtr};
use std::time::Duration;

use crate::abi;

const PGC_SIGHUP: c_int = 2;
const DEFAULT_STALL_TIMEOUT_MS: c_int = 10_000;
const DEFAULT_WORKER_TIMEOUT_MS: c_int = 300_000;

/// `pgreel module install` finds this marker in the file, and writes its own path and a zero byte after it.
const SLOT_MARKER: &[u8] = b"PGREEL-EXECUTABLE-SLOT:";
static SLOT: [u8; 4096] = padded(SLOT_MARKER);

static DEFAULT_EXECUTABLE: LazyLock<CString> = LazyLock::new(|| {
    // SAFETY: an ordinary static. The read is volatile because the file changes after compilation.
    let slot = unsafe { ptr::read_volatile(&raw const SLOT) };
    let path = CStr::from_bytes_until_nul(&slot[const { SLOT_MARKER.len() }..]).ok();
    path.filter(|path| !path.is_empty()).unwrap_or(c"pgreel").into()
});

// The server writes to these when it reloads its configuration.
static REPO: AtomicPtr<c_char> = AtomicPtr::new(ptr::null_mut());
static CONFIG: AtomicPtr<c_char> = AtomicPtr::new(ptr::null_mut());
static EXECUTABLE: AtomicPtr<c_char> = AtomicPtr::new(ptr::null_mut());
static STALL_TIMEOUT_MS: AtomicI32 = AtomicI32::new(DEFAULT_STALL_TIMEOUT_MS);
static WORKER_TIMEOUT_MS: AtomicI32 = AtomicI32::new(DEFAULT_WORKER_TIMEOUT_MS);

unsafe extern "C" {
    fn DefineCustomStringVariable(
        name: *const c_char,
        summary: *const c_char,
        description: *const c_char,
        value: *mut *mut c_char,
        default: *const c_char,
        context: c_int,
        flags: c_int,
        check_hook: *const c_void,
        assign_hook: *const c_void,
        show_hook: *const c_void,
    );
    fn DefineCustomIntVariable(
        name: *const c_char,
        summary: *const c_char,
        description: *const c_char,
        value: *mut c_int,
        default: c_int,
        min: c_int,
        max: c_int,
        context: c_int,
        flags: c_int,
        check_hook: *const c_void,
        assign_hook: *const c_void,
        show_hook: *const c_void,
    );
    fn MarkGUCPrefixReserved(prefix: *const c_char);
}

/// Makes the settings known to this process.
///
/// The server raises an ERROR here if a second copy of the library has defined them already. Nothing on the stack
/// needs dropping at that point, and no lock is held.
pub fn define() {
    let strings = [
        (c"pgreel.repo", c"The repository that WAL is archived to.", &REPO, c""),
        (c"pgreel.config", c"The configuration file of the archive worker.", &CONFIG, c""),
        (
            c"pgreel.executable",
            c"The program that runs the archive worker.",
            &EXECUTABLE,
            DEFAULT_EXECUTABLE.as_c_str(),
        ),
    ];
    let timeouts = [
        (
            c"pgreel.stall_timeout",
            c"How long a worker that archives nothing may hold up a shutdown or a reload.",
            &STALL_TIMEOUT_MS,
            DEFAULT_STALL_TIMEOUT_MS,
        ),
        (
            c"pgreel.worker_timeout",
            c"How long a worker may take over one file before it is replaced.",
            &WORKER_TIMEOUT_MS,
            DEFAULT_WORKER_TIMEOUT_MS,
        ),
    ];
    let unit_ms = abi::of_server().unit_ms;
    // SAFETY: every pointer is to a static, and the library is never unloaded.
    unsafe {
        for (name, summary, value, default) in strings {
            let (name, summary, value, default) =
                (name.as_ptr(), summary.as_ptr(), value.as_ptr(), default.as_ptr());
            DefineCustomStringVariable(
                name,
                summary,
                null(),
                value,
                default,
                PGC_SIGHUP,
                0,
                null(),
                null(),
                null(),
            );
        }
        for (name, summary, value, default) in timeouts {
            DefineCustomIntVariable(
                name.as_ptr(),
                summary.as_ptr(),
                null(),
                value.as_ptr(),
                default,
                100,
                c_int::MAX,
                PGC_SIGHUP,
                unit_ms,
                null(),
                null(),
                null(),
            );
        }
        MarkGUCPrefixReserved(c"pgreel".as_ptr());
    }
}

/// The worker's program and arguments, as the settings stand.
pub fn command_line() -> Vec<OsString> {
    let mut words = vec![text(&EXECUTABLE).unwrap_or_else(|| os_string(&DEFAULT_EXECUTABLE))];
    for (flag, setting) in [("--repo", &REPO), ("--config", &CONFIG)] {
        words.extend(text(setting).into_iter().flat_map(|value| [flag.into(), value]));
    }
    words.extend(["wal".into(), "worker".into()]);
    words
}

pub fn stall_timeout() -> Duration {
    Duration::from_millis(STALL_TIMEOUT_MS.load(Relaxed).unsigned_abs().into())
}

pub fn worker_timeout() -> Duration {
    Duration::from_millis(WORKER_TIMEOUT_MS.load(Relaxed).unsigned_abs().into())
}

fn text(setting: &AtomicPtr<c_char>) -> Option<OsString> {
    let value = setting.load(Relaxed);
    // SAFETY: the server keeps a C string there, and replaces it only between our callbacks.
    let value = (!value.is_null()).then(|| unsafe { CStr::from_ptr(value) })?;
    (!value.is_empty()).then(|| os_string(value))
}

fn os_string(text: &CStr) -> OsString {
    OsStr::from_bytes(text.to_bytes()).into()
}

/// `text`, followed by zero bytes.
pub const fn padded<const N: usize>(text: &[u8]) -> [u8; N] {
    let mut array = [0; N];
    array.split_at_mut(text.len()).0.copy_from_slice(text);
    array
}
