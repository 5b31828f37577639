//! `backup`: reads a cluster's files from one of three sources, stores what the last backup lacks, waits for the WAL
//! that makes the files consistent, and only then writes the manifest.

mod adopt;
mod archiving;
mod baseline;
mod clock;
mod contents;
mod direct;
mod idle_primary;
mod intake;
mod links;
mod own_repository;
mod partly_read;
mod run;
mod server_manifest;
mod settings;
mod stream;
mod tree;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use pgreel_base::Progress;
use pgreel_client::ConnInfo;
use pgreel_repo::backup::BackupInfo;
use pgreel_repo::{Repository, SystemId};

pub use contents::Contents;
use run::Job;

pub enum Source {
    /// The server sends its files over a replication connection.
    Stream(ConnInfo),
    /// The server is told that a backup runs, and its files are read from this directory.
    Direct(ConnInfo, PathBuf),
    /// A finished, plain `pg_basebackup`.
    Adopt(PathBuf),
}

#[derive(Clone, Debug)]
pub struct Options {
    /// Shares nothing with earlier backups.
    pub full: bool,
    /// Does nothing if the server is a standby.
    pub if_primary: bool,
    pub contents: Contents,
    /// Bytes read per second.
    pub max_rate: Option<u64>,
    /// How long to wait for the backup's WAL while nothing new is archived.
    pub wal_timeout: Duration,
    /// Refuses any other cluster.
    pub cluster: Option<SystemId>,
}

/// Each holds a pack and a codec's buffers. So many keep a backup under 512 MB, on what is often the database's host.
const MOST_THREADS: usize = 10;

/// Returns `None` if [`Options::if_primary`] passed over a standby.
pub fn backup(
    repository: &Repository,
    source: &Source,
    options: &Options,
    progress: &dyn Progress,
) -> Result<Option<BackupInfo>> {
    let job = Job { repository: &repository.with_threads(MOST_THREADS), options, progress };
    match source {
        Source::Stream(server) => stream::backup(&job, server),
        Source::Direct(server, directory) => direct::backup(&job, server, directory),
        Source::Adopt(directory) => adopt::backup(&job, directory).map(Some),
    }
}
