//! Ending on SIGINT, SIGTERM and SIGHUP without leaving a lease behind.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level;

/// A store that does not answer delays the end no longer. Docker waits ten seconds before it kills.
const PATIENCE: Duration = Duration::from_secs(8);

/// A signal releases this process's leases and ends it.
pub fn exit_on_signal() -> Result<()> {
    watch(Arc::new(AtomicBool::new(true)))
}

/// The first signal only sets the flag, for work that cleans up after itself. The second does as [`exit_on_signal`].
pub fn cancel_on_signal() -> Result<Arc<AtomicBool>> {
    let cancelled = Arc::new(AtomicBool::new(false));
    watch(cancelled.clone()).map(|()| cancelled)
}

fn watch(cancelled: Arc<AtomicBool>) -> Result<()> {
    let wanted = [SIGINT, SIGTERM, SIGHUP].into_iter().filter(|&signal| !is_ignored(signal));
    let mut signals = Signals::new(wanted).context("cannot handle signals")?;
    thread::spawn(move || {
        let Some(signal) = signals.forever().find(|_| cancelled.swap(true, Relaxed)) else { return };
        thread::spawn(move || {
            thread::sleep(PATIENCE);
            end_by(signal);
        });
        pgreel_repo::release_leases_for_exit();
        end_by(signal);
    });
    Ok(())
}

/// As `nohup` has it for SIGHUP, and a shell for SIGINT in the background.
fn is_ignored(signal: c_int) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (signal - 1) & 1 == 1)
}

fn end_by(signal: c_int) -> ! {
    // A signal's default action does nothing to process 1.
    if std::process::id() != 1 {
        let _ = low_level::emulate_default_handler(signal);
    }
    low_level::exit(128 + signal)
}
