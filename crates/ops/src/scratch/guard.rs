//! Clearing a scratch directory when its process ends without unwinding.
//!
//! A signal that can be caught calls [`clear_scratch_for_exit`]. For all others, a second process waits for the
//! directory's lock, which the kernel releases with the first.

use std::io;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard};

use pgreel_base::lock;

use super::directory::{Place, ScratchDirectory, clear};

/// The guarded directories of this process. It is locked while one is made or cleared.
static GUARDED: Mutex<Vec<(PathBuf, Place)>> = Mutex::new(Vec::new());

/// Taken before a directory is made, so that a signal waits until it can clear that one too.
pub(super) struct PendingGuard(MutexGuard<'static, Vec<(PathBuf, Place)>>);

impl PendingGuard {
    pub fn new() -> PendingGuard {
        PendingGuard(lock(&GUARDED))
    }

    pub fn start(mut self, executable: &Path, root: &Path, place: &Place) -> io::Result<Guard> {
        let mut waiter = Command::new(executable);
        // A signal to the whole job must not reach it, and it must not hold the job's pipes open.
        waiter.arg("clear-scratch").arg(root).process_group(0);
        let waiter = waiter.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        self.0.push((root.to_owned(), place.clone()));
        Ok(Guard { root: root.to_owned(), waiter })
    }
}

pub(super) struct Guard {
    root: PathBuf,
    waiter: Child,
}

impl Guard {
    /// Leaves the clearing to the caller. A signal does not end the process until the result is dropped.
    pub fn claim(&self) -> impl Sized + use<> {
        let mut guarded = lock(&GUARDED);
        guarded.retain(|(root, _)| *root != self.root);
        guarded
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        let _ = self.waiter.kill().and_then(|()| self.waiter.wait());
    }
}

/// Stops the servers and removes the guarded directories of a process that is about to end. From then on, any thread
/// that drops one blocks for ever, so that none reports the loss of its server.
pub fn clear_scratch_for_exit() {
    let guarded = lock(&GUARDED);
    guarded.iter().for_each(|(root, place)| clear(root, place));
    std::mem::forget(guarded);
}

/// Waits until the process of a scratch directory has ended, and clears what it has left.
pub fn clear_scratch_once_abandoned(root: &Path) {
    drop(ScratchDirectory::take_over(root, |owner| owner.lock().is_ok()));
}
