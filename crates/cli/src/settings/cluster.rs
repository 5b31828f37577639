//! Which cluster a command means.

use std::path::Path;

use anyhow::Result;
use pgreel_ops::clusters::{self, Clues, Server};
use pgreel_repo::{Cluster, ClusterRef, SystemId};

use super::{Purpose, Settings};

impl Settings {
    /// The cluster that was asked for, or that of the server, or the only live one.
    pub fn cluster(&self) -> Result<Cluster> {
        self.choose(None)
    }

    /// The same, for a command on a directory that may hold a copy of the cluster already.
    pub fn cluster_in(&self, directory: &Path) -> Result<Cluster> {
        self.choose(Some(directory))
    }

    /// The cluster that was asked for, if one was.
    pub fn cluster_id(&self) -> Result<Option<SystemId>> {
        // One settings file may serve all the servers of a host, and each runs its commands in its data directory.
        let is_run_by_server = self.purpose == Purpose::Archive && clusters::owner_of(".".as_ref()).is_some();
        if is_run_by_server { self.cluster_flag() } else { self.resolve(self.wanted_cluster()) }
    }

    /// The cluster that the command line asks for.
    pub fn cluster_flag(&self) -> Result<Option<SystemId>> {
        self.resolve(self.flags.cluster.as_ref())
    }

    fn wanted_cluster(&self) -> Option<&ClusterRef> {
        self.flags.cluster.as_ref().or(self.variables.cluster.as_ref()).or(self.file.cluster.as_ref())
    }

    fn resolve(&self, wanted: Option<&ClusterRef>) -> Result<Option<SystemId>> {
        match wanted {
            None => Ok(None),
            Some(ClusterRef::Id(id)) => Ok(Some(*id)),
            Some(named) => Ok(Some(clusters::resolve(&self.repository()?, named)?)),
        }
    }

    fn choose(&self, directory: Option<&Path>) -> Result<Cluster> {
        let server = match self.flags_name_a_server()? {
            true => Some(Server::Named(self.server()?)),
            // The command may need no server at all, so bad settings for one are only a server that is not reached.
            false => self.server().ok().map(Server::Usual),
        };
        let repository = self.repository()?;
        clusters::choose(&repository, &Clues { wanted: self.cluster_id()?, directory, server })
    }
}
