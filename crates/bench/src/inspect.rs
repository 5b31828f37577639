//! `wal stats` against `pg_waldump`, and `wal events` over a long archive with one drop in it.

use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use pgreel_bench::{Corpora, Table, Target, ratio, seconds, wall_time};
use pgreel_testkit::{Cluster, Pgreel, Postgres, Run, scratch};

use crate::end_to_end::Subject;

#[derive(clap::Args)]
pub struct Args {
    /// The corpora for `wal stats`
    #[arg(default_values = ["shop", "narrow", "pgbench", "bulk"])]
    names: Vec<String>,
    /// The length of the archive for `wal events`
    #[arg(long, default_value_t = 10_000)]
    segments: u32,
    #[command(flatten)]
    corpora: Corpora,
    #[command(flatten)]
    subject: Subject,
}

fn best_of_three(mut work: impl FnMut()) -> Duration {
    (0..3).map(|_| wall_time(&mut work).1).min().unwrap_or_default()
}

pub fn run(args: &Args) -> Result<()> {
    let (postgres, pgreel) = (Postgres::find(&args.corpora.postgres)?, args.subject.stage());
    let mut table = Table::new("wal stats with two jobs", &["corpus", "pg_waldump", "pgreel", "speed"]);
    for (name, corpus) in args.names.iter().zip(args.corpora.get_all(&args.names)?) {
        let segments = corpus.segments();
        let ends = [&segments[0], &segments[segments.len() - 1]];
        let theirs =
            best_of_three(|| drop(postgres.command("pg_waldump").arg("--stats=record").args(ends).succeed()));
        let ours = best_of_three(|| {
            drop(pgreel.command().args(["--jobs=2", "wal", "stats"]).arg(corpus.wal_dir()).succeed())
        });
        table.row([
            name.clone(),
            seconds(theirs),
            seconds(ours),
            ratio(theirs.div_duration_f64(ours), Target::AtLeast(2.0)),
        ]);
    }
    table.print();
    events(&postgres, &pgreel, args.segments)
}

/// A real server writes the archive, with a commit in each segment and the drop halfway.
fn events(postgres: &Postgres, pgreel: &Pgreel, segments: u32) -> Result<()> {
    let dir = scratch();
    let (repo, module) = (dir.path().join("repo"), dir.path().join("pgreel.so"));
    let pgreel = pgreel.repo(&repo);
    pgreel.run(["init"]).success();
    pgreel.run([Path::new("module"), Path::new("install"), dir.path()]).success();
    let builder =
        Cluster::builder(postgres).segment_size_mb(1).set("archive_mode", "on").set("max_wal_size", "200MB");
    let server = builder.set("archive_library", module.display()).set("pgreel.repo", repo.display()).start();
    server.sql("create table t (n int); create table victim (n int)");
    pgreel.server(&server).run(["backup"]).success();
    let half = format!(
        "do $$ begin for n in 1..{} loop insert into t values (n); commit; perform pg_switch_wal(); end loop; end $$",
        segments / 2
    );
    server.sql(format!("{half}; drop table victim; {half}; insert into t values (0)"));
    server.archive_now();

    let mut table =
        Table::new(format!("wal events over {segments} segments"), &["reading", "time", "events"]);
    for (how, flags) in [("summaries", &[][..]), ("every segment", &["--table", "victim"])] {
        let (report, time) = wall_time(|| pgreel.json([&["wal", "events"], flags].concat()));
        ensure!(
            report["events"].to_string().contains(r#""name":"victim""#),
            "the drop was not found: {report}"
        );
        table.row([
            how.to_owned(),
            seconds(time),
            report["events"].as_array().map_or(0, Vec::len).to_string(),
        ]);
    }
    table.print();
    Ok(())
}
