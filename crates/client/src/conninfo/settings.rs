//! The options that steer a connection, checked and typed.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::options::{Options, choose};
use crate::{Error, Result};

/// The value of `sslmode`, weakest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum TlsVersion {
    /// Older than anything that is implemented.
    Obsolete,
    V1_2,
    V1_3,
}

/// Whom to trust to vouch for a server.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Roots {
    System,
    File(Option<PathBuf>),
}

#[derive(Clone, Debug)]
pub(crate) struct TlsSettings {
    pub mode: SslMode,
    pub roots: Roots,
    pub crl: Option<PathBuf>,
    pub crl_directory: Option<PathBuf>,
    pub certificate: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub send_server_name: bool,
    pub versions: std::ops::RangeInclusive<TlsVersion>,
}

impl TlsSettings {
    pub(super) fn new(options: &Options, home: Option<&Path>) -> Result<Self> {
        use {SslMode::*, TlsVersion::*};
        const MODES: &[(&str, SslMode)] = &[
            ("disable", Disable),
            ("allow", Allow),
            ("prefer", Prefer),
            ("require", Require),
            ("verify-ca", VerifyCa),
            ("verify-full", VerifyFull),
        ];
        const VERSIONS: &[(&str, TlsVersion)] =
            &[("TLSv1", Obsolete), ("TLSv1.1", Obsolete), ("TLSv1.2", V1_2), ("TLSv1.3", V1_3)];

        let given = |key| options.get(key).map(PathBuf::from);
        let file = |key, default| given(key).or_else(|| Some(home?.join(".postgresql").join(default)));

        let system = options.get("sslrootcert") == Some("system");
        let mode = options.choice("sslmode", MODES)?.unwrap_or(if system { VerifyFull } else { Prefer });
        if system && mode != VerifyFull {
            return Err(Error::settings("sslrootcert=system needs sslmode=verify-full").with_detail(
                "Anyone can get a certificate from a public authority, so only its name proves anything.",
            ));
        }
        let versions = options.choice("ssl_min_protocol_version", VERSIONS)?.unwrap_or(V1_2).max(V1_2)
            ..=options.choice("ssl_max_protocol_version", VERSIONS)?.unwrap_or(V1_3);
        if versions.is_empty() {
            return Err(Error::settings(
                "ssl_max_protocol_version is below TLSv1.2 or ssl_min_protocol_version",
            ));
        }
        let crl_directory = given("sslcrldir");
        Ok(Self {
            mode,
            roots: if system { Roots::System } else { Roots::File(file("sslrootcert", "root.crt")) },
            crl: if crl_directory.is_some() { given("sslcrl") } else { file("sslcrl", "root.crl") },
            crl_directory,
            certificate: file("sslcert", "postgresql.crt")
                .filter(|_| options.get("sslcertmode") != Some("disable")),
            key: file("sslkey", "postgresql.key"),
            send_server_name: options.integer("sslsni")? != Some(0),
            versions,
        })
    }
}

#[derive(Clone, Debug)]
pub(crate) struct TcpSettings {
    pub keepalives: bool,
    pub keepalive_idle: Option<Duration>,
    pub keepalive_interval: Option<Duration>,
    pub keepalive_count: Option<u32>,
    pub user_timeout_ms: Option<u32>,
}

impl TcpSettings {
    pub(super) fn new(options: &Options) -> Result<Self> {
        Ok(Self {
            keepalives: options.integer("keepalives")? != Some(0),
            keepalive_idle: seconds(options, "keepalives_idle")?,
            keepalive_interval: seconds(options, "keepalives_interval")?,
            keepalive_count: options.positive("keepalives_count")?,
            user_timeout_ms: options.positive("tcp_user_timeout")?,
        })
    }
}

pub(super) fn seconds(options: &Options, key: &str) -> Result<Option<Duration>> {
    Ok(options.positive(key)?.map(|seconds| Duration::from_secs(seconds.into())))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Binding {
    Disable,
    Prefer,
    Require,
}

/// What the server may ask of us.
#[derive(Clone, Debug)]
pub(crate) struct AuthSettings {
    pub channel_binding: Binding,
    /// Acceptable methods, by their names in `require_auth`.
    pub methods: Vec<&'static str>,
}

impl AuthSettings {
    pub(super) fn new(options: &Options) -> Result<Self> {
        const METHODS: [&str; 7] = ["none", "password", "md5", "scram-sha-256", "gss", "sspi", "oauth"];
        const BINDINGS: &[(&str, Binding)] =
            &[("disable", Binding::Disable), ("prefer", Binding::Prefer), ("require", Binding::Require)];

        let listed = options.list("require_auth");
        let negated = listed.iter().all(|method| method.starts_with('!'));
        if !negated && listed.iter().any(|method| method.starts_with('!')) {
            return Err(Error::settings("require_auth cannot mix negated and plain methods"));
        }
        let listed = listed
            .iter()
            .map(|method| {
                choose("require_auth", method.trim_start_matches('!'), &METHODS.map(|name| (name, name)))
            })
            .collect::<Result<Vec<_>>>()?;
        Ok(Self {
            channel_binding: options.choice("channel_binding", BINDINGS)?.unwrap_or(Binding::Prefer),
            methods: METHODS.into_iter().filter(|method| listed.contains(method) != negated).collect(),
        })
    }
}

/// The value of `target_session_attrs`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Any,
    ReadWrite,
    ReadOnly,
    Primary,
    Standby,
    PreferStandby,
}

impl Role {
    pub(super) fn new(options: &Options) -> Result<Self> {
        const ROLES: &[(&str, Role)] = &[
            ("any", Role::Any),
            ("read-write", Role::ReadWrite),
            ("read-only", Role::ReadOnly),
            ("primary", Role::Primary),
            ("standby", Role::Standby),
            ("prefer-standby", Role::PreferStandby),
        ];
        Ok(options.choice("target_session_attrs", ROLES)?.unwrap_or(Self::Any))
    }
}
