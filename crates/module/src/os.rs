//! What the standard library lacks: signals, `poll`, and a clean start for a child.

use std::ffi::{c_int, c_short, c_ulong, c_void};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::process::{CommandExt, parent_id};
use std::process::Command;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{fs, io, ptr};

const SIGKILL: c_ulong = 9;
const SIGUSR2: c_int = 12;
const LAST_SIGNAL: c_int = 64;
const SIG_DFL: usize = 0;
const SIG_IGN: usize = 1;
const SIG_SETMASK: c_int = 2;
const F_SETFD: c_int = 2;
const F_SETFL: c_int = 4;
const FD_CLOEXEC: c_int = 1;
const O_NONBLOCK: c_int = 0o4000;
const POLLIN: c_short = 1;
const PR_SET_PDEATHSIG: c_int = 1;

/// A handler of either form. One that takes only the signal's number, as before PostgreSQL 19, never looks at the
/// registers that hold the other two arguments.
type Handler = extern "C" fn(c_int, *mut c_void, *mut c_void);

/// Room for a `struct sigaction`, of which only the first field is read or changed.
#[repr(C)]
struct SigAction {
    handler: usize,
    rest: [u64; 31],
}

#[repr(C)]
struct PollFd {
    fd: c_int,
    events: c_short,
    returned_events: c_short,
}

unsafe extern "C" {
    fn fcntl(fd: c_int, command: c_int, ...) -> c_int;
    fn poll(fds: *mut PollFd, count: c_ulong, timeout_ms: c_int) -> c_int;
    fn prctl(option: c_int, ...) -> c_int;
    fn sigaction(signal: c_int, new: *const SigAction, old: *mut SigAction) -> c_int;
    fn signal(signal: c_int, handler: usize) -> usize;
    fn sigprocmask(how: c_int, new: *const [u64; 16], old: *mut [u64; 16]) -> c_int;
}

static SIGUSR2_SEEN: AtomicBool = AtomicBool::new(false);
static SERVER_HANDLER: OnceLock<Handler> = OnceLock::new();

/// Starts to take note of SIGUSR2, which still reaches the server's own handler.
pub fn watch_sigusr2() {
    extern "C" fn note(number: c_int, info: *mut c_void, context: *mut c_void) {
        SIGUSR2_SEEN.store(true, Relaxed);
        if let Some(handler) = SERVER_HANDLER.get() {
            handler(number, info, context);
        }
    }
    let mut current = SigAction { handler: SIG_DFL, rest: [0; 31] };
    // SAFETY: `current` is larger than the C struct. `note` is installed with the server's own flags and mask, so it
    // gets the arguments that the server's handler expects, and only once it has that handler to call.
    unsafe {
        sigaction(SIGUSR2, ptr::null(), &mut current);
        if current.handler > SIG_IGN
            && SERVER_HANDLER.set(std::mem::transmute::<usize, Handler>(current.handler)).is_ok()
        {
            current.handler = note as Handler as usize;
            sigaction(SIGUSR2, &current, ptr::null_mut());
        }
    }
}

pub fn sigusr2_seen() -> bool {
    SIGUSR2_SEEN.load(Relaxed)
}

/// Waits until `fd` has data or is closed. False after `timeout` or a signal.
pub fn wait_readable(fd: impl AsFd, timeout: Duration) -> bool {
    let mut request = PollFd { fd: fd.as_fd().as_raw_fd(), events: POLLIN, returned_events: 0 };
    // SAFETY: one valid entry, as the count says.
    unsafe { poll(&mut request, 1, timeout.as_millis().try_into().unwrap_or(c_int::MAX)) > 0 }
}

pub fn set_nonblocking(pipe: impl AsFd) -> io::Result<()> {
    // SAFETY: the descriptor is open, and this command takes an integer.
    match unsafe { fcntl(pipe.as_fd().as_raw_fd(), F_SETFL, O_NONBLOCK) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// Makes the child inherit none of the server's descriptors or signal settings, and die with this process.
///
/// It gets its own process group, because an immediate shutdown sends SIGQUIT to ours, which would have it dump
/// core into the data directory.
pub fn isolate(command: &mut Command) {
    let parent = std::process::id();
    let open: Vec<RawFd> = match fs::read_dir("/proc/self/fd") {
        Ok(entries) => entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect(),
        Err(_) => (0..1024).collect(),
    };
    // SAFETY: between fork and exec this only makes system calls. Those on closed descriptors, and on signals
    // that cannot be handled, fail harmlessly.
    unsafe {
        command.process_group(0).pre_exec(move || {
            for &fd in open.iter().filter(|&&fd| fd > 2) {
                fcntl(fd, F_SETFD, FD_CLOEXEC);
            }
            for number in 1..=LAST_SIGNAL {
                signal(number, SIG_DFL);
            }
            sigprocmask(SIG_SETMASK, &[0; 16], ptr::null_mut());
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            // A parent that died before that call sends no signal.
            if parent_id() == parent { Ok(()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
        });
    }
}
