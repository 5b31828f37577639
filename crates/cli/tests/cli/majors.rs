//! New releases of PostgreSQL: moving to one, and meeting one that this build does not know.

use std::collections::BTreeMap;
use std::fs;

use pgreel_testkit::{Cluster, Postgres, Run, file_names, newest, with_major};
use serde_json::Value;

use crate::crafted::Crafted;
use crate::support::{Repo, mark, marks};

#[test]
fn a_cluster_that_moves_from_18_to_19_keeps_archiving_and_both_stay_restorable() {
    with_major(18, |from| with_major(19, |to| move_by_dump_and_reload(from, to)));
}

fn move_by_dump_and_reload(from: &Postgres, to: &Postgres) {
    let repo = Repo::new();
    let mut old = repo.archiving(from).start();
    repo.backup(&old, &[]);
    mark(&old, 1);
    // The dump's own program may be older than the server, and then copies an option that only the server sets.
    let dump = old.command("pg_dump").succeed();
    let dump: Vec<_> = dump.lines().filter(|line| !line.contains("pg_attver")).collect();
    let old_id = old.system_id().to_string();
    old.archive_now();
    old.stop();

    let mut new = Cluster::builder(to).segment_size_mb(1).set("archive_mode", "on").start();
    new.sql(dump.join("\n"));
    repo.pgreel.server(&new).run(["setup"]).success();
    new.restart();
    repo.backup(&new, &[]);
    mark(&new, 2);
    new.sql("checkpoint");
    mark(&new, 3);
    new.archive_now();
    let new_id = new.system_id().to_string();

    repo.pgreel.run(["verify"]).success();
    let status = repo.pgreel.json(["status"]);
    let clusters = status["clusters"].as_array().unwrap();
    assert_eq!(clusters.iter().map(|it| &it["major"]).collect::<Vec<_>>(), [18, 19]);
    assert!(clusters.iter().all(|it| it["healthy"] == true), "{status:#}");
    assert_eq!(marks(&repo.recover(from, &["--cluster", &old_id])), "1");
    let (mut copy, report) = repo.restore(to, &["--cluster", &new_id]);
    assert!(report["handover_lsn"].is_string(), "nothing was replayed natively: {report:#}");
    copy.recover();
    assert_eq!(marks(&copy), "1,2,3");
}

#[test]
fn counts_and_sizes_by_kind_equal_those_of_pg_walinspect() {
    let repo = Repo::new();
    let builder = Cluster::builder(&newest()).segment_size_mb(1).plain_archive();
    let server = builder.set("wal_keep_size", "1GB").set("autovacuum", "off").start();
    server.sql("create extension pg_walinspect");
    let before = server.archive_now();
    let start = server.lsn();
    server.sql(
        "create table t (n int primary key, p point);
         create index on t using gist (p);
         insert into t select n, point(n, n) from generate_series(1, 5000) n;
         begin; select from t where n < 9 for share; savepoint s; update t set p = null where n < 9; commit;
         delete from t where n % 2 = 0;
         vacuum freeze t;
         checkpoint;
         select pg_create_logical_replication_slot('reader', 'pgoutput')
           from pg_settings where name = 'effective_wal_level';
         truncate t",
    );
    let end = server.sql("select pg_switch_wal()");
    let last = server.sql(format!("select pg_walfile_name('{end}'::pg_lsn - 1)"));
    server.wait_until_archived(&last);
    fs::create_dir(repo.path("wal")).unwrap();
    for name in file_names(&server.archive_dir()).iter().filter(|&name| *name > before && *name <= last) {
        fs::copy(server.archive_dir().join(name), repo.path(&format!("wal/{name}"))).unwrap();
    }

    let theirs = server.sql(format!(
        r#"select "resource_manager/record_type", concat_ws(' ', count, record_size, fpi_size)
           from pg_get_wal_stats('{start}', '{end}', true)"#
    ));
    let row = |line: &str| line.split_once('|').map(|(kind, sizes)| (kind.to_owned(), sizes.to_owned()));
    let mut theirs: BTreeMap<_, _> = theirs.lines().filter_map(row).collect();
    let row = |kind: &Value| {
        let name = format!("{}/{}", kind["rmgr"].as_str().unwrap(), kind["kind"].as_str().unwrap());
        (name, format!("{} {} {}", kind["records"], kind["record_bytes"], kind["image_bytes"]))
    };
    let stats = repo.pgreel.json(["wal", "stats", &repo.path("wal")]);
    let mut ours: BTreeMap<_, _> = stats["kinds"].as_array().unwrap().iter().map(row).collect();
    // The switch reaches past `end`.
    ours.remove("XLOG/SWITCH");
    theirs.remove("XLOG/SWITCH");
    assert!(theirs.len() > 20, "{theirs:?}");
    assert_eq!(ours, theirs);
}

