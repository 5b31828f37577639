//! The one way to the store for whatever removes.

use pgreel_base::{Result, parallel};
use pgreel_repo::{Cluster, Lease, Note, ObjectEntry};

pub(super) struct Remover<'a> {
    pub cluster: &'a Cluster,
    pub access: Access,
}

pub(super) enum Access {
    /// Nothing is changed.
    DryRun,
    Leased(Lease),
    /// The disk has no room even for a lease. So new work does not wait, and nothing can be written.
    DiskFull,
}

impl Remover<'_> {
    pub(super) fn is_disk_full(&self) -> bool {
        matches!(self.access, Access::DiskFull)
    }

    /// Changes the repository, unless this is a dry run. Fails if the lease has lapsed.
    pub(super) fn act<T>(&self, change: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
        match &self.access {
            Access::DryRun => Ok(None),
            Access::Leased(lease) => lease.while_held(change).map(Some),
            Access::DiskFull => change().map(Some),
        }
    }

    /// Removes groups in parallel, and each group's objects in order. Returns their size.
    pub(super) fn remove<'a>(
        &self,
        groups: impl Iterator<Item = &'a [&'a ObjectEntry]> + Send,
    ) -> Result<u64> {
        let remove = |object: &&ObjectEntry| self.act(|| self.cluster.remove(object)).map(|_| object.size);
        let sizes = parallel::map(groups, self.cluster.repository().lookups(), |group| {
            group.iter().map(remove).sum::<Result<u64>>()
        })?;
        Ok(sizes.into_iter().sum())
    }

    pub(super) fn remove_note<N: Note>(&self, name: &str) -> Result<()> {
        self.act(|| self.cluster.delete_note::<N>(name)).map(drop)
    }

    pub(super) fn remove_notes<N: Note>(&self, is_stale: impl Fn(&str) -> bool) -> Result<()> {
        let notes = self.cluster.list_notes::<N>()?;
        notes
            .iter()
            .filter(|note| is_stale(&note.name))
            .try_for_each(|note| self.remove_note::<N>(&note.name))
    }
}
