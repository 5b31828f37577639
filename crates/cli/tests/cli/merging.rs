//! Synthetic backups, and the drills that confirm them.

use std::fs;

use pgreel_testkit::{majors, newest};

use crate::support::Repo;

#[test]
fn rounds_of_load_merge_and_expire_keep_every_backup_right() {
    let (repo, postgres) = (Repo::new(), newest());
    let mut server =
        repo.archiving(&postgres).set("autovacuum", "off").set("max_prepared_transactions", 2).start();
    server.sql(
        "create table t as select g, md5(g::text) from generate_series(1, 30000) g; create index on t (md5)",
    );
    let real = repo.backup(&server, &[]);
    assert!(repo.pgreel.json(["merge"])["backup"].is_null());

    let loads = [
        "update t set md5 = md5(md5) where g % 50 = 0; create database copy strategy file_copy; create unlogged table u as table t",
        "delete from t where g > 12000; vacuum t; begin; create table pending (n int); prepare transaction 'p'",
        "commit prepared 'p'; drop database copy; insert into t select g, 'x' from generate_series(1, 40000) g; vacuum full pg_class",
        "create index on t using hash (g); truncate u; select from t where g < 9 for share",
        "drop table pending; vacuum freeze t; reindex table t",
    ];
    let mut digests = Vec::new();
    for (round, load) in loads.into_iter().enumerate() {
        server.sql(load);
        // With a tiny memory, pages wait in a file. Without that, they are stored and read back in the middle of replay.
        let backup = match round {
            1 => repo.merge(&server, &["--memory", "1MB"]),
            2 => {
                server.sql("checkpoint");
                server.archive_now();
                let without_disk = repo.pgreel.env("TMPDIR", repo.path("absent"));
                without_disk.run(["merge", "--json", "--memory", "1MB"]).success().json()["backup"].clone()
            }
            3 => {
                server.restart();
                server.archive_now();
                repo.pgreel.json(["merge"])["backup"].clone()
            }
            _ => repo.merge(&server, &[]),
        };
        assert_eq!(backup["kind"], "synthetic");
        digests.push((backup["id"].as_str().unwrap().to_owned(), server.digest()));
        repo.pgreel.run(["expire", "--keep", "2"]).success();

        let stock = || {
            repo.pgreel.json(["restore", &repo.path("plan"), "--dry-run", "--replay", "postgres"])["backup"]["id"].clone()
        };
        if round == 2 || round == 4 {
            let anchor = if round == 2 { &real } else { &digests[2].0 };
            assert_eq!(stock(), **anchor, "the ancestor stays until a drill has confirmed its successor");
            let comparison = &repo.drill(&postgres, &["--compare"]).success().json()["comparison"];
            assert!(comparison["confirmed"] == true && comparison["against"] == **anchor, "{comparison}");
            assert_eq!(stock(), backup["id"]);
        }
        for (id, digest) in digests.iter().rev().take(2) {
            repo.recover(&postgres, &["--backup", id, "--immediate"]).assert_digest(digest);
        }
    }
    repo.pgreel.run(["expire", "--keep", "1"]).success();
    repo.pgreel
        .run(["restore", &repo.path("plan"), "--dry-run", "--backup", &real])
        .code(1)
        .stderr_has("there is no backup");
    repo.pgreel.run(["verify"]).success();
    repo.recover(&postgres, &[]).assert_digest(&server.digest());
}

#[test]
fn a_merge_across_a_promotion_is_confirmed_on_every_major() {
    for postgres in majors() {
        let repo = Repo::new();
        fs::create_dir(repo.path("space")).unwrap();
        let mut server = repo.archiving(&postgres).start();
        server.sql(format!("create tablespace space location '{}'", repo.path("space")));
        server.sql("create table t tablespace space as select generate_series(1, 5000) n");
        repo.backup(&server, &[]);
        server.switch_timeline();
        server.sql("update t set n = -n");
        assert_eq!(repo.merge(&server, &[])["timeline"], 2);
        let report = repo
            .drill(&postgres, &["--compare", "--sql", "select sum(n) = -12502500 from t"])
            .success()
            .json();
        assert_eq!(report["comparison"]["confirmed"], true);
    }
}
