//! Promotions, and the ways in which they leave an archive incomplete.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use pgreel_testkit::{Cluster, file_names, is_segment_name, newest};

use crate::support::{Repo, flip, mark, marks};

/// Promotes the standby of a primary that died with five segments unarchived, and writes the restore point "after".
/// `prepare` gets the standby before that.
fn fail_over_with_a_lagging_archiver(repo: &Repo, prepare: impl FnOnce(&Cluster, &[String])) -> Cluster {
    let mut primary = repo.archiving(&newest()).set("wal_keep_size", "100MB").start();
    let standby = primary.standby();
    mark(&primary, 1);
    repo.backup(&primary, &[]);
    primary.set("pgreel.repo", repo.path("nowhere"));
    primary.reload();
    let unarchived = [2, 3, 4, 5, 6].map(|n| (mark(&primary, n), primary.switch_wal()).1);
    mark(&primary, 7);
    standby.catch_up_with(&primary);
    primary.kill();
    prepare(&standby, &unarchived);
    standby.promote();
    mark(&standby, 8);
    standby.sql("select pg_create_restore_point('after')");
    standby.archive_now();
    standby
}

#[test]
fn a_new_primary_archives_what_the_old_one_had_not() {
    for has_module in [true, false] {
        let repo = Repo::new();
        let standby = fail_over_with_a_lagging_archiver(&repo, |standby, _| {
            if !has_module {
                let (program, place) = (repo.pgreel.path().display(), repo.path("repo"));
                standby.set("archive_library", "");
                standby.set("archive_command", format!("{program} --repo {place} wal push %p"));
                standby.reload();
            }
        });
        assert!(standby.log().contains("from before timeline 2: 5 segments"));
        repo.pgreel.run(["status", "--check"]).success();
        assert_eq!(marks(&repo.recover(standby.postgres(), &["--name", "after"])), "1,2,3,4,5,6,7,8");
    }
}

#[test]
fn an_old_segment_that_cannot_be_read_holds_archiving_up_for_a_minute_at_most() {
    let (repo, mut old) = (Repo::new(), String::new());
    let standby = fail_over_with_a_lagging_archiver(&repo, |_, unarchived| old = unarchived[0].clone());
    fs::set_permissions(repo.object(&old), Permissions::from_mode(0o000)).unwrap();
    let history = standby.wal_dir().join("00000002.history");
    let push_at = |age| {
        File::open(&history).unwrap().set_modified(SystemTime::now() - Duration::from_secs(age)).unwrap();
        repo.push(&[history.display().to_string()])
    };
    push_at(0).code(1).stderr_has("from before the promotion");
    push_at(61).success().stderr_has("from before the promotion");
}

#[test]
fn a_new_primary_archives_a_whole_timeline_that_was_never_archived() {
    let repo = Repo::new();
    let mut first = repo.archiving(&newest()).set("wal_keep_size", "100MB").start();
    repo.backup(&first, &[]);
    let mut second = first.standby();
    let third = second.standby();
    second.set("pgreel.repo", repo.path("nowhere"));
    second.reload();
    mark(&first, 1);
    second.catch_up_with(&first);
    first.kill();
    second.promote();
    mark(&second, 2);
    second.switch_wal();
    mark(&second, 3);
    third.catch_up_with(&second);
    second.kill();
    third.promote();
    mark(&third, 4);
    third.archive_now();
    repo.pgreel.run(["status", "--check"]).success();
    assert_eq!(marks(&repo.recover(third.postgres(), &[])), "1,2,3,4");
}

