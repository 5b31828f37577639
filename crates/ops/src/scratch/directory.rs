//! A directory for copies that goes away with the servers in it, at the latest when the next one is made.

use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use pgreel_base::{Result, if_there, refused};
use rustix::process::{Pid, Signal, geteuid, kill_process};

use super::guard::{Guard, PendingGuard};
use super::reserve::{Watch, spare_room};

const PREFIX: &str = "pgreel-scratch-";
/// Locked for as long as the directory's process lives. It names the directory of the socket.
const OWNER: &str = "owner";
const COPIES: &str = "copies";
/// The whole path of a socket has at most 107 bytes.
const LONGEST_SOCKET_PARENT: usize = 60;
/// A server that is told to quit kills its own children after five seconds.
const TIME_TO_QUIT: Duration = Duration::from_secs(10);

/// Where the work is done. It can outlive the [`ScratchDirectory`]: all that is tried there then fails.
#[derive(Clone)]
pub(crate) struct Place {
    pub copies: PathBuf,
    pub socket: PathBuf,
}

pub(crate) struct ScratchDirectory {
    root: PathBuf,
    pub place: Place,
    _owner: File,
    guard: Option<Guard>,
    watch: Option<Watch>,
}

impl ScratchDirectory {
    /// First clears from `parent` what killed processes of this user have left there.
    pub(crate) fn new(parent: &Path) -> Result<ScratchDirectory> {
        let mut scratch = ScratchDirectory::make(parent).map_err(|error| {
            refused!("cannot make a directory in {}: {error}", parent.display())
                .with_hint("--scratch names another place.")
        })?;
        spare_room(parent)?;
        let (root, place) = (scratch.root.clone(), scratch.place.clone());
        // What cannot be removed now is reported when the directory is dropped.
        scratch.watch = Some(Watch::start(parent.to_owned(), move || drop(discard_copies(&root, &place))));
        Ok(scratch)
    }

    /// Likewise, but it goes away also when a signal ends this process. `executable` is pgreel.
    pub(crate) fn guarded(parent: &Path, executable: &Path) -> Result<ScratchDirectory> {
        let pending = PendingGuard::new();
        let mut scratch = ScratchDirectory::new(parent)?;
        let guard = pending.start(executable, &scratch.root, &scratch.place);
        scratch.guard =
            Some(guard.map_err(|error| refused!("cannot run {}: {error}", executable.display()))?);
        Ok(scratch)
    }

    fn make(parent: &Path) -> io::Result<ScratchDirectory> {
        let parent = fs::canonicalize(parent)?;
        for entry in fs::read_dir(&parent).into_iter().flatten().flatten() {
            if let Some(abandoned) =
                ScratchDirectory::take_over(&entry.path(), |owner| owner.try_lock().is_ok())
            {
                tracing::info!("clearing {}, which a killed pgreel left", abandoned.root.display());
            }
        }

        let mut builder = tempfile::Builder::new();
        builder.permissions(Permissions::from_mode(0o700));
        let temporary = std::path::absolute(std::env::temp_dir())?;
        let is_usable =
            temporary.to_str().is_some_and(|path| path.len() <= LONGEST_SOCKET_PARENT && !path.contains(','));
        let socket =
            builder.prefix("pgreel-").tempdir_in(if is_usable { temporary } else { "/tmp".into() })?;
        let root = builder.prefix(PREFIX).tempdir_in(parent)?;
        // The file is filled only once it is locked, so that nobody takes it over in between.
        let mut owner = File::create(root.path().join(OWNER))?;
        owner.lock()?;
        owner.write_all(socket.path().as_os_str().as_bytes())?;
        let copies = root.path().join(COPIES);
        fs::create_dir(&copies)?;
        Ok(ScratchDirectory {
            root: root.keep(),
            place: Place { copies, socket: socket.keep() },
            _owner: owner,
            guard: None,
            watch: None,
        })
    }

    /// `root`, if it is a scratch directory of this user, and `lock` shows that its process has ended.
    pub(super) fn take_over(root: &Path, lock: impl FnOnce(&File) -> bool) -> Option<ScratchDirectory> {
        if !root.file_name()?.as_bytes().starts_with(PREFIX.as_bytes()) || !is_own_directory(root) {
            return None;
        }
        let (root, mut socket) = (root.to_owned(), Vec::new());
        let mut owner = File::options().read(true).write(true).open(root.join(OWNER)).ok().filter(lock)?;
        // Whoever held the lock may have cleared it.
        owner.metadata().ok().filter(|found| found.nlink() > 0)?;
        owner.read_to_end(&mut socket).ok().filter(|&length| length > 0)?;
        let place = Place { copies: root.join(COPIES), socket: OsString::from_vec(socket).into() };
        Some(ScratchDirectory { root, place, _owner: owner, guard: None, watch: None })
    }
}

impl Drop for ScratchDirectory {
    fn drop(&mut self) {
        self.watch = None;
        let _claim = self.guard.as_ref().map(Guard::claim);
        clear(&self.root, &self.place);
    }
}

pub(super) fn clear(root: &Path, place: &Place) {
    if let Err(error) = try_to_clear(root, place) {
        tracing::warn!("cannot remove {}: {error}", root.display());
    }
}

fn try_to_clear(root: &Path, place: &Place) -> io::Result<()> {
    discard_copies(root, place)?;
    if is_own_directory(&place.socket) {
        fs::remove_dir_all(&place.socket)?;
    }
    fs::remove_dir_all(root)
}

fn discard_copies(root: &Path, place: &Place) -> io::Result<()> {
    // Threads may still be writing. With a file in the folder's place they can make nothing more, and start nothing.
    let (copies, discarded) = (&place.copies, root.join("discarded"));
    if copies.is_dir() {
        fs::rename(copies, &discarded)?;
        // On a full disk it may not fit.
        let _ = File::create(copies);
    }
    stop_servers_in(root);
    // A write that was under way can still add a file.
    if_there(fs::remove_dir_all(&discarded).or_else(|_| fs::remove_dir_all(&discarded))).map(drop)
}

/// Others can put anything under any name into a shared directory, but nothing that is this user's and private.
fn is_own_directory(path: &Path) -> bool {
    fs::symlink_metadata(path)
        .is_ok_and(|found| found.is_dir() && found.uid() == geteuid().as_raw() && found.mode() & 0o077 == 0)
}

fn stop_servers_in(directory: &Path) {
    let began = Instant::now();
    for process in servers_in(directory) {
        let _ = kill_process(process, Signal::QUIT);
    }
    while began.elapsed() < TIME_TO_QUIT && !servers_in(directory).is_empty() {
        std::thread::sleep(Duration::from_millis(2));
    }
    for process in servers_in(directory) {
        let _ = kill_process(process, Signal::KILL);
    }
}

/// PostgreSQL's processes whose data directory lies below this one. The id in a lock file may be another's by now.
fn servers_in(directory: &Path) -> Vec<Pid> {
    let server = |process: fs::DirEntry| {
        let pid = Pid::from_raw(process.file_name().to_str()?.parse().ok()?)?;
        let works_here = fs::read_link(process.path().join("cwd")).ok()?.starts_with(directory);
        (works_here && fs::read(process.path().join("comm")).ok()? == b"postgres\n").then_some(pid)
    };
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(server).collect()
}
