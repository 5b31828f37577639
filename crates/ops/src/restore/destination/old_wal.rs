//! Emptying `pg_wal`, which may hold another timeline's future, without losing the only copy of recent commits.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use pgreel_base::{ErrorKind, if_there, parallel, refused};
use pgreel_datadir::ControlFile;
use pgreel_history::{ClusterHistory, Plan, seals};
use pgreel_repo::Cluster;
use pgreel_wal::typed::xact;
use pgreel_wal::{FileName, History, Lsn, Reader, Segment, SegmentName, Timeline};

use super::clearing::check_removal;
use crate::restore::Job;
use crate::{datadir, set_aside};

/// How the names begin of what else the server and `wal fetch` keep there.
const SCRATCH: [&str; 7] =
    ["archive_status", "summaries", "xlogtemp.", "RECOVERY", "pgreel-prefetch", "pgreel-startup", ".pgreel-"];

#[derive(Default)]
pub(super) struct OldWal {
    folder: Option<PathBuf>,
    /// Files that the archive may lack, and the names under which they are set aside.
    precious: Vec<(PathBuf, FileName)>,
    /// Those of them that the archive turned out to have after all.
    spare: BTreeSet<PathBuf>,
    /// The last commit in those files that the plan does not reach, unless there is surely none.
    last_commit: Option<(Timeline, Lsn)>,
    aside: PathBuf,
    doomed: Vec<PathBuf>,
    /// What earlier restores set aside, and the archive has by now.
    spare_folders: Vec<PathBuf>,
}

impl OldWal {
    pub(super) fn inspect(folder: Option<PathBuf>, plan: &Plan, history: &ClusterHistory) -> Result<OldWal> {
        let (cluster, inventory) = (&plan.wal.cluster, &history.inventory);
        let Some(folder) = folder else { return Ok(OldWal::default()) };
        let is_marked =
            |name: &FileName, mark: &str| folder.join(format!("archive_status/{name}.{mark}")).exists();
        let (mut files, mut doomed, mut doubted) = (Vec::new(), Vec::new(), Vec::new());
        for entry in if_there(fs_err::read_dir(&folder))?.into_iter().flatten() {
            let entry = entry?;
            let (name, path) = (entry.file_name().to_string_lossy().into_owned(), entry.path());
            let is_precious = |file: &FileName| match *file {
                FileName::Segment(name) => {
                    let is_archived = is_marked(file, "done")
                        && cluster.segment(name).is_ok_and(|segment| inventory.has(segment));
                    // What cannot be read may be anything.
                    let may_hold_wal = std::fs::File::open(&path).is_err()
                        || datadir::holds_its_segment(&path, name, cluster.identity());
                    !is_archived && may_hold_wal
                }
                FileName::History(timeline) => !inventory.histories.contains(&timeline),
                FileName::Partial(_) => true,
                FileName::Backup(..) => false,
            };
            let file = FileName::parse(&name);
            if file.is_none() && !SCRATCH.iter().any(|known| name.starts_with(known)) {
                continue;
            }
            check_removal(&path)?;
            // The WAL of a copy that lacks databases drops them, so it can never be archived.
            let is_whole = |file: &FileName| !seals::lacks_databases(&history_file(&folder, file.timeline()));
            match file.filter(is_precious).filter(is_whole) {
                Some(file) => files.push(file),
                None => match file.filter(|file| is_doubted(*file, &path, plan, history)).filter(is_whole) {
                    Some(file) => doubted.push((path, file)),
                    None => doomed.push(path),
                },
            }
        }
        let prove =
            |(path, file): &(PathBuf, FileName)| anyhow::Ok(set_aside::is_spare(cluster, path, *file));
        let proofs = parallel::map(&doubted, cluster.repository().transfers(), prove)?;
        for ((path, file), is_proven) in doubted.into_iter().zip(proofs) {
            if is_proven { doomed.push(path) } else { files.push(file) }
        }

        files.sort();
        let last = files.iter().filter(|file| matches!(file, FileName::Segment(_))).max();
        let kept_as = |file: &FileName| match *file {
            // The segment that was being written must not be pushed under the name of a finished one.
            FileName::Segment(name)
                if Some(file) == last
                    && !is_marked(file, "ready")
                    && !is_marked(file, "done")
                    && !files.contains(&FileName::Partial(name)) =>
            {
                FileName::Partial(name)
            }
            other => other,
        };
        let precious: Vec<_> =
            files.iter().map(|file| (folder.join(file.to_string()), kept_as(file))).collect();
        let is_spare = |(path, name): &&(PathBuf, FileName)| {
            // A backlog must not cost a request for each file.
            let is_absent = matches!(*name, FileName::Segment(name) if !cluster.segment(name).is_ok_and(|it| inventory.has(it)));
            !is_absent && set_aside::is_spare(cluster, path, *name)
        };
        let mut spare_folders = set_aside::spare_folders(cluster, &folder);
        spare_folders.retain(|folder| check_removal(folder).is_ok());
        Ok(OldWal {
            last_commit: last_commit(&folder, &files, plan),
            spare: precious.iter().filter(is_spare).map(|(path, _)| path.clone()).collect(),
            precious,
            aside: set_aside::new_folder(&folder),
            doomed,
            spare_folders,
            folder: Some(folder),
        })
    }

