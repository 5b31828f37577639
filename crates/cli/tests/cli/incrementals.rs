//! Backups of files that shrink, vanish or change behind an unchanged size and time.

use std::fs::{self, File};
use std::time::{Duration, Instant};

use pgreel_testkit::process::{Background, Signal, signal};
use pgreel_testkit::{Cluster, newest, wait_until};

use crate::support::{Repo, files_under, flip};

const FORKS: &str = "select pg_relation_size('t'), pg_relation_size('t', 'vm'), pg_relation_size('t', 'fsm')";

#[test]
fn a_table_that_shrank_and_grew_again_is_restored_with_the_lengths_it_had() {
    let (repo, postgres) = (Repo::new(), newest());
    let server = repo.archiving(&postgres).set("autovacuum", "off").start();
    let mut states = Vec::new();
    for change in [
        "create table t with (fillfactor = 10) as select generate_series(1, 20000) n",
        "delete from t where n > 3000",
        "insert into t select -generate_series(1, 9000)",
    ] {
        server.sql(format!("{change}; vacuum t"));
        states.push((repo.backup(&server, &[]), server.sql(FORKS), server.digest()));
    }
    assert!(states[0].1 != states[1].1 && states[1].1 != states[2].1);
    for (id, lengths, digest) in states {
        let copy = repo.recover(&postgres, &["--backup", &id, "--immediate"]);
        assert_eq!(copy.sql(FORKS), lengths);
        copy.assert_same_data(&digest);
    }
}

/// Starts a slow backup that reads the files itself, and stops the process once it has finished one. It reads the
/// largest first.
fn paused_backup(repo: &Repo, server: &Cluster) -> Background {
    let mut command = repo.pgreel.server(server).command();
    command.args(["backup", "--jobs", "1", "--max-rate", "8MB", "--pgdata"]).arg(server.data_dir());
    let running = Background(command.spawn().unwrap());
    let draft = repo.object("cluster").with_file_name("draft");
    wait_until("the backup has a draft", || draft.exists());
    signal(running.0.id(), Signal::SIGSTOP);
    running
}

#[test]
fn files_may_shrink_and_vanish_while_they_are_read_directly() {
    let (repo, postgres) = (Repo::new(), newest());
    let server = repo.archiving(&postgres).set("autovacuum", "off").start();
    for (name, rows) in [("first", 30000), ("truncated", 8000), ("dropped", 7000), ("shrunk", 6000)] {
        server.sql(format!(
            "create table {name} with (fillfactor = 10) as select generate_series(1, {rows}) n"
        ));
    }
    server.archive_now();
    let mut running = paused_backup(&repo, &server);
    server.sql(
        "truncate truncated; drop table dropped; delete from shrunk where n > 50; vacuum shrunk; checkpoint",
    );
    let mut digests = vec![server.digest()];
    signal(running.0.id(), Signal::SIGCONT);
    assert!(running.0.wait().unwrap().success());

    for args in [&["--pgdata", server.data_dir().to_str().unwrap()][..], &[]] {
        server.sql("insert into truncated values (1); insert into shrunk select generate_series(1, 500)");
        repo.backup(&server, args);
        digests.push(server.digest());
    }
    let status = repo.pgreel.json(["status"]);
    for (index, digest) in digests.iter().enumerate() {
        let id = status["clusters"][0]["backups"][index]["id"].as_str().unwrap();
        repo.recover(&postgres, &["--backup", id, "--immediate"]).assert_digest(digest);
    }
    repo.pgreel.run(["verify"]).success();
}

#[test]
fn a_resumed_backup_reuses_by_content_alone() {
    let (repo, postgres) = (Repo::new(), newest());
    let mut server = repo.archiving(&postgres).set("autovacuum", "off").start();
    server.sql("create table t with (fillfactor = 90) as select g, sha512(g::text::bytea) h from generate_series(1, 50000) g");
    server.sql("vacuum freeze t");
    server.archive_now();
    let file = server.data_dir().join(server.sql("select pg_relation_filepath('t')"));

    // It stores every file, and is killed while it waits for WAL that goes elsewhere.
    server.set("pgreel.repo", repo.path("nowhere"));
    server.restart();
    let packs = repo.object("cluster").with_file_name("packs");
    let mut command = repo.pgreel.server(&server).command();
    let mut killed =
        Background(command.arg("backup").stderr(File::create(repo.path("log")).unwrap()).spawn().unwrap());
    wait_until("it waits for WAL", || fs::read_to_string(repo.path("log")).unwrap().contains("waiting for"));
    killed.0.kill().unwrap();
    drop(killed);
    let stored: u64 = files_under(&packs).iter().map(|path| path.metadata().unwrap().len()).sum();
    assert_eq!(repo.pgreel.json(["expire", "--keep", "1"])["removed_packs"], 0);

    let before = file.metadata().unwrap();
    server.sql("update t set g = -g where g % 2000 = 0; checkpoint");
    File::options().write(true).open(&file).unwrap().set_modified(before.modified().unwrap()).unwrap();
    assert_eq!(file.metadata().unwrap().len(), before.len());
    server.set("pgreel.repo", repo.path("repo"));
    server.reload();
    let resumed =
        repo.pgreel.server(&server).json(["backup", "--pgdata", server.data_dir().to_str().unwrap()]);
    assert!(resumed["stored_bytes"].as_u64().unwrap() < stored / 4, "{stored} {resumed}");
    repo.recover(&postgres, &["--immediate"]).assert_same_data(&server.digest());
}

#[test]
fn a_backup_keeps_to_its_rate_and_names_a_corrupt_page() {
    let repo = Repo::new();
    let mut server = repo.archiving(&newest()).checksums(true).start();
    server.sql("create table t as select generate_series(1, 1000) n");
    let path = server.sql("select pg_relation_filepath('t')");
    server.stop();
    flip(server.data_dir().join(&path), 2 * 8192 + 5000);
    server.start();

    let (pgreel, began) = (repo.pgreel.server(&server), Instant::now());
    let data = server.data_dir().to_str().unwrap();
    let taken = pgreel.run(["backup", "--json", "--pgdata", data, "--max-rate", "12MB"]).success();
    let info = taken.stderr_has(&format!("block 2 of {path} has a wrong checksum")).json();
    assert!(
        began.elapsed() >= Duration::from_secs_f64(info["bytes"].as_f64().unwrap() / f64::from(12 << 20))
    );
    assert_eq!(info["corrupt_pages"], 1);
    repo.pgreel.run(["status"]).success().stdout_has("CORRUPT PAGES");
    pgreel.run(["backup", "--pgdata", &repo.path("repo")]).code(1).stderr_has("is not a data directory");
}
