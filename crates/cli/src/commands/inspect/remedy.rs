//! The commands that take an event back on the live server, with no restore.

use pgreel_ops::inspect::{Event, EventKind, Name};
use pgreel_ops::{shell_text, spelled_name};
use pgreel_wal::Timeline;
use serde::Serialize;

use super::events::Listed;

/// With it, the name of a copy is still within PostgreSQL's 63 bytes.
const LONGEST_STEM: usize = 40;
/// In JSON, each event of a transaction with more tables than this has the command for its own table alone.
const MOST_REPEATED: usize = 100;

#[derive(Default, Serialize)]
pub(super) struct Remedy {
    pub diff: Option<String>,
    pub undo: Option<String>,
    pub extract: Option<String>,
}

/// Gives a remedy to those events of one transaction that a backup and WAL lead to.
pub(super) fn prescribe(transaction: &mut [Listed], program: &str, timeline: Timeline) {
    let events: Vec<Event> = transaction.iter().map(|listed| listed.event.clone()).collect();
    let only_rows =
        events.iter().all(|event| table_of(event).is_some_and(|(_, fate)| fate == Fate::RowsChanged));
    let reachable = transaction.iter().filter(|listed| listed.restore.is_some()).count();
    for Listed { event, remedy, .. } in transaction.iter_mut().filter(|listed| listed.restore.is_some()) {
        let (Some(xid), Some(database), Some((_, fate))) = (event.xid, &event.database, table_of(event))
        else {
            continue;
        };
        let target = format!("--xid {xid} --timeline {timeline}");
        if only_rows {
            remedy.diff = Some(format!("{program} diff {target}"));
            remedy.undo = Some(format!("{program} undo {target} | {}", psql(database)));
            continue;
        }
        // A dropped table comes back under its own name, and any other as a copy.
        let is_dropped = fate == Fate::Dropped;
        let peers = if reachable > MOST_REPEATED { std::slice::from_ref(&*event) } else { &events };
        let tables =
            peers.iter().filter_map(table_of).filter(|(_, fate)| (*fate == Fate::Dropped) == is_dropped);
        let was_dropped =
            |name: &Name| peers.iter().filter_map(table_of).any(|it| it == (name, Fate::Dropped));
        let tables = tables.map(|(name, _)| name).filter(|name| is_dropped || !was_dropped(name));
        remedy.extract = table_flags(tables, (!is_dropped).then(|| format!("before_{xid}"))).map(|flags| {
            let separator = if database.starts_with('-') { '=' } else { ' ' };
            let source = format!("--database{separator}{}", shell_text(database));
            format!("{program} extract{flags} {source} {target} --exclusive | {}", psql(database))
        });
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    RowsChanged,
    Dropped,
    Redefined,
}

/// Nothing for large objects, which no table's name leads to.
fn table_of(event: &Event) -> Option<(&Name, Fate)> {
    let (table, fate) = match &event.kind {
        EventKind::RowsChanged { table, .. } | EventKind::RowsInserted { table, .. } => {
            (table, Fate::RowsChanged)
        }
        EventKind::TableDropped { table } => (table, Fate::Dropped),
        EventKind::TableTruncated { table }
        | EventKind::TableRewritten { table }
        | EventKind::TableAltered { table } => (table, Fate::Redefined),
        _ => return None,
    };
    (table.schema.as_deref() != Some("pg_catalog")).then_some((table, fate))
}

/// `--table` for each, and `--as` if there is an `ending` for the copies' names. Nothing if a name is unknown.
fn table_flags<'a>(tables: impl Iterator<Item = &'a Name>, ending: Option<String>) -> Option<String> {
    let (mut flags, mut named, mut copies) = (String::new(), Vec::new(), Vec::new());
    for table in tables {
        let (schema, name) = table.schema.as_deref().zip(table.name.as_deref())?;
        if named.contains(&(schema, name)) {
            continue;
        }
        named.push((schema, name));
        flags += &format!(" --table {}", shell_text(&spelled_name(schema, name)));
        if let Some(ending) = &ending {
            let mut copy = spelled_name(
                schema,
                &format!("{}_{ending}", &name[..name.floor_char_boundary(LONGEST_STEM)]),
            );
            if copies.contains(&copy) {
                copy = spelled_name(schema, &format!("table_{}_{ending}", named.len()));
            }
            flags += &format!(" --as {}", shell_text(&copy));
            copies.push(copy);
        }
    }
    Some(flags).filter(|flags| !flags.is_empty())
}

/// `psql -d` takes a name that looks like a connection string for one.
fn psql(database: &str) -> String {
    match database.contains(['=', ':']) {
        true => format!("PGDATABASE={} psql -X", shell_text(database)),
        false => format!("psql -X -d {}", shell_text(database)),
    }
}
