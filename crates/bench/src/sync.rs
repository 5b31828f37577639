//! `sync` to MinIO beside `rclone copy`, and what it costs with nothing new.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use pgreel_bench::{Table, Target, megabytes, ratio, seconds, wall_time};
use pgreel_testkit::process::Background;
use pgreel_testkit::{
    Cluster, FaultyProxy, Miniature, Minio, Pgreel, Postgres, Run, command, file_names, scratch, tools,
    tree_size, wait_until,
};

use crate::end_to_end::{Subject, settle};

#[derive(clap::Args)]
pub struct Args {
    /// The rows of the table whose loading and backup are copied
    #[arg(long, default_value_t = 2_000_000)]
    rows: u64,
    /// How many segments the run with nothing new finds on both sides
    #[arg(long, default_value_t = 100_000)]
    segments: u64,
    /// The version of PostgreSQL
    #[arg(long, default_value = "18.6")]
    postgres: String,
    #[command(flatten)]
    subject: Subject,
}

const RUNS: usize = 3;

pub fn run(args: &Args) -> Result<()> {
    // Tools can be installed only while this may still be root.
    let (rclone, _, postgres) = (tools::rclone()?, tools::minio()?, Postgres::find(&args.postgres)?);
    let (pgreel, minio) = (args.subject.stage(), Minio::start());
    let pgreel = pgreel.envs(minio.env());
    first_sync(&pgreel, &minio, &rclone, &postgres, args.rows)?;
    among_many(&pgreel, &minio, args.segments)
}

fn first_sync(pgreel: &Pgreel, minio: &Minio, rclone: &Path, postgres: &Postgres, rows: u64) -> Result<()> {
    let dir = scratch();
    let root = dir.path().join("repo");
    let pgreel = pgreel.repo(&root).env("PGREEL_CODEC", "zstd");
    pgreel.run(["init"]).success();
    let push = format!("'{}' --repo '{}' --codec zstd wal push %p", pgreel.path().display(), root.display());
    let mut server =
        Cluster::builder(postgres).set("archive_mode", "on").set("archive_command", push).start();
    // Hashes, which do not shrink.
    server
        .sql(format!("create table t as select g, sha256(g::text::bytea) from generate_series(1, {rows}) g"));
    pgreel.server(&server).run(["backup"]).success();
    server.stop();

    let mut best = [Duration::MAX; 2];
    for run in 0..RUNS {
        let (mut ours, theirs) =
            (pgreel.command(), rclone_copy(rclone, minio, &root, &format!("rclone{run}")));
        ours.args(["sync", &minio.url(&format!("sync{run}"))]);
        for (best, mut copy) in best.iter_mut().zip([ours, theirs]) {
            settle();
            *best = wall_time(|| copy.succeed()).1.min(*best);
        }
    }
    pgreel.repo(minio.url("sync0")).run(["verify"]).success();
    let title =
        format!("A first copy of {} from a directory to MinIO, best of {RUNS}", megabytes(tree_size(&root)));
    let mut table = Table::new(title, &["pgreel sync", "rclone copy", "speed"]);
    let speed = ratio(best[1].div_duration_f64(best[0]), Target::AtLeast(0.8));
    table.row([seconds(best[0]), seconds(best[1]), speed]);
    table.print();
    Ok(())
}

fn rclone_copy(program: &Path, minio: &Minio, from: &Path, prefix: &str) -> Command {
    let mut rclone = command(program);
    rclone.args(["copy", "--config", "", "--s3-provider", "Minio", "--s3-no-check-bucket"]);
    rclone.args(["--s3-access-key-id", Minio::ACCESS_KEY, "--s3-secret-access-key", Minio::SECRET_KEY]);
    rclone.args([
        "--s3-region",
        Minio::REGION,
        "--s3-endpoint",
        &format!("http://127.0.0.1:{}", minio.port()),
    ]);
    rclone.arg(from).arg(format!(":s3:{}/{prefix}", Minio::BUCKET));
    rclone
}

fn among_many(pgreel: &Pgreel, minio: &Minio, count: u64) -> Result<()> {
    let (dir, miniature, copy) = (scratch(), Miniature::get(), minio.url("many"));
    let (root, last) = (dir.path().join("repo"), miniature.segments.len());
    let pgreel = pgreel.repo(&root);
    pgreel.run(["init"]).success();
    pgreel.run(miniature.push(0..2)).success();
    pgreel.run(["sync", &copy]).success();
    // A run with nothing new reads only listings, so links to one object serve as well as hours of archiving.
    let folder = first_folder(&root)?;
    let inside = folder.strip_prefix(&root)?.join(miniature.name(1));
    pad(&root.join(&inside), "", count)?;
    pad(&minio.bucket_directory().join("many").join(&inside), "xl.meta", count)?;
    let listed = pgreel.repo(&copy).json(["status"])["clusters"][0]["space"]["wal_segments"].as_u64();
    ensure!(listed == Some(count + 2), "MinIO lists {listed:?} segments");
    settle();
    let (report, idle) = wall_time(|| pgreel.json(["sync", &copy]));
    ensure!(report["clusters"][0]["stored_bytes"] == 0, "something was copied: {report}");

    let proxy = FaultyProxy::start(minio);
    let mut follow = pgreel.envs(proxy.env()).command();
    let _follower = Background(follow.args(["sync", &copy, "--follow"]).stderr(Stdio::null()).spawn()?);
    let has_put =
        |name: &str| proxy.history().iter().any(|(it, _)| it.method == "PUT" && it.target.ends_with(name));
    wait_until("the follower has compared everything", || has_put("/syncs/last"));
    let before = proxy.history().len();
    let ((), time) = wall_time(|| {
        for index in 2..last {
            pgreel.run(miniature.push(index..index + 1)).success();
            wait_until("the segment is copied", || has_put(miniature.name(index)));
        }
    });
    let (requests, pushed) = (proxy.history().len() - before, last - 2);
    let mut table = Table::new(
        format!("{count} segments in a directory and in MinIO"),
        &["sync with nothing new", "--follow: requests to the copy per segment", "from push to copy"],
    );
    table.row([
        seconds(idle),
        format!("{:.1}", requests as f64 / pushed as f64),
        seconds(time / pushed as u32),
    ]);
    table.print();
    Ok(())
}

fn first_folder(root: &Path) -> Result<PathBuf> {
    let first =
        |path: PathBuf| file_names(&path).first().map(|name| path.join(name)).context("an empty folder");
    first(first(root.join("clusters"))?.join("wal"))
}

/// Gives an object `count` more names, on a timeline of their own and 256 to a folder, as segments of 16 MB
/// lie. In MinIO, an object is a directory with the file `inner`.
fn pad(object: &Path, inner: &str, count: u64) -> Result<()> {
    let wal = object.ancestors().nth(2).context("the object is in no folder")?;
    let file = |path: &Path| if inner.is_empty() { path.to_owned() } else { path.join(inner) };
    let mut original = file(object);
    for index in 0..count {
        let folder = format!("00000002{:08X}", index / 256);
        let path = file(&wal.join(&folder).join(format!("{folder}{:08X}", index % 256)));
        fs::create_dir_all(path.parent().unwrap_or(wal))?;
        // A file can have only so many links.
        if index % 10_000 == 0 {
            fs::copy(&original, &path)?;
            original = path;
        } else {
            fs::hard_link(&original, &path)?;
        }
    }
    Ok(())
}