#[test]
fn a_hole_that_the_new_primary_cannot_fill_stops_no_archiving_and_is_filled_by_hand() {
    let repo = Repo::new();
    let mut damaged = PathBuf::new();
    let standby = fail_over_with_a_lagging_archiver(&repo, |standby, unarchived| {
        damaged = standby.wal_dir().join(&unarchived[2]);
        flip(&damaged, 60);
    });
    assert!(standby.log().contains("stays unarchived") && standby.log().contains(": 4 segments"));
    repo.pgreel.run(["restore", &repo.path("refused")]).code(1).stderr_has("is missing from the archive");
    repo.pgreel.run(["status", "--check"]).code(1).stdout_has("gap: ");

    flip(&damaged, 60);
    // The folder also holds the segment being written, which must not take its name before it is finished.
    mark(&standby, 9);
    let path = |name: &str| standby.wal_dir().join(name).display().to_string();
    let current = path(&standby.sql("select pg_walfile_name(pg_current_wal_insert_lsn())"));
    let (recycled, empty) = (path("000000020000000000000FF0"), path("000000020000000000000FF1"));
    fs::copy(&damaged, &recycled).unwrap();
    fs::write(&empty, vec![0; 1 << 20]).unwrap();
    repo.push(&[&current]).code(1).stderr_has("is not finished");
    repo.push(&[&recycled, &empty]).code(1).stderr_has("does not belong").stderr_has("is empty");
    let all: Vec<String> = file_names(&standby.wal_dir()).iter().map(|name| path(name)).collect();
    let report = repo.push(&all).success().json();
    for path in [current, recycled, empty, path("archive_status")] {
        assert!(report["passed_over"].as_array().unwrap().contains(&path.into()), "{report}");
    }
    standby.archive_now();
    let postgres = standby.postgres();
    assert_eq!(marks(&repo.recover(postgres, &["--name", "after"])), "1,2,3,4,5,6,7,8");
    // The old timeline ends in the `.partial` file that the promotion left.
    assert_eq!(marks(&repo.recover(postgres, &["--timeline", "1"])), "1,2,3,4,5,6,7");
}

#[test]
fn a_full_segment_outranks_the_partial_file_of_a_promotion_and_both_are_kept() {
    let (repo, postgres) = (Repo::new(), newest());
    let primary = repo.archiving(&postgres).start();
    let standby = primary.standby();
    repo.backup(&primary, &[]);
    mark(&primary, 1);
    standby.catch_up_with(&primary);
    standby.promote();
    mark(&standby, 20);
    standby.archive_now();
    mark(&primary, 2);
    let name = primary.archive_now();

    let partial = format!("{name}.partial");
    assert!(repo.fetch(&partial) == fs::read(standby.wal_dir().join(&partial)).unwrap());
    assert!(repo.fetch(&name) == fs::read(primary.wal_dir().join(&name)).unwrap());
    assert_eq!(marks(&repo.recover(&postgres, &["--timeline", "1"])), "1,2");
    assert_eq!(marks(&repo.recover(&postgres, &["--timeline", "2"])), "1,20");
}

#[test]
fn a_test_restore_does_not_poison_the_archive_unnoticed() {
    let (repo, postgres) = (Repo::new(), newest());
    let primary = repo.archiving(&postgres).start();
    mark(&primary, 1);
    let older = repo.backup(&primary, &[]);
    mark(&primary, 2);
    primary.archive_now();

    drop(repo.recover(&postgres, &[]));
    assert!(
        crate::support::files_under(&repo.root()).iter().all(|path| !path.ends_with("00000002.history")),
        "archiving is off by default"
    );
    let copy = repo.recover(&postgres, &["--archive"]);
    mark(&copy, 100);
    copy.archive_now();
    mark(&primary, 3);
    let newer = repo.backup(&primary, &[]);

    repo.pgreel.run(["restore", &repo.path("refused")]).code(1).stderr_has("timelines 1 and 2 compete");
    let (mut branch, report) = repo.restore(&postgres, &["--timeline", "2"]);
    assert_eq!((&report["backup"]["id"], &report["timeline"]), (&older.into(), &2.into()));
    assert!(report["warnings"].to_string().contains("--timeline 1"), "{report}");
    branch.recover();
    assert_eq!(marks(&branch), "1,2,100");
    assert_eq!(marks(&repo.recover(&postgres, &["--backup", &newer])), "1,2,3");
    repo.pgreel
        .run(["restore", &repo.path("refused"), "--backup", &newer, "--timeline", "2"])
        .code(1)
        .stderr_has("does not lead to timeline 2");
}