#[test]
fn status_and_drill_say_when_a_backup_is_from_a_release_newer_than_any_proven() {
    let (repo, postgres) = (Repo::new(), newest());
    let server = repo.archiving(&postgres).start();
    let id = repo.backup(&server, &[]).parse().unwrap();
    mark(&server, 1);
    server.archive_now();
    assert_eq!(repo.pgreel.json(["status"])["warnings"], serde_json::json!([]));

    let next = format!("{}.{}", postgres.major(), postgres.minor() + 1);
    let cluster = repo.stored_cluster();
    let mut manifest = cluster.manifest(&id).unwrap();
    manifest.info.server_version = Some(next.clone());
    fs::remove_file(repo.root().join(cluster.manifest_key(&id))).unwrap();
    cluster.publish(&manifest).unwrap();

    let warning = format!("from PostgreSQL {next}, and this pgreel was proven only up to {postgres}");
    repo.pgreel.run(["status"]).success().stderr_has(&warning);
    let bindir = postgres.bindir().to_str().unwrap();
    repo.pgreel
        .run(["drill", "--bindir", bindir, "--scratch", &repo.path("")])
        .success()
        .stderr_has(&warning);
}

/// Rewrites a cluster's registration as a later pgreel would write it for PostgreSQL 99.
fn register_as_99(repo: &Repo, system_id: u64) {
    const PREFIX_LEN: usize = 32;
    const TAG_LEN: usize = 16;
    let name = format!("clusters/{system_id}/cluster");
    let mut bytes = fs::read(repo.root().join(&name)).unwrap();
    let field = br#""major":18"#;
    let at = bytes.windows(field.len()).position(|window| window == field).unwrap();
    bytes[at..][..field.len()].copy_from_slice(br#""major":99"#);

    let (prefix, sealed) = bytes.split_at_mut(PREFIX_LEN);
    let (head, tag) = sealed.split_at_mut(sealed.len() - TAG_LEN);
    let secret = blake3::derive_key("pgreel 1 objects", &[0; 32]);
    let key = blake3::Hasher::new_keyed(&secret).update(prefix).update(name.as_bytes()).finalize();
    blake3::Hasher::new_keyed(key.as_bytes()).update(head).update(&[0; 4]).finalize_xof().fill(tag);
    fs::write(repo.root().join(name), bytes).unwrap();
}

#[test]
fn a_cluster_of_an_unknown_major_is_not_damaged_and_stops_no_other() {
    let (repo, postgres) = (Repo::new(), newest());
    repo.push(&Crafted::full(&repo, 7, 0, 1).paths).success();
    register_as_99(&repo, 7);

    let server = repo.archiving(&postgres).start();
    repo.pgreel.server(&server).run(["setup", "--no-module"]).success();
    repo.backup(&server, &[]);
    mark(&server, 1);
    server.archive_now();
    let id = server.system_id().to_string();
    repo.pgreel.run(["expire", "--keep", "1", "--cluster", &id]).success();
    assert_eq!(marks(&repo.recover(&postgres, &["--cluster", &id])), "1");

    let newer = "cluster 7 was written by a newer pgreel (PostgreSQL 99)";
    repo.pgreel.run(["verify"]).success().stderr_has(newer);
    assert_eq!(repo.pgreel.json(["status", "--cluster", &id])["clusters"][0]["healthy"], true);
    let error = repo.pgreel.json(["status"])["unreadable_clusters"][0]["error"].take();
    assert_eq!([&error["kind"], &error["message"]], ["too_new", newer]);
}
