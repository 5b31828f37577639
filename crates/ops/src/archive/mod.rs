//! Archiving: `wal push`, and the worker behind the archive module.

mod archiver;
mod candidate;
mod worker;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use pgreel_base::{Progress, parallel};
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
) -> Vec<Result<Pushed>> {
    let mut results = Vec::new();
    let mut files = Vec::new();
    for path in paths {
        match Candidate::inspect(path) {
            Ok(file) => files.push(file),
            Err(error) => results.push(Err(error)),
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
                stored.and_then(|stored| {
                    edges.acknowledge(stored).with_context(|| format!("cannot check {}", file.name))
                })
            }));
        },
    );
    results
}
