//! How `status`, planning a restore and `expire` grow with the number of files and segments.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use pgreel_bench::{Table, Target, megabytes, ratio, seconds};
use pgreel_testkit::{Cluster, Pgreel, Postgres, Run, file_names, process, scratch};
use pgreel_wal::write::{Identity, NewRecord, Writer};
use pgreel_wal::{Lsn, Origin, PAGE_SIZE, Reader, Rmgr, Segment, Timestamp, Xid};

use crate::end_to_end::{Subject, settle};

/// How many segments one `wal push` is given.
const BATCH: u64 = 2000;

#[derive(clap::Args)]
pub struct Args {
    /// The number of relation files, and of segments. A tenth of it is measured too
    #[arg(long, default_value_t = 100_000, value_parser = clap::value_parser!(u64).range(10..))]
    size: u64,
    /// The version of PostgreSQL
    #[arg(long, default_value = "18.6")]
    postgres: String,
    #[command(flatten)]
    subject: Subject,
}

struct Cost {
    command: &'static str,
    time: Duration,
    memory: u64,
}

pub fn run(args: &Args) -> Result<()> {
    let postgres = Postgres::find(&args.postgres)?;
    let pgreel = args.subject.stage();
    let (small, large) =
        (at_size(&pgreel, &postgres, args.size / 10)?, at_size(&pgreel, &postgres, args.size)?);
    let mut table = Table::new(
        format!("{} relation files and as many segments, beside a tenth of that", args.size),
        &["command", "time at a tenth", "time", "growth", "memory at a tenth", "memory", "growth"],
    );
    for (small, large) in small.iter().zip(&large) {
        table.row([
            large.command.to_owned(),
            seconds(small.time),
            seconds(large.time),
            ratio(large.time.div_duration_f64(small.time), Target::AtMost(10.0)),
            megabytes(small.memory),
            megabytes(large.memory),
            ratio(large.memory as f64 / small.memory as f64, Target::AtMost(10.0)),
        ]);
    }
    table.print();
    Ok(())
}

fn at_size(pgreel: &Pgreel, postgres: &Postgres, size: u64) -> Result<[Cost; 3]> {
    eprintln!("Storing {size} files and segments");
    let dir = scratch();
    let pgreel = pgreel.repo(dir.path().join("repo"));
    pgreel.run(["init"]).success();
    let mut server = Cluster::builder(postgres).checksums(false).segment_size_mb(1).plain_archive().start();
    let last = adopt(&pgreel, &mut server, &dir.path().join("first"), size, 1)?;
    let next = push_sparse(&pgreel, &last, size)?;

    let status =
        measure(&pgreel, "status", &[], &[&format!("\"wal_segments\": {}", size + archived(&server))])?;
    let restored = dir.path().join("restored");
    let target = (size + FIRST_XID).to_string();
    let restore = ["--dry-run", "--xid", &target, restored.to_str().context("the path is not UTF-8")?];
    let planning = measure(&pgreel, "restore", &restore, &[])?;

    // A second backup, after all those segments, leaves them and two thirds of the first one's pages to expire.
    postgres.command("pg_resetwal").args(["--force", "-l", &next]).arg(server.data_dir()).succeed();
    server.start();
    adopt(&pgreel, &mut server, &dir.path().join("second"), size, 2)?;
    let expire = measure(&pgreel, "expire", &["--keep", "1"], &["\"deferred_by\": []"])?;
    let left = pgreel.json(["status"])["clusters"][0]["space"]["wal_segments"].as_u64();
    ensure!(left <= Some(archived(&server)), "expire left {left:?} segments");
    Ok([status, planning, expire])
}

/// Far beyond those of the server's own transactions.
const FIRST_XID: u64 = 1_000_000;

/// No LSN, checksum or flags; free space from byte 24 to the end; 8 kB and version 4. Any other would count as corrupt.
const EMPTY_PAGE_HEADER: [u8; 24] =
    [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 24, 0, 0, 32, 0, 32, 4, 32, 0, 0, 0, 0];

