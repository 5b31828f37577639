//! From our repository to a server that takes writes, against a copy of the base backup and PostgreSQL's replay of a
//! plain local archive. The target lies between checkpoints.

mod peers;

use std::time::Duration;

use anyhow::Result;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use pgreel_bench::{Corpora, Table, Target, megabytes, ratio, seconds, wall_time};
use pgreel_testkit::{Cluster, Corpus, Pgreel, Run, scratch, tools, tree_size};

use crate::end_to_end::{Subject, cores, settle};

#[derive(clap::Args)]
pub struct Args {
    /// The corpora to restore. `large` is also restored by pgBackRest, and `tenants` also with --database
    #[arg(default_values = ["shop", "shop-pglz", "narrow", "bulk", "pgbench", "dropdb", "tenants", "large"])]
    names: Vec<String>,
    /// The numbers of jobs to restore with, each on as many cores; the target against PostgreSQL is for the last
    #[arg(long, value_delimiter = ',', default_value = "1,2")]
    jobs: Vec<usize>,
    /// How often each side runs. The run with the median time counts
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// For both sides [default: 16GB for dropdb, else 4GB]
    #[arg(long, value_name = "SIZE")]
    shared_buffers: Option<String>,
    /// Also let PostgreSQL replay everything through `wal fetch`
    #[arg(long)]
    fetch: bool,
    #[command(flatten)]
    corpora: Corpora,
    #[command(flatten)]
    subject: Subject,
}

#[derive(Clone, Copy, Default)]
struct Timing {
    files: Duration,
    server: Duration,
    /// The size of the databases.
    bytes: u64,
    /// Of the processor time of `restore`.
    serial_share: Option<f64>,
}

impl Timing {
    fn total(self) -> Duration {
        self.files + self.server
    }
}

pub fn run(args: &Args) -> Result<()> {
    let pgbackrest = args.names.iter().any(|name| name == "large").then(tools::pgbackrest).transpose()?;
    // The pgBackRest that can be installed may not know the newest majors.
    let older = Corpora { postgres: "15".into(), ..args.corpora.clone() };
    pgreel_testkit::Postgres::find(&older.postgres)?;
    let others: Vec<&String> = args.names.iter().filter(|name| *name != "large").collect();
    let mut corpora = args.corpora.get_all(&others)?.into_iter();
    let pgreel = args.subject.stage();
    let mut table = Table::new(
        "Restore to a server that takes writes",
        &[
            "corpus",
            "by",
            "files",
            "server",
            "total",
            "speed to PostgreSQL",
            "speed to one job",
            "serial CPU",
        ],
    );
    let mut limits = Table::new("\nOther ratios", &["corpus", "what", "it takes", "ratio"]);
    for name in &args.names {
        let corpus =
            if name == "large" { older.get(name)? } else { corpora.next().expect("one for each name") };
        let (default_buffers, goal) = match name.as_str() {
            "shop" | "shop-pglz" => ("4GB", Target::AtLeast(3.0)),
            "narrow" => ("4GB", Target::AtLeast(5.0)),
            "bulk" => ("4GB", Target::AtLeast(5.5)),
            "pgbench" => ("4GB", Target::AtLeast(2.5)),
            "dropdb" => ("16GB", Target::AtLeast(20.0)),
            _ => ("4GB", Target::None),
        };
        let buffers = args.shared_buffers.as_deref().unwrap_or(default_buffers);
        let cells = |by: String, it: Timing| {
            vec![name.clone(), by, seconds(it.files), seconds(it.server), seconds(it.total())]
        };

        eprintln!("Importing {name}");
        let repo = scratch();
        let pgreel = pgreel.repo(repo.path());
        pgreel.run(["init"]).success();
        pgreel.command().args(["wal", "push"]).args(corpus.wal_files()).succeed();
        pgreel.command().args(["backup", "--adopt"]).arg(corpus.base_dir()).succeed();
        let time = |jobs, more: &[&str]| {
            median(args.runs, |is_first| restore(&pgreel, &corpus, jobs, buffers, more, is_first))
        };

        eprintln!("Replaying {name} with PostgreSQL");
        let stock = median(args.runs, |_| peers::copy_and_replay(&corpus, buffers));
        table.row(cells(format!("PostgreSQL {}", corpus.postgres()), stock));

        let (mut one_job, mut ours) = (None, Timing::default());
        for &jobs in &args.jobs {
            eprintln!("Restoring {name} with --jobs {jobs}");
            ours = time(jobs, &[]);
            let goal = if args.jobs.last() == Some(&jobs) { goal } else { Target::None };
            let mut row = cells(format!("pgreel --jobs {jobs}"), ours);
            row.push(ratio(stock.total().div_duration_f64(ours.total()), goal));
            row.push(one_job.map_or(String::new(), |one: Timing| {
                ratio(one.files.div_duration_f64(ours.files), Target::None)
            }));
            row.extend(ours.serial_share.filter(|_| jobs > 1).map(|share| format!("{:.1}%", share * 100.0)));
            table.row(row);
            one_job = one_job.or((jobs == 1).then_some(ours));
        }

        let mut compare = |what: String, takes: String, value: f64, goal| {
            limits.row([name.clone(), what, takes, ratio(value, goal)])
        };
        let disk = median(args.runs, |_| peers::write_to_disk(ours.bytes)).files;
        compare(
            format!("`restore`'s speed to dd of {}", megabytes(ours.bytes)),
            seconds(disk),
            disk.div_duration_f64(ours.files),
            Target::None,
        );
        if name != "large" {
            let [one, two] =
                [1, 2].map(|jobs| median(args.runs, |_| restore_into_memory(&pgreel, jobs)).files);
            compare(
                "two jobs' speed to one, into memory".into(),
                seconds(two),
                one.div_duration_f64(two),
                Target::AtLeast(1.7),
            );
        }
        if args.fetch {
            let fetching = time(cores(), &["--replay", "postgres"]).server;
            let speed = stock.server.div_duration_f64(fetching);
            compare(
                "PostgreSQL's speed through `wal fetch`".into(),
                seconds(fetching),
                speed,
                Target::AtLeast(0.95),
            );
        }
        if name == "tenants" {
            let one = time(cores(), &["--database", "tenant3"]);
            compare(
                "time of one database".into(),
                seconds(one.total()),
                one.total().div_duration_f64(ours.total()),
                Target::AtMost(0.2),
            );
            compare(
                "its space".into(),
                megabytes(one.bytes),
                one.bytes as f64 / ours.bytes as f64,
                Target::AtMost(0.2),
            );
        }
        if let Some(program) = pgbackrest.as_ref().filter(|_| name == "large") {
            let peer = peers::PgBackRestRepository::import(program, &corpus)?;
            let theirs = median(args.runs, |_| peer.restore(buffers)).total();
            compare(
                format!("speed to {}", peer.version()),
                seconds(theirs),
                theirs.div_duration_f64(ours.total()),
                Target::None,
            );
        }
    }
    table.print();
    limits.print();
    Ok(())
}

