//! `setup`: points a running server's archiver at the repository.

mod copy;
mod register;

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use pgreel_base::refused;
use pgreel_client::{ConnInfo, Connection, quote_literal};
use pgreel_repo::{ClusterName, Repository, SystemId};
use pgreel_store::Location;
use serde::Serialize;

use crate::datadir::resolve;
use crate::session::{identify, setting, warn_if_inert};
use crate::text::server_command;
pub use register::Registration;

pub struct Request {
    /// The cluster that the server must be.
    pub cluster: Option<SystemId>,
    pub name: Option<ClusterName>,
    /// Takes over from another archiver.
    pub replace: bool,
    /// Sets `archive_command` although the module could be loaded.
    pub without_module: bool,
    /// The module's name or path, as the server is to load it.
    pub module: String,
    pub config: Option<PathBuf>,
    /// The words that make a server run pgreel on this repository.
    pub program: Vec<OsString>,
}

#[derive(Debug, Serialize)]
pub struct Report {
    #[serde(flatten)]
    pub cluster: Registration,
    /// Whether the server archives through the module, and not through `archive_command`.
    pub module: bool,
    pub changed: Vec<Setting>,
    pub restart_needed: bool,
}

#[derive(Debug, Serialize)]
pub struct Setting {
    pub name: &'static str,
    pub value: String,
}

pub fn setup(repository: &Repository, server: &ConnInfo, request: &Request) -> Result<Report> {
    let session = &mut Connection::connect(server)?;
    ensure!(
        session.parameter("is_superuser") == Some("on"),
        refused!("setup changes the server's configuration, which {} may not", server.user())
            .with_hint("connect as a superuser.")
    );
    let identity = identify(session, request.cluster)?;
    ensure_outside_cluster(session, repository)?;
    let (library, command) = (setting(session, "archive_library")?, setting(session, "archive_command")?);
    let module = if library.contains("pgreel") && request.module == "pgreel" {
        library.clone()
    } else {
        request.module.clone()
    };
    let use_module = !request.without_module && load_module(session, &module)?;

    let location = repository.location().to_string();
    let our_command =
        String::from_utf8([server_command(&request.program), b" wal push %p".to_vec()].concat())
            .context("a path is not UTF-8")?;
    let current_repository = setting(session, "pgreel.repo")?;
    let rival = match (library.as_str(), command.as_str()) {
        ("", "" | ":" | "true" | "/bin/true") => None,
        ("", command) => (command != our_command).then(|| "archive_command is set".to_owned()),
        (library, _) if !library.contains("pgreel") => Some(format!("archive_library is {library}")),
        _ => (!current_repository.is_empty() && current_repository != location)
            .then(|| format!("pgreel.repo is {current_repository}")),
    };
    if let Some(rival) = rival.filter(|_| !request.replace) {
        bail!(
            refused!("this server archives somewhere else: {rival}")
                .with_hint("--replace takes over, and the other archive then gets no more WAL.")
        );
    }
    let cluster = register::register(session, repository, identity, request.name.as_ref())?;
    warn_if_inert(session)?;

    let mut wanted = Vec::new();
    if use_module {
        let config = request.config.as_ref().map(|path| path.display().to_string()).unwrap_or_default();
        wanted.extend([
            ("pgreel.repo", location),
            ("pgreel.config", config),
            ("archive_library", module),
            ("archive_command", String::new()),
        ]);
    } else {
        wanted.extend([("archive_command", our_command), ("archive_library", String::new())]);
    }
    // Without a timeout, there is no bound on how much a quiet server can lose.
    let defaults =
        [("archive_timeout", "0", "60s"), ("archive_mode", "off", "on"), ("wal_level", "minimal", "replica")];
    for (name, unset, value) in defaults {
        if setting(session, name)? == unset {
            wanted.push((name, value.into()));
        }
    }

    let mut changed = Vec::new();
    for (name, value) in wanted {
        if setting(session, name)? != value {
            session.batch(&format!("alter system set {name} = {}", quote_literal(&value)))?;
            changed.push(Setting { name, value });
        }
    }
    session.batch("select pg_reload_conf()")?;
    let restart_needed = changed.iter().any(|setting| matches!(setting.name, "archive_mode" | "wal_level"));
    Ok(Report { cluster, module: use_module, changed, restart_needed })
}

/// A repository there would be lost with the database, and be copied with it to every standby.
fn ensure_outside_cluster(session: &mut Connection, repository: &Repository) -> Result<()> {
    let Location::Directory(root) = repository.location() else { return Ok(()) };
    // As bytes, since a path can be in any encoding.
    let sql = "select encode(convert_to(path, 'SQL_ASCII'), 'hex') from (select current_setting('data_directory') \
               union all select pg_tablespace_location(oid) from pg_tablespace) places (path)";
    for place in session.query(sql, &[])?.into_iter().flatten().flatten() {
        let place = crate::datadir::path_of(&hex::decode(place)?);
        ensure!(
            !place.is_absolute() || !resolve(root).starts_with(resolve(&place)),
            refused!("the repository lies inside {}, which holds the server's data", place.display())
                .with_hint("put it in a place that survives the loss of the database's disk.")
        );
    }
    Ok(())
}

/// Whether the server can load the module.
fn load_module(session: &mut Connection, module: &str) -> Result<bool> {
    const UNDEFINED_FILE: &str = "58P01";
    match session.batch(&format!("load {}", quote_literal(module))) {
        Err(error) if error.sqlstate() == Some(UNDEFINED_FILE) && module == "pgreel" => Ok(false),
        Err(error) => bail!(
            refused!("the server cannot load the archive module: {}", error.message())
                .with_hint("`pgreel module install` writes it; the server's user must be able to read it.")
        ),
        Ok(_) => Ok(true),
    }
}
