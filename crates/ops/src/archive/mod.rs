//! Archiving: `wal push`, and the worker behind the archive module.

mod archiver;
mod candidate;
mod inherited;
mod worker;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use pgreel_base::{Error, Progress, parallel};
use pgreel_repo::{Options, Repository, SystemId};

pub use crate::intake::{Outcome, Pushed};
pub use worker::Worker;

use crate::intake::Edges;
use archiver::Archiver;
use candidate::Candidate;

#[derive(Clone, Copy, Debug, Default)]
pub struct PushOptions {
    /// Whose files they are, for those that do not say so themselves.
    pub cluster: Option<SystemId>,
    pub repair: bool,
}

/// A file in a server's `pg_wal` that the server has yet to write, or to finish.
#[derive(Debug, thiserror::Error)]
#[error("cannot archive it yet")]
struct Premature(#[source] Error);

/// What became of the files of one `wal push`.
#[derive(Default)]
pub struct Report {
    pub files: Vec<Pushed>,
    /// Those that a pattern over a server's `pg_wal` takes along: unfinished segments, those that await reuse, and folders.
    pub passed_over: Vec<PathBuf>,
    pub errors: Vec<anyhow::Error>,
}

/// Opens the repository that this file is about to be pushed to.
pub fn open_for(options: &Options, path: &Path) -> Result<Repository> {
    let identity = Candidate::inspect(path).ok().and_then(|file| file.identity);
    Ok(Repository::open_expecting(options, identity.map(|identity| identity.system_id))?)
}

/// Archives files, and says what became of each. One that fails does not hold up the others.
pub fn push(
    repository: &Repository,
    paths: &[PathBuf],
    options: PushOptions,
    progress: &dyn Progress,
) -> Report {
    let mut results = Vec::new();
    let mut files = Vec::new();
    for path in paths {
        let is_servers_folder = path.is_dir() && path.with_file_name("archive_status").is_dir();
        match Candidate::inspect(path) {
            Ok(file) => files.push(file),
            Err(error) if is_servers_folder => {
                results.push((path, Err(Premature(crate::describe(&error)).into())))
            }
            Err(error) => results.push((path, Err(error))),
        }
    }
    files.sort_by_key(|file| file.name);
    progress.begin("archiving", files.iter().map(|file| file.len).sum());

    let archiver = Archiver::new(repository, options, files.iter().find_map(|file| file.identity));
    let threads = archiver.threads(files.iter().map(|file| file.len).max().unwrap_or(0));
    let mut edges = Edges::default();
    parallel::ordered(
        &files,
        threads,
        |file| (file, archiver.store(file)),
        |stored| {
            if let Some(first) = files.first()
                && let Ok(cluster) = archiver.cluster_of(first)
            {
                edges.expect(&cluster, first.name);
            }
            results.extend(stored.map(|(file, stored)| {
                progress.advance(file.len);
                let pushed = stored.and_then(|stored| {
                    edges.acknowledge(stored).with_context(|| format!("cannot check {}", file.name))
                });
                (&file.path, pushed)
            }));
        },
    );

    let (mut report, any_is_archived) = (Report::default(), results.iter().any(|(_, result)| result.is_ok()));
    for (path, result) in results {
        match result.map_err(anyhow::Error::downcast) {
            Ok(pushed) => report.files.push(pushed),
            Err(Ok(Premature(_))) if any_is_archived => report.passed_over.push(path.clone()),
            Err(Ok(Premature(error))) => report.errors.push(error.into()),
            Err(Err(error)) => report.errors.push(error),
        }
    }
    // As the archive_command, it is given one file at a time.
    if let ([file], [_], true) = (&files[..], paths, any_is_archived) {
        report.errors.extend(archiver.fill_gap_before(file).err());
    }
    report
}
