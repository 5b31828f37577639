//! Storing a file in the cluster that it belongs to.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use anyhow::{Result, bail, ensure};
use pgreel_base::{lock, refused};
use pgreel_repo::{Cluster, Identity, Repository};
use pgreel_wal::FileName;

use super::{Candidate, Premature, PushOptions, inherited};
use crate::intake::{self, Source, Unacknowledged, Unfinished};
use crate::{choose_cluster, datadir};

impl Source for Candidate {
    fn name(&self) -> FileName {
        self.name
    }

    fn size(&self) -> u64 {
        self.len
    }

    fn open(&self) -> io::Result<impl Read> {
        File::open(&self.path)
    }

    fn is_in_use(&self) -> bool {
        self.server_has_finished() == Some(false)
    }
}

pub(super) struct Archiver {
    repository: Repository,
    options: PushOptions,
    /// The cluster of the segments that came with the files.
    companion: Option<Identity>,
    /// The last folder asked about, with the cluster whose `pg_wal` it is.
    owner: Mutex<Option<(PathBuf, Option<Identity>)>>,
    admitted: Mutex<Option<Cluster>>,
    /// The timeline whose history file was last seen to.
    with_history: AtomicU32,
}

impl Archiver {
    pub(super) fn new(
        repository: &Repository,
        options: PushOptions,
        companion: Option<Identity>,
    ) -> Archiver {
        Archiver {
            repository: repository.clone(),
            options,
            companion,
            owner: Mutex::default(),
            admitted: Mutex::default(),
            with_history: AtomicU32::new(0),
        }
    }

    pub(super) fn repository(&self) -> &Repository {
        &self.repository
    }

    /// How many files to store at once.
    pub(super) fn threads(&self, file_len: u64) -> usize {
        self.repository.transfers_of(file_len)
    }

    pub(super) fn store(&self, file: &Candidate) -> Result<Unacknowledged> {
        let cluster = self.cluster_of(file)?;
        if let Err(error) = self.store_history_of(&cluster, file) {
            tracing::warn!("{}", crate::describe(&error));
        }
        match (intake::store(cluster.clone(), file, self.options.repair), file.name, file.data_directory()) {
            (Err(error), FileName::Segment(name), data) if error.is::<Unfinished>() => {
                // Nobody will finish the last segment of a server that has stopped, and it has the last commits.
                if data.map(|data| datadir::running_server(&data)).transpose()? != Some(None) {
                    bail!(Premature(
                        refused!("{error}")
                            .with_hint("the server archives it once it is full, or after pg_switch_wal().")
                    ));
                }
                let partial = Candidate { name: FileName::Partial(name), path: file.path.clone(), ..*file };
                intake::store(cluster, &partial, self.options.repair)
            }
            (stored, ..) => stored,
        }
    }

    pub(super) fn fill_gap_before(&self, file: &Candidate) -> Result<()> {
        inherited::fill_gap_before(&self.cluster_of(file)?, file)
    }

    /// A server that was promoted with archiving off never offers its timeline's history file, without which none of that
    /// timeline's WAL can be reached.
    fn store_history_of(&self, cluster: &Cluster, file: &Candidate) -> Result<()> {
        let FileName::Segment(name) = file.name else { return Ok(()) };
        let timeline = name.timeline();
        if timeline.0 == 1
            || self.with_history.swap(timeline.0, Relaxed) == timeline.0
            || file.data_directory().is_none()
        {
            return Ok(());
        }
        let stored = match pgreel_base::if_there(std::fs::read(
            file.folder().join(FileName::History(timeline).to_string()),
        ))? {
            Some(content) => cluster.history(timeline).and_then(|known| {
                known.map_or_else(|| cluster.store_history(timeline, &content), |_| Ok(()))
            }),
            None => Ok(()),
        };
        Ok(stored.inspect_err(|_| self.with_history.store(0, Relaxed))?)
    }

    pub(super) fn cluster_of(&self, file: &Candidate) -> Result<Cluster> {
        // The control file outranks the first page, which may be the very thing that is damaged.
        let mut identity = self.owner_of(file)?.or(file.identity);
        if let Some(wanted) = self.options.cluster {
            let actual = identity.map_or(wanted, |identity| identity.system_id);
            ensure!(actual == wanted, "{} belongs to cluster {actual}, not to {wanted}", file.name);
        } else if identity.is_none() {
            identity =
                self.companion.or(datadir::read_control(Path::new("."))?.as_ref().map(datadir::identity_of));
        }
        let Some(identity) =
            identity.or(self.companion.filter(|companion| Some(companion.system_id) == self.options.cluster))
        else {
            ensure!(
                self.options.cluster.is_some() || self.repository.clusters()?.len() == 1,
                refused!("{} does not say which cluster it belongs to", file.name)
                    .with_hint("push it together with a segment, or give --cluster.")
            );
            return choose_cluster(&self.repository, self.options.cluster);
        };
        let mut admitted = lock(&self.admitted);
        match &*admitted {
            Some(cluster) if cluster.identity() == identity => Ok(cluster.clone()),
            _ => Ok(admitted.insert(self.repository.admit(identity)?).clone()),
        }
    }

    fn owner_of(&self, file: &Candidate) -> Result<Option<Identity>> {
        let mut owner = lock(&self.owner);
        if let Some((_, identity)) = owner.as_ref().filter(|(folder, _)| folder == file.folder()) {
            return Ok(*identity);
        }
        let control =
            file.data_directory().map(|directory| datadir::read_control(&directory)).transpose()?.flatten();
        Ok(owner.insert((file.folder().to_owned(), control.as_ref().map(datadir::identity_of))).1)
    }
}
