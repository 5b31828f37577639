//! What only the old directory has, which `restore --delta` must not destroy unasked.

use std::fs::{self, File};
use std::time::SystemTime;

use pgreel_testkit::{Run, command, copy_tree, newest};

use crate::support::{Repo, files_under, flip, mark, marks};

#[test]
fn the_only_sound_copy_of_a_segment_is_kept_and_mends_the_archive() {
    let repo = Repo::new();
    let mut server = repo.archiving(&newest()).set("wal_keep_size", "100MB").start();
    repo.backup(&server, &[]);
    let [first, second, third] = [1, 2, 3].map(|value| {
        mark(&server, value);
        server.archive_now()
    });
    server.stop();
    let data = server.data_dir().to_str().unwrap().to_owned();
    let restore =
        |args: &[&str]| repo.pgreel.run([&["restore", &data, "--delta", "--archive"], args].concat());
    // Nothing has read the later one, so its damage is unknown.
    [&first, &third].into_iter().for_each(|name| flip(repo.object(name), -30));

    // The first time it is found by reading back, and the second time it is known.
    for _ in 0..2 {
        restore(&[]).code(1).stderr_has(&format!("wal push --repair {data}/pg_wal/{first}"));
    }
    restore(&["--stop-at-gap"]).success().stderr_has("set-aside-");
    let mut kept = files_under(&server.wal_dir());
    kept.retain(|path| path.to_str().unwrap().contains("set-aside-"));
    let is_kept = |name: &String| kept.iter().any(|path| path.ends_with(name));
    assert_eq!([&first, &second, &third].map(is_kept), [true, false, true]);

    repo.pgreel.command().args(["wal", "push", "--repair"]).args(&kept).succeed();
    restore(&[]).success();
    server.recover();
    assert_eq!(marks(&server), "1,2,3");
}

#[test]
fn commits_whose_wal_is_recycled_and_unlogged_rows_do_not_go_without_a_word() {
    let repo = Repo::new();
    let mut server = repo.archiving(&newest()).start();
    repo.backup(&server, &[]);
    repo.pgreel.run(["sync", &repo.path("copy")]).success();
    mark(&server, 1);
    server.sql("create unlogged table cache as select 1 as n");
    let segment = server.archive_now();
    server.sql("checkpoint");
    server.archive_now();
    server.stop();
    assert!(!server.wal_dir().join(segment).exists());

    let restore = ["restore", server.data_dir().to_str().unwrap(), "--delta", "--archive"];
    repo.pgreel.repo(repo.path("copy")).run(restore).code(1).stderr_has("is ahead of the archive");
    let said = "emptied the unlogged tables";
    repo.pgreel.run([&restore[..], &["--dry-run"]].concat()).success().stdout_has(said);
    repo.pgreel.run(restore).success().stdout_has(said);
    assert!(!repo.pgreel.run(restore).success().stdout.contains(said));
    server.recover();
    assert_eq!([marks(&server), server.sql("select count(*) from cache")], ["1", "0"]);
}

#[test]
fn a_server_that_cannot_be_seen_counts_as_running_until_it_is_proven_dead() {
    let repo = Repo::new();
    let mut server = repo.archiving(&newest()).start();
    repo.backup(&server, &[]);
    let (data, copy) = (server.data_dir().to_str().unwrap().to_owned(), repo.path("copy"));
    // As from another container, which may also have shared memory of its own.
    let restore = |directory: &str, namespaces: &[&str]| {
        let mut unshare = command("unshare");
        unshare.args(["--user", "--map-current-user", "--pid", "--fork", "--mount-proc"]).args(namespaces);
        unshare.arg(repo.pgreel.path()).args(["--repo", &repo.path("repo"), "restore", directory, "--delta"]);
        unshare.arg("--dry-run").outcome()
    };
    for namespaces in [&[][..], &["--ipc"]] {
        restore(&data, namespaces).code(1).stderr_has("a server may be running");
    }

    server.kill();
    restore(&data, &[]).success();
    restore(&data, &["--ipc"]).code(1).stderr_has(&format!("remove {data}/postmaster.pid"));
    copy_tree(data.as_ref(), copy.as_ref());
    restore(&copy, &["--ipc"]).success();
    let lock_file = server.data_dir().join("postmaster.pid");
    File::open(&lock_file).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    restore(&data, &["--ipc"]).success();
    // A server that is just starting has not filled it yet.
    fs::write(&lock_file, "").unwrap();
    restore(&data, &[]).code(1).stderr_has("a server may be running");
}
