//! Whether the backup's files fit.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, bail};
use pgreel_base::{Error, ErrorKind};
use rustix::fs::{statfs, statvfs};

use super::access::nearest;
use super::clearing::Usage;
use crate::restore::files::{EXT4, TMPFS, XFS};
use crate::scratch::reserve;

/// Refuses only what is certain to fail: replay may need more, and other file systems may compress.
/// Scratch work also leaves its reserve free.
pub(super) fn ensure_room<'a>(
    files: impl Iterator<Item = (&'a Path, u64)>,
    freed: &Usage,
    is_scratch: bool,
) -> Result<()> {
    let mut by_folder: HashMap<&Path, u64> = HashMap::new();
    for (path, size) in files {
        *by_folder.entry(path.parent().unwrap_or(path)).or_default() += size;
    }
    let mut by_device: HashMap<u64, (&Path, u64)> = HashMap::new();
    for (folder, size) in by_folder {
        let folder = nearest(folder);
        by_device.entry(fs_err::metadata(folder)?.dev()).or_insert((folder, 0)).1 += size;
    }
    for (device, (folder, size)) in by_device {
        if !matches!(statfs(folder)?.f_type, EXT4 | XFS | TMPFS) {
            continue;
        }
        let system = statvfs(folder)?;
        let blocks = if rustix::process::geteuid().is_root() { system.f_bfree } else { system.f_bavail };
        let room =
            blocks.saturating_mul(system.f_frsize).saturating_add(freed.get(&device).copied().unwrap_or(0));
        let kept =
            if is_scratch { reserve::reserve_of(system.f_blocks.saturating_mul(system.f_frsize)) } else { 0 };
        // A tmpfs without a limit reports no blocks at all.
        if size.saturating_add(kept) <= room || system.f_blocks == 0 {
            continue;
        }
        let message = format!("the backup does not fit into the file system of {}", folder.display());
        let error = Error::new(ErrorKind::Full, message).with_detail(format!(
            "It needs {} MB there, and there is room for {} MB.",
            size.div_ceil(1 << 20),
            room.saturating_sub(kept) >> 20
        ));
        bail!(match is_scratch {
            true => error
                .with_detail(format!("Scratch work leaves {} MB free for others.", kept >> 20))
                .with_hint(reserve::HINT),
            false => error,
        });
    }
    Ok(())
}
