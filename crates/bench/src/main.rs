//! Benchmarks, one module each. `cargo xtask bench NAME` builds and runs them.
//!
//! Every figure is a ratio to a peer that is measured in the same run.

mod archive;
mod backup;
mod bounds;
mod codec;
mod corpus;
mod crashes;
mod crc;
mod end_to_end;
mod faults;
mod full_backup;
mod inspect;
mod native;
mod past;
mod pglz;
mod push;
mod receive;
mod restore;
mod run_oracle;
mod run_pasts;
mod run_seals;
mod sample;
mod scale;
mod soak;
mod sync;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
enum Benchmark {
    /// Drain backlogs through PostgreSQL's archiver, beside basic_archive, pgBackRest and wal-rus
    Archive(archive::Args),
    /// `wal push` with each wal_compression, beside bare zstd processes
    Push(push::Args),
    /// Back up and restore beside pgBackRest and tar; archive to a distant object store
    Backup(backup::Args),
    /// Restore to a promoted server, beside PostgreSQL's own replay
    Restore(restore::Args),
    /// The time to a first answer through `open`, `extract` beside a restore, and what the block index costs
    Past(past::Args),
    /// Time and memory of status, restore --dry-run and expire with many files and segments
    Scale(scale::Args),
    /// Memory, requests and stored bytes with large files, long chains, noise and huge records
    Bounds(bounds::Args),
    /// Copy a repository to MinIO beside rclone, and keep it up to date among many segments
    Sync(sync::Args),
    /// Size and speed of the codecs, beside zstd
    Codec(codec::Args),
    /// Commit behind a synchronous receiver, beside pg_receivewal
    Receive(receive::Args),
    /// Kill a primary and its synchronous receiver under load, and count the commits that are restored
    Crashes(crashes::Args),
    /// Record corpora into the cache, and print where they are
    Corpus(corpus::Args),
    /// Replay workloads natively and with PostgreSQL, and compare
    Oracle(run_oracle::Args),
    /// Seal restores at seeded positions, and compare each with a promotion by PostgreSQL
    Seals(run_seals::Args),
    /// Open the past at seeded positions, and compare each page with a sealed restore's
    Pasts(run_pasts::Args),
    /// Crash, fail over, back up, merge and expire under load, then restore moments along the way
    Soak(soak::Args),
    /// `wal stats` beside pg_waldump, and `wal events` over a long archive
    Inspect(inspect::Args),
    /// Run seeded schedules of store faults and kill -9
    Faults(faults::Args),
    /// CRC-32C against slice-by-8, and the record writer's speed
    Crc(crc::Args),
    /// pglz against the server's own C
    Pglz(pglz::Args),
}

fn main() -> anyhow::Result<()> {
    match Benchmark::parse() {
        Benchmark::Archive(args) => archive::run(&args),
        Benchmark::Push(args) => push::run(&args),
        Benchmark::Backup(args) => backup::run(&args),
        Benchmark::Restore(args) => restore::run(&args),
        Benchmark::Past(args) => past::run(&args),
        Benchmark::Scale(args) => scale::run(&args),
        Benchmark::Bounds(args) => bounds::run(&args),
        Benchmark::Sync(args) => sync::run(&args),
        Benchmark::Codec(args) => codec::run(&args),
        Benchmark::Receive(args) => receive::run(&args),
        Benchmark::Crashes(args) => crashes::run(&args),
        Benchmark::Corpus(args) => corpus::run(&args),
        Benchmark::Oracle(args) => run_oracle::run(&args),
        Benchmark::Seals(args) => run_seals::run(&args),
        Benchmark::Pasts(args) => run_pasts::run(&args),
        Benchmark::Soak(args) => soak::run(&args),
        Benchmark::Inspect(args) => inspect::run(&args),
        Benchmark::Faults(args) => faults::run(&args),
        Benchmark::Crc(args) => crc::run(&args),
        Benchmark::Pglz(args) => pglz::run(&args),
    }
}
