//! Peak memory with the worst input: data that does not shrink on its way to a slow store, and one huge record.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use pgreel_bench::{Table, Target, megabytes, seconds};
use pgreel_testkit::{Cluster, Miniature, Pgreel, Postgres, is_segment_name, process, scratch};

use super::{Bucket, checkpoint_and_archive};

/// So long that every thread is soon waiting for the store with all that it may hold.
const LATENCY: Duration = Duration::from_millis(200);
const JOBS: [&str; 3] = ["2", "16", "64"];

fn within(memory: u64, most_megabytes: f64) -> String {
    megabytes(memory) + &Target::AtMost(most_megabytes).verdict(memory as f64 / 1e6)
}

pub(super) fn with_noise(pgreel: &Pgreel, postgres: &Postgres) -> Result<()> {
    let bucket = Bucket::new(pgreel);
    // Without a command, the server keeps its segments and marks them as ready.
    let server = bucket.archiving(postgres).set("archive_command", "").start();
    let noise = server.dir().join("noise");
    fs::write(&noise, Miniature::noise(48 << 20))?;
    for n in 0..16 {
        server.sql(format!(
            "create table t{n} (x bytea); alter table t{n} alter x set storage external; \
             insert into t{n} values (pg_read_binary_file('{}'))",
            noise.display()
        ));
    }
    server.switch_wal();
    let workers: Vec<_> = JOBS.iter().map(|jobs| drain(pgreel, &server, jobs)).collect::<Result<_>>()?;

    server.set("archive_command", bucket.archive_command());
    server.reload();
    checkpoint_and_archive(&server);
    bucket.proxy.set_latency(LATENCY);
    let mut table = Table::new(
        format!("800 MB of noise to MinIO, with {LATENCY:?} for each request"),
        &["jobs", "archive worker", "time", "backup", "time"],
    );
    let data = server.data_dir().display().to_string();
    for (jobs, (memory, time)) in JOBS.into_iter().zip(workers) {
        let backup = bucket.measure(&server, &["backup", "--full", "--pgdata", &data, "--jobs", jobs])?;
        table.row([
            jobs.to_owned(),
            within(memory, 384.0),
            seconds(time),
            within(backup.memory, 512.0),
            seconds(backup.time),
        ]);
        bucket.measure(&server, &["expire", "--keep", "1"])?;
    }
    table.print();
    Ok(())
}

/// Asks a worker for each ready segment, as the module would. Returns its peak memory and the time.
fn drain(pgreel: &Pgreel, server: &Cluster, jobs: &str) -> Result<(u64, Duration)> {
    let bucket = Bucket::new(pgreel);
    bucket.proxy.set_latency(LATENCY);
    let (mut command, began) = (bucket.pgreel.env("PGREEL_JOBS", jobs).command(), Instant::now());
    let mut worker = command.args(["wal", "worker"]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let (mut requests, answers) = worker.stdin.take().zip(worker.stdout.take()).context("it has no pipes")?;
    let mut answers = BufReader::new(answers).lines();
    for name in server.ready_files().iter().filter(|name| is_segment_name(name)) {
        writeln!(requests, "{}", server.wal_dir().join(name).display())?;
        let answer = answers.next().context("the worker has ended")??;
        ensure!(answer.starts_with("ok"), "the worker says: {answer}");
    }
    let measured = (process::peak_memory(worker.id()).context("the worker has ended")?, began.elapsed());
    drop(requests);
    worker.wait()?;
    Ok(measured)
}

pub(super) fn with_huge_record(pgreel: &Pgreel, postgres: &Postgres) -> Result<()> {
    let mut table = Table::new("500 MB of logical messages, on MinIO", &["messages", "restore", "wal stats"]);
    for count in [1, 5000] {
        let (bucket, dir) = (Bucket::new(pgreel), scratch());
        let server = bucket.archiving(postgres).start();
        bucket.measure(&server, &["backup"])?;
        server.sql(format!(
            "select count(pg_logical_emit_message(true, 'large', repeat('x', 500000000 / {count}))) from generate_series(1, {count})"
        ));
        checkpoint_and_archive(&server);
        let restore =
            bucket.measure(&server, &["restore", &dir.path().join("data").display().to_string()])?;
        let stats = bucket.measure(&server, &["wal", "stats"])?;
        table.row([count.to_string(), megabytes(restore.memory), megabytes(stats.memory)]);
    }
    table.print();
    Ok(())
}
