//! How a WAL file enters the archive, whether a server hands it over or a receiver has streamed it.
//!
//! Files are [`store`]d in parallel and in any order. Then, in order, [`Edges`] checks each segment against the one
//! before, and only after that is it acknowledged.

mod edges;

use std::io::{self, Read};

use anyhow::{Context, Result, bail, ensure};
use pgreel_base::refused;
use pgreel_repo::Cluster;
use pgreel_repo::wal::{Damage, Stored, Summary};
use pgreel_wal::{FileName, Lsn, Segment};
use serde::Serialize;

pub use edges::Edges;

/// What became of one file.
#[derive(Debug, Serialize)]
pub struct Pushed {
    pub name: String,
    pub outcome: Outcome,
    pub bytes: u64,
    pub stored_bytes: u64,
    /// The file is stored all the same.
    pub damage: Option<Damage>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Stored,
    AlreadyStored,
    Repaired,
}

/// A file that is durable, but whose edge has not been checked.
pub struct Unacknowledged {
    pub pushed: Pushed,
    pub cluster: Cluster,
    pub segment: Option<(Segment, Summary)>,
}

/// Where the bytes of a file come from.
pub trait Source {
    fn name(&self) -> FileName;
    fn size(&self) -> u64;
    fn open(&self) -> io::Result<impl Read>;
    /// Whether a server may still be writing to it.
    fn is_in_use(&self) -> bool;
}

/// A server is still writing the segment.
#[derive(Debug, thiserror::Error)]
#[error("{name} is not finished: its records end at {lsn}")]
pub(crate) struct Unfinished {
    name: FileName,
    lsn: Lsn,
}

/// Makes a file durable. With `repair`, it takes the place of a copy that is damaged.
pub fn store(cluster: Cluster, file: &impl Source, repair: bool) -> Result<Unacknowledged> {
    let (name, len) = (file.name(), file.size());
    let segment = match name {
        FileName::Segment(segment) | FileName::Partial(segment) => {
            let size = cluster.segment_size().bytes();
            ensure!(len == size, "{name} has {len} bytes, but this cluster's segments have {size}");
            Some(cluster.segment(segment)?)
        }
        FileName::History(_) => {
            let mut content = Vec::new();
            file.open()?.take(len).read_to_end(&mut content)?;
            crate::clusters::copy::ensure_whole(&content).map(|()| None)?
        }
        FileName::Backup(..) => None,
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
        Stored::Unreadable(error) if !repair => {
            bail!(
                refused!("{name} is already archived, but that copy cannot be read back")
                    .with_detail(error.message())
                    .with_hint("`pgreel wal push --repair` puts this file in its place.")
            )
        }
        Stored::Different if !(repair && damage.is_none() && is_marked(&cluster, segment)?) => {
            segment.iter().try_for_each(|&segment| note_misfit(&cluster, segment))?;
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

/// Another server's segment can have come before those that precede it, when its edge could not be checked yet.
fn note_misfit(cluster: &Cluster, segment: Segment) -> Result<()> {
    if let Some(summary) = cluster.summary(segment)?
        && let Some(damage) = pgreel_history::Walker::new(cluster).check(segment, &summary)?
    {
        cluster.put_note(&cluster.name_of(segment).to_string(), &damage)?;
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
        _ if matches!(file.name(), FileName::History(_)) => {
            "another server took this timeline first. Make this one anew, with `pgreel restore --archive`."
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
