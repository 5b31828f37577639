//! Ending on SIGINT, SIGTERM and SIGHUP without leaving a lease or a scratch server behind.

use std::ffi::c_int;
use std::process::{Child, ExitStatus};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use pgreel_base::lock;
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;
use signal_hook::low_level;

/// A store that does not answer delays the end no longer. Docker waits ten seconds before it kills.
const PATIENCE: Duration = Duration::from_secs(8);

/// The origin of a signal that a terminal has sent.
const SI_KERNEL: c_int = 0x80;

/// The user's command, while it runs.
static FOREGROUND: Mutex<Option<Pid>> = Mutex::new(None);

/// A signal releases this process's leases and ends it.
pub fn exit_on_signal() -> Result<()> {
    watch(Arc::new(AtomicBool::new(true)))
}

/// The first signal only sets the flag, for work that cleans up after itself. The second does as [`exit_on_signal`].
pub fn cancel_on_signal() -> Result<Arc<AtomicBool>> {
    let cancelled = Arc::new(AtomicBool::new(false));
    watch(cancelled.clone()).map(|()| cancelled)
}

/// Runs a command that has the terminal. Ctrl-C is its own affair, and a signal that ends this process ends it too.
pub fn run_in_foreground(start: impl FnOnce() -> Result<Child>) -> Result<ExitStatus> {
    // The command can be at work before its id is known here. A signal must wait for that.
    let mut foreground = lock(&FOREGROUND);
    let mut child = start()?;
    *foreground = Some(Pid::from_child(&child));
    drop(foreground);
    let status = child.wait().context("cannot wait for the command");
    *lock(&FOREGROUND) = None;
    status
}

/// Until the result is dropped, no command starts, and the end of this one is not taken for this process's result.
fn end_foreground() -> MutexGuard<'static, Option<Pid>> {
    let foreground = lock(&FOREGROUND);
    if let Some(command) = *foreground {
        let _ = kill_process(command, Signal::TERM);
    }
    foreground
}

fn watch(cancelled: Arc<AtomicBool>) -> Result<()> {
    let wanted = [SIGINT, SIGTERM, SIGHUP].into_iter().filter(|&signal| !is_ignored(signal));
    let mut signals = SignalsInfo::<WithRawSiginfo>::new(wanted).context("cannot handle signals")?;
    thread::spawn(move || {
        let ours = signals
            .forever()
            .filter(|it| (it.si_signo, it.si_code) != (SIGINT, SI_KERNEL) || lock(&FOREGROUND).is_none());
        let Some(signal) = ours.map(|it| it.si_signo).find(|_| cancelled.swap(true, Relaxed)) else { return };
        thread::spawn(move || {
            thread::sleep(PATIENCE);
            end_by(signal);
        });
        let _foreground = end_foreground();
        pgreel_ops::past::clear_scratch_for_exit();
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

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;

    use super::*;

    #[test]
    fn a_signal_ends_a_command_that_is_just_being_started() {
        let status = run_in_foreground(|| {
            let child = Command::new("sleep").arg("30").spawn()?;
            thread::spawn(|| drop(end_foreground()));
            // A busy host may hold this thread up here.
            thread::sleep(Duration::from_millis(200));
            Ok(child)
        });
        assert_eq!(status.unwrap().signal(), Some(SIGTERM));
    }
}
