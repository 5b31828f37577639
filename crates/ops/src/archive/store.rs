//! Storing one file.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use anyhow::{Context, Result, bail, ensure};
use pgreel_base::{lock, refused};
use pgreel_repo::wal::{Damage, Stored, Summary};
use pgreel_repo::{Cluster, Identity, Repository};
use pgreel_wal::{FileName, Lsn, Segment};

use super::{Candidate, Outcome, PushOptions, Pushed};
use crate::{choose_cluster, datadir};

/// A file that is durable, but whose edge has not been checked.
pub(super) struct Unacknowledged {
    pub pushed: Pushed,
    pub cluster: Cluster,
    pub segment: Option<(Segment, Summary)>,
}

/// Where the bytes of a file come from.
pub(super) trait Source {
    fn name(&self) -> FileName;
    fn size(&self) -> u64;
    fn open(&self) -> io::Result<impl Read>;
    /// Whether a server may still be writing to it.
    fn is_in_use(&self) -> bool;
}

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

#[derive(Debug, thiserror::Error)]
#[error(
    "{name} is not finished: its records end at {lsn}\n  hint: the server archives it once it is full, or after pg_switch_wal()."
)]
struct Unfinished {
    name: FileName,
    lsn: Lsn,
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
            tracing::warn!("{error:#}");
        }
        match (self.store_in(cluster.clone(), file), file.name, file.data_directory()) {
            // Nobody will finish the last segment of a server that has stopped, and it has the last commits.
            (Err(error), FileName::Segment(name), Some(data))
                if error.is::<Unfinished>() && datadir::running_server(&data)?.is_none() =>
            {
                self.store_in(
                    cluster,
                    &Candidate { name: FileName::Partial(name), path: file.path.clone(), ..*file },
                )
            }
            (stored, ..) => stored,
        }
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

    pub(super) fn store_in(&self, cluster: Cluster, file: &impl Source) -> Result<Unacknowledged> {
        let (name, len) = (file.name(), file.size());
        let segment = match name {
            FileName::Segment(segment) | FileName::Partial(segment) => {
                let size = cluster.segment_size().bytes();
                ensure!(len == size, "{name} has {len} bytes, but this cluster's segments have {size}");
                Some(cluster.segment(segment)?)
            }
            _ => None,
        };
        let failed = || format!("cannot archive {name}");
        let mut prepared =
            cluster.prepare(name, len, &mut file.open().with_context(failed)?).with_context(failed)?;

        let damage = prepared.summary.as_ref().and_then(|summary| summary.damage.clone());
        if let Some(Damage { lsn, .. }) = damage
            && file.is_in_use()
        {
            // Stored now, it would take the name that the finished segment needs.
            return Err(Unfinished { name, lsn }.into());
        }
        let (outcome, stored_bytes) = match prepared.commit().with_context(failed)? {
            Stored::Created(bytes) => (Outcome::Stored, bytes),
            Stored::Identical => (Outcome::AlreadyStored, 0),
            Stored::Unreadable(error) if !self.options.repair => {
                bail!(
                    refused!("{name} is already archived, but that copy cannot be read back")
                        .with_detail(error.message())
                        .with_hint("`pgreel wal push --repair` puts this file in its place.")
                )
            }
            Stored::Different
                if !(self.options.repair && damage.is_none() && is_marked(&cluster, segment)?) =>
            {
                return Err(conflict(&cluster, file, segment, damage.is_some()));
            }
            Stored::Unreadable(_) | Stored::Different => {
                let bytes = prepared.supersede().with_context(failed)?;
                marks_on(&cluster, segment).iter().try_for_each(|mark| unmark(&cluster, mark, segment))?;
                (Outcome::Repaired, bytes)
            }
        };
        let pushed = Pushed { name: name.to_string(), outcome, bytes: len, stored_bytes, damage };
        Ok(Unacknowledged { pushed, segment: segment.zip(prepared.summary.take()), cluster })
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

/// The notes that can be about this segment: its own, and that of the next, with which it shares a record.
fn marks_on(cluster: &Cluster, segment: Option<Segment>) -> Vec<String> {
    let both =
        segment.into_iter().flat_map(|segment| [segment, Segment { number: segment.number + 1, ..segment }]);
    both.map(|segment| cluster.name_of(segment).to_string()).collect()
}

fn mark_about(cluster: &Cluster, mark: &str, segment: Option<Segment>) -> Result<bool> {
    let end = segment.map(|segment| cluster.segment_size().start_of(segment.number + 1));
    Ok(cluster.note::<Damage>(mark)?.is_some_and(|damage| Some(damage.lsn) < end))
}

fn is_marked(cluster: &Cluster, segment: Option<Segment>) -> Result<bool> {
    marks_on(cluster, segment)
        .iter()
        .try_fold(false, |any, mark| Ok(any || mark_about(cluster, mark, segment)?))
}

fn unmark(cluster: &Cluster, mark: &str, segment: Option<Segment>) -> Result<()> {
    if mark_about(cluster, mark, segment)? {
        cluster.delete_note::<Damage>(mark)?;
    }
    Ok(())
}

fn conflict(
    cluster: &Cluster,
    file: &impl Source,
    segment: Option<Segment>,
    is_damaged: bool,
) -> anyhow::Error {
    let mut error = refused!("{} is already archived with different content", file.name());
    if let (Ok(offset), Some(segment)) = (first_difference(cluster, file), segment) {
        let lsn = Lsn(cluster.segment_size().start_of(segment.number).0 + offset);
        error = error.with_detail(format!("The two copies first differ at {lsn}."));
    }
    let hint = match is_marked(cluster, segment) {
        Ok(true) => {
            "the archived copy was damaged when it came. `pgreel wal push --repair` puts a sound one in its place."
        }
        _ if is_damaged => {
            "this copy is damaged. If the archived one came from a standby or `receive`, put it in this one's place with `pgreel wal fetch`."
        }
        _ => "two servers may be archiving as the same primary. Was one cloned with archive_mode on?",
    };
    error.with_hint(hint).into()
}

fn first_difference(cluster: &Cluster, file: &impl Source) -> Result<u64> {
    let stored = cluster.open(file.name())?.context("the archived copy is gone")?;
    let (mut input, mut ours, mut theirs, mut offset) = (file.open()?, Vec::new(), Vec::new(), 0);
    for frame in 0..stored.frames() {
        stored.read_frame(frame, &mut theirs)?;
        ours.resize(theirs.len(), 0);
        input.read_exact(&mut ours)?;
        match ours.iter().zip(&theirs).position(|(a, b)| a != b) {
            Some(position) => return Ok(offset + position as u64),
            None => offset += theirs.len() as u64,
        }
    }
    Ok(offset)
}
