//! A cluster's relations as of any position in the WAL, a few pages at a time.
//!
//! [`AsOf::replay`] goes once through the `indexes` of the segments since a backup. Redo takes from them all that is not
//! a relation. What remains is the lineage of each fork (`forks`), and which stretches of WAL refer to which of its
//! `blocks`. A page that no record refers to is then read from the backup. For any other, a `window` of pages is replayed
//! from just those `stretches`, and kept in a `cache` on disk. A scan is noticed, and gets ever wider windows.
//!
//! Visibility and free space maps are left out, and so are commit times and the contents of unlogged relations.

mod blocks;
mod cache;
mod forks;
mod indexes;
mod scans;
mod stretches;
mod window;

use std::fs::File;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use pgreel_base::{Error, ErrorKind, Progress, Result, lock, refused};
use pgreel_datadir::PAGE_SIZE;
use pgreel_datadir::page::Page;
use pgreel_history::Plan;
use pgreel_redo::{Filter, RedoError, Replay, Sealed, Storage};
use pgreel_repo::wal::index::{Changes, ForkId, Step};
use pgreel_wal::typed::xlog::{self, Parameters, Xlog};
use pgreel_wal::{Lsn, Record, Timeline};
use zerocopy::FromBytes;

use crate::CachedFiles;
use blocks::{BlockLists, BlockSet};
use cache::PageCache;
use forks::{Forks, Lineage};
use scans::Scans;
use stretches::Stretches;

/// What reading may use, beside the backup's [`CachedFiles`].
pub struct Room {
    pub memory: u64,
    /// Bytes for replayed pages, which go into `pages`.
    pub disk: u64,
    /// Two empty files.
    pub pages: File,
    pub lists: File,
}

/// A fork, by its position in [`AsOf::forks`].
pub type ForkNumber = usize;

pub struct AsOf {
    files: Arc<CachedFiles>,
    forks: Vec<OpenFork>,
    lists: BlockLists,
    stretches: Stretches,
    /// From each of these positions on, whether changes of hint bits are logged.
    hints_logged: Vec<(Lsn, bool)>,
    cache: PageCache,
    /// The most pages that one window replays.
    widest_window: usize,
    /// One window is replayed at a time, which bounds memory and lets a second reader find the first one's pages.
    replaying: Mutex<()>,
}

struct OpenFork {
    lineage: Lineage,
    /// The blocks that any record refers to.
    referred: OnceLock<Result<BlockSet>>,
    scans: Scans,
}

/// What is gathered on the way through the indexes.
struct Gathered {
    forks: Forks,
    lists: BlockLists,
    stretches: Vec<Range<Lsn>>,
    hints_logged: Vec<(Lsn, bool)>,
    checksums: bool,
}

