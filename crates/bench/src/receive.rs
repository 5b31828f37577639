//! Commit throughput behind a synchronous receiver that writes to a local directory.

use std::process::Stdio;

use anyhow::{Context, Result};
use pgreel_bench::{Table, Target, ratio};
use pgreel_testkit::process::{Background, Signal};
use pgreel_testkit::{Cluster, Pgreel, Postgres, Receiver, Run, scratch};

use crate::end_to_end::{Subject, settle};

#[derive(clap::Args)]
pub struct Args {
    /// The numbers of pgbench clients
    #[arg(long, value_delimiter = ',', default_value = "1,8")]
    clients: Vec<u32>,
    /// Runs of each receiver, which take turns
    #[arg(long, default_value_t = 6, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// The length of a run
    #[arg(long, default_value_t = 5)]
    seconds: u32,
    /// pgbench's scale
    #[arg(long, default_value_t = 8)]
    scale: u32,
    /// A major version, or an installation's name
    #[arg(long, default_value = "18.6", value_name = "VERSION")]
    postgres: String,
    #[command(flatten)]
    subject: Subject,
}

pub fn run(args: &Args) -> Result<()> {
    let postgres = Postgres::find(&args.postgres)?;
    let pgreel = args.subject.stage();
    // No checkpoint, so that no run pays for more page images than another.
    let builder = Cluster::builder(&postgres).stock_settings().set("checkpoint_timeout", "1d");
    let server = builder.set("max_wal_size", "100GB").set("autovacuum", "off").start();
    server.pgbench(&["--initialize", "--quiet", &format!("--scale={}", args.scale)]);
    server.set("synchronous_standby_names", format!("{}, pg_receivewal", Receiver::NAME));
    server.reload();

    let title = format!("Commits per second behind a synchronous receiver, PostgreSQL {postgres}");
    let mut table =
        Table::new(title, &["clients", "pg_receivewal", "pgreel", "ratio", "ratios of single turns"]);
    for &clients in &args.clients {
        let load = || commits_per_second(&server, clients, args.seconds);
        behind_pg_receivewal(&server, load).context("warming up")?;
        let mut turns = Vec::new();
        for turn in 0..args.runs {
            turns.push(if turn % 2 == 0 {
                (behind_pg_receivewal(&server, load)?, behind_pgreel(&server, &pgreel, load)?)
            } else {
                let ours = behind_pgreel(&server, &pgreel, load)?;
                (behind_pg_receivewal(&server, load)?, ours)
            });
        }
        let (peer, ours) = turns.iter().fold((0.0, 0.0), |sum, turn| (sum.0 + turn.0, sum.1 + turn.1));
        let singles: Vec<_> = turns.iter().map(|(peer, ours)| format!("{:.2}", ours / peer)).collect();
        table.row([
            clients.to_string(),
            format!("{:.0}", peer / f64::from(args.runs)),
            format!("{:.0}", ours / f64::from(args.runs)),
            ratio(ours / peer, Target::AtLeast(0.95)),
            singles.join(" "),
        ]);
    }
    table.print();
    Ok(())
}

/// Each run has a new slot and a new directory, so that none begins with a backlog.
fn behind_pgreel(server: &Cluster, pgreel: &Pgreel, load: impl Fn() -> Result<f64>) -> Result<f64> {
    let dir = scratch();
    let pgreel = pgreel.repo(dir.path());
    pgreel.run(["init"]).success();
    create_slot(server);
    let receiver = Receiver::attach(&pgreel, server);
    let rate = load();
    receiver.stop(Signal::SIGTERM);
    drop_slot(server);
    rate
}

fn behind_pg_receivewal(server: &Cluster, load: impl Fn() -> Result<f64>) -> Result<f64> {
    let dir = scratch();
    create_slot(server);
    let mut command = server.command("pg_receivewal");
    command.args(["--synchronous", "--slot=pgreel", "--directory"]).arg(dir.path()).stderr(Stdio::null());
    let receiver = Background(command.spawn()?);
    let rate = load();
    drop(receiver);
    drop_slot(server);
    rate
}

/// A slot that is left to itself begins at the last checkpoint, which is long ago.
fn create_slot(server: &Cluster) {
    server.sql(
        "select pg_create_physical_replication_slot('pgreel', true); \
         select pg_replication_slot_advance('pgreel', pg_current_wal_flush_lsn())",
    );
}

fn drop_slot(server: &Cluster) {
    server.wait_until("not exists (select from pg_stat_replication)");
    server.sql("select pg_drop_replication_slot('pgreel')");
}

fn commits_per_second(server: &Cluster, clients: u32, seconds: u32) -> Result<f64> {
    server.wait_until(
        "exists (select from pg_stat_replication where sync_state = 'sync' and flush_lsn = pg_current_wal_flush_lsn())",
    );
    settle();
    let mut pgbench = server.command("pgbench");
    pgbench.args(["--no-vacuum", "--builtin=simple-update", "--protocol=prepared"]);
    let report = pgbench.args([format!("--client={clients}"), format!("--time={seconds}")]).succeed();
    let rate = report.lines().find_map(|line| line.strip_prefix("tps = ")?.split(' ').next()?.parse().ok());
    rate.context("pgbench reported no rate")
}
