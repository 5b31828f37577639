//! Promotions, and the ways in which they leave an archive incomplete.

use std::fs;

use pgreel_testkit::{Cluster, file_names, is_segment_name, newest};

use crate::support::{Repo, mark, marks};

#[test]
fn a_hole_left_by_a_failover_is_reported_and_filled_from_the_new_primary() {
    let (repo, postgres) = (Repo::new(), newest());
    let mut primary = repo.archiving(&postgres).set("wal_keep_size", "100MB").start();
    let standby = primary.standby();
    mark(&primary, 1);
    repo.backup(&primary, &[]);
    primary.set("pgreel.repo", repo.path("nowhere"));
    primary.restart();
    for n in 2..=6 {
        mark(&primary, n);
        primary.switch_wal();
    }
    mark(&primary, 7);
    standby.catch_up_with(&primary);
    primary.kill();
    standby.promote();
    mark(&standby, 8);
    standby.sql("select pg_create_restore_point('after')");
    standby.archive_now();

    repo.pgreel.run(["restore", &repo.path("refused")]).code(1).stderr_has("is missing from the archive");
    let status = repo.pgreel.run(["status"]).stdout;
    assert!(status.contains("gap") || status.contains("missing"), "{status}");

    // The folder also holds the segment being written, which must not take its name before it is finished.
    mark(&standby, 9);
    let names = file_names(&standby.wal_dir()).into_iter().filter(|name| is_segment_name(name));
    let paths: Vec<String> = names.map(|name| standby.wal_dir().join(name).display().to_string()).collect();
    repo.push(&paths).code(1).stderr_has("is not finished");
    standby.archive_now();
    assert_eq!(marks(&repo.recover(&postgres, &["--name", "after"])), "1,2,3,4,5,6,7,8");
    // The old timeline ends in the `.partial` file that the promotion left.
    assert_eq!(marks(&repo.recover(&postgres, &["--timeline", "1"])), "1,2,3,4,5,6,7");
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
    original.sql("select pg_create_restore_point('deploy')");
    original.sql("select pg_create_restore_point('deploy')");
    mark(&original, 2);
    original.kill();
    // The last commits of a dead server are in a segment that it never finished.
    let names = file_names(&original.wal_dir()).into_iter().filter(|name| is_segment_name(name));
    let paths: Vec<String> = names.map(|name| original.wal_dir().join(name).display().to_string()).collect();
    assert!(repo.push(&paths).stdout.contains(".partial"));
    let plan = repo.pgreel.json(["restore", &repo.path("plan"), "--dry-run", "--name", "deploy"]);
    assert!(plan["warnings"].to_string().contains("2 restore points have this name"), "{plan}");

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
