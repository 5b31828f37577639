//! The folder in `pg_wal` through which a background process hands decoded segments to `wal fetch`.
//!
//! A segment appears there by rename, under a name that ends in a CRC of its content and of who it is for: this
//! repository, this cluster and this run of the server. A file that is cut short, left over from an earlier run or put
//! there for another repository does not match, and is fetched again. The cache is only ever a short cut.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use pgreel_repo::Options;
use pgreel_wal::{Crc32c, SegmentName};

use super::Request;

/// How long to wait for a segment that is under way before fetching it directly.
const PATIENCE: Duration = Duration::from_secs(20);

pub(super) struct Cache {
    pub folder: PathBuf,
    pub data_directory: PathBuf,
    /// The CRC of who the files are for.
    pub seed: Crc32c,
    pub server_run: Vec<u8>,
}

impl Cache {
    /// Only the server gets a cache, known by the name that it has segments written to. `pg_rewind` and others walk
    /// the data directory, and would trip over files that come and go.
    pub(super) fn for_request(options: &Options, request: &Request) -> Option<Cache> {
        let data_directory =
            request.data_directory().filter(|_| request.destination.ends_with("RECOVERYXLOG"))?;
        let server_run = server_run(&data_directory);
        let audience = format!("{} {:?}", options.location, request.cluster);
        let seed = Crc32c::new().update(audience.as_bytes()).update(&server_run);
        Some(Cache {
            folder: data_directory.join("pg_wal/pgreel-prefetch"),
            data_directory,
            seed,
            server_run,
        })
    }

    /// Where a segment is written, under a lock that says that its writer is alive.
    pub(super) fn staged(&self, name: SegmentName) -> PathBuf {
        self.folder.join(format!("{name}.staged"))
    }

    pub(super) fn finished(&self, name: SegmentName, crc: Crc32c) -> PathBuf {
        self.folder.join(format!("{name}.{:08x}", crc.update(name.to_string().as_bytes()).finish()))
    }

    /// Moves a segment to the destination, if the cache has it or is about to.
    pub(super) fn claim(&self, name: SegmentName, destination: &Path) -> bool {
        if let Ok(staged) = File::open(self.staged(name)) {
            let deadline = Instant::now() + PATIENCE;
            while staged.try_lock_shared().is_err() && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        let prefix = format!("{name}.");
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(&prefix)).any(|entry| {
            let path = entry.path();
            self.crc_of(&path).is_ok_and(|crc| self.finished(name, crc) == path)
                && fs::rename(&path, destination).is_ok()
        })
    }

    fn crc_of(&self, path: &Path) -> io::Result<Crc32c> {
        let (mut file, mut buffer, mut crc) = (File::open(path)?, Vec::new(), self.seed);
        let buffer = pgreel_base::aligned(&mut buffer, 128 << 10);
        loop {
            match file.read(buffer)? {
                0 => return Ok(crc),
                len => crc = crc.update(&buffer[..len]),
            }
        }
    }

    /// Has the segments after this one fetched in the background. Failing to is no reason to fail recovery.
    pub(super) fn continue_after(&self, name: SegmentName, mut prefetcher: Command) {
        let mut attempt = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
            fs::write(self.folder.join("position"), name.to_string())?;
            if self.lock()?.is_some() {
                // In a group of its own, the signals of an immediate shutdown do not make it dump core.
                prefetcher
                    .stdin(Stdio::null())
                    .stdout(Stdio::null())
                    .stderr(Stdio::null())
                    .process_group(0)
                    .spawn()?;
            }
            io::Result::Ok(())
        };
        if let Err(error) = attempt() {
            tracing::debug!("cannot prefetch: {error}");
        }
    }

    /// The segment that was delivered last.
    pub(super) fn position(&self) -> Option<SegmentName> {
        SegmentName::parse(&fs::read_to_string(self.folder.join("position")).ok()?)
    }

    /// The right to fill the cache, unless another process has it.
    pub(super) fn lock(&self) -> io::Result<Option<File>> {
        let file = File::create(self.folder.join("lock"))?;
        Ok(file.try_lock().is_ok().then_some(file))
    }
}

/// The server's process id, directory and start time.
pub(super) fn server_run(data_directory: &Path) -> Vec<u8> {
    let content = fs::read(data_directory.join("postmaster.pid")).unwrap_or_default();
    content.split_inclusive(|&byte| byte == b'\n').take(3).flatten().copied().collect()
}
