//! `receive` against servers that restart, fail over and die, and a replica made by `restore --standby`.

use std::fs;

use pgreel_testkit::process::Signal;
use pgreel_testkit::workloads::DROPDB;
use pgreel_testkit::{
    Cluster, Crash, Crashes, Fault, FaultyProxy, Minio, Receiver, Recording, Run, is_segment_name, majors,
    newest, wait_until,
};

use crate::support::{Repo, binary, files_under, mark, marks};
use crate::tail::{name_of_current_segment, pieces, small_server};

fn wait_for_receiver_from_now_on(server: &Cluster) {
    server.set("synchronous_standby_names", Receiver::NAME);
    server.reload();
    server.wait_until("exists (select from pg_stat_replication where sync_state = 'sync')");
}

/// Guards against a restore that leaves out the last, unfinished segment.
#[test]
fn commits_in_the_unfinished_segment_are_restored_on_every_major() {
    for postgres in majors() {
        let repo = Repo::new();
        let mut server = Cluster::builder(&postgres).segment_size_mb(1).start();
        let receiver = Receiver::attach(&repo.pgreel, &server);
        wait_for_receiver_from_now_on(&server);
        repo.backup(&server, &[]);
        mark(&server, 1);
        // This shutdown waits until the receiver has confirmed its checkpoint, and the next commit until it is back.
        server.restart();
        mark(&server, 2);
        server.kill();
        assert!(receiver.stop(Signal::SIGINT).contains("Stopped at 0/"));

        let copy = repo.recover(&postgres, &[]);
        assert_eq!(marks(&copy), "1,2");
        copy.assert_clean_log(&[]);
    }
}

#[test]
fn no_confirmed_commit_is_lost_to_kill_9() {
    let repo = Repo::new();
    let mut crashes = Crashes::new(&repo.pgreel, &newest(), 1);
    for crash in Crash::ALL {
        crashes.round(crash);
    }
}

#[test]
fn two_receivers_share_a_repository_and_either_is_enough() {
    let (repo, mut server) = (Repo::new(), small_server().start());
    let start = |name| {
        let pgreel = repo.pgreel.server(&server).env("PGAPPNAME", name);
        Receiver::start(&pgreel, &["--synchronous", "--slot", name])
    };
    let (one, other) = (start("one"), start("other"));
    server.set("synchronous_standby_names", "ANY 1 (one, other)");
    server.reload();
    server.wait_until("(select count(*) from pg_stat_replication where sync_state = 'quorum') = 2");
    repo.backup(&server, &[]);
    server.sql("create table t as select g, md5(g::text) from generate_series(1, 30000) g");
    mark(&server, 1);
    one.kill();
    mark(&server, 2);
    server.kill();
    other.stop(Signal::SIGTERM);
    assert_eq!(marks(&repo.recover(&newest(), &[])), "1,2");
}

#[test]
fn a_failover_is_followed_and_the_old_branch_is_kept() {
    let repo = Repo::new();
    let mut primary = small_server().start();
    let mut standby = primary.standby();
    let hosts =
        format!("host={},{} target_session_attrs=primary", primary.dir().display(), standby.dir().display());
    let mut receiver = Receiver::start(&repo.pgreel.server(&primary), &["--synchronous", "-d", &hosts]);
    receiver.catch_up_with(&primary);
    wait_for_receiver_from_now_on(&primary);
    repo.backup(&primary, &[]);
    mark(&primary, 1);
    standby.catch_up_with(&primary);
    // Only the receiver learns of this commit.
    standby.stop();
    mark(&primary, 2);
    primary.kill();

    standby.start();
    standby.promote();
    receiver.catch_up_with(&standby);
    wait_for_receiver_from_now_on(&standby);
    mark(&standby, 3);
    standby.kill();
    receiver.stop(Signal::SIGTERM);

    let (mut copy, report) = repo.restore(&newest(), &[]);
    assert!(report["warnings"].to_string().contains("timeline 1 went on"), "{report}");
    copy.recover();
    assert_eq!((marks(&copy), &report["timeline"]), ("1,3".into(), &2.into()));
    assert_eq!(marks(&repo.recover(&newest(), &["--timeline", "1"])), "1,2");
}

#[test]
fn a_standby_is_followed_through_its_promotion() {
    let repo = Repo::new();
    let mut primary = small_server().start();
    let standby = primary.standby();
    let mut receiver = Receiver::start(&repo.pgreel.server(&standby), &["--slot", "cascade"]);
    receiver.wait_for_log("on timeline 1");
    repo.backup(&primary, &[]);
    mark(&primary, 1);
    primary.stop();
    standby.promote();
    mark(&standby, 2);
    receiver.catch_up_with(&standby);
    assert_eq!(standby.sql("select slot_name from pg_replication_slots"), "cascade");
    let log = receiver.stop(Signal::SIGTERM);
    assert!(log.contains("timeline 2 begins at") && !log.contains("warning"), "{log}");
    assert_eq!(marks(&repo.recover(&newest(), &[])), "1,2");
}

