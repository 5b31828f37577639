use anyhow::Result;
use pgreel_ops::inspect::{Event, EventKind, Query, events};
use serde::Serialize;

use super::{Scope, name_or, relation, table};
use crate::output::{self, Progress};
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    scope: Scope,
    /// Only events of this table, with or without its schema
    #[arg(long, value_name = "NAME")]
    table: Option<String>,
    /// Only events in this database
    #[arg(long, value_name = "NAME")]
    database: Option<String>,
    /// List transactions that delete or update this many rows. Below the default, all the WAL must be read
    #[arg(long, default_value_t = 100, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    min_rows: u64,
}

#[derive(Serialize)]
struct Report {
    events: Vec<Listed>,
}

#[derive(Serialize)]
struct Listed {
    #[serde(flatten)]
    event: Event,
    /// The command that recovers to just before it.
    restore: String,
}

pub fn run(settings: &Settings, args: Args) -> Result<()> {
    let source = args.scope.open(settings)?;
    let query = Query { min_rows: args.min_rows, table: args.table, database: args.database };
    let program: String =
        settings.given_flags().iter().map(|word| format!(" {}", pgreel_ops::shell_text(word))).collect();
    let listed = |event: Event| {
        let restore = format!(
            "pgreel{program} restore restored --timeline {} --lsn {} --exclusive",
            source.timeline(),
            event.lsn
        );
        Listed { event, restore }
    };
    let report =
        Report { events: events(&source, &query, &Progress::new())?.into_iter().map(listed).collect() };
    output::report(settings.json(), &report, |Report { events }| {
        let is_loss = |listed: &&Listed| {
            !matches!(listed.event.kind, EventKind::RestorePoint { .. } | EventKind::Promotion { .. })
        };

        let header = ["TIME", "XID", "LSN", "DATABASE", "EVENT"].map(String::from).to_vec();
        let rows: Vec<Vec<String>> =
            [header].into_iter().chain(events.iter().map(|listed| row(&listed.event))).collect();
        let advice = match events.iter().rfind(is_loss) {
            Some(Listed { event, restore }) => {
                format!("To recover to just before {} ({}):\n  {restore}", event.lsn, describe(&event.kind))
            }
            None => "No drop or mass change was found. On a running server, pg_switch_wal() archives the newest WAL.".into(),
        };
        if events.is_empty() { advice } else { format!("{}\n{advice}", table(&rows, &[1])) }
    })
}

fn row(event: &Event) -> Vec<String> {
    vec![
        event
            .time
            .to_zoned_datetime(jiff::tz::TimeZone::system())
            .strftime("%Y-%m-%d %H:%M:%S%.6f%:z")
            .to_string(),
        event.xid.map_or("-".into(), |xid| xid.to_string()),
        event.lsn.to_string(),
        event.database_oid.map_or("-".into(), |oid| name_or(event.database.as_deref(), oid)),
        describe(&event.kind),
    ]
}

fn describe(kind: &EventKind) -> String {
    match kind {
        EventKind::TableDropped { table } => format!("dropped table {}", relation(table)),
        EventKind::TableTruncated { table } => format!("truncated table {}", relation(table)),
        EventKind::TableRewritten { table } => format!("rewrote table {}", relation(table)),
        EventKind::FileRemoved { table } => {
            format!("dropped, truncated or rewrote relation {}", relation(table))
        }
        EventKind::RowsChanged { table, deleted, updated: 0 } => {
            format!("deleted {deleted} rows of {}", relation(table))
        }
        EventKind::RowsChanged { table, deleted: 0, updated } => {
            format!("updated {updated} rows of {}", relation(table))
        }
        EventKind::RowsChanged { table, deleted, updated } => {
            format!("deleted {deleted} and updated {updated} rows of {}", relation(table))
        }
        EventKind::DatabaseDropped => "dropped the database".into(),
        EventKind::TablespaceDropped { name, oid } => {
            format!("dropped tablespace {}", name_or(name.as_deref(), *oid))
        }
        EventKind::RestorePoint { name } => format!("restore point {name:?}"),
        EventKind::Promotion { timeline } => format!("promoted to timeline {timeline}"),
    }
}
