//! Sorts the records of one piece of WAL by the runs of pages that they change. Any thread can, in any order.

use std::hash::BuildHasher;
use std::ops::Range;

use pgreel_wal::layout::LongPageHeader;
use pgreel_wal::typed::{xact, xlog};
use pgreel_wal::{Fork, Lsn, Major, Record, RelFile, Rmgr, SegmentSize, Xid};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::arena::{Arena, RecordId};
use crate::batch::{Action, Change, Needs, RUN_PAGES};
use crate::error::decoded;
use crate::page::{self, Effect, visibility};
use crate::{Filter, KindCounts, RedoError, supports};

const RECENT_RUNS: usize = 256;

/// A relation, a fork and the number of a run.
pub(crate) type RunKey = (RelFile, Fork, u32);

/// What is the same for every piece.
#[derive(Clone)]
pub(crate) struct Rules {
    pub major: Major,
    pub segment_size: SegmentSize,
    /// Records that begin elsewhere are left out.
    pub range: Range<Lsn>,
    pub filter: Option<Filter>,
}

/// The changes of one stage to one run.
pub(crate) struct Group {
    pub key: RunKey,
    /// A heap record makes one of them.
    pub heap: bool,
    /// The length that they give the fork.
    pub grown: u32,
    pub changes: Range<u32>,
}

/// Records whose changes to pages can be taken in at once, before the others. Only the last may change a file's fate.
pub(crate) struct Stage {
    pub groups: Range<usize>,
    pub others: Range<usize>,
    pub newest_xid: Xid,
}

pub(crate) struct Sorted {
    pub records: Arena,
    pub stages: Vec<Stage>,
    pub groups: Vec<Group>,
    pub changes: Vec<Change>,
    /// The records that are not about pages, in order.
    pub others: Vec<RecordId>,
    pub counts: KindCounts,
    /// Where the first record in the range begins, and the one before it.
    pub first: Option<(Lsn, Lsn)>,
    /// The last record in the range.
    pub last: Range<Lsn>,
    /// Whether the piece shows that the range has no more records.
    pub is_last: bool,
}

impl Sorted {
    pub fn memory(&self) -> usize {
        self.records.len()
            + size_of_val(&self.changes[..])
            + size_of_val(&self.groups[..])
            + size_of_val(&self.stages[..])
            + size_of::<Self>()
    }
}

pub(crate) struct Sorting<'a> {
    rules: &'a Rules,
    pub sorted: Sorted,
    /// The open stage's changes in the order of the WAL, each with its group.
    unsorted: Vec<(u32, Change)>,
    groups: FxHashMap<RunKey, u32>,
    /// Spares most changes the lookup of their group. An entry counts if that group is the open stage's.
    recent: [u32; RECENT_RUNS],
    /// Where the open stage begins in `groups` and `others`.
    first_group: usize,
    first_other: usize,
    newest_xid: Xid,
}

impl<'a> Sorting<'a> {
    pub fn new(rules: &'a Rules, records: Arena) -> Self {
        let sorted = Sorted {
            records,
            stages: Vec::new(),
            groups: Vec::new(),
            changes: Vec::new(),
            others: Vec::new(),
            counts: KindCounts::default(),
            first: None,
            last: Lsn(0)..Lsn(0),
            is_last: false,
        };
        Self {
            rules,
            sorted,
            unsorted: Vec::new(),
            groups: FxHashMap::default(),
            recent: [u32::MAX; RECENT_RUNS],
            first_group: 0,
            first_other: 0,
            newest_xid: Xid(0),
        }
    }

    #[inline]
    pub fn push(&mut self, record: &Record) -> Result<(), RedoError> {
        let Rules { range, segment_size, .. } = self.rules;
        if record.end().0 + LongPageHeader::LEN as u64 >= range.end.0 {
            self.sorted.is_last |= segment_size.record_start(record.end()) >= range.end;
        }
        if !range.contains(&record.lsn()) {
            return Ok(());
        }
        self.sorted.first.get_or_insert((record.lsn(), record.prev()));
        self.sorted.last = record.lsn()..record.end();
        if record.xid() != Xid(0) && (self.newest_xid == Xid(0) || self.newest_xid.precedes(record.xid())) {
            self.newest_xid = record.xid();
        }
        match (record.rmgr(), record.kind()) {
            (Rmgr::XLOG, xlog::IMAGE | xlog::IMAGE_FOR_HINT) | (Rmgr::GENERIC, _) => {
                self.push_changes(record)?
            }
            (rmgr, _) if (Rmgr::HEAP2..=Rmgr::BRIN).contains(&rmgr) => self.push_changes(record)?,
            _ => self.push_other(record)?,
        }
        self.sorted.counts.count(record);
        Ok(())
    }

    pub fn finish(mut self) -> Sorted {
        self.close_stage();
        self.sorted
    }

