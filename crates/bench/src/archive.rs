//! Drains backlogs of WAL through PostgreSQL's own archiver.

use anyhow::Result;
use clap::ValueEnum;
use pgreel_bench::{Corpora, Table, Target, megabytes, megabytes_per_second, ratio, seconds};
use pgreel_testkit::{Pgreel, Postgres, tools};

use crate::end_to_end::{Archiver, Backlog, Drain, Subject, cores};

const MIB: f64 = (1 << 20) as f64;

#[derive(clap::Args)]
pub struct Args {
    /// The parts to run
    #[arg(value_enum, default_values = ["small", "shop", "long"])]
    parts: Vec<Part>,
    /// The peers to run
    #[arg(long, value_enum, value_delimiter = ',', default_value = "nothing,basic,walrus,pgbackrest")]
    peers: Vec<Peer>,
    /// The PostgreSQL for the tables with pgBackRest, whose older releases do not know the newest
    #[arg(long, value_name = "VERSION", default_value = "15")]
    pgbackrest_postgres: String,
    /// Jobs, for us and for each peer
    #[arg(long, default_value_t = cores())]
    jobs: usize,
    #[command(flatten)]
    corpora: Corpora,
    #[command(flatten)]
    subject: Subject,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// 3,000 nearly empty segments of 1 MB
    Small,
    /// The WAL of the shop workload
    Shop,
    /// 120,000 sparse segments, to show that neither time nor memory grows
    Long,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Peer {
    Nothing,
    Basic,
    Walrus,
    Pgbackrest,
}

pub fn run(args: &Args) -> Result<()> {
    let (mut peers, mut pgbackrest) = (Vec::new(), Vec::new());
    for peer in args.peers.iter().filter(|_| args.parts != [Part::Long]) {
        match peer {
            Peer::Nothing => peers.push(Archiver::Nothing),
            Peer::Basic => peers.push(Archiver::Basic),
            Peer::Walrus => peers.push(Archiver::Walrus { program: tools::walrus()? }),
            Peer::Pgbackrest => {
                for compression in ["lz4", "zst"] {
                    pgbackrest.push(Archiver::PgBackRest { program: tools::pgbackrest()?, compression });
                }
            }
        }
    }
    let mut contests = Vec::new();
    for (version, peers) in [(&args.corpora.postgres, peers), (&args.pgbackrest_postgres, pgbackrest)] {
        if !peers.is_empty() {
            contests.push((version, Postgres::find(version)?, peers));
        }
    }
    let postgres = Postgres::find(&args.corpora.postgres)?;
    let pgreel = args.subject.stage();
    let scaled = |files: usize| (files * args.corpora.size as usize / 100).max(10);

    for &part in &args.parts {
        if part == Part::Long {
            long(&Backlog::sparse(&postgres, scaled(120_000))?, &pgreel, args.jobs)?;
            continue;
        }
        for (version, postgres, peers) in &contests {
            let backlog = match part {
                Part::Shop => Backlog::of_corpus(
                    &Corpora { postgres: (*version).clone(), ..args.corpora }.get("shop")?,
                )?,
                _ => Backlog::nearly_empty(postgres, scaled(3000))?,
            };
            compare(part, &backlog, peers, &pgreel, args.jobs)?;
        }
    }
    Ok(())
}

fn compare(part: Part, backlog: &Backlog, peers: &[Archiver], pgreel: &Pgreel, jobs: usize) -> Result<()> {
    let ours = [Archiver::pgreel(pgreel, Some("zstd")), Archiver::pgreel(pgreel, None)];
    let mut drains = Vec::new();
    for archiver in peers.iter().chain(&ours) {
        eprintln!("Draining through {archiver}");
        drains.push((archiver, backlog.drain(archiver, jobs)?));
    }
    let is_baseline =
        |peer| matches!(peer, &Archiver::Basic | &Archiver::PgBackRest { compression: "zst", .. });
    let (baseline, baseline_drain) = drains.iter().find(|(peer, _)| is_baseline(peer)).unwrap_or(&drains[0]);

    let (files, bytes, postgres) = (backlog.files(), backlog.bytes()?, backlog.postgres());
    let what = if part == Part::Shop { "segments of shop" } else { "nearly empty segments" };
    let mut table = Table::new(
        format!("{files} {what} ({}), PostgreSQL {postgres}, {jobs} jobs", megabytes(bytes)),
        &[
            "archiver",
            "time",
            "files/s",
            "WAL",
            &format!("speed to {baseline}"),
            "stored",
            "worker's peak per job",
        ],
    );
    for (archiver, drain) in &drains {
        let target = match (part, baseline, archiver) {
            (Part::Small, Archiver::Basic, Archiver::Pgreel { .. }) => Target::AtLeast(8.0),
            (Part::Shop, Archiver::PgBackRest { .. }, Archiver::Pgreel { codec, .. }) => {
                Target::AtLeast(if codec.is_some() { 1.3 } else { 1.0 })
            }
            _ => Target::None,
        };
        table.row([
            archiver.to_string(),
            seconds(drain.time()),
            format!("{:.0}", files as f64 / drain.time().as_secs_f64()),
            megabytes_per_second(bytes, drain.time()),
            ratio(baseline_drain.time().div_duration_f64(drain.time()), target),
            megabytes(drain.stored),
            memory_per_job(drain, jobs),
        ]);
    }
    table.print();
    Ok(())
}

fn memory_per_job(drain: &Drain, jobs: usize) -> String {
    let per_job = drain.peak_memory().map(|peak| peak as f64 / MIB / jobs as f64);
    per_job.map(|size| format!("{size:.0} MiB{}", Target::AtMost(128.0).verdict(size))).unwrap_or_default()
}

fn long(backlog: &Backlog, pgreel: &Pgreel, jobs: usize) -> Result<()> {
    let drain = backlog.drain(&Archiver::pgreel(pgreel, None), jobs)?;
    let mut table = Table::new(
        format!("{} sparse segments, PostgreSQL {}, {jobs} jobs", backlog.files(), backlog.postgres()),
        &["tenth", "files/s", "speed to the first", "worker's peak so far"],
    );
    let (first, mut start) = (drain.tenths[0].0, std::time::Duration::ZERO);
    for (tenth, &(end, memory)) in (1..).zip(&drain.tenths) {
        let time = end - std::mem::replace(&mut start, end);
        table.row([
            tenth.to_string(),
            format!("{:.0}", backlog.files() as f64 / 10.0 / time.as_secs_f64()),
            ratio(
                first.div_duration_f64(time),
                if tenth == 10 { Target::AtLeast(0.9) } else { Target::None },
            ),
            memory.map(|bytes| format!("{:.1} MiB", bytes as f64 / MIB)).unwrap_or_default(),
        ]);
    }
    table.print();
    Ok(())
}
