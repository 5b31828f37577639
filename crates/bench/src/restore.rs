//! From our repository to a promoted server, against PostgreSQL replaying a plain local archive.

use std::time::Duration;

use anyhow::Result;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use pgreel_bench::{Corpora, Table, Target, ratio, seconds, wall_time};
use pgreel_testkit::{Cluster, Corpus, Pgreel, Postgres, Run, copy_tree, scratch};

use crate::end_to_end::{Subject, settle};

#[derive(clap::Args)]
pub struct Args {
    /// The corpora to restore
    #[arg(default_values = ["shop", "narrow", "bulk", "pgbench", "dropdb"])]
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
    #[command(flatten)]
    corpora: Corpora,
    #[command(flatten)]
    subject: Subject,
}

pub fn run(args: &Args) -> Result<()> {
    let postgres = Postgres::find(&args.corpora.postgres)?;
    let pgreel = args.subject.stage();
    let mut table = Table::new(
        format!("Restore to promotion, PostgreSQL {postgres}"),
        &["corpus", "by", "copy or restore", "server", "total", "speed to PostgreSQL", "speed to one job"],
    );
    for (name, corpus) in args.names.iter().zip(args.corpora.get_all(&args.names)?) {
        let (default_buffers, goal) = match name.as_str() {
            "shop" | "narrow" | "bulk" => ("4GB", Target::AtLeast(2.5)),
            "pgbench" => ("4GB", Target::AtLeast(2.0)),
            "dropdb" => ("16GB", Target::AtLeast(10.0)),
            _ => ("4GB", Target::None),
        };
        let buffers = args.shared_buffers.as_deref().unwrap_or(default_buffers);
        let cells = |by: String, (files, server): (Duration, Duration)| {
            vec![name.clone(), by, seconds(files), seconds(server), seconds(files + server)]
        };

        eprintln!("Importing {name}");
        let repo = scratch();
        let pgreel = pgreel.repo(repo.path());
        pgreel.run(["init"]).success();
        pgreel.command().args(["wal", "push"]).args(corpus.wal_files()).succeed();
        pgreel.command().args(["backup", "--adopt"]).arg(corpus.base_dir()).succeed();

        eprintln!("Replaying {name} with PostgreSQL");
        let stock = median(args.runs, || (copy_base(&corpus), corpus.stock_replay(buffers)));
        table.row(cells("PostgreSQL".to_owned(), stock));

        let mut one_job = None;
        for &jobs in &args.jobs {
            eprintln!("Restoring {name} with --jobs {jobs}");
            let ours = median(args.runs, || restore(&pgreel, &corpus, jobs, buffers));
            let total = ours.0 + ours.1;
            let goal = if args.jobs.last() == Some(&jobs) { goal } else { Target::None };
            let scaling = if jobs == 2 { Target::AtLeast(1.6) } else { Target::None };
            let mut row = cells(format!("pgreel --jobs {jobs}"), ours);
            row.push(ratio((stock.0 + stock.1).div_duration_f64(total), goal));
            row.extend(one_job.map(|one: Duration| ratio(one.div_duration_f64(total), scaling)));
            table.row(row);
            one_job = one_job.or((jobs == 1).then_some(total));
        }
    }
    table.print();
    Ok(())
}

fn median(runs: u32, mut run: impl FnMut() -> (Duration, Duration)) -> (Duration, Duration) {
    let mut times: Vec<_> = (0..runs).map(|_| run()).collect();
    times.sort_by_key(|&(files, server)| files + server);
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

/// The baseline's copy goes no further than the page cache, which favours it.
fn copy_base(corpus: &Corpus) -> Duration {
    let dir = scratch();
    settle();
    wall_time(|| copy_tree(&corpus.base_dir(), dir.path())).1
}

/// The time that `restore` takes, and the time from the server's start to its promotion.
fn restore(pgreel: &Pgreel, corpus: &Corpus, jobs: usize, shared_buffers: &str) -> (Duration, Duration) {
    let (dir, cores, jobs) = (scratch(), jobs, jobs.to_string());
    let data = dir.path().join("data");
    settle();
    let mut restore = pgreel.command();
    restore.args(["--jobs", &jobs, "restore", "--name", "end"]).arg(&data);
    let (report, restoring) = on_cores(cores, || wall_time(|| restore.outcome().success()));
    // How much was left to PostgreSQL explains the server's share.
    report.stdout.lines().filter(|line| line.contains("replay:")).for_each(|line| eprintln!("{line}"));

    let mut cluster = Cluster::builder(corpus.postgres()).env("PGREEL_JOBS", jobs).open(data);
    Corpus::tune_for_replay(&mut cluster, shared_buffers);
    let recovering = cluster.recover();
    cluster.assert_digest(&corpus.digest());
    (restoring, recovering)
}
