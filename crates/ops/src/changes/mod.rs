//! The rows that one transaction changed, for `diff` and `undo`.
//!
//! The WAL says which heap pages the transaction wrote. Two servers read those pages, one just before the commit record
//! and one just after, and what only one of them sees is the change. So no tuple is decoded here: visibility, types
//! and TOAST are PostgreSQL's work.

mod catalog;
mod commit;
mod footprint;
mod lineage;
mod pairing;
mod sides;
mod spool;

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::{Context, Result};
use pgreel_base::{Error, ErrorKind, Progress, refused};
use pgreel_history::{ClusterHistory, FullXid};
use pgreel_repo::SystemId;
use pgreel_wal::{Lsn, Timeline, Xid};
use serde::Serialize;

pub use catalog::OtherChange;
pub(crate) use catalog::Table;
pub use pairing::Counts;
pub(crate) use pairing::Lines;

use crate::past::{self, Past};
use crate::typed_name::{TypedName, spelled_name};
use crate::verbatim::{self, Charset, Session};
use catalog::Findings;
use commit::Commit;
use footprint::Footprint;
use lineage::Lineage;
use pairing::Pairing;
use sides::Sides;
use spool::Spool;

pub struct Request {
    pub xid: FullXid,
    pub timeline: Option<Timeline>,
    /// Only these tables, as a person typed them. All if there is none.
    pub tables: Vec<String>,
    pub host: past::Request,
}

#[derive(Clone, Debug, Serialize)]
pub struct Transaction {
    pub system_id: SystemId,
    pub timeline: Timeline,
    pub xid: Xid,
    /// Of the commit.
    pub time: jiff::Timestamp,
    /// Of the commit record.
    pub lsn: Lsn,
    /// Absent if it wrote to no database's own tables.
    pub database: Option<String>,
    #[serde(skip)]
    pub(crate) stored_database_name: Option<Vec<u8>>,
    pub database_oid: Option<u32>,
}

/// A transaction whose tables are known, and whose rows have not been read yet.
pub struct Comparison<'a> {
    pub transaction: Transaction,
    /// With its subtransactions.
    pub(crate) xids: Vec<Xid>,
    request: &'a Request,
    footprint: Footprint,
    findings: Findings,
    sides: Sides,
    _servers: [Past; 2],
}

/// The rows are in a scratch file, and the servers are gone.
pub struct Changes {
    pub transaction: Transaction,
    /// Those with a changed row, by name.
    pub tables: Vec<TableChanges>,
    pub others: BTreeSet<OtherChange>,
    pub(crate) charset: Charset,
    spool: Spool,
}

pub struct TableChanges {
    pub schema: String,
    pub name: String,
    pub columns: Vec<String>,
    /// The indexes of the columns that identify a row, if any do.
    pub key: Vec<usize>,
    pub counts: Counts,
    pub(crate) table: Table,
    changes: Range<u64>,
    lookalikes: Range<u64>,
}

/// The text of each column, with `None` for NULL.
pub type Row = Vec<Option<String>>;

pub struct RowChange {
    pub old: Option<Row>,
    pub new: Option<Row>,
}

impl OtherChange {
    /// The schema and the name.
    pub fn table(&self) -> Option<[&str; 2]> {
        match self {
            OtherChange::TableReplaced { schema, name }
            | OtherChange::TableCreated { schema, name }
            | OtherChange::TableAltered { schema, name } => Some([schema, name]),
            OtherChange::CatalogChanged { .. } => None,
        }
    }
}

impl std::fmt::Display for OtherChange {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let table = self.table().map(|[schema, name]| spelled_name(schema, name)).unwrap_or_default();
        match self {
            OtherChange::TableReplaced { .. } => {
                write!(
                    f,
                    "dropped, truncated, rewrote or renamed {table}, or changed its columns or partitions"
                )
            }
            OtherChange::TableCreated { .. } => write!(f, "created {table}"),
            OtherChange::TableAltered { .. } => write!(f, "altered {table}"),
            OtherChange::CatalogChanged { catalog } if catalog.starts_with("pg_largeobject") => {
                write!(f, "changed large objects in {catalog}")
            }
            OtherChange::CatalogChanged { catalog } => write!(f, "changed a definition in {catalog}"),
        }
    }
}