impl AsOf {
    /// Brings everything but the relations in `storage` to where the plan stops, and seals it on `timeline`.
    pub fn replay(
        plan: &Plan,
        files: Arc<CachedFiles>,
        storage: &dyn Storage,
        timeline: Timeline,
        room: Room,
        progress: &dyn Progress,
    ) -> Result<(AsOf, Sealed)> {
        let (backup, end) = (&files.backup, plan.survey.replayed_to());
        if let Some((_, reason)) = plan.survey.unsupported.as_ref().filter(|(lsn, _)| *lsn < end) {
            return Err(needs_postgres(reason));
        }
        let (mut control, mut parameters) = (backup.control.clone(), backup.control.parameters());
        parameters.track_commit_timestamp = 0;
        control.set_parameters(&parameters);
        let options = pgreel_redo::Options {
            control,
            label: backup.label.clone(),
            tablespaces: backup.tablespaces().collect(),
            filter: Some(Filter::new(|_| false)),
            jobs: 1,
            memory: 16 << 20,
        };
        let checksums = backup.control.checksums_enabled();
        let mut gathered = Gathered {
            forks: Forks::of(backup),
            lists: BlockLists::new(room.lists),
            stretches: Vec::new(),
            hints_logged: vec![(Lsn(0), checksums || backup.control.wal_log_hints())],
            checksums,
        };
        let stretches = Stretches::new(plan.wal.clone(), room.memory / 3 * 2);
        let sealed = pgreel_redo::replay(storage, &options, |mut replay| {
            indexes::visit(
                &plan.wal,
                (backup.label.start..end, plan.survey.read_to()),
                stretches.threads(),
                progress,
                |from, changes| gathered.take(from, changes, &mut replay),
            )?;
            let time = plan.wal.cluster.repository().now().as_second();
            Ok::<_, Failure>(replay.seal(timeline, time)?)
        });
        let sealed = sealed.map_err(|Failure(error)| error)?;

        let open = |lineage| OpenFork { lineage, referred: OnceLock::new(), scans: Scans::default() };
        let cache = PageCache::new(room.pages, room.disk);
        let as_of = AsOf {
            forks: gathered.forks.finish().map(open).collect(),
            lists: gathered.lists,
            stretches: stretches.with(gathered.stretches),
            hints_logged: gathered.hints_logged,
            widest_window: (room.memory as usize / 3 / PAGE_SIZE).min(cache.capacity() / 2).max(1),
            cache,
            replaying: Mutex::default(),
            files,
        };
        Ok((as_of, sealed))
    }

    /// The forks that exist, each with its length in pages.
    pub fn forks(&self) -> impl Iterator<Item = (ForkId, u32)> {
        self.forks.iter().map(|fork| (fork.lineage.fork, fork.lineage.length))
    }

    /// Reads pages from `first` on, which must lie within the fork's length.
    pub fn read(&self, number: ForkNumber, first: u32, pages: &mut [Page]) -> Result<()> {
        let OpenFork { lineage, referred, scans } = &self.forks[number];
        let referred =
            referred.get_or_init(|| self.lists.referred(lineage)).as_ref().map_err(Error::clone)?;
        let wanted = first..first + pages.len() as u32;
        let ahead = scans.notice(wanted.clone(), self.files.pages_ahead() as u32);
        let within = |blocks: Range<u32>| blocks.start..blocks.end.min(lineage.length);
        if let Some(blocks) = ahead.to_fetch {
            let unchanged = within(blocks).filter(|&block| !referred.contains(block));
            self.files.prefetch(unchanged.filter_map(|block| lineage.stored(block)));
        }

        let mut lacking = Vec::new();
        for (block, page) in wanted.clone().zip(pages.iter_mut()) {
            if !referred.contains(block) {
                self.read_stored(lineage, block, page)?;
            } else if !self.cache.get(number, block, page)? {
                lacking.push(block);
            }
        }
        if lacking.is_empty() {
            return Ok(());
        }
        let _alone = lock(&self.replaying);
        let mut blocks = Vec::new();
        for block in lacking {
            if !self.cache.get(number, block, &mut pages[(block - first) as usize])? {
                blocks.push(block);
            }
        }
        let needed = blocks.len();
        if needed == 0 {
            return Ok(());
        }
        let following = within(wanted.end..ahead.to_replay).filter(|&block| referred.contains(block));
        let room = self.widest_window.saturating_sub(needed);
        blocks.extend(following.filter(|&block| !self.cache.has(number, block)).take(room));
        let replayed = match window::replay(self, lineage, &blocks) {
            // What only the pages ahead need must not fail these.
            Err(error) if error.is_loss() && blocks.len() > needed => {
                window::replay(self, lineage, &blocks[..needed])
            }
            replayed => replayed,
        }?;
        for (&block, page) in blocks.iter().zip(&replayed) {
            if let Ok(page) = page {
                self.cache.put(number, block, page)?;
            }
        }
        for (block, page) in blocks.into_iter().zip(replayed).take(needed) {
            pages[(block - first) as usize] = *page?;
        }
        Ok(())
    }

