//! Looking at a data directory on this host.

use std::ffi::OsStr;
use std::fs;
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail};
use pgreel_base::{if_there, refused};
use pgreel_datadir::{ControlError, ControlFile};
use pgreel_repo::wal::StoredFile;
use pgreel_repo::{Identity, SystemId};
use pgreel_wal::layout::LongPageHeader;
use pgreel_wal::{Origin, Reader, Record, SegmentName};

/// The directory's control file, if it has one.
pub(crate) fn read_control(directory: &Path) -> Result<Option<ControlFile>> {
    let path = directory.join(ControlFile::PATH);
    let context = || format!("cannot read {}", path.display());
    let mut torn_reads = 0;
    loop {
        let bytes = match if_there(fs::read(&path)) {
            Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
                bail!(refused!("{}: {error}", context()).with_hint("run pgreel as the server's user."))
            }
            read => read.with_context(context)?,
        };
        let Some(bytes) = bytes else { return Ok(None) };
        match ControlFile::parse(&bytes) {
            // A running server rewrites the file in place.
            Err(ControlError::Crc) if torn_reads < 5 => torn_reads += 1,
            parsed => return parsed.map(Some).with_context(context),
        }
        std::thread::sleep(std::time::Duration::from_millis(2));
    }
}

pub(crate) fn identity_of(control: &ControlFile) -> Identity {
    Identity {
        system_id: SystemId(control.system_id()),
        major: control.major(),
        segment_size: control.segment_size(),
    }
}

/// Whether a file in `pg_wal` is the segment that it is named for, and not an old one that waits to be used again.
pub(crate) fn holds_its_segment(path: &Path, name: SegmentName, cluster: Identity) -> bool {
    let mut header = [0; LongPageHeader::LEN];
    let read = fs::File::open(path).and_then(|mut file| file.read_exact(&mut header));
    let start =
        name.segment(cluster.segment_size).map(|segment| cluster.segment_size.start_of(segment.number));
    read.is_ok()
        && Origin::parse(&header).is_ok_and(|origin| (origin.into(), Some(origin.start)) == (cluster, start))
}

/// Shows `visit` the sound records of a segment's file, and says whether they reach its end.
pub(crate) fn read_records(reader: &mut Reader, path: &Path, mut visit: impl FnMut(&Record)) -> Result<bool> {
    let (mut file, mut pages) = (fs_err::File::open(path)?, Vec::new());
    loop {
        pages.clear();
        (&mut file).take(1 << 20).read_to_end(&mut pages)?;
        if pages.is_empty() || !pages.len().is_multiple_of(pgreel_wal::PAGE_SIZE) {
            return Ok(pages.is_empty());
        }
        let mut records = reader.feed(&pages);
        loop {
            match records.next_record() {
                Ok(Some(record)) => visit(&record),
                Ok(None) => break,
                Err(_) => return Ok(false),
            }
        }
    }
}

/// The process id of the server that runs in this directory, if one does.
pub(crate) fn running_server(directory: &Path) -> Result<Option<i32>> {
    let path = directory.join("postmaster.pid");
    let Some(content) =
        if_there(fs::read(&path)).with_context(|| format!("cannot read {}", path.display()))?
    else {
        return Ok(None);
    };
    // A backend in single-user mode writes its id negated.
    let pid =
        String::from_utf8_lossy(&content).lines().next().and_then(|line| line.trim().parse::<i32>().ok());
    let pid = pid.map(i32::saturating_abs).and_then(rustix::process::Pid::from_raw);
    let alive = |&pid: &_| rustix::process::test_kill_process(pid) != Err(rustix::io::Errno::SRCH);
    Ok(pid.filter(alive).map(|pid| pid.as_raw_nonzero().get()))
}

/// Writes a file under another name first, so that the destination never holds a part of it.
pub(crate) fn deliver(file: &StoredFile, destination: &Path) -> Result<()> {
    let cannot_write = || format!("cannot write {}", destination.display());
    let folder =
        destination.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut staged =
        tempfile::Builder::new().prefix(".pgreel-").tempfile_in(folder).with_context(cannot_write)?;
    file.for_each_frame(|frame| staged.as_file_mut().write_all(frame).with_context(cannot_write))?;
    staged.persist(destination).map(drop).map_err(|failure| failure.error).with_context(cannot_write)
}

/// Gives a file its content at once and durably. It keeps its owner, and a link in its place is replaced.
pub(crate) fn replace_file(path: &Path, content: &[u8]) -> Result<()> {
    let replace = || {
        let folder = path.parent().unwrap_or(path);
        let mut staged = tempfile::Builder::new().prefix(".pgreel-").tempfile_in(folder)?;
        staged.write_all(content)?;
        if let Some(old) = if_there(fs::symlink_metadata(path))?.filter(fs::Metadata::is_file) {
            staged.as_file().set_permissions(old.permissions())?;
            if rustix::process::geteuid().is_root() {
                std::os::unix::fs::fchown(staged.as_file(), Some(old.uid()), Some(old.gid()))?;
            }
        }
        staged.as_file().sync_all()?;
        staged.persist(path)?;
        pgreel_base::sync_folder(folder)
    };
    replace().with_context(|| format!("cannot write {}", path.display()))
}

/// A path without links and dots, as far as it exists.
pub(crate) fn resolve(path: &Path) -> PathBuf {
    fs::canonicalize(path).unwrap_or_else(|_| {
        let mut parts = path.components();
        match parts.next_back() {
            Some(Component::Normal(name)) if parts.as_path() == Path::new("") => {
                resolve(".".as_ref()).join(name)
            }
            Some(Component::Normal(name)) => resolve(parts.as_path()).join(name),
            Some(Component::ParentDir) => resolve(parts.as_path()).parent().unwrap_or(path).into(),
            _ => path.into(),
        }
    })
}

pub(crate) fn path_of(bytes: &[u8]) -> PathBuf {
    OsStr::from_bytes(bytes).into()
}
