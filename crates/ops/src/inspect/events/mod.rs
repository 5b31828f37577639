//! `wal events`: the moments that an operator looks for.
//!
//! If a table or a database is named, a first pass takes a census of the catalogs to learn what the name
//! stands for. Then the finder follows transactions through the segments that may hold an event.

mod census;
mod commit;
mod finder;
mod selection;

use pgreel_base::{Progress, Result};
use pgreel_history::postgres_time;
use pgreel_snapshot::catalog::Name;
use pgreel_wal::{Lsn, Timeline, Xid};
use serde::Serialize;

pub use selection::NamedTable;

use super::names::NameOrigin;
use super::outline::Rows;
use super::reading::Reading;
use super::{Extent, Source};
use census::Census;
use selection::Selection;

/// A transaction that deletes or updates so many rows is a mass change.
pub const MANY_ROWS: u64 = 100;

pub struct Query {
    /// Lists the transactions that delete or update so many rows. By default those are the mass changes, or every change
    /// if a table is named.
    pub min_rows: Option<u64>,
    pub table: Option<String>,
    pub database: Option<String>,
}

pub struct Findings {
    /// In the order of their commits.
    pub events: Vec<Event>,
    /// What the query's table stands for.
    pub tables: Vec<NamedTable>,
    pub extent: Extent,
}

#[derive(Clone, Debug, Serialize)]
pub struct Event {
    pub time: jiff::Timestamp,
    pub xid: Option<Xid>,
    /// The transaction was prepared before, so a recovery that stops before the event leaves it so.
    pub prepared: bool,
    /// Recovery that stops just before this record has none of the event.
    pub lsn: Lsn,
    pub database: Option<String>,
    pub database_oid: Option<u32>,
    #[serde(flatten)]
    pub kind: EventKind,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum EventKind {
    TableDropped {
        table: Name,
    },
    TableTruncated {
        table: Name,
    },
    TableRewritten {
        table: Name,
    },
    /// One of the three above, or the same of an index. The catalog rows that would tell are not to be had.
    FileRemoved {
        table: Name,
    },
    TableAltered {
        table: Name,
    },
    RowsChanged {
        table: Name,
        deleted: u64,
        updated: u64,
    },
    RowsInserted {
        table: Name,
        inserted: u64,
    },
    DatabaseDropped,
    TablespaceDropped {
        name: Option<String>,
        oid: u32,
    },
    RestorePoint {
        name: String,
    },
    Promotion {
        timeline: Timeline,
    },
}

pub fn events(source: &Source, query: &Query, progress: &dyn Progress) -> Result<Findings> {
    let rows = match query.min_rows {
        None if query.table.is_some() => Rows::All,
        least => Rows::AtLeast(least.unwrap_or(MANY_ROWS)),
    };
    let mut extent = source.extent()?;
    let reading = Reading::plan(source, rows)?;
    let mut origin = NameOrigin::new(source, reading.names_begin)?;
    let mut selection = Selection::default();
    if query.table.is_some() || query.database.is_some() {
        let census = origin.repeat(|names| Census::take(source, names, &reading.for_names, progress))?;
        let time = extent.end_time.map_or(String::new(), |time| format!(", at {}", postgres_time(time)));
        let reach =
            format!("The archive of timeline {} reaches to {}{time}.", extent.timeline, extent.end_lsn);
        selection = Selection::of(query, &census, &reach)?;
    } else if reading.moves_catalogs {
        origin.find_files(&reading.for_names, progress)?;
    }
    let events =
        origin.repeat(|names| finder::find(source, &selection, rows, names, &reading.for_rows, progress))?;
    // Reading may have met damage.
    extent.gaps = source.gaps();
    Ok(Findings { events, tables: selection.tables.map_or(Vec::new(), |tables| tables.named), extent })
}

impl Findings {
    /// The index of the event that is most likely the accident: the last drop, truncation or mass change, or else the
    /// transaction that changed most.
    pub fn likely_accident(&self) -> Option<usize> {
        let mut best: Option<(Harm, usize)> = None;
        let mut first = 0;
        for transaction in self.events.chunk_by(|a, b| a.lsn == b.lsn) {
            let mut rows = 0;
            for (index, event) in (first..).zip(transaction) {
                let harm = match event.kind {
                    EventKind::RestorePoint { .. } | EventKind::Promotion { .. } => continue,
                    EventKind::RowsInserted { inserted, .. } => Harm::Inserts(inserted),
                    // Only an empty tablespace can be dropped.
                    EventKind::TableAltered { .. }
                    | EventKind::TableRewritten { .. }
                    | EventKind::TablespaceDropped { .. } => Harm::Definition,
                    EventKind::RowsChanged { deleted, updated, .. } => {
                        rows += deleted + updated;
                        if rows < MANY_ROWS { Harm::Rows(rows) } else { Harm::Loss }
                    }
                    _ => Harm::Loss,
                };
                best = best.max(Some((harm, index)));
            }
            first += transaction.len();
        }
        best.map(|(_, index)| index)
    }
}

/// From the least likely to be an accident to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Harm {
    Inserts(u64),
    Definition,
    Rows(u64),
    Loss,
}
