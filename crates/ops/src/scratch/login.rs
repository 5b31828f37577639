//! Getting into the copy as a superuser, past all that the original does to keep applications in their bounds.

use std::io::Write;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use pgreel_client::{ConnInfo, Connection};
use pgreel_datadir::ControlFile;
use pgreel_wal::Major;

use super::Server;
use super::server::Setup;

/// A session's options outrank the settings of its database and role, as well as the files.
const SESSION_SETTINGS: &[&str] = &[
    "statement_timeout=0",
    "lock_timeout=0",
    "idle_session_timeout=0",
    "idle_in_transaction_session_timeout=0",
    "temp_file_limit=-1",
    "temp_tablespaces=",
    "default_tablespace=",
    "default_transaction_read_only=off",
    "default_transaction_isolation=read committed",
    "standard_conforming_strings=on",
    "exit_on_error=off",
    "client_min_messages=error",
    "log_statement=none",
    "session_preload_libraries=",
    "local_preload_libraries=",
    // These would hide damage.
    "zero_damaged_pages=off",
    "ignore_checksum_failure=off",
];

const FEWEST_CONNECTIONS: u32 = 32;

/// One statement a line. Role 10 is the one that `initdb` made.
const OPENING: &str = "\
    update pg_authid set rolsuper = true, rolcanlogin = true where oid = 10 and not (rolsuper and rolcanlogin)\n\
    update pg_database set datallowconn = true where not datallowconn and (datname <> 'template0' or datname = current_database())\n\
    select '<' || encode(convert_to(rolname::text, 'SQL_ASCII'), 'hex') || '>' from pg_authid where oid = 10\n";

/// A running server, and the way into it.
pub(crate) struct Login {
    server: Server,
    superuser: String,
    /// One that exists.
    pub database: String,
}

impl Server {
    /// Restarts the server, with a superuser that can log in to every database.
    pub(crate) fn let_in(self) -> Result<Login> {
        let setup = self.setup.clone();
        self.stop()?;
        // Any of these can have been dropped.
        let (superuser, database) = open_up(&setup, "template1")
            .or_else(|_| open_up(&setup, "postgres"))
            .or_else(|_| open_up(&setup, "template0"))?;
        let control = ControlFile::parse(&std::fs::read(setup.data.join(ControlFile::PATH))?)?;
        let connections = control.parameters().max_connections.get().max(FEWEST_CONNECTIONS).to_string();
        Ok(setup
            .start(&[("max_connections", &connections)], |_| {})?
            .entered_as(superuser, database.to_owned()))
    }

    /// For a caller who knows a superuser that can log in, and a database that lets it.
    pub(crate) fn entered_as(self, superuser: String, database: String) -> Login {
        Login { server: self, superuser, database }
    }
}

/// Single-user mode asks for no role, and ignores triggers and the settings of databases and roles.
fn open_up(setup: &Setup, database: &'static str) -> Result<(String, &'static str)> {
    let mut command = setup.command(&["--single"])?;
    command.args(session_settings(setup.programs.major).map(|setting| format!("--{setting}")));
    command.args(["--exit_on_error=on", "--search_path=pg_catalog", database]);
    let mut process =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().context("cannot start postgres")?;
    // If it has exited already, its log says why.
    let _ = process.stdin.take().map(|mut input| input.write_all(OPENING.as_bytes()));
    let output = process.wait_with_output()?;
    let text = String::from_utf8_lossy(&output.stdout);
    let answer =
        text.split_once('<').and_then(|(_, rest)| rest.split_once('>')).filter(|_| output.status.success());
    let (name, _) = answer.ok_or_else(|| setup.failure("cannot log in to the copy"))?;
    Ok((
        String::from_utf8(hex::decode(name)?).context("the name of the first superuser is not UTF-8")?,
        database,
    ))
}

fn session_settings(major: Major) -> impl Iterator<Item = &'static str> {
    let timeout = major.has_transaction_timeout().then_some("transaction_timeout=0");
    let triggers = major.can_disable_event_triggers().then_some("event_triggers=off");
    SESSION_SETTINGS.iter().copied().chain(timeout).chain(triggers)
}

impl Login {
    pub(crate) fn is_running(&self) -> bool {
        self.server.is_running()
    }

    /// The variables of libpq that lead to a database.
    fn variables(&self, database: &str) -> [(&'static str, String); 5] {
        self.variables_with(database, &[])
    }

    /// Likewise, for a person, who is shown notices and warnings.
    pub(crate) fn users_variables(&self, database: &str) -> [(&'static str, String); 5] {
        self.variables_with(database, &["client_min_messages=notice"])
    }

    fn variables_with(&self, database: &str, more: &[&'static str]) -> [(&'static str, String); 5] {
        let setup = &self.server.setup;
        let settings =
            session_settings(setup.programs.major).chain(["role=none"]).chain(more.iter().copied());
        let options: Vec<String> =
            settings.map(|setting| format!("--{}", setting.replace(' ', "\\ "))).collect();
        [
            ("PGHOST", setup.socket.to_string_lossy().into_owned()),
            ("PGPORT", "5432".to_owned()),
            ("PGUSER", self.superuser.clone()),
            ("PGDATABASE", database.to_owned()),
            ("PGOPTIONS", options.join(" ")),
        ]
    }

    pub(crate) fn connect(&self, database: impl AsRef<[u8]>) -> Result<Connection> {
        let variables = self.variables(&self.database);
        let variable =
            |name: &str| variables.iter().find(|(known, _)| *known == name).map(|(_, value)| value.clone());
        let mut server = ConnInfo::resolve_with(None, variable)?;
        server.set_stored_dbname(database.as_ref());
        Ok(Connection::connect(&server)?)
    }

    /// One of PostgreSQL's clients, pointed at the copy.
    pub(crate) fn command(&self, program: &str) -> Command {
        let mut command = self.server.setup.programs.command(program);
        command.envs(self.variables(&self.database));
        command
    }
}
