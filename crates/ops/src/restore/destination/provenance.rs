//! Whose the places are that an old data directory links to.
//!
//! A directory that was copied with its links looks just like the original, and leads to the original's tablespaces and
//! WAL. Two things tell them apart: the traces of a server that ran in this very directory, and the record that a
//! restore into it left.

use std::fs::{self, Metadata};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use anyhow::Result;
use pgreel_datadir::ControlFile;

use crate::datadir::{replace_file, resolve};
use crate::restore::path_of;

/// The directory's path and inode, and then each place that a restore gave it, with zero bytes between.
pub(super) const RECORD: &str = "pgreel-places";
/// The command line of the last server.
pub(super) const OPTIONS: &str = "postmaster.opts";

#[derive(Default)]
pub(super) struct Provenance {
    /// The last server to use these files ran in this very directory.
    ran_here: bool,
    /// It ran in another.
    pub was_copied: bool,
    /// That other, if its path is known.
    pub original: Option<PathBuf>,
    pub config_file: Option<PathBuf>,
    recorded: Vec<PathBuf>,
}

impl Provenance {
    /// What cannot be read proves nothing.
    pub(super) fn of(root: &Path) -> Provenance {
        let read = |name: &str| fs::read(root.join(name)).unwrap_or_default();
        let (options, lock_file, record) = (read(OPTIONS), read("postmaster.pid"), read(RECORD));
        let words: Vec<&[u8]> = options.split(|&byte| byte == b'"').skip(1).step_by(2).collect();
        let after_flag = words.windows(2).rfind(|pair| pair[0] == b"-D").map(|pair| pair[1]);
        let given = after_flag.or_else(|| words.iter().find_map(|word| word.strip_prefix(b"-D")));
        let in_lock_file =
            lock_file.split(|&byte| byte == b'\n').nth(1).filter(|line| line.starts_with(b"/"));

        let mut provenance = Provenance::default();
        match in_lock_file.or(given).map(path_of) {
            Some(named) if named.is_absolute() => {
                let is_here = resolve(&named) == root;
                provenance.ran_here = is_here && (saw_a_server_run(root) || saw_two_starts(root));
                provenance.was_copied = !is_here && named.join("PG_VERSION").exists();
                provenance.original = provenance.was_copied.then_some(named);
            }
            Some(named) => {
                let names: PathBuf =
                    named.components().filter(|part| matches!(part, Component::Normal(_))).collect();
                provenance.was_copied = !root.ends_with(names);
                provenance.ran_here = !provenance.was_copied && saw_a_server_run(root);
            }
            None => {}
        }
        if !provenance.was_copied {
            let flags = ["config_file=", "--config_file=", "--config-file="];
            let named = words
                .iter()
                .rev()
                .find_map(|word| flags.iter().find_map(|flag| word.strip_prefix(flag.as_bytes())));
            provenance.config_file = named.map(path_of).filter(|path| path.is_absolute());
        }
        if let Some(places) = identity(root).and_then(|identity| record.strip_prefix(identity.as_slice())) {
            provenance.recorded = places.split(|&byte| byte == 0).map(path_of).collect();
        }
        provenance
    }

    /// Whether a place that the directory links to is its own.
    pub(super) fn owns(&self, root: &Path, place: &Path) -> bool {
        self.ran_here || place.starts_with(root) || self.recorded.iter().any(|recorded| recorded == place)
    }
}

/// A copy that keeps a file's time sets it afterwards, which changes the time of the inode.
fn was_written_in_place(path: &Path) -> bool {
    let is_untouched =
        |file: Metadata| (file.ctime(), file.ctime_nsec()) == (file.mtime(), file.mtime_nsec());
    fs::symlink_metadata(path).is_ok_and(is_untouched)
}

/// Whether this control file existed before the last server started, and was written after. No copy's is.
fn saw_a_server_run(root: &Path) -> bool {
    let (control, options) = (root.join(ControlFile::PATH), root.join(OPTIONS));
    let is_in_order = || {
        let (control, started) = (fs::metadata(&control)?, fs::metadata(&options)?.modified()?);
        std::io::Result::Ok(control.created()? < started && started < control.modified()?)
    };
    was_written_in_place(&control) && was_written_in_place(&options) && is_in_order().unwrap_or(false)
}

/// Whether a start rewrote the command line of an earlier one. That holds too if the last start failed.
fn saw_two_starts(root: &Path) -> bool {
    let options = root.join(OPTIONS);
    let age = fs::metadata(&options)
        .ok()
        .and_then(|file| file.modified().ok()?.duration_since(file.created().ok()?).ok());
    was_written_in_place(&options) && age.is_some_and(|age| age.as_secs() > 0)
}

/// A copy has another inode, and a snapshot is mounted at another path.
fn identity(root: &Path) -> Option<Vec<u8>> {
    let inode = fs::metadata(root).ok()?.ino();
    Some([root.as_os_str().as_bytes(), format!("\0{inode}\0").as_bytes()].concat())
}

/// Records that these places are the directory's own.
pub(super) fn record<'a>(root: &Path, places: impl Iterator<Item = &'a PathBuf>) -> Result<()> {
    let places: Vec<Vec<u8>> = places.map(|place| resolve(place).as_os_str().as_bytes().to_vec()).collect();
    match identity(root).filter(|_| !places.is_empty()) {
        Some(identity) => replace_file(&root.join(RECORD), &[identity, places.join(&0)].concat()),
        None => super::remove(&root.join(RECORD)),
    }
}

/// Where a data directory's tablespaces and its `pg_wal` really are.
pub(super) fn linked_places(root: &Path) -> Vec<PathBuf> {
    let links = fs::read_dir(root.join("pg_tblspc")).into_iter().flatten().flatten().map(|link| link.path());
    links.chain([root.join("pg_wal")]).filter_map(|link| fs::canonicalize(link).ok()).collect()
}

/// The processes of PostgreSQL that this user can see, and the directories that they work in.
pub(super) fn running_servers() -> impl Iterator<Item = (i32, PathBuf)> {
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(|process| {
        let pid = process.file_name().to_str()?.parse().ok()?;
        let name = fs::read(process.path().join("comm")).ok()?;
        matches!(name.trim_ascii(), b"postgres" | b"postmaster")
            .then_some((pid, fs::read_link(process.path().join("cwd")).ok()?))
    })
}
