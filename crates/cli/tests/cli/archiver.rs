//! Archiving by a real server, through the module and through `archive_command`.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use pgreel_testkit::process::{self, Signal};
use pgreel_testkit::{Cluster, file_names, is_segment_name, newest, newest_with, wait_for, wait_until};

use crate::support::{Repo, files_under, mark, marks};

/// Every segment that the server takes for archived is in the repository, with the bytes that the server has.
fn assert_acknowledged_files_are_stored(repo: &Repo, server: &Cluster) -> usize {
    let done = file_names(&server.wal_dir().join("archive_status"));
    let done: Vec<&str> = done
        .iter()
        .filter_map(|name| name.strip_suffix(".done"))
        .filter(|name| is_segment_name(name))
        .collect();
    let paths: Vec<String> =
        done.iter().map(|name| server.wal_dir().join(name).display().to_string()).collect();
    let report = repo.push(&paths).success().json();
    assert!(
        report["files"].as_array().unwrap().iter().all(|file| file["outcome"] == "already_stored"),
        "{report}"
    );
    done.len()
}

#[test]
fn killing_the_worker_or_the_server_loses_nothing() {
    let repo = Repo::new();
    let mut server = repo.archiving(&newest()).set("wal_keep_size", "1GB").start();
    repo.backup(&server, &[]);
    let objects = || files_under(&repo.root()).len();
    for round in 0..9 {
        mark(&server, round);
        // The backlog builds up while the worker stands still, so that the kill finds it with many files under way.
        let worker = wait_for("a worker runs", std::time::Duration::from_secs(60), || {
            server.processes_named("pgreel").pop()
        });
        process::signal(worker, Signal::SIGSTOP);
        server.sql("select pg_logical_emit_message(true, 'x', repeat(md5(g::text), 300)) from generate_series(1, 1200) g");
        let before = objects();
        process::signal(worker, Signal::SIGCONT);
        while objects() <= before + round as usize % 5 {
            std::thread::yield_now();
        }
        if round % 3 == 2 {
            server.kill();
            assert_acknowledged_files_are_stored(&repo, &server);
            server.start();
        } else {
            process::signal(worker, Signal::SIGKILL);
        }
        server.archive_now();
    }
    assert!(assert_acknowledged_files_are_stored(&repo, &server) > 90);
    assert_eq!(marks(&repo.recover(server.postgres(), &[])), "0,1,2,3,4,5,6,7,8");
}

#[test]
fn a_missing_or_full_repository_neither_hurts_the_server_nor_blocks_its_shutdown() {
    let repo = Repo::new();
    // A limit on the size of files makes writes fail halfway, as a full disk does.
    let (wrapper, full) = (repo.path("limited"), repo.path("full"));
    let script = format!(
        "#!/bin/sh\ntrap '' XFSZ\n[ -e {full} ] && ulimit -f 1\nexec {} \"$@\"\n",
        repo.pgreel.path().display()
    );
    fs::write(&wrapper, script).unwrap();
    fs::set_permissions(&wrapper, fs::Permissions::from_mode(0o755)).unwrap();
    let mut server =
        repo.archiving(&newest()).set("pgreel.executable", &wrapper).set("wal_keep_size", "1GB").start();
    server.archive_now();

    fs::rename(repo.root(), repo.path("unmounted")).unwrap();
    fs::create_dir(repo.root()).unwrap();
    mark(&server, 1);
    let waiting = server.switch_wal();
    server.wait_for_log("there is no repository at");
    fs::write(&full, "").unwrap();
    server.stop();
    assert_eq!(file_names(&repo.root()), [""; 0], "nothing is written under the mount point");
    fs::rename(repo.path("unmounted"), repo.root()).unwrap();

    // An index is small enough to be stored, and waits for its segment.
    let is_index = |path: &&std::path::PathBuf| path.extension().is_some_and(|ending| ending == "index");
    let objects = || files_under(&repo.root()).iter().filter(|path| !is_index(path)).count();
    let stored = objects();
    server.start();
    server.wait_for_log("File too large");
    assert!(server.ready_files().contains(&waiting));
    wait_until("no partial file is left", || objects() == stored);

    // No restart: the archiver and a new worker catch up by themselves.
    fs::remove_file(&full).unwrap();
    server.processes_named("pgreel").into_iter().for_each(|worker| process::signal(worker, Signal::SIGKILL));
    mark(&server, 2);
    server.archive_now();
    assert_acknowledged_files_are_stored(&repo, &server);
    server.assert_clean_log(&["pgreel", "archiving write-ahead log file"]);
}

