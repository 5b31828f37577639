//! The file that marks a directory in which a restore has begun and not finished.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use pgreel_base::if_there;
use pgreel_repo::SystemId;

use crate::datadir::replace_file;
use crate::restore::path_of;

pub(super) const NAME: &str = "pgreel-restore-unfinished";

/// On disk: the system identifier, and with `added` a zero byte after it and after each path.
pub(super) struct Unfinished {
    pub system_id: SystemId,
    /// Over an old copy: what the restore adds beside the server's own files. All else there is the old copy's. In a
    /// directory that was empty this is `None`, since everything comes from the backup.
    pub added: Option<BTreeSet<PathBuf>>,
}

impl Unfinished {
    pub(super) fn read(root: &Path) -> Result<Option<Unfinished>> {
        let Some(content) = if_there(fs_err::read(root.join(NAME)))? else { return Ok(None) };
        let mut fields = content.split(|&byte| byte == 0);
        let system_id = fields.next().and_then(|id| str::from_utf8(id).ok()?.trim().parse().ok());
        let added =
            content.contains(&0).then(|| fields.filter(|path| !path.is_empty()).map(path_of).collect());
        Ok(system_id.map(|id| Unfinished { system_id: SystemId(id), added }))
    }

    pub(super) fn write(&self, root: &Path) -> Result<()> {
        let mut content = self.system_id.to_string().into_bytes();
        if let Some(added) = &self.added {
            content.push(0);
            content.extend(added.iter().flat_map(|path| [path.as_os_str().as_bytes(), &[0]].concat()));
        }
        replace_file(&root.join(NAME), &content)
    }

    pub(super) fn remove(root: &Path) -> Result<()> {
        fs_err::remove_file(root.join(NAME))?;
        Ok(pgreel_base::sync_folder(root)?)
    }
}
