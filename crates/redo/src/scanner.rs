//! Reads the WAL in order, and decides what each record means.

use std::ffi::OsStr;
use std::mem;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use pgreel_datadir::{BackupLabel, ControlFile, Tablespace};
use pgreel_wal::typed::database::{self, Database};
use pgreel_wal::typed::xlog::{self, FullCheckpoint, Parameters, Xlog};
use pgreel_wal::typed::{storage, tablespace, xact};
use pgreel_wal::{Fork, Lsn, Major, Origin, Reader, Record, RelFile, Rmgr, Timeline};
use zerocopy::FromBytes;
use zerocopy::little_endian::U32;

use crate::arena::Arena;
use crate::batch::{Action, Batch, BatchFlags, Needs};
use crate::error::{decoded, wrong_length};
use crate::page::{self, Effect, visibility};
use crate::pipeline::Pipeline;
use crate::state::State;
use crate::{Handover, Options, RedoError, Statistics, Storage, free_space, supports};

/// The checkpoint to hand over at, and the end of its record.
pub(crate) struct Reached(FullCheckpoint, Lsn);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    BeforeStart,
    Replaying,
    /// Between the redo pointer and the checkpoint's record, which PostgreSQL will replay.
    AfterRedo,
}

pub(crate) struct Scanner<'a> {
    options: &'a Options,
    major: Major,
    stage: Stage,
    control: ControlFile,
    tablespaces: Vec<Tablespace>,
    state: State<'a>,
    batch: Batch,
    pipeline: Pipeline<'a>,
    /// Where the backup is consistent, once that is known.
    backup_end: Option<Lsn>,
    statistics: Statistics,
}

impl<'a> Scanner<'a> {
    pub fn new(
        storage: &'a dyn Storage,
        pipeline: Pipeline<'a>,
        options: &'a Options,
    ) -> Result<Self, RedoError> {
        let Options { control, label, redo, checkpoint, .. } = options;
        if !(label.start <= *redo && redo <= checkpoint) {
            return Err(RedoError::Plan(format!(
                "the backup's start {}, the redo pointer {redo} and the checkpoint {checkpoint} are out of order",
                label.start
            )));
        }
        let backup_end = label.from_standby.then(|| control.min_recovery_point());
        if backup_end == Some(Lsn(0)) {
            return Err(RedoError::Plan(
                "the backup is from a standby, but its control file is not".to_owned(),
            ));
        }
        Ok(Self {
            options,
            major: control.major(),
            stage: Stage::BeforeStart,
            control: control.clone(),
            tablespaces: options.tablespaces.clone(),
            state: State::load(storage, control)?,
            batch: Batch::new(control.layout(), Arena::new(pipeline.budget).map_err(RedoError::Memory)?),
            pipeline,
            backup_end,
            statistics: Statistics::default(),
        })
    }

    /// Takes in the next pages of WAL.
    pub fn scan(&mut self, reader: &mut Reader, pages: &[u8]) -> Result<Option<Reached>, RedoError> {
        if reader.origin().is_none()
            && let Ok(origin) = Origin::parse(pages)
            && (origin.system_id, origin.major) != (self.control.system_id(), self.major)
        {
            return Err(RedoError::Plan("the WAL belongs to another cluster than the backup".to_owned()));
        }
        let mut records = reader.feed(pages);
        while let Some(record) = records.next_record().map_err(RedoError::Wal)? {
            if self.stage == Stage::Replaying && record.lsn() < self.options.redo {
                self.redo(&record)?;
            } else if let Some(reached) = self.pass_boundary(&record)? {
                return Ok(Some(reached));
            }
        }
        Ok(None)
    }