#[test]
fn streamed_segments_equal_those_that_the_module_archives() {
    let (repo, streamed) = (Repo::new(), Repo::new());
    // Few enough segments that the server writes into recycled ones, whose old content a switch must not let through.
    let server = repo.archiving(&newest()).set("min_wal_size", "4MB").set("max_wal_size", "8MB");
    let server = server.set("max_slot_wal_keep_size", "1GB").start();
    let mut beside = Receiver::attach(&repo.pgreel, &server);
    let alone = Receiver::start(&streamed.pgreel.server(&server), &["--slot", "alone"]);
    alone.wait_for_log("streaming");
    server.sql("create table t (g int, note text)");
    for _ in 0..4 {
        server.sql("insert into t select g, md5(g::text) from generate_series(1, 15000) g");
        server.archive_now();
        server.sql("checkpoint");
    }
    let last = server.archive_now();
    beside.catch_up_with(&server);
    wait_until("the last segment is streamed", || {
        files_under(&streamed.root()).iter().any(|path| path.ends_with(&last))
    });
    for (receiver, repo) in [(beside, &repo), (alone, &streamed)] {
        let log = receiver.stop(Signal::SIGTERM);
        assert!(!log.contains("warning"), "{log}");
        assert_eq!(pieces(repo, &last), Vec::<std::path::PathBuf>::new());
    }
    assert_eq!(server.sql("select failed_count from pg_stat_archiver"), "0");
    server.assert_clean_log(&[]);

    let names =
        files_under(&streamed.root()).into_iter().map(|path| path.file_name().unwrap().display().to_string());
    let names: Vec<_> = names.filter(|name| is_segment_name(name) && *name <= last).collect();
    assert!(names.len() >= 8, "{names:?}");
    for name in names {
        let fetch = |repo: &Repo| {
            repo.pgreel.run(["wal", "fetch", &name, &repo.path("fetched")]).success();
            fs::read(repo.path("fetched")).unwrap()
        };
        assert!(fetch(&repo) == fetch(&streamed), "{name} differs");
    }
}

#[test]
fn an_encrypted_bucket_holds_back_commits_while_it_is_down() {
    let (minio, scratch) = (Minio::start(), Repo::new().scratch);
    let proxy = FaultyProxy::start(&minio);
    let pgreel =
        binary().repo(minio.url("streamed")).envs(proxy.env()).env("XDG_CONFIG_HOME", scratch.path());
    pgreel.env("PGREEL_PASSPHRASE", "a passphrase for one test").run(["init", "--encrypt"]).success();
    let repo = Repo { pgreel, scratch };
    let mut server = small_server().envs(proxy.env()).start();
    let receiver = Receiver::attach(&repo.pgreel, &server);
    wait_for_receiver_from_now_on(&server);
    repo.backup(&server, &[]);
    mark(&server, 1);

    proxy.inject(|request| (request.method == "PUT").then_some(Fault::Status(403)));
    std::thread::scope(|scope| {
        let commit = scope.spawn(|| mark(&server, 2));
        receiver.wait_for_log("trying again");
        server.wait_until("exists (select from pg_stat_activity where wait_event = 'SyncRep')");
        let refused = proxy.faults_injected();
        wait_until("the receiver has tried twice more", || proxy.faults_injected() >= refused + 2);
        assert!(!commit.is_finished());
        proxy.heal();
    });
    server.sql("create table secret as select 'the-secret-row' as note");
    let current = name_of_current_segment(&server);
    server.kill();
    receiver.stop(Signal::SIGTERM);

    let listing = minio.curl("GET", "?list-type=2").succeed();
    let keys = listing.split("<Key>").skip(1).map(|rest| rest.split_once('<').unwrap().0);
    let chunks: Vec<_> = keys.filter(|key| key.contains("/tail/")).collect();
    assert!(chunks.len() >= 3 && chunks.iter().all(|key| key.contains(&current)), "{chunks:?}");
    for key in chunks {
        assert!(!minio.curl("GET", &format!("/{key}")).succeed().contains("the-secret-row"));
    }
    let directory = repo.fresh_directory();
    repo.pgreel.run(["restore", &directory]).success();
    let mut copy = Cluster::builder(&newest()).envs(proxy.env()).open(directory);
    copy.recover();
    assert_eq!((marks(&copy), copy.sql("table secret")), ("1,2".into(), "the-secret-row".into()));
}

