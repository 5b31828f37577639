//! Whether the server that left a `postmaster.pid` is dead.
//!
//! That its process cannot be seen proves nothing: it may run in another container, or on another host that mounts the
//! directory.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, ensure};
use pgreel_base::{if_there, refused};
use rustix::fs::{FsWord, statfs};

use super::provenance::Provenance;
use crate::restore::files::{EXT4, TMPFS, XFS};

const BTRFS: FsWord = 0x9123_683E;
const ZFS: FsWord = 0x2FC1_2FC1;
/// A server makes its shared memory within so many seconds of its start.
const SECONDS_TO_START: i64 = 600;
/// A server tries its directory's inode as the key of its shared memory, and then the next numbers that are free.
const KEYS_TRIED: u32 = 64;

/// The System V segment to which every process of a server is attached.
#[derive(Clone, Copy)]
struct SharedMemory {
    key: u32,
    id: i64,
    server_started: i64,
}

impl SharedMemory {
    fn named_in(lock_file: &str) -> Option<SharedMemory> {
        let lines: Vec<&str> = lock_file.lines().collect();
        let (key, id) = lines.get(6)?.trim().split_once(' ')?;
        Some(SharedMemory {
            key: key.parse::<u64>().ok()? as u32,
            id: id.trim().parse().ok()?,
            server_started: lines[2].trim().parse().ok()?,
        })
    }

    /// How many processes use it, if it exists here. Another namespace or host can have given out the same numbers.
    fn users(self) -> Option<i64> {
        fs::read_to_string("/proc/sysvipc/shm").ok()?.lines().find_map(|line| {
            let columns: Vec<i64> = line.split_whitespace().map_while(|word| word.parse().ok()).collect();
            let [key, id, _, _, _, _, users, _, _, _, _, _, _, made, ..] = columns[..] else { return None };
            let is_of_that_start = (0..SECONDS_TO_START).contains(&made.saturating_sub(self.server_started));
            (key as u32 == self.key && id == self.id && is_of_that_start).then_some(users)
        })
    }
}

/// Fails if the directory has a lock file whose server may be alive.
pub(super) fn ensure_stale(root: &Path, provenance: &Provenance) -> Result<()> {
    let path = root.join("postmaster.pid");
    let Some(content) = if_there(fs_err::read(&path))? else { return Ok(()) };
    let memory = SharedMemory::named_in(&String::from_utf8_lossy(&content));
    let is_local = matches!(statfs(root)?.f_type, EXT4 | XFS | TMPFS | BTRFS | ZFS);
    let (file, directory) = (fs_err::metadata(&path)?, fs_err::metadata(root)?);

    let is_copied = memory.is_some_and(|SharedMemory { key, .. }| {
        let is_its_source = |original: Metadata| {
            original.ino() as u32 == key
                && (original.dev(), original.ino()) != (directory.dev(), directory.ino())
        };
        provenance.original.as_ref().is_some_and(|path| fs::metadata(path).is_ok_and(is_its_source))
            || (is_local && key.wrapping_sub(directory.ino() as u32) >= KEYS_TRIED)
    });
    let has_ended = match memory.and_then(SharedMemory::users) {
        Some(users) => users == 0,
        None => is_local && boot_time().is_some_and(|boot| file.mtime() < boot),
    };
    ensure!(
        is_copied || has_ended,
        refused!("a server may be running in {}", root.display())
            .with_detail("It has a postmaster.pid whose process cannot be seen from here, and nothing proves that it has ended.")
            .with_hint(format!(
                "stop that server. If none runs in this directory on any host or in any container, remove {}.",
                path.display()
            ))
    );
    Ok(())
}

fn boot_time() -> Option<i64> {
    fs::read_to_string("/proc/stat").ok()?.lines().find_map(|line| line.strip_prefix("btime ")?.parse().ok())
}
