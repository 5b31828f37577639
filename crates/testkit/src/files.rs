//! Directories of data and WAL.

use std::fs;
use std::io;
use std::path::Path;

/// Copies the directory `from` to `to`, with permissions and symbolic links.
#[track_caller]
pub fn copy_tree(from: &Path, to: &Path) {
    fn copy(from: &Path, to: &Path) -> io::Result<()> {
        fs::create_dir_all(to)?;
        for entry in fs::read_dir(from)? {
            let entry = entry?;
            let (kind, source, target) = (entry.file_type()?, entry.path(), to.join(entry.file_name()));
            if kind.is_dir() {
                copy(&source, &target)?;
            } else if kind.is_symlink() {
                std::os::unix::fs::symlink(fs::read_link(source)?, target)?;
            } else {
                fs::copy(source, target)?;
            }
        }
        fs::set_permissions(to, fs::metadata(from)?.permissions())
    }
    if let Err(error) = copy(from, to) {
        panic!("cannot copy {} to {}: {error}", from.display(), to.display());
    }
}

/// The names in a directory, sorted.
#[track_caller]
pub fn file_names(dir: &Path) -> Vec<String> {
    let entries = fs::read_dir(dir).unwrap_or_else(|error| panic!("cannot list {}: {error}", dir.display()));
    let mut names: Vec<_> =
        entries.flatten().map(|entry| entry.file_name().to_string_lossy().into()).collect();
    names.sort();
    names
}

/// The total length of the files under `dir`.
#[track_caller]
pub fn tree_size(dir: &Path) -> u64 {
    let size = |name| match (dir.join(&name), fs::symlink_metadata(dir.join(&name))) {
        (path, Ok(metadata)) if metadata.is_dir() => tree_size(&path),
        (_, Ok(metadata)) if metadata.is_file() => metadata.len(),
        _ => 0,
    };
    file_names(dir).into_iter().map(size).sum()
}

/// Whether `name` is that of a whole WAL segment.
pub fn is_segment_name(name: &str) -> bool {
    name.len() == 24 && name.bytes().all(|byte| byte.is_ascii_hexdigit())
}
