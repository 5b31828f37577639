//! Which server a command means, and how to log in to it.

use anyhow::Result;
use pgreel_base::{ErrorKind, refused};
use pgreel_client::ConnInfo;

use super::Settings;
use super::secrets::read_secret;

impl Settings {
    /// Whether the user has said where a server is.
    pub fn names_a_server(&self) -> bool {
        self.conninfo().is_some()
            || self.flags.host.is_some()
            || self.flags.port.is_some()
            || ["PGHOST", "PGHOSTADDR", "PGSERVICE"].iter().any(|name| std::env::var_os(name).is_some())
    }

    /// Whether the command line says so. A `-d` that names only a database does not.
    pub(super) fn flags_name_a_server(&self) -> Result<bool> {
        let mut named = self.flags.host.is_some() || self.flags.port.is_some();
        for key in ["host", "hostaddr", "port", "service"] {
            named |= self.option_in_flag(key)?.is_some();
        }
        Ok(named)
    }

    /// The database that `-d` names.
    pub fn database_flag(&self) -> Result<Option<String>> {
        self.option_in_flag("dbname")
    }

    /// The database that a flag, a variable or the settings file names.
    pub fn named_database(&self) -> Result<Option<String>> {
        Ok(ConnInfo::resolve(self.conninfo())?.dbname().map(str::to_owned))
    }

    pub fn server(&self) -> Result<ConnInfo> {
        let conninfo = self.conninfo().unwrap_or_default();
        let mut server = match self.server_flags()?.as_slice() {
            [] => ConnInfo::resolve(Some(conninfo))?,
            changes => ConnInfo::resolve(Some(&ConnInfo::amend(conninfo, changes)?))?,
        };
        if self.flags.dbname.is_some() && server.has_inline_password() {
            return Err(refused!("a password on the command line is visible to every user of this host")
                .with_hint("use ~/.pgpass, PGPASSWORD, or password_file in the settings file.")
                .into());
        }
        if let Some(path) =
            self.file.password_file.as_deref().filter(|_| std::env::var_os("PGPASSWORD").is_none())
        {
            server.set_password(&read_secret(&self.beside_file(path))?)?;
        }
        if server.dbname().is_none() {
            server.set_dbname("postgres")?;
        }
        Ok(server)
    }

    fn conninfo(&self) -> Option<&str> {
        self.flags.dbname.as_deref().or(self.variables.dbname.as_deref()).or(self.file.dbname.as_deref())
    }

    fn option_in_flag(&self, key: &str) -> Result<Option<String>> {
        Ok(ConnInfo::option_in(self.flags.dbname.as_deref().unwrap_or_default(), key)?)
    }

    /// `-h`, `-p` and `-U` as connection options. Where `-d` says otherwise, psql would silently drop them.
    fn server_flags(&self) -> Result<Vec<(&str, &str)>> {
        let flags = &self.flags;
        let mut options = Vec::new();
        for (flag, key, value) in
            [("-h", "host", &flags.host), ("-p", "port", &flags.port), ("-U", "user", &flags.username)]
        {
            let Some(value) = value else { continue };
            if let Some(other) = self.option_in_flag(key)?.filter(|other| other != value) {
                return Err(refused!("{flag} gives the {key} {value:?}, but -d gives {other:?}")
                    .with_kind(ErrorKind::Ambiguous)
                    .with_hint("leave one of them out.")
                    .into());
            }
            options.push((key, value.as_str()));
        }
        Ok(options)
    }
}