#[test]
fn a_new_slot_goes_on_from_the_repository_and_a_gap_is_told() {
    let repo = Repo::new();
    let mut server = small_server().set("wal_keep_size", "16MB").start();
    let pgreel = repo.pgreel.server(&server);
    pgreel.run(["receive", "--slot", "No Such Name"]).code(1).stderr_has("invalid character");
    pgreel.run(["receive", "--cluster", "1"]).code(1).stderr_has("not of 1");
    let receiver = Receiver::attach(&repo.pgreel, &server);
    repo.backup(&server, &[]);
    let lose_slot = |server: &Cluster, receiver: Receiver, value| {
        receiver.stop(Signal::SIGTERM);
        server.wait_until("not (select active from pg_replication_slots)");
        server.sql("select pg_drop_replication_slot('pgreel')");
        for value in [value, value + 1] {
            mark(server, value);
            server.sql("select pg_switch_wal(); checkpoint");
        }
        Receiver::attach(&repo.pgreel, server)
    };
    let receiver = lose_slot(&server, receiver, 1);
    assert!(!receiver.log().contains("warning"), "{}", receiver.log());
    repo.pgreel.run(["restore", &repo.fresh_directory(), "--dry-run"]).success();

    server.set("wal_keep_size", 0);
    server.reload();
    let receiver = lose_slot(&server, receiver, 3);
    server.stop();
    assert!(receiver.stop(Signal::SIGTERM).contains("has a gap from there"));
    repo.pgreel.run(["restore", &repo.fresh_directory()]).code(1).stderr_has("missing from the archive");
    assert_eq!(marks(&repo.recover(&newest(), &["--stop-at-gap"])), "1,2");
}

#[test]
fn a_slot_that_was_idle_for_too_long_is_made_anew() {
    pgreel_testkit::with_major(18, |postgres| {
        let repo = Repo::new();
        let server = Cluster::builder(postgres).segment_size_mb(1).set("wal_keep_size", "16MB");
        let server = server.set("idle_replication_slot_timeout", "1s").start();
        let receiver = Receiver::attach(&repo.pgreel, &server);
        repo.backup(&server, &[]);
        receiver.stop(Signal::SIGTERM);
        mark(&server, 1);
        wait_until("the slot is invalid", || {
            server.sql("checkpoint; select invalidation_reason from pg_replication_slots") == "idle_timeout"
        });
        mark(&server, 2);
        assert!(
            Receiver::attach(&repo.pgreel, &server).stop(Signal::SIGTERM).contains("has invalidated slot")
        );
        assert_eq!(marks(&repo.recover(postgres, &[])), "1,2");
    });
}

#[test]
fn a_restored_standby_catches_up_natively_and_becomes_synchronous() {
    let repo = Repo::new();
    let mut primary =
        repo.archiving(&newest()).set("max_wal_size", "256MB").set("wal_keep_size", "8MB").start();
    repo.backup(&primary, &[]);
    let spaces = repo.scratch.path().join("workload");
    (DROPDB.load)(&mut Recording { cluster: &mut primary, out: &spaces, size: 10, workload: &DROPDB });
    primary.sql("checkpoint");
    primary.archive_now();
    mark(&primary, 1);

    let conninfo = format!("{} application_name=replica", primary.conninfo());
    let maps = (1..=5)
        .map(|n| format!("--tablespace-map={}/spaces/{n}={}/{n}", spaces.display(), repo.path("moved")));
    let maps: Vec<_> = maps.collect();
    let mut args = vec!["--standby", "-d", &conninfo];
    args.extend(maps.iter().map(String::as_str));
    let (mut replica, report) = repo.restore(&newest(), &args);
    let bytes = |key: &str| report[key].as_u64().unwrap();
    assert!(bytes("native_wal_bytes") > 20 << 20 && bytes("postgres_wal_bytes") < 2 << 20, "{report}");
    replica.start();
    primary.set("synchronous_standby_names", "replica");
    primary.set("synchronous_commit", "remote_apply");
    primary.reload();
    primary.wait_until(
        "exists (select from pg_stat_replication where (sync_state, state) = ('sync', 'streaming'))",
    );
    mark(&primary, 2);
    assert_eq!(marks(&replica), "1,2");

    let digest = primary.digest();
    primary.kill();
    replica.set("synchronous_commit", "local");
    replica.reload();
    replica.promote();
    replica.assert_same_data(&digest);
}

#[test]
fn check_passes_where_only_a_receiver_stores_the_wal() {
    let (repo, elsewhere) = (Repo::new(), Repo::new());
    let mut server = Cluster::builder(&newest()).segment_size_mb(1).start();
    let pgreel = repo.pgreel.server(&server);
    pgreel.run(["check"]).code(1).stderr_has("archive_mode is off, and no receiver");

    let mut receiver = Receiver::attach(&repo.pgreel, &server);
    pgreel.run(["check"]).success().stdout_has("Streaming works");
    let astray = elsewhere.pgreel.server(&server);
    astray.run(["check", "--timeout", "1s"]).code(1).stderr_has("no receiver stored");

    // Beside another tool's archiver, as while moving over.
    server.set("archive_mode", "on");
    server.set("archive_command", "true");
    server.reload();
    pgreel.run(["check"]).code(1).stderr_has("restart the server");
    server.restart();
    receiver.catch_up_with(&server);
    pgreel.run(["check"]).success();
    astray.run(["check", "--timeout", "1s"]).code(1).stderr_has("but not to");
}
