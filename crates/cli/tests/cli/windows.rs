//! What `status` calls recoverable is what `restore` reaches.

use std::fs;
use std::thread;
use std::time::Duration;

use pgreel_testkit::{Run, command, newest, tools};
use serde_json::{Value, json};

use crate::crafted::Crafted;
use crate::support::{Repo, mark, marks};

fn status(repo: &Repo) -> Value {
    repo.pgreel.json(["status"])["clusters"][0].take()
}

#[test]
fn a_time_after_the_last_commit_is_reached_once_any_later_time_is_archived() {
    let (repo, postgres) = (Repo::new(), newest());
    let server = repo.archiving(&postgres).set("autovacuum", "off").start();
    repo.backup(&server, &[]);
    mark(&server, 1);
    server.archive_now();
    let moment = server.sql("select now()");
    let refusal =
        repo.pgreel.run(["restore", &repo.fresh_directory(), "--time", &moment, "--json"]).code(1).json();
    assert_eq!(refusal["error"]["kind"], "unreachable", "{refusal}");

    server.wait_until(&format!("date_trunc('second', clock_timestamp()) > '{moment}'"));
    server.sql("checkpoint");
    server.archive_now();
    let (mut copy, report) = repo.restore(&postgres, &["--time", &moment]);
    assert_eq!((&report["target"]["kind"], &report["warnings"]), (&json!("time"), &json!([])));
    // What is committed and archived later stays out.
    mark(&server, 2);
    server.archive_now();
    copy.recover();
    assert_eq!(marks(&copy), "1");
}

#[test]
fn both_ends_of_a_window_are_accepted_as_they_are_printed() {
    let (repo, postgres) = (Repo::new(), newest());
    let server = repo.archiving(&postgres).start();
    mark(&server, 1);
    repo.backup(&server, &[]);
    let accepts_all = || {
        let (text, window) =
            (repo.pgreel.run(["status"]).stdout, status(&repo)["timelines"][0]["windows"][0].take());
        let line = text.lines().find(|line| line.contains("Z to ")).unwrap().trim();
        let printed = line.split(" (").next().unwrap().split(" to ").map(|time| ["--time", time]);
        let fields =
            [("--time", "start_time"), ("--time", "end_time"), ("--lsn", "start_lsn"), ("--lsn", "end_lsn")];
        for target in printed.chain(fields.map(|(flag, field)| [flag, window[field].as_str().unwrap()])) {
            repo.pgreel
                .run([&["restore", &repo.fresh_directory(), "--dry-run"][..], &target].concat())
                .success();
        }
        window
    };
    let alone = accepts_all();
    assert_eq!(marks(&repo.recover(&postgres, &["--time", alone["end_time"].as_str().unwrap()])), "1");
    server.wait_until(&format!(
        "clock_timestamp() > timestamptz {} + '2 s'",
        alone["end_time"].to_string().replace('"', "'")
    ));
    mark(&server, 2);
    server.archive_now();
    let window = accepts_all();
    assert_eq!(marks(&repo.recover(&postgres, &["--time", window["end_time"].as_str().unwrap()])), "1,2");
    assert_eq!(marks(&repo.recover(&postgres, &["--lsn", window["end_lsn"].as_str().unwrap()])), "1,2");
}

#[test]
fn a_time_before_a_database_is_dropped_keeps_the_database() {
    let (repo, postgres) = (Repo::new(), newest());
    let server = repo.archiving(&postgres).set("autovacuum", "off").start();
    repo.backup(&server, &[]);
    server.sql("create database shop");
    server.sql_in("shop", "create table orders as select 7 as n");
    let moment = server.sql("select now()");
    server.sql("drop database shop");
    server.archive_now();
    for replay in ["native", "postgres"] {
        let copy = repo.recover(&postgres, &["--time", &moment, "--replay", replay]);
        assert_eq!(copy.sql_in("shop", "select n from orders"), "7");
    }
}