    #[inline]
    fn push_changes(&mut self, record: &Record) -> Result<(), RedoError> {
        let heap = matches!(record.rmgr(), Rmgr::HEAP | Rmgr::HEAP2);
        let (rules, mut stored, mut failed) = (self.rules, None, None);
        let is_wanted = |rel| rules.filter.as_ref().is_none_or(|filter| filter.wants(rel));
        page::inspect(record, rules.major, &mut |effect| match effect {
            Effect::Block { id, action } => {
                let block = record.block(id).expect("inspect reports only blocks that the record has");
                if !is_wanted(block.rel) {
                    return;
                }
                let needs = match action {
                    page::Action::Replace => Needs::Nothing,
                    page::Action::Edit => Needs::Page,
                    page::Action::EditOrEmpty => Needs::PageOrZeros,
                };
                let record = match stored.map_or_else(|| self.sorted.records.push(record), Ok) {
                    Ok(id) => *stored.insert(id),
                    Err(error) => return failed = Some(error),
                };
                let action = Action::Redo { record, block_id: id, needs };
                self.change(block.rel, block.fork, block.number, action, heap);
            }
            Effect::ClearVisibility { rel, heap_block, bits } if is_wanted(rel) => {
                let action = Action::ClearVisibility { heap_block, bits };
                self.change(rel, Fork::Visibility, visibility::map_block(heap_block), action, false);
            }
            // Only a logical slot from before the record could use the mapping, and a backup holds no slots.
            // PostgreSQL writes the file and removes it again at its next checkpoint.
            Effect::LogicalRewrite | Effect::ClearVisibility { .. } => {}
        })
        .map_err(|unsupported| RedoError::unsupported(record, unsupported))?;
        failed.map_or(Ok(()), |error| Err(RedoError::Memory(error)))
    }

    #[inline(always)]
    fn change(&mut self, rel: RelFile, fork: Fork, block: u32, action: Action, heap: bool) {
        let key = (rel, fork, block / RUN_PAGES);
        let slot = FxBuildHasher.hash_one((rel.number, key.2, fork as u8)) as usize % RECENT_RUNS;
        let mut index = self.recent[slot] as usize;
        if index < self.first_group || self.sorted.groups.get(index).is_none_or(|group| group.key != key) {
            index = self.group_of(key);
            self.recent[slot] = index as u32;
        }
        let group = &mut self.sorted.groups[index];
        if !matches!(action, Action::Redo { needs: Needs::Page, .. }) {
            group.grown = group.grown.max(block.saturating_add(1));
        }
        group.heap |= heap;
        group.changes.end += 1;
        self.unsorted.push((index as u32, Change { page: (block % RUN_PAGES) as u8, action }));
    }

    fn group_of(&mut self, key: RunKey) -> usize {
        let groups = &mut self.sorted.groups;
        *self.groups.entry(key).or_insert_with(|| {
            groups.push(Group { key, heap: false, grown: 0, changes: 0..0 });
            groups.len() as u32 - 1
        }) as usize
    }

    fn push_other(&mut self, record: &Record) -> Result<(), RedoError> {
        let major = self.rules.major;
        if !supports(major, record.rmgr(), record.kind()) {
            return Err(RedoError::unsupported(record, "its kind is unknown"));
        }
        if record.blocks().next().is_some() {
            return Err(RedoError::unsupported(record, "it refers to a block"));
        }
        let ends_stage = match (record.rmgr(), record.kind() & xact::KIND_MASK) {
            // These serve queries on a standby and logical decoding, and change no file.
            (Rmgr::STANDBY | Rmgr::LOGICAL_MESSAGE, _)
            | (Rmgr::TRANSACTION, xact::ASSIGNMENT | xact::INVALIDATIONS) => return Ok(()),
            (Rmgr::TRANSACTION, xact::PREPARE) => false,
            (Rmgr::TRANSACTION, _) => decoded(record, xact::parse(record, major))?.dropped().next().is_some(),
            (Rmgr::MULTIXACT | Rmgr::CLOG | Rmgr::COMMIT_TS | Rmgr::REPLICATION_ORIGIN, _) => false,
            _ => true,
        };
        self.sorted.others.push(self.sorted.records.push(record).map_err(RedoError::Memory)?);
        if ends_stage {
            self.close_stage();
        }
        Ok(())
    }

    fn close_stage(&mut self) {
        let Sorted { groups, changes, others, stages, .. } = &mut self.sorted;
        let mut start = changes.len() as u32;
        // So far a group's range has only counted its changes.
        for group in &mut groups[self.first_group..] {
            let count = group.changes.end;
            group.changes = start..start;
            start += count;
        }
        changes.resize(start as usize, Change { page: 0, action: Action::TruncateFreeSpace { slot: 0 } });
        for (index, change) in self.unsorted.drain(..) {
            let place = &mut groups[index as usize].changes.end;
            changes[*place as usize] = change;
            *place += 1;
        }
        stages.push(Stage {
            groups: self.first_group..groups.len(),
            others: self.first_other..others.len(),
            newest_xid: std::mem::replace(&mut self.newest_xid, Xid(0)),
        });
        (self.first_group, self.first_other) = (groups.len(), others.len());
        self.groups.clear();
    }
}
