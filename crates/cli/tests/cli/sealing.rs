//! Restores that are replayed natively to their target, and need no recovery.

use std::fs;
use std::path::Path;

use pgreel_testkit::{Cluster, Postgres, Run, Shutdown, newest, newest_with, test_each_major};

use crate::support::{Repo, binary, files_under, flip_a_page, mark, marks};

test_each_major!(a_seal_equals_a_promotion_by_postgres);

fn a_seal_equals_a_promotion_by_postgres(postgres: &Postgres) {
    let tally = pgreel_bench::oracle::seals::check(&binary(), postgres, 10, postgres.major().into());
    assert_eq!(tally.unwrap_or_else(|error| panic!("{error:#}")).values().sum::<usize>(), 10);
}

/// A stopped original with the marks 1 to 3, a copy of its first base backup, and the transaction of mark 2.
fn stopped_original(repo: &Repo, postgres: &Postgres) -> (Cluster, String) {
    let mut original = repo.archiving(postgres).set("wal_keep_size", "64MB").start();
    mark(&original, 1);
    repo.backup(&original, &[]);
    original.base_backup(repo.path("base").as_ref(), &[]);
    let target = mark(&original, 2);
    mark(&original, 3);
    original.archive_now();
    original.stop();
    (original, target)
}

fn stock_standby(repo: &Repo, postgres: &Postgres, name: &str, value: &str) -> Cluster {
    let mut standby = Cluster::builder(postgres)
        .set("archive_mode", "off")
        .set(name, value)
        .copy_of(repo.path("base").as_ref());
    fs::write(standby.data_dir().join("standby.signal"), "").unwrap();
    standby.spawn();
    standby
}

fn wait_for_marks(server: &Cluster, expected: &str) {
    let sql = "select string_agg(n::text, ',' order by n) from mark";
    pgreel_testkit::wait_until(&format!("it has the marks {expected}"), || {
        server.try_sql(sql).as_deref() == Ok(expected)
    });
}

test_each_major!(the_new_timeline_is_followed_and_survives_a_crash_a_backup_and_a_restore);

fn the_new_timeline_is_followed_and_survives_a_crash_a_backup_and_a_restore(postgres: &Postgres) {
    let repo = Repo::new();
    let (_, target) = stopped_original(&repo, postgres);
    let (mut copy, report) = repo.restore(postgres, &["--xid", &target, "--archive"]);
    assert_eq!(
        (report["sealed_timeline"].as_u64(), report["postgres_wal_bytes"].as_u64()),
        (Some(2), Some(0))
    );
    copy.start();
    assert!(!copy.log().contains("redo starts"), "{}", copy.log());
    mark(&copy, 4);
    copy.shut_down(Shutdown::Immediate);
    copy.start();
    copy.archive_now();

    let fetch = format!("{} --repo {} wal fetch", repo.pgreel.path().display(), repo.path("repo"));
    let by_archive = stock_standby(&repo, postgres, "restore_command", &format!("{fetch} %f %p"));
    wait_for_marks(&by_archive, "1,2,4");
    // This one gets only the old timeline from the archive, and the history file and the seal by streaming.
    let only_old = format!("case %f in 00000001*) {fetch} %f %p;; *) exit 1;; esac");
    let mut by_streaming =
        Cluster::builder(postgres).set("archive_mode", "off").copy_of(repo.path("base").as_ref());
    let fork = report["stop_lsn"].as_str().unwrap();
    by_streaming.set("restore_command", only_old);
    by_streaming.set("recovery_target_lsn", fork);
    by_streaming.set("recovery_target_inclusive", "off");
    by_streaming.set("recovery_target_action", "shutdown");
    fs::write(by_streaming.data_dir().join("standby.signal"), "").unwrap();
    assert!(by_streaming.try_recover().is_none());
    let name = copy.sql(format!("select '00000001' || substr(pg_walfile_name('{fork}'), 9)"));
    fs::remove_file(by_streaming.wal_dir().join(name)).unwrap();
    by_streaming.override_setting("restore_command", "");
    by_streaming.override_setting("recovery_target_lsn", "");
    by_streaming.override_setting("primary_conninfo", copy.conninfo());
    by_streaming.spawn();
    mark(&copy, 5);
    wait_for_marks(&by_streaming, "1,2,4,5");

    let second = repo.backup(&copy, &[]);
    let target = mark(&copy, 6);
    mark(&copy, 7);
    copy.archive_now();
    let (mut again, report) = repo.restore(postgres, &["--xid", &target, "--timeline", "2"]);
    assert_eq!(
        (report["backup"]["id"].as_str(), report["sealed_timeline"].as_u64()),
        (Some(&*second), Some(3))
    );
    again.start();
    assert_eq!(marks(&again), "1,2,4,5,6");
    again.assert_intact();
    repo.pgreel.run(["verify"]).success();
    for server in [&copy, &again] {
        server.assert_clean_log(&[]);
    }
}

#[test]
fn the_original_is_rewound_to_follow_a_sealed_copy() {
    let Some(postgres) = newest_with("pg_rewind") else { return };
    let repo = Repo::new();
    let (mut original, target) = stopped_original(&repo, &postgres);
    let copy = repo.recover(&postgres, &["--xid", &target, "--archive"]);
    mark(&copy, 4);
    let mut rewind = original.command("pg_rewind");
    rewind
        .arg("--no-sync")
        .arg("--source-server")
        .arg(copy.conninfo())
        .arg("-D")
        .arg(original.data_dir())
        .succeed();
    fs::write(original.data_dir().join("standby.signal"), "").unwrap();
    let fetch = format!("{} --repo {} wal fetch %f %p", repo.pgreel.path().display(), repo.path("repo"));
    original.override_setting("restore_command", fetch);
    original.override_setting("primary_conninfo", copy.conninfo());
    original.spawn();
    wait_for_marks(&original, "1,2,4");
}

