//! Which cluster a command means.

use std::path::Path;

use anyhow::Result;
use pgreel_base::{Error, ErrorKind, refused};
use pgreel_client::ConnInfo;
use pgreel_repo::{Cluster, Repository, SystemId};

use super::probe::probe;
use super::{Registry, contradiction, owner_of};
use crate::datadir::resolve;

#[derive(Default)]
pub struct Clues<'a> {
    /// From `--cluster` or its setting.
    pub wanted: Option<SystemId>,
    /// It may hold a copy of the cluster.
    pub directory: Option<&'a Path>,
    pub server: Option<Server>,
}

pub enum Server {
    /// On the command line, so the command must not act on another cluster than this server's.
    Named(ConnInfo),
    /// By the variables, the settings file or the default socket. It is asked only if nothing else tells.
    Usual(ConnInfo),
}

/// The cluster that was asked for, or else the only live one.
pub fn choose_cluster(repository: &Repository, wanted: Option<SystemId>) -> Result<Cluster> {
    choose(repository, &Clues { wanted, ..Clues::default() })
}

/// The cluster that was asked for, that of the directory, that of the server, or the only live one, in this order.
pub fn choose(repository: &Repository, clues: &Clues) -> Result<Cluster> {
    let wanted = match (clues.wanted, clues.directory.and_then(owner_of)) {
        // A stranger's directory is for the command to refuse.
        (None, Some(owner)) if repository.cluster_ids()?.contains(&owner) => Some(owner),
        (wanted, _) => wanted,
    };
    let mut silence = None;
    if let Some(Server::Named(server)) = &clues.server {
        match (probe(server), wanted) {
            (Ok(actual), Some(wanted)) if actual != wanted => {
                return Err(contradiction(&format!("the server ({server})"), actual, wanted).into());
            }
            (Ok(actual), _) => return open(repository, actual),
            (Err(why), _) => silence = Some(why),
        }
    }
    if let Some(id) = wanted {
        return open(repository, id);
    }

    let ids = repository.cluster_ids()?;
    if let [only] = ids[..]
        && let Some(cluster) = repository.cluster(only)?
    {
        silence.inspect(|why| tracing::warn!("{why}, so the repository's only cluster is taken"));
        return Ok(cluster);
    }
    if let Some(Server::Usual(server)) = clues.server.as_ref().filter(|_| ids.len() > 1) {
        match probe(server) {
            Ok(actual) if ids.contains(&actual) => {
                ensure_not_anothers_place(repository, clues.directory, actual)?;
                return announced(open(repository, actual)?, "the server's");
            }
            Ok(actual) => {
                silence = Some(format!("the server ({server}) is cluster {actual}, which is not among them"))
            }
            Err(why) => silence = Some(why),
        }
    }

    let (registry, location) = (Registry::read(repository)?, repository.location());
    let (all, live): (Vec<_>, Vec<_>) = (registry.ids().collect(), registry.live().collect());
    let message = match (&all[..], &live[..]) {
        ([], _) => {
            return Err(refused!("nothing has been stored in {location} yet")
                .with_hint("run `pgreel setup`, then `pgreel backup`.")
                .into());
        }
        ([only], _) => return open(repository, *only),
        _ if matches!(clues.server, Some(Server::Named(_))) => {
            format!("{location} holds {} clusters, and the server did not say which it is", all.len())
        }
        (_, [only]) => return announced(open(repository, *only)?, "the only live one"),
        _ => format!("{location} holds {} live clusters, and nothing says which is meant", live.len()),
    };
    let error = silence
        .into_iter()
        .fold(registry.listed_in(Error::new(ErrorKind::Ambiguous, message)), Error::with_detail);
    Err(error
        .with_hint("give --cluster, or -h and -p of a running server. `pgreel cluster retire` is for one that is gone.")
        .into())
}

/// An operator who has emptied a data directory wants its own cluster back, whichever other runs on the host.
fn ensure_not_anothers_place(
    repository: &Repository,
    directory: Option<&Path>,
    chosen: SystemId,
) -> Result<()> {
    let Some(directory) = directory.map(resolve) else { return Ok(()) };
    let (registry, mut former) = (Registry::read(repository)?, Vec::new());
    for id in registry.live() {
        let known = repository.profile(id)?.data_directory;
        former.extend(known.filter(|path| resolve(path.as_ref()) == directory).map(|_| id));
    }
    let Some(owner) = former.first().filter(|_| !former.contains(&chosen)) else { return Ok(()) };
    let message = format!(
        "{} was the data directory of cluster {owner}, but the server in reach is cluster {chosen}",
        directory.display()
    );
    Err(registry.listed_in(Error::new(ErrorKind::Ambiguous, message)).with_hint("give --cluster.").into())
}

/// Fails if the server answers, and is of another cluster.
pub fn ensure_serves(server: &ConnInfo, cluster: &Cluster) -> Result<()> {
    match (probe(server), cluster.identity().system_id) {
        (Ok(actual), wanted) if actual != wanted => {
            Err(contradiction(&format!("the server ({server})"), actual, wanted).into())
        }
        _ => Ok(()),
    }
}

fn open(repository: &Repository, id: SystemId) -> Result<Cluster> {
    match repository.cluster(id)? {
        Some(cluster) => Ok(cluster),
        None => Err(unknown(repository, id)?.into()),
    }
}

fn announced(cluster: Cluster, why: &str) -> Result<Cluster> {
    let id = cluster.identity().system_id;
    let name = cluster.repository().profile(id)?.name.map_or(String::new(), |name| format!(" ({name})"));
    tracing::info!("using cluster {id}{name}, {why}");
    Ok(cluster)
}

/// Why a cluster that has no registration cannot be used.
pub(super) fn unknown(repository: &Repository, id: SystemId) -> Result<Error> {
    let registry = Registry::read(repository)?;
    if let Some(lost) = registry.unreadable.iter().find(|it| it.system_id == id) {
        return Ok(lost.error.clone());
    }
    let error = refused!("{} holds no cluster {id}", repository.location());
    Ok(registry
        .listed_in(error)
        .with_hint("is this the right repository? `pgreel setup` registers a new cluster."))
}
