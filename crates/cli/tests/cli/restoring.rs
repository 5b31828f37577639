//! What a restore may write to, and what the copy may do once it runs.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use pgreel_testkit::{Cluster, Shutdown, newest};

use crate::support::{Repo, files_under, flip, mark, marks};

fn contents(directory: &str) -> BTreeMap<PathBuf, Vec<u8>> {
    files_under(Path::new(directory))
        .into_iter()
        .map(|path| (path.clone(), fs::read(path).unwrap()))
        .collect()
}

#[test]
fn a_copy_never_touches_the_tablespaces_of_the_original() {
    let (repo, postgres) = (Repo::new(), newest());
    let mut server = repo.archiving(&postgres).start();
    let create = |name: &str| {
        fs::create_dir_all(repo.path(&format!("original/{name}"))).unwrap();
        server.sql(format!("create tablespace {name} location '{}'", repo.path(&format!("original/{name}"))));
        server.sql(format!("create table in_{name} tablespace {name} as select generate_series(1, 3000) n"));
    };
    create("early");
    repo.backup(&server, &[]);
    server.sql("update in_early set n = -n where n < 100");
    repo.backup(&server, &[]);
    create("late");
    server.sql("checkpoint; update in_late set n = 0 where n < 100");
    let digest = server.digest();
    server.stop();
    let before = contents(&repo.path("original"));

    let map = |name: &str| {
        format!(
            "--tablespace-map={}={}",
            repo.path(&format!("original/{name}")),
            repo.path(&format!("moved/{name}"))
        )
    };
    let (early, late, copy) = (map("early"), map("late"), repo.path("copy"));
    repo.pgreel.run(["restore", &copy]).code(1).stderr_has("original/early is in use");
    repo.pgreel.run(["restore", &copy, &early]).code(1).stderr_has("original/late is in use");
    repo.pgreel
        .run(["restore", &copy, &early, &late, &map("typo")])
        .code(1)
        .stderr_has("no tablespace of this restore");
    repo.pgreel
        .run(["restore", &copy, &early, &late, "--replay", "postgres"])
        .code(1)
        .stderr_has("cannot be moved");
    let linked = repo.path("linked");
    pgreel_testkit::Run::succeed(pgreel_testkit::command("cp").arg("-a").arg(server.data_dir()).arg(&linked));
    repo.pgreel.run(["restore", &linked, "--delta"]).code(1).stderr_has("uses too");
    let settings = repo.path("linked/pg_xact/pgreel.toml");
    fs::write(&settings, "").unwrap();
    let inside = ["restore", &linked, "--delta", &early, &late, "--config", &settings];
    repo.pgreel.run(inside).code(1).stderr_has("would remove");
    assert!(!fs::exists(&copy).unwrap() && !fs::exists(repo.path("moved")).unwrap());

    let mut copy = repo.recover(&postgres, &[&early, &late]);
    copy.assert_digest(&digest);
    copy.sql("delete from in_early; delete from in_late; checkpoint");
    copy.restart();
    assert_eq!(
        copy.sql("select count(*) from pg_tablespace where pg_tablespace_location(oid) like '%/moved/%'"),
        "2"
    );
    assert!(contents(&repo.path("original")) == before);
    repo.pgreel
        .run(["restore", &repo.path("second"), &early, &late])
        .code(1)
        .stderr_has("moved/early is in use");
}

