//! `wal fetch`, the `restore_command`.
//!
//! PostgreSQL takes "not there" for the end of the archive, and promotes. So that answer is given only when it is
//! proven, or when it cannot do harm. Everything else is an error, which must stop recovery.

mod cache;
mod late;
mod prefetch;
mod startup;
mod target;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, bail};
use pgreel_base::{Error, ErrorKind, refused};
use pgreel_repo::wal::{Damage, StoredFile};
use pgreel_repo::{Cluster, Options, Repository, SystemId};
use pgreel_wal::{FileName, History, Segment, SegmentName};

pub use prefetch::prefetch;

use crate::{choose_cluster, datadir};
use cache::Cache;
use startup::Startup;

pub struct Request<'a> {
    pub name: FileName,
    pub destination: &'a Path,
    /// The last segment that recovery needs.
    pub until: Option<SegmentName>,
    /// The last segment that a restore without a target found. Recovery goes on with whatever came after it.
    pub at_least: Option<SegmentName>,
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

    fn is_for_standby(&self) -> bool {
        self.has_signal("standby.signal")
    }

    /// The process that asks, if it is that of a server which `restore` has set up.
    fn startup(&self) -> Option<Startup> {
        let is_server =
            ["RECOVERYXLOG", "RECOVERYHISTORY"].iter().any(|name| self.destination.ends_with(name));
        let is_planned = self.until.or(self.at_least).is_some();
        self.data_directory().filter(|_| is_server && is_planned).map(|directory| Startup::new(&directory))
    }

    /// The data directory of a server that promotes where the archive ends, if the request is for that end.
    fn ending_recovery(&self, name: SegmentName) -> Option<PathBuf> {
        let is_late = self.at_least.is_some_and(|planned| name.position() >= planned.position());
        self.data_directory()
            .filter(|_| is_late && self.destination.ends_with("RECOVERYXLOG") && !self.is_for_standby())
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
    let is_recovery_without_end = request.destination.ends_with("RECOVERYXLOG") && request.until.is_none();
    if let Some(root) = request.data_directory().filter(|_| is_recovery_without_end) {
        target::ensure_unchanged(&root)?;
    }
    match (request.startup(), request.name) {
        (Some(startup), FileName::Segment(_)) => startup.note_reading_wal()?,
        (Some(startup), FileName::History(timeline)) => startup.ensure_no_promotion_by_mistake(timeline)?,
        _ => {}
    }
    if segment.is_some_and(|name| request.is_past_until(name)) {
        return Ok(Fetched::Absent);
    }
    let cache = Cache::for_request(options, request).zip(segment);
    let fetched = match &cache {
        Some((cache, name)) if cache.claim(*name, request.destination) => Ok(Fetched::Delivered),
        _ => fetch_directly(options, request),
    };
    let fetched = match fetched {
        // A standby never promotes by itself, and an error would keep it from falling back to streaming.
        Err(error) if request.is_for_standby() && standby_can_do_without(&error) => {
            tracing::warn!("{error:#}");
            Fetched::Absent
        }
        other => other?,
    };
    if let Some((name, root)) = segment.and_then(|name| Some((name, request.ending_recovery(name)?))) {
        let file = match fetched {
            Fetched::Delivered => request.destination.to_owned(),
            Fetched::Absent => root.join("pg_wal").join(name.to_string()),
        };
        if file.exists() {
            late::ensure_tablespaces_are_free(&root, name, &file)?;
        }
    }
    if let Some((cache, name)) = cache.filter(|_| fetched == Fetched::Delivered) {
        cache.continue_after(name, prefetcher);
    }
    Ok(fetched)
}

fn standby_can_do_without(error: &anyhow::Error) -> bool {
    let error = error.downcast_ref::<Error>();
    error.is_some_and(|error| {
        error.may_pass() || matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::Ambiguous)
    })
}

/// A file is absent, though the archive goes on behind it.
fn hole(name: FileName, later: FileName) -> Error {
    Error::new(ErrorKind::Unreachable, format!("{name} is missing from the archive, which goes on with {later}"))
        .with_hint("`pgreel wal push` takes it from any server that still has it. `pgreel restore --stop-at-gap` does without.")
}

