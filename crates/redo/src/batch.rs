//! The net effect of a stretch of WAL on relations and their directories.
//!
//! A batch is carried out in three stages: its [`Step`]s in order, then each fork's removal and new length, then the
//! changes to pages. That differs from the order of the records, and gives the same result because a drop or a
//! truncation takes out of the batch whatever it makes moot. What remains for a file is always younger.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use pgreel_datadir::Layout;
use pgreel_wal::{Fork, RelFile};
use rustc_hash::FxHashMap;

use crate::arena::RecordId;
use crate::sort::{Group, RunKey, Sorted};

/// Changes are grouped, shared out, read and written in runs of this many pages, which fit a core's cache.
pub(crate) const RUN_PAGES: u32 = 64;

/// One change to one page of a run.
#[derive(Clone, Copy)]
pub(crate) struct Change {
    /// The page's position in its run.
    pub page: u8,
    pub action: Action,
}

#[derive(Clone, Copy)]
pub(crate) enum Action {
    /// Replays a block of a record.
    Redo {
        record: RecordId,
        block_id: u8,
        needs: Needs,
    },
    ClearVisibility {
        heap_block: u32,
        bits: u8,
    },
    TruncateVisibility {
        heap_blocks: u32,
    },
    TruncateFreeSpace {
        slot: u32,
    },
}

/// What a record needs of the page before it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Needs {
    Nothing,
    Page,
    PageOrZeros,
}

/// A change to a directory or to a file that is not a relation.
pub(crate) enum Step {
    MakeDirectory(String),
    RemoveDirectory(String),
    CopyDirectory { from: String, to: String },
    WriteFile { path: String, bytes: Vec<u8> },
    LinkTablespace { oid: u32, location: PathBuf },
    UnlinkTablespace { oid: u32 },
}

#[derive(Default)]
pub(crate) struct ForkWork {
    /// The fork must exist, even if empty.
    pub create: bool,
    /// Of what the fork held before the batch, at most this many blocks remain.
    pub keep: Option<u32>,
    /// The length that changes from before the last truncation give the fork.
    grown: u32,
    /// For each run with changes, its place in [`Batch::runs`].
    pub runs: FxHashMap<u32, usize>,
    /// A heap record changes the fork, so its free space is worth recording.
    pub heap: bool,
}

impl ForkWork {
    /// The fork ends up with at least this many blocks.
    pub fn least_length(&self, runs: &[PageRunWork]) -> u32 {
        self.runs.values().map(|&index| runs[index].grown).fold(self.grown, u32::max)
    }
}

#[derive(Default)]
pub(crate) struct PageRunWork {
    pub parts: Vec<Part>,
    /// How many changes they have at most.
    pub size: usize,
    /// The length that its changes since the last truncation give the fork.
    grown: u32,
}

/// Some of the changes to a run.
pub(crate) enum Part {
    /// Those of a group in one of [`Batch::pieces`], as far as they are to pages below `pages`.
    Sorted {
        piece: u32,
        changes: Range<u32>,
        pages: u8,
    },
    Single(Change),
}

#[derive(Default)]
pub(crate) struct RelationWork {
    /// The files from before the batch go. Anything else here is for a new relation with the same number.
    pub remove: bool,
    pub forks: [ForkWork; 4],
}

/// The work on one database in one tablespace.
#[derive(Default)]
pub(crate) struct DatabaseWork {
    pub relations: FxHashMap<u32, RelationWork>,
    /// The steps that would be moot if the directory were removed now.
    steps: Vec<usize>,
}

/// A tablespace and a database.
pub(crate) type DatabaseId = (u32, u32);

pub(crate) struct Batch {
    layout: Layout,
    pub pieces: Vec<Arc<Sorted>>,
    /// `None` stands for a step that was cancelled.
    pub steps: Vec<Option<Step>>,
    pub databases: FxHashMap<DatabaseId, DatabaseWork>,
    /// Those that no fork refers to were cancelled.
    pub runs: Vec<PageRunWork>,
    /// An upper estimate of the memory that it holds.
    bookkeeping: usize,
    pub flags: BatchFlags,
}

/// What was true of the WAL when a batch was closed.
#[derive(Clone, Copy, Default)]
pub(crate) struct BatchFlags {
    pub hint_bits_logged: bool,
    /// The end of the backup has been passed.
    pub consistent: bool,
    /// No batch follows.
    pub last: bool,
}

