//! A file that is offered for archiving: what it is, and whose.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use pgreel_base::refused;
use pgreel_repo::Identity;
use pgreel_wal::layout::LongPageHeader;
use pgreel_wal::{FileName, Origin, Problem, SegmentSize};

use super::Premature;

/// History and backup files are a few lines of text.
const MAX_TEXT_LEN: u64 = 16 << 20;

pub(super) struct Candidate {
    pub path: PathBuf,
    pub name: FileName,
    pub len: u64,
    /// As the first page gives it, unless the file is text or that page is damaged.
    pub identity: Option<Identity>,
}

impl Candidate {
    /// Refuses what is not a WAL file. Damage inside one is no reason.
    pub(super) fn inspect(path: &Path) -> Result<Candidate> {
        let shown = path.display();
        let name = path.file_name().and_then(|name| name.to_str()).and_then(FileName::parse).ok_or_else(|| refused!("{shown} does not have the name of a WAL file").with_hint("segments have 24 hexadecimal digits; .history, .backup and .partial files are taken too."))?;
        let file = File::open(path).with_context(|| format!("cannot read {shown}"))?;
        let metadata = file.metadata().with_context(|| format!("cannot read {shown}"))?;
        ensure!(metadata.is_file(), "{shown} is not a file");
        let mut candidate = Candidate { path: path.to_owned(), name, len: metadata.len(), identity: None };

        let (FileName::Segment(segment) | FileName::Partial(segment)) = name else {
            ensure!(
                (1..=MAX_TEXT_LEN).contains(&candidate.len),
                "{shown} has {} bytes, which no such file has",
                candidate.len
            );
            return Ok(candidate);
        };
        let size = SegmentSize::new(candidate.len).ok_or_else(|| {
            refused!("{shown} has {} bytes, which is not the size of a WAL segment", candidate.len)
                .with_hint("is it cut short, or compressed?")
        })?;
        let mut header = [0; LongPageHeader::LEN];
        file.read_exact_at(&mut header, 0).with_context(|| format!("cannot read {shown}"))?;
        let start = segment.segment(size).map(|segment| size.start_of(segment.number));
        match Origin::parse(&header) {
            Ok(origin) if (origin.segment_size, Some(origin.start)) == (size, start) => {
                candidate.identity = Some(origin.into())
            }
            // The server would ask for this file for ever, and its disk would fill.
            _ if candidate.server_has_finished() == Some(true) => {}
            Ok(origin) if origin.segment_size != size => {
                bail!(
                    "{shown} has {} bytes, but its first page says {}",
                    candidate.len,
                    origin.segment_size.bytes()
                )
            }
            Ok(origin) => {
                let error = refused!(
                    "{shown} holds the WAL from {}, which does not belong under that name",
                    origin.start
                )
                .with_hint(
                    "PostgreSQL renames old segments for later use. Push only those that it has finished.",
                );
                let awaits_reuse = Some(origin.start) < start && candidate.server_has_finished().is_some();
                return Err(if awaits_reuse { Premature(error).into() } else { error.into() });
            }
            Err(_) if header.iter().all(|&byte| byte == 0) && candidate.server_has_finished().is_some() => {
                bail!(Premature(refused!("{shown} is empty: the server has only made room for that segment")))
            }
            Err(
                problem @ (Problem::UnknownMagic(0xD000..=0xD1FF)
                | Problem::UnknownPageSize(4096 | 16384 | 32768 | 65536)),
            ) => {
                bail!("{shown} has {problem}")
            }
            Err(_) => {}
        }
        Ok(candidate)
    }

    pub(super) fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new(""))
    }

    /// The data directory, if the file is in one's `pg_wal`. That may be a link, so `..` would not lead back.
    pub(super) fn data_directory(&self) -> Option<PathBuf> {
        let folder = std::path::absolute(self.folder().join(".")).ok()?;
        folder.ends_with("pg_wal").then(|| folder.parent().map(Path::to_owned)).flatten()
    }

    /// Whether the server has marked the file for archiving, if it lies in a server's `pg_wal`.
    pub(super) fn server_has_finished(&self) -> Option<bool> {
        let status = self.folder().join("archive_status");
        status.is_dir().then(|| {
            ["ready", "done"].iter().any(|mark| status.join(format!("{}.{mark}", self.name)).exists())
        })
    }
}
