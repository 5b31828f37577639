//! Carries out batches.

mod fork;
mod page_run;

use std::cmp::Reverse;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use pgreel_datadir::{ControlFile, Layout, PAGE_SIZE, page as header};
use pgreel_wal::{Fork, RelFile};

use crate::batch::{Batch, PageRunWork, RUN_PAGES, RelationWork, Step};
use crate::error::At;
use crate::free_space::{self, LEVELS, SLOTS};
use crate::page::Context;
use crate::storage::write_file;
use crate::{RedoError, Statistics, Storage};
use fork::ForkFiles;
use page_run::{Missing, PageRun, Shared, Worker, is_valid};

pub(crate) const WORKER_MEMORY: usize = RUN_PAGES as usize * PAGE_SIZE;

pub(crate) struct Executor<'a> {
    files: Files<'a>,
    workers: Vec<Worker>,
    /// While a backup is taken, relations shrink and vanish, so older records may find their pages gone. That is
    /// in order only if the truncation or the drop follows before the backup's end.
    missing: Vec<Missing>,
    batches: u64,
    serial: Duration,
}

#[derive(Clone, Copy)]
struct Files<'a> {
    storage: &'a dyn Storage,
    layout: Layout,
    checksums: bool,
}

impl<'a> Executor<'a> {
    pub fn new(storage: &'a dyn Storage, control: &ControlFile, workers: usize) -> Self {
        let files = Files { storage, layout: control.layout(), checksums: control.checksums_enabled() };
        Self {
            files,
            workers: (0..workers).map(|_| Worker::new()).collect(),
            missing: Vec::new(),
            batches: 0,
            serial: Duration::ZERO,
        }
    }

    pub fn statistics(&self) -> Statistics {
        let mut statistics =
            Statistics { batches: self.batches, serial: self.serial, ..Statistics::default() };
        self.workers.iter().for_each(|worker| statistics += &worker.statistics);
        statistics
    }

    /// Returns how many bytes of pages it has read.
    pub fn run(&mut self, batch: Batch) -> Result<usize, RedoError> {
        let pages_read =
            |it: &Self| it.workers.iter().map(|worker| worker.statistics.pages_read).sum::<u64>();
        let before = pages_read(self);
        self.execute(batch).map(|()| (pages_read(self) - before) as usize * PAGE_SIZE)
    }

    fn execute(&mut self, batch: Batch) -> Result<(), RedoError> {
        let (files, begun) = (self.files, Instant::now());
        self.batches += 1;
        self.forget_missing(&batch);
        batch.steps.iter().flatten().try_for_each(|step| files.take_step(step))?;

        let mut relations = Vec::new();
        for (&(tablespace, database), work) in &batch.databases {
            let rel = |number| RelFile { tablespace, database, number };
            relations.extend(work.relations.iter().map(|(&number, work)| (rel(number), work)));
        }
        let runs = files.runs(&relations, &batch.runs, self.workers.len());
        self.serial += begun.elapsed();
        share_out(&mut self.workers, &relations, |_, &(rel, work)| files.resize(rel, work, &batch.runs))?;

        let shared = Shared {
            pieces: &batch.pieces,
            context: Context { major: files.layout.major, hint_bits_logged: batch.flags.hint_bits_logged },
            checksums: files.checksums,
            last: batch.flags.last,
        };
        share_out(&mut self.workers, &runs, |worker, run| worker.replay(run, &shared))?;

        let mut ratings = Vec::new();
        for worker in &mut self.workers {
            ratings.append(&mut worker.ratings);
            self.missing.append(&mut worker.missing);
        }
        if batch.flags.consistent
            && let Some(Missing { lsn, path, block, .. }) =
                self.missing.drain(..).min_by_key(|missing| missing.lsn)
        {
            return Err(RedoError::MissingPage { lsn, path, block });
        }

        ratings.sort_unstable();
        let by_relation: Vec<_> = ratings.chunk_by(|a, b| a.0 == b.0).collect();
        share_out(&mut self.workers, &by_relation, |_, ratings| files.record_free_space(ratings))
    }

    /// Forgets the missing pages of earlier batches that this one drops or cuts off.
    fn forget_missing(&mut self, batch: &Batch) {
        self.missing.retain(|Missing { rel, fork, block, path, .. }| {
            let database = batch.databases.get(&(rel.tablespace, rel.database));
            let cut = database.and_then(|database| database.relations.get(&rel.number)).is_some_and(|work| {
                work.remove || work.forks[*fork as usize].keep.is_some_and(|keep| keep <= *block)
            });
            let removes_directory = |step: &Step| match step {
                Step::RemoveDirectory(gone) => {
                    path.strip_prefix(gone).is_some_and(|rest| rest.starts_with('/'))
                }
                _ => false,
            };
            !cut && !batch.steps.iter().flatten().any(removes_directory)
        });
    }
}

