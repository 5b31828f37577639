//! The same commands on a database of sparse files, and on a much larger one.

use std::fs::File;

use anyhow::Result;
use nix::fcntl::PosixFadviseAdvice::POSIX_FADV_DONTNEED;
use nix::fcntl::posix_fadvise;
use pgreel_bench::{Table, Target, megabytes, ratio, seconds};
use pgreel_testkit::{Pgreel, Postgres, scratch};

use super::{Bucket, Cost, checkpoint_and_archive};

#[derive(clap::Args)]
#[group(id = "growth")]
pub struct Args {
    /// The smaller database of `growth`, in GB
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u64).range(1..))]
    from: u64,
    /// The larger one
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u64).range(1..))]
    to: u64,
    /// Leave out restore, which needs so much room on the disk
    #[arg(long)]
    no_restore: bool,
}

pub(super) fn run(pgreel: &Pgreel, postgres: &Postgres, &Args { from, to, no_restore }: &Args) -> Result<()> {
    let (small, large) =
        (at_size(pgreel, postgres, from, no_restore)?, at_size(pgreel, postgres, to, no_restore)?);
    let mut table = Table::new(
        format!("From {from} GB to {to} GB of sparse files, on MinIO"),
        &["command", "memory", "growth", "time", "growth", "requests", "growth"],
    );
    let as_the_data = Target::AtMost(to as f64 / from as f64);
    for ((command, small), (_, large)) in small.iter().zip(&large) {
        table.row([
            command.to_string(),
            format!("{} to {}", megabytes(small.memory), megabytes(large.memory)),
            ratio(large.memory as f64 / small.memory as f64, Target::AtMost(1.5)),
            format!("{} to {}", seconds(small.time), seconds(large.time)),
            ratio(large.time.div_duration_f64(small.time), as_the_data),
            format!("{} to {}", small.requests, large.requests),
            ratio(large.requests as f64 / small.requests as f64, as_the_data),
        ]);
    }
    table.print();
    Ok(())
}

/// Each table has one row, and then empty pages up to 1 GB. Every table changes between two commands.
fn at_size(
    pgreel: &Pgreel,
    postgres: &Postgres,
    gigabytes: u64,
    no_restore: bool,
) -> Result<Vec<(&'static str, Cost)>> {
    eprintln!("Measuring {gigabytes} GB");
    let (bucket, dir) = (Bucket::new(pgreel), scratch());
    let mut server = bucket.archiving(postgres).start();
    let create =
        |n| server.sql(format!("create table t{n} as select 0 n; select pg_relation_filepath('t{n}')"));
    let paths: Vec<String> = (0..gigabytes).map(create).collect();
    server.stop();
    let open = |path: &String| File::options().write(true).open(server.data_dir().join(path));
    let tables = paths.iter().map(open).collect::<Result<Vec<_>, _>>()?;
    tables.iter().try_for_each(|table| table.set_len(1 << 30))?;
    server.start();
    let change = || {
        for n in 0..gigabytes {
            let row = server.sql(format!("select ctid from t{n} limit 1"));
            server.sql(format!("update t{n} set n = n + 1 where ctid = '{row}'"));
        }
        checkpoint_and_archive(&server);
    };

    let [restored, copy] = ["restored", "copy"].map(|name| dir.path().join(name).display().to_string());
    let data = server.data_dir().display().to_string();
    let commands: [(&str, &[&str]); 8] = [
        ("full backup", &["backup", "--pgdata", &data]),
        ("incremental backup", &["backup", "--pgdata", &data]),
        ("merge", &["merge"]),
        ("status", &["status"]),
        ("verify", &["verify"]),
        ("sync", &["sync", &copy]),
        ("expire", &["expire", "--keep", "1"]),
        ("restore", &["restore", &restored]),
    ];
    let measure = |(name, args)| {
        change();
        // Otherwise only the smaller database would be read from the kernel's cache.
        tables.iter().try_for_each(|table| posix_fadvise(table, 0, 0, POSIX_FADV_DONTNEED))?;
        Ok((name, bucket.measure(&server, args)?))
    };
    commands.into_iter().filter(|(name, _)| !(no_restore && *name == "restore")).map(measure).collect()
}
