//! Where a server is and how to log in to it.

mod amend;
mod host;
mod options;
mod parse;
mod passfile;
mod service;
mod settings;

use std::fmt;
use std::path::{self, PathBuf};
use std::time::Duration;

pub(crate) use host::Host;
use options::Options;
pub(crate) use settings::{
    AuthSettings, Binding, Role, Roots, SslMode, TcpSettings, TlsSettings, TlsVersion,
};

use crate::{Error, Result};

/// Looks up an environment variable.
type Env<'a> = &'a dyn Fn(&str) -> Option<String>;

/// Connection settings, gathered as libpq gathers them. Neither `Debug` nor `Display` shows the password.
///
/// The password file and the TLS files are read at each connection, so a long-lived process follows their renewal.
#[derive(Clone)]
pub struct ConnInfo {
    options: Options,
    inline_password: bool,
    passfile: Option<PathBuf>,
    user: String,
    /// It outranks `dbname`.
    stored_dbname: Option<Vec<u8>>,
    pub(crate) hosts: Vec<Host>,
    pub(crate) role: Role,
    pub(crate) connect_timeout: Option<Duration>,
    pub(crate) tcp: TcpSettings,
    pub(crate) tls: TlsSettings,
    pub(crate) auth: AuthSettings,
}

impl ConnInfo {
    /// Resolves a `key=value` string, a URI or a bare database name.
    ///
    /// What it leaves open comes from the service file, then the `PG*` variables, then the defaults.
    pub fn resolve(conninfo: Option<&str>) -> Result<Self> {
        Self::resolve_with(conninfo, |name| match name {
            "HOME" => std::env::home_dir()?.into_os_string().into_string().ok(),
            name => std::env::var(name).ok(),
        })
    }

    /// Like [`resolve`](Self::resolve), with `env` in place of the process's environment, `HOME` included.
    pub fn resolve_with(conninfo: Option<&str>, env: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let home = env("HOME").map(PathBuf::from);
        let mut options = parse::parse(conninfo.unwrap_or_default())?;
        let inline_password = options.get("password").is_some();

        let from_env = Options::from_env(&env);
        if let Some(name) = options.get("service").or(from_env.get("service")) {
            options.fill_from(service::lookup(name, home.as_deref(), &env)?);
        }
        options.fill_from(from_env);
        options.refuse_missing_features()?;

        Ok(Self {
            inline_password,
            passfile: options
                .get("passfile")
                .map(PathBuf::from)
                .or_else(|| Some(home.as_ref()?.join(".pgpass"))),
            user: options.get("user").map_or_else(system_user, |user| Ok(user.to_owned()))?,
            stored_dbname: None,
            hosts: Host::list(&options)?,
            role: Role::new(&options)?,
            connect_timeout: settings::seconds(&options, "connect_timeout")?,
            tcp: TcpSettings::new(&options)?,
            tls: TlsSettings::new(&options, home.as_deref())?,
            auth: AuthSettings::new(&options)?,
            options,
        })
    }

    /// Whether the string given to [`resolve`](Self::resolve) itself held a password.
    pub fn has_inline_password(&self) -> bool {
        self.inline_password
    }

    /// Uses `password` in place of any other.
    pub fn set_password(&mut self, password: &str) -> Result<()> {
        self.options.set("password", password)
    }

    /// Chooses the database for SQL sessions.
    pub fn set_dbname(&mut self, dbname: &str) -> Result<()> {
        self.options.set("dbname", dbname)
    }

    /// Chooses it by the bytes that `pg_database` has, which can be in any encoding.
    pub fn set_stored_dbname(&mut self, dbname: &[u8]) {
        self.stored_dbname = Some(dbname.into());
    }

    /// The database of a SQL session, as the server is told it.
    pub(crate) fn database(&self) -> &[u8] {
        self.stored_dbname.as_deref().unwrap_or(self.dbname().unwrap_or(self.user()).as_bytes())
    }

    /// Chooses the name by which the server lists the session, unless the user has chosen one.
    pub fn set_fallback_application_name(&mut self, name: &str) -> Result<()> {
        self.options.set("fallback_application_name", name)
    }

    /// Adds to `options`, the server's command line for the session. What comes last wins.
    pub fn add_server_options(&mut self, options: &str) -> Result<()> {
        let all = format!("{} {options}", self.option("options").unwrap_or_default());
        self.options.set("options", all.trim_start())
    }