#[test]
fn a_sealed_copy_needs_no_repository_and_can_move_a_late_tablespace() {
    let (repo, postgres) = (Repo::new(), newest());
    let server = repo.archiving(&postgres).start();
    repo.backup(&server, &[]);
    let (old, new) = (repo.path("old"), repo.path("new"));
    fs::create_dir(&old).unwrap();
    server.sql(format!("create tablespace late location '{old}'; create table mark (n int) tablespace late"));
    server.sql("create unlogged table scratch tablespace late as select 1 as n");
    let target = mark(&server, 1);
    server.archive_now();

    let (mut copy, report) =
        repo.restore(&postgres, &["--xid", &target, "--tablespace-map", &format!("{old}={new}")]);
    assert!(report["wal_held_until"].is_null(), "{report}");
    let settings = fs::read_to_string(copy.data_dir().join("postgresql.auto.conf")).unwrap();
    assert!(!settings.contains("restore_command") && !settings.contains("recovery_target"), "{settings}");
    fs::rename(repo.root(), repo.path("gone")).unwrap();
    copy.start();
    assert_eq!((marks(&copy), copy.sql("select count(*) from scratch")), ("1".into(), "0".into()));
    assert_eq!(copy.sql("select pg_tablespace_location(oid) from pg_tablespace where spcname = 'late'"), new);
}

#[test]
fn of_two_copies_that_took_one_timeline_only_the_first_gets_into_the_archive() {
    let (repo, postgres) = (Repo::new(), newest());
    let (_, target) = stopped_original(&repo, &postgres);
    let [(mut first, _), (mut second, _)] =
        [(); 2].map(|()| repo.restore(&postgres, &["--xid", &target, "--archive"]));
    first.start();
    mark(&first, 4);
    first.archive_now();
    second.start();
    for value in 5..8 {
        mark(&second, value);
        second.switch_wal();
    }
    second.wait_until("(select last_failed_wal = '00000002.history' from pg_stat_archiver)");
    assert_eq!(second.sql("select archived_count from pg_stat_archiver"), "0");
    repo.pgreel
        .server(&second)
        .run(["setup", "--no-module"])
        .code(1)
        .stderr_has("another server has archived");
    assert_eq!(marks(&repo.recover(&postgres, &["--timeline", "2"])), "1,2,4");
}

#[test]
fn a_copy_that_was_sealed_before_its_original_ended_is_no_rival() {
    let (repo, postgres) = (Repo::new(), newest());
    let (mut original, target) = stopped_original(&repo, &postgres);
    let (mut copy, _) = repo.restore(&postgres, &["--xid", &target, "--archive"]);
    original.start();
    // The time of a checkpoint is in whole seconds.
    original.sql("select pg_sleep(2)");
    mark(&original, 4);
    original.archive_now();
    original.stop();
    copy.start();
    mark(&copy, 5);
    copy.archive_now();
    assert_eq!(marks(&repo.recover(&postgres, &[])), "1,2,5");

    original.start();
    mark(&original, 6);
    original.archive_now();
    repo.pgreel.run(["restore", "--dry-run", &repo.fresh_directory()]).code(1).stderr_has("compete");
}

#[test]
fn commits_in_the_first_segment_of_a_timeline_are_not_left_behind() {
    let (repo, postgres) = (Repo::new(), newest());
    let (_, target) = stopped_original(&repo, &postgres);
    let (mut copy, _) = repo.restore(&postgres, &["--xid", &target, "--archive"]);
    let directory = copy.data_dir().to_str().unwrap().to_owned();
    let again =
        |args: &[&str]| repo.pgreel.run([&["restore", &directory, "--delta", "--archive"], args].concat());
    // No server has run, so there is nothing to lose.
    assert!(!again(&["--xid", &target]).success().stderr.contains("wal push"));
    copy.start();
    mark(&copy, 4);
    copy.wait_until("(select archived_count = 1 from pg_stat_archiver)");
    copy.shut_down(Shutdown::Immediate);

    let refusal = again(&[]).code(1).stderr_has("commits that are not archived").stderr;
    let command = refusal.split('`').nth(1).unwrap();
    repo.pgreel.run(command.split(' ').skip(1)).success();
    assert_eq!(marks(&repo.recover(&postgres, &[])), "1,2,4");
}

#[test]
fn pages_that_the_wal_drops_or_replaces_are_not_fetched() {
    let (repo, postgres) = (Repo::new(), newest());
    let server = repo.archiving(&postgres).start();
    server.sql(
        "create table noise (n int, id uuid[]) with (fillfactor = 80, autovacuum_enabled = off);
         insert into noise select g, array(select gen_random_uuid() from generate_series(g, g + 49)) from generate_series(1, 24000) g;
         vacuum freeze noise",
    );
    repo.backup(&server, &[]);
    let untouched = mark(&server, 1);
    server.sql("update noise set n = -n where (ctid::text::point)[1] = 1");
    let replaced = mark(&server, 2);
    let digest = server.digest();
    server.archive_now();
    let other = repo.recover(&postgres, &["--xid", &untouched]);
    assert_eq!(marks(&other), "1");

    let packs =
        files_under(&repo.root()).into_iter().filter(|path| path.parent().unwrap().ends_with("packs"));
    let largest = packs.max_by_key(|path| path.metadata().unwrap().len()).unwrap();
    flip_a_page(largest);
    repo.recover(&postgres, &["--xid", &replaced]).assert_digest(&digest);
    let directory = repo.fresh_directory();
    repo.pgreel.run(["restore", &directory, "--xid", &untouched]).code(1).stderr_has("altered");
    assert!(!Path::new(&directory).join("global/pg_control").exists());
}
