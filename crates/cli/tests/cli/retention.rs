//! What `expire` must never remove, and that it frees the rest.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::time::Instant;

use pgreel_testkit::process::{Background, Signal, signal};
use pgreel_testkit::{Cluster, Run, major_upgrade, newest, tree_size, wait_until};
use serde_json::{Value, json};

use crate::support::{Repo, files_under, flip, mark, marks};

fn expire(repo: &Repo, args: &[&str]) -> Value {
    repo.pgreel.json([&["expire"], args].concat())
}

fn assert_healthy(repo: &Repo) {
    repo.pgreel.run(["verify"]).success();
    let status = repo.pgreel.json(["status"]);
    assert!(status["clusters"].as_array().unwrap().iter().all(|it| it["healthy"] == true), "{status:#}");
}

#[test]
fn after_an_upgrade_each_cluster_has_a_retention_of_its_own() {
    let Some((from, to)) = major_upgrade() else { return };
    let repo = Repo::new();
    let mut old = repo.archiving(&from).checksums(true).start();
    old.switch_timeline();
    old.switch_timeline();
    let earlier = [1, 2, 3].map(|n| (mark(&old, n), repo.backup(&old, &[])).1);
    let old_id = old.system_id().to_string();
    old.stop();

    let mut new = Cluster::builder(&to).own_system_id().checksums(true).segment_size_mb(1).create();
    let mut upgrade = to.command("pg_upgrade");
    upgrade.current_dir(new.dir()).arg("--no-sync").arg("-b").arg(from.bindir());
    upgrade
        .args(["-o", "-c archive_mode=off", "-d"])
        .arg(old.data_dir())
        .arg("-D")
        .arg(new.data_dir())
        .succeed();
    new.set("archive_mode", "on");
    new.start();
    repo.pgreel.server(&new).run(["setup", "--no-module"]).success();
    new.reload();
    mark(&new, 4);
    repo.backup(&new, &[]);

    assert_eq!(expire(&repo, &["--keep", "2"])["expired"], json!([]));
    let status = repo.pgreel.json(["status"]);
    assert_eq!(status["clusters"][0]["backups"].as_array().unwrap().len(), 3);
    assert_eq!(status["clusters"][1]["backups"][0]["kind"], "full");
    assert_eq!(expire(&repo, &["--keep", "2", "--cluster", &old_id])["expired"], json!([earlier[0]]));
    assert_healthy(&repo);
    assert_eq!(marks(&repo.recover(&to, &[])), "1,2,3,4");
    for (id, rows) in [(&earlier[1], "1,2"), (&earlier[2], "1,2,3")] {
        assert_eq!(marks(&repo.recover(&from, &["--cluster", &old_id, "--backup", id, "--immediate"])), rows);
    }
}

#[test]
fn a_running_backup_keeps_its_parent_its_packs_and_its_wal() {
    let (repo, postgres) = (Repo::new(), newest());
    let server = repo.archiving(&postgres).start();
    let older = [1, 2].map(|n| (mark(&server, n), repo.backup(&server, &[])).1);
    let mut backup = repo.pgreel.server(&server).command();
    let mut running = Background(backup.args(["backup", "--max-rate", "4MB"]).spawn().unwrap());
    let draft = repo.object("cluster").with_file_name("draft");
    wait_until("the backup has a draft", || draft.exists());
    signal(running.0.id(), Signal::SIGSTOP);
    let meanwhile = repo.backup(&server, &["--full"]);

    // As from another host, which shares nothing but the repository.
    let elsewhere = repo.pgreel.envs([("HOME", repo.path("other")), ("TMPDIR", repo.path("other"))]);
    elsewhere
        .run(["expire", "--keep", "1"])
        .success()
        .stdout_has("other work is running: backup")
        .stdout_has(&format!("{}  expired", older[0]))
        .stdout_has(&format!("{}  kept: in use", older[1]));
    signal(running.0.id(), Signal::SIGCONT);
    assert!(running.0.wait().unwrap().success());

    assert_eq!(expire(&repo, &["--keep", "1"])["expired"], json!([older[1], meanwhile]));
    assert_healthy(&repo);
    assert_eq!(marks(&repo.recover(&postgres, &[])), "1,2");
}