impl<'a> Files<'a> {
    fn of(self, rel: RelFile, fork: Fork) -> ForkFiles<'a> {
        ForkFiles { storage: self.storage, layout: self.layout, rel, fork }
    }

    fn take_step(self, step: &Step) -> Result<(), RedoError> {
        let storage = self.storage;
        match step {
            Step::MakeDirectory(path) => storage.make_directory(path).at(path),
            Step::RemoveDirectory(path) => storage.remove_directory(path).at(path),
            Step::WriteFile { path, bytes } => write_file(storage, path, bytes).at(path),
            Step::CopyDirectory { from, to } => {
                storage.make_directory(to).at(to)?;
                storage.list(from).at(from)?.iter().try_for_each(|name| {
                    let target = format!("{to}/{name}");
                    storage.copy(&format!("{from}/{name}"), &target).at(&target)
                })
            }
            Step::LinkTablespace { oid, location } => {
                storage.link_tablespace(*oid, location).at(&format!("pg_tblspc/{oid}"))
            }
            Step::UnlinkTablespace { oid } => storage.unlink_tablespace(*oid).at(&format!("pg_tblspc/{oid}")),
        }
    }

    /// Gives each fork its final length, so that workers only ever write inside files.
    fn resize(self, rel: RelFile, relation: &RelationWork, runs: &[PageRunWork]) -> Result<(), RedoError> {
        for (fork, work) in Fork::ALL.into_iter().zip(&relation.forks) {
            let files = self.of(rel, fork);
            if relation.remove {
                files.remove_from(0)?;
            } else if let Some(blocks) = work.keep {
                files.truncate(blocks)?;
            }
            if work.create {
                files.extend(work.least_length(runs))?;
            }
        }
        Ok(())
    }

    /// Lists the runs in the order of their files, except that those with a large share of the work come first,
    /// where they cannot keep one worker busy after the others have finished.
    fn runs(
        self,
        relations: &[(RelFile, &'a RelationWork)],
        all: &'a [PageRunWork],
        workers: usize,
    ) -> Vec<PageRun<'a>> {
        let mut runs = Vec::new();
        for &(rel, relation) in relations {
            for (fork, work) in Fork::ALL.into_iter().zip(&relation.forks) {
                runs.extend(work.runs.iter().map(|(number, &index)| PageRun {
                    files: self.of(rel, fork),
                    first: number * RUN_PAGES,
                    parts: &all[index].parts,
                    size: all[index].size,
                    heap: work.heap,
                }));
            }
        }
        let large = runs.iter().map(|run| run.size).sum::<usize>() / (16 * workers) + 1;
        runs.sort_unstable_by_key(|run| {
            (Reverse(run.size / large), run.files.rel, run.files.fork, run.first)
        });
        runs
    }

    /// Puts the ratings of one relation's pages, in the order of their blocks, into its free space map.
    fn record_free_space(self, ratings: &[(RelFile, u32, u8)]) -> Result<(), RedoError> {
        let Some(&(rel, last, _)) = ratings.last() else { return Ok(()) };
        let files = self.of(rel, Fork::FreeSpace);
        // The server tries a table's last page without asking the map, so a table of one page needs none.
        if last == 0 && !files.segment_of(0)?.exists() {
            return Ok(());
        }
        files.extend(free_space::block(0, last / SLOTS) + 1)?;

        let mut slots: Vec<_> = ratings.iter().map(|&(_, block, category)| (block, category)).collect();
        let mut buffer = [[0; PAGE_SIZE]];
        for level in 0..LEVELS {
            let mut roots = Vec::new();
            for on_page in slots.chunk_by(|a, b| a.0 / SLOTS == b.0 / SLOTS) {
                let index = on_page[0].0 / SLOTS;
                let block = free_space::block(level, index);
                let segment = files.segment_of(block)?;
                segment.read(block, &mut buffer)?;
                let [page] = &mut buffer;
                if !is_valid(page, block, self.checksums) {
                    page.fill(0);
                }
                let root =
                    free_space::set(page, on_page.iter().map(|&(slot, category)| (slot % SLOTS, category)));
                roots.push((index, root));
                if self.checksums {
                    header::set_checksum(page, block);
                }
                segment.write(block, &buffer)?;
            }
            slots = roots;
        }
        Ok(())
    }
}

/// Runs `work` on every task, with a thread for each worker, and stops early at an error.
fn share_out<T: Sync>(
    workers: &mut [Worker],
    tasks: &[T],
    work: impl Fn(&mut Worker, &T) -> Result<(), RedoError> + Sync,
) -> Result<(), RedoError> {
    let next = AtomicUsize::new(0);
    let run = |worker: &mut Worker| {
        while let Some(task) = tasks.get(next.fetch_add(1, Relaxed)) {
            work(worker, task).inspect_err(|_| next.store(tasks.len(), Relaxed))?;
        }
        Ok(())
    };
    let needed = tasks.len().min(workers.len());
    let Some((own, others)) = workers[..needed].split_first_mut() else { return Ok(()) };
    std::thread::scope(|scope| {
        let threads: Vec<_> = others.iter_mut().map(|worker| scope.spawn(|| run(worker))).collect();
        let result = run(own);
        threads
            .into_iter()
            .map(|thread| thread.join().expect("a worker has panicked"))
            .fold(result, Result::and)
    })
}
