//! Which timeline is the cluster's present.

use std::fs::File;
use std::time::{Duration, SystemTime};

use pgreel_testkit::newest;
use serde_json::{Value, json};

use crate::support::{Repo, files_under, mark, marks};

fn status(repo: &Repo) -> Value {
    repo.pgreel.json(["status"])["clusters"][0].take()
}

/// Gives the files the times that a copy of the repository could have: the newest timeline's are the oldest.
fn reverse_file_times(repo: &Repo) {
    let mut files = files_under(&repo.root());
    files.sort();
    for (age, path) in (0..).zip(files) {
        File::open(path).unwrap().set_modified(SystemTime::now() - Duration::from_mins(age)).unwrap();
    }
}

#[test]
fn a_copy_that_archives_beside_its_original_is_never_taken_for_it() {
    let (repo, postgres) = (Repo::new(), newest());
    let primary = repo.archiving(&postgres).start();
    mark(&primary, 1);
    repo.backup(&primary, &[]);
    let copy = repo.recover(&postgres, &["--archive"]);
    mark(&copy, 100);
    let stray = repo.backup(&copy, &[]);
    mark(&primary, 2);
    primary.archive_now();
    // The copy writes last, and the choice is no clearer for that.
    mark(&copy, 101);
    copy.archive_now();
    drop(copy);
    reverse_file_times(&repo);

    let (directory, scratch) = (repo.fresh_directory(), repo.path(""));
    for command in [&["restore", &directory][..], &["merge"], &["drill", "--scratch", &scratch]] {
        let pgreel = repo.pgreel.env("PGREEL_BINDIR", postgres.bindir());
        let error = pgreel.run([command, &["--json"]].concat()).code(1).json()["error"].take();
        assert_eq!(error["kind"], "ambiguous", "{command:?}: {error}");
        assert!(error["hint"].as_str().unwrap().contains("--timeline"), "{error}");
    }
    assert_eq!(
        (&status(&repo)["healthy"], &status(&repo)["competing_timelines"][0]["timeline"]),
        (&json!(false), &json!(1))
    );
    repo.pgreel.run(["status"]).stdout_has("timelines 1 and 2 compete");
    assert_eq!(repo.pgreel.json(["expire", "--keep", "1"])["expired"], json!([]));
    assert_eq!(marks(&repo.recover(&postgres, &["--timeline", "1"])), "1,2");
    assert_eq!(marks(&repo.recover(&postgres, &["--timeline", "2"])), "1,100,101");

    repo.pgreel.run(["timeline", "abandon", "9"]).code(1).stderr_has("no timeline 9");
    assert_eq!(repo.pgreel.json(["timeline", "abandon", "2"])["live_timelines"], json!([1]));
    repo.pgreel.run(["timeline", "abandon", "1"]).code(1).stderr_has("the only one");
    assert_eq!(repo.pgreel.json(["timeline", "abandon", "2", "--undo"])["live_timelines"], json!([1, 2]));
    repo.pgreel.run(["timeline", "abandon", "2"]).success();
    assert_eq!(status(&repo)["healthy"], true);
    assert_eq!(repo.pgreel.json(["expire", "--keep", "1"])["expired"], json!([stray]));
    assert_eq!(marks(&repo.recover(&postgres, &[])), "1,2");
}

#[test]
fn a_failover_and_a_recovery_in_place_need_no_flag() {
    let (repo, postgres) = (Repo::new(), newest());
    let mut primary = repo.archiving(&postgres).start();
    let mut standby = primary.standby();
    repo.backup(&primary, &[]);
    mark(&primary, 1);
    standby.catch_up_with(&primary);
    standby.promote();
    mark(&standby, 2);
    // The old primary is shut down only after the promotion, and archives its last checkpoint.
    primary.stop();
    standby.sql("select pg_create_restore_point('good')");
    mark(&standby, 666);
    standby.archive_now();
    standby.stop();
    let (_, report) = repo.restore(&postgres, &[]);
    assert_eq!((&report["timeline"], &report["warnings"]), (&json!(2), &json!([])), "{report}");

    let recovered = repo.recover(&postgres, &["--name", "good", "--archive"]);
    mark(&recovered, 3);
    recovered.archive_now();
    drop(recovered);
    reverse_file_times(&repo);
    assert_eq!(
        (&status(&repo)["healthy"], &status(&repo)["competing_timelines"]),
        (&json!(true), &json!([]))
    );
    assert_eq!(marks(&repo.recover(&postgres, &[])), "1,2,3");
}

#[test]
fn a_timeline_that_is_written_after_it_was_abandoned_competes_again() {
    let (repo, postgres) = (Repo::new(), newest());
    let primary = repo.archiving(&postgres).start();
    mark(&primary, 1);
    repo.backup(&primary, &[]);
    let copy = repo.recover(&postgres, &["--archive"]);
    mark(&copy, 100);
    copy.archive_now();

    // The wrong one is abandoned, and then the right one while its server still runs.
    for (timeline, server) in [(1, &primary), (2, &copy)] {
        repo.pgreel.run(["timeline", "abandon", &timeline.to_string()]).success();
        assert_eq!(status(&repo)["healthy"], true);
        mark(server, timeline + 1);
        let newest = repo.backup(server, &[]);
        let now = status(&repo);
        assert_eq!(
            json!([now["healthy"], now["competing_timelines"][0]["abandoned"]]),
            json!([false, timeline])
        );
        repo.pgreel
            .run(["restore", &repo.fresh_directory()])
            .code(1)
            .stderr_has("after it had been abandoned");
        let expired = repo.pgreel.json(["expire", "--keep", "1"])["expired"].take();
        assert!(!expired.as_array().unwrap().contains(&json!(newest)), "{expired}");
    }
    drop(copy);
    repo.pgreel.run(["timeline", "abandon", "2"]).success();
    assert_eq!(status(&repo)["healthy"], true);
    assert_eq!(marks(&repo.recover(&postgres, &[])), "1,2");
}

#[test]
fn a_target_that_differs_between_timelines_needs_one_named() {
    let (repo, postgres) = (Repo::new(), newest());
    let mut primary = repo.archiving(&postgres).start();
    repo.backup(&primary, &[]);
    let [(_, early), (xid, late), _] = [1, 2, 3].map(|n| (mark(&primary, n), primary.sql("select now()")));
    primary.stop();
    let second = repo.recover(&postgres, &["--archive", "--time", &early]);
    let numbered: Vec<String> = (10..13).map(|n| mark(&second, n)).collect();
    let after = second.sql("select now()");
    mark(&second, 13);
    second.archive_now();

    let reused = numbered.iter().find(|own| own.parse::<u32>().unwrap() >= xid.parse().unwrap()).unwrap();
    for target in [["--time", &late], ["--xid", reused]] {
        let restore = [&["restore", "nowhere", "--dry-run"][..], &target].concat();
        repo.pgreel.run(restore).code(1).stderr_has("--timeline 1 or --timeline 2");
    }
    assert_eq!(marks(&repo.recover(&postgres, &["--time", &late, "--timeline", "1"])), "1,2");
    assert_eq!(marks(&repo.recover(&postgres, &["--time", &early])), "1");
    assert_eq!(marks(&repo.recover(&postgres, &["--time", &after])), "1,10,11,12");
}
