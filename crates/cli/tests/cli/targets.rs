//! Every kind of target, and the ones that cannot be reached.

use pgreel_testkit::{Cluster, Run, newest, newest_with};

use crate::support::{Repo, mark, marks};

fn commit_time(server: &Cluster, xid: &str) -> String {
    server.sql(format!("select pg_xact_commit_timestamp('{xid}'::xid)"))
}

/// Native replay must give the rows that PostgreSQL alone gives, and both the expected ones.
#[track_caller]
fn assert_recovers(repo: &Repo, server: &Cluster, args: &[&str], expected: &str) {
    for replay in ["native", "postgres"] {
        let copy = repo.recover(server.postgres(), &[args, &["--replay", replay]].concat());
        assert_eq!(marks(&copy), expected, "{args:?} with {replay} replay");
    }
}

#[test]
fn each_target_stops_at_the_same_rows_whoever_replays() {
    let repo = Repo::new();
    let mut server = repo.archiving(&newest()).set("track_commit_timestamp", "on").start();
    mark(&server, 1);
    repo.backup(&server, &[]);
    mark(&server, 2);
    server.sql("checkpoint");
    let before = mark(&server, 3);
    server.sql("select pg_create_restore_point('it''s here'); checkpoint");
    let online = server.sql("select checkpoint_lsn from pg_control_checkpoint()");
    let after = mark(&server, 4);
    server.restart();
    let shutdown = server.sql("select checkpoint_lsn from pg_control_checkpoint()");
    mark(&server, 5);
    server.sql("checkpoint");
    server.archive_now();

    assert_recovers(&repo, &server, &["--immediate"], "1");
    assert_recovers(&repo, &server, &["--name", "it's here"], "1,2,3");
    assert_recovers(&repo, &server, &[], "1,2,3,4,5");
    for (xid, with, without) in [(&before, "1,2,3", "1,2"), (&after, "1,2,3,4", "1,2,3")] {
        for target in [["--xid", xid], ["--time", &commit_time(&server, xid)]] {
            assert_recovers(&repo, &server, &target, with);
            assert_recovers(&repo, &server, &[&target[..], &["--exclusive"]].concat(), without);
        }
    }
    for (lsn, expected) in [(&online, "1,2,3"), (&shutdown, "1,2,3,4")] {
        assert_recovers(&repo, &server, &["--lsn", lsn], expected);
        assert_recovers(&repo, &server, &["--lsn", lsn, "--exclusive"], expected);
        let plan = repo.pgreel.json(["restore", &repo.path("planned"), "--dry-run", "--lsn", lsn]);
        assert!(plan["native_wal_bytes"].as_u64() > Some(0) && plan["handover_lsn"] != **lsn, "{plan}");
    }
    assert!(!std::fs::exists(repo.path("planned")).unwrap());

    let (mut paused, _) = repo.restore(server.postgres(), &["--xid", &before, "--action", "pause"]);
    paused.start();
    paused.wait_until("pg_get_wal_replay_pause_state() = 'paused'");
    assert_eq!(marks(&paused), "1,2,3");
    let (mut stopping, _) = repo.restore(server.postgres(), &["--xid", &before, "--action", "shutdown"]);
    assert!(stopping.try_recover().is_none() && stopping.log().contains("shutdown at recovery target"));
}

#[test]
fn the_first_late_commit_ends_recovery_even_if_earlier_ones_follow() {
    use pgreel_wal::typed::xact;
    use pgreel_wal::write::{Framer, Identity};

    let (repo, postgres) = (Repo::new(), newest());
    let server = Cluster::builder(&postgres).segment_size_mb(1).plain_archive().start();
    mark(&server, 1);
    server.base_backup(repo.path("base").as_ref(), &[]);
    mark(&server, 2);
    server.sql("checkpoint");
    let late: u32 = mark(&server, 3).parse().unwrap();
    server.sql("checkpoint");
    mark(&server, 4);
    server.sql("checkpoint");
    let target = server.sql("select clock_timestamp()");
    mark(&server, 5);
    let path = server.archive_dir().join(server.archive_now());

    // One commit is made to bear a time half a minute on, as if the server's clock had been stepped back a little.
    let (segment, mut reader) = (std::fs::read(&path).unwrap(), pgreel_wal::Reader::new());
    let origin = pgreel_wal::Origin::parse(&segment).unwrap();
    let (mut records, mut framer) = (reader.feed(&segment), None);
    while let Some(record) = records.next_record().unwrap() {
        let mut bytes = record.bytes().to_vec();
        if let Some(outcome) =
            xact::parse(&record, origin.major).unwrap().filter(|outcome| outcome.xid.0 == late)
        {
            let time = bytes.len() - record.main_data().len();
            bytes[time..][..8].copy_from_slice(&(outcome.time.0 + 30_000_000).to_le_bytes());
        }
        let mut identity = Identity::new(origin.major, origin.system_id);
        identity.segment_size = origin.segment_size;
        framer
            .get_or_insert_with(|| Framer::new(vec![0; segment.len()], identity, origin.start, record.prev()))
            .push(&mut bytes);
    }
    std::fs::write(&path, framer.unwrap().into_inner()).unwrap();

    let archive: Vec<String> = crate::support::files_under(&server.archive_dir())
        .iter()
        .map(|path| path.display().to_string())
        .collect();
    assert_eq!(repo.push(&archive).success().stderr, "");
    repo.pgreel.run(["backup", "--adopt", &repo.path("base")]).success();
    assert_recovers(&repo, &server, &["--time", &target], "1,2");
}

