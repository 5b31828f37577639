//! A server under load through crashes, failovers, backups, merges and expiry at random. In the end, moments from
//! along the way must each restore to the rows that the primary had then.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fastrand::Rng;
use pgreel_testkit::process::{self, Background, Signal};
use pgreel_testkit::{Cluster, Pgreel, Postgres, file_names, is_segment_name, scratch};

use crate::end_to_end::Subject;

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, default_value_t = 20.0)]
    minutes: f64,
    /// How many moments to restore
    #[arg(long, default_value_t = 20)]
    targets: usize,
    /// Repeats the order of an earlier run's events [default: random]
    #[arg(long)]
    seed: Option<u64>,
    #[arg(long, default_value = "18.6")]
    postgres: String,
    #[command(flatten)]
    subject: Subject,
}

/// Far fewer than a run makes, so that `expire` has work, and enough to leave many moments to choose from.
const KEPT_BACKUPS: &str = "12";

struct Moment {
    target: [String; 2],
    digest: String,
    lsn: u64,
}

struct Soak {
    pgreel: Pgreel,
    primary: Cluster,
    load: Option<Background>,
    moments: Vec<Moment>,
    rng: Rng,
}

type Step = fn(&mut Soak);

/// Each event with how often it is drawn.
const EVENTS: [(&str, usize, Step); 9] = [
    ("moments", 12, Soak::note_moment),
    ("schema changes", 4, Soak::change_schema),
    ("checkpoints", 3, |soak| drop(soak.primary.sql("checkpoint"))),
    ("backups", 2, |soak| drop(soak.pgreel.server(&soak.primary).run(["backup"]).success())),
    ("merges", 2, Soak::merge),
    ("expiries", 2, |soak| drop(soak.pgreel.run(["expire", "--keep", KEPT_BACKUPS]).success())),
    ("server crashes", 2, Soak::crash),
    ("worker crashes", 1, Soak::kill_worker),
    ("failovers", 1, Soak::fail_over),
];

pub fn run(args: &Args) -> Result<()> {
    let (postgres, pgreel) = (Postgres::find(&args.postgres)?, args.subject.stage());
    let seed = args.seed.unwrap_or_else(|| fastrand::u64(..));
    println!("Soaking PostgreSQL {postgres} for {} minutes with --seed {seed}", args.minutes);
    let dir = scratch();
    let repo = dir.path().join("repo");
    let pgreel = pgreel.repo(&repo);
    pgreel.run(["init"]).success();
    pgreel.run(["module".as_ref(), "install".as_ref(), dir.path().as_os_str()]).success();
    let builder =
        Cluster::builder(&postgres).segment_size_mb(4).set("wal_keep_size", "64MB").set("archive_mode", "on");
    let primary = builder
        .set("archive_library", dir.path().join("pgreel.so").display())
        .set("pgreel.repo", repo.display())
        .start();
    primary.pgbench(&["--initialize", "--quiet"]);
    pgreel.server(&primary).run(["backup"]).success();

    let mut soak = Soak { pgreel, primary, load: None, moments: Vec::new(), rng: Rng::with_seed(seed) };
    let draws: Vec<_> = EVENTS.iter().flat_map(|event| std::iter::repeat_n(event, event.1)).collect();
    let (end, mut counts) = (Instant::now() + Duration::from_secs_f64(args.minutes * 60.0), BTreeMap::new());
    while Instant::now() < end {
        soak.load.get_or_insert_with(|| {
            soak.primary.pgbench_in_background(&["-n", "-c", "3", "-R", "150", "-T", "86400"])
        });
        std::thread::sleep(Duration::from_millis(soak.rng.u64(200..6000)));
        let (name, _, step) = draws[soak.rng.usize(..draws.len())];
        step(&mut soak);
        *counts.entry(name).or_insert(0) += 1;
    }
    soak.note_moment();
    soak.primary.archive_now();
    println!(
        "{}",
        counts.iter().map(|(name, count)| format!("{count} {name}")).collect::<Vec<_>>().join(", ")
    );
    soak.pgreel.run(["verify"]).success();
    soak.restore_moments(args.targets)
}

fn parse_lsn(text: &str) -> u64 {
    text.parse::<pgreel_wal::Lsn>().expect("an LSN").0
}

impl Soak {
    fn pause(&mut self) {
        self.load = None;
        self.primary
            .wait_until("not exists (select from pg_stat_activity where application_name = 'pgbench')");
    }

