//! A repository of a busy bank: pgbench's tables with rows that compress like real ones, and a table of 10 MB beside them.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use pgreel_testkit::{Cluster, Minio, Pgreel, Postgres, Run};

/// The restore points after a tenth of the WAL, and after all of it.
pub const POINTS: [&str; 2] = ["short", "long"];
pub const ORDERS: usize = 33_000;
/// At the standard size, the WAL up to the first point. A checkpoint comes as often.
const STEP_BYTES: u64 = 100_000_000;

pub struct Bank {
    pub repo: PathBuf,
    /// Bytes of the backup's files.
    pub data: u64,
    /// Bytes of WAL from the backup to each point that it has.
    pub wal: Vec<u64>,
}

impl Bank {
    /// The one in `dir`, made first if need be. A unit of `scale` is 32 MB.
    pub fn obtain(
        dir: &Path,
        (pgreel, postgres): (&Pgreel, &Postgres),
        scale: u64,
        steps: u64,
        size: u64,
    ) -> Result<Bank> {
        let dir = dir.join(format!("bank-{postgres}-{scale}-{steps}-{size}"));
        let (repo, sizes) = (dir.join("repo"), dir.join("sizes"));
        if !sizes.exists() {
            eprintln!("Making {}", dir.display());
            let _ = fs::remove_dir_all(&dir);
            fs::create_dir_all(&dir)?;
            let made = record(
                &pgreel.repo(&repo),
                postgres,
                &dir,
                (scale * size / 100).max(1),
                steps,
                STEP_BYTES * size / 100,
            );
            fs::write(&sizes, made.iter().map(|bytes| format!("{bytes}\n")).collect::<String>())?;
        }
        let mut sizes =
            fs::read_to_string(sizes)?.lines().map(str::parse).collect::<Result<Vec<u64>, _>>()?;
        Ok(Bank { repo, data: sizes.remove(0), wal: sizes })
    }

    /// Each object's name and length.
    pub fn objects(&self) -> Vec<(String, u64)> {
        let (mut folders, mut objects) = (vec![self.repo.clone()], Vec::new());
        while let Some(folder) = folders.pop() {
            for path in pgreel_testkit::file_names(&folder).into_iter().map(|name| folder.join(name)) {
                let name = path.strip_prefix(&self.repo).expect("it was joined").display().to_string();
                match fs::metadata(&path).expect("nothing changes the repository") {
                    found if found.is_dir() => folders.push(path),
                    found => objects.push((name, found.len())),
                }
            }
        }
        objects
    }

    /// Copies it into a bucket.
    pub fn upload(&self, minio: &Minio, prefix: &str) {
        for (name, _) in self.objects() {
            minio.curl("PUT", &format!("/{prefix}/{name}")).arg("-T").arg(self.repo.join(&name)).succeed();
        }
    }
}

/// Gives the size of the data, and that of the WAL up to each point.
fn record(
    pgreel: &Pgreel,
    postgres: &Postgres,
    dir: &Path,
    scale: u64,
    steps: u64,
    step_bytes: u64,
) -> Vec<u64> {
    pgreel.run(["init"]).success();
    pgreel.command().args(["module", "install"]).arg(dir).succeed();
    let builder = Cluster::builder(postgres).stock_settings().checksums(true).set("fsync", "off");
    let builder =
        builder.set("shared_buffers", "1GB").set("max_wal_size", "2GB").set("checkpoint_timeout", "1d");
    let mut server =
        builder.set("wal_level", "minimal").set("max_wal_senders", 0).set("autovacuum", "off").start();
    server.pgbench(&["--quiet", "--initialize", "--init-steps=dt"]);
    let text = "repeat(encode(sha512(int4send(n)), 'hex'), 2)";
    server.sql(format!(
        "begin; truncate pgbench_accounts; alter table pgbench_accounts alter filler type text;
         insert into pgbench_accounts select n, (n - 1) / 100000 + 1, 0, {text} from (select generate_series(1, {scale} * 100000) n) s;
         insert into pgbench_tellers select n, (n - 1) / 10 + 1, 0 from generate_series(1, {scale} * 10) n;
         insert into pgbench_branches select n, 0 from generate_series(1, {scale}) n;
         create table orders (id int primary key, state int, note text);
         insert into orders select -n, 0, {text} from generate_series(-{ORDERS}, -1) n;
         commit"
    ));
    server.pgbench(&["--quiet", "--initialize", "--init-steps=pv"]);
    let (library, repo) =
        (dir.join("pgreel.so").display().to_string(), dir.join("repo").display().to_string());
    for (name, value) in [
        ("wal_level", "replica"),
        ("max_wal_senders", "4"),
        ("archive_mode", "on"),
        ("archive_library", &library),
        ("pgreel.repo", &repo),
    ] {
        server.override_setting(name, value);
    }
    server.restart();
    let backup = pgreel.server(&server).json(["backup"]);

    let mut sizes = vec![backup["bytes"].as_u64().expect("a backup has a size")];
    let written = format!(
        "select pg_current_wal_insert_lsn() - '{}'",
        backup["start_lsn"].as_str().expect("it has a start")
    );
    let written = || server.sql(&written).parse::<u64>().expect("a number of bytes");
    for step in 1..=steps {
        server.sql(format!("checkpoint; update orders set state = {step} where id between {step} * 1000 and {step} * 1000 + 99"));
        // The row that is looked up changes in every step.
        server.sql("update pgbench_accounts set abalance = abalance + 1 where aid = 54321");
        while written() < step * step_bytes {
            server.pgbench(&["--no-vacuum", "--protocol=prepared", "--client=2", "--transactions=150"]);
        }
        for (point, _) in POINTS.into_iter().zip([1, 10]).filter(|(_, at)| *at == step) {
            server.sql(format!("select pg_create_restore_point('{point}')"));
            sizes.push(written());
        }
    }
    server.archive_now();
    sizes
}
