//! Which backups `expire` keeps: by calendar, under wrong clocks, on competing timelines and when one is named.

use std::fs::{self, File};
use std::time::{Duration, SystemTime};

use jiff::{SignedDuration, Timestamp};
use pgreel_repo::backup::{BackupId, BackupInfo};
use pgreel_repo::notes::Pin;
use pgreel_testkit::{Miniature, Pgreel, Run, newest};
use serde_json::{Value, json};

use crate::support::{Repo, files_under, flip, mark, marks};

const YEAR: SignedDuration = SignedDuration::from_hours(365 * 24);

/// Stores the miniature's WAL and its four backups, and returns their ids.
pub fn store_miniature(pgreel: &Pgreel) -> [String; 4] {
    let miniature = Miniature::get();
    pgreel.run(miniature.push(0..miniature.segments.len())).success();
    [0, 1, 2, 3]
        .map(|base| pgreel.json(["backup", "--adopt", &miniature.base(base)])["id"].as_str().unwrap().into())
}

/// Makes a backup say what another host or another server would have had it say.
fn amend(repo: &Repo, id: &str, change: impl FnOnce(&mut BackupInfo)) {
    let cluster = repo.stored_cluster();
    let mut manifest = cluster.manifest(&id.parse::<BackupId>().unwrap()).unwrap();
    change(&mut manifest.info);
    fs::remove_file(repo.object("cluster").with_file_name("backups").join(id)).unwrap();
    cluster.publish(&manifest).unwrap();
}

fn planned(repo: &Repo, args: &[&str]) -> Value {
    repo.pgreel.json([&["expire", "--dry-run"], args].concat())
}

fn of_kept(report: &Value, field: &str) -> Value {
    report["kept"].as_array().unwrap().iter().map(|kept| kept[field].clone()).collect()
}

fn set_file_times(repo: &Repo, time: SystemTime) {
    files_under(&repo.root()).iter().for_each(|path| File::open(path).unwrap().set_modified(time).unwrap());
}

#[test]
fn the_calendar_keeps_the_last_backup_of_each_period() {
    let repo = Repo::new();
    let ids = store_miniature(&repo.pgreel);
    // A Thursday, the Sunday of the same week, and twice the Monday of the next.
    let times =
        ["2020-12-31T23:59:59Z", "2021-01-03T12:00:00Z", "2021-01-04T00:00:00Z", "2021-01-04T09:00:00Z"];
    for (id, time) in ids.iter().zip(times) {
        amend(&repo, id, |info| info.time = time.parse().unwrap());
    }
    let cases = [
        ("--keep-daily", "2", vec![1, 3]),
        ("--keep-daily", "9", vec![0, 1, 3]),
        ("--keep-weekly", "9", vec![1, 3]),
        ("--keep-monthly", "9", vec![0, 3]),
        ("--keep-yearly", "1", vec![3]),
    ];
    for (flag, count, kept) in cases {
        let kept: Vec<_> = kept.into_iter().map(|index| &ids[index]).collect();
        assert_eq!(of_kept(&planned(&repo, &[flag, count]), "id"), json!(kept), "{flag} {count}");
    }
    assert_eq!(of_kept(&planned(&repo, &["--keep-daily", "2"]), "continuous"), json!([true, true]));
    repo.pgreel.run(["expire", "--keep-daily", "0"]).code(2);
    repo.pgreel
        .run(["expire", "--dry-run", "--window", "1 year 6 months"])
        .success()
        .stdout_has("every point of the last 1 year 6 months, back to 20");

    fs::write(repo.path("pgreel.toml"), "keep_weekly = 2\nkeep_yearly = 7\n").unwrap();
    repo.pgreel
        .run(["expire", "--config", &repo.path("pgreel.toml")])
        .success()
        .stdout_has("one backup a week for 2 weeks, without later WAL")
        .stdout_has(&format!("{}  kept: yearly", ids[0]))
        .stdout_has(&format!("{}  expired", ids[2]));
    repo.pgreel.run(["verify"]).success();
    [0, 1, 3].into_iter().for_each(|base| Miniature::get().assert_restores(&repo.pgreel, &ids[base], base));
}

