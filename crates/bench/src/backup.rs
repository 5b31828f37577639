//! Backs up and restores databases beside pgBackRest and `tar`, and archives to a distant object store.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use pgreel_bench::{Corpora, Table, Target, megabytes, megabytes_per_second, ratio, seconds, wall_time};
use pgreel_testkit::{
    Cluster, Corpus, FaultyProxy, Minio, Pgreel, Postgres, Run, copy_tree, scratch, tools, tree_size,
};

use crate::end_to_end::{Archiver, Archiving, Backlog, Subject, cores, settle};
use crate::full_backup;

/// Updates one row on each of a hundredth of the pages of the largest table, the same for every tool.
const UPDATE: &str = "
    select setseed(0.5);
    with size as (select (pg_relation_size('orders') / 8192)::int as pages),
         page as (select n from size, generate_series(0, pages - 1) n
                  order by random() limit (select pages / 100 from size))
    update orders set note = reverse(note) where ctid = any (array(
        select (select min(ctid) from orders where ctid >= format('(%s,0)', n)::tid
                                               and ctid < format('(%s,0)', n + 1)::tid) from page));
    \\echo :ROW_COUNT";

#[derive(clap::Args)]
#[command(mut_arg("postgres", |arg| arg.default_value("15")))]
pub struct Args {
    /// The parts to run
    #[arg(value_enum, default_values = ["shops", "tokens", "local", "latency"])]
    parts: Vec<Part>,
    /// Jobs, for us and for pgBackRest
    #[arg(long, default_value_t = cores())]
    jobs: usize,
    /// Each full backup of shops and tokens is the best of so many
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    #[command(flatten)]
    corpora: Corpora,
    #[command(flatten)]
    subject: Subject,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// A full backup of four shop databases, beside tar into zstd and the machine's limits
    Shops,
    /// The same for 1.2 GB of timestamps, UUIDs, integers and hashes
    Tokens,
    /// Full and incremental backups and a restore, on a local directory
    Local,
    /// Archiving to MinIO and fetching from it, with and without 50 ms added to each request
    Latency,
}

pub fn run(args: &Args) -> Result<()> {
    Postgres::find(&args.corpora.postgres)?;
    let pgbackrest = (args.parts != [Part::Latency]).then(tools::pgbackrest).transpose()?;
    if args.parts.contains(&Part::Latency) {
        tools::minio()?;
    }
    if args.parts.iter().any(|part| matches!(part, Part::Shops | Part::Tokens)) {
        tools::system_program("zstd", "zstd")?;
    }
    let pgreel = args.subject.stage();
    let peer = |compression| Archiver::PgBackRest {
        program: pgbackrest.clone().expect("it was found above"),
        compression,
    };
    for part in &args.parts {
        match part {
            Part::Shops | Part::Tokens => {
                let name = if *part == Part::Shops { "shops" } else { "tokens" };
                let tools = [peer("zst"), peer("lz4"), Archiver::pgreel(&pgreel, None)];
                full_backup::compare(
                    name,
                    &at_rest(&args.corpora.get(name)?)?,
                    &tools,
                    args.jobs,
                    args.runs,
                )?;
            }
            Part::Local => local(&args.corpora.get("shop")?, &pgreel, peer("zst"), args.jobs)?,
            Part::Latency => latency(&args.corpora.get("shop")?, &pgreel, args.jobs)?,
        }
    }
    Ok(())
}

/// A stopped cluster with the rows that a corpus has in the end.
fn at_rest(corpus: &Corpus) -> Result<Cluster> {
    let mut source = corpus.recovering_copy();
    source.override_setting("autovacuum", "off");
    source.recover();
    // Otherwise merely reading a page could change it, by setting hint bits. The checkpoints let WAL go.
    source.sql("vacuum freeze; checkpoint; select pg_switch_wal(); checkpoint");
    source.stop();
    // Back to the settings that it had before this recovery.
    std::fs::copy(corpus.base_dir().join("postgresql.conf"), source.data_dir().join("postgresql.conf"))?;
    Ok(source)
}

fn local(corpus: &Corpus, pgreel: &Pgreel, peer: Archiver, jobs: usize) -> Result<()> {
    let source = at_rest(corpus)?;
    let size = megabytes(tree_size(&source.data_dir().join("base")));
    let mut table = Table::new(
        format!("Backups of shop ({size}), PostgreSQL {}, {jobs} jobs", corpus.postgres()),
        &[
            "tool",
            "full",
            "speed",
            "restore",
            "speed",
            "full stores",
            "incremental",
            "it stores, of the full",
            "merge",
            "its time, of the full",
            "it stores, of the full",
        ],
    );
    let mut baseline = None;
    for (tool, goal, share_goal) in [
        (peer, Target::None, Target::None),
        (Archiver::pgreel(pgreel, Some("zstd")), Target::None, Target::None),
        (Archiver::pgreel(pgreel, None), Target::AtLeast(1.0), Target::AtMost(0.05)),
    ] {
        eprintln!("Backing up with {tool}");
        let round = Round::measure(&tool, &source, jobs)?;
        let (full, restore) = *baseline.get_or_insert((round.full.time, round.restore));
        let merge_goal = if matches!(share_goal, Target::None) { Target::None } else { Target::AtMost(0.1) };
        let merge = round.merge.iter().flat_map(|merge| {
            [
                seconds(merge.time),
                ratio(merge.time.div_duration_f64(round.full.time), merge_goal),
                ratio(merge.stored as f64 / round.full.stored as f64, merge_goal),
            ]
        });
        table.row(
            [
                tool.to_string(),
                seconds(round.full.time),
                ratio(full.div_duration_f64(round.full.time), goal),
                seconds(round.restore),
                ratio(restore.div_duration_f64(round.restore), goal),
                megabytes(round.full.stored),
                seconds(round.incremental.time),
                ratio(round.incremental.stored as f64 / round.full.stored as f64, share_goal),
            ]
            .into_iter()
            .chain(merge),
        );
    }
    table.print();
    Ok(())
}

