//! Files without a name, for what would take too much memory. They vanish with the process, however it ends.

use std::fs::File;
use std::io;
use std::path::PathBuf;

/// Not `/tmp`, which is often memory.
pub fn directory() -> PathBuf {
    std::env::var_os("TMPDIR").filter(|path| !path.is_empty()).map_or("/var/tmp".into(), PathBuf::from)
}

pub fn file() -> io::Result<File> {
    tempfile::tempfile_in(directory())
}

/// How many bytes are free on a file's disk.
pub fn room_for(file: &File) -> u64 {
    rustix::fs::fstatvfs(file).map_or(0, |disk| disk.f_bavail.saturating_mul(disk.f_frsize))
}
