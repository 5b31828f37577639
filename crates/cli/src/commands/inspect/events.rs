use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use pgreel_ops::inspect::{Event, Extent, MANY_ROWS, NamedTable, Query, Source, Verdict, events};
use pgreel_wal::Lsn;
use serde::Serialize;

use super::remedy::{self, Remedy};
use super::{Scope, events_text};
use crate::output::{self, Progress};
use crate::settings::Settings;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    scope: Scope,
    /// List every change to this table and its partitions. The name may have a schema, and quotes as in SQL
    #[arg(long, value_name = "NAME")]
    table: Option<String>,
    /// Only events in this database
    #[arg(long, value_name = "NAME")]
    database: Option<String>,
    /// List transactions that delete or update this many rows [default: 100, or every change with --table]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    min_rows: Option<u64>,
}

#[derive(Serialize)]
pub(super) struct Report {
    pub events: Vec<Listed>,
    pub tables: Vec<NamedTable>,
    pub archive: Extent,
}

#[derive(Serialize)]
pub(super) struct Listed {
    #[serde(flatten)]
    pub event: Event,
    /// The command that recovers to just before it, if one can.
    pub restore: Option<String>,
    #[serde(flatten)]
    pub remedy: Remedy,
}

/// What the text says besides the report.
#[derive(Default)]
pub(super) struct Advice {
    /// The index of the event to recover to just before.
    pub accident: Option<usize>,
    /// Why no restore leads there.
    pub obstacle: Option<String>,
    /// The paths that the restore cannot move.
    pub fixed_tablespaces: BTreeSet<PathBuf>,
    pub is_directory: bool,
    /// Absent if every change was looked for.
    pub min_rows: Option<u64>,
}

pub fn run(settings: &Settings, args: Args) -> Result<()> {
    let source = args.scope.open(settings)?;
    let query = Query { min_rows: args.min_rows, table: args.table, database: args.database };
    let findings = events(&source, &query, &Progress::new())?;
    let is_directory = args.scope.directory.is_some();
    let min_rows = query.min_rows.or(query.table.is_none().then_some(MANY_ROWS));
    let mut advice =
        Advice { accident: findings.likely_accident(), is_directory, min_rows, ..Advice::default() };
    let events = findings
        .events
        .into_iter()
        .map(|event| Listed { event, restore: None, remedy: Remedy::default() })
        .collect();
    let mut report = Report { events, tables: findings.tables, archive: findings.extent };
    match is_directory {
        _ if report.events.is_empty() => {}
        false => add_commands(settings, &source, &mut report.events, &mut advice)?,
        // A restore reads the repository, wherever the events were found.
        true => match archive_of(settings, &source) {
            Ok(archive) => add_commands(settings, &archive, &mut report.events, &mut advice)?,
            Err(error) => advice.obstacle = Some(pgreel_ops::describe(&error).to_string()),
        },
    }
    output::report(settings.json(), &report, |report| events_text::describe(report, &advice))
}

/// The repository's copy of the WAL in a plain directory.
fn archive_of(settings: &Settings, directory: &Source) -> Result<Source> {
    let cluster = pgreel_ops::choose_cluster(&settings.repository()?, Some(directory.identity().system_id))?;
    Ok(Source::archive(&cluster, Some(directory.timeline()))?)
}

/// The text shows only the accident's command, so only JSON pays for planning the others.
fn add_commands(
    settings: &Settings,
    archive: &Source,
    events: &mut [Listed],
    advice: &mut Advice,
) -> Result<()> {
    let Some(mut recovery) = archive.recovery()? else { return Ok(()) };
    let program = program(settings, archive);
    let command = RestoreCommand::new(&program, archive);
    for (index, Listed { event, restore, .. }) in events.iter_mut().enumerate().rev() {
        let is_accident = advice.accident == Some(index);
        if is_accident || (settings.json() && recovery.may_reach(event.lsn)) {
            match recovery.judge(event.lsn)? {
                Verdict::Reachable(tablespaces) => {
                    *restore = Some(command.stopping_before(event.lsn, &tablespaces.movable));
                    if is_accident {
                        advice.fixed_tablespaces = tablespaces.fixed;
                    }
                }
                Verdict::Unreachable(error) if is_accident => advice.obstacle = Some(error.to_string()),
                Verdict::Unreachable(_) => {}
            }
        }
    }
    for transaction in events.chunk_by_mut(|a, b| a.event.lsn == b.event.lsn) {
        remedy::prescribe(transaction, &program, archive.timeline());
    }
    Ok(())
}

/// How every command begins. Each names the cluster and the timeline, so that it means the same later.
fn program(settings: &Settings, source: &Source) -> String {
    let flags = settings.given_flags();
    let flags = flags.chunks(2).filter(|flag| flag[0] != "--cluster").flatten();
    let flags: String = flags.map(|word| format!(" {}", pgreel_ops::shell_text(word))).collect();
    format!("pgreel{flags} --cluster {}", source.identity().system_id)
}

/// It writes only to new directories, so that it works beside the original.
struct RestoreCommand {
    beginning: String,
    directory: String,
}

impl RestoreCommand {
    fn new(program: &str, source: &Source) -> RestoreCommand {
        let exists = |name: &str| Path::new(name).symlink_metadata().is_ok();
        let (mut directory, mut number) = ("restored".to_owned(), 1);
        while exists(&directory) || exists(&format!("{directory}-tablespace-1")) {
            number += 1;
            directory = format!("restored-{number}");
        }
        let beginning = format!("{program} restore {directory} --timeline {}", source.timeline());
        RestoreCommand { beginning, directory }
    }

    fn stopping_before(&self, lsn: Lsn, tablespaces: &BTreeSet<PathBuf>) -> String {
        let mut command = format!("{} --lsn {lsn} --exclusive", self.beginning);
        for (number, path) in (1..).zip(tablespaces) {
            let old = path.to_string_lossy().replace('=', "\\=");
            let mapping = format!("{old}={}-tablespace-{number}", self.directory);
            command += &format!(" --tablespace-map {}", pgreel_ops::shell_text(&mapping));
        }
        command
    }
}
