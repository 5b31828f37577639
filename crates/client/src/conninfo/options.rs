//! libpq's options as text: which exist, and where their values come from.

use std::collections::BTreeMap;
use std::fmt;

use super::Env;
use crate::{Error, Result};

/// Options that are implemented, at least for some values, and the variable behind each.
const KNOWN: &[(&str, Option<&str>)] = &[
    ("application_name", Some("PGAPPNAME")),
    ("channel_binding", Some("PGCHANNELBINDING")),
    // The variable is left out: it describes the user's terminal, and sessions here always use UTF-8.
    ("client_encoding", None),
    ("connect_timeout", Some("PGCONNECT_TIMEOUT")),
    ("dbname", Some("PGDATABASE")),
    ("fallback_application_name", None),
    ("gssdelegation", Some("PGGSSDELEGATION")),
    ("gssencmode", Some("PGGSSENCMODE")),
    ("host", Some("PGHOST")),
    ("hostaddr", Some("PGHOSTADDR")),
    ("keepalives", None),
    ("keepalives_count", None),
    ("keepalives_idle", None),
    ("keepalives_interval", None),
    ("load_balance_hosts", Some("PGLOADBALANCEHOSTS")),
    ("min_protocol_version", Some("PGMINPROTOCOLVERSION")),
    ("options", Some("PGOPTIONS")),
    ("passfile", Some("PGPASSFILE")),
    ("password", Some("PGPASSWORD")),
    ("port", Some("PGPORT")),
    ("require_auth", Some("PGREQUIREAUTH")),
    ("requirepeer", Some("PGREQUIREPEER")),
    ("service", Some("PGSERVICE")),
    ("ssl_max_protocol_version", Some("PGSSLMAXPROTOCOLVERSION")),
    ("ssl_min_protocol_version", Some("PGSSLMINPROTOCOLVERSION")),
    ("sslcert", Some("PGSSLCERT")),
    ("sslcertmode", Some("PGSSLCERTMODE")),
    ("sslcompression", Some("PGSSLCOMPRESSION")),
    ("sslcrl", Some("PGSSLCRL")),
    ("sslcrldir", Some("PGSSLCRLDIR")),
    ("sslkey", Some("PGSSLKEY")),
    ("sslmode", Some("PGSSLMODE")),
    ("sslnegotiation", Some("PGSSLNEGOTIATION")),
    ("sslrootcert", Some("PGSSLROOTCERT")),
    ("sslsni", Some("PGSSLSNI")),
    ("target_session_attrs", Some("PGTARGETSESSIONATTRS")),
    ("tcp_user_timeout", None),
    ("user", Some("PGUSER")),
];

/// Features that are missing, with the values that ask for none of them.
const LIMITED: &[(&str, &[&str])] = &[
    ("client_encoding", &["UTF8", "utf8", "UTF-8", "utf-8"]),
    ("gssdelegation", &["0"]),
    ("gssencmode", &["disable", "prefer"]),
    ("load_balance_hosts", &["disable"]),
    ("min_protocol_version", &["3.0"]),
    ("sslcertmode", &["allow", "disable"]),
    ("sslcompression", &["0"]),
    ("sslnegotiation", &["postgres"]),
];

const UNIMPLEMENTED: &[&str] = &[
    "gsslib",
    "krbsrvname",
    "max_protocol_version",
    "oauth_client_id",
    "oauth_client_secret",
    "oauth_issuer",
    "oauth_scope",
    "replication",
    "requiressl",
    "scram_client_key",
    "scram_server_key",
    "sslkeylogfile",
    "sslpassword",
];

/// Values by option name. An empty value selects the built-in default, and hides those of later sources.
#[derive(Clone, Default)]
pub(super) struct Options(BTreeMap<&'static str, String>);

impl Options {
    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let Some(&(key, _)) = KNOWN.iter().find(|(known, _)| *known == key) else {
            return Err(Error::settings(if UNIMPLEMENTED.contains(&key) {
                format!("connection option \"{key}\" is not supported")
            } else {
                format!("unknown connection option \"{key}\"")
            }));
        };
        if value.contains('\0') {
            return Err(Error::settings(format!("connection option \"{key}\" holds a zero byte")));
        }
        self.0.insert(key, value.to_owned());
        Ok(())
    }

    /// Like `set`, but does not name a bad key that may be the tail of an unquoted password.
    pub fn set_after(&mut self, previous: &str, key: &str, value: &str) -> Result<()> {
        self.set(key, value).map_err(|error| {
            if previous == "password" && !UNIMPLEMENTED.contains(&key) {
                Error::settings("an unknown connection option follows the password")
            } else {
                error
            }
        })
    }

    /// Takes from `other` what is not set yet.
    pub fn fill_from(&mut self, other: Self) {
        for (key, value) in other.0 {
            self.0.entry(key).or_insert(value);
        }
    }

    pub fn from_env(env: Env) -> Self {
        let mut options: BTreeMap<_, _> =
            KNOWN.iter().filter_map(|&(key, variable)| Some((key, env(variable?)?))).collect();
        if env("PGREQUIRESSL").is_some_and(|value| value.starts_with('1')) {
            options.entry("sslmode").or_insert_with(|| "require".into());
        }
        Self(options)
    }

    pub fn refuse_missing_features(&self) -> Result<()> {
        for (key, allowed) in LIMITED {
            if let Some(value) = self.get(key).filter(|value| !allowed.contains(value)) {
                return Err(Error::settings(format!("connection option {key}={value} is not supported"))
                    .with_hint(format!("use {key}={}", allowed[0])));
            }
        }
        Ok(())
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub fn list(&self, key: &str) -> Vec<&str> {
        self.get(key).map_or_else(Vec::new, |list| list.split(',').map(str::trim).collect())
    }

    pub fn choice<T: Copy>(&self, key: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        self.get(key).map(|value| choose(key, value, choices)).transpose()
    }

    pub fn integer(&self, key: &str) -> Result<Option<i32>> {
        let invalid = |_| Error::settings(format!("connection option \"{key}\" must be an integer"));
        self.get(key).map(|value| value.trim().parse().map_err(invalid)).transpose()
    }

    /// An integer for which zero and below mean "the default".
    pub fn positive(&self, key: &str) -> Result<Option<u32>> {
        Ok(self.integer(key)?.filter(|&value| value > 0).map(i32::unsigned_abs))
    }

    /// Every option that has a value, except the password.
    pub fn public(&self) -> impl Iterator<Item = (&'static str, &str)> {
        self.0.keys().filter(|&&key| key != "password").filter_map(|&key| Some((key, self.get(key)?)))
    }
}

pub(super) fn choose<T: Copy>(key: &str, value: &str, choices: &[(&str, T)]) -> Result<T> {
    choices.iter().find(|(name, _)| *name == value).map(|&(_, choice)| choice).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
        Error::settings(format!("invalid {key} \"{value}\""))
            .with_hint(format!("use one of {}", names.join(", ")))
    })
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.public()).finish()
    }
}
