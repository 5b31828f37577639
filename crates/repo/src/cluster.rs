//! The clusters that a repository accepts.

use std::fmt;
use std::str::FromStr;

use jiff::Timestamp;
use pgreel_base::{Error, Result, refused, unless_lost};
use pgreel_store::Listed;
use pgreel_wal::{Major, Origin, SegmentSize};
use serde::{Deserialize, Serialize};

use crate::Repository;
use crate::object::to_json;
use crate::repository::Shared;

/// Names the cluster that claimed an empty repository, so that of two racing for it only one gets it.
pub(crate) const FIRST: &str = "first-cluster";

/// A cluster's system identifier. It is text in JSON, where many readers would round a number so large.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct SystemId(pub u64);

impl fmt::Display for SystemId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for SystemId {
    type Err = String;

    fn from_str(text: &str) -> Result<SystemId, String> {
        // `pg_control_system()` shows it as a signed number.
        let signed = || text.parse().map(i64::cast_unsigned);
        text.parse()
            .or_else(|_| signed())
            .map(SystemId)
            .map_err(|_| format!("{text:?} is not a system identifier, which `pgreel status` shows"))
    }
}

impl From<SystemId> for String {
    fn from(id: SystemId) -> String {
        id.to_string()
    }
}

impl TryFrom<String> for SystemId {
    type Error = String;

    fn try_from(text: String) -> Result<SystemId, String> {
        text.parse()
    }
}

/// What never changes about a cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub system_id: SystemId,
    pub major: Major,
    pub segment_size: SegmentSize,
}

impl From<Origin> for Identity {
    fn from(origin: Origin) -> Identity {
        Identity {
            system_id: SystemId(origin.system_id),
            major: origin.major,
            segment_size: origin.segment_size,
        }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Registration {
    #[serde(flatten)]
    identity: Identity,
    registered: Timestamp,
}

/// What can be read of a registration even if its major is unknown.
#[derive(Deserialize)]
struct AnyRegistration {
    major: u32,
}

/// One cluster's part of a repository.
#[derive(Clone)]
pub struct Cluster {
    repository: Repository,
    registration: Registration,
}

impl Repository {
    /// Every registered cluster, oldest first. Fails if any registration cannot be read.
    pub fn clusters(&self) -> Result<Vec<Cluster>> {
        let mut clusters = Vec::new();
        for id in self.cluster_ids()? {
            clusters.extend(self.listed_cluster(id)?);
        }
        clusters.sort_by_key(Cluster::registered);
        Ok(clusters)
    }

    /// The cluster of a folder that was listed. `None` if the folder holds no data either.
    pub fn listed_cluster(&self, id: SystemId) -> Result<Option<Cluster>> {
        match self.cluster(id)? {
            None if !self.0.store.list(&format!("clusters/{id}"))?.folders.is_empty() => {
                Err(Error::missing(registration_key(id)))
            }
            found => Ok(found),
        }
    }

    pub fn cluster(&self, id: SystemId) -> Result<Option<Cluster>> {
        let Some(object) = self.0.object(&registration_key(id))? else { return Ok(None) };
        let AnyRegistration { major } = object.head.json()?;
        if Major::try_from(major).is_err() {
            return Err(Error::too_new(format!("cluster {id}"), format!("PostgreSQL {major}")));
        }
        Ok(Some(Cluster { repository: self.clone(), registration: object.head.json()? }))
    }

    /// The cluster with this identity, if it is registered or the first to come.
    pub fn admit(&self, identity: Identity) -> Result<Cluster> {
        if let Some(cluster) = self.cluster(identity.system_id)? {
            return cluster.matching(identity);
        }
        let first = self.claim(identity.system_id)?;
        if first != identity.system_id {
            return Err(refused!(
                "cluster {} is not registered in {}, which holds cluster {first}",
                identity.system_id,
                self.location()
            )
            .with_hint(
                "is this the right repository? After pg_upgrade, `pgreel setup` registers the new cluster.",
            ));
        }
        self.register(identity)
    }

    /// Accepts a cluster from now on, beside any others. A damaged registration is written anew.
    pub fn register(&self, identity: Identity) -> Result<Cluster> {
        let key = registration_key(identity.system_id);
        let registration = to_json(&Registration { identity, registered: self.now() });
        unless_lost(self.claim(identity.system_id))?;
        match unless_lost(self.cluster(identity.system_id))? {
            Some(_) => drop(self.0.create(&key, &registration, &[])?),
            None => drop(self.0.replace(&key, &registration, &[])?),
        }
        self.cluster(identity.system_id)?.ok_or(Error::missing(key))?.matching(identity)
    }

    /// The cluster that came first, if any has come.
    pub fn first_cluster(&self) -> Result<Option<SystemId>> {
        self.0.object(FIRST)?.map(|object| object.head.json()).transpose()
    }

    pub(crate) fn claim(&self, id: SystemId) -> Result<SystemId> {
        if let Some(first) = self.first_cluster()? {
            return Ok(first);
        }
        self.0.create(FIRST, &to_json(&id), &[])?;
        self.first_cluster()?.ok_or(Error::missing(FIRST))
    }
}

pub(crate) fn registration_key(id: SystemId) -> String {
    format!("clusters/{id}/cluster")
}

impl Cluster {
    /// The same cluster, by way of a variant of its repository.
    pub fn through(&self, vary: impl FnOnce(&Repository) -> Repository) -> Cluster {
        Cluster { repository: vary(&self.repository), registration: self.registration }
    }

    pub fn repository(&self) -> &Repository {
        &self.repository
    }

    pub fn identity(&self) -> Identity {
        self.registration.identity
    }

    pub fn segment_size(&self) -> SegmentSize {
        self.identity().segment_size
    }

    pub fn registered(&self) -> Timestamp {
        self.registration.registered
    }

    /// The cluster, unless it is registered with another major or segment size.
    pub fn matching(self, other: Identity) -> Result<Cluster> {
        let known = self.identity();
        if known == other {
            return Ok(self);
        }
        let describe = |id: Identity| {
            format!("PostgreSQL {} with {} MB segments", id.major, id.segment_size.bytes() >> 20)
        };
        Err(refused!(
            "cluster {} is registered as {}, but this is {}",
            known.system_id,
            describe(known),
            describe(other)
        )
        .with_hint("after pg_resetwal --wal-segsize, start a new repository."))
    }

    pub(crate) fn shared(&self) -> &Shared {
        &self.repository.0
    }

    /// The full key of something in this cluster's folder.
    pub(crate) fn key(&self, rest: impl fmt::Display) -> String {
        format!("clusters/{}/{rest}", self.identity().system_id)
    }

    pub(crate) fn list(&self, folder: impl fmt::Display) -> Result<Vec<Listed>> {
        let mut objects = self.shared().store.list(&self.key(folder))?.objects;
        // NFS and file managers leave hidden files, and no object's name begins with a dot.
        objects.retain(|object| !object.name.starts_with('.'));
        Ok(objects)
    }

    pub(crate) fn delete(&self, rest: impl fmt::Display) -> Result<()> {
        self.shared().store.delete(&self.key(rest))
    }
}
