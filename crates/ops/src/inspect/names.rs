//! Reading WAL with the names of the moment at hand. They start from a backup, and again from the next after a gap.

use std::collections::BTreeSet;

use pgreel_base::{Progress, Result};
use pgreel_history::OwnedRecord;
use pgreel_repo::backup::BackupInfo;
use pgreel_snapshot::catalog::{CatalogFiles, Catalogs, Edit, Follower};
use pgreel_wal::typed::xact::{self, Outcome};
use pgreel_wal::{Block, Lsn, Major, Record};

use super::Source;

/// What every pass over the WAL starts from.
pub(super) struct NameOrigin<'a> {
    source: &'a Source,
    backups: &'a [BackupInfo],
    /// The catalogs of the first of the backups.
    first: Catalogs,
    files: CatalogFiles,
}

/// One pass.
pub(super) struct Names<'a> {
    origin: &'a NameOrigin<'a>,
    pub follower: Follower,
    /// The backups that begin after the segment that was entered last.
    ahead: &'a [BackupInfo],
    /// Whether the catalogs go back to a backup, and so are complete.
    pub are_complete: bool,
    /// How often the catalogs were begun anew.
    pub restarts: u32,
    /// The index in the source of the segment that was entered last.
    entered: Option<usize>,
    /// The files that catalogs were in before the last restart.
    earlier_files: CatalogFiles,
}

/// Tells the threads that read which records [`Names`] need.
#[derive(Clone, Copy)]
pub(super) struct NameRecords<'a> {
    files: &'a CatalogFiles,
    major: Major,
}

impl NameRecords<'_> {
    #[inline]
    pub fn include(&self, record: &Record, first_block: Option<&Block>) -> bool {
        self.files.concern(record, first_block)
            || matches!(xact::parse(record, self.major), Ok(Some(outcome)) if outcome.invalidates || !outcome.committed)
    }
}

impl<'a> NameOrigin<'a> {
    /// For names from `begin` on, which is the start of a backup if there is an early enough one.
    pub fn new(source: &'a Source, begin: Lsn) -> Result<NameOrigin<'a>> {
        let count_before = |lsn: Lsn| source.backups.partition_point(|backup| backup.start_lsn < lsn);
        let mut backups = &source.backups[count_before(begin)..count_before(source.range.end.max(begin))];
        let first = loop {
            let Some(backup) = backups.first() else { break Catalogs::default() };
            match source.catalogs_of(backup)? {
                Some(catalogs) => break catalogs,
                None => backups = &backups[1..],
            }
        };
        Ok(NameOrigin { source, backups, files: first.files().clone(), first })
    }

    pub fn begin_pass(&self) -> Names<'_> {
        Names {
            origin: self,
            follower: Follower::default(),
            ahead: self.backups,
            are_complete: false,
            restarts: 0,
            entered: None,
            earlier_files: CatalogFiles::default(),
        }
    }

    /// Runs a pass, and again if a catalog turned out to be in a file whose records were not kept.
    pub fn repeat<T>(&mut self, mut pass: impl FnMut(&mut Names) -> Result<T>) -> Result<T> {
        loop {
            let mut names = self.begin_pass();
            let result = pass(&mut names)?;
            let mut seen = names.earlier_files;
            seen.add(names.follower.catalogs.files());
            if !self.files.add(&seen) {
                return Ok(result);
            }
        }
    }

    /// Finds the files that catalogs move to in these segments, so that a longer pass need not be repeated.
    pub fn find_files(&mut self, numbers: &BTreeSet<u64>, progress: &dyn Progress) -> Result<()> {
        self.repeat(|names| {
            names.scan_catalogs(numbers, progress, |names, _, records| {
                for record in records {
                    if let Some((outcome, edits)) = names.take(&record.record()) {
                        names.follower.settle(&edits, outcome.committed);
                    }
                }
            })
        })
    }
}

impl<'a> Names<'a> {
    pub fn records(&self) -> NameRecords<'a> {
        NameRecords { files: &self.origin.files, major: self.origin.source.identity.major }
    }

    pub fn catalogs(&self) -> &Catalogs {
        &self.follower.catalogs
    }

    /// As [`Source::scan`]. `consume` must [`take`](Self::take) the [`records`](Self::records) that are needed.
    pub fn scan<A: Default + Send>(
        &mut self,
        numbers: &BTreeSet<u64>,
        progress: &dyn Progress,
        gather: impl Fn(&mut A, &Record) + Sync,
        mut consume: impl FnMut(&mut Self, u64, A),
    ) -> Result<()> {
        let source = self.origin.source;
        let size = source.identity.segment_size.bytes();
        let numbers: Vec<u64> = numbers.iter().copied().filter(|&number| source.has(number)).collect();
        progress.begin("reading", numbers.len() as u64 * size);
        let mut last = None;
        source.scan(&numbers, gather, |number, gathered| {
            if last.replace(number) != Some(number) {
                progress.advance(size);
                self.enter(number)?;
            }
            consume(self, number, gathered);
            Ok(true)
        })
    }

    /// A [`scan`](Self::scan) for nothing but the records that names need, up to the end of the range.
    pub fn scan_catalogs(
        &mut self,
        numbers: &BTreeSet<u64>,
        progress: &dyn Progress,
        consume: impl FnMut(&mut Self, u64, Vec<OwnedRecord>),
    ) -> Result<()> {
        let (needed, end) = (self.records(), self.origin.source.range.end);
        let keep = |kept: &mut Vec<OwnedRecord>, record: &Record| {
            if record.lsn() < end && needed.include(record, record.blocks().next().as_ref()) {
                kept.push(OwnedRecord::new(record));
            }
        };
        self.scan(numbers, progress, keep, consume)
    }

    /// Takes in a record. If it ends a transaction, gives its edits, which the caller must settle.
    pub fn take<'r>(&mut self, record: &Record<'r>) -> Option<(Outcome<'r>, Vec<Edit>)> {
        let Ok(Some(outcome)) = xact::parse(record, self.origin.source.identity.major) else {
            self.follower.apply(record);
            return None;
        };
        Some((outcome, self.follower.take_edits(&outcome)))
    }

    fn enter(&mut self, number: u64) -> Result<()> {
        let source = self.origin.source;
        let index = source.numbers.partition_point(|&other| other < number);
        let last = self.entered.replace(index).unwrap_or(index);
        // Whatever happened in a gap is unknown, so nothing from before it can be trusted.
        if !source.is_unbroken(source.numbers[last], number) {
            self.restart(false);
            self.follower = Follower::default();
        }
        let first_segment = |backup: &BackupInfo| source.identity.segment_size.number_of(backup.start_lsn);
        let passed;
        (passed, self.ahead) =
            self.ahead.split_at(self.ahead.partition_point(|it| first_segment(it) <= number));
        // Between such a backup and here no segment changed a catalog, or it would have been entered.
        for backup in passed.iter().filter(|backup| source.is_unbroken(first_segment(backup), number)) {
            if self.are_complete {
                break;
            }
            let is_first = backup.id == self.origin.backups[0].id;
            let catalogs =
                if is_first { Some(self.origin.first.clone()) } else { source.catalogs_of(backup)? };
            if let Some(catalogs) = catalogs {
                self.restart(true);
                self.follower.catalogs = catalogs;
            }
        }
        Ok(())
    }

    /// Call it before the catalogs are replaced.
    fn restart(&mut self, are_complete: bool) {
        self.earlier_files.add(self.follower.catalogs.files());
        self.are_complete = are_complete;
        self.restarts += 1;
    }
}
