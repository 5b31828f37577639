//! The files that a restore and PostgreSQL parse before they touch a page.

use std::fmt::Display;

use pgreel_base::{Error, Result};
use pgreel_datadir::{BackupLabel, ClusterState, ControlFile};
use pgreel_repo::backup::{Manifest, Node};

use crate::PageReader;

const VERSION: &str = "PG_VERSION";
pub(crate) const START_FILES: [&str; 3] = [ControlFile::PATH, BackupLabel::PATH, VERSION];
/// None of them is nearly this long.
const LARGEST: u64 = 1 << 20;

/// Why recovery could not begin from this backup, if its control file, label or version file is the reason.
pub fn check_start_files(pages: &PageReader, manifest: &Manifest) -> Result<Option<String>> {
    let Err(error) = check(&Files { pages, manifest }) else { return Ok(None) };
    match error.lost_object() {
        Some((key, problem)) if key == pages.cluster().manifest_key(&manifest.info.id) => {
            Ok(Some(problem.into()))
        }
        Some(_) => Ok(Some(error.message().into())),
        None => Err(error),
    }
}

fn check(files: &Files) -> Result<()> {
    let (control, label, _) = read(files.pages, files.manifest)?;
    let (cluster, info) = (files.pages.cluster().identity(), &files.manifest.info);
    let identity = (control.system_id(), control.major(), control.segment_size());
    if identity != (cluster.system_id.0, cluster.major, cluster.segment_size) {
        return Err(files.unusable(ControlFile::PATH, "it belongs to another cluster"));
    }
    if (label.start, label.timeline) != (info.start_lsn, info.timeline) {
        return Err(files.unusable(BackupLabel::PATH, "it belongs to another backup"));
    }
    let is_of_standby =
        matches!(control.state(), ClusterState::InArchiveRecovery | ClusterState::ShutDownInRecovery);
    if label.from_standby && !is_of_standby {
        return Err(files.unusable(BackupLabel::PATH, "it is that of a standby, and pg_control is not"));
    }
    if files.content(VERSION)?.trim_ascii() != cluster.major.to_string().as_bytes() {
        return Err(files.unusable(VERSION, format!("it does not say {}", cluster.major)));
    }
    Ok(())
}

/// The control file and the label, which also comes as the server wrote it.
pub(crate) fn read(pages: &PageReader, manifest: &Manifest) -> Result<(ControlFile, BackupLabel, Vec<u8>)> {
    let files = Files { pages, manifest };
    let (control, label_file) = (files.content(ControlFile::PATH)?, files.content(BackupLabel::PATH)?);
    let control = ControlFile::parse(&control).map_err(|error| files.unusable(ControlFile::PATH, error))?;
    let label = BackupLabel::parse(&label_file).map_err(|error| files.unusable(BackupLabel::PATH, error))?;
    Ok((control, label, label_file))
}

struct Files<'a> {
    pages: &'a PageReader,
    manifest: &'a Manifest,
}

impl Files<'_> {
    fn content(&self, path: &str) -> Result<Vec<u8>> {
        match self.manifest.entry(path.as_bytes()).map(|entry| &entry.node) {
            Some(Node::File { size: size @ ..LARGEST, map }) => self.pages.file(map, *size),
            _ => Err(self.unusable(path, "it is absent or too long")),
        }
    }

    fn unusable(&self, path: &str, problem: impl Display) -> Error {
        let key = self.pages.cluster().manifest_key(&self.manifest.info.id);
        Error::damaged(key, format!("its {path} is unusable: {problem}"))
    }
}
