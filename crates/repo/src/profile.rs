//! What operators and `setup` have said about a cluster: its name, where it came from, and whether it is retired.

use std::fmt;
use std::str::FromStr;

use pgreel_base::{Result, unless_lost};
use serde::{Deserialize, Serialize};

use crate::object::to_json;
use crate::{Repository, SystemId};

const MAX_NAME_LEN: usize = 63;

/// It is kept apart from the registration, so that a cluster whose registration is lost can still be named and retired.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Profile {
    pub name: Option<ClusterName>,
    /// Absent until `setup` has looked.
    pub ancestry: Option<Ancestry>,
    /// Of the last primary that `setup` ran on.
    pub data_directory: Option<String>,
    /// For a retired cluster, the next transaction id of each live timeline at that moment.
    pub retired_at: Option<Vec<u32>>,
}

/// How a cluster came to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ancestry {
    Initdb,
    /// By `pg_upgrade`, from a cluster whose next transaction id was `next_xid`, or at most `uncertainty` lower.
    Upgrade {
        next_xid: u32,
        uncertainty: u32,
    },
}

impl Repository {
    /// A damaged profile is an empty one, which makes the cluster live. Reporting the damage is left to `verify`.
    pub fn profile(&self, id: SystemId) -> Result<Profile> {
        let read = || self.0.object(&profile_key(id))?.map(|object| object.head.json()).transpose();
        Ok(unless_lost(read())?.flatten().unwrap_or_default())
    }

    pub fn put_profile(&self, id: SystemId, profile: &Profile) -> Result<()> {
        self.0.replace(&profile_key(id), &to_json(profile), &[]).map(drop)
    }
}

fn profile_key(id: SystemId) -> String {
    format!("clusters/{id}/profile")
}

/// Plain enough for a command line, a label of a metric and the name of a systemd unit. Case does not tell names apart.
#[derive(Clone, Debug, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct ClusterName(String);

impl PartialEq for ClusterName {
    fn eq(&self, other: &ClusterName) -> bool {
        self.0.eq_ignore_ascii_case(&other.0)
    }
}

impl fmt::Display for ClusterName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl FromStr for ClusterName {
    type Err = String;

    fn from_str(text: &str) -> Result<ClusterName, String> {
        let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
            && text.starts_with(|c: char| c.is_ascii_alphanumeric())
            && text.contains(|c: char| c.is_ascii_alphabetic())
            && text.len() <= MAX_NAME_LEN;
        is_plain.then(|| ClusterName(text.to_owned())).ok_or_else(|| {
            format!("expected a name such as shop or 18-main: up to {MAX_NAME_LEN} of a-z, 0-9, -, _ and ., with a letter")
        })
    }
}

impl TryFrom<String> for ClusterName {
    type Error = String;

    fn try_from(text: String) -> Result<ClusterName, String> {
        text.parse()
    }
}

/// A cluster as `--cluster` gives it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ClusterRef {
    Id(SystemId),
    Name(ClusterName),
}

impl fmt::Display for ClusterRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            ClusterRef::Id(id) => id.fmt(f),
            ClusterRef::Name(name) => name.fmt(f),
        }
    }
}

impl FromStr for ClusterRef {
    type Err = String;

    fn from_str(text: &str) -> Result<ClusterRef, String> {
        let text = text.trim();
        text.parse().map(ClusterRef::Id).or_else(|_| text.parse().map(ClusterRef::Name)).map_err(|_| {
            format!(
                "{text:?} is not the name or the system identifier of a cluster, which `pgreel status` shows"
            )
        })
    }
}
