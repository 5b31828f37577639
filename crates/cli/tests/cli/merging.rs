//! Synthetic backups, and the drills that confirm them.

use std::fs;

use pgreel_testkit::{Cluster, Postgres, file_names, majors, newest};
use serde_json::Value;

use crate::support::{Repo, mark, marks};

impl Repo {
    fn drill(&self, postgres: &Postgres, args: &[&str]) -> pgreel_testkit::Outcome {
        fs::create_dir_all(self.path("drills")).unwrap();
        let place = [
            "drill",
            "--json",
            "--scratch",
            &self.path("drills"),
            "--bindir",
            postgres.bindir().to_str().unwrap(),
        ];
        let outcome = self.pgreel.run([&place, args].concat());
        assert_eq!(file_names(self.path("drills").as_ref()), [""; 0], "a drill cleans up");
        outcome
    }

    /// Merges up to a checkpoint that is made now, and returns the new backup.
    fn merge(&self, server: &Cluster, args: &[&str]) -> Value {
        server.sql("checkpoint");
        server.archive_now();
        self.pgreel.json([&["merge"], args].concat())["backup"].clone()
    }
}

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
        // A tiny memory makes it store pages, and read them back, in the middle of replay.
        let backup = match round {
            2 => repo.merge(&server, &["--memory", "1MB"]),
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

#[test]
fn a_drill_fails_on_an_altered_page_or_a_failed_check() {
    use pgreel_repo::backup::{BackupId, Node, PAGE_SIZE};

    let (repo, postgres) = (Repo::new(), newest());
    let server = repo.archiving(&postgres).checksums(false).start();
    mark(&server, 1);
    repo.backup(&server, &[]);
    mark(&server, 0x1234_5678);
    let id: BackupId = repo.merge(&server, &[])["id"].as_str().unwrap().parse().unwrap();
    repo.drill(&postgres, &["--sql", "select count(*) = 3 from mark"]).code(1).stderr_has("it gave false");
    assert!(repo.pgreel.json(["status"]).to_string().contains(r#""success":false"#));

    // The synthetic backup is written anew with one value changed, as a fault in native replay would leave it.
    let (location, store) = (repo.path("repo").parse().unwrap(), Default::default());
    let options =
        pgreel_repo::Options { location, store, credential: None, compression: Default::default(), jobs: 1 };
    let cluster = pgreel_repo::Repository::open(&options).unwrap().clusters().unwrap().remove(0);
    let (mut manifest, path) =
        (cluster.manifest(&id).unwrap(), server.sql("select pg_relation_filepath('mark')"));
    let entry = manifest.entries.iter_mut().find(|entry| entry.path == path.as_bytes()).unwrap();
    let Node::File { map, .. } = &mut entry.node else { panic!("{path} is a file") };
    let mut page = pgreel_snapshot::PageReader::new(&cluster).unwrap().file(map, PAGE_SIZE as u64).unwrap();
    let value = page.windows(4).position(|window| window == 0x1234_5678u32.to_le_bytes()).unwrap();
    page[value..][..4].copy_from_slice(&2u32.to_le_bytes());
    let mut packs = cluster.pack_writer();
    let page = pgreel_repo::backup::Page {
        hash: cluster.hash_page(&page),
        address: packs.add(&page, true).unwrap(),
    };
    packs.finish().unwrap();
    *map = cluster.store_map(&[page], None).unwrap().0;
    fs::remove_file(repo.object(id.as_str())).unwrap();
    cluster.publish(&manifest).unwrap();

    assert_eq!(marks(&repo.recover(&postgres, &[])), "1,2");
    repo.drill(&postgres, &["--compare"]).code(1).stderr_has(&format!("{path}: page 0 differs"));
    assert_eq!(marks(&repo.recover(&postgres, &["--replay", "postgres"])), "1,305419896");
}