    /// A server that replaces the original, with all that is archived, would begin a timeline without these commits.
    pub(super) fn ensure_no_commit_is_lost(&self, job: &Job, control: Option<&ControlFile>) -> Result<()> {
        let (timeline, reached) = (job.plan.wal.timeline(), job.plan.survey.reached);
        // The archive may have nothing yet of the timeline that the directory is on.
        let is_newer = |on: Timeline| {
            on > timeline
                && job.request.goal.timeline.is_none()
                && !job.history.inventory.abandoned.contains(&on)
        };
        if let Some((folder, control)) = self.folder.as_ref().zip(control)
            && let (on, lsn) = (Timeline(control.checkpoint().timeline.get()), control.checkpoint_lsn())
            && (on == timeline || is_newer(on))
            && let Some(lacking) = first_lacking(folder, job.plan, on, lsn)
        {
            bail!(
                refused!("the directory is ahead of the archive, and this restore would lose what was committed since")
                    .with_detail(format!("The archive ends at {reached}, and the directory's last checkpoint is at {lsn}."))
                    .with_detail(format!("{lacking} is neither in the archive nor in pg_wal."))
                    .with_hint(format!(
                        "restore from the repository that the server archived to, or into another directory. To give up those commits, add --lsn {reached} --exclusive."
                    ))
            );
        }
        if let Some((_, lsn)) = self.last_commit.filter(|&(on, _)| on == timeline || is_newer(on)) {
            let paths = self.precious.iter().map(|(path, _)| crate::shell_text(&path.to_string_lossy()));
            bail!(
                refused!("the directory has commits that are not archived, and this restore would lose them")
                    .with_detail(format!("The archive ends at {reached}, and pg_wal goes on to {lsn}."))
                    .with_hint(format!(
                        "run `pgreel wal push {}`, and restore again. To give them up, add --lsn {reached} --exclusive.",
                        paths.collect::<Vec<_>>().join(" ")
                    ))
            );
        }
        Ok(())
    }

    fn to_set_aside(&self) -> Vec<&(PathBuf, FileName)> {
        self.precious.iter().filter(|(path, _)| !self.spare.contains(path)).collect()
    }

    pub(super) fn changes(&self) -> impl Iterator<Item = String> {
        let emptied = match self.to_set_aside().len() {
            0 => (self.doomed.len() > 1).then(|| "emptied pg_wal, whose WAL is all archived".into()),
            count => Some(format!(
                "emptied pg_wal, and set aside the WAL files that may not be archived ({count})"
            )),
        };
        let removed = |folder: &PathBuf| format!("removed {}, whose WAL is archived", folder.display());
        emptied.into_iter().chain(self.spare_folders.iter().map(removed))
    }

    pub(super) fn clear(&self) -> Result<()> {
        let files = self.to_set_aside();
        if !files.is_empty() {
            super::make_folder(&self.aside)?;
            files
                .iter()
                .try_for_each(|(path, name)| fs_err::rename(path, self.aside.join(name.to_string())))?;
            if self.last_commit.is_some() {
                tracing::warn!(
                    "WAL that may not be archived was moved to {}. If its commits are wanted, give it to `pgreel wal push`, and run this restore again before starting the server",
                    self.aside.display()
                );
            }
        }
        self.doomed
            .iter()
            .chain(&self.spare)
            .chain(&self.spare_folders)
            .try_for_each(|path| super::remove(path))
    }
}

/// Whether the archive's copy of a segment must be read back before this one goes. The restore itself reads back what it
/// replays, but it may stop at damage in the last of those segments.
fn is_doubted(file: FileName, path: &Path, plan: &Plan, history: &ClusterHistory) -> bool {
    let (cluster, FileName::Segment(name)) = (&plan.wal.cluster, file) else { return false };
    let Ok(segment) = cluster.segment(name) else { return false };
    let first = cluster.segment_size().number_of(plan.backup.start_lsn);
    let is_replayed = plan.wal.passes(segment) && segment.number < plan.last_segment();
    (history.damage.contains_key(&segment) || (segment.number >= first && !is_replayed))
        && datadir::holds_its_segment(path, name, cluster.identity())
}

