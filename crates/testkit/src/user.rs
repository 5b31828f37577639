//! Leaving root behind, which PostgreSQL insists on.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use nix::unistd::{self, User};

/// The `pgreel` binary of this test run, opened while it was still readable.
static BINARY: OnceLock<Option<(PathBuf, File)>> = OnceLock::new();

pub(crate) fn is_root() -> bool {
    unistd::geteuid().is_root()
}

/// The user that a root process becomes.
pub(crate) fn server_user() -> User {
    ["postgres", "nobody"]
        .into_iter()
        .find_map(|name| User::from_name(name).ok().flatten())
        .expect("PostgreSQL refuses to run as root, and there is no user `postgres` or `nobody` to run it as")
}

/// Turns a root process, with all its threads, into `postgres` or `nobody` for good.
pub fn drop_root() {
    BINARY.get_or_init(|| {
        crate::cache();
        if !is_root() {
            return None;
        }
        // Another test of this process may ask for the binary after the checkout has become unreadable.
        let binary = ["CARGO_BIN_EXE_pgreel", "NEXTEST_BIN_EXE_pgreel"]
            .into_iter()
            .filter_map(std::env::var_os)
            .find_map(|path| File::open(&path).ok().map(|file| (PathBuf::from(path), file)));
        let user = server_user();
        unistd::setgroups(&[user.gid])
            .and_then(|()| unistd::setgid(user.gid))
            .and_then(|()| unistd::setuid(user.uid))
            .unwrap_or_else(|error| panic!("cannot become user {}: {error}", user.name));
        binary
    });
}

/// Opens a build product, whether or not root has been dropped already.
pub(crate) fn open_build_product(path: &Path) -> std::io::Result<File> {
    File::open(path).or_else(|error| {
        drop_root();
        match BINARY.get() {
            Some(Some((known, file))) if known == path => file.try_clone(),
            _ => Err(error),
        }
    })
}