#[test]
fn a_time_means_one_instant_whatever_the_zones() {
    let repo = Repo::new();
    let server = repo.archiving(&newest()).start();
    repo.backup(&server, &[]);
    mark(&server, 1);
    let instant = server.sql("select clock_timestamp()");
    mark(&server, 2);
    server.archive_now();

    let in_berlin = repo.pgreel.env("TZ", "Europe/Berlin");
    let spelled = |zone: &str, suffix: &str| {
        server.sql(format!("select ('{instant}'::timestamptz at time zone {zone}) || '{suffix}'"))
    };
    let spellings = [
        spelled("interval '05:30'", "+05:30"),
        spelled("'UTC'", "Z").replace(' ', "T"),
        spelled("'Asia/Tokyo'", " Asia/Tokyo"),
    ];
    for time in &spellings {
        in_berlin
            .run(["restore", &repo.path("copy"), "--dry-run", "--time", time])
            .success()
            .stdout_has(&instant);
    }
    in_berlin
        .run(["restore", &repo.path("copy"), "--time", &spelled("'Europe/Berlin'", "")])
        .success()
        .stdout_has(&instant);
    let mut copy = Cluster::builder(server.postgres()).open(repo.path("copy"));
    copy.override_setting("timezone", "America/New_York");
    copy.recover();
    assert_eq!(marks(&copy), "1");
    in_berlin
        .run(["restore", &repo.path("refused"), "--time", "2025-10-26 02:30"])
        .code(2)
        .stderr_has("came twice");
}

#[test]
fn an_unreachable_target_is_refused_before_anything_is_copied() {
    let repo = Repo::new();
    let server = repo.archiving(&newest()).start();
    let too_early = server.sql("select clock_timestamp()");
    let first = repo.backup(&server, &[]);
    mark(&server, 1);

    // The rate limit keeps the second backup running while these happen.
    let (inside, second) = std::thread::scope(|scope| {
        let backup = scope.spawn(|| repo.backup(&server, &["--max-rate", "10MB"]));
        server.wait_until(
            "exists (select from pg_stat_progress_basebackup where phase = 'streaming database files')",
        );
        let xid = mark(&server, 2);
        let inside = [
            ["--xid".into(), xid],
            ["--lsn".into(), server.lsn()],
            ["--time".into(), server.sql("select clock_timestamp()")],
        ];
        mark(&server, 3);
        (inside, backup.join().unwrap())
    });
    for [flag, value] in &inside {
        assert_eq!(
            repo.pgreel.json(["restore", &repo.path("copy"), "--dry-run", flag, value])["backup"]["id"],
            *first,
            "{flag}"
        );
        repo.pgreel
            .run(["restore", &repo.path("copy"), "--backup", &second, flag, value])
            .code(1)
            .stderr_has("lies before the end of");
    }
    for (target, reason) in [
        (["--time", &too_early], "The earliest point"),
        (["--time", "now"], "The last reachable point"),
        (["--lsn", "F/0"], "The last reachable point"),
        (["--xid", "999999"], "is not in the WAL"),
        (["--name", "never"], "is not in the WAL"),
        (["--timeline", "7"], "no WAL of timeline 7"),
    ] {
        repo.pgreel.run([&["restore", &repo.path("copy")], &target[..]].concat()).code(1).stderr_has(reason);
    }
    assert!(!std::fs::exists(repo.path("copy")).unwrap());
}

#[test]
fn a_name_that_repeats_and_an_id_of_another_epoch_are_refused() {
    let (repo, postgres) = (Repo::new(), newest_with("pg_resetwal").unwrap());
    let mut server = repo.archiving(&postgres).create();
    server.command("pg_resetwal").args(["--epoch", "3"]).arg(server.data_dir()).succeed();
    server.start();
    let point = || server.sql("select pg_create_restore_point('deploy')");
    let older = repo.backup(&server, &[]);
    point();
    let newer = repo.backup(&server, &[]);
    let xid: u64 = mark(&server, 1).parse().unwrap();
    point();
    mark(&server, 2);
    server.archive_now();
    let plan = |args: &[&str]| {
        repo.pgreel.run([&["restore", &repo.path("plan"), "--dry-run", "--json"], args].concat())
    };

    plan(&["--name", "deploy", "--backup", &older]).code(1).stderr_has("2 restore points have the name");
    let error = plan(&["--name", "deploy"]).code(1).json()["error"].take();
    assert_eq!(error["kind"], "ambiguous");
    let last = error["detail"].as_str().unwrap().lines().last().unwrap().split(',').next().unwrap();
    assert_eq!(
        plan(&["--lsn", last]).success().json()["stop_lsn"],
        plan(&["--name", "deploy", "--backup", &newer]).success().json()["stop_lsn"]
    );

    assert_eq!(xid >> 32, 3);
    let stop = |xid: u64| plan(&["--xid", &xid.to_string()]).success().json()["stop_lsn"].take();
    assert_eq!(stop(xid), stop(xid - (3 << 32)));
    for wrong in [xid - (1 << 32), xid + (1 << 32)].map(|id| id.to_string()) {
        for command in [&["restore", &repo.path("plan")][..], &["open"], &["diff"]] {
            let refusal = repo.pgreel.run([command, &["--xid", &wrong]].concat()).code(1);
            refusal.stderr_has(&format!("has transaction {xid}, whose id differs only in its epoch"));
        }
    }
}
