//! A server under load through crashes, failovers, backups, merges, copying and expiry at random. Moments from
//! along the way must have the rows that the primary had then: opened and sealed meanwhile, and restored in the end
//! from the repository and from its copy.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fastrand::Rng;
use pgreel_testkit::process::{self, Background, Signal};
use pgreel_testkit::{Cluster, Opened, Pgreel, Postgres, scratch};
use serde_json::Value;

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

#[derive(Clone)]
struct Moment {
    target: [String; 2],
    digest: String,
    lsn: u64,
}

struct Soak {
    pgreel: Pgreel,
    /// The address of the second repository.
    copy: String,
    primary: Cluster,
    load: Option<Background>,
    moments: Vec<Moment>,
    /// How many moments there have been.
    noted: usize,
    rng: Rng,
}

type Step = fn(&mut Soak);

/// Each event with how often it is drawn.
const EVENTS: [(&str, usize, Step); 12] = [
    ("moments", 12, Soak::note_moment),
    ("schema changes", 4, Soak::change_schema),
    ("checkpoints", 3, |soak| drop(soak.primary.sql("checkpoint"))),
    ("backups", 2, |soak| drop(soak.pgreel.server(&soak.primary).run(["backup"]).success())),
    ("merges", 2, Soak::merge),
    ("expiries", 2, |soak| drop(soak.pgreel.run(["expire", "--keep", KEPT_BACKUPS]).success())),
    ("syncs", 2, Soak::sync),
    ("opens", 2, Soak::open),
    ("sealed restores", 2, Soak::seal),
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

    let copy = dir.path().join("copy").display().to_string();
    let mut soak =
        Soak { pgreel, copy, primary, load: None, moments: Vec::new(), noted: 0, rng: Rng::with_seed(seed) };
    let draws: Vec<_> = EVENTS.iter().flat_map(|event| std::iter::repeat_n(event, event.1)).collect();
    let (end, mut counts) = (Instant::now() + Duration::from_secs_f64(args.minutes * 60.0), BTreeMap::new());
    let mut round = Vec::new();
    while Instant::now() < end {
        // Drawn without putting back, so that even a short run meets every event.
        if round.is_empty() {
            round.clone_from(&draws);
            soak.rng.shuffle(&mut round);
        }
        soak.load.get_or_insert_with(|| {
            soak.primary.pgbench_in_background(&["-n", "-c", "3", "-R", "150", "-T", "86400"])
        });
        std::thread::sleep(Duration::from_millis(soak.rng.u64(200..6000)));
        let (name, _, step) = round.pop().expect("a round has events");
        step(&mut soak);
        *counts.entry(name).or_insert(0) += 1;
    }
    soak.note_moment();
    soak.primary.archive_now();
    println!(
        "{}",
        counts.iter().map(|(name, count)| format!("{count} {name}")).collect::<Vec<_>>().join(", ")
    );
    soak.sync();
    for pgreel in [&soak.pgreel, &soak.pgreel.repo(&soak.copy)] {
        pgreel.run(["verify"]).success();
        pgreel.run(["status", "--check"]).success();
    }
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
        self.noted += 1;
        let server = &self.primary;
        let xid =
            server.sql("insert into pgbench_history (mtime) values (now()) returning pg_current_xact_id()");
        let name = format!("moment {}", self.noted);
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

    fn sync(&mut self) {
        self.pgreel.run(["sync", &self.copy]).success();
        self.pgreel.repo(&self.copy).run(["expire", "--keep", KEPT_BACKUPS]).success();
    }

    fn open(&mut self) {
        let Moment { target: [flag, value], digest, .. } = self.any_moment();
        let opened = Opened::start(&self.pgreel, self.primary.postgres(), &[&flag, &value]);
        assert_eq!(opened.digest(), digest, "open {flag} {value}");
        opened.close();
    }

    fn seal(&mut self) {
        let moment = self.any_moment();
        self.restore(&self.pgreel, &moment, &[]);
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

    /// The old primary dies with its archiver behind, and nobody helps the new one to fill the gap.
    fn fail_over(&mut self) {
        let standby = self.primary.standby();
        self.primary.archive_now();
        for worker in self.primary.processes_named("pgreel") {
            process::signal(worker, Signal::SIGSTOP);
        }
        for _ in 0..self.rng.u8(1..4) {
            self.note_moment();
            self.primary.switch_wal();
        }
        standby.catch_up_with(&self.primary);
        self.primary.kill();
        standby.promote();
        standby.archive_now();
        self.primary = standby;
    }

    /// Drops the moments that `expire` need not have kept.
    fn forget_old_moments(&mut self) {
        let status = self.pgreel.json(["status"]);
        let backups = status["clusters"][0]["backups"].as_array().expect("a list of backups");
        // An older backup may be kept for its own sake, without the WAL after it.
        let newest = &backups[backups.len().saturating_sub(KEPT_BACKUPS.parse().expect("a number"))..];
        let oldest = newest.iter().map(|backup| parse_lsn(backup["end_lsn"].as_str().expect("an LSN"))).min();
        self.moments.retain(|moment| Some(moment.lsn) > oldest);
    }

    /// One that is archived and has not expired.
    fn any_moment(&mut self) -> Moment {
        self.forget_old_moments();
        if self.moments.is_empty() {
            self.note_moment();
        }
        self.primary.archive_now();
        self.moments[self.rng.usize(..self.moments.len())].clone()
    }

    /// Restores a moment, which must be sealed unless there are `flags`, and compares its rows. Returns the report.
    fn restore(&self, pgreel: &Pgreel, moment: &Moment, flags: &[&str]) -> Value {
        let (dir, [flag, value]) = (scratch(), &moment.target);
        let data = dir.path().join("data");
        let report = pgreel.json([&["restore", &data.to_string_lossy(), flag, value], flags].concat());
        assert_eq!(report["sealed_timeline"].is_number(), flags.is_empty(), "{report}");
        let mut restored = Cluster::builder(self.primary.postgres()).open(data);
        restored.recover();
        restored.assert_same_data(&moment.digest);
        report
    }

    fn restore_moments(mut self, count: usize) -> Result<()> {
        self.forget_old_moments();
        let kept = self.moments.len();
        ensure!(kept >= count, "only {kept} moments are still in the window; soak for longer");
        println!("{kept} of {} moments are in the window of the newest {KEPT_BACKUPS} backups", self.noted);

        self.rng.shuffle(&mut self.moments);
        let copy = self.pgreel.repo(&self.copy);
        let ways: [(&str, &Pgreel, &[&str]); 3] = [
            ("sealed", &self.pgreel, &[]),
            ("sealed, in the copy", &copy, &[]),
            ("replayed by PostgreSQL", &self.pgreel, &["--replay", "postgres"]),
        ];
        for (moment, (way, pgreel, flags)) in self.moments[..count].iter().zip(ways.iter().cycle()) {
            let report = self.restore(pgreel, moment, flags);
            println!(
                "{}: same rows, from {} backup {}, {way}",
                moment.target.join(" "),
                report["backup"]["kind"].as_str().unwrap_or_default(),
                report["backup"]["id"]
            );
        }
        println!("All {count} moments were restored.");
        Ok(())
    }
}
