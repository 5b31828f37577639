//! What in a data directory is the server's, which a backup and WAL replace, and what is the operator's.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use pgreel_base::{if_there, refused};
use pgreel_datadir::{BackupLabel, ControlFile};
use pgreel_repo::backup::Manifest;

use super::{marker, provenance};
use crate::datadir::resolve;
use crate::restore::Placement;

const FOLDERS: [&str; 16] = [
    "base",
    "global",
    "pg_commit_ts",
    "pg_dynshmem",
    "pg_logical",
    "pg_multixact",
    "pg_notify",
    "pg_replslot",
    "pg_serial",
    "pg_snapshots",
    "pg_stat",
    "pg_subtrans",
    "pg_tblspc",
    "pg_twophase",
    "pg_xact",
    "orioledb_data",
];
/// They speak of one run, one backup or one recovery, and would mislead the next.
const PASSING_FILES: [&str; 9] = [
    BackupLabel::PATH,
    "backup_label.old",
    "backup_manifest",
    "tablespace_map",
    "tablespace_map.old",
    "postmaster.pid",
    "promote",
    "recovery.signal",
    "standby.signal",
];

fn top(path: &Path) -> &str {
    path.iter().next().and_then(OsStr::to_str).unwrap_or_default()
}

/// Whether a path, relative to the data directory, lies in the part that a restore replaces. `pg_wal` is apart.
pub(super) fn is_servers(path: &Path) -> bool {
    let top = top(path);
    FOLDERS.contains(&top) || PASSING_FILES.contains(&top) || top == "PG_VERSION"
}

pub(super) fn is_never_laid_down(path: &Path) -> bool {
    let top = top(path);
    PASSING_FILES.contains(&top)
        || ["pg_wal", marker::NAME, provenance::RECORD, crate::outside::FOLDER].contains(&top)
        || path == ControlFile::PATH
}

/// Whether the server can have made something of this name in this folder. People leave things among the databases.
pub(super) fn is_servers_name(folder: &Path, name: &OsStr) -> bool {
    let name = name.to_string_lossy();
    if !["base", "global", "pg_tblspc"].contains(&top(folder)) {
        return name != "lost+found";
    }
    let numbers = ["_fsm", "_vm", "_init"].iter().fold(name.to_string(), |name, fork| name.replace(fork, ""));
    let numbers = numbers.strip_prefix('t').unwrap_or(&numbers);
    let is_numbered =
        !numbers.is_empty() && numbers.bytes().all(|byte| byte.is_ascii_digit() || b"._".contains(&byte));
    is_numbered
        || ["PG_VERSION", "pg_filenode.map", "pg_internal.init", "pgsql_tmp"]
            .iter()
            .any(|known| name.starts_with(known))
}

/// The name of something in a folder, unless that is absent or holds only what is `tolerated`.
pub(super) fn first_entry(
    folder: &Path,
    tolerated: impl Fn(&OsStr) -> Result<bool>,
) -> Result<Option<String>> {
    for entry in if_there(fs_err::read_dir(folder))?.into_iter().flatten() {
        let name = entry?.file_name();
        if name != "lost+found" && !tolerated(&name)? {
            return Ok(Some(name.to_string_lossy().into_owned()));
        }
    }
    Ok(None)
}

/// Whether a folder holds no file or link, at any depth.
pub(super) fn is_hollow(folder: &Path) -> Result<bool> {
    let is_hollow_folder = |name: &OsStr| {
        let path = folder.join(name);
        Ok(fs_err::symlink_metadata(&path)?.is_dir() && is_hollow(&path)?)
    };
    Ok(first_entry(folder, is_hollow_folder)?.is_none())
}

/// Whether a directory holds more than the mount points and the link to `pg_wal` that a new host is prepared with.
pub(super) fn is_occupied(root: &Path, manifest: &Manifest, placement: &Placement) -> Result<bool> {
    let is_prepared = |name: &OsStr| {
        let path = root.join(name);
        let found = fs_err::symlink_metadata(&path)?;
        let is_place = placement.tablespace_map.iter().any(|(_, place)| resolve(place).starts_with(&path));
        let is_expected = name == "pg_wal" || is_place || manifest.entry(name.as_bytes()).is_some();
        Ok((name == "pg_wal" && found.is_symlink()) || (is_expected && found.is_dir() && is_hollow(&path)?))
    };
    Ok(first_entry(root, is_prepared)?.is_some())
}

/// Whose data lies behind such a link cannot be told, and without the link it would not fit.
pub(super) fn ensure_no_linked_data(root: &Path) -> Result<()> {
    for path in FOLDERS.map(|name| root.join(name)) {
        ensure!(
            !path.is_symlink(),
            refused!("{} is a link, which --delta does not write through", path.display())
                .with_hint("remove the link, or mount that volume in its place.")
        );
    }
    Ok(())
}

/// The operator's files and folders that the backup has and an old copy lacks.
pub(super) fn lacking(root: &Path, manifest: &Manifest) -> BTreeSet<PathBuf> {
    let mut lacking = BTreeSet::new();
    let paths = manifest.entries.iter().map(|entry| entry.path());
    for path in paths.filter(|path| !is_servers(path) && !is_never_laid_down(path)) {
        let folder = path.parent().unwrap_or(path);
        let is_absent = root
            .join(path)
            .symlink_metadata()
            .is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound);
        let place = root.join(folder);
        let is_plain = place.is_dir() && resolve(&place) == place && super::can_write_into(&place);
        // In a folder that is included whole, a file that was removed would bring its settings back.
        let is_setting = folder != Path::new("") && path.extension().is_some_and(|ending| ending == "conf");
        if lacking.contains(folder) || (is_absent && is_plain && !is_setting) {
            lacking.insert(path.to_owned());
        }
    }
    lacking
}
