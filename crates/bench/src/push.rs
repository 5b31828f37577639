//! `wal push` of whole corpora, beside as many bare `zstd -3` processes as it has jobs.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use pgreel_bench::{Corpora, Table, Target, megabytes, megabytes_per_second, ratio, wall_time};
use pgreel_testkit::{Pgreel, Run, command, scratch, tools, tree_size};

use crate::end_to_end::{Subject, cores, settle};

#[derive(clap::Args)]
pub struct Args {
    /// Workloads, each with an optional wal_compression
    #[arg(default_values = ["shop", "shop-pglz", "shop-lz4", "shop-zstd"])]
    names: Vec<String>,
    /// Our jobs, and zstd's processes
    #[arg(long, default_value_t = cores())]
    jobs: usize,
    /// Each side's time is the best of so many, taken in turns
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    #[command(flatten)]
    corpora: Corpora,
    #[command(flatten)]
    subject: Subject,
}

/// Time and stored bytes.
type Outcome = (Duration, u64);

pub fn run(args: &Args) -> Result<()> {
    let zstd = tools::system_program("zstd", "zstd")?;
    args.corpora.install(&args.names)?;
    let pgreel = args.subject.stage().env("PGREEL_JOBS", args.jobs.to_string());
    let version = command(&zstd).args(["-q", "--version"]).outcome().success().stdout;
    let mut table = Table::new(
        format!(
            "wal push with {0} jobs beside {0} processes of zstd {1}, PostgreSQL {2}, best of {3}",
            args.jobs,
            version.trim(),
            args.corpora.postgres,
            args.runs
        ),
        &["corpus", "WAL", "zstd -3", "pgreel", "speed", "zstd -3 stores", "pgreel stores", "size"],
    );
    for name in &args.names {
        let segments = args.corpora.get(name)?.segments();
        eprintln!("Pushing {name}");
        // This also brings them into the page cache, where WAL that was just written is.
        let bytes = segments.iter().map(|path| Ok(fs::read(path)?.len() as u64)).sum::<Result<u64>>()?;
        let (mut peer, mut ours) = ((Duration::MAX, 0), (Duration::MAX, 0));
        for _ in 0..args.runs {
            peer = peer.min(bare_zstd(&zstd, &segments, args.jobs));
            ours = ours.min(push(&pgreel, &segments)?);
        }
        let (speed, size) = targets(name);
        table.row([
            name.clone(),
            megabytes(bytes),
            megabytes_per_second(bytes, peer.0),
            megabytes_per_second(bytes, ours.0),
            ratio(peer.0.div_duration_f64(ours.0), speed),
            megabytes(peer.1),
            megabytes(ours.1),
            ratio(ours.1 as f64 / peer.1 as f64, size),
        ]);
    }
    table.print();
    Ok(())
}

/// The targets for speed and size.
fn targets(name: &str) -> (Target, Target) {
    match name {
        "shop" => (Target::AtLeast(1.5), Target::AtMost(0.41)),
        "shop-pglz" => (Target::AtLeast(0.8), Target::None),
        "shop-lz4" => (Target::AtLeast(1.0), Target::AtMost(0.47)),
        _ => (Target::None, Target::None),
    }
}

/// Each process takes every `jobs`th segment. None reads its output back, or waits for the disk.
fn bare_zstd(zstd: &Path, segments: &[PathBuf], jobs: usize) -> Outcome {
    let out = scratch();
    let process = |first: usize| {
        let share = segments.iter().skip(first).step_by(jobs);
        command(zstd).args(["-q", "-3", "--output-dir-flat"]).arg(out.path()).args(share).succeed();
    };
    settle();
    let ((), time) = wall_time(|| {
        std::thread::scope(|scope| {
            for first in 0..jobs.min(segments.len()) {
                scope.spawn(move || process(first));
            }
        });
    });
    (time, tree_size(out.path()))
}

/// What is stored includes summaries and the block index.
fn push(pgreel: &Pgreel, segments: &[PathBuf]) -> Result<Outcome> {
    let repo = scratch();
    let pgreel = pgreel.repo(repo.path());
    pgreel.run(["init"]).success();
    settle();
    let (outcome, time) = wall_time(|| pgreel.command().args(["wal", "push"]).args(segments).outcome());
    let warnings = outcome.success().stderr;
    ensure!(!warnings.contains("did not survive"), "{warnings}");
    Ok((time, tree_size(repo.path())))
}
