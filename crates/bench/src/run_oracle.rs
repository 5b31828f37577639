//! `cargo xtask oracle`.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use pgreel_bench::oracle::{Report, Row, WRAPAROUND, check, coverage, rows};
use pgreel_bench::{Table, megabytes};
use pgreel_redo::Statistics;
use pgreel_testkit::{Corpus, Postgres, requested_majors, workloads};
use pgreel_wal::Major;

#[derive(clap::Args)]
pub struct Args {
    /// Only these workloads, with the options below, instead of the standard rows
    workloads: Vec<String>,
    /// Only the rows that the tests run
    #[arg(long, conflicts_with = "workloads")]
    quick: bool,
    /// Only the rows whose name contains one of these
    #[arg(long, value_name = "TEXT", value_delimiter = ',')]
    only: Vec<String>,
    /// Keep corpora in the cache, and use those that are there
    #[arg(long)]
    cached: bool,
    /// Majors or exact versions [default: the majors in PGREEL_TEST_MAJORS, or all]
    #[arg(long, value_name = "VERSION", value_delimiter = ',', requires = "workloads")]
    postgres: Vec<String>,
    /// Percent of each workload's standard length
    #[arg(long, value_name = "PERCENT", default_value_t = 100, requires = "workloads")]
    size: u64,
    /// Turn data checksums off
    #[arg(long, requires = "workloads")]
    no_checksums: bool,
    /// Turn full_page_writes on, with this wal_compression
    #[arg(long, value_name = "off|pglz|lz4|zstd", requires = "workloads")]
    images: Option<String>,
}

pub fn run(args: &Args) -> Result<()> {
    let mut rows = Vec::new();
    let wanted =
        |row: &Row| args.only.is_empty() || args.only.iter().any(|text| row.to_string().contains(text));
    for row in args.rows()?.into_iter().filter(wanted) {
        // Everything is installed first, since recording gives up root.
        let postgres = Postgres::find_with_compression(&row.version, &row.options.wal_compression)?;
        Postgres::find(postgres.major())?;
        row.workload.install_tools(&postgres)?;
        rows.push((row, postgres));
    }
    ensure!(!rows.is_empty(), "no row is selected");

    let (queue, outcomes) = (Mutex::new(rows.iter()), Mutex::new(Vec::new()));
    let next = || queue.lock().expect("no thread panics with the lock").next();
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from).min(4) {
            scope.spawn(|| {
                while let Some((row, postgres)) = next() {
                    let outcome = run_row(row, postgres, args.cached);
                    outcomes
                        .lock()
                        .expect("no thread panics with the lock")
                        .push((postgres.major(), outcome));
                }
            });
        }
    });

    let (mut by_major, mut failed) = (BTreeMap::<Major, Statistics>::new(), 0);
    for (major, report) in outcomes.into_inner()? {
        let sum = by_major.entry(Major::try_from(major).map_err(anyhow::Error::msg)?).or_default();
        match report {
            Some(report) => *sum += &report.statistics,
            None => failed += 1,
        }
    }
    let untested = print_coverage(&by_major);
    ensure!(failed == 0, "{failed} of {} rows failed", rows.len());
    let partial = !args.workloads.is_empty() || !args.only.is_empty();
    ensure!(partial || untested == 0, "{untested} kinds of record are applied but were not tested");
    println!("All {} rows agree with PostgreSQL.", rows.len());
    Ok(())
}

impl Args {
    fn rows(&self) -> Result<Vec<Row>> {
        let majors = requested_majors().into_iter();
        if self.workloads.is_empty() {
            return Ok(majors.flat_map(if self.quick { rows::quick } else { rows::full }).collect());
        }
        let versions = if self.postgres.is_empty() {
            majors.map(|major| major.to_string()).collect()
        } else {
            self.postgres.clone()
        };
        let mut rows = Vec::new();
        for name in &self.workloads {
            let workload = workloads::named(name).or((name == WRAPAROUND.name).then_some(&WRAPAROUND));
            let workload = workload.with_context(|| format!("there is no workload {name:?}"))?;
            rows.extend(versions.iter().map(|version| Row::new(version, workload)));
        }
        for Row { options, .. } in &mut rows {
            (options.size, options.checksums) = (self.size, !self.no_checksums);
            if let Some(compression) = &self.images {
                (options.full_page_writes, options.wal_compression) = (true, compression.clone());
            }
        }
        Ok(rows)
    }
}

fn run_row(row: &Row, postgres: &Postgres, cached: bool) -> Option<Report> {
    let start = Instant::now();
    let record = if cached { Corpus::cached } else { Corpus::record };
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        check(&record(row.workload, postgres, &row.options), row.hand_over)
    }));
    match outcome.unwrap_or_else(|_| Err(anyhow!("see the panic above"))) {
        Ok(report) => {
            let (wal, pages, seconds) =
                (megabytes(report.wal_bytes), report.pages, start.elapsed().as_secs());
            let exempted: String = report
                .exempted
                .iter()
                .map(|(name, pages)| format!("\n       exempt on {pages} pages: {name}"))
                .collect();
            println!(
                "ok     {row} ({postgres}): {wal} of WAL, {pages} pages compared, {seconds} s{exempted}"
            );
            Some(report)
        }
        Err(error) => {
            println!("FAILED {row} ({postgres}): {error:#}");
            None
        }
    }
}

/// Returns how many kinds went untested.
fn print_coverage(by_major: &BTreeMap<Major, Statistics>) -> usize {
    let mut table = Table::new("\nKinds of record", &["major", "resource manager", "tested", "NOT TESTED"]);
    let mut untested = 0;
    for (&major, statistics) in by_major {
        for kinds in coverage::kinds(major, statistics).chunk_by(|a, b| a.rmgr == b.rmgr) {
            let list = |covered| {
                let kinds = kinds.iter().filter(|kind| kind.is_covered() == covered);
                kinds.map(|kind| format!("{:02X}", kind.kind)).collect::<Vec<_>>()
            };
            untested += list(false).len();
            table.row([
                major.to_string(),
                kinds[0].rmgr.to_string(),
                list(true).join(" "),
                list(false).join(" "),
            ]);
        }
    }
    table.print();
    untested
}