#[test]
fn a_pinned_backup_keeps_its_own_wal_and_a_window_keeps_all_from_its_base() {
    let (repo, postgres) = (Repo::new(), newest());
    let mut server = repo.archiving(&postgres).start();
    server.pgbench(&["--initialize", "--quiet"]);
    mark(&server, 1);
    let load = server.pgbench_in_background(&["--time", "600", "--rate", "500"]);
    let pinned = repo.backup(&server, &["--max-rate", "64MB"]);
    drop(load);
    repo.pgreel.run(["pin", &pinned]).success();
    repo.pgreel.run(["pin", "20000101T000000Z-0000"]).code(1).stderr_has("has no backup");
    server.switch_timeline();
    let unneeded = repo.backup(&server, &[]);
    let base = repo.backup(&server, &[]);
    let ended = Instant::now();
    let xid = mark(&server, 2);
    server.archive_now();
    mark(&server, 3);
    let last = repo.backup(&server, &[]);

    repo.pgreel.run(["expire"]).code(1).stderr_has("--keep");
    assert_eq!(expire(&repo, &["--window", "1h"])["expired"], json!([]));
    // The window begins after the base. Only a slow start of the command can move it past the last backup too.
    wait_until("the window begins with its base", || {
        let planned =
            expire(&repo, &["--window", &format!("{}ms", ended.elapsed().as_millis()), "--dry-run"]);
        planned["expired"] == json!([unneeded])
            && planned["kept"][1] == json!({ "id": base, "reason": "window", "continuous": true })
    });
    assert!(repo.object(&unneeded).exists());
    fs::write(repo.path("pgreel.toml"), "keep = 2\n").unwrap();
    let done = expire(&repo, &["--config", &repo.path("pgreel.toml")]);
    assert_eq!((&done["expired"], &done["kept"][1]["id"]), (&json!([unneeded]), &json!(base)));
    assert!(done["removed_segments"].as_u64() > Some(0) && done["kept"][0]["continuous"] == false, "{done}");
    assert_eq!(marks(&repo.recover(&postgres, &["--xid", &xid])), "1,2");

    assert_eq!(expire(&repo, &["--window", "1ms"])["expired"], json!([base]));
    assert_healthy(&repo);
    let copy = repo.recover(&postgres, &["--backup", &pinned, "--immediate"]);
    assert_eq!(marks(&copy), "1");
    copy.assert_intact();

    let segments = files_under(&repo.object("cluster").with_file_name("wal"));
    fs::remove_file(segments.iter().min().unwrap()).unwrap();
    let verified =
        repo.pgreel.run(["verify"]).code(1).stdout_has(&format!("backup {pinned} cannot be restored"));
    assert!(!verified.stdout.contains(&last), "{}", verified.stdout);
    repo.pgreel.run(["unpin", &pinned]).success();
    assert_eq!(expire(&repo, &["--keep", "1"])["expired"], json!([pinned]));
    assert_healthy(&repo);
}

#[test]
fn with_only_a_pinned_backup_left_the_present_is_out_of_reach() {
    let repo = Repo::new();
    let server = repo.archiving(&newest()).start();
    let pinned = repo.backup(&server, &[]);
    repo.pgreel.run(["pin", &pinned]).success();
    mark(&server, 1);
    server.archive_now();
    let last = repo.backup(&server, &[]);
    mark(&server, 2);
    server.archive_now();
    expire(&repo, &["--keep", "1"]);
    assert_healthy(&repo);

    fs::remove_file(repo.object(&last)).unwrap();
    assert_eq!(repo.pgreel.json(["status"])["clusters"][0]["healthy"], false);
    repo.pgreel.run(["status"]).stderr_has("no backup leads to the end of the archive");
}

