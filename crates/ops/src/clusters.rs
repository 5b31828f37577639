//! Which of a repository's clusters a command means.

use anyhow::Result;
use pgreel_base::refused;
use pgreel_repo::{Cluster, Repository, SystemId};

/// The cluster that was asked for, or else the one that was registered last.
pub fn choose_cluster(repository: &Repository, wanted: Option<SystemId>) -> Result<Cluster> {
    let location = repository.location();
    match wanted {
        Some(id) => repository.cluster(id)?.ok_or_else(|| {
            anyhow::anyhow!(
                refused!("{location} holds no cluster {id}").with_hint("`pgreel status` lists its clusters.")
            )
        }),
        None => {
            let mut clusters = repository.clusters()?;
            let last = clusters.pop().ok_or_else(|| {
                refused!("nothing has been stored in {location} yet")
                    .with_hint("run `pgreel setup`, then `pgreel backup`.")
            })?;
            if let Some(before) = clusters.last() {
                let (id, before) = (last.identity().system_id, before.identity().system_id);
                tracing::info!(
                    "using cluster {id}, the newest in this repository; the one before it is --cluster {before}"
                );
            }
            Ok(last)
        }
    }
}