impl Batch {
    pub fn new(layout: Layout) -> Self {
        Self {
            layout,
            pieces: Vec::new(),
            steps: Vec::new(),
            databases: FxHashMap::default(),
            runs: Vec::new(),
            bookkeeping: 0,
            flags: BatchFlags::default(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.bookkeeping == 0
    }

    #[inline]
    pub fn memory(&self) -> usize {
        self.bookkeeping
    }

    fn relation(&mut self, rel: RelFile) -> &mut RelationWork {
        let database = self.databases.entry((rel.tablespace, rel.database)).or_default();
        database.relations.entry(rel.number).or_insert_with(|| {
            self.bookkeeping += 4 * size_of::<RelationWork>();
            RelationWork::default()
        })
    }

    pub fn create(&mut self, rel: RelFile, fork: Fork) {
        self.relation(rel).forks[fork as usize].create = true;
    }

    /// Takes in the changes of one of a piece's groups.
    pub fn change(&mut self, piece: &Arc<Sorted>, group: &Group) {
        if self.pieces.last().is_none_or(|last| !Arc::ptr_eq(last, piece)) {
            self.pieces.push(piece.clone());
            self.bookkeeping += piece.memory();
        }
        let index = self.run(group.key, group.heap, true);
        self.runs[index].grown = self.runs[index].grown.max(group.grown);
        let (piece, changes) = (self.pieces.len() as u32 - 1, group.changes.clone());
        self.push(index, changes.len(), Part::Sorted { piece, changes, pages: RUN_PAGES as u8 });
    }

    /// Changes the last page of a map that was just truncated, without creating or lengthening the map.
    pub fn clear_tail(&mut self, rel: RelFile, fork: Fork, block: u32, action: Action) {
        let index = self.run((rel, fork, block / RUN_PAGES), false, false);
        self.push(index, 1, Part::Single(Change { page: (block % RUN_PAGES) as u8, action }));
    }

    fn push(&mut self, run: usize, size: usize, part: Part) {
        self.runs[run].parts.push(part);
        self.runs[run].size += size;
        // A growing vector is half empty at worst.
        self.bookkeeping += 2 * size_of::<Part>();
    }

    fn run(&mut self, (rel, fork, number): RunKey, heap: bool, create: bool) -> usize {
        let unused = self.runs.len();
        let work = &mut self.relation(rel).forks[fork as usize];
        work.create |= create;
        work.heap |= heap && fork == Fork::Main;
        let index = *work.runs.entry(number).or_insert(unused);
        if index == unused {
            self.runs.push(PageRunWork::default());
            // It takes a place in a vector, in a map and in the list of tasks.
            self.bookkeeping += 256;
        }
        index
    }

    pub fn truncate(&mut self, rel: RelFile, fork: Fork, blocks: u32) {
        let mut runs = std::mem::take(&mut self.runs);
        let work = &mut self.relation(rel).forks[fork as usize];
        work.keep = Some(work.keep.map_or(blocks, |keep| keep.min(blocks)));
        work.grown = work.least_length(&runs).min(blocks);
        work.runs.retain(|&number, &mut index| {
            let run = &mut runs[index];
            run.grown = 0;
            if number == blocks / RUN_PAGES {
                let kept = (blocks % RUN_PAGES) as u8;
                run.parts.retain_mut(|part| match part {
                    Part::Sorted { pages, .. } => {
                        *pages = kept.min(*pages);
                        kept > 0
                    }
                    Part::Single(change) => change.page < kept,
                });
            }
            number <= blocks / RUN_PAGES && !run.parts.is_empty()
        });
        self.runs = runs;
    }

    pub fn drop_relation(&mut self, rel: RelFile) {
        *self.relation(rel) = RelationWork { remove: true, ..RelationWork::default() };
    }

    pub fn create_database(&mut self, id: DatabaseId) {
        self.database_step(id, Step::MakeDirectory(self.directory(id)));
        self.write_file(id, "PG_VERSION", format!("{}\n", self.layout.major).into_bytes());
    }

    pub fn write_file(&mut self, id: DatabaseId, name: &str, bytes: Vec<u8>) {
        self.bookkeeping += bytes.len();
        self.database_step(id, Step::WriteFile { path: format!("{}/{name}", self.directory(id)), bytes });
    }

    /// Whether the batch changes a relation of the database. If so it cannot also copy that database, since steps
    /// come first.
    pub fn changes_relations_of(&self, id: DatabaseId) -> bool {
        self.databases.get(&id).is_some_and(|database| !database.relations.is_empty())
    }

    pub fn copy_database(&mut self, from: DatabaseId, to: DatabaseId) {
        assert!(!self.changes_relations_of(from), "the copy would miss changes to its source");
        // The steps that made the source now matter even if it is dropped.
        self.databases.remove(&from);
        self.drop_database(to);
        self.database_step(to, Step::CopyDirectory { from: self.directory(from), to: self.directory(to) });
    }

    pub fn drop_database(&mut self, id: DatabaseId) {
        self.cancel(id);
        self.database_step(id, Step::RemoveDirectory(self.directory(id)));
    }

    /// `location` is `None` for a tablespace inside `pg_tblspc`.
    pub fn create_tablespace(&mut self, oid: u32, location: Option<PathBuf>) {
        if let Some(location) = location {
            self.step(Step::LinkTablespace { oid, location });
        }
        self.step(Step::MakeDirectory(self.tablespace_directory(oid)));
    }

    pub fn drop_tablespace(&mut self, oid: u32) {
        let inside: Vec<_> = self.databases.keys().copied().filter(|id| id.0 == oid).collect();
        inside.into_iter().for_each(|id| self.cancel(id));
        self.step(Step::RemoveDirectory(self.tablespace_directory(oid)));
        self.step(Step::UnlinkTablespace { oid });
    }

    fn cancel(&mut self, id: DatabaseId) {
        for index in self.databases.remove(&id).into_iter().flat_map(|database| database.steps) {
            self.steps[index] = None;
        }
    }

    fn database_step(&mut self, id: DatabaseId, step: Step) {
        self.databases.entry(id).or_default().steps.push(self.steps.len());
        self.step(step);
    }

    fn step(&mut self, step: Step) {
        self.bookkeeping += 512;
        self.steps.push(Some(step));
    }

    fn directory(&self, (tablespace, database): DatabaseId) -> String {
        self.layout.database_directory(tablespace, database)
    }

    fn tablespace_directory(&self, oid: u32) -> String {
        format!("pg_tblspc/{oid}/{}", self.layout.version_directory())
    }
}