impl<'a> Comparison<'a> {
    pub fn begin(
        history: &ClusterHistory,
        request: &'a Request,
        progress: &dyn Progress,
    ) -> Result<Comparison<'a>> {
        let commit = Commit::find(history, request.xid, request.timeline)?;
        commit.before.warn_of_backups(history);
        let past::Request { memory, cache, .. } = request.host;
        let half = past::Request { memory: memory / 2, cache: cache / 2, ..request.host.clone() };
        let before = Past::open(history, &commit.before, &half, progress)?;
        let after = Past::open(history, &commit.after, &half, progress)?;
        let footprint = Footprint::read(&commit, &request.host.scratch, progress)?;
        let database = match footprint.database() {
            Some(oid) => {
                let found = verbatim::databases(&before)?.into_iter().find(|database| database.oid == oid);
                Some(found.with_context(|| format!("database {oid} cannot be read"))?)
            }
            None => None,
        };
        let (database, stored_database_name) = database.map(|it| (it.name, it.stored_name)).unzip();
        let session = |past: &Past| {
            Session::open(past, stored_database_name.as_deref().unwrap_or(past.any_database().as_bytes()))
        };
        let mut sides = Sides::new(session(&before)?, session(&after)?);
        let findings = catalog::examine(&mut sides, &footprint)?;
        let transaction = Transaction {
            system_id: history.cluster.identity().system_id,
            timeline: commit.before.wal.timeline(),
            xid: request.xid.xid(),
            time: commit.time,
            lsn: commit.lsn,
            database,
            stored_database_name,
            database_oid: footprint.database(),
        };
        let mut comparison = Comparison {
            transaction,
            xids: commit.xids,
            request,
            footprint,
            findings,
            sides,
            _servers: [before, after],
        };
        comparison.keep_named_tables()?;
        Ok(comparison)
    }

    /// What the transaction did besides changing rows. If tables were named, only what it did to those.
    pub fn others(&self) -> &BTreeSet<OtherChange> {
        &self.findings.others
    }

    /// The tables whose rows can be compared, as a person would type them.
    pub(crate) fn written_tables(&self) -> impl Iterator<Item = String> {
        let (charset, tables) = (self.sides.charset(), self.findings.written.iter().map(|it| &it.table));
        tables.map(|table| spelled_name(&charset.show(&table.schema), &charset.show(&table.name)))
    }

    fn keep_named_tables(&mut self) -> Result<()> {
        if self.request.tables.is_empty() {
            return Ok(());
        }
        let (xid, charset) = (self.request.xid.xid(), self.sides.charset().clone());
        let name_of = |table: &Table| [charset.show(&table.schema), charset.show(&table.name)];
        let Findings { written, others } = &mut self.findings;
        let redefined = others.iter().filter_map(|change| Some(change.table()?.map(String::from)));
        let all: BTreeSet<_> = written.iter().map(|it| name_of(&it.table)).chain(redefined).collect();
        let (all, mut chosen) = (Vec::from_iter(all), Vec::new());
        let list = |tables: &[&[String; 2]]| {
            tables.iter().map(|[schema, name]| spelled_name(schema, name)).collect::<Vec<_>>().join(", ")
        };
        let database = self.transaction.database.as_deref().unwrap_or_default();
        for typed in &self.request.tables {
            match TypedName::new(typed).choose(&all, |[schema, name]| [database, schema, name])[..] {
                [table] => chosen.push(table.each_ref().map(String::as_str)),
                [] if all.is_empty() => return Err(refused!("transaction {xid} changed no table").into()),
                [] => {
                    return Err(refused!("transaction {xid} did not change a table {typed}")
                        .with_detail(format!("It changed {}.", list(&Vec::from_iter(&all))))
                        .with_hint("a partition counts as part of its partitioned table.")
                        .into());
                }
                ref several => {
                    return Err(Error::new(
                        ErrorKind::Ambiguous,
                        format!("{typed} could mean {}", list(several)),
                    )
                    .with_hint("give the schema too.")
                    .into());
                }
            }
        }
        written.retain(|it| chosen.contains(&name_of(&it.table).each_ref().map(String::as_str)));
        others.retain(|change| change.table().is_some_and(|table| chosen.contains(&table)));
        Ok(())
    }

    /// Reads the changed rows.
    pub fn finish(self, progress: &dyn Progress) -> Result<Changes> {
        self.read(false, progress)
    }

    /// Also reads [`Changes::lookalikes`], which costs a pass over each table that has no key.
    pub(crate) fn finish_with_lookalikes(self, progress: &dyn Progress) -> Result<Changes> {
        self.read(true, progress)
    }

    fn read(mut self, with_lookalikes: bool, progress: &dyn Progress) -> Result<Changes> {
        let (scratch, footprint) = (self.request.host.scratch.as_path(), &self.footprint);
        let Findings { written, others } = self.findings;
        let files = written.iter().flat_map(|it| it.files.iter().map(|(file, _)| (*file, it.table.oid)));
        let lineage = &Lineage::trace(footprint, &files.collect(), scratch)?;
        let (mut spool, charset) = (Spool::new(scratch)?, self.sides.charset().clone());
        let mut pairing =
            Pairing { sides: &mut self.sides, footprint, lineage, scratch, spool: &mut spool, progress };
        progress.begin("comparing rows", written.iter().map(|it| Pairing::bytes(footprint, it)).sum());
        let mut tables = Vec::new();
        for written in written {
            let start = pairing.spool.end;
            let counts = pairing.changes(&written)?;
            let changes = start..pairing.spool.end;
            if counts.total() == 0 {
                continue;
            } else if with_lookalikes && written.table.key.is_empty() {
                pairing.lookalikes(&written, changes.clone())?;
            }
            let table = written.table;
            tables.push(TableChanges {
                schema: charset.show(&table.schema),
                name: charset.show(&table.name),
                columns: table.columns.iter().map(|column| charset.show(&column.name)).collect(),
                key: table.key.iter().map(|(index, _)| *index).collect(),
                counts,
                table,
                lookalikes: changes.end..pairing.spool.end,
                changes,
            });
        }
        Ok(Changes { transaction: self.transaction, tables, others, charset, spool })
    }
}

impl Changes {
    /// The updates first, in the order of the table's pages, and then the others by key.
    pub fn rows(&self, table: &TableChanges) -> impl Iterator<Item = Result<RowChange>> {
        let width = table.columns.len();
        let row = move |line: Vec<u8>| {
            let values = verbatim::columns(&line).take(width).map(verbatim::unescape);
            values.map(|value| value.map(|bytes| self.charset.decode(&bytes))).collect()
        };
        self.lines(table)
            .map(move |lines| lines.map(|it| RowChange { old: it.old.map(row), new: it.new.map(row) }))
    }

    pub(crate) fn lines(&self, table: &TableChanges) -> impl Iterator<Item = Result<Lines>> + use<'_> {
        self.spool.read(table.changes.clone()).map(|record| Ok(Lines::read(&record?)))
    }

    /// The rows that a table without a key had after the commit, as far as they may equal a changed row.
    pub(crate) fn lookalikes(&self, table: &TableChanges) -> impl Iterator<Item = Result<Vec<u8>>> + use<'_> {
        self.spool.read(table.lookalikes.clone())
    }
}