fn archived(server: &Cluster) -> u64 {
    file_names(&server.archive_dir()).iter().filter(|name| pgreel_testkit::is_segment_name(name)).count()
        as u64
}

/// Stores a base backup that is padded with relation files, and stops the server. Returns its last archived segment.
fn adopt(pgreel: &Pgreel, server: &mut Cluster, base: &Path, files: u64, version: u64) -> Result<PathBuf> {
    server.base_backup(base, &[]);
    let last = server.archive_dir().join(server.archive_now());
    // A clean stop would archive one more segment, where the sparse ones are to go.
    server.shut_down(pgreel_testkit::Shutdown::Immediate);
    for number in 0..files {
        let mut file = File::create(base.join(format!("base/1/{}", 100_000 + number)))?;
        file.write_all(&EMPTY_PAGE_HEADER)?;
        write!(file, "{number} {}", if number % 3 == 0 { 0 } else { version })?;
        file.set_len(PAGE_SIZE as u64)?;
    }
    let wal = file_names(&server.archive_dir()).into_iter().map(|name| server.archive_dir().join(name));
    pgreel.command().args(["wal", "push"]).args(wal).succeed();
    pgreel.command().args(["backup", "--adopt"]).arg(base).succeed();
    fs::remove_dir_all(base)?;
    Ok(last)
}

/// Archives `count` segments after `last`, each with one commit. Returns the name of a segment beyond them.
fn push_sparse(pgreel: &Pgreel, last: &Path, count: u64) -> Result<String> {
    let (content, mut reader, mut prev) = (fs::read(last)?, Reader::new(), Lsn(0));
    let origin = Origin::parse(&content).map_err(|problem| anyhow::anyhow!("{problem}"))?;
    let mut records = reader.feed(&content);
    while let Some(record) = records.next_record()? {
        prev = record.lsn();
    }
    let (identity, size) = (Identity::from(origin), origin.segment_size);
    let name = |index: u64| {
        Segment { timeline: origin.timeline, number: size.number_of(origin.start) + index }
            .name(size)
            .to_string()
    };
    let now = std::time::UNIX_EPOCH.elapsed()?.as_micros() as i64;
    for first in (1..=count).step_by(BATCH as usize) {
        let (dir, mut push) = (scratch(), pgreel.command());
        push.args(["wal", "push"]).current_dir(dir.path());
        for index in first..(first + BATCH).min(count + 1) {
            let file = File::create(dir.path().join(name(index)))?;
            let mut writer = Writer::after(file, identity, size.number_of(origin.start) + index, prev);
            let time = Timestamp::from_unix_micros(now + index as i64).0.to_le_bytes();
            let commit = NewRecord::new(Rmgr::TRANSACTION, pgreel_wal::typed::xact::COMMIT);
            writer.append(&commit.xid(Xid((FIRST_XID + index) as u32)).main_data(&time))?;
            prev = writer.switch()?;
            writer.finish_page()?.set_len(size.bytes())?;
            push.arg(name(index));
        }
        push.succeed();
    }
    Ok(name(count + 2))
}

/// Runs a command whose JSON must contain each of `expected`. A rehearsal first has the kernel cache what it reads, which
/// would otherwise be so only for the smaller repository.
fn measure(pgreel: &Pgreel, command: &'static str, args: &[&str], expected: &[&str]) -> Result<Cost> {
    let dir = scratch();
    let output = dir.path().join("output");
    pgreel.command().arg(command).args(args).args((command == "expire").then_some("--dry-run")).succeed();
    settle();
    let began = Instant::now();
    let mut child = pgreel
        .command()
        .args([command, "--json"])
        .args(args)
        .stdout(Stdio::from(File::create(&output)?))
        .spawn()?;
    let (status, memory) = process::wait_with_peak_memory(&mut child);
    let (time, printed) = (began.elapsed(), fs::read_to_string(output)?);
    ensure!(
        status.success() && expected.iter().all(|text| printed.contains(text)),
        "{command} gave {printed}"
    );
    Ok(Cost { command, time, memory })
}
