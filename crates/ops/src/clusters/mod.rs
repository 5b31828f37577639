//! The clusters of a repository: which are live, and which one a command means.
//!
//! The [`Registry`] lists them. [`choose`] picks one from [`Clues`], and never guesses between two.

mod choose;
pub(crate) mod copy;
mod probe;
mod registry;
mod wal_end;

use std::path::Path;

use anyhow::Result;
use pgreel_base::{Error, ErrorKind, refused};
use pgreel_repo::{Cluster, ClusterName, ClusterRef, Profile, Repository, SystemId};

pub use choose::{Clues, Server, choose, choose_cluster, ensure_serves};
pub use registry::{Registered, Registry, Standing, Unreadable};
pub(crate) use wal_end::WalEnd;

/// The cluster whose data directory this is, if it is one.
pub fn owner_of(directory: &Path) -> Option<SystemId> {
    crate::datadir::read_control(directory).ok()?.map(|control| SystemId(control.system_id()))
}

/// The cluster that a name stands for. A successor shares its name with the cluster that it was upgraded from.
pub fn resolve(repository: &Repository, wanted: &ClusterRef) -> Result<SystemId> {
    let name = match wanted {
        ClusterRef::Id(id) => return Ok(*id),
        ClusterRef::Name(name) => name,
    };
    let mut named = Vec::new();
    for id in repository.cluster_ids()? {
        if repository.profile(id)?.name.as_ref() == Some(name) {
            named.push(id);
        }
    }
    if let [only] = named[..] {
        return Ok(only);
    }
    let registry = Registry::read(repository)?;
    let live: Vec<SystemId> = registry.live().filter(|id| named.contains(id)).collect();
    let error = match live[..] {
        [only] => return Ok(only),
        _ if named.is_empty() => refused!("{} holds no cluster {name}", repository.location())
            .with_hint("`pgreel setup --name NAME` names a cluster."),
        _ => Error::new(ErrorKind::Ambiguous, format!("{} clusters are named {name}", named.len()))
            .with_hint("give --cluster a system identifier."),
    };
    Err(registry.listed_in(error).into())
}

/// Names a cluster.
pub fn rename(cluster: &Cluster, name: &ClusterName) -> Result<()> {
    let (repository, id) = (cluster.repository(), cluster.identity().system_id);
    Registry::read(repository)?.ensure_free(name, &[id])?;
    Ok(repository.put_profile(id, &Profile { name: Some(name.clone()), ..repository.profile(id)? })?)
}

/// Takes a cluster out of the defaults and the alerts, until it archives another transaction. Nothing is removed.
pub fn retire(repository: &Repository, id: SystemId) -> Result<()> {
    let next_xids = match repository.cluster(id) {
        Ok(Some(cluster)) => wal_end::next_xids(&cluster)?,
        Err(error) if !error.is_loss() => return Err(error.into()),
        _ if repository.cluster_ids()?.contains(&id) => Vec::new(),
        _ => return Err(choose::unknown(repository, id)?.into()),
    };
    Ok(repository.put_profile(id, &Profile { retired_at: Some(next_xids), ..repository.profile(id)? })?)
}

pub(crate) fn contradiction(subject: &str, actual: SystemId, wanted: SystemId) -> Error {
    Error::new(ErrorKind::Ambiguous, format!("{subject} is cluster {actual}, not {wanted}"))
        .with_hint("correct the server, or --cluster, PGREEL_CLUSTER or cluster in the settings file.")
}