    fn note_moment(&mut self) {
        self.pause();
        let server = &self.primary;
        let xid =
            server.sql("insert into pgbench_history (mtime) values (now()) returning pg_current_xact_id()");
        let name = format!("moment {}", self.moments.len());
        let lsn = server.sql(format!("select pg_create_restore_point('{name}')"));
        let (digest, time) = (server.digest(), server.sql("select clock_timestamp()"));
        // Recovery knows that it has passed a time or a position by what comes after.
        server.sql("select pg_current_xact_id()");
        let position = parse_lsn(&lsn);
        let mut targets = vec![("--xid", xid), ("--name", name), ("--lsn", lsn), ("--time", time)];
        let (flag, value) = targets.swap_remove(self.rng.usize(..targets.len()));
        self.moments.push(Moment { target: [flag.into(), value], digest, lsn: position });
    }

    fn change_schema(&mut self) {
        let table = format!("extra{}", self.rng.u8(..3));
        let create =
            format!("set client_min_messages = error; create table if not exists {table} (n int, s text)");
        let changes = [
            format!("insert into {table} select g, md5(random()::text) from generate_series(1, 20000) g"),
            format!("create index if not exists {table}_s on {table} (s)"),
            format!("delete from {table} where n > 500; vacuum {table}"),
            format!("vacuum full {table}"),
            format!("truncate {table}"),
            format!("drop table {table}"),
            "drop database if exists other; create database other".into(),
        ];
        self.primary.sql(format!("{create}; {}", changes[self.rng.usize(..changes.len())]));
    }

    fn merge(&mut self) {
        self.primary.sql("checkpoint");
        self.primary.archive_now();
        let report = self.pgreel.json(["merge"]);
        assert!(
            report["backup"].is_object() && report["warnings"].as_array().is_some_and(Vec::is_empty),
            "{report}"
        );
    }

    fn crash(&mut self) {
        self.primary.kill();
        self.load = None;
        self.primary.start();
    }

    fn kill_worker(&mut self) {
        self.primary.switch_wal();
        self.primary
            .processes_named("pgreel")
            .into_iter()
            .for_each(|worker| process::signal(worker, Signal::SIGKILL));
    }

    fn fail_over(&mut self) {
        let standby = self.primary.standby();
        self.pause();
        standby.catch_up_with(&self.primary);
        self.primary.kill();
        standby.promote();
        // What the old primary had not archived yet is only here now.
        let wal = standby.wal_dir();
        let names = file_names(&wal.join("archive_status"));
        let finished =
            names.iter().filter_map(|name| name.strip_suffix(".done")).filter(|name| is_segment_name(name));
        let old = self.primary.ready_files().into_iter().map(|name| self.primary.wal_dir().join(name));
        let paths: Vec<_> =
            finished.map(|name| wal.join(name)).chain(old).filter(|path| path.exists()).collect();
        if !paths.is_empty() {
            self.pgreel.run(["wal".into(), "push".into()].into_iter().chain(paths)).success();
        }
        self.primary = standby;
    }

    fn restore_moments(mut self, count: usize) -> Result<()> {
        let status = self.pgreel.json(["status"]);
        let backups = status["clusters"][0]["backups"].as_array().expect("a list of backups");
        // An older backup may be kept for its own sake, without the WAL after it.
        let newest = &backups[backups.len().saturating_sub(KEPT_BACKUPS.parse()?)..];
        let oldest = newest.iter().map(|backup| parse_lsn(backup["end_lsn"].as_str().expect("an LSN"))).min();
        let all = self.moments.len();
        self.moments.retain(|moment| Some(moment.lsn) > oldest);
        ensure!(
            self.moments.len() >= count,
            "only {} moments are still in the window; soak for longer",
            self.moments.len()
        );
        println!(
            "{} of {all} moments are in the window of the newest {} backups",
            self.moments.len(),
            newest.len()
        );

        self.rng.shuffle(&mut self.moments);
        for Moment { target: [flag, value], digest, .. } in &self.moments[..count] {
            let dir = scratch();
            let data = dir.path().join("data");
            let report = self.pgreel.json(["restore", &data.to_string_lossy(), flag, value]);
            let mut copy = Cluster::builder(self.primary.postgres()).open(data);
            copy.recover();
            copy.assert_same_data(digest);
            println!(
                "{flag} {value}: same rows, from {} backup {}",
                report["backup"]["kind"].as_str().unwrap_or_default(),
                report["backup"]["id"]
            );
        }
        println!("All {count} moments were restored.");
        Ok(())
    }
}
