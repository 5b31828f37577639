//! Exact versions of PostgreSQL.

use std::fmt;

use crate::PROVEN;

/// A release of PostgreSQL, such as 18.7.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release {
    pub major: u32,
    pub minor: u32,
}

impl Release {
    /// Reads the start of a `server_version`, such as `15.20 (Debian 15.20-1)`. A beta has no minor, and gives `None`.
    pub fn parse(version: &str) -> Option<Self> {
        let (major, rest) = version.split_once('.')?;
        let minor = rest.split(|c: char| !c.is_ascii_digit()).next()?;
        Some(Self { major: major.parse().ok()?, minor: minor.parse().ok()? })
    }

    /// If this release is newer than every proven one of its major, the newest of those.
    pub fn newer_than_proven(self) -> Option<Self> {
        let minors = PROVEN.iter().rfind(|minors| minors.major <= self.major)?;
        Some(Self { major: minors.major, minor: minors.newest }).filter(|&proven| self > proven)
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}
