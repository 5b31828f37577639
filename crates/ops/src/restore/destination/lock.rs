//! One restore at a time in any one folder.
//!
//! The lock is the kernel's, on the folder itself. It leaves no file, holds under every name that the folder has, and
//! ends with the process.

use std::collections::HashMap;
use std::fs::{File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use pgreel_base::refused;

pub(super) struct Locks {
    /// By device and inode.
    held: HashMap<(u64, u64), File>,
    /// A dry run only looks whether a folder is free.
    only_looks: bool,
}

impl Locks {
    pub(super) fn new(only_looks: bool) -> Locks {
        Locks { held: HashMap::new(), only_looks }
    }

    /// Locks a folder if it exists, and says whether that is new. One that cannot be opened fails the check for access.
    pub(super) fn take(&mut self, folder: &Path) -> Result<bool> {
        let Ok(file) = File::open(folder.join(".")) else { return Ok(false) };
        let metadata = file.metadata()?;
        let key = (metadata.dev(), metadata.ino());
        if self.held.contains_key(&key) {
            return Ok(false);
        }
        match file.try_lock() {
            Ok(()) => self.held.extend((!self.only_looks).then_some((key, file))),
            Err(TryLockError::WouldBlock) => bail!(
                refused!("another restore is at work in {}", folder.display())
                    .with_hint("wait for it to end, or restore somewhere else.")
            ),
            Err(TryLockError::Error(error)) => {
                return Err(error).with_context(|| format!("cannot lock {}", folder.display()));
            }
        }
        Ok(true)
    }

    /// Makes and locks a folder, unless it was there to be locked and checked before.
    pub(super) fn make_and_take(&mut self, folder: &Path) -> Result<()> {
        super::make_folder(folder)?;
        ensure!(
            !self.take(folder)? || fs_err::read_dir(folder)?.next().is_none(),
            refused!("something else has begun to fill {}", folder.display())
        );
        Ok(())
    }
}
