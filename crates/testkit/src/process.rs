//! The processes that a test started, and their descendants.

use std::fs;
use std::process::Child;

pub use nix::sys::signal::Signal;
use nix::unistd::Pid;

/// Sends a signal to one process. It is no error if the process has ended. SIGSTOP has taken effect on return.
pub fn signal(pid: u32, signal: Signal) {
    let sent = nix::sys::signal::kill(Pid::from_raw(pid.cast_signed()), signal);
    if sent.is_ok() && signal == Signal::SIGSTOP {
        crate::wait_until("every thread has stopped", || !has_active_thread(pid));
    }
}

fn has_active_thread(pid: u32) -> bool {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    threads
        .filter_map(|thread| fs::read_to_string(thread.path().join("stat")).ok())
        .any(|stat| stat.rsplit_once(") ").is_some_and(|(_, state)| state.starts_with(['R', 'S', 'D'])))
}

/// The parent of a process that is still running.
fn parent(pid: u32) -> Option<u32> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
    let ended = matches!(fields.next()?, "Z" | "X");
    if ended { None } else { fields.next()?.parse().ok() }
}

pub fn is_running(pid: u32) -> bool {
    parent(pid).is_some()
}

/// The running children of `root`, their children, and so on.
pub fn descendants(root: u32) -> Vec<u32> {
    let pids = crate::file_names("/proc".as_ref()).into_iter().filter_map(|name| name.parse().ok());
    let parents: Vec<(u32, u32)> = pids.filter_map(|pid| Some((pid, parent(pid)?))).collect();
    let mut family = vec![root];
    let mut next = 0;
    while let Some(&member) = family.get(next) {
        family.extend(parents.iter().filter(|(_, parent)| *parent == member).map(|(pid, _)| pid));
        next += 1;
    }
    family.split_off(1)
}

/// The file name of the program that a process runs.
pub fn name(pid: u32) -> Option<String> {
    Some(fs::read_to_string(format!("/proc/{pid}/comm")).ok()?.trim_end().to_owned())
}

/// The most memory that a running process has had resident, in bytes.
pub fn peak_memory(pid: u32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
}

/// Waits for a process to end, and returns its status and its [`peak_memory`].
pub fn wait_with_peak_memory(child: &mut Child) -> (std::process::ExitStatus, u64) {
    let mut memory = 0;
    loop {
        // The kernel keeps the peak, so only what the last moment adds is missed.
        memory = peak_memory(child.id()).unwrap_or(memory);
        match child.try_wait().expect("wait for a child") {
            Some(status) => return (status, memory),
            None => std::thread::sleep(std::time::Duration::from_millis(1)),
        }
    }
}

/// Ends `child` and its descendants with SIGKILL, as a power cut would, and waits until they are gone.
pub fn kill_tree(child: &mut Child) {
    if !matches!(child.try_wait(), Ok(None)) {
        return;
    }
    // Stopped, it can neither start more children nor react to their deaths.
    signal(child.id(), Signal::SIGSTOP);
    let family = descendants(child.id());
    family.iter().for_each(|&pid| signal(pid, Signal::SIGKILL));
    let _ = child.kill();
    let _ = child.wait();
    crate::wait_until("killed processes are gone", || !family.iter().copied().any(is_running));
}

/// A background process that is killed on drop.
#[derive(Debug)]
pub struct Background(pub Child);

impl Drop for Background {
    fn drop(&mut self) {
        kill_tree(&mut self.0);
    }
}
