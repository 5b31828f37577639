//! The rows of an old copy that no restore brings back.

use std::fs::{self, DirEntry};
use std::path::{Path, PathBuf};

/// Says that unlogged tables are emptied, if any has rows. `folders` hold the directories of databases.
pub(super) fn change(folders: impl Iterator<Item = PathBuf>) -> Option<String> {
    let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    let databases = folders.flat_map(|folder| entries(&folder));
    let has_rows = databases.flat_map(|database| entries(&database.path())).any(|file| marks_rows(&file));
    has_rows.then(|| "emptied the unlogged tables, whose rows are in no backup and no WAL".into())
}

/// Whether this is the init fork of a table with pages. That of an index or a sequence is not empty.
fn marks_rows(file: &DirEntry) -> bool {
    let name = file.file_name();
    let Some(main) = name.to_str().and_then(|name| name.strip_suffix("_init")) else { return false };
    file.metadata().is_ok_and(|init| init.len() == 0)
        && fs::metadata(file.path().with_file_name(main)).is_ok_and(|main| main.len() > 0)
}
