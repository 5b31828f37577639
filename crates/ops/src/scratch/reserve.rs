//! The free space that scratch work leaves alone, since the primary may have its data or its WAL on the same disk.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use pgreel_base::{Error, ErrorKind, Result};
use rustix::fs::statvfs;

const GB: u64 = 1 << 30;
/// No disk fills a gigabyte between two looks.
const PAUSE: Duration = Duration::from_millis(50);

pub(crate) const HINT: &str = "--scratch names a place with more room.";

/// Why a [`Watch`] has stopped this process's scratch work.
static SHORTAGE: OnceLock<Error> = OnceLock::new();

/// For a file system of this many bytes. A small one keeps most of its room for the work.
pub(crate) fn reserve_of(total: u64) -> u64 {
    (total / 20).clamp(GB, 10 * GB).min(total / 10)
}

/// The bytes that are free beyond the reserve. Fails if there are none.
pub(crate) fn spare_room(folder: &Path) -> Result<u64> {
    // A tmpfs without a limit reports no blocks at all.
    let Some(system) = statvfs(folder).ok().filter(|system| system.f_blocks > 0) else { return Ok(u64::MAX) };
    let [free, total] =
        [system.f_bavail, system.f_blocks].map(|blocks| blocks.saturating_mul(system.f_frsize));
    free.checked_sub(reserve_of(total)).ok_or_else(|| {
        Error::new(ErrorKind::Full, format!("the file system of {} is nearly full", folder.display()))
            .with_detail(format!(
                "Scratch work leaves {} MB free for others, and only {} MB were left.",
                reserve_of(total) >> 20,
                free >> 20
            ))
            .with_hint(HINT)
    })
}

/// Fails if scratch work was stopped for want of room. Whatever else has failed since then is only its result.
pub fn ensure_scratch_had_room() -> Result<()> {
    SHORTAGE.get().cloned().map_or(Ok(()), Err)
}

/// Looks at the free space until it is dropped.
pub(super) struct Watch(Option<(Sender<()>, JoinHandle<()>)>);

impl Watch {
    pub fn start(folder: PathBuf, stop_work: impl FnOnce() + Send + 'static) -> Watch {
        let (sender, dropped) = mpsc::channel();
        let thread = std::thread::spawn(move || {
            while dropped.recv_timeout(PAUSE) == Err(RecvTimeoutError::Timeout) {
                if let Err(error) = spare_room(&folder) {
                    SHORTAGE.get_or_init(|| error);
                    return stop_work();
                }
            }
        });
        Watch(Some((sender, thread)))
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.0.take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reserve_grows_with_the_file_system_within_bounds() {
        let totals = [5 * GB, 15 * GB, 100 * GB, 10_000 * GB];
        assert_eq!(totals.map(reserve_of), [GB / 2, GB, 5 * GB, 10 * GB]);
    }
}
