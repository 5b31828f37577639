//! The list of servers to try.

use std::fmt;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use super::options::Options;
use crate::{Error, Result};

/// Distributions build libpq with the first as its default, and PostgreSQL itself with the second.
const DEFAULT_SOCKET_DIRECTORIES: [&str; 2] = ["/var/run/postgresql", "/tmp"];
const DEFAULT_PORT: u16 = 5432;

/// One server.
#[derive(Clone, Debug)]
pub(crate) struct Host {
    /// A host name or a socket directory. Without it and without `address`, the default directories are tried.
    pub name: Option<String>,
    /// Where to connect, instead of looking up `name`.
    pub address: Option<IpAddr>,
    pub port: u16,
}

impl Host {
    pub(super) fn list(options: &Options) -> Result<Vec<Self>> {
        let (names, addresses, ports) =
            (options.list("host"), options.list("hostaddr"), options.list("port"));
        let count = names.len().max(addresses.len()).max(1);
        if !names.is_empty() && !addresses.is_empty() && names.len() != addresses.len() {
            return Err(Error::settings("\"host\" and \"hostaddr\" list different numbers of servers"));
        }
        if ports.len() > 1 && ports.len() != count {
            return Err(Error::settings(format!("cannot match {} ports to {count} hosts", ports.len())));
        }
        let host = |index: usize| {
            let address = entry(&addresses, index)
                .map(str::parse)
                .transpose()
                .map_err(|_| Error::settings("\"hostaddr\" must be a numeric IP address"))?;
            let port = entry(&ports, if ports.len() == 1 { 0 } else { index })
                .map_or(Some(DEFAULT_PORT), |port| port.parse().ok().filter(|&port| port != 0))
                .ok_or_else(|| Error::settings("\"port\" must be a number from 1 to 65535"))?;
            Ok(Self { name: entry(&names, index).map(String::from), address, port })
        };
        (0..count).map(host).collect()
    }

    /// The socket's directory, or its abstract name after `@`. `None` means TCP.
    pub fn socket_directory(&self) -> Option<&str> {
        match (&self.name, self.address) {
            (_, Some(_)) => None,
            (Some(name), None) => name.starts_with(['/', '@']).then_some(name),
            (None, None) => DEFAULT_SOCKET_DIRECTORIES
                .into_iter()
                .find(|directory| self.socket_in(directory).exists())
                .or(Some(DEFAULT_SOCKET_DIRECTORIES[0])),
        }
    }

    pub fn socket_in(&self, directory: &str) -> PathBuf {
        Path::new(directory).join(format!(".s.PGSQL.{}", self.port))
    }

    /// The name by which certificates and the password file know this server.
    pub fn known_as(&self) -> String {
        match (&self.name, self.address) {
            (Some(name), _) => name.clone(),
            (None, Some(address)) => address.to_string(),
            (None, None) => "localhost".into(),
        }
    }

    /// The names to look for in the password file, where `localhost` also stands for a default socket.
    pub(super) fn passfile_names(&self) -> Vec<String> {
        match self.known_as() {
            name if DEFAULT_SOCKET_DIRECTORIES.contains(&name.as_str()) => vec!["localhost".into(), name],
            name => vec![name],
        }
    }
}

fn entry<'a>(list: &[&'a str], index: usize) -> Option<&'a str> {
    list.get(index).copied().filter(|entry| !entry.is_empty())
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.socket_directory() {
            Some(directory) => write!(f, "socket {}", self.socket_in(directory).display()),
            None => write!(f, "{} port {}", self.known_as(), self.port),
        }
    }
}