#[test]
fn the_timeline_in_use_keeps_a_backup_when_the_newest_is_on_an_abandoned_branch() {
    let (repo, postgres) = (Repo::new(), newest());
    let mut original = repo.archiving(&postgres).start();
    let before_fork = repo.backup(&original, &[]);
    let xid = mark(&original, 1);
    mark(&original, 2);
    let abandoned = repo.backup(&original, &[]);
    original.stop();
    let replacement = repo.recover(&postgres, &["--xid", &xid, "--archive"]);
    mark(&replacement, 3);
    replacement.archive_now();

    let report = expire(&repo, &["--keep", "1"]);
    assert_eq!((&report["expired"], &report["kept"][0]["reason"]), (&json!([]), &json!("timeline")));
    assert_eq!(marks(&repo.recover(&postgres, &[])), "1,3");

    repo.backup(&replacement, &[]);
    assert_eq!(expire(&repo, &["--keep", "1"])["expired"], json!([before_fork, abandoned]));
    let is_old =
        |path: &std::path::PathBuf| path.file_name().unwrap().to_str().unwrap().starts_with("00000001");
    assert!(!files_under(&repo.root()).iter().any(is_old) && repo.object("00000002.history").exists());
    assert_healthy(&repo);

    // Production goes on beside a restored copy, but writes nothing between the copy's backup and `expire`.
    let copy = repo.recover(&postgres, &["--archive"]);
    copy.archive_now();
    // The WAL gives the start of a timeline only to the second.
    replacement.sql("select pg_sleep(1)");
    mark(&replacement, 4);
    replacement.archive_now();
    repo.backup(&copy, &[]);
    let report = expire(&repo, &["--keep", "1"]);
    assert_eq!((&report["expired"], &report["kept"][0]["reason"]), (&json!([]), &json!("timeline")));
    assert_eq!(marks(&repo.recover(&postgres, &["--timeline", "2"])), "1,3,4");
}

