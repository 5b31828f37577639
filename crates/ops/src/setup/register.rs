//! Entering a server's cluster into the repository, with what only the server can tell.

use anyhow::Result;
use pgreel_base::unless_lost;
use pgreel_client::Connection;
use pgreel_repo::{ClusterName, Identity, Profile, Repository, SystemId};
use pgreel_snapshot::catalog::{TEMPLATE_CATALOG, ancestry_in};
use serde::Serialize;

use super::copy::ensure_not_a_copy;
use crate::clusters::Registry;
use crate::session::{read_file, setting};

#[derive(Debug, Serialize)]
pub struct Registration {
    pub system_id: SystemId,
    pub name: Option<ClusterName>,
    /// The cluster that `pg_upgrade` made this one from.
    pub upgraded_from: Option<SystemId>,
    pub other_live_clusters: Vec<SystemId>,
}

/// Checks everything before it stores anything.
pub(super) fn register(
    session: &mut Connection,
    repository: &Repository,
    identity: Identity,
    name: Option<&ClusterName>,
) -> Result<Registration> {
    let system_id = identity.system_id;
    let known = repository.profile(system_id)?;
    if let Some(cluster) = unless_lost(repository.cluster(system_id))?.flatten() {
        ensure_not_a_copy(session, &cluster.matching(identity)?)?;
    }

    let registry = Registry::read(repository)?;
    let ancestry = match known.ancestry {
        None => read_file(session, TEMPLATE_CATALOG)?.as_deref().and_then(ancestry_in),
        seen_earlier => seen_earlier,
    };
    let predecessor = ancestry.map(|it| registry.predecessor_of(identity, it)).transpose()?.flatten();
    let upgraded_from = predecessor.map(|it| it.id());
    let ours: Vec<SystemId> = upgraded_from.into_iter().chain([system_id]).collect();
    if let Some(name) = name {
        registry.ensure_free(name, &ours)?;
    }
    let name = name.cloned().or(known.name).or_else(|| predecessor?.name.clone());
    let data_directory = match session.parameter("in_hot_standby") == Some("on") {
        true => known.data_directory,
        false => Some(setting(session, "data_directory")?),
    };

    repository.register(identity)?;
    repository.put_profile(
        system_id,
        &Profile { name: name.clone(), ancestry, data_directory, retired_at: None },
    )?;
    let other_live_clusters = registry.live().filter(|id| !ours.contains(id)).collect();
    Ok(Registration { system_id, name, upgraded_from, other_live_clusters })
}
