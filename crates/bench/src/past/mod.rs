//! The time from `open` to a first answer, `extract` beside a restore with `pg_dump`, and what the block index costs.

mod bank;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use pgreel_bench::{Corpora, Table, Target, megabytes, ratio, seconds, wall_time};
use pgreel_testkit::{
    Cluster, FaultyProxy, Minio, Pgreel, Postgres, Run, file_names, scratch, tools, tree_size,
};

use crate::end_to_end::{Archiver, Backlog, Subject, cores, settle};
use bank::{Bank, ORDERS, POINTS};

const LATENCY: Duration = Duration::from_millis(50);
const LOOKUP: &str = "select aid from pgbench_accounts where aid = 54321 and abalance is not null";

#[derive(clap::Args)]
pub struct Args {
    /// The parts to run
    #[arg(value_enum, default_values = ["open", "extract", "index"])]
    parts: Vec<Part>,
    /// Keep the repositories in this directory, and use those that are there
    #[arg(long, value_name = "DIR")]
    keep: Option<PathBuf>,
    /// A pgreel that writes no index, such as 0.1.0, to compare the speed of archiving with
    #[arg(long, value_name = "FILE")]
    without_index: Option<PathBuf>,
    #[command(flatten)]
    corpora: Corpora,
    #[command(flatten)]
    subject: Subject,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// Only make the repositories, for --keep
    Prepare,
    /// An indexed lookup, with ten times the data and ten times the WAL
    Open,
    /// A table of 10 MB out of 5 GB
    Extract,
    /// The index's share of the stored WAL, and of the time to archive
    Index,
}

pub fn run(args: &Args) -> Result<()> {
    let postgres = Postgres::find(&args.corpora.postgres)?;
    tools::minio()?;
    let without_index = args.without_index.as_ref().map(Pgreel::new);
    let (pgreel, temporary) = (args.subject.stage().env("PGREEL_BINDIR", postgres.bindir()), scratch());
    let dir = args.keep.as_deref().unwrap_or(temporary.path());
    let bank = |scale, steps| Bank::obtain(dir, (&pgreel, &postgres), scale, steps, args.corpora.size);
    let (small, large) = (|| bank(16, 10), || bank(160, 1));
    for part in &args.parts {
        match part {
            Part::Prepare => small().and_then(|_| large()).map(drop)?,
            Part::Open => open(&pgreel, &small()?, &large()?)?,
            Part::Extract => extract(&pgreel, &postgres, &large()?)?,
            Part::Index => index(&pgreel, without_index.as_ref(), &args.corpora)?,
        }
    }
    Ok(())
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}

fn query(pgreel: &Pgreel, point: &str, sql: &str) -> (String, Duration) {
    wall_time(|| pgreel.command().args(["open", "--name", point, "--", "psql", "-AtXc", sql]).succeed())
}

fn open(pgreel: &Pgreel, small: &Bank, large: &Bank) -> Result<()> {
    let minio = Minio::start();
    let proxy = FaultyProxy::start(&minio);
    small.upload(&minio, "small");
    large.upload(&minio, "large");
    proxy.set_latency(LATENCY);
    settle();

    let cases = [(small, "small", 0), (large, "large", 0), (small, "small", 1)];
    let mut table = Table::new(
        "From the command to the answer of an indexed lookup, and its end",
        &["repository", "data", "WAL since the backup", "time", "to the first"],
    );
    for (store, limit) in [("directory", 2.0), ("bucket, 50 ms", 5.0)] {
        let mut times = vec![Vec::new(); cases.len()];
        for (case, (bank, prefix, point)) in cases.iter().enumerate().cycle().take(7 * cases.len()) {
            let pgreel = match store {
                "directory" => pgreel.repo(&bank.repo),
                _ => pgreel.repo(minio.url(prefix)).envs(proxy.env()),
            };
            let (answer, time) = query(&pgreel, POINTS[*point], LOOKUP);
            ensure!(answer == "54321", "the lookup gave {answer:?}");
            times[case].push(time);
        }
        let times: Vec<Duration> = times.into_iter().map(median).collect();
        for (case, ((bank, _, point), time)) in cases.iter().zip(&times).enumerate() {
            table.row([
                store.to_owned(),
                megabytes(bank.data),
                megabytes(bank.wal[*point]),
                seconds(*time) + &Target::AtMost(limit).verdict(time.as_secs_f64()),
                ratio(
                    time.div_duration_f64(times[0]),
                    if case == 0 { Target::None } else { Target::AtMost(1.5) },
                ),
            ]);
        }
    }
    table.print();

    let mut table = Table::new(
        format!(
            "Other queries, from a directory with {} and {} of WAL",
            megabytes(small.data),
            megabytes(small.wal[1])
        ),
        &["query", "time"],
    );
    let unindexed = scratch();
    pgreel_testkit::copy_tree(&small.repo, &unindexed.path().join("repo"));
    std::fs::remove_dir_all(cluster_folder(&unindexed.path().join("repo")).join("index"))?;
    for (what, repo, sql) in [
        (
            "a row that every 16th transaction changes",
            &small.repo,
            "select bbalance from pgbench_branches where bid = 1",
        ),
        ("a scan of all accounts", &small.repo, "select sum(abalance) from pgbench_accounts"),
        ("the lookup, without the index", &unindexed.path().join("repo"), LOOKUP),
    ] {
        let times = (0..3).map(|_| query(&pgreel.repo(repo), POINTS[1], sql).1);
        table.row([what.to_owned(), seconds(median(times.collect()))]);
    }
    table.print();
    Ok(())
}

