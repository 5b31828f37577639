//! How the result of `diff` reads: a line for each row, with old values beside new ones.

use std::io::Write;

use anyhow::Result;
use pgreel_ops::changes::{Changes, Counts, Row, RowChange, TableChanges, Transaction};
use pgreel_ops::spelled_name;

use crate::output::{counted, harmless, local};

const ROWS_SHOWN: u64 = 20;
const CHARS_SHOWN: usize = 48;
/// Of a long value, so much is shown before the first difference.
const CHARS_OF_CONTEXT: usize = 12;

pub(super) fn write(changes: &Changes, all: bool, out: &mut dyn Write) -> Result<()> {
    let mut print = |line: String| writeln!(out, "{}", harmless(&line));
    let Transaction { xid, time, lsn, database, .. } = &changes.transaction;
    let place = database.as_ref().map_or(String::new(), |name| format!(" in database {name}"));
    print(format!("Transaction {xid} committed at {} ({lsn}){place}.", local(*time)))?;
    for table in &changes.tables {
        print(format!("\n{}: {}", spelled_name(&table.schema, &table.name), summary(table.counts)))?;
        // Each kind of change gets its share of the lines.
        let Counts { deleted, inserted, updated } = table.counts;
        let kinds = [deleted, inserted, updated].iter().filter(|&&count| count > 0).count() as u64;
        let share = if all || table.counts.total() <= ROWS_SHOWN { u64::MAX } else { ROWS_SHOWN / kinds };
        let mut room = [deleted, inserted, updated].map(|count| count.min(share));
        let hidden = table.counts.total() - room.iter().sum::<u64>();
        for change in changes.rows(table) {
            let change = change?;
            let kind =
                usize::from(change.new.is_some()) + usize::from(change.new.is_some() && change.old.is_some());
            if room[kind] > 0 {
                room[kind] -= 1;
                print(format!("  {}", line(table, &change, all)))?;
            } else if room == [0; 3] {
                break;
            }
        }
        if hidden > 0 {
            print(format!("  and {} more, which --all shows", counted(hidden, "row")))?;
        }
    }
    if !changes.others.is_empty() {
        print("\nIt made changes that cannot be shown as rows:".into())?;
        changes.others.iter().try_for_each(|change| print(format!("  it {change}")))?;
        let command = match changes.others.iter().any(|change| change.table().is_some()) {
            true => "extract --table NAME",
            false => "open",
        };
        print(format!("`pgreel {command} --xid {xid} --exclusive` gives what was there before."))?;
    } else if changes.tables.is_empty() {
        print("It left every row as it was. The WAL does not hold the rows of unlogged tables.".into())?;
    }
    Ok(())
}

fn summary(Counts { deleted, inserted, updated }: Counts) -> String {
    let parts = [(updated, "updated"), (deleted, "deleted"), (inserted, "inserted")].into_iter();
    let parts = parts
        .filter(|(count, _)| *count > 0)
        .map(|(count, verb)| format!("{} {verb}", counted(count, "row")));
    parts.collect::<Vec<_>>().join(", ")
}

fn line(table: &TableChanges, change: &RowChange, whole: bool) -> String {
    let assigned =
        |row: &Row, index: usize| format!("{}={}", word(&table.columns[index]), value(&row[index], 0, whole));
    let every = |row: &Row| (0..row.len()).map(|index| assigned(row, index)).collect::<Vec<_>>().join("  ");
    let (old, new) = match (&change.old, &change.new) {
        (Some(old), Some(new)) => (old, new),
        (Some(old), None) => return format!("- {}", every(old)),
        (None, new) => return format!("+ {}", new.as_ref().map(every).unwrap_or_default()),
    };
    let cell = |index: usize| {
        if old[index] == new[index] {
            return (table.key.is_empty() || table.key.contains(&index)).then(|| assigned(old, index));
        }
        let [before, after] = [old, new].map(|row| row[index].as_deref().unwrap_or_default());
        let shared = before.chars().zip(after.chars()).take_while(|(a, b)| a == b).count();
        let skipped = if shared < CHARS_SHOWN - CHARS_OF_CONTEXT { 0 } else { shared - CHARS_OF_CONTEXT };
        let [before, after] = [old, new].map(|row| value(&row[index], skipped, whole));
        Some(format!("{}: {before} -> {after}", word(&table.columns[index])))
    };
    format!("~ {}", (0..old.len()).filter_map(cell).collect::<Vec<_>>().join("  "))
}

/// Unless it is to be `whole`, a value goes without its first `skipped` characters, and without a long tail.
fn value(value: &Option<String>, skipped: usize, whole: bool) -> String {
    match value {
        None => "NULL".into(),
        Some(text) if whole => word(text),
        Some(text) => {
            let mut rest = text.chars().skip(skipped);
            let shown: String = rest.by_ref().take(CHARS_SHOWN).collect();
            let dots = |is_cut: bool| if is_cut { "..." } else { "" };
            format!("{}{}{}", dots(skipped > 0), word(&shown), dots(rest.next().is_some()))
        }
    }
}

/// Text as it is if it is plain, and otherwise in quotes with anything invisible spelled out.
fn word(text: &str) -> String {
    let is_plain = |c: char| c.is_alphanumeric() || "_-+.:/@".contains(c);
    match !text.is_empty() && text != "NULL" && text.chars().all(is_plain) {
        true => text.to_owned(),
        false => format!("{text:?}"),
    }
}
