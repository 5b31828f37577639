//! `wal dump`: records one by one.

use anyhow::Result;
use pgreel_datadir::Encoding;
use pgreel_history::{OwnedRecord, instant, postgres_time};
use pgreel_wal::typed::xlog::{self, Xlog};
use pgreel_wal::typed::{database, storage, xact};
use pgreel_wal::{Fork, Lsn, Major, Record, RelFile, Rmgr, Xid};
use serde::Serialize;

use super::{Source, kinds};

/// A record must meet every condition that is set.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    pub rmgrs: Vec<Rmgr>,
    pub xid: Option<Xid>,
    /// These three must hold for one and the same block reference.
    pub relation: Option<RelFile>,
    pub block: Option<u32>,
    pub fork: Option<Fork>,
    pub with_image: bool,
}

#[derive(Debug, Serialize)]
pub struct Line {
    pub lsn: Lsn,
    pub prev: Lsn,
    pub xid: Xid,
    pub rmgr: String,
    pub kind: String,
    /// Of the whole record, images included.
    pub bytes: usize,
    pub image_bytes: usize,
    pub blocks: Vec<BlockReference>,
    /// For a person to read. Empty for records about pages.
    pub detail: String,
}

#[derive(Debug, Serialize)]
pub struct BlockReference {
    pub id: u8,
    /// Tablespace, database and file number.
    pub relation: String,
    pub fork: &'static str,
    pub block: u32,
    pub image_bytes: Option<usize>,
}

impl Filter {
    fn admits(&self, record: &Record) -> bool {
        let is_about_blocks = self.relation.is_some() || self.block.is_some() || self.fork.is_some();
        (self.rmgrs.is_empty() || self.rmgrs.contains(&record.rmgr()))
            && self.xid.is_none_or(|xid| xid == record.xid())
            && (!self.with_image || record.blocks().any(|block| block.image.is_some()))
            && (!is_about_blocks
                || record.blocks().any(|block| {
                    self.relation.is_none_or(|rel| rel == block.rel)
                        && self.block.is_none_or(|number| number == block.number)
                        && self.fork.is_none_or(|fork| fork == block.fork)
                }))
    }
}

/// Gives `emit` each record that passes, in order, while it returns true.
pub fn dump(source: &Source, filter: &Filter, mut emit: impl FnMut(Line) -> Result<bool>) -> Result<()> {
    let keep = |kept: &mut Vec<OwnedRecord>, record: &Record| {
        if source.range.contains(&record.lsn()) && filter.admits(record) {
            kept.push(OwnedRecord::new(record));
        }
    };
    let mut more = Ok(true);
    source.scan(source.numbers_in_range(), keep, |_, kept| {
        for record in kept {
            more = emit(line(&record.record(), source.identity.major));
            if !matches!(more, Ok(true)) {
                return Ok(false);
            }
        }
        Ok(true)
    })?;
    more.map(drop)
}

fn line(record: &Record, major: Major) -> Line {
    let reference = |block: pgreel_wal::Block| BlockReference {
        id: block.id,
        relation: block.rel.to_string(),
        fork: block.fork.name(),
        block: block.number,
        image_bytes: block.image.map(|image| image.bytes.len()),
    };
    let blocks: Vec<BlockReference> = record.blocks().map(reference).collect();
    Line {
        lsn: record.lsn(),
        prev: record.prev(),
        xid: record.xid(),
        rmgr: record.rmgr().to_string(),
        kind: kinds::name(major, record.rmgr(), kinds::kind_of(record)),
        bytes: record.written_len(),
        image_bytes: blocks.iter().filter_map(|block| block.image_bytes).sum(),
        blocks,
        detail: detail(record, major).unwrap_or_default(),
    }
}

fn detail(record: &Record, major: Major) -> Option<String> {
    if let Some(outcome) = xact::parse(record, major).ok()? {
        let dropped: String = outcome.dropped().map(|rel| format!("; drops {rel}")).collect();
        return Some(format!("{} at {}{dropped}", outcome.xid, postgres_time(instant(outcome.time))));
    }
    Some(
        match (
            xlog::parse(record).ok()?.map(Xlog::widen),
            storage::parse(record).ok()?,
            database::parse(record).ok()?,
        ) {
            (Some(Xlog::FullCheckpoint { checkpoint, .. }), ..) => {
                format!("redo {}; timeline {}", Lsn(checkpoint.redo.get()), checkpoint.timeline)
            }
            (Some(Xlog::RestorePoint { name, .. }), ..) => {
                format!("{:?}", Encoding::of_shared_name(name, []).decode(name))
            }
            (Some(Xlog::BackupEnd { start }), ..) => format!("started at {start}"),
            (Some(Xlog::EndOfRecovery { timeline, previous, .. }), ..) => {
                format!("timeline {previous} to {timeline}")
            }
            (_, Some(storage::Storage::Create { rel, fork }), _) => format!("{rel} fork {}", fork.name()),
            (_, Some(storage::Storage::Truncate { rel, blocks, .. }), _) => {
                format!("{rel} to {blocks} blocks")
            }
            (
                ..,
                Some(
                    database::Database::Copy { database, .. }
                    | database::Database::Create { database, .. }
                    | database::Database::Drop { database, .. },
                ),
            ) => {
                format!("database {database}")
            }
            _ => return None,
        },
    )
}
