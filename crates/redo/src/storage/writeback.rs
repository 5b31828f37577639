//! Keeps the disk busy during replay, so that the final sync finds little to do.
//!
//! Asking for writeback blocks while the disk's queue is full, and much of what a bulk load writes is changed again
//! or dropped. So a thread of its own asks, at the disk's pace, and what it does not get to is left to that sync.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};

const QUEUED_RANGES: usize = 4096;

/// Sends ranges of files on their way to the disk.
pub struct Writeback {
    queue: SyncSender<(PathBuf, Range<u64>)>,
    /// The thread gives up on its queue when this is gone.
    _wanted: Arc<()>,
}

impl Writeback {
    pub fn new() -> io::Result<Self> {
        let (queue, ranges) = sync_channel::<(PathBuf, Range<u64>)>(QUEUED_RANGES);
        let wanted = Arc::new(());
        let owner = Arc::downgrade(&wanted);
        std::thread::Builder::new().name("writeback".to_owned()).spawn(move || {
            for (path, range) in ranges.into_iter().take_while(|_| owner.strong_count() > 0) {
                // The relation may have been dropped since.
                if let Ok(file) = File::open(path) {
                    start(&file, range);
                }
            }
        })?;
        Ok(Self { queue, _wanted: wanted })
    }

    /// Never waits. If the disk is far behind, the request is forgotten.
    pub fn request(&self, path: PathBuf, range: Range<u64>) {
        let _ = self.queue.try_send((path, range));
    }
}

#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
fn start(file: &File, range: Range<u64>) {
    use std::os::fd::AsRawFd;

    let (offset, length) = (range.start as _, (range.end - range.start) as _);
    // A failure is ignored: without the WAIT flags this call consumes no write error, so fsync still reports it.
    // SAFETY: the call takes no pointers, and the descriptor is open for as long as `file` is borrowed.
    unsafe { libc::sync_file_range(file.as_raw_fd(), offset, length, libc::SYNC_FILE_RANGE_WRITE) };
}

#[cfg(not(target_os = "linux"))]
fn start(_file: &File, _range: Range<u64>) {}
