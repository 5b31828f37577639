use std::fmt;
use std::time::Duration;

/// The bound that a figure is meant to keep.
#[derive(Debug, Clone, Copy)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
    None,
}

impl Target {
    /// What to print after a figure: the bound, and whether `value` keeps it.
    pub fn verdict(self, value: f64) -> String {
        let (sign, bound, met) = match self {
            Self::AtLeast(bound) => ('≥', bound, value >= bound),
            Self::AtMost(bound) => ('≤', bound, value <= bound),
            Self::None => return String::new(),
        };
        format!(" ({sign} {bound}: {})", if met { "met" } else { "MISSED" })
    }
}

/// A cell such as `2.41x (≥ 2.2: met)`.
pub fn ratio(value: f64, target: Target) -> String {
    let digits = if value < 1.0 { 3 } else { 2 };
    format!("{value:.digits$}x{}", target.verdict(value))
}

pub fn seconds(time: Duration) -> String {
    format!("{:.2} s", time.as_secs_f64())
}

pub fn megabytes(bytes: u64) -> String {
    format!("{:.1} MB", bytes as f64 / 1e6)
}

pub fn megabytes_per_second(bytes: u64, time: Duration) -> String {
    format!("{:.0} MB/s", bytes as f64 / 1e6 / time.as_secs_f64())
}

/// Results, printed as an aligned Markdown table.
#[derive(Debug)]
pub struct Table {
    title: String,
    rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new(title: impl Into<String>, header: &[&str]) -> Self {
        Self { title: title.into(), rows: vec![header.iter().map(|&cell| cell.to_owned()).collect()] }
    }

    /// Adds a row. Cells that are missing at its end stay empty.
    pub fn row(&mut self, cells: impl IntoIterator<Item = impl ToString>) {
        let mut row: Vec<_> = cells.into_iter().map(|cell| cell.to_string()).collect();
        assert!(row.len() <= self.rows[0].len(), "the row has more cells than the header");
        row.resize(self.rows[0].len(), String::new());
        self.rows.push(row);
    }

    pub fn print(&self) {
        println!("{self}\n{}", self.chart());
    }

    /// A bar for each ratio in the first column that has a target, and nothing if there is but one.
    fn chart(&self) -> String {
        const WIDTH: f64 = 50.0;
        let has_target = |&column: &usize| self.rows.iter().any(|row| row[column].contains(['≥', '≤']));
        let Some(column) = (0..self.rows[0].len()).find(has_target) else { return String::new() };
        let bar = |row: &Vec<String>| {
            let value: f64 = row[column].split_once('x')?.0.parse().ok()?;
            let second_names = row[1].starts_with(char::is_alphabetic);
            Some((row[..1 + usize::from(second_names)].join(", "), value))
        };
        let bars: Vec<(String, f64)> = self.rows[1..].iter().filter_map(bar).collect();
        let most = bars.iter().map(|(_, value)| *value).fold(0.0, f64::max);
        let width = bars.iter().map(|(label, _)| label.len()).max().unwrap_or(0);
        let line = |(label, value): &(String, f64)| {
            format!("{label:width$} {} {value}x\n", "█".repeat((value / most * WIDTH).ceil() as usize))
        };
        let lines: String = bars.iter().map(line).collect();
        if bars.len() < 2 { String::new() } else { format!("{}:\n{lines}", self.rows[0][column]) }
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width =
            |column: usize| self.rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        let widths: Vec<_> = (0..self.rows[0].len()).map(width).collect();
        let rule = widths.iter().map(|&width| "-".repeat(width)).collect();
        writeln!(f, "{}\n", self.title)?;
        for row in [&self.rows[0], &rule].into_iter().chain(&self.rows[1..]) {
            for (cell, width) in row.iter().zip(&widths) {
                write!(f, "| {cell:width$} ")?;
            }
            writeln!(f, "|")?;
        }
        Ok(())
    }
}
