//! Every cluster of a repository, and whether it is live.

use std::cell::OnceCell;

use anyhow::Result;
use pgreel_base::{Error, refused};
use pgreel_repo::{Ancestry, Cluster, ClusterName, Identity, Profile, Repository, SystemId};
use pgreel_snapshot::catalog::ancestry_in_backups;

use super::wal_end::next_xids;

pub struct Registry {
    /// In the order in which they were registered.
    pub clusters: Vec<Registered>,
    pub unreadable: Vec<Unreadable>,
}

pub struct Registered {
    pub cluster: Cluster,
    pub name: Option<ClusterName>,
    pub standing: Standing,
    profile: Profile,
    /// Read from the WAL only if something depends on it.
    next_xids: OnceCell<Vec<u32>>,
}

/// A cluster that archives a transaction is live, whatever it was before.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Live,
    Retired,
    UpgradedTo(SystemId),
}

/// A cluster whose registration cannot be read.
pub struct Unreadable {
    pub system_id: SystemId,
    pub name: Option<ClusterName>,
    pub live: bool,
    pub error: Error,
}

impl Registered {
    pub fn id(&self) -> SystemId {
        self.cluster.identity().system_id
    }

    pub fn is_live(&self) -> bool {
        self.standing == Standing::Live
    }

    fn next_xids(&self) -> Result<&[u32]> {
        if let Some(known) = self.next_xids.get() {
            return Ok(known);
        }
        let read = next_xids(&self.cluster)?;
        Ok(self.next_xids.get_or_init(|| read))
    }
}

impl Registry {
    pub fn read(repository: &Repository) -> Result<Registry> {
        let mut registry = Registry { clusters: Vec::new(), unreadable: Vec::new() };
        for system_id in repository.cluster_ids()? {
            match repository.listed_cluster(system_id) {
                Ok(None) => {}
                Ok(Some(cluster)) => {
                    let profile = repository.profile(system_id)?;
                    let (name, standing, next_xids) = (profile.name.clone(), Standing::Live, OnceCell::new());
                    registry.clusters.push(Registered { cluster, name, standing, profile, next_xids });
                }
                Err(error) => {
                    let Profile { name, retired_at, .. } = repository.profile(system_id).unwrap_or_default();
                    registry.unreadable.push(Unreadable {
                        system_id,
                        name,
                        live: retired_at.is_none(),
                        error,
                    });
                }
            }
        }
        // One such failure may be that of one file. If no cluster can be read, it is the store's.
        if let Some(outage) = registry.unreadable.iter().find(|it| it.error.may_pass())
            && registry.clusters.is_empty()
        {
            return Err(outage.error.clone().into());
        }
        registry.clusters.sort_by_key(|it| it.cluster.registered());
        registry.find_standings()?;
        Ok(registry)
    }

    fn find_standings(&mut self) -> Result<()> {
        for index in 0..self.clusters.len() {
            let it = &self.clusters[index];
            if let Some(retired_at) = &it.profile.retired_at
                && it.next_xids()? == retired_at
            {
                self.clusters[index].standing = Standing::Retired;
            }
        }
        // A cluster is registered after the one that it was upgraded from, so the first needs no look.
        for index in 1..self.clusters.len() {
            let successor = &self.clusters[index];
            let ancestry = match successor.profile.ancestry {
                Some(known) => Some(known),
                None => ancestry_in_backups(&successor.cluster)?,
            };
            let identity = successor.cluster.identity();
            let found = ancestry
                .map(|it| self.predecessor_of(identity, it))
                .transpose()?
                .flatten()
                .map(Registered::id);
            if let Some(old) = self.clusters.iter_mut().find(|it| Some(it.id()) == found) {
                old.standing = Standing::UpgradedTo(identity.system_id);
            }
        }
        Ok(())
    }

    /// The one cluster whose archive ends with the very transaction after which this one was made by `pg_upgrade`.
    pub(crate) fn predecessor_of(
        &self,
        successor: Identity,
        ancestry: Ancestry,
    ) -> Result<Option<&Registered>> {
        let Ancestry::Upgrade { next_xid, uncertainty } = ancestry else { return Ok(None) };
        let earlier = self.clusters.iter().take_while(|it| it.id() != successor.system_id);
        let mut found = Vec::new();
        for old in earlier.filter(|it| could_follow(it.cluster.identity(), successor)) {
            if matches!(old.next_xids()?, [last] if next_xid.wrapping_sub(*last) <= uncertainty) {
                found.push(old);
            }
        }
        Ok(if let [only] = found[..] { Some(only) } else { None })
    }

    pub fn ids(&self) -> impl Iterator<Item = SystemId> {
        self.clusters.iter().map(Registered::id).chain(self.unreadable.iter().map(|it| it.system_id))
    }

    pub fn live(&self) -> impl Iterator<Item = SystemId> {
        let unreadable = self.unreadable.iter().filter(|it| it.live).map(|it| it.system_id);
        self.clusters.iter().filter(|it| it.is_live()).map(Registered::id).chain(unreadable)
    }

    /// Fails if a live cluster other than these has the name.
    pub(crate) fn ensure_free(&self, name: &ClusterName, but_for: &[SystemId]) -> Result<()> {
        let readable = self.clusters.iter().map(|it| (it.id(), &it.name, it.is_live()));
        let mut all = readable.chain(self.unreadable.iter().map(|it| (it.system_id, &it.name, it.live)));
        match all.find(|(id, has, live)| *live && has.as_ref() == Some(name) && !but_for.contains(id)) {
            Some((id, ..)) => Err(refused!("cluster {id} is named {name} already")
                .with_hint(format!(
                    "take another name. If that cluster is gone, run `pgreel cluster retire {id}` first."
                ))
                .into()),
            None => Ok(()),
        }
    }

    /// Adds a line for each cluster to an error.
    pub(super) fn listed_in(&self, error: Error) -> Error {
        let named =
            |name: &Option<ClusterName>| name.as_ref().map_or(String::new(), |name| format!(" ({name})"));
        let readable = self.clusters.iter().map(|it| {
            let standing = match it.standing {
                Standing::Live => "live".to_owned(),
                Standing::Retired => "retired".to_owned(),
                Standing::UpgradedTo(successor) => format!("upgraded to {successor}"),
            };
            let place =
                it.profile.data_directory.as_ref().map_or(String::new(), |path| format!(" in {path}"));
            let (major, day) = (it.cluster.identity().major, it.cluster.registered().strftime("%F"));
            format!("{}{}: PostgreSQL {major}{place}, registered {day}, {standing}", it.id(), named(&it.name))
        });
        let unreadable = self
            .unreadable
            .iter()
            .map(|it| format!("{}{}: {}", it.system_id, named(&it.name), it.error.message()));
        readable.chain(unreadable).fold(error, Error::with_detail)
    }
}

/// Whether `pg_upgrade` would take the pair.
fn could_follow(old: Identity, new: Identity) -> bool {
    old.major <= new.major && old.segment_size == new.segment_size
}
