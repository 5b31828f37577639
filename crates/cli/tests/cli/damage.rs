//! Damage that one job runs into is known to all.

use std::fs;

use pgreel_testkit::{Cluster, Run, command, newest};
use serde_json::{Value, json};

use crate::support::{Repo, files_under, flip, mark, marks};

fn status(repo: &Repo) -> Value {
    repo.pgreel.json(["status"])["clusters"][0].take()
}

fn drill(repo: &Repo, server: &Cluster, args: &[&str]) -> pgreel_testkit::Outcome {
    let pgreel = repo.pgreel.env("PGREEL_BINDIR", server.postgres().bindir());
    pgreel.run([&["drill", "--scratch", &repo.path("")], args].concat())
}

#[test]
fn a_backup_that_any_job_finds_damaged_is_passed_over_and_displaces_no_other() {
    let postgres = newest();
    for (job, folder) in [
        ("restore", "packs"),
        ("drill", "packs"),
        ("expire", "packs"),
        ("restore", "backups"),
        ("backup", "backups"),
    ] {
        let repo = Repo::new();
        let server = repo.archiving(&postgres).start();
        let sound = repo.backup(&server, &[]);
        let earlier = files_under(&repo.root());
        mark(&server, 1);
        let rotten = repo.backup(&server, &["--full"]);
        let mut own = files_under(&repo.root());
        own.retain(|path| path.parent().unwrap().ends_with(folder) && !earlier.contains(path));
        let object = own.into_iter().max_by_key(|path| path.metadata().unwrap().len()).unwrap();
        match job {
            "expire" => fs::write(object, "").unwrap(),
            _ => flip(object, -100),
        }
        match job {
            "restore" => repo.pgreel.run(["restore", &repo.fresh_directory()]).code(1),
            "drill" => drill(&repo, &server, &[]).code(1),
            "expire" => repo.pgreel.run(["expire", "--keep", "1"]).success(),
            _ => repo.pgreel.server(&server).run(["backup"]).success(),
        };

        let status = status(&repo);
        let listed = &status["backups"][1];
        assert_eq!(
            json!([status["healthy"], listed["id"], listed["restorable"]]),
            json!([false, rotten, false]),
            "{job} {folder}"
        );
        if folder == "packs" {
            assert_eq!(repo.pgreel.json(["expire", "--keep", "1"])["expired"], json!([]), "{job}");
        }
        if job != "backup" {
            let (mut copy, report) = repo.restore(&postgres, &[]);
            copy.recover();
            assert_eq!(json!([report["backup"]["id"], marks(&copy)]), json!([sound, "1"]));
        }
    }
}

#[test]
fn a_segment_that_a_restore_finds_rotten_ends_the_window() {
    let repo = Repo::new();
    let server = repo.archiving(&newest()).start();
    repo.backup(&server, &[]);
    server.sql("create table filler as select generate_series(1, 1000)");
    let rotten = server.archive_now();
    server.sql("checkpoint");
    mark(&server, 1);
    server.archive_now();
    flip(repo.object(&rotten), -50);
    assert_eq!(status(&repo)["healthy"], true);
    repo.pgreel.run(["restore", &repo.fresh_directory()]).code(1);
    let status = status(&repo);
    assert_eq!(json!([status["healthy"], status["damage"][0]["segment"]]), json!([false, rotten]));
}

#[test]
fn a_copy_that_ends_inside_a_page_is_corrupt_and_a_restore_takes_the_intact_backup() {
    let (repo, postgres) = (Repo::new(), newest());
    let server = repo.archiving(&postgres).set("autovacuum", "off").start();
    server.sql("create table t as select generate_series(1, 5000); vacuum freeze t");
    let intact = repo.backup(&server, &[]);
    let (base, file) = (repo.path("base"), server.sql("select pg_relation_filepath('t')"));
    server.base_backup(base.as_ref(), &[]);
    server.archive_now();
    pgreel_base::if_there(fs::remove_file(format!("{base}/backup_manifest"))).unwrap();
    command("truncate").args(["-s", "20000", &format!("{base}/{file}")]).succeed();

    let torn = repo.pgreel.json(["backup", "--adopt", &base]);
    assert_eq!(torn["corrupt_blocks"], json!([{"path": file, "block": 2}]));
    assert!(torn["warnings"].to_string().contains("no backup_manifest"), "{torn}");
    assert_eq!(repo.pgreel.json(["expire", "--keep", "1"])["expired"], json!([]));
    let (mut copy, report) = repo.restore(&postgres, &[]);
    copy.recover();
    assert_eq!(json!([report["backup"]["id"], copy.sql("select count(*) from t")]), json!([intact, "5000"]));
    let forced = ["restore", &repo.fresh_directory(), "--dry-run", "--backup", torn["id"].as_str().unwrap()];
    repo.pgreel.run(forced).success().stderr_has("holds pages that the server had corrupt");

    files_under(format!("{base}/pg_xact").as_ref()).iter().for_each(|path| fs::remove_file(path).unwrap());
    repo.pgreel.run(["backup", "--adopt", &base]).code(1).stderr_has("no file in pg_xact/");
}

#[test]
fn a_pinned_backup_without_later_wal_can_be_drilled() {
    let repo = Repo::new();
    let server = repo.archiving(&newest()).start();
    let pinned = repo.backup(&server, &[]);
    repo.pgreel.run(["pin", &pinned]).success();
    (1..4).for_each(|value| drop((mark(&server, value), server.archive_now())));
    repo.backup(&server, &[]);
    repo.pgreel.run(["expire", "--keep", "1"]).success();
    repo.pgreel
        .run(["restore", &repo.fresh_directory(), "--backup", &pinned])
        .code(1)
        .stderr_has("--immediate");
    drill(&repo, &server, &["--backup", &pinned, "--sql", "select to_regclass('mark') is null"]).success();
}