/// The first file on the way from the plan's end to a position of the directory that is neither stored nor in `pg_wal`.
fn first_lacking(folder: &Path, plan: &Plan, on: Timeline, lsn: Lsn) -> Option<FileName> {
    let (wal, size) = (&plan.wal, plan.wal.cluster.segment_size());
    let history = match on == wal.timeline() {
        true => Some(wal.history.clone()),
        false => History::parse(on, &history_file(folder, on)).ok(),
    };
    let Some(history) = history else { return Some(FileName::History(on)) };
    let shared = |(timeline, span): (Timeline, std::ops::Range<Lsn>)| {
        Some(span.end.min(wal.history.span(timeline)?.end))
    };
    let Some(parted) = history.spans().filter_map(shared).last() else { return Some(FileName::History(on)) };
    let from = parted.min(plan.survey.reached);
    let is_at_hand = |segment: &Segment| {
        let name = segment.name(size);
        let holds_it = |file: FileName| {
            datadir::holds_its_segment(&folder.join(file.to_string()), name, wal.cluster.identity())
        };
        (wal.passes(*segment) && wal.stored.contains(&segment.number) && !wal.is_cut_short(segment.number))
            || holds_it(FileName::Segment(name))
            || holds_it(FileName::Partial(name))
    };
    let mut segments =
        (size.number_of(from)..=size.number_of(lsn)).map(|number| history.segment(number, size));
    segments
        .find(|segment| from < lsn && !is_at_hand(segment))
        .map(|segment| FileName::Segment(segment.name(size)))
}

/// If a restore fails on a segment that the old directory still has, that copy can mend the archive.
pub(in crate::restore) fn hint_at_repair(
    error: anyhow::Error,
    cluster: &Cluster,
    directory: &Path,
) -> anyhow::Error {
    let described = crate::describe(&error);
    let path_of = |name: SegmentName| directory.join(format!("pg_wal/{name}"));
    let mut named =
        described.message().split(|c: char| !c.is_ascii_hexdigit()).filter_map(SegmentName::parse);
    match named.find(|&name| datadir::holds_its_segment(&path_of(name), name, cluster.identity())) {
        Some(name) if described.is_loss() || described.kind() == ErrorKind::Unreachable => {
            let path = crate::shell_text(&path_of(name).to_string_lossy()).to_string();
            described.with_hint(format!(
                "pg_wal has this segment: run `pgreel wal push --repair {path}`, and restore again. --stop-at-gap recovers only up to there."
            )).into()
        }
        _ => error,
    }
}

/// Empty if it cannot be read, which gives no reason to let go of any WAL.
fn history_file(folder: &Path, timeline: Timeline) -> Vec<u8> {
    std::fs::read(folder.join(FileName::History(timeline).to_string())).unwrap_or_default()
}

/// `files` are in order.
fn last_commit(folder: &Path, files: &[FileName], plan: &Plan) -> Option<(Timeline, Lsn)> {
    let cluster = &plan.wal.cluster;
    let is_in_result = |timeline, lsn| {
        lsn < plan.survey.reached && plan.wal.history.span(timeline).is_some_and(|span| lsn < span.end)
    };
    let (mut reader, mut next, mut last) = (Reader::new().abridging(), None, None);
    for file in files {
        let (FileName::Segment(name) | FileName::Partial(name)) = *file else { continue };
        let Ok(segment) = cluster.segment(name) else { continue };
        if next != Some(segment) {
            reader = Reader::new().abridging();
        }
        // A timeline's first segment begins with a copy of its parent's WAL.
        let history = History::parse(segment.timeline, &history_file(folder, segment.timeline)).ok();
        let fork = history.and_then(|history| history.span(segment.timeline)).unwrap_or_default().start;
        let read = datadir::read_records(&mut reader, &folder.join(file.to_string()), |record| {
            if let Ok(Some(outcome)) = xact::parse(record, cluster.identity().major)
                && outcome.committed
                && record.lsn() >= fork
                && !is_in_result(segment.timeline, record.lsn())
            {
                last = Some((segment.timeline, record.lsn()));
            }
        });
        // What cannot be read may hold one.
        if read.is_err() {
            last = Some((segment.timeline, cluster.segment_size().start_of(segment.number)));
        }
        next = read.unwrap_or(false).then_some(Segment { number: segment.number + 1, ..segment });
    }
    last
}