#[test]
fn a_second_cluster_is_refused_until_setup_registers_it() {
    let (repo, postgres) = (Repo::new(), newest());
    let first = repo.archiving(&postgres).start();
    mark(&first, 1);
    repo.backup(&first, &[]);

    let mut second = Cluster::builder(&postgres)
        .own_system_id()
        .set("archive_mode", "on")
        .set("archive_command", "false")
        .start();
    let pgreel = repo.pgreel.server(&second);
    mark(&second, 2);
    let segment = second.wal_dir().join(second.switch_wal());
    let history = second.wal_dir().join("00000002.history");
    fs::write(&history, "1\t0/3000000\tno recovery target specified\n").unwrap();
    for file in [&segment, &history] {
        repo.push(&[file.to_str().unwrap()]).code(1).stderr_has("is not registered");
    }
    fs::remove_file(history).unwrap();
    pgreel.run(["backup"]).code(1).stderr_has("is not registered");

    pgreel.run(["setup"]).code(1).stderr_has("--replace");
    assert_eq!(second.sql("show archive_command"), "false");
    let setup = pgreel.json(["setup", "--replace", "--no-module"]);
    assert_eq!((&setup["module"], &setup["restart_needed"]), (&false.into(), &false.into()));
    second.restart();
    pgreel.run(["check"]).success();
    repo.backup(&second, &[]);

    repo.pgreel.run(["restore", &repo.path("guessed")]).code(1).stderr_has("2 live clusters");
    assert_eq!(marks(&repo.recover(&postgres, &["-d", &second.conninfo()])), "2");
    assert_eq!(marks(&repo.recover(&postgres, &["--cluster", &first.system_id().to_string()])), "1");
    Repo::new().pgreel.server(&second).run(["check"]).code(1).stderr_has("but not to");
}

#[test]
fn segments_of_other_sizes_cross_the_rollover_of_their_names() {
    let Some(postgres) = newest_with("pg_resetwal") else { return };
    for (megabytes, first, rolled) in [
        (64, "00000001000000000000003D", "000000010000000100000000"),
        (1, "000000010000000000000FFD", "000000010000000100000000"),
    ] {
        let repo = Repo::new();
        let mut server = repo.archiving(&postgres).segment_size_mb(megabytes).create();
        assert!(
            postgres
                .command("pg_resetwal")
                .args(["-l", first])
                .arg(server.data_dir())
                .output()
                .unwrap()
                .status
                .success()
        );
        server.start();
        repo.backup(&server, &[]);
        mark(&server, 1);
        server.switch_wal();
        // This fills more than a frame of a large segment, and more than a small segment.
        server.sql("select pg_logical_emit_message(true, 'x', repeat('y', 17000000))");
        mark(&server, 2);
        assert!(server.archive_now().as_str() >= rolled);
        assert_eq!(repo.pgreel.json(["status"])["clusters"][0]["healthy"], true);
        repo.pgreel.run(["verify"]).success();
        assert_eq!(marks(&repo.recover(&postgres, &[])), "1,2");

        repo.backup(&server, &[]);
        assert!(repo.pgreel.json(["expire", "--keep", "1"])["removed_segments"].as_u64() > Some(1));
        let folders = repo.object("cluster").with_file_name("wal");
        assert_eq!(pgreel_testkit::file_names(&folders), [&rolled[..16]]);
        repo.pgreel.run(["verify"]).success();
        assert_eq!(marks(&repo.recover(&postgres, &[])), "1,2");
    }
}