    pub fn finish(mut self, Reached(checkpoint, end): &Reached) -> Result<Handover, RedoError> {
        let Options { label, redo, checkpoint: lsn, .. } = self.options;
        self.state.finish(checkpoint)?;
        self.statistics += &self.pipeline.finish()?;
        self.statistics.wal_bytes = redo.0 - label.start.0;
        self.control.set_restartpoint(checkpoint, *lsn, *end);
        // With "primary" the server would wait for an end-of-backup record that never comes.
        let timeline = Timeline(checkpoint.timeline.get());
        let label = BackupLabel { start: *redo, checkpoint: *lsn, timeline, from_standby: true };
        Ok(Handover {
            control: self.control,
            label,
            tablespaces: self.tablespaces,
            statistics: self.statistics,
        })
    }

    /// Handles the first record to replay, and those that are not replayed.
    fn pass_boundary(&mut self, record: &Record) -> Result<Option<Reached>, RedoError> {
        let Options { label: BackupLabel { start, .. }, redo, checkpoint: wanted, .. } = *self.options;
        let lsn = record.lsn();
        if self.stage == Stage::BeforeStart {
            if lsn < start {
                return Ok(None);
            }
            if lsn > start {
                return Err(RedoError::Plan(format!("the WAL has no record at the backup's start, {start}")));
            }
            self.stage = Stage::Replaying;
            if lsn < redo {
                return self.redo(record).map(|()| None);
            }
        }
        if self.stage == Stage::Replaying {
            if self.backup_end.is_none_or(|end| end > redo) {
                return Err(RedoError::Plan(format!(
                    "the redo pointer {redo} lies before the end of the backup"
                )));
            }
            self.stage = Stage::AfterRedo;
            self.submit(lsn)?;
        }
        if lsn < wanted {
            return Ok(None);
        }
        match xlog::parse(record).ok().flatten().map(Xlog::widen) {
            Some(Xlog::FullCheckpoint { checkpoint, .. }) if lsn == wanted && checkpoint.redo == redo.0 => {
                Ok(Some(Reached(checkpoint, record.end())))
            }
            _ => Err(RedoError::Plan(format!(
                "there is no checkpoint at {wanted} with the redo pointer {redo}"
            ))),
        }
    }

    /// Closes the batch, which holds everything before `lsn`, and begins the next.
    fn submit(&mut self, lsn: Lsn) -> Result<(), RedoError> {
        self.batch.flags = BatchFlags {
            hint_bits_logged: self.control.checksums_enabled() || self.control.wal_log_hints(),
            consistent: self.backup_end.is_some_and(|end| end <= lsn),
            last: self.stage == Stage::AfterRedo,
        };
        let (layout, budget) = (self.control.layout(), self.pipeline.budget);
        let stand_in = Batch::new(layout, Arena::new(0).map_err(RedoError::Memory)?);
        let free = self.pipeline.submit(mem::replace(&mut self.batch, stand_in))?;
        if self.stage != Stage::AfterRedo {
            // An arena that was made for one oversized record is not kept.
            let arena =
                free.filter(|arena| arena.capacity() == budget).map_or_else(|| Arena::new(budget), Ok);
            self.batch = Batch::new(layout, arena.map_err(RedoError::Memory)?);
        }
        Ok(())
    }

    #[inline]
    fn redo(&mut self, record: &Record) -> Result<(), RedoError> {
        self.state.saw_xid(record.xid());
        let space = Arena::space_for(record);
        if self.batch.memory() + space > self.pipeline.budget {
            self.make_room(record, space)?;
        }
        match (record.rmgr(), record.kind()) {
            (Rmgr::XLOG, xlog::IMAGE | xlog::IMAGE_FOR_HINT) => self.change_pages(record)?,
            (Rmgr::GENERIC, _) => self.change_pages(record)?,
            (rmgr, _) if (Rmgr::HEAP2..=Rmgr::BRIN).contains(&rmgr) => self.change_pages(record)?,
            _ => self.redo_other(record)?,
        }
        self.statistics.records.count(record);
        Ok(())
    }

