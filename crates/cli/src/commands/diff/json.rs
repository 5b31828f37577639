//! The result of `diff` as JSON. Rows are read as they are printed.

use std::collections::BTreeSet;

use pgreel_ops::changes::{Changes, Counts, OtherChange, Row, RowChange, TableChanges, Transaction};
use serde::ser::{Error, SerializeSeq};
use serde::{Serialize, Serializer};

#[derive(Serialize)]
pub(super) struct Report<'a> {
    #[serde(flatten)]
    transaction: &'a Transaction,
    other_changes: &'a BTreeSet<OtherChange>,
    tables: Vec<Table<'a>>,
}

#[derive(Serialize)]
struct Table<'a> {
    schema: &'a str,
    name: &'a str,
    columns: &'a [String],
    key: Vec<&'a str>,
    #[serde(flatten)]
    counts: Counts,
    rows: Rows<'a>,
}

struct Rows<'a>(&'a Changes, &'a TableChanges);

#[derive(Serialize)]
struct Change<'a> {
    old: Option<Values<'a>>,
    new: Option<Values<'a>>,
}

/// An object with a field for each column.
struct Values<'a>(&'a [String], Row);

impl Report<'_> {
    pub fn of(changes: &Changes) -> Report<'_> {
        let tables = changes.tables.iter().map(|table| Table {
            schema: &table.schema,
            name: &table.name,
            columns: &table.columns,
            key: table.key.iter().map(|&index| table.columns[index].as_str()).collect(),
            counts: table.counts,
            rows: Rows(changes, table),
        });
        Report { transaction: &changes.transaction, other_changes: &changes.others, tables: tables.collect() }
    }
}

impl Serialize for Rows<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (Rows(changes, table), mut rows) = (self, serializer.serialize_seq(None)?);
        let values = |row| Values(&table.columns, row);
        for change in changes.rows(table) {
            let RowChange { old, new } = change.map_err(|error| S::Error::custom(format!("{error:#}")))?;
            rows.serialize_element(&Change { old: old.map(values), new: new.map(values) })?;
        }
        rows.end()
    }
}

impl Serialize for Values<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().zip(&self.1))
    }
}
