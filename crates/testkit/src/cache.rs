//! The directory that outlives test runs.

use std::fs::{self, File, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Seek};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};
use std::sync::{Once, OnceLock};
use std::time::Duration;

use nix::sys::stat::{Mode, umask};
use rustix::fs::{IFlags, ioctl_getflags, ioctl_setflags};
use tempfile::TempDir;

use crate::user::{drop_root, is_root, open_build_product, server_user};

/// Subdirectories that belong to the user who runs servers. The rest belongs to whoever installs tools.
const WRITABLE: [&str; 5] = ["corpora", "home", "scratch", "staged", "templates"];

/// Where tools, corpora and scratch directories live: `$PGREEL_TEST_TOOLS`, else `/var/tmp/pgreel-tools`
/// for root and `/var/tmp/pgreel-tools-UID` for others. It is safe to delete between runs.
pub fn cache() -> &'static Path {
    static CACHE: OnceLock<PathBuf> = OnceLock::new();
    CACHE.get_or_init(|| {
        prepare().unwrap_or_else(|error| {
            panic!(
                "cannot prepare the tool cache: {error}\n  hint: set PGREEL_TEST_TOOLS to another directory"
            )
        })
    })
}

fn prepare() -> io::Result<PathBuf> {
    let uid = nix::unistd::geteuid();
    let chosen = std::env::var_os("PGREEL_TEST_TOOLS");
    let dir = match &chosen {
        Some(dir) => std::path::absolute(dir)?,
        None if is_root() => "/var/tmp/pgreel-tools".into(),
        None => format!("/var/tmp/pgreel-tools-{uid}").into(),
    };
    if is_root() {
        // The server's user has to read whatever root installs.
        umask(Mode::from_bits_truncate(0o022));
    }
    fs::create_dir_all(&dir)?;
    // Anyone can create the default name first, and programs found in it are run.
    if chosen.is_none() && fs::symlink_metadata(&dir)?.uid() != uid.as_raw() {
        return Err(io::Error::other(format!("{} belongs to another user", dir.display())));
    }
    let owner = is_root().then(server_user);
    for name in WRITABLE {
        fs::create_dir_all(dir.join(name))?;
        if let Some(owner) = &owner {
            lchown(dir.join(name), Some(owner.uid.as_raw()), Some(owner.gid.as_raw()))?;
        }
    }
    let _only_on_ext4 = spread_subdirectories(&dir.join("scratch"));
    dir.canonicalize()
}

/// Has ext4 put each subdirectory in a part of the disk of its own. Without a journal, making a file searches past every
/// inode that was freed nearby in the last minutes, so one contestant's cleanup would slow the next severalfold.
fn spread_subdirectories(path: &Path) -> io::Result<()> {
    let directory = fs::File::open(path)?;
    Ok(ioctl_setflags(&directory, ioctl_getflags(&directory)? | IFlags::TOPDIR)?)
}

/// An empty directory that servers can use, removed on drop.
pub fn scratch() -> TempDir {
    static SWEEP: Once = Once::new();
    drop_root();
    // Runs that were interrupted leave theirs behind.
    SWEEP.call_once(|| remove_older_than(&cache().join("scratch"), Duration::from_hours(24)));
    tempfile::Builder::new()
        .prefix("t")
        .tempdir_in(cache().join("scratch"))
        .expect("create a scratch directory")
}

/// Copies a build product, once per build, to where servers can read it, and returns the copy.
///
/// As root, call this before anything else unless the file is the `pgreel` binary of a test run.
pub fn stage(product: impl AsRef<Path>) -> PathBuf {
    let product = product.as_ref();
    try_stage(product).unwrap_or_else(|error| panic!("cannot stage {}: {error}", product.display()))
}

fn try_stage(product: &Path) -> io::Result<PathBuf> {
    let mut source = open_build_product(product)?;
    drop_root();
    let metadata = source.metadata()?;
    let builds = cache().join("staged").join(fingerprint(product));
    let dir = builds.join(fingerprint((metadata.modified()?, metadata.len())));
    let staged = dir.join(product.file_name().ok_or(io::ErrorKind::InvalidFilename)?);

    let _lock = lock(&builds)?;
    if !staged.exists() {
        // Tests of a recent build may still be running.
        remove_older_than(&builds, Duration::from_mins(30));
        fs::create_dir_all(&dir)?;
        // A child does the writing. If this process did, another thread's fork could hold the file open
        // for a moment, and running it would fail with "text file busy".
        let partial = dir.join("partial");
        source.rewind()?;
        let mut copy = crate::command("sh");
        if !copy.args(["-c", r#"cat >"$0""#]).arg(&partial).stdin(source).status()?.success() {
            return Err(io::Error::other("the copy failed"));
        }
        fs::set_permissions(&partial, Permissions::from_mode(0o755))?;
        fs::rename(partial, &staged)?;
    }
    Ok(staged)
}

/// Removes the old subdirectories of `dir`, as far as it can: another process may be doing the same.
fn remove_older_than(dir: &Path, limit: Duration) {
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        let modified = entry.metadata().and_then(|metadata| metadata.modified());
        if modified.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > limit)) {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

/// Keeps other threads and processes from building the cache entry `entry` until the file is dropped.
pub(crate) fn lock(entry: &Path) -> io::Result<File> {
    fs::create_dir_all(entry.parent().unwrap_or(entry))?;
    let file = File::create(entry.with_added_extension("lock"))?;
    file.lock()?;
    Ok(file)
}

/// A short name for a cache key.
pub(crate) fn fingerprint(key: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    key.hash(&mut hasher);
    format!("{:012x}", hasher.finish() >> 16)
}
