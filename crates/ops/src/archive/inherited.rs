//! The WAL that a promoted standby has from its old primary.
//!
//! PostgreSQL marks streamed segments as archived, and never offers them. If the old primary died before it had archived
//! them, the new one's `pg_wal` has the only copies, until a checkpoint reuses them.

use std::fs::File;
use std::io::{self, Read};
use std::time::Duration;

use anyhow::Result;
use pgreel_base::{if_there, parallel};
use pgreel_repo::Cluster;
use pgreel_wal::{FileName, History, Segment, Timeline};

use super::Candidate;
use crate::intake::{self, Edges, Source};

const PATIENCE: Duration = Duration::from_mins(1);

/// Nothing holds the file in place, so one that is not sound may be on its way to reuse, and must not take the name.
struct Inherited(Candidate);

impl Source for Inherited {
    fn name(&self) -> FileName {
        self.0.name
    }

    fn size(&self) -> u64 {
        self.0.len
    }

    fn open(&self) -> io::Result<impl Read> {
        File::open(&self.0.path)
    }

    fn is_in_use(&self) -> bool {
        true
    }
}

/// If `file` is the history file or the first segment of a timeline, stores what the archive lacks of the WAL before it.
///
/// It fails only where trying again may help, and only while `file` is new, since nothing may stop archiving for long.
pub(super) fn fill_gap_before(cluster: &Cluster, file: &Candidate) -> Result<()> {
    let stored = match history_begun_by(cluster, file) {
        Ok(Some(history)) => {
            store_segments(cluster, file, &history).and_then(|()| store_histories(cluster, file, &history))
        }
        other => other.map(drop),
    };
    let Err(error) = stored else { return Ok(()) };
    let error = crate::describe(&error.context("cannot archive the WAL from before the promotion"));
    let age = fs_err::metadata(&file.path)?.modified()?.elapsed();
    if error.may_pass() && age.is_ok_and(|age| age < PATIENCE) {
        return Err(error.into());
    }
    tracing::warn!("{error}");
    Ok(())
}

fn history_begun_by(cluster: &Cluster, file: &Candidate) -> Result<Option<History>> {
    let timeline = match file.name {
        FileName::History(timeline) => timeline,
        FileName::Segment(name) => name.timeline(),
        FileName::Partial(_) | FileName::Backup(..) => return Ok(None),
    };
    if timeline == Timeline(1) || file.data_directory().is_none() {
        return Ok(None);
    }
    let Some(content) = history_beside(file, timeline)? else { return Ok(None) };
    let history = History::parse(timeline, &content)?;
    let is_first = match file.name {
        FileName::Segment(name) => cluster.segment(name)?.number == first_number(cluster, &history),
        _ => true,
    };
    Ok(is_first.then_some(history))
}

fn first_number(cluster: &Cluster, history: &History) -> u64 {
    cluster.segment_size().number_of(history.span(history.timeline()).unwrap_or_default().start)
}

/// The old primary may have been promoted itself, and have died before it archived anything.
fn store_histories(cluster: &Cluster, file: &Candidate, history: &History) -> Result<()> {
    let archived = cluster.histories()?;
    for (ancestor, _) in history.spans().filter(|(it, _)| it.0 > 1 && !archived.contains(it)) {
        if let Some(content) = history_beside(file, ancestor)? {
            cluster.store_history(ancestor, &content)?;
        }
    }
    Ok(())
}

fn history_beside(file: &Candidate, timeline: Timeline) -> io::Result<Option<Vec<u8>>> {
    if_there(fs_err::read(file.folder().join(FileName::History(timeline).to_string())))
}

fn store_segments(cluster: &Cluster, file: &Candidate, history: &History) -> Result<()> {
    let (size, first) = (cluster.segment_size(), first_number(cluster, history));
    let folder = std::path::absolute(file.folder().join("."))?;
    let mut present = Vec::new();
    for entry in fs_err::read_dir(&folder)? {
        if let Some(FileName::Segment(name)) = entry?.file_name().to_str().and_then(FileName::parse) {
            let leads_here = |it: &Segment| it.number < first && history.segment(it.number, size) == *it;
            present.extend(name.segment(size).filter(leads_here));
        }
    }
    // The oldest are the first to be reused.
    present.sort_by_key(|segment| segment.number);

    let store = |segment| {
        if cluster.has_durably(segment)? || cluster.is_expired(segment)? {
            return Ok(None);
        }
        let file = Candidate::inspect(&folder.join(cluster.name_of(segment).to_string()))?;
        intake::store(cluster.clone(), &Inherited(file), false).map(Some)
    };
    let (mut edges, mut count, mut outcome) = (Edges::default(), 0, Ok(()));
    let threads = cluster.repository().transfers_of(size.bytes());
    parallel::ordered(present, threads, store, |results| {
        for stored in results {
            match stored.and_then(|stored| stored.map(|it| edges.acknowledge(it)).transpose()) {
                Ok(pushed) => count += usize::from(pushed.is_some()),
                Err(error) if crate::describe(&error).may_pass() => outcome = Err(error),
                Err(error) => tracing::warn!(
                    "a segment from before the promotion stays unarchived: {}",
                    crate::describe(&error).message()
                ),
            }
        }
    });
    if count > 0 {
        tracing::info!(
            "archived what the old primary had not, from before timeline {}: {count} segments",
            history.timeline()
        );
    }
    outcome
}
