//! Whether this user can do what a restore will do, asked before it does anything.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use pgreel_base::refused;
use rustix::fs::{Access, access};
use rustix::io::Errno;

const FULL: Access = Access::READ_OK.union(Access::WRITE_OK).union(Access::EXEC_OK);

/// The path itself, or else the nearest folder above it that exists.
pub(super) fn nearest(path: &Path) -> &Path {
    path.ancestors().find(|path| path.exists()).unwrap_or(path)
}

/// Whether this user can write into a folder, or make it.
pub(in crate::restore) fn can_write_into(folder: &Path) -> bool {
    access(nearest(folder), Access::WRITE_OK).is_ok()
}

/// Fails unless this user can list a folder and change what is in it, or can make it.
pub(super) fn ensure_writable(folder: &Path) -> Result<()> {
    let existing = nearest(folder);
    ensure!(existing.is_dir(), refused!("{} is not a directory", existing.display()));
    if let Err(error) = access(existing, if existing == folder { FULL } else { Access::WRITE_OK }) {
        bail!(refused!("cannot write into {}: {error}", existing.display()).with_hint(how_to_own(folder)));
    }
    Ok(())
}

/// The server insists on owning its data directory and tablespaces, and only an owner can set their mode.
pub(super) fn ensure_ownable(folder: &Path) -> Result<()> {
    ensure_writable(folder)?;
    let user = rustix::process::geteuid();
    let is_foreign = folder.metadata().is_ok_and(|found| found.uid() != user.as_raw());
    ensure!(
        user.is_root() || !is_foreign,
        refused!("{} belongs to another user", folder.display()).with_hint(how_to_own(folder))
    );
    Ok(())
}

fn how_to_own(folder: &Path) -> String {
    let folder = crate::shell_text(&folder.to_string_lossy());
    format!(
        "choose another place, or give it to the server's user: `sudo install -d -o postgres -m 700 {folder}`."
    )
}

/// Fails if a file could not be removed or replaced even from a writable folder.
pub(in crate::restore) fn ensure_replaceable(path: &Path) -> Result<()> {
    match access(path, Access::WRITE_OK) {
        Err(Errno::PERM | Errno::ROFS) if !path.is_symlink() => bail!(
            refused!("cannot replace {}", path.display())
                .with_hint("it is immutable, or mounted read-only. Lift that, and restore again.")
        ),
        _ => Ok(()),
    }
}