#[test]
fn a_backup_with_corrupt_pages_never_displaces_the_last_without() {
    let repo = Repo::new();
    let ids = store_miniature(&repo.pgreel);
    ids[2..].iter().for_each(|id| amend(&repo, id, |info| info.corrupt_pages = 1));
    for policy in [["--keep", "1"], ["--window", "1ms"], ["--keep-yearly", "1"]] {
        let first = planned(&repo, &policy)["kept"][0].clone();
        assert_eq!((&first["id"], &first["continuous"]), (&json!(ids[1]), &json!(true)), "{policy:?}");
    }
    assert_eq!(repo.pgreel.json(["expire", "--keep", "1"])["expired"], json!([ids[0], ids[2]]));
    repo.pgreel.run(["expire", "--backup", &ids[1]]).code(1).stderr_has("the last without corrupt pages");
    assert_eq!(repo.pgreel.json(["expire", "--backup", &ids[3]])["expired"], json!([ids[3]]));
}

#[test]
fn a_backup_from_the_future_neither_outlives_nor_displaces_later_ones() {
    let repo = Repo::new();
    let ids = store_miniature(&repo.pgreel);
    amend(&repo, &ids[0], |info| info.time += YEAR);
    for policy in [["--keep", "1"], ["--window", "1ms"], ["--keep-yearly", "1"]] {
        let report = planned(&repo, &policy);
        let last = of_kept(&report, "id").as_array().unwrap().last().cloned();
        assert_eq!((&report["expired"][0], last), (&json!(ids[0]), Some(json!(ids[3]))), "{policy:?}");
    }
}

#[test]
fn a_wrong_clock_on_the_host_that_expires_removes_nothing() {
    let repo = Repo::new();
    let ids = store_miniature(&repo.pgreel);
    let until = (Timestamp::now() + YEAR / 2).to_string();
    repo.pgreel.run(["pin", &ids[0], "--until", &until]).success();
    // With the times of files faked too, the store's clock is as wrong, as that of a local disk is.
    for (offset, fakes_files) in
        [("+365d", true), ("+365d", false), ("+2h", true), ("-365d", true), ("-365d", false)]
    {
        let mut faked = pgreel_testkit::command("faketime");
        faked.args(["-f", offset]).arg(repo.pgreel.path()).args(["expire", "--json", "--window", "1 hour"]);
        faked.env("PGREEL_REPO", repo.root()).env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
        let report = faked.envs((!fakes_files).then_some(("NO_FAKE_STAT", "1"))).outcome().success().json();
        assert_eq!(
            (&report["expired"], &report["kept"][0]["reason"]),
            (&json!([]), &json!("pinned")),
            "{offset}"
        );
    }
    set_file_times(&repo, SystemTime::UNIX_EPOCH);
    assert_eq!(repo.pgreel.json(["expire", "--window", "1 hour"])["expired"], json!([]));
}

#[test]
fn a_pin_has_a_note_and_an_end() {
    let repo = Repo::new();
    let ids = store_miniature(&repo.pgreel);
    repo.pgreel.run(["pin", &ids[0], "--until", "2020-01-01 00:00 UTC"]).code(1).stderr_has("has passed");
    repo.pgreel.run(["pin", &ids[0], "--note", "audit 'Q4'"]).success();
    repo.pgreel.run(["pin", &ids[0], "--until", "2999-01-01 00:00 UTC"]).success();
    let ended: Timestamp = "2020-01-01T00:00:00Z".parse().unwrap();
    for id in &ids[1..3] {
        repo.stored_cluster().put_note(id, &Pin { time: ended, note: None, until: Some(ended) }).unwrap();
    }
    flip(repo.object("cluster").with_file_name("pins").join(&ids[2]), -20);
    repo.pgreel
        .run(["expire", "--keep", "1"])
        .success()
        .stdout_has(&format!("{}  kept: pinned until 2999-01-01T00:00:00Z (\"audit 'Q4'\")", ids[0]))
        .stdout_has(&format!("{}  expired", ids[1]))
        .stdout_has(&format!("{}  kept: pinned", ids[2]));
    repo.pgreel.run(["unpin", &ids[2]]).success();
    repo.pgreel.run(["verify"]).success();
}