pub struct Backup {
    pub time: Duration,
    /// How much the repository grew, the backup's own WAL included.
    pub stored: u64,
}

/// One tool's turn on its own copy of the database.
struct Round {
    full: Backup,
    restore: Duration,
    incremental: Backup,
    merge: Option<Backup>,
}

impl Round {
    fn measure(tool: &Archiver, source: &Cluster, jobs: usize) -> Result<Self> {
        let dir = scratch();
        let data = dir.path().join("data");
        copy_tree(source.data_dir(), &data);
        let archiving = tool.start(source.postgres(), &data, jobs)?;
        if let Some(pgbackrest) = &archiving.pgbackrest {
            pgbackrest.prefer_block_incrementals()?;
        }
        let full = back_up(&archiving, true);
        let restore = restore(&archiving);
        let updated: u32 = archiving.cluster.sql(UPDATE).trim().parse()?;
        ensure!(updated > 0, "the update changed no page");
        let incremental = back_up(&archiving, false);
        // An incremental backup that is small counts only if it is also right.
        self::restore(&archiving);
        let merge = archiving.pgreel.as_ref().map(|pgreel| {
            archiving.cluster.sql(UPDATE);
            let merge = measure(&archiving, pgreel.command().arg("merge"));
            self::restore(&archiving);
            merge
        });
        Ok(Self { full, restore, incremental, merge })
    }
}

/// The tool's command with our arguments or pgBackRest's, whichever it is.
fn tool_command(archiving: &Archiving, ours: &[&str], theirs: &[&str]) -> Command {
    let (mut command, args) = match (&archiving.pgreel, &archiving.pgbackrest) {
        (Some(pgreel), _) => (pgreel.command(), ours),
        (_, Some(pgbackrest)) => (pgbackrest.command(), theirs),
        _ => unreachable!("the other archivers take no backups"),
    };
    command.args(args);
    command
}

pub fn back_up(archiving: &Archiving, full: bool) -> Backup {
    let mut backup = match full {
        true => tool_command(archiving, &["backup", "--full"], &["backup", "--type=full"]),
        false => tool_command(archiving, &["backup"], &["backup", "--type=incr"]),
    };
    measure(archiving, &mut backup)
}

fn measure(archiving: &Archiving, backup: &mut Command) -> Backup {
    archiving.cluster.sql("checkpoint");
    archiving.cluster.archive_now();
    let before = tree_size(&archiving.repo());
    settle();
    let time = wall_time(|| backup.succeed()).1;
    Backup { time, stored: tree_size(&archiving.repo()) - before }
}

/// Times restoring the files of the newest backup, then checks that they hold the server's rows.
fn restore(archiving: &Archiving) -> Duration {
    let dir = scratch();
    let data: &Path = &dir.path().join("data");
    // pgBackRest's restore clears its spool, in which the running server's archiver is at work.
    let spool = format!("--spool-path={}", dir.path().join("spool").display());
    let theirs = [
        "restore",
        "--type=immediate",
        "--target-action=promote",
        "--archive-mode=off",
        &spool,
        "--pg1-path",
    ];
    let mut restore = tool_command(archiving, &["restore", "--immediate"], &theirs);
    settle();
    let time = wall_time(|| restore.arg(data).succeed()).1;

    let mut copy = Cluster::builder(archiving.cluster.postgres()).open(data);
    copy.recover();
    copy.assert_digest(&archiving.cluster.digest());
    time
}

fn latency(corpus: &Corpus, pgreel: &Pgreel, jobs: usize) -> Result<()> {
    let minio = Minio::start();
    let proxy = FaultyProxy::start(&minio);
    let backlog = Backlog::of_corpus(corpus)?;
    let bytes = backlog.bytes()?;
    let mut table = Table::new(
        format!(
            "The WAL of shop ({}) and MinIO, PostgreSQL {}, {jobs} jobs",
            megabytes(bytes),
            corpus.postgres()
        ),
        &["added to each request", "archiving", "speed", "fetching", "speed"],
    );
    let mut baseline = None;
    for (millis, goal) in [(0, Target::None), (50, Target::AtLeast(0.8))] {
        eprintln!("Archiving and fetching with {millis} ms added");
        proxy.set_latency(Duration::from_millis(millis));
        let mut remote = proxy.env();
        remote.push(("PGREEL_REPO", minio.url(&format!("after-{millis}-ms"))));
        let fetcher = pgreel.envs(remote.clone()).env("PGREEL_JOBS", jobs.to_string());
        let archiving =
            backlog.drain(&Archiver::Pgreel { pgreel: pgreel.clone(), codec: None, remote }, jobs)?.time();
        let fetching = backlog.fetch_all(&fetcher)?;
        let near = *baseline.get_or_insert((archiving, fetching));
        table.row([
            format!("{millis} ms"),
            megabytes_per_second(bytes, archiving),
            ratio(near.0.div_duration_f64(archiving), goal),
            megabytes_per_second(bytes, fetching),
            ratio(near.1.div_duration_f64(fetching), goal),
        ]);
    }
    table.print();
    Ok(())
}