    /// A page as it was before any record of its lineage.
    fn read_stored(&self, lineage: &Lineage, block: u32, page: &mut Page) -> Result<()> {
        let length = match lineage.stored(block) {
            Some((entry, number)) => self.files.read(entry, (number * PAGE_SIZE) as u64, page)?,
            None => 0,
        };
        // The server was adding it, and the WAL has all that it ever held.
        if length < PAGE_SIZE {
            page.fill(0);
        }
        Ok(())
    }
}

impl Gathered {
    /// Takes in the records from `from` on.
    fn take(&mut self, from: Lsn, mut changes: Changes, replay: &mut Replay) -> Result<()> {
        let Some((last, end)) = changes.last else { return Ok(()) };
        changes.steps.iter_mut().for_each(forget_commit_times);
        let mut records = Vec::new();
        for step in &changes.steps {
            match step {
                Step::Record { lsn, len, bytes } => {
                    let record = Record::parse(*lsn, Lsn(lsn.0.saturating_add((*len).into())), bytes);
                    let record = record.map_err(|malformed| unfit(*lsn, malformed))?;
                    self.forks.apply(&record).map_err(|malformed| unfit(*lsn, malformed))?;
                    if let Ok(Some(Xlog::Parameters(parameters))) = xlog::parse(&record) {
                        self.hints_logged.push((*lsn, self.checksums || parameters.wal_log_hints != 0));
                    }
                    records.push(record);
                }
                Step::Outcomes { newest, committed, aborted } => {
                    replay.apply_records(records.drain(..)).map_err(of_redo)?;
                    replay.apply_outcomes(*newest, committed.iter(), aborted.iter()).map_err(of_redo)?;
                }
                Step::Grown { fork, length } => self.forks.grow(*fork, *length),
            }
        }
        replay.apply_records(records).map_err(of_redo)?;
        replay.pass_over(last..end);
        for list in changes.forks.iter().filter(|list| list.length > 0) {
            self.forks.grow(list.fork, list.length);
        }
        self.lists.add(self.stretches.len(), &changes.forks)?;
        self.stretches.push(from..end);
        Ok(())
    }
}

/// An index has no commit times, so a change of settings must not turn their tracking on.
fn forget_commit_times(step: &mut Step) {
    let Step::Record { lsn, bytes, .. } = step else { return };
    let sets_parameters = |record: Record| matches!(xlog::parse(&record), Ok(Some(Xlog::Parameters(_))));
    if Record::parse(*lsn, *lsn, bytes).is_ok_and(sets_parameters)
        && let Ok((_, parameters)) = Parameters::mut_from_suffix(bytes)
    {
        parameters.track_commit_timestamp = 0;
    }
}

fn unfit(lsn: Lsn, problem: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Damaged, format!("the WAL at {lsn}, or its index, cannot be read: {problem}"))
        .with_hint("`pgreel verify` says what this affects, and mends an index.")
}

fn needs_postgres(reason: impl std::fmt::Display) -> Error {
    refused!("only PostgreSQL can replay the WAL up to this target: {reason}")
        .with_hint("`pgreel restore` lets it do so.")
}

/// The scratch directory's own files.
fn of_disk(error: std::io::Error) -> Error {
    Error::new(ErrorKind::Failed, format!("cannot use the scratch directory: {error}"))
        .with_hint("--scratch names another place, and --cache limits what is kept there.")
}

fn of_redo(error: RedoError) -> Error {
    match error {
        RedoError::Unsupported { .. } => needs_postgres(error),
        RedoError::Storage { path, source } => match source.downcast::<Error>() {
            Ok(error) => error,
            Err(source) => of_disk(source).while_doing(path),
        },
        _ => Error::new(ErrorKind::Failed, error.to_string()),
    }
}

/// Lets redo's errors and ours leave through the same closure.
struct Failure(Error);

impl From<RedoError> for Failure {
    fn from(error: RedoError) -> Failure {
        Failure(of_redo(error))
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        Failure(error)
    }
}