#[test]
fn space_is_freed_but_not_while_anything_kept_is_in_doubt() {
    let (repo, postgres) = (Repo::new(), newest());
    let server = repo.archiving(&postgres).set("autovacuum", "off").start();
    server.sql("create table t as select g, sha512(g::text::bytea) from generate_series(1, 120000) g");
    let first = repo.backup(&server, &[]);
    let of_first = files_under(&repo.root());
    server.sql("delete from t where g > 15000; vacuum t");
    let (second, digest) = (repo.backup(&server, &[]), server.digest());
    let packs = repo.object("cluster").with_file_name("packs");
    let (before, old_packs) = (tree_size(&packs), repo.path("old-packs"));
    pgreel_testkit::copy_tree(&packs, old_packs.as_ref());

    let own = files_under(&packs).into_iter().filter(|path| !of_first.contains(path));
    let pack = own.max_by_key(|path| path.metadata().unwrap().len()).unwrap();
    let start = repo.pgreel.json(["status"])["clusters"][0]["backups"][1]["start_lsn"].clone();
    let segment = repo.object(&server.sql(format!("select pg_walfile_name('{}')", start.as_str().unwrap())));
    for path in [&pack, &segment] {
        let content = fs::read(path).unwrap();
        for len in [0, content.len() - 1] {
            fs::write(path, &content[..len]).unwrap();
            assert_eq!(expire(&repo, &["--keep", "1"])["expired"], json!([]), "{len} bytes of {path:?}");
        }
        fs::write(path, content).unwrap();
    }
    // As for a backup that was published while `verify` ran: only the pack's note tells of the damage.
    flip(&pack, -100);
    repo.pgreel.run(["verify"]).code(1);
    flip(&pack, -100);
    fs::remove_file(packs.with_file_name("verifications").join("last")).unwrap();
    fs::remove_dir_all(packs.with_file_name("broken-backups")).unwrap();
    assert_eq!(expire(&repo, &["--keep", "1"])["expired"], json!([]));
    repo.pgreel.run(["merge"]).code(1).stderr_has("missing or was found damaged");
    repo.pgreel.run(["verify"]).success();
    let shared = of_first.iter().filter(|path| path.starts_with(&packs));
    let shared = shared.max_by_key(|path| path.metadata().unwrap().len()).unwrap();
    fs::rename(shared, repo.path("away")).unwrap();
    repo.pgreel.run(["merge"]).code(1).stderr_has("missing");
    fs::rename(repo.path("away"), shared).unwrap();
    // The merge has marked the backups that need the pack, and this clears the marks.
    repo.pgreel.run(["verify"]).success();

    flip(repo.object(&second), -30);
    repo.pgreel.run(["expire", "--keep", "1"]).code(1).stderr_has("nothing is removed");
    flip(repo.object(&second), -30);
    fs::set_permissions(&packs, Permissions::from_mode(0o000)).unwrap();
    repo.pgreel.run(["expire", "--keep", "1"]).code(1).stderr_has("cannot list");
    fs::set_permissions(&packs, Permissions::from_mode(0o700)).unwrap();
    assert!(repo.object(&first).exists() && tree_size(&packs) == before);

    let report = expire(&repo, &["--keep", "1"]);
    let after = tree_size(&packs);
    assert!(
        report["rewritten_packs"].as_u64() > Some(0) && after < before * 6 / 10,
        "{before} {after} {report}"
    );

    // As if it had been killed after rewriting, and one new generation had not been written well.
    let cluster = repo.stored_cluster();
    let rewritten = cluster.list_packs().unwrap().into_iter().find(|pack| pack.generation == 1).unwrap();
    let end = rewritten.within.map_or(0, |(_, offset)| offset) + rewritten.stored_bytes;
    flip(repo.root().join(cluster.object_of_pack(&rewritten)), end as isize - 100);
    for path in files_under(old_packs.as_ref()) {
        fs::copy(&path, packs.join(path.file_name().unwrap())).unwrap();
    }
    expire(&repo, &["--keep", "1"]);
    assert_healthy(&repo);
    // If the bad one lay in a bundle, its name is free only now.
    expire(&repo, &["--keep", "1"]);
    assert!(tree_size(&packs).abs_diff(after) < 1000, "{} bytes, and {after} before", tree_size(&packs));
    repo.recover(&postgres, &[]).assert_digest(&digest);
}

#[test]
fn a_synthetic_backup_keeps_its_ancestor_until_a_drill_confirms_it() {
    let (repo, postgres) = (Repo::new(), newest());
    let server = repo.archiving(&postgres).start();
    let real = repo.backup(&server, &[]);
    let ids = |list: &Value| Value::from_iter(list.as_array().unwrap().iter().map(|it| it["reason"].clone()));
    for n in [1, 2] {
        mark(&server, n);
        server.sql("checkpoint");
        server.archive_now();
        repo.pgreel.run(["merge"]).success();
        assert_eq!(ids(&expire(&repo, &["--keep", "1"])["kept"]), json!(["ancestor", "newest"]));
    }
    assert_healthy(&repo);
    let (mut copy, report) = repo.restore(&postgres, &["--replay", "postgres"]);
    copy.recover();
    assert_eq!((&report["backup"]["id"], marks(&copy).as_str()), (&json!(real), "1,2"));

    repo.pgreel.run(["drill", "--compare", "--bindir", postgres.bindir().to_str().unwrap()]).success();
    assert_eq!(expire(&repo, &["--keep", "1"])["expired"], json!([real]));
    assert_eq!(marks(&repo.recover(&postgres, &["--replay", "postgres"])), "1,2");
    assert_eq!(repo.pgreel.json(["status"])["clusters"][0]["last_drill"]["compared"], true);
}
