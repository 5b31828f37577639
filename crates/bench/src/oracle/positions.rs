//! The positions in a corpus at which a seal is most likely to go wrong.

use std::collections::BTreeMap;

use anyhow::Result;
use pgreel_wal::typed::xlog::{self, Xlog};
use pgreel_wal::typed::{storage, xact};
use pgreel_wal::{Fork, Lsn, PAGE_SIZE, Record, Rmgr};

use super::Archive;

/// A shutdown checkpoint's record is longer than this on every major.
const CHECKPOINT_LEN: u64 = 112;
const BTREE_SPLITS: [u8; 2] = [0x30, 0x40];
const MULTIXACT_CREATE: u8 = 0x20;
const MULTIXACT_TRUNCATE: u8 = 0x30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Anywhere,
    AtPageStart,
    AcrossPages,
    AtSegmentStart,
    AcrossSegments,
    InsideBtreeSplit,
    BeforeDropCommits,
    AfterPrepare,
    AfterMultixact,
    AfterTruncatedMultixacts,
    AfterUnloggedTable,
    AfterDatabaseFiles,
    AfterCheckpointOrSetting,
    AroundPromotion,
    /// A crash has cut the record before it short.
    AfterAbandonedRecord,
}

impl Kind {
    /// A full run must meet each of these.
    pub const REQUIRED: [Kind; 9] = [
        Kind::AtPageStart,
        Kind::AcrossPages,
        Kind::AtSegmentStart,
        Kind::AcrossSegments,
        Kind::InsideBtreeSplit,
        Kind::BeforeDropCommits,
        Kind::AfterPrepare,
        Kind::AfterMultixact,
        Kind::AfterUnloggedTable,
    ];
}

/// The starts of the records between the backup's end and the restore point `end`, by what it means to stop before them.
pub fn by_kind(archive: &Archive) -> Result<BTreeMap<Kind, Vec<Lsn>>> {
    let mut found: BTreeMap<Kind, Vec<Lsn>> = BTreeMap::new();
    let (mut is_consistent, mut after) = (false, Vec::new());
    archive.find(|record| {
        let parsed = xlog::parse(record)?;
        if is_consistent {
            let drops =
                xact::parse(record, archive.control.major())?.is_some_and(|it| it.dropped().next().is_some());
            let promotes = matches!(parsed, Some(Xlog::EndOfRecovery { .. }));
            let overwrites = (record.rmgr(), record.kind()) == (Rmgr::XLOG, xlog::OVERWRITE_CONTRECORD);
            let before = [
                drops.then_some(Kind::BeforeDropCommits),
                promotes.then_some(Kind::AroundPromotion),
                overwrites.then_some(Kind::AfterAbandonedRecord),
            ];
            for kind in after.iter().copied().chain(before.into_iter().flatten()) {
                found.entry(kind).or_default().push(record.lsn());
            }
        }
        after = kinds_after(record, archive.control.segment_size().bytes());
        is_consistent |= matches!(parsed, Some(Xlog::BackupEnd { start }) if start == archive.label.start);
        is_consistent |= archive.label.from_standby && record.end() >= archive.control.min_recovery_point();
        Ok(matches!(parsed, Some(Xlog::RestorePoint { name: b"end", .. })).then_some(()))
    })?;
    Ok(found)
}

fn kinds_after(record: &Record, segment_size: u64) -> Vec<Kind> {
    let room = |size: u64| record.end().0.next_multiple_of(size) - record.end().0;
    let place = match (room(segment_size), room(PAGE_SIZE as u64)) {
        (0, _) => Kind::AtSegmentStart,
        (..=CHECKPOINT_LEN, _) => Kind::AcrossSegments,
        (_, 0) => Kind::AtPageStart,
        (_, ..=CHECKPOINT_LEN) => Kind::AcrossPages,
        _ => Kind::Anywhere,
    };
    let makes_init_fork =
        || matches!(storage::parse(record), Ok(Some(storage::Storage::Create { fork: Fork::Init, .. })));
    let event = match (record.rmgr(), record.kind()) {
        (Rmgr::BTREE, kind) if BTREE_SPLITS.contains(&kind) => Some(Kind::InsideBtreeSplit),
        (Rmgr::TRANSACTION, kind) if kind & xact::KIND_MASK == xact::PREPARE => Some(Kind::AfterPrepare),
        (Rmgr::MULTIXACT, MULTIXACT_CREATE) => Some(Kind::AfterMultixact),
        (Rmgr::MULTIXACT, MULTIXACT_TRUNCATE) => Some(Kind::AfterTruncatedMultixacts),
        (Rmgr::STORAGE, _) if makes_init_fork() => Some(Kind::AfterUnloggedTable),
        (Rmgr::DATABASE, _) => Some(Kind::AfterDatabaseFiles),
        (Rmgr::XLOG, xlog::END_OF_RECOVERY) => Some(Kind::AroundPromotion),
        (Rmgr::XLOG, xlog::IMAGE | xlog::IMAGE_FOR_HINT | xlog::SWITCH) => None,
        (Rmgr::XLOG, _) => Some(Kind::AfterCheckpointOrSetting),
        _ => None,
    };
    [place].into_iter().chain(event).collect()
}
