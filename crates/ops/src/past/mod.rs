//! A read-only server on the database as it was at a point of its history.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use pgreel_base::Progress;
use pgreel_client::Connection;
use pgreel_history::{ClusterHistory, Goal, Plan};
use pgreel_snapshot::Snapshot;

use crate::restore::{self, Placement, Resources};
use crate::scratch::{Login, Programs, ScratchDirectory, Server};

/// What a [`Past`] may use of this host.
#[derive(Clone, Debug)]
pub struct Request {
    /// The directory of PostgreSQL's programs.
    pub bindir: Option<PathBuf>,
    /// The scratch directory is made in this one.
    pub scratch: PathBuf,
    /// Bytes of memory for WAL and pages.
    pub memory: u64,
    /// Bytes of disk for pages and WAL that were read before.
    pub cache: u64,
    /// The words that run pgreel on this repository.
    pub program: Vec<OsString>,
}

/// The server. When this is dropped, it is gone with all its files.
pub struct Past {
    login: Login,
    programs: Programs,
    _scratch: ScratchDirectory,
}

impl Past {
    /// Starts a server that holds everything before `plan.survey.replayed_to()`, and takes a lease on what it reads.
    pub fn open(
        history: &ClusterHistory,
        plan: &Plan,
        request: &Request,
        progress: &dyn Progress,
    ) -> Result<Past> {
        let programs = Programs::find(history.cluster.identity().major, request.bindir.as_deref())?;
        let scratch = ScratchDirectory::new(&request.scratch)?;
        let home = scratch.place.copies.join("past");
        let (data, base) = (home.join("data"), Snapshot::open(&history.cluster, &plan.backup.id)?);
        let places = (0..).map(|index| home.join(format!("tablespace{index}")));
        let tablespace_map = restore::tablespaces(plan, &base).into_iter().zip(places).collect();
        let restoring = restore::Request {
            goal: Goal { timeline: Some(plan.wal.timeline()), ..Goal::default() },
            placement: Placement { directory: data.clone(), tablespace_map, ..Placement::default() },
            resources: Resources {
                memory: request.memory,
                program: request.program.clone(),
                ..Resources::default()
            },
            ..restore::Request::default()
        };
        restore::carry_out(history, plan, &base, &restoring, progress)?;
        let login = Server::recover(&programs, &scratch.place, &data, &[])?.let_in()?;
        Ok(Past { login, programs, _scratch: scratch })
    }

    /// A database that exists, for asking which others do.
    pub fn any_database(&self) -> &str {
        self.login.database
    }

    /// A session of a superuser.
    pub fn connect(&self, database: &str) -> Result<Connection> {
        self.login.connect(database)
    }

    /// One of PostgreSQL's clients, such as `pg_dump`, pointed at a database. Its standard input is empty.
    pub fn command(&self, program: &str, database: &str) -> Result<Command> {
        self.programs.require(program)?;
        let mut command = self.login.command(program);
        command.env("PGDATABASE", database);
        Ok(command)
    }
}
