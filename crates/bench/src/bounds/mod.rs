//! What must stay bounded as the input grows: memory, requests, and the bytes that are stored and read.

mod chain;
mod growth;
mod memory;
mod merge;

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use pgreel_testkit::{Builder, Cluster, FaultyProxy, Minio, Pgreel, Postgres, process};

use crate::end_to_end::Subject;

#[derive(clap::Args)]
pub struct Args {
    /// What to measure [default: all]
    #[arg(value_enum)]
    parts: Vec<Part>,
    #[command(flatten)]
    growth: growth::Args,
    /// The version of PostgreSQL
    #[arg(long, default_value = "18.6")]
    postgres: String,
    #[command(flatten)]
    subject: Subject,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    /// Each command's memory, time and requests on ten times the data
    Growth,
    /// What a merge with little memory stores and reads
    Merge,
    /// The requests of a restore after 100 incremental backups and expire
    Chain,
    /// The memory of backup and of the archive worker with incompressible data
    Noise,
    /// The memory of restore and wal stats with a record of 500 MB
    Record,
}

pub fn run(args: &Args) -> Result<()> {
    let postgres = Postgres::find(&args.postgres)?;
    pgreel_testkit::tools::minio()?;
    let pgreel = args.subject.stage().env("PGREEL_JOBS", "2");
    let all = <Part as clap::ValueEnum>::value_variants();
    all.iter().filter(|part| args.parts.is_empty() || args.parts.contains(part)).try_for_each(|part| {
        match part {
            Part::Growth => growth::run(&pgreel, &postgres, &args.growth),
            Part::Merge => merge::run(&pgreel, &postgres),
            Part::Chain => chain::run(&pgreel, &postgres),
            Part::Noise => memory::with_noise(&pgreel, &postgres),
            Part::Record => memory::with_huge_record(&pgreel, &postgres),
        }
    })
}

/// A new repository in MinIO, behind a proxy that counts.
struct Bucket {
    pgreel: Pgreel,
    proxy: FaultyProxy,
    minio: Minio,
}

struct Cost {
    time: Duration,
    memory: u64,
    requests: usize,
    pack_bytes_read: u64,
    pack_bytes_written: u64,
}

impl Bucket {
    fn new(pgreel: &Pgreel) -> Bucket {
        let minio = Minio::start();
        let proxy = FaultyProxy::start(&minio);
        let pgreel = pgreel.repo(minio.url("repo")).envs(proxy.env());
        pgreel.run(["init"]).success();
        Bucket { pgreel, proxy, minio }
    }

    fn archive_command(&self) -> String {
        format!("{} wal push --repo {} %p", self.pgreel.path().display(), self.minio.url("repo"))
    }

    /// A server that archives here, past the proxy.
    fn archiving(&self, postgres: &Postgres) -> Builder {
        let builder = Cluster::builder(postgres).envs(self.minio.env()).set("autovacuum", "off");
        builder.set("archive_mode", "on").set("archive_command", self.archive_command())
    }

    fn measure(&self, server: &Cluster, args: &[&str]) -> Result<Cost> {
        let (earlier, read_earlier) = (self.proxy.history().len(), self.proxy.bytes_read("/packs/"));
        let began = Instant::now();
        let mut child = self.pgreel.server(server).command().args(args).stdout(Stdio::null()).spawn()?;
        let (status, memory) = process::wait_with_peak_memory(&mut child);
        let (time, requests) = (began.elapsed(), self.proxy.history().split_off(earlier));
        ensure!(status.success(), "{args:?} failed");
        let of_packs = requests.iter().filter(|(it, _)| it.method == "PUT" && it.target.contains("/packs/"));
        Ok(Cost {
            time,
            memory,
            requests: requests.len(),
            pack_bytes_read: self.proxy.bytes_read("/packs/") - read_earlier,
            pack_bytes_written: of_packs.map(|(request, _)| request.body_len as u64).sum(),
        })
    }
}

fn checkpoint_and_archive(server: &Cluster) {
    server.sql("checkpoint");
    server.archive_now();
}