#[test]
fn a_time_with_minimal_wal_ends_the_window_for_every_command() {
    let (repo, postgres) = (Repo::new(), newest());
    let mut server = repo.archiving(&postgres).set("wal_keep_size", "100MB").start();
    repo.backup(&server, &[]);
    mark(&server, 1);
    for (level, archiving) in [("minimal", "off"), ("replica", "on")] {
        server.set("wal_level", level);
        server.set("archive_mode", archiving);
        server.set("max_wal_senders", if archiving == "on" { 10 } else { 0 });
        server.restart();
    }
    mark(&server, 2);
    server.archive_now();

    repo.pgreel.run(["restore", &repo.fresh_directory()]).code(1).stderr_has("wal_level = minimal");
    repo.pgreel.run(["status"]).stdout_has("wal_level = minimal");
    let before = status(&repo);
    let end = &before["timelines"][0]["windows"][0];
    assert_eq!((&before["healthy"], &end["end_lsn"]), (&json!(false), &before["damage"][0]["lsn"]));
    assert_eq!(marks(&repo.recover(&postgres, &["--time", end["end_time"].as_str().unwrap()])), "1");

    // The release that archived it may not have noted it.
    fs::remove_dir_all(repo.object("cluster").with_file_name("minimal-wal")).unwrap();
    repo.pgreel.run(["verify"]).code(1).stdout_has("wal_level = minimal");
    assert_eq!(status(&repo)["damage"], before["damage"]);
}

#[test]
fn a_pinned_backup_whose_later_wal_is_expired_points_to_immediate() {
    let (repo, postgres) = (Repo::new(), newest());
    let server = repo.archiving(&postgres).start();
    mark(&server, 1);
    let pinned = repo.backup(&server, &[]);
    repo.pgreel.run(["pin", &pinned]).success();
    mark(&server, 2);
    repo.backup(&server, &[]);
    repo.pgreel.run(["expire", "--keep", "1"]).success();
    repo.pgreel
        .run(["restore", &repo.fresh_directory(), "--backup", &pinned])
        .code(1)
        .stderr_has("--immediate");
    assert_eq!(marks(&repo.recover(&postgres, &["--backup", &pinned, "--immediate"])), "1");
}

#[test]
fn segments_that_arrive_out_of_order_are_no_gap() {
    let repo = Repo::new();
    let wal = Crafted::full(&repo, 7, 0, 4);
    repo.push(&wal.paths).success();
    let (late, aside) = (repo.object(&wal.names[1]), repo.path("aside"));
    fs::rename(&late, &aside).unwrap();
    fs::File::open(repo.object(&wal.names[3])).unwrap().set_modified(std::time::SystemTime::now()).unwrap();
    let gaps = thread::scope(|scope| {
        let looking = scope.spawn(|| status(&repo)["gaps"].take());
        // As slow as an archiver's thread may be beside the others.
        thread::sleep(Duration::from_millis(300));
        fs::rename(&aside, &late).unwrap();
        looking.join().unwrap()
    });
    assert_eq!(gaps, json!([]));
    fs::remove_file(&late).unwrap();
    assert_eq!(status(&repo)["gaps"][0]["first_segment"], wal.names[1]);
}

#[test]
fn a_time_that_the_servers_clock_passed_twice_is_refused() {
    let (repo, postgres) = (Repo::new(), newest());
    let mut server = repo.archiving(&postgres).start();
    repo.backup(&server, &[]);
    let faketime = tools::system_program("faketime", "faketime").unwrap();
    let library = command(faketime).args(["-f", "+0", "printenv", "LD_PRELOAD"]).succeed();
    server.set_env("LD_PRELOAD", library.trim());
    for (value, offset) in [(1, "+365d"), (2, "+0")] {
        server.set_env("FAKETIME", offset);
        server.restart();
        mark(&server, value);
        if value == 1 {
            repo.backup(&server, &[]);
            assert_eq!(repo.pgreel.json(["status"])["clusters"][0]["last_backup_age_seconds"], Value::Null);
        }
    }
    let time = server.sql("select now()");
    mark(&server, 3);
    server.archive_now();
    repo.pgreel
        .run(["restore", "nowhere", "--dry-run", "--time", &time])
        .code(1)
        .stderr_has("clock was set back");
}