/// `run` is told whether it is the first.
fn median(runs: u32, run: impl FnMut(bool) -> Timing) -> Timing {
    let mut times: Vec<_> = (0..runs).map(|index| index == 0).map(run).collect();
    times.sort_by_key(|timing| timing.total());
    times[times.len() / 2]
}

/// Runs `work`, and the processes that it starts, on `count` cores. One job would otherwise use a second core, since
/// decoding, replaying and writing overlap.
fn on_cores<T: Send>(count: usize, work: impl FnOnce() -> T + Send) -> T {
    let confined = || {
        let (thread, mut cores) = (Pid::from_raw(0), CpuSet::new());
        let all = sched_getaffinity(thread).expect("ask for the cores");
        for core in (0..CpuSet::count()).filter(|&core| all.is_set(core) == Ok(true)).take(count) {
            cores.set(core).expect("the core is in range");
        }
        sched_setaffinity(thread, &cores).expect("keep to some cores");
        work()
    };
    std::thread::scope(|scope| scope.spawn(confined).join().expect("the work panicked"))
}

/// Here the disk is not the limit.
fn restore_into_memory(pgreel: &Pgreel, jobs: usize) -> Timing {
    let (dir, mut restore) = (tempfile::tempdir_in("/dev/shm").expect("make a directory"), pgreel.command());
    restore.args(["--jobs", &jobs.to_string(), "restore", "--name", "busy"]).arg(dir.path());
    Timing { files: on_cores(jobs, || wall_time(|| restore.succeed()).1), ..Timing::default() }
}

fn restore(
    pgreel: &Pgreel,
    corpus: &Corpus,
    jobs: usize,
    buffers: &str,
    more: &[&str],
    checks_rows: bool,
) -> Timing {
    let (dir, cores, jobs) = (scratch(), jobs, jobs.to_string());
    let data = dir.path().join("data");
    settle();
    let mut restore = pgreel.command();
    restore.args(["--json", "--jobs", &jobs, "restore", "--name", "busy"]).args(more).arg(&data);
    let is_partial = more.contains(&"--database");
    if is_partial {
        restore.arg("--bindir").arg(corpus.postgres().bindir());
    }
    let (report, files) = on_cores(cores, || wall_time(|| restore.outcome().success().json()));
    let serial_share =
        report["serial_cpu_seconds"].as_f64().zip(report["cpu_seconds"].as_f64()).map(|(it, all)| it / all);

    let mut cluster = Cluster::builder(corpus.postgres()).env("PGREEL_JOBS", jobs).open(&data);
    Corpus::tune_for_replay(&mut cluster, buffers);
    let (server, bytes) = (cluster.recover(), tree_size(&data.join("base")));
    if checks_rows && is_partial {
        let (found, all) = (cluster.digest(), corpus.digest());
        assert!(!found.is_empty() && found.lines().all(|line| all.contains(line)), "the rows differ");
    } else if checks_rows {
        cluster.assert_digest(&corpus.digest());
    }
    Timing { files, server, bytes, serial_share }
}
