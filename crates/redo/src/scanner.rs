//! Takes in sorted pieces of WAL in order, and decides what the records mean that are not about pages.

use std::ffi::OsStr;
use std::mem;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;

use pgreel_datadir::{ControlFile, Tablespace};
use pgreel_wal::typed::database::{self, Database};
use pgreel_wal::typed::xlog::{self, Parameters, Xlog};
use pgreel_wal::typed::{storage, tablespace, xact};
use pgreel_wal::{Fork, Lsn, Major, Record, RelFile, Rmgr};
use zerocopy::FromBytes;
use zerocopy::little_endian::U32;

use crate::batch::{Action, Batch, BatchFlags};
use crate::error::{decoded, wrong_length};
use crate::page::visibility;
use crate::pipeline::Pipeline;
use crate::sort::Sorted;
use crate::state::State;
use crate::{Options, RedoError, Statistics, Storage, free_space};

pub(crate) struct Scanner<'a> {
    options: &'a Options,
    major: Major,
    pub control: ControlFile,
    pub tablespaces: Vec<Tablespace>,
    /// The source and the result of each copy of a database's files.
    pub copies: Vec<(u32, u32)>,
    pub state: State<'a>,
    batch: Batch,
    pub pipeline: Pipeline<'a>,
    /// Where the backup is consistent, once that is known.
    pub backup_end: Option<Lsn>,
    pub statistics: Statistics,
}

impl<'a> Scanner<'a> {
    pub fn new(
        storage: &'a dyn Storage,
        pipeline: Pipeline<'a>,
        options: &'a Options,
    ) -> Result<Self, RedoError> {
        let Options { control, label, .. } = options;
        let backup_end = label.from_standby.then(|| control.min_recovery_point());
        if backup_end == Some(Lsn(0)) {
            return Err(RedoError::Plan(
                "the backup is from a standby, but its control file is not".to_owned(),
            ));
        }
        Ok(Self {
            options,
            major: control.major(),
            control: control.clone(),
            tablespaces: options.tablespaces.clone(),
            copies: Vec::new(),
            state: State::load(storage, control, label.timeline)?,
            batch: Batch::new(control.layout()),
            pipeline,
            backup_end,
            statistics: Statistics::default(),
        })
    }

    /// Takes in the next piece.
    pub fn take(&mut self, piece: Sorted) -> Result<(), RedoError> {
        let Some((first, _)) = piece.first else { return Ok(()) };
        if !self.batch.is_empty() && self.batch.memory() + piece.memory() > self.pipeline.budget {
            self.submit(first, false)?;
        }
        self.statistics.records += &piece.counts;
        self.statistics.changes += piece.changes.len() as u64;
        let piece = Arc::new(piece);
        for stage in &piece.stages {
            self.state.counters.saw_xid(stage.newest_xid);
            piece.groups[stage.groups.clone()].iter().for_each(|group| self.batch.change(&piece, group));
            piece.others[stage.others.clone()]
                .iter()
                .try_for_each(|&id| self.redo(&piece.records.get(id)))?;
        }
        Ok(())
    }

    /// Closes the batch, which holds everything before `lsn`, and begins the next. `last` says that few or no changes
    /// follow.
    pub fn submit(&mut self, lsn: Lsn, last: bool) -> Result<(), RedoError> {
        self.batch.flags = BatchFlags {
            hint_bits_logged: self.control.checksums_enabled() || self.control.wal_log_hints(),
            consistent: self.backup_end.is_some_and(|end| end <= lsn),
            last,
        };
        self.pipeline.submit(mem::replace(&mut self.batch, Batch::new(self.control.layout())))
    }

    #[inline]
    fn redo(&mut self, record: &Record) -> Result<(), RedoError> {
        match record.rmgr() {
            Rmgr::TRANSACTION => self.redo_transaction(record),
            Rmgr::XLOG => self.redo_xlog(record),
            Rmgr::STORAGE => self.redo_storage(record),
            Rmgr::DATABASE => self.redo_database(record),
            Rmgr::TABLESPACE => self.redo_tablespace(record),
            Rmgr::RELMAP => self.redo_relation_map(record),
            _ => self.state.redo(record),
        }
    }

    fn wants(&self, rel: RelFile) -> bool {
        self.options.filter.as_ref().is_none_or(|filter| filter.wants(rel))
    }

    #[inline]
    fn redo_transaction(&mut self, record: &Record) -> Result<(), RedoError> {
        if record.kind() & xact::KIND_MASK == xact::PREPARE {
            return self.state.prepare(record);
        }
        let outcome = decoded(record, xact::parse(record, self.major))?;
        for rel in outcome.dropped() {
            if self.wants(rel) {
                self.batch.drop_relation(rel);
            }
        }
        self.state.end_transaction(record, &outcome)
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
            Some(Xlog::EndOfRecovery { timeline, .. }) => {
                self.state.counters.timeline = timeline;
                Ok(())
            }
            _ => self.state.counters.redo_xlog(record),
        }
    }

    fn change_parameters(&mut self, record: &Record, parameters: &Parameters) -> Result<(), RedoError> {
        if parameters.wal_level == 0 {
            return Err(RedoError::MinimalWal(record.lsn()));
        }
        if (parameters.wal_log_hints != 0) != self.control.wal_log_hints() {
            self.submit(record.lsn(), false)?;
        }
        self.control.set_parameters(parameters);
        self.state.track_commit_times(self.control.track_commit_timestamp())
    }

    fn redo_storage(&mut self, record: &Record) -> Result<(), RedoError> {
        match decoded(record, storage::parse(record))? {
            storage::Storage::Create { rel, .. } | storage::Storage::Truncate { rel, .. }
                if !self.wants(rel) => {}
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
                    self.submit(record.lsn(), false)?;
                }
                self.copies.push((source_database, database));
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