#[test]
fn a_named_backup_goes_unless_it_is_pinned_or_the_last_good_one() {
    let (repo, miniature) = (Repo::new(), Miniature::get());
    let ids = store_miniature(&repo.pgreel);
    let expire = |id: &str| repo.pgreel.env("PGREEL_KEEP", "1").run(["expire", "--json", "--backup", id]);
    expire("20000101T000000Z-0000").code(1).stdout_has("has no backup");
    repo.pgreel.run(["pin", &ids[0]]).success();
    expire(&ids[0]).code(1).stdout_has("is pinned");

    flip(repo.object(&ids[1]), 40);
    assert_eq!(expire(&ids[1]).success().json()["expired"], json!([ids[1]]));
    assert_eq!(expire(&ids[3]).success().json()["expired"], json!([ids[3]]));
    miniature.assert_fetches(&repo.pgreel, miniature.segments.len() - 1);

    // The pinned one is left without the WAL that leads to the present.
    repo.pgreel.run(["expire", "--keep", "1"]).success();
    expire(&ids[2]).code(1).stdout_has("is the last");
    repo.pgreel.run(["verify"]).success();
    [0, 2].into_iter().for_each(|base| miniature.assert_restores(&repo.pgreel, &ids[base], base));
}

#[test]
fn competing_timelines_each_get_the_whole_policy_until_one_is_abandoned() {
    let (repo, postgres) = (Repo::new(), newest());
    let production = repo.archiving(&postgres).start();
    let oldest = repo.backup(&production, &[]);
    let mut copy = repo.recover(&postgres, &["--archive"]);
    copy.archive_now();
    // The WAL gives the start of a timeline only to the second.
    production.sql("select pg_sleep(1)");
    let ours = [1, 2].map(|n| (mark(&production, n), repo.backup(&production, &[])).1);
    let theirs = [7, 8].map(|n| (mark(&copy, n), repo.backup(&copy, &[])).1);
    copy.stop();

    set_file_times(&repo, SystemTime::now() - Duration::from_secs(30 * 86400));
    assert_eq!(repo.pgreel.json(["expire", "--keep", "2"])["expired"], json!([oldest]));
    repo.pgreel.run(["expire", "--backup", &ours[0], "--backup", &ours[1]]).code(1).stderr_has("timeline 1");
    assert_eq!(repo.pgreel.json(["expire", "--keep", "1"])["expired"], json!([ours[0], theirs[0]]));
    assert_eq!(marks(&repo.recover(&postgres, &["--timeline", "1"])), "1,2");

    repo.pgreel.run(["timeline", "abandon", "2"]).success();
    assert_eq!(repo.pgreel.json(["expire", "--keep", "1"])["expired"], json!([theirs[1]]));
    repo.pgreel.run(["verify"]).success();
}

#[test]
fn a_timeline_that_has_only_its_history_file_keeps_its_base() {
    let (repo, miniature) = (Repo::new(), Miniature::get());
    let ids = store_miniature(&repo.pgreel);
    let fork = repo.stored_cluster().backup_info(&ids[1].parse().unwrap()).unwrap().start_lsn;
    fs::write(repo.path("00000002.history"), format!("1\t{fork}\tno recovery target specified\n")).unwrap();
    repo.pgreel.run(["wal", "push", &repo.path("00000002.history")]).success();
    assert_eq!(repo.pgreel.json(["expire", "--keep", "1"])["expired"], json!([ids[1], ids[2]]));
    (miniature.needs[0].start..miniature.needs[1].start)
        .for_each(|segment| miniature.assert_fetches(&repo.pgreel, segment));
}