#[test]
fn a_copy_starts_without_the_configuration_and_ties_of_the_original() {
    let repo = Repo::new();
    let mut server =
        repo.archiving(&newest()).set("max_connections", 120).set("max_prepared_transactions", 3).start();
    fs::write(repo.path("outside.conf"), format!("data_directory = '{}'\n", server.data_dir().display()))
        .unwrap();
    server.set("include", repo.path("outside.conf"));
    server.set("external_pid_file", repo.path("original.pid"));
    server.sql("alter system set synchronous_standby_names = 'absent'");
    server.sql("alter system set recovery_target_name = 'of an earlier recovery'");
    server.sql("set client_min_messages = error; create subscription s connection 'host=/nowhere' publication p with (connect = false)");
    mark(&server, 1);
    repo.backup(&server, &[]);

    let (mut copy, report) = repo.restore(server.postgres(), &["--immediate"]);
    for change in [
        "external_pid_file",
        "data_directory",
        "recovery_target_name",
        "synchronous_standby_names",
        "archiving off",
    ] {
        assert!(report["changes"].to_string().contains(change), "{change}: {report}");
    }
    assert!(report["changes"].to_string().contains("subscriptions off"), "{report}");
    copy.recover();
    mark(&copy, 2);
    assert_eq!(copy.sql("show data_directory"), copy.data_dir().to_str().unwrap());
    assert!(!fs::exists(repo.path("original.pid")).unwrap());

    // As in a backup of a Debian cluster whose files under /etc could not be read.
    server.sql("alter system reset all");
    server.stop();
    for name in ["postgresql.conf", "pg_hba.conf", "pg_ident.conf"] {
        fs::rename(server.data_dir().join(name), repo.path(name)).unwrap();
    }
    for (setting, name) in
        [("config_file", "postgresql.conf"), ("hba_file", "pg_hba.conf"), ("ident_file", "pg_ident.conf")]
    {
        server.override_setting(setting, repo.path(name));
    }
    server.start();
    for name in ["postgresql.conf", "pg_hba.conf", "pg_ident.conf"] {
        fs::remove_file(repo.path(name)).unwrap();
    }
    repo.backup(&server, &[]);
    let (mut copy, report) = repo.restore(server.postgres(), &[]);
    assert!(report["changes"].to_string().contains("raised max_connections to 120"), "{report}");
    copy.recover();
    copy.assert_clean_log(&[]);
    assert_eq!(copy.sql("select count(*) from pg_file_settings where name ~ '^(recovery_|restore_)'"), "0");

    let (replacement, _) = repo.restore(server.postgres(), &["--archive"]);
    let mut shown = server.postgres().command("postgres");
    assert_eq!(
        pgreel_testkit::Run::succeed(
            shown.arg("-D").arg(replacement.data_dir()).args(["-C", "archive_mode"])
        )
        .trim(),
        "on"
    );
}

#[test]
fn a_delta_restore_keeps_the_only_copy_of_recent_wal() {
    let (repo, postgres) = (Repo::new(), newest());
    let mut server = repo.archiving(&postgres).start();
    server
        .sql("create table still as select generate_series(1, 20000) n; create table rotten as table still");
    server.sql("vacuum freeze");
    let [still, rotten] = ["still", "rotten"]
        .map(|table| server.data_dir().join(server.sql(format!("select pg_relation_filepath('{table}')"))));
    mark(&server, 1);
    repo.backup(&server, &[]);
    let digest = server.digest();
    server.sql("create table stranger (n int)");
    mark(&server, 2);
    let data = server.data_dir().to_str().unwrap().to_owned();
    repo.pgreel.run(["restore", &data, "--delta"]).code(1).stderr_has("a server is running");
    server.shut_down(Shutdown::Immediate);
    repo.pgreel.run(["restore", &data]).code(1).stderr_has("is not empty");
    repo.pgreel.run(["restore", &repo.path("module"), "--delta"]).code(1).stderr_has("not a data directory");

    flip(&rotten, 20_000);
    let written = || fs::metadata(&still).unwrap().modified().unwrap();
    let before = written();
    repo.pgreel.run(["restore", &data, "--delta"]).success().stderr_has("pg_wal/set-aside-");
    assert_eq!(written(), before, "an equal file is not written");
    let set_aside = files_under(&server.wal_dir());
    // Again, over a directory that has a label already.
    repo.pgreel.run(["restore", &data, "--delta"]).success();
    assert_eq!(
        fs::read_to_string(server.data_dir().join("backup_label")).unwrap().matches("START WAL").count(),
        1
    );
    server.recover();
    server.assert_same_data(&digest);
    server.stop();

    repo.push(&set_aside.iter().map(|path| path.to_str().unwrap()).collect::<Vec<_>>()).success();
    assert_eq!(marks(&repo.recover(&postgres, &["--timeline", "1"])), "1,2");
}

#[test]
fn a_restore_that_fails_leaves_a_directory_that_cannot_start_and_can_be_resumed() {
    let (repo, postgres) = (Repo::new(), newest());
    let server = repo.archiving(&postgres).start();
    repo.backup(&server, &[]);
    mark(&server, 1);
    let segment = repo.object(&server.archive_now());
    server.sql("checkpoint");
    server.archive_now();

    flip(&segment, -30);
    repo.pgreel.run(["restore", &repo.path("copy")]).code(1).stderr_has("is damaged");
    let mut copy = Cluster::builder(&postgres).open(repo.path("copy"));
    assert!(copy.data_dir().join("PG_VERSION").exists() && !copy.try_start());
    let (mut stopped, report) = repo.restore(&postgres, &["--stop-at-gap"]);
    assert!(
        report["target"]["kind"] == "lsn" && report["warnings"].to_string().contains("cannot be read"),
        "{report}"
    );
    stopped.recover();
    assert_eq!(stopped.sql("select to_regclass('mark') is null"), "t");
    flip(&segment, -30);
    repo.pgreel.run(["restore", &repo.path("copy"), "--delta"]).success();
    copy.recover();
    assert_eq!(marks(&copy), "1");
}
