//! A read-only server on the database as it was at a point of its history.
//!
//! Its data directory is a `skeleton`: sealed at the target, with an unreadable placeholder for each relation. A library
//! that is preloaded into the server (`crates/shim`) sends each read of one to the `provider`, which asks
//! [`pgreel_snapshot::AsOf`]. The `server` is a standby with no source of WAL, so it never writes a page, and `logins`
//! finds the way into it.

mod idle;
mod logins;
mod provider;
mod server;
mod skeleton;

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result};
use pgreel_base::{Progress, refused};
use pgreel_client::Connection;
use pgreel_history::{ClusterHistory, Plan};
use pgreel_repo::{Hold, Lease, Work};
use pgreel_snapshot::{AsOf, CachedFiles, Room, Snapshot};
use pgreel_wal::Timeline;

pub use crate::scratch::{clear_scratch_for_exit, clear_scratch_once_abandoned};

use crate::scratch::{Login, Programs, ScratchDirectory, reserve};
use logins::Logins;
use provider::{Pages, Provider};
use skeleton::Skeleton;

const SMALLEST_CACHE: u64 = 16 << 20;

/// What a [`Past`] may use of this host.
#[derive(Clone, Debug)]
pub struct Request {
    /// The directory of PostgreSQL's programs.
    pub bindir: Option<PathBuf>,
    /// The scratch directory is made in this one.
    pub scratch: PathBuf,
    /// Bytes of memory for WAL and pages.
    pub memory: u64,
    /// Bytes of disk for pages that were replayed.
    pub cache: u64,
    /// More settings for the server. Those that keep it inert outrank them.
    pub settings: Vec<(String, String)>,
    /// pgreel itself, which clears the scratch directory if this process is killed.
    pub executable: PathBuf,
}

/// The server. When this is dropped, it is gone with all its files.
pub struct Past {
    login: Login,
    databases: Vec<String>,
    programs: Programs,
    _provider: Provider,
    _scratch: ScratchDirectory,
    _lease: Option<Lease>,
}

impl Past {
    /// Starts a server that holds everything before `plan.survey.replayed_to()`, and takes a lease on what it reads.
    pub fn open(
        history: &ClusterHistory,
        plan: &Plan,
        request: &Request,
        progress: &dyn Progress,
    ) -> Result<Past> {
        crate::damage::noting(&history.cluster, Past::start(history, plan, request, progress))
    }

    fn start(
        history: &ClusterHistory,
        plan: &Plan,
        request: &Request,
        progress: &dyn Progress,
    ) -> Result<Past> {
        let cluster = &history.cluster;
        let programs = Programs::find(cluster.identity().major, request.bindir.as_deref())?;
        let scratch = ScratchDirectory::guarded(&request.scratch, &request.executable)?;
        let place = &scratch.place;
        // A repository that can only be read can still be opened.
        let lease =
            cluster.lease(Work::Restore).inspect_err(|error| tracing::debug!("no lease: {error}")).ok();
        let wal = plan.backup.start_lsn..cluster.segment_size().start_of(plan.last_segment() + 1);
        let (backup, _) = cluster.repository().both(
            || Snapshot::open(cluster, &plan.backup.id),
            || lease.as_ref().map(|lease| lease.narrow(Hold::new([plan.backup.id.clone()], wal))),
        );
        crate::releases::warn_if_unproven(&plan.backup);

        let (for_server, for_backup) = (request.memory / 8, request.memory / 4);
        let files = Arc::new(CachedFiles::new(backup?, for_backup));
        let data = place.copies.join("data");
        let skeleton = Skeleton::lay_down(&files, &data)?;
        let file = || tempfile::tempfile_in(&place.copies).context("cannot write to the scratch directory");
        let memory = request.memory - for_server - for_backup;
        // A smaller cache only costs time. The server needs room too, and `diff` runs two.
        let disk = request.cache.min((reserve::spare_room(&request.scratch)? / 3).max(SMALLEST_CACHE));
        let room = Room { memory, disk, pages: file()?, lists: file()? };
        // Nothing is archived on this timeline, so its number need not be free.
        let timeline = Timeline(plan.wal.timeline().0 + 1);
        let (as_of, sealed) = AsOf::replay(plan, files.clone(), &skeleton, timeline, room, progress)?;

        crate::seal::write_checkpoint_alone(&sealed, &data.join("pg_wal"))?;
        let logins = Logins::find(&as_of, &skeleton)?;
        let placeholders = skeleton.add_relations(&as_of)?;
        drop(skeleton);
        let any_database = logins.any_database()?.to_owned();
        let Logins { superuser, databases, opened } = logins;
        let pages = Pages { as_of, files: files.clone(), placeholders, replaced: opened };
        let provider = Provider::start(pages, &place.socket)?;
        let settings =
            server::Settings { given: &request.settings, buffer_bytes: for_server, backup: &files };
        let server = server::start(&programs, place, &data, sealed.control, &settings, &provider)?;
        let login = server.entered_as(superuser, any_database);
        Ok(Past { login, databases, programs, _provider: provider, _scratch: scratch, _lease: lease })
    }

    /// A database that exists, for asking which others do.
    pub fn any_database(&self) -> &str {
        &self.login.database
    }

    /// Fails unless the database existed at the target.
    pub fn ensure_database(&self, name: &str) -> Result<()> {
        if self.databases.iter().any(|known| known == name) {
            return Ok(());
        }
        Err(refused!("there is no database {name:?} at this target")
            .with_detail(format!("There are: {}.", self.databases.join(", ")))
            .with_hint("--database names one. `pgreel wal events` shows when one was dropped.")
            .into())
    }

    /// A session of a superuser.
    pub fn connect(&self, database: impl AsRef<[u8]>) -> Result<Connection> {
        self.login.connect(database)
    }

    /// The variables of libpq that lead to a database.
    pub fn variables(&self, database: &str) -> Vec<(&'static str, String)> {
        self.login.users_variables(database).into()
    }

    /// A user's command, pointed at a database. The programs that lie beside the server come first on its path.
    pub fn command(&self, program: &OsStr, database: &str) -> Result<Command> {
        let mut command = self.programs.users_command(program)?;
        command.envs(self.variables(database));
        Ok(command)
    }
}
