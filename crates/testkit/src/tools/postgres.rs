//! Installations of PostgreSQL.

use std::fmt;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::Missing;
use super::install::{Slot, apt, conda, on_path, output};
use crate::Run;

/// One installation of PostgreSQL. It displays as its version, such as `18.1`.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Postgres {
    bindir: PathBuf,
    major: u32,
    minor: u32,
    /// The version as it was asked for.
    label: String,
}

impl Postgres {
    /// Finds or installs a major (`17`) or an exact minor (`"17.4"`).
    pub fn find(version: impl fmt::Display) -> Result<Self, Missing> {
        let version = version.to_string();
        let package = format!("postgresql-{version}");
        let mut remedy = "install micromamba, which fetches it from conda-forge".to_owned();
        if !version.contains('.') {
            remedy += &format!(", or your system's package (`apt install {package}`)");
        }
        let from_conda = |dir: &Path| conda(dir, &format!("postgresql={version}"));
        let from_apt = |_: &Path| match version.contains('.') {
            true => Err("apt has no exact minors".to_owned()),
            false => apt(&[&package]),
        };
        Slot::new(&package, &remedy).obtain(|| Self::installed(&version).next(), &[&from_conda, &from_apt])
    }

    /// Like [`find`](Self::find), but a build that has this `wal_compression` method: conda-forge's 15 and
    /// 16 lack lz4 and zstd.
    pub fn find_with_compression(version: impl fmt::Display, method: &str) -> Result<Self, Missing> {
        let version = version.to_string();
        let package = format!("postgresql-{version}");
        let find = || Self::installed(&version).find(|postgres| postgres.has_compression(method));
        Self::find(&version)?;
        Slot::new(&format!("{package}-with-{method}"), &format!("install your system's package `{package}`"))
            .obtain(find, &[&|_| apt(&[&package])])
    }

    /// The installations of `version` that are there already, best first.
    fn installed(version: &str) -> impl Iterator<Item = Self> {
        let major = version.split('.').next().unwrap_or(version);
        let cached = |name| Slot::new(&format!("postgresql-{name}"), "").path("bin");
        let bindirs = [
            cached(version),
            cached(major),
            Some(format!("/usr/lib/postgresql/{major}/bin").into()),
            Some(format!("/usr/pgsql-{major}/bin").into()),
            on_path("postgres").and_then(|path| Some(path.canonicalize().ok()?.parent()?.to_owned())),
        ];
        bindirs.into_iter().flatten().filter_map(move |bindir| Self::probe(bindir, version))
    }

    fn probe(bindir: PathBuf, version: &str) -> Option<Self> {
        // "pg_ctl (PostgreSQL) 15.8 (Debian 15.8-1)". It starts faster than the server does.
        let banner = output(Command::new(bindir.join("pg_ctl")).arg("--version")).ok()?;
        let found = banner.split_whitespace().nth(2)?;
        let (major, minor) = found.split_once('.')?;
        let (matches, label) = (version == found || version == major, version.to_owned());
        matches.then_some(Self { bindir, major: major.parse().ok()?, minor: minor.parse().ok()?, label })
    }

    pub fn major(&self) -> u32 {
        self.major
    }

    pub fn minor(&self) -> u32 {
        self.minor
    }

    pub(crate) fn label(&self) -> &str {
        &self.label
    }

    pub fn bindir(&self) -> &Path {
        &self.bindir
    }

    /// One of the installation's programs, in a [clean environment](crate::command).
    pub fn command(&self, program: &str) -> Command {
        crate::command(self.bindir.join(program))
    }

    /// What `pg_config` prints for an option such as `--pkglibdir`.
    pub fn config(&self, option: &str) -> String {
        // Not through `command`, so that root can still install tools afterwards.
        Command::new(self.bindir.join("pg_config")).arg(option).succeed()
    }

    /// Whether the server accepts `method` for `wal_compression`.
    pub fn has_compression(&self, method: &str) -> bool {
        matches!(method, "off" | "on" | "pglz") || self.config("--libs").contains(&format!("-l{method}"))
    }
}

impl fmt::Display for Postgres {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}