    /// The role to log in as.
    pub fn user(&self) -> &str {
        &self.user
    }

    /// The database, if one was named. Otherwise SQL sessions use the one named after the user.
    pub fn dbname(&self) -> Option<&str> {
        self.options.get("dbname")
    }

    /// The name in `pg_stat_replication`, which `synchronous_standby_names` refers to.
    pub fn application_name(&self) -> &str {
        self.option("application_name").or(self.option("fallback_application_name")).unwrap_or("pgreel")
    }

    /// A value for a standby's `primary_conninfo` that reaches the same server.
    ///
    /// It holds no password and depends on no variable, service file or working directory. It is not yet quoted
    /// for a configuration file.
    pub fn to_primary_conninfo(&self) -> String {
        // The last three would be refused by the libpq of PostgreSQL 15 or 16, and only ever hold their defaults.
        const OMITTED: &[&str] = &[
            "user",
            "dbname",
            "service",
            "client_encoding",
            "fallback_application_name",
            "load_balance_hosts",
            "min_protocol_version",
            "sslnegotiation",
        ];
        const PATHS: &[&str] = &["passfile", "sslcert", "sslcrl", "sslcrldir", "sslkey", "sslrootcert"];

        let mut pairs = vec![pair("user", &self.user)];
        if let ([host], None) = (self.hosts.as_slice(), self.option("host")) {
            // The standby's libpq may have been built with another default directory.
            let directory = host.socket_directory().filter(|directory| host.socket_in(directory).exists());
            pairs.extend(directory.map(|directory| pair("host", directory)));
        }
        for (key, value) in self.options.public().filter(|(key, _)| !OMITTED.contains(key)) {
            pairs.push(match path::absolute(value) {
                Ok(path) if PATHS.contains(&key) && value != "system" => pair(key, &path.to_string_lossy()),
                _ => pair(key, value),
            });
        }
        pairs.join(" ")
    }

    /// Whether these settings hold a password that the password file would not give a standby.
    pub fn standby_lacks_password(&self) -> bool {
        let is_in_file = |host: &Host| {
            let (Some(path), port) = (&self.passfile, host.port.to_string()) else { return false };
            let has = |name: &str| passfile::lookup(path, [name, &port, "replication", &self.user]).is_ok();
            host.passfile_names().into_iter().any(|name| has(&name))
        };
        self.option("password").is_some() && !self.hosts.iter().all(is_in_file)
    }

    pub(crate) fn option(&self, key: &str) -> Option<&str> {
        self.options.get(key)
    }

    /// The password for `host`. The password file calls a replication session's database `replication`.
    pub(crate) fn password(&self, host: &Host, replication: bool) -> Result<String> {
        if let Some(password) = self.option("password") {
            return Ok(password.to_owned());
        }
        let error = Error::rejected(format!(
            "the server asks for the password of \"{}\", and none is set",
            self.user
        ))
        .with_hint("put it in ~/.pgpass, or in a file that PGPASSFILE names");
        let Some(path) = &self.passfile else { return Err(error) };

        let port = host.port.to_string();
        let mut first_reason = None;
        for database in
            replication.then_some("replication").into_iter().chain([self.dbname().unwrap_or(&self.user)])
        {
            for name in host.passfile_names() {
                match passfile::lookup(path, [&name, &port, database, &self.user]) {
                    Ok(password) => return Ok(password),
                    Err(reason) => first_reason.get_or_insert(reason),
                };
            }
        }
        Err(first_reason.into_iter().fold(error, Error::with_detail))
    }
}

fn system_user() -> Result<String> {
    uzers::get_effective_username().and_then(|name| name.into_string().ok()).ok_or_else(|| {
        Error::settings(format!("user id {} has no name to log in with", uzers::get_effective_uid()))
            .with_hint("set PGUSER")
    })
}

fn pair(key: &str, value: &str) -> String {
    if value.contains(|c: char| c.is_whitespace() || c == '\'' || c == '\\') {
        format!("{key}='{}'", value.replace('\\', "\\\\").replace('\'', "\\'"))
    } else {
        format!("{key}={value}")
    }
}

impl fmt::Debug for ConnInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ConnInfo").field(&self.options).finish()
    }
}

impl fmt::Display for ConnInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts: Vec<_> = self.hosts.iter().map(Host::to_string).collect();
        write!(f, "{} at {}", self.user, hosts.join(" or "))
    }
}
