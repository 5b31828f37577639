//! `undo`: SQL that puts back the rows that one transaction changed.
//!
//! The script has three parts: a fixed program, the changed rows as data, and one call that does all the work. The
//! program judges by the catalogs of the live database, which may have gained columns and constraints since.

use std::io::Write;

use anyhow::Result;
use pgreel_base::{Error, Progress, refused};
use pgreel_client::quote_literal;
use pgreel_history::ClusterHistory;
use pgreel_wal::{Lsn, Timeline};

use crate::changes::{self, Changes, Comparison, Lines, OtherChange, TableChanges, Transaction};
use crate::script::{Script, array};
use crate::shell_text;
use crate::typed_name::spelled_name;

const PROGRAM: [&str; 4] = [
    include_str!("stage.sql"),
    include_str!("match.sql"),
    include_str!("apply.sql"),
    include_str!("run.sql"),
];

pub struct Request {
    pub changes: changes::Request,
    /// Leaves alone the rows that cannot be put back, instead of failing.
    pub skip_conflicts: bool,
}

/// Writes nothing unless all rows have been read.
pub fn undo(
    history: &ClusterHistory,
    request: &Request,
    progress: &dyn Progress,
    out: &mut dyn Write,
) -> Result<()> {
    let mut comparison = Comparison::begin(history, &request.changes, progress)?;
    let (xid, names_tables) = (request.changes.xid.xid(), !request.changes.tables.is_empty());
    let is_tolerable =
        |change: &OtherChange| names_tables && matches!(change, OtherChange::TableAltered { .. });
    if !comparison.others().iter().all(is_tolerable) {
        return Err(refusal(&comparison).into());
    }
    for change in comparison.others() {
        tracing::warn!("transaction {xid} also {change}, which is not undone");
    }
    let xids = std::mem::take(&mut comparison.xids);
    let changes = comparison.finish_with_lookalikes(progress)?;
    if changes.tables.is_empty() {
        return Err(refused!("transaction {xid} left every row as it was, so there is nothing to undo")
            .with_hint(
                "`pgreel wal events` lists transactions. The WAL does not hold the rows of unlogged tables.",
            )
            .into());
    }
    let Transaction { system_id, timeline, lsn, time, database_oid, .. } = changes.transaction;
    let title =
        format!("Undoes transaction {xid} of cluster {system_id}, which committed at {time} ({lsn}).");
    Script::write(out, &title, &changes.charset, |script| {
        PROGRAM.iter().try_for_each(|part| script.text(&format!("\n{part}")))?;
        // Another database may have given this one its name, in another encoding.
        let name = hex::encode(changes.transaction.stored_database_name.as_deref().unwrap_or_default());
        script.statement(&format!(
            "\ncall pg_temp.pgreel_check_server({}, {}, '\\x{name}')",
            system_id.0,
            database_oid.unwrap_or_default()
        ))?;
        script.statement(&history_check(history, timeline, lsn))?;
        script
            .copy("pgreel_xid", |script| xids.iter().try_for_each(|xid| script.text(&format!("{xid}\n"))))?;
        (1..).zip(&changes.tables).try_for_each(|(number, table)| stage(script, &changes, number, table))?;
        Ok(format!("call pg_temp.pgreel_undo({xid}, skip_conflicts => {})", request.skip_conflicts))
    })
}

/// Another branch of the cluster may have the same rows by other work. `lsn` is the commit's, on the way to `chosen`.
fn history_check(history: &ClusterHistory, chosen: Timeline, lsn: Lsn) -> String {
    let own = history.wal(chosen).map_or(chosen, |wal| wal.history.timeline_at(lsn));
    let heirs = history.timelines.iter().filter(|wal| wal.history.timeline_at(lsn) == own);
    let heirs: Vec<String> = heirs.map(|wal| wal.timeline().to_string()).collect();
    format!("call pg_temp.pgreel_check_history({own}, '{lsn}', '{{{}}}')", heirs.join(","))
}

/// Loads one table's changes into a temporary table.
fn stage(script: &mut Script, changes: &Changes, number: usize, changed: &TableChanges) -> Result<()> {
    let table = &changed.table;
    let equals =
        |index| table.key.iter().find(|(column, _)| *column == index).map_or("", |(_, equals)| equals);
    script.statement(&format!(
        "\ncall pg_temp.pgreel_stage({number}, {}, {}, {}, {},\n    {},\n    {},\n    {})",
        changes.transaction.database_oid.unwrap_or_default(),
        table.oid,
        quote_literal(&table.schema),
        quote_literal(&table.name),
        array(table.columns.iter().map(|column| column.name.as_str())),
        array(table.columns.iter().map(|column| column.data_type.as_str())),
        array((0..table.columns.len()).map(equals)),
    ))?;
    let columns: String = (1..=table.columns.len()).map(|place| format!(", c{place}")).collect();
    let separator = if table.columns.is_empty() { "" } else { "\t" };
    script.copy(&format!("pgreel_rows_{number} (n, side, is_update{columns})"), |script| {
        let mut row = |n: u64, side: &str, is_update: bool, line: &[u8]| {
            script.text(&format!("{n}\t{side}\t{}{separator}", if is_update { 't' } else { 'f' }))?;
            script.line(line)
        };
        for (n, lines) in (1..).zip(changes.lines(changed)) {
            let Lines { old, new } = lines?;
            let is_update = old.is_some() && new.is_some();
            old.iter().try_for_each(|line| row(n, "old", is_update, line))?;
            new.iter().try_for_each(|line| row(n, "new", is_update, line))?;
        }
        changes.lookalikes(changed).try_for_each(|line| row(0, "seen", false, &line?))
    })
}

fn refusal(comparison: &Comparison) -> Error {
    let Transaction { xid, timeline, database, .. } = &comparison.transaction;
    let mut error = refused!("transaction {xid} did more than change rows, and undo takes back only that");
    for change in comparison.others() {
        error = error.with_detail(format!("It {change}."));
    }
    let replaced = comparison.others().iter().find_map(|change| match change {
        OtherChange::TableReplaced { schema, name } => Some(shell_text(&spelled_name(schema, name))),
        _ => None,
    });
    let target = format!("--xid {xid} --timeline {timeline}");
    let (mut hints, written) = (Vec::new(), comparison.written_tables());
    let flags: String = written.map(|table| format!(" --table {}", shell_text(&table))).collect();
    if !flags.is_empty() {
        hints.push(format!("`pgreel undo {target}{flags}` puts back the rows, and leaves the rest."));
    }
    hints.push(match (replaced, database) {
        (Some(table), Some(database)) => format!(
            "`pgreel extract --table {table} --database {} {target} --exclusive` gives the table as it was. --as NAME \
             loads it beside one that still exists.",
            shell_text(database)
        ),
        _ => format!(
            "`pgreel extract --table NAME {target} --exclusive` gives a table as it was, and `pgreel open` all else."
        ),
    });
    error.with_hint(hints.join(" "))
}