fn cluster_folder(repo: &Path) -> PathBuf {
    repo.join("clusters").join(&file_names(&repo.join("clusters"))[0])
}

fn extract(pgreel: &Pgreel, postgres: &Postgres, bank: &Bank) -> Result<()> {
    let rows =
        |dump: String| dump.lines().filter(|line| line.len() > 256 && line.split('\t').count() == 3).count();
    let extract = |pgreel: &Pgreel| {
        pgreel
            .command()
            .args(["extract", "--database=postgres", "--table=orders", "--name", POINTS[0]])
            .succeed()
    };
    let (local, mut ours, mut theirs) = (pgreel.repo(&bank.repo), Vec::new(), Vec::new());
    for _ in 0..3 {
        settle();
        let (extracted, time) = wall_time(|| extract(&local));
        ours.push(time);
        let dir = scratch();
        let ((dumped, _server), time) = wall_time(|| {
            local.command().args(["restore", "--name", POINTS[0]]).arg(dir.path().join("data")).succeed();
            let mut server = Cluster::builder(postgres).open(dir.path().join("data"));
            server.start();
            (server.command("pg_dump").arg("--table=orders").succeed(), server)
        });
        theirs.push(time);
        ensure!([rows(extracted), rows(dumped)] == [ORDERS; 2], "rows are missing");
    }

    let minio = Minio::start();
    let proxy = FaultyProxy::start(&minio);
    bank.upload(&minio, "repo");
    ensure!(rows(extract(&pgreel.repo(minio.url("repo")).envs(proxy.env()))) == ORDERS, "rows are missing");
    let objects: HashMap<String, u64> = bank.objects().into_iter().collect();
    let length_of = |request: &pgreel_testkit::Request| {
        let whole =
            *objects.get(request.target.split_once("/repo/")?.1).filter(|_| request.method == "GET")?;
        let Some(range) = request.header("range") else { return Some(whole) };
        let (first, last) = range.strip_prefix("bytes=")?.split_once('-')?;
        Some(last.parse().map_or(whole, |last: u64| whole.min(last + 1)) - first.parse::<u64>().ok()?)
    };
    let read: u64 = proxy.history().iter().filter_map(|(request, _)| length_of(request)).sum();
    ensure!(read > 0, "no request was counted");

    let (ours, theirs, stored) = (median(ours), median(theirs), objects.values().sum::<u64>());
    let mut table = Table::new(
        format!("A table of 10 MB out of {}, stored in {}", megabytes(bank.data), megabytes(stored)),
        &["restore and pg_dump", "extract", "speed", "it reads", "of the repository"],
    );
    table.row([
        seconds(theirs),
        seconds(ours),
        ratio(theirs.div_duration_f64(ours), Target::AtLeast(20.0)),
        megabytes(read),
        ratio(read as f64 / stored as f64, Target::AtMost(0.02)),
    ]);
    table.print();
    Ok(())
}

fn index(pgreel: &Pgreel, without_index: Option<&Pgreel>, corpora: &Corpora) -> Result<()> {
    let mut table = Table::new(
        "The block index",
        &["corpus", "stored WAL", "index", "its share", "archiving without", "with it", "time"],
    );
    for name in ["shop", "pgbench"] {
        let (corpus, repo) = (corpora.get(name)?, scratch());
        pgreel.repo(repo.path()).run(["init"]).success();
        pgreel.repo(repo.path()).command().args(["wal", "push"]).args(corpus.wal_files()).succeed();
        let [wal, index] =
            ["wal", "index"].map(|folder| tree_size(&cluster_folder(repo.path()).join(folder)));
        let share = ratio(index as f64 / wal as f64, Target::AtMost(0.02));
        let mut row = vec![name.to_owned(), megabytes(wal), format!("{} kB", index / 1000), share];
        if let Some(without_index) = without_index {
            let (backlog, mut times) = (Backlog::of_corpus(&corpus)?, [Vec::new(), Vec::new()]);
            for turn in [0, 1, 1, 0].into_iter().cycle().take(14) {
                let archiver = Archiver::pgreel([without_index, pgreel][turn], None);
                times[turn].push(backlog.drain(&archiver, cores())?.time());
            }
            let [without, with] = times.map(median);
            row.extend([
                seconds(without),
                seconds(with),
                ratio(with.div_duration_f64(without), Target::AtMost(1.05)),
            ]);
        }
        table.row(row);
    }
    table.print();
    Ok(())
}
