//! The files of a data directory that belong in a backup.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use pgreel_base::parallel;
use pgreel_datadir::{Layout, RelationPath};
use pgreel_repo::backup::Node;
use pgreel_wal::{Fork, RelFile};

use super::intake::Intake;
use pgreel_base::if_there;

/// Folders whose content a server makes anew, or must not inherit.
const EMPTIED: [&str; 8] = [
    "pg_wal",
    "pg_dynshmem",
    "pg_notify",
    "pg_replslot",
    "pg_serial",
    "pg_snapshots",
    "pg_stat_tmp",
    "pg_subtrans",
];
/// Files that describe one run of a server or another backup, and the two that each source adds itself.
const SKIPPED: [&str; 10] = [
    "postmaster.pid",
    "postmaster.opts",
    "postgresql.auto.conf.tmp",
    "current_logfiles.tmp",
    "backup_manifest",
    "tablespace_map",
    "standby.signal",
    "recovery.signal",
    "backup_label",
    "global/pg_control",
];

pub(super) fn is_left_out(path: &[u8]) -> bool {
    let parts = || path.split(|&byte| byte == b'/');
    let top = parts().next().unwrap_or_default();
    let in_database = matches!(top, b"base" | b"global" | b"pg_tblspc");
    let is_temporary = |part: &[u8]| {
        part.starts_with(b"pgsql_tmp")
            || part.starts_with(b"pg_internal.init")
            || matches!(part, [b't', b'0'..=b'9', ..])
    };
    SKIPPED.iter().any(|name| name.as_bytes() == path)
        || (top.len() < path.len() && EMPTIED.iter().any(|name| name.as_bytes() == top))
        || (in_database && parts().any(is_temporary))
}

pub(super) struct Tree {
    root: PathBuf,
    folders: Vec<(Vec<u8>, Node)>,
    /// Largest first, so that no reader is left with a long one at the end.
    files: Vec<(Vec<u8>, u64)>,
}

impl Tree {
    /// Files may come and go meanwhile: replay makes up for that.
    pub(super) fn scan(root: &Path, layout: Layout) -> Result<Tree> {
        let mut tree = Tree { root: root.to_owned(), folders: Vec::new(), files: Vec::new() };
        let mut pending = vec![Vec::new()];
        while let Some(folder) = pending.pop() {
            let listed = tree.scan_folder(&folder, layout, &mut pending);
            listed.with_context(|| format!("cannot list {}", tree.locate(&folder).display()))?;
        }
        let relation = |path: &[u8]| RelationPath::parse(str::from_utf8(path).ok()?, layout);
        let unlogged: HashSet<RelFile> = tree
            .files
            .iter()
            .filter_map(|(path, _)| relation(path))
            .filter(|file| file.fork == Fork::Init)
            .map(|file| file.rel)
            .collect();
        tree.files.retain(|(path, _)| {
            relation(path).is_none_or(|file| file.fork == Fork::Init || !unlogged.contains(&file.rel))
        });
        tree.files.sort_by_key(|&(_, size)| std::cmp::Reverse(size));
        Ok(tree)
    }

    fn scan_folder(&mut self, folder: &[u8], layout: Layout, pending: &mut Vec<Vec<u8>>) -> Result<()> {
        let is_tablespace = folder.strip_prefix(b"pg_tblspc/").is_some_and(|rest| !rest.contains(&b'/'));
        for entry in if_there(fs::read_dir(self.locate(folder)))?.into_iter().flatten() {
            let entry = entry?;
            let name = entry.file_name();
            let path = if folder.is_empty() {
                name.as_bytes().to_vec()
            } else {
                [folder, name.as_bytes()].join(&b'/')
            };
            // Clusters of other versions may share a tablespace's directory.
            if is_left_out(&path)
                || name == "lost+found"
                || (is_tablespace && name != *layout.version_directory())
            {
                continue;
            }
            let Some(metadata) = if_there(entry.metadata())? else { continue };
            if metadata.is_file() {
                self.files.push((path, metadata.len()));
            } else if EMPTIED.iter().any(|name| name.as_bytes() == path) {
                self.folders.push((path, Node::Directory));
            } else if metadata.is_dir() {
                self.folders.push((path.clone(), Node::Directory));
                pending.push(path);
            } else if metadata.is_symlink() && folder == b"pg_tblspc" {
                let target = fs::canonicalize(entry.path())
                    .with_context(|| format!("the tablespace {} is not there", entry.path().display()))?;
                let link = fs::read_link(entry.path())?;
                let location = if link.is_absolute() { link } else { target };
                self.folders.push((
                    path.clone(),
                    Node::Tablespace { location: location.as_os_str().as_bytes().to_vec() },
                ));
                pending.push(path);
            } else {
                let holds_data = entry.path().is_dir()
                    && (folder == b"base"
                        || matches!(name.as_bytes(), b"base" | b"global" | [b'p', b'g', b'_', ..]));
                anyhow::ensure!(
                    !holds_data,
                    "{} is a link, which only pg_wal and tablespaces may be",
                    entry.path().display()
                );
                tracing::warn!(
                    "{} is neither a file nor a directory, and is left out",
                    entry.path().display()
                );
            }
        }
        Ok(())
    }

    fn locate(&self, path: &[u8]) -> PathBuf {
        self.root.join(OsStr::from_bytes(path))
    }

    pub(super) fn bytes(&self) -> u64 {
        self.files.iter().map(|(_, size)| size).sum()
    }

    pub(super) fn read_into(&self, intake: &Intake) -> Result<()> {
        for (path, node) in &self.folders {
            intake.node(path, node.clone());
        }
        parallel::map(&self.files, intake.jobs(), |(path, _)| self.read_file(intake, path)).map(drop)
    }

    pub(super) fn read_file(&self, intake: &Intake, path: &[u8]) -> Result<()> {
        let located = self.locate(path);
        let file =
            if_there(File::open(&located)).with_context(|| format!("cannot read {}", located.display()))?;
        file.map_or(Ok(()), |file| intake.file(path, file))
    }
}