    #[cold]
    fn make_room(&mut self, record: &Record, space: usize) -> Result<(), RedoError> {
        if !self.batch.is_empty() {
            self.submit(record.lsn())?;
        }
        if self.batch.records.len() + space > self.batch.records.capacity() {
            self.batch.records = Arena::new(space.max(self.pipeline.budget)).map_err(RedoError::Memory)?;
        }
        Ok(())
    }

    #[inline]
    fn change_pages(&mut self, record: &Record) -> Result<(), RedoError> {
        let (batch, changes) = (&mut self.batch, &mut self.statistics.changes);
        let heap = matches!(record.rmgr(), Rmgr::HEAP | Rmgr::HEAP2);
        let mut stored = None;
        page::inspect(record, self.major, &mut |effect| match effect {
            Effect::Block { id, action } => {
                let block = record.block(id).expect("inspect reports only blocks that the record has");
                let needs = match action {
                    page::Action::Replace => Needs::Nothing,
                    page::Action::Edit => Needs::Page,
                    page::Action::EditOrEmpty => Needs::PageOrZeros,
                };
                let record = *stored.get_or_insert_with(|| batch.records.push(record));
                batch.change(
                    block.rel,
                    block.fork,
                    block.number,
                    Action::Redo { record, block_id: id, needs },
                    heap,
                );
                *changes += 1;
            }
            Effect::ClearVisibility { rel, heap_block, bits } => {
                let action = Action::ClearVisibility { heap_block, bits };
                batch.change(rel, Fork::Visibility, visibility::map_block(heap_block), action, false);
                *changes += 1;
            }
            // Only a logical slot from before the record could use the mapping, and a backup holds no slots.
            // PostgreSQL writes the file and removes it again at its next checkpoint.
            Effect::LogicalRewrite => {}
        })
        .map_err(|unsupported| RedoError::unsupported(record, unsupported))
    }

    fn redo_other(&mut self, record: &Record) -> Result<(), RedoError> {
        if !supports(self.major, record.rmgr(), record.kind()) {
            return Err(RedoError::unsupported(record, "its kind is unknown"));
        }
        if record.blocks().next().is_some() {
            return Err(RedoError::unsupported(record, "it refers to a block"));
        }
        match record.rmgr() {
            Rmgr::TRANSACTION => self.redo_transaction(record),
            Rmgr::XLOG => self.redo_xlog(record),
            Rmgr::STORAGE => self.redo_storage(record),
            Rmgr::DATABASE => self.redo_database(record),
            Rmgr::TABLESPACE => self.redo_tablespace(record),
            Rmgr::RELMAP => self.redo_relation_map(record),
            // These serve queries on a standby and logical decoding, and change no file.
            Rmgr::STANDBY | Rmgr::LOGICAL_MESSAGE => Ok(()),
            _ => self.state.redo(record),
        }
    }

    fn redo_transaction(&mut self, record: &Record) -> Result<(), RedoError> {
        match record.kind() & xact::KIND_MASK {
            xact::PREPARE => self.state.prepare(record),
            xact::ASSIGNMENT | xact::INVALIDATIONS => Ok(()),
            _ => {
                let outcome = decoded(record, xact::parse(record, self.major))?;
                outcome.dropped().for_each(|rel| self.batch.drop_relation(rel));
                self.state.end_transaction(record, &outcome)
            }
        }
    }

    fn redo_xlog(&mut self, record: &Record) -> Result<(), RedoError> {
        let parsed = xlog::parse(record).map_err(|malformed| RedoError::unsupported(record, malformed))?;
        match parsed.map(Xlog::widen) {
            Some(Xlog::FullCheckpoint { checkpoint, shutdown }) => {
                self.state.checkpoint(&checkpoint, shutdown)
            }
            Some(Xlog::Parameters(parameters)) => self.change_parameters(record, parameters),
            Some(Xlog::BackupEnd { start }) if start == self.options.label.start => {
                self.backup_end.get_or_insert(record.end());
                Ok(())
            }
            // The rest concern the WAL itself, or counters and states that the last checkpoint supplies.
            _ => Ok(()),
        }
    }

