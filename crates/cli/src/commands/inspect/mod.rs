//! `wal events`, `wal stats` and `wal dump`.

pub mod dump;
pub mod events;
mod events_text;
mod remedy;
pub mod stats;

use std::path::PathBuf;

use anyhow::Result;
use pgreel_ops::inspect::{Bound, Name, Source};
use pgreel_wal::Timeline;

use crate::input;
use crate::settings::Settings;

/// Which WAL to look at.
#[derive(clap::Args)]
struct Scope {
    /// A plain directory of segments, such as pg_wal [default: the repository]
    #[arg(value_name = "DIR")]
    directory: Option<PathBuf>,
    /// Begin at this time or LSN
    #[arg(long, visible_alias = "start", value_name = "TIME|LSN", value_parser = bound)]
    from: Option<Bound>,
    /// End before this time or LSN
    #[arg(long, visible_alias = "end", value_name = "TIME|LSN", value_parser = bound)]
    to: Option<Bound>,
    /// Follow this timeline and its ancestors [default: the latest]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    timeline: Option<u32>,
}

fn bound(text: &str) -> Result<Bound, String> {
    text.parse().map(Bound::Lsn).or_else(|_| input::time(text).map(Bound::Time))
}

impl Scope {
    fn open(&self, settings: &Settings) -> Result<Source> {
        let timeline = self.timeline.map(Timeline);
        let source = match &self.directory {
            Some(directory) => Source::directory(directory, timeline, settings.jobs())?,
            None => Source::archive(&settings.cluster()?, timeline)?,
        };
        Ok(source.between(self.from, self.to)?)
    }
}

/// A name as it is if it is plain, and otherwise in quotes with anything invisible spelled out. Without one, the number.
fn name_or(name: Option<&str>, number: u32) -> String {
    match name {
        Some(name)
            if name.starts_with(char::is_alphabetic)
                && name.chars().all(|c| c.is_alphanumeric() || c == '_') =>
        {
            name.to_owned()
        }
        Some(name) => format!("{name:?}"),
        None => number.to_string(),
    }
}

fn relation(name: &Name) -> String {
    let schema = name.schema.as_deref().map_or(String::new(), |schema| name_or(Some(schema), 0) + ".");
    schema + &name_or(name.name.as_deref(), name.number)
}

/// Lines up cells, those of the `numeric` columns to the right.
fn table(rows: &[Vec<String>], numeric: &[usize]) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    let cell = |(column, text): (usize, &String)| match (numeric.contains(&column), widths[column]) {
        (true, width) => format!("{text:>width$}  "),
        (false, width) => format!("{text:width$}  "),
    };
    rows.iter()
        .map(|row| row.iter().enumerate().map(cell).collect::<String>().trim_end().to_owned() + "\n")
        .collect()
}