#[test]
fn history_files_are_saved_by_backups_and_missed_loudly() {
    let (repo, postgres) = (Repo::new(), newest());
    let mut server = repo.archiving(&postgres).set("archive_mode", "off").start();
    server.switch_timeline();
    server.switch_timeline();
    server.set("archive_mode", "on");
    server.restart();
    mark(&server, 3);
    repo.backup(&server, &[]);
    assert_eq!(repo.fetch("00000002.history"), fs::read(server.wal_dir().join("00000002.history")).unwrap());
    for timeline in [4, 5] {
        server.switch_timeline();
        mark(&server, timeline);
        server.sql("checkpoint");
        server.archive_now();
    }

    // The newest file names all ancestors, so one in between can be done without.
    fs::remove_file(repo.object("00000004.history")).unwrap();
    assert_eq!(marks(&repo.recover(&postgres, &[])), "3,4,5");
    fs::remove_file(repo.object("00000005.history")).unwrap();
    repo.pgreel.run(["restore", &repo.path("refused")]).code(1).stderr_has("history file of timeline 5");
}

#[test]
fn a_restored_standby_follows_the_archive_and_then_streams() {
    let (repo, postgres) = (Repo::new(), newest());
    let primary = repo.archiving(&postgres).start();
    repo.backup(&primary, &[]);
    mark(&primary, 1);
    primary.sql("checkpoint");
    primary.archive_now();
    repo.pgreel.run(["restore", &repo.path("standby"), "--standby", "-d", &primary.conninfo()]).success();
    let mut standby = Cluster::builder(&postgres).open(repo.path("standby"));
    standby.start();
    mark(&primary, 2);
    standby.catch_up_with(&primary);
    assert_eq!((marks(&standby), standby.sql("select pg_is_in_recovery()")), ("1,2".into(), "t".into()));
    primary.wait_until("exists (select from pg_stat_replication where state = 'streaming')");
}

#[test]
fn a_copy_that_begins_to_archive_after_its_promotion_can_be_restored() {
    let (repo, postgres) = (Repo::new(), newest());
    let mut original = repo.archiving(&postgres).start();
    repo.backup(&original, &[]);
    mark(&original, 1);
    mark(&original, 2);
    original.kill();
    // The last commits of a dead server are in a segment that it never finished.
    let names = file_names(&original.wal_dir()).into_iter().filter(|name| is_segment_name(name));
    let paths: Vec<String> = names.map(|name| original.wal_dir().join(name).display().to_string()).collect();
    assert!(repo.push(&paths).stdout.contains(".partial"));

    let mut copy = repo.recover(&postgres, &[]);
    repo.pgreel.server(&copy).run(["backup"]).code(1).stderr_has("archive_mode is off");
    repo.pgreel.run(["wal", "fetch", "00000002.history", &repo.path("history")]).code(1);
    copy.sql("alter system set archive_mode = on");
    copy.restart();
    mark(&copy, 3);
    repo.pgreel.server(&copy).run(["check"]).success();
    assert_eq!(marks(&repo.recover(&postgres, &[])), "1,2,3");

    // A later backup proves that there was more WAL, even if none of it is left.
    let newest = repo.pgreel.server(&copy).json(["backup"]);
    let first = copy.sql(format!(
        "select pg_walfile_name({}::pg_lsn)",
        newest["start_lsn"].to_string().replace('"', "'")
    ));
    copy.kill();
    let is_late = |path: &std::path::PathBuf| {
        path.file_name()
            .and_then(|name| name.to_str())
            .is_some_and(|name| is_segment_name(name) && *name >= *first)
    };
    crate::support::files_under(&repo.root())
        .into_iter()
        .filter(is_late)
        .for_each(|path| fs::remove_file(path).unwrap());
    repo.pgreel.run(["restore", &repo.path("refused")]).code(1).stderr_has("ends, is not all archived");
}
