//! Finding and reading the files of a data directory on this host.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, DirEntry, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use pgreel_base::{Error, if_there, parallel, refused};
use pgreel_datadir::{Layout, RelationPath};
use pgreel_repo::backup::Node;
use pgreel_wal::{Fork, RelFile};

use super::contents::{self, Contents};
use super::intake::Intake;
use super::links;

pub(super) struct Tree {
    root: PathBuf,
    layout: Layout,
    folders: Vec<(Vec<u8>, Node)>,
    /// With their sizes. In the order of their names, as a restore fills them.
    pub files: Vec<(Vec<u8>, u64)>,
    /// Those that do not lead to the cluster's data.
    links: Vec<Vec<u8>>,
}

impl Tree {
    /// Files may come and go meanwhile: replay makes up for that.
    pub(super) fn scan(root: &Path, layout: Layout, contents: &Contents) -> Result<Tree> {
        let mut tree =
            Tree { root: root.to_owned(), layout, folders: Vec::new(), files: Vec::new(), links: Vec::new() };
        let mut pending = vec![Vec::new()];
        while let Some(folder) = pending.pop() {
            let listing =
                fs::read_dir(tree.locate(&folder)).and_then(Iterator::collect::<io::Result<Vec<_>>>);
            let entries = if_there(listing).map_err(|error| tree.cannot_read(&folder, &error))?;
            for entry in entries.unwrap_or_default() {
                let name = entry.file_name();
                // Clusters of other versions may share a tablespace's directory.
                if is_tablespace(&folder) && name != *layout.version_directory() {
                    continue;
                }
                let path = if folder.is_empty() {
                    name.as_bytes().to_vec()
                } else {
                    [&folder, name.as_bytes()].join(&b'/')
                };
                if tree.add(&path, &entry, contents).map_err(|error| tree.cannot_read(&path, &error))? {
                    pending.push(path);
                }
            }
        }
        tree.files.sort_unstable();
        Ok(tree)
    }

    /// Says whether this is a folder to look into.
    fn add(&mut self, path: &[u8], entry: &DirEntry, contents: &Contents) -> io::Result<bool> {
        let Some(mut found) = if_there(entry.metadata())? else { return Ok(false) };
        if contents.leaves_out(path, found.is_dir()) {
            return Ok(false);
        }
        if contents::is_emptied(path) && !found.is_file() {
            self.folders.push((path.to_vec(), Node::Directory));
            return Ok(false);
        }
        let mut folder = Node::Directory;
        if found.is_symlink() {
            if !contents::is_data(path) {
                self.links.push(path.to_vec());
                return Ok(false);
            }
            found = fs::metadata(entry.path())?;
            if is_tablespace(path) {
                let link = fs::read_link(entry.path())?;
                let location = if link.is_absolute() { link } else { fs::canonicalize(entry.path())? };
                folder = Node::Tablespace { location: location.as_os_str().as_bytes().to_vec() };
            }
        }
        if found.is_dir() {
            self.folders.push((path.to_vec(), folder));
        } else if found.is_file() {
            self.files.push((path.to_vec(), found.len()));
        }
        Ok(found.is_dir())
    }

    /// Recovery empties unlogged relations, so only their init forks matter.
    pub(super) fn drop_unlogged(&mut self) {
        let layout = self.layout;
        let relation = |path: &[u8]| RelationPath::parse(str::from_utf8(path).ok()?, layout);
        let relations = self.files.iter().filter_map(|(path, _)| relation(path));
        let unlogged: HashSet<RelFile> =
            relations.filter(|file| file.fork == Fork::Init).map(|file| file.rel).collect();
        self.files.retain(|(path, _)| {
            relation(path).is_none_or(|file| file.fork == Fork::Init || !unlogged.contains(&file.rel))
        });
    }

    fn locate(&self, path: &[u8]) -> PathBuf {
        self.root.join(OsStr::from_bytes(path))
    }

    /// Hands everything to `intake`, and the files by way of `take`.
    pub(super) fn read_into(&self, intake: &Intake, take: impl Fn(&[u8]) -> Result<()> + Sync) -> Result<()> {
        intake.expect(self.files.iter().map(|(_, size)| size).sum());
        for (path, node) in &self.folders {
            intake.node(path, node.clone());
        }
        self.links.iter().try_for_each(|path| links::take(intake, &self.root, path))?;
        parallel::map(&self.files, intake.jobs(), |(path, _)| take(path)).map(drop)
    }

    /// `None` if the file has gone.
    pub(super) fn open(&self, path: &[u8]) -> Result<Option<File>> {
        Ok(if_there(File::open(self.locate(path))).map_err(|error| self.cannot_read(path, &error))?)
    }

    fn cannot_read(&self, path: &[u8], error: &io::Error) -> Error {
        let hint = match error.kind() {
            io::ErrorKind::NotFound => "this link leads nowhere. Is its disk mounted?",
            _ if path.is_empty() || contents::is_data(path) => {
                "run pgreel as the server's user, who must be able to read it."
            }
            _ => "make it readable for this user, or leave it out with --exclude.",
        };
        refused!("cannot read {}: {error}", self.locate(path).display()).with_hint(hint)
    }
}

fn is_tablespace(path: &[u8]) -> bool {
    path.strip_prefix(b"pg_tblspc/").is_some_and(contents::is_number)
}
