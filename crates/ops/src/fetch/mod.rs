//! `wal fetch`, the `restore_command`.
//!
//! PostgreSQL takes "not there" for the end of the archive, and promotes. So that answer is given only when it is
//! proven, or when it cannot do harm. Everything else is an error, which must stop recovery.

mod cache;
mod prefetch;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, bail};
use pgreel_base::{Error, refused};
use pgreel_repo::wal::{Damage, StoredFile};
use pgreel_repo::{Cluster, Options, Repository, SystemId};
use pgreel_wal::{FileName, History, SegmentName};

pub use prefetch::prefetch;

use crate::{choose_cluster, datadir};
use cache::Cache;

pub struct Request<'a> {
    pub name: FileName,
    pub destination: &'a Path,
    /// The last segment that recovery needs.
    pub until: Option<SegmentName>,
    pub cluster: Option<SystemId>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Fetched {
    Delivered,
    /// PostgreSQL may go on without the file.
    Absent,
}

impl Request<'_> {
    /// The data directory that the destination lies in, if it is in a `pg_wal`.
    fn data_directory(&self) -> Option<PathBuf> {
        let destination = std::path::absolute(self.destination).ok()?;
        destination.parent().filter(|folder| folder.ends_with("pg_wal"))?.parent().map(Path::to_owned)
    }

    fn has_signal(&self, name: &str) -> bool {
        self.data_directory().unwrap_or_default().join(name).exists()
    }

    fn is_past_until(&self, name: SegmentName) -> bool {
        self.until.is_some_and(|until| name.position() > until.position())
    }

    fn cluster(&self, options: &Options) -> Result<Cluster> {
        let own = datadir::read_control(&self.data_directory().unwrap_or_default()).unwrap_or_default();
        let own = own.map(|control| SystemId(control.system_id()));
        let wanted = self.cluster.or(own);
        choose_cluster(&Repository::open_expecting(options, wanted)?, wanted)
    }
}

/// Writes an archived file to the destination, whole or not at all. `prefetcher` is a command that calls
/// [`prefetch`] with the same request.
pub fn fetch(options: &Options, request: &Request, prefetcher: Command) -> Result<Fetched> {
    let segment = if let FileName::Segment(name) = request.name { Some(name) } else { None };
    if segment.is_some_and(|name| request.is_past_until(name)) {
        return Ok(Fetched::Absent);
    }
    let cache = Cache::for_request(options, request).zip(segment);
    let fetched = match &cache {
        Some((cache, name)) if cache.claim(*name, request.destination) => Ok(Fetched::Delivered),
        _ => fetch_directly(options, request),
    };
    match fetched {
        Ok(Fetched::Delivered) => {
            if let Some((cache, name)) = cache {
                cache.continue_after(name, prefetcher);
            }
            Ok(Fetched::Delivered)
        }
        // A standby never promotes by itself, and an error would keep it from falling back to streaming.
        Err(error) if request.has_signal("standby.signal") && standby_can_do_without(&error) => {
            tracing::warn!("{error:#}");
            Ok(Fetched::Absent)
        }
        other => other,
    }
}

fn standby_can_do_without(error: &anyhow::Error) -> bool {
    error.is::<Hole>() || error.downcast_ref().is_some_and(Error::may_pass)
}

/// A file is absent, though the archive goes on behind it.
#[derive(Debug, thiserror::Error)]
#[error(
    "{name} is missing from the archive, which goes on with {later}\n  \
     hint: `pgreel wal push` takes it from any server that still has it. `pgreel restore --stop-at-gap` does without."
)]
struct Hole {
    name: FileName,
    later: FileName,
}

fn fetch_directly(options: &Options, request: &Request) -> Result<Fetched> {
    let (name, cluster) = (request.name, request.cluster(options)?);
    let (file, damage) = match open(&cluster, name)? {
        Some(found) => found,
        None => {
            let later = later_file(&cluster, request)?;
            cluster.repository().confirm_present()?;
            let Some(later) = later.filter(|_| !is_in_pg_wal(&cluster, request)) else {
                return Ok(Fetched::Absent);
            };
            // It may have been archived between the two looks.
            open(&cluster, name)?.ok_or(Hole { name, later })?
        }
    };
    if let Some(damage) = damage {
        let fact =
            format!("{name} was damaged when it was archived: it has {} at {}", damage.problem, damage.lsn);
        // PostgreSQL takes a bad record for the end of the WAL, and promotes. Only a plan can have allowed for that.
        if request.has_signal("recovery.signal")
            && !request.has_signal("standby.signal")
            && request.until.is_none()
        {
            bail!(refused!("{fact}").with_hint("`pgreel restore --stop-at-gap` recovers up to there."));
        }
        tracing::warn!("{fact}");
    }
    datadir::deliver(&file, request.destination)?;
    Ok(Fetched::Delivered)
}

/// An archived file, and where it was damaged when it came.
fn open(cluster: &Cluster, name: FileName) -> Result<Option<(StoredFile, Option<Damage>)>> {
    // The note is all there is of damage in a record that began in the segment before.
    let (file, note) = cluster.repository().both(|| cluster.open(name), || cluster.note(&name.to_string()));
    let Some(file) = file? else { return Ok(None) };
    let damage = file.damage()?.or(note?);
    Ok(Some((file, damage)))
}

/// An archived file that shows that the absent one ought to exist.
fn later_file(cluster: &Cluster, request: &Request) -> Result<Option<FileName>> {
    match request.name {
        FileName::Segment(name) => {
            let segment = cluster.segment(name)?;
            let needs = |history: History| history.segment(segment.number, cluster.segment_size()) == segment;
            // A timeline's name is also tried for segments from before it began.
            if !cluster.history(segment.timeline)?.is_none_or(needs) {
                return Ok(None);
            }
            let (last, histories) =
                cluster.repository().both(|| cluster.last_segment(segment.timeline), || cluster.histories());
            if let Some(last) = last?.filter(|last| last.segment >= segment) {
                return Ok(Some(cluster.name_of(last.segment)));
            }
            // The last segments before a promotion have nothing behind them but the new timeline.
            for child in histories?.into_iter().filter(|&child| child > segment.timeline) {
                if cluster.history(child)?.is_some_and(needs) {
                    return Ok(Some(FileName::History(child)));
                }
            }
            // Recovery was planned to go further.
            Ok(request.until.filter(|until| until.timeline() == name.timeline()).map(FileName::Segment))
        }
        // PostgreSQL looks for the latest timeline by asking for history files until one is absent. With `--until` the
        // timeline is fixed, and it asks only to pick a number for the new one.
        FileName::History(timeline) if request.until.is_none() && timeline.0 > 1 => {
            let (folders, histories) =
                cluster.repository().both(|| cluster.segment_folders(), || cluster.histories());
            let folders = folders?.into_iter().map(SegmentName::timeline);
            let newest = folders.chain(histories?).max().filter(|&newest| newest >= timeline);
            let Some(newest) = newest else { return Ok(None) };
            Ok(Some(
                cluster
                    .last_segment(newest)?
                    .map_or(FileName::History(newest), |last| cluster.name_of(last.segment)),
            ))
        }
        _ => Ok(None),
    }
}

/// Whether PostgreSQL will find the file itself once it is told that the archive lacks it.
fn is_in_pg_wal(cluster: &Cluster, request: &Request) -> bool {
    let path = request.data_directory().unwrap_or_default().join("pg_wal").join(request.name.to_string());
    let FileName::Segment(name) = request.name else { return path.is_file() };
    datadir::holds_its_segment(&path, name, cluster.identity())
}