fn fetch_directly(options: &Options, request: &Request) -> Result<Fetched> {
    let (name, cluster) = (request.name, request.cluster(options)?);
    let found = open(&cluster, name)?;
    if is_not_to_be_followed(&cluster, request, found.is_some())? {
        return Ok(Fetched::Absent);
    }
    let (file, damage) = match found {
        Some(found) => found,
        None => {
            let Some(error) = why_it_is_needed(&cluster, request)? else { return Ok(Fetched::Absent) };
            // It may have been archived between the two looks.
            open(&cluster, name)?.ok_or(error)?
        }
    };
    if let Some(damage) = damage {
        let fact =
            format!("{name} was damaged when it was archived: it has {} at {}", damage.problem, damage.lsn);
        // PostgreSQL takes a bad record for the end of the WAL, and promotes. Only a plan can have allowed for that.
        if request.has_signal("recovery.signal") && !request.is_for_standby() && request.until.is_none() {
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

/// Whether the server, which looks for the latest timeline, asks for one that it must not follow.
fn is_not_to_be_followed(cluster: &Cluster, request: &Request, is_archived: bool) -> Result<bool> {
    let (FileName::History(asked), Some(planned)) = (request.name, request.at_least) else {
        return Ok(false);
    };
    let Some(startup) =
        request.startup().filter(|startup| asked > planned.timeline() && startup.follows_latest())
    else {
        return Ok(false);
    };
    match (startup.has_read_wal(), request.is_for_standby()) {
        // A standby starts often, and has no need to list the archive while there is nothing to choose from.
        (false, true) if !is_archived => Ok(false),
        (false, _) => Ok(asked > late::latest_timeline(cluster, planned.timeline())?),
        (true, true) => {
            Ok(startup.is_switching_to(asked, is_archived)? && late::may_be_stray(cluster, asked)?)
        }
        (true, false) => Ok(false),
    }
}

/// The error to give for a file that the archive lacks, unless PostgreSQL may go on without it.
fn why_it_is_needed(cluster: &Cluster, request: &Request) -> Result<Option<Error>> {
    let error = match request.name {
        FileName::Segment(name) => why_segment_is_needed(cluster, request, name)?,
        _ => later_history(cluster, request)?
            .filter(|_| !is_in_pg_wal(cluster, request))
            .map(|later| hole(request.name, later)),
    };
    cluster.repository().confirm_present()?;
    Ok(error)
}

fn why_segment_is_needed(cluster: &Cluster, request: &Request, name: SegmentName) -> Result<Option<Error>> {
    let segment = cluster.segment(name)?;
    // A timeline's name is also tried for segments from before it began.
    if !cluster.history(segment.timeline)?.is_none_or(|history| leads_through(cluster, &history, segment)) {
        return Ok(None);
    }
    let mut later = later_file(cluster, segment)?;
    if let Some(root) = request.ending_recovery(name) {
        // Later WAL is looked for first: a tail is complete before the next one begins.
        let mut tails = cluster.tails()?.into_iter().map(|tail| tail.segment);
        later = later.or(tails
            .rfind(|tail| tail.timeline == segment.timeline && *tail > segment)
            .map(|tail| cluster.name_of(tail)));
        match cluster.open_unfinished(segment)? {
            Some(unfinished) => {
                let goes_further = late::place_unfinished(&unfinished, name, &root.join("pg_wal"), cluster)?;
                if let Some(damage) = unfinished.damage.filter(|_| !goes_further) {
                    let message = format!("{name} has {} at {}", damage.problem, damage.lsn);
                    return Ok(Some(
                        Error::new(ErrorKind::Damaged, message)
                            .with_hint("`pgreel restore --stop-at-gap` recovers up to there."),
                    ));
                }
                return Ok(later
                    .filter(|_| !unfinished.complete && !goes_further)
                    .map(|later| hole(request.name, later)));
            }
            // A tail goes when its segment is archived whole.
            None if cluster.summary(segment)?.is_some() => return Ok(Some(hole(request.name, request.name))),
            None => {}
        }
    }
    if is_in_pg_wal(cluster, request) {
        return Ok(None);
    }
    if cluster.is_expired(segment)? {
        let error = Error::new(ErrorKind::Unreachable, format!("{name} was removed by `pgreel expire`"));
        return Ok(Some(error.with_hint("restore again, from a backup that is still there.")));
    }
    let is_planned = |last: &SegmentName| last.timeline() == name.timeline() && name <= *last;
    let planned = request.until.or(request.at_least).filter(is_planned).map(FileName::Segment);
    Ok(later.or(planned).map(|later| hole(request.name, later)))
}

fn leads_through(cluster: &Cluster, history: &History, segment: Segment) -> bool {
    history.segment(segment.number, cluster.segment_size()) == segment
}

/// An archived file that shows that an absent segment ought to exist.
fn later_file(cluster: &Cluster, segment: Segment) -> Result<Option<FileName>> {
    let (last, histories) =
        cluster.repository().both(|| cluster.last_segment(segment.timeline), || cluster.histories());
    if let Some(last) = last?.filter(|last| last.segment >= segment)
        && !pgreel_repo::notes::Arrivals::explain(cluster, segment, last.segment)?
    {
        return Ok(Some(cluster.name_of(last.segment)));
    }
    // The last segments before a promotion have nothing behind them but the new timeline.
    for child in histories?.into_iter().filter(|&child| child > segment.timeline) {
        if cluster.history(child)?.is_some_and(|history| leads_through(cluster, &history, segment)) {
            return Ok(Some(FileName::History(child)));
        }
    }
    Ok(None)
}

/// Likewise for a history file. PostgreSQL looks for the latest timeline by asking for these until one is absent.
fn later_history(cluster: &Cluster, request: &Request) -> Result<Option<FileName>> {
    let FileName::History(timeline) = request.name else { return Ok(None) };
    // Once the timeline is settled, it asks only to pick a number for the new one.
    let has_chosen =
        !request.is_for_standby() && request.startup().is_some_and(|startup| !startup.is_choosing_timeline());
    if timeline.0 <= 1 || request.until.is_some() || has_chosen {
        return Ok(None);
    }
    let (folders, histories) =
        cluster.repository().both(|| cluster.segment_folders(), || cluster.histories());
    let folders = folders?.into_iter().map(SegmentName::timeline);
    let Some(newest) = folders.chain(histories?).max().filter(|&newest| newest >= timeline) else {
        return Ok(None);
    };
    Ok(Some(
        cluster.last_segment(newest)?.map_or(FileName::History(newest), |last| cluster.name_of(last.segment)),
    ))
}

/// Whether PostgreSQL will find the file itself once it is told that the archive lacks it.
fn is_in_pg_wal(cluster: &Cluster, request: &Request) -> bool {
    let path = request.data_directory().unwrap_or_default().join("pg_wal").join(request.name.to_string());
    let FileName::Segment(name) = request.name else { return path.is_file() };
    datadir::holds_its_segment(&path, name, cluster.identity())
}
