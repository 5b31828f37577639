//! How the result of `wal events` reads: the events, what the WAL leaves out, and last of all what to do.

use pgreel_ops::inspect::{Event, EventKind, Extent, NamedTable};

use super::events::{Advice, Listed, Report};
use super::{name_or, relation, table};
use crate::output::{counted, local};

pub(super) fn describe(report: &Report, advice: &Advice) -> String {
    let mut lines = Vec::new();
    if !report.events.is_empty() {
        let header = ["TIME", "XID", "LSN", "DATABASE", "EVENT"].map(String::from).to_vec();
        let rows = report.events.iter().map(|listed| row(&listed.event));
        lines.push(table(&[header].into_iter().chain(rows).collect::<Vec<_>>(), &[1]));
    }
    let tables = report.tables.iter().map(named_table).collect::<Vec<_>>().join(", ");
    match advice.accident {
        None => lines.push(nothing_found(&tables, advice.min_rows)),
        Some(_) if report.tables.len() > 1 => {
            lines.push(format!("Several tables have had this name: {tables}."))
        }
        Some(_) => {}
    }
    lines.extend(limits(&report.archive, advice.is_directory));
    if let Some(index) = advice.accident {
        lines.push(String::new());
        lines.extend(recommendation(&report.events[index], &report.archive, advice));
    }
    lines.join("\n")
}

fn nothing_found(tables: &str, min_rows: Option<u64>) -> String {
    let what = match min_rows {
        Some(rows) => format!("No drop, and no change of {} or more,", counted(rows, "row")),
        None => "No change".to_owned(),
    };
    match (tables, min_rows) {
        ("", Some(_)) => format!("{what} was found. --table NAME lists every change to a table."),
        ("", None) => format!("{what} was found."),
        _ => format!("{what} was found in {tables}."),
    }
}

fn limits(extent: &Extent, is_directory: bool) -> Vec<String> {
    let Extent { timeline, end_lsn, .. } = extent;
    let end = extent.end_time.map_or(end_lsn.to_string(), |time| format!("{} ({end_lsn})", local(time)));
    let mut lines = vec![match is_directory {
        true => format!("The directory reaches to {end} on timeline {timeline}."),
        false => format!(
            "The archive reaches to {end} on timeline {timeline}.\n\
             Nothing later is listed. On a running server, pg_switch_wal() archives the newest WAL."
        ),
    }];
    for gap in &extent.gaps {
        let what = match &gap.damage {
            Some(_) => format!("{} is damaged", gap.first_segment),
            None if gap.first_segment == gap.last_segment => format!("{} is missing", gap.first_segment),
            None => format!("{} to {} are missing", gap.first_segment, gap.last_segment),
        };
        lines.push(format!(
            "There is a gap from {} to {}: {what}. Its events are not listed.",
            gap.start_lsn, gap.end_lsn
        ));
    }
    for other in &extent.other_timelines {
        let what = match other.competes {
            true => "competes with this one, and may be the cluster's present",
            false => "has transactions that this one lacks",
        };
        lines.push(format!("Timeline {0} {what}. --timeline {0} lists its events.", other.timeline));
    }
    lines
}

fn recommendation(
    Listed { event, restore, remedy }: &Listed,
    extent: &Extent,
    advice: &Advice,
) -> Vec<String> {
    let goal = format!("just before {} ({})", event.lsn, what_happened(&event.kind));
    let mut lines = Vec::new();
    if let (Some(xid), Some(diff), Some(undo)) = (event.xid, &remedy.diff, &remedy.undo) {
        lines.push(format!("To see the rows that transaction {xid} changed:\n  {diff}"));
        lines.push(format!("To put them back, and keep all later work:\n  {undo}"));
    }
    if let Some(extract) = &remedy.extract {
        lines.push(format!("To load what it removed or replaced, as it was just before:\n  {extract}"));
    }
    if let Some(xid) = event.xid.filter(|_| event.prepared) {
        lines.push(format!(
            "Transaction {xid} was prepared, and keeps its locks in a restored copy. End it there with ROLLBACK PREPARED; \
             pg_prepared_xacts has its name."
        ));
    }
    for path in &advice.fixed_tablespaces {
        lines.push(format!(
            "The tablespace {} was created too shortly before to be moved. Restore on a host where that path is free.",
            path.display()
        ));
    }
    if let Some(command) = restore {
        lines.push(format!("To recover to {goal}:\n  {command}"));
        return lines;
    }
    lines
        .push(format!("pgreel cannot recover to {goal}: {}", advice.obstacle.as_deref().unwrap_or_default()));
    if advice.is_directory {
        lines.push(format!(
            "To recover another kind of backup from this directory, set:\n  recovery_target_lsn = '{}'\n  \
             recovery_target_inclusive = off\n  recovery_target_timeline = {}",
            event.lsn, extent.timeline
        ));
    }
    lines
}

fn named_table(table: &NamedTable) -> String {
    format!(
        "{} of database {}",
        relation(&table.name),
        name_or(table.database.as_deref(), table.database_oid)
    )
}

fn row(event: &Event) -> Vec<String> {
    vec![
        local(event.time),
        event.xid.map_or("-".into(), |xid| xid.to_string()),
        event.lsn.to_string(),
        event.database_oid.map_or("-".into(), |oid| name_or(event.database.as_deref(), oid)),
        what_happened(&event.kind),
    ]
}

fn what_happened(kind: &EventKind) -> String {
    let rows = |count: &u64| counted(*count, "row");
    match kind {
        EventKind::TableDropped { table } => format!("dropped table {}", relation(table)),
        EventKind::TableTruncated { table } => format!("truncated table {}", relation(table)),
        EventKind::TableRewritten { table } => format!("rewrote table {}", relation(table)),
        EventKind::TableAltered { table } => format!("altered table {}", relation(table)),
        EventKind::FileRemoved { table } => {
            format!("dropped, truncated or rewrote relation {}", relation(table))
        }
        EventKind::RowsChanged { table, deleted, updated: 0 } => {
            format!("deleted {} of {}", rows(deleted), relation(table))
        }
        EventKind::RowsChanged { table, deleted: 0, updated } => {
            format!("updated {} of {}", rows(updated), relation(table))
        }
        EventKind::RowsChanged { table, deleted, updated } => {
            format!("deleted {deleted} and updated {} of {}", rows(updated), relation(table))
        }
        EventKind::RowsInserted { table, inserted } => {
            format!("inserted {} into {}", rows(inserted), relation(table))
        }
        EventKind::DatabaseDropped => "dropped the database".into(),
        EventKind::TablespaceDropped { name, oid } => {
            format!("dropped tablespace {}", name_or(name.as_deref(), *oid))
        }
        EventKind::RestorePoint { name } => format!("restore point {name:?}"),
        EventKind::Promotion { timeline } => format!("promoted to timeline {timeline}"),
    }
}