    fn change_parameters(&mut self, record: &Record, parameters: &Parameters) -> Result<(), RedoError> {
        if parameters.wal_level == 0 {
            return Err(RedoError::MinimalWal(record.lsn()));
        }
        if (parameters.wal_log_hints != 0) != self.control.wal_log_hints() {
            self.submit(record.lsn())?;
        }
        self.control.set_parameters(parameters);
        self.state.track_commit_times(self.control.track_commit_timestamp())
    }

    fn redo_storage(&mut self, record: &Record) -> Result<(), RedoError> {
        match decoded(record, storage::parse(record))? {
            storage::Storage::Create { rel, fork } => self.batch.create(rel, fork),
            storage::Storage::Truncate { rel, blocks, main, visibility, free_space } => {
                self.batch.create(rel, Fork::Main);
                if main {
                    self.batch.truncate(rel, Fork::Main, blocks);
                }
                if visibility {
                    let length = blocks.div_ceil(visibility::HEAP_BLOCKS_PER_PAGE);
                    let partial = !blocks.is_multiple_of(visibility::HEAP_BLOCKS_PER_PAGE);
                    let tail = partial.then_some(Action::TruncateVisibility { heap_blocks: blocks });
                    self.truncate_map(rel, Fork::Visibility, length, tail);
                }
                if free_space {
                    let (length, slot) = free_space::truncation(blocks);
                    let tail = slot.map(|slot| Action::TruncateFreeSpace { slot });
                    self.truncate_map(rel, Fork::FreeSpace, length, tail);
                }
            }
        }
        Ok(())
    }

    /// `tail` clears the part of the map's last page that is about blocks which are gone.
    fn truncate_map(&mut self, rel: RelFile, fork: Fork, length: u32, tail: Option<Action>) {
        self.batch.truncate(rel, fork, length);
        if let Some(action) = tail {
            self.batch.clear_tail(rel, fork, length - 1, action);
            self.statistics.changes += 1;
        }
    }

    fn redo_database(&mut self, record: &Record) -> Result<(), RedoError> {
        match decoded(record, database::parse(record))? {
            Database::Create { database, tablespace } => self.batch.create_database((tablespace, database)),
            Database::Copy { database, tablespace, source_database, source_tablespace } => {
                let source = (source_tablespace, source_database);
                if self.batch.changes_relations_of(source) {
                    self.submit(record.lsn())?;
                }
                self.batch.copy_database(source, (tablespace, database));
            }
            Database::Drop { database, tablespaces } => {
                tablespaces
                    .into_iter()
                    .for_each(|tablespace| self.batch.drop_database((tablespace, database)));
            }
        }
        Ok(())
    }

    fn redo_tablespace(&mut self, record: &Record) -> Result<(), RedoError> {
        match decoded(record, tablespace::parse(record))? {
            tablespace::Tablespace::Create { oid, path } => {
                let location = (!path.is_empty()).then(|| PathBuf::from(OsStr::from_bytes(path)));
                if self.tablespaces.iter().all(|known| known.oid != oid) {
                    self.tablespaces.extend(location.clone().map(|location| Tablespace { oid, location }));
                }
                self.batch.create_tablespace(oid, location);
            }
            tablespace::Tablespace::Drop { oid } => {
                self.tablespaces.retain(|known| known.oid != oid);
                self.batch.drop_tablespace(oid);
            }
        }
        Ok(())
    }

    fn redo_relation_map(&mut self, record: &Record) -> Result<(), RedoError> {
        let expected = self.major.relation_map_len();
        match <[U32; 3]>::ref_from_prefix(record.main_data()) {
            Ok(([database, tablespace, length], map))
                if length.get() as usize == expected && map.len() == expected =>
            {
                self.batch.write_file((tablespace.get(), database.get()), "pg_filenode.map", map.to_vec());
                Ok(())
            }
            _ => Err(wrong_length(record)),
        }
    }
}
