//! `backup` on servers as people really run them.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use pgreel_testkit::process::{Background, Signal, signal};
use pgreel_testkit::{Cluster, majors, newest};

use crate::support::{Repo, files_under, mark, marks};

/// The arguments of a streamed and of a direct backup.
fn sources(server: &Cluster) -> [Vec<&str>; 2] {
    [vec![], vec!["--pgdata", server.data_dir().to_str().unwrap()]]
}

fn write(path: impl AsRef<Path>, content: &str) {
    fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

/// Moves something out of the data directory, and leaves a link to it.
fn move_out(repo: &Repo, server: &Cluster, path: &str) {
    let outside = repo.path(&path.replace('/', "-"));
    fs::rename(server.data_dir().join(path), &outside).unwrap();
    symlink(outside, server.data_dir().join(path)).unwrap();
}

#[test]
fn what_belongs_to_one_run_or_is_excluded_is_left_out() {
    let (repo, postgres) = (Repo::new(), newest());
    let server = repo.archiving(&postgres).start();
    let left_out = [
        "log/a.log",
        "current_logfiles",
        "core.123",
        ".s.PGSQL.1.lock",
        "lost+found/#1",
        "dumps/a/b",
        "old.bak",
    ];
    let kept = ["notes/old.bak", "dumps.txt", "core.conf", "patroni.dynamic.json"];
    left_out.iter().chain(&kept).for_each(|path| write(server.data_dir().join(path), "x"));
    for source in sources(&server) {
        let id =
            repo.backup(&server, &[&source[..], &["--exclude", "./dumps/", "--exclude", "*.bak"]].concat());
        let (copy, _) = repo.restore(&postgres, &["--backup", &id]);
        let is_there = |path: &&str| copy.data_dir().join(path).exists();
        assert_eq!(left_out.into_iter().chain(kept).filter(is_there).collect::<Vec<_>>(), kept, "{source:?}");
    }
    for pattern in ["base/1", "*", "pg_*", "global/*.map", "/var/log", "../x", "[", "", "**/*_fsm"] {
        repo.pgreel
            .server(&server)
            .run(["backup", "--exclude", pattern])
            .code(1)
            .stderr_has("cannot exclude");
    }
}

#[test]
fn a_file_that_cannot_be_read_is_named_with_the_way_out() {
    let (repo, postgres) = (Repo::new(), newest());
    let server = repo.archiving(&postgres).start();
    let ([_, direct], pgreel) = (sources(&server), repo.pgreel.server(&server));
    let lost = server.data_dir().join("lost+found");
    fs::create_dir(&lost).unwrap();
    fs::set_permissions(&lost, Permissions::from_mode(0o000)).unwrap();
    pgreel.run(["backup"]).code(1).stderr_has("lost+found").stderr_has("--pgdata");
    repo.backup(&server, &direct);
    pgreel.run(["backup", "--pgdata", lost.to_str().unwrap()]).code(1).stderr_has("as the server's user");
    fs::remove_dir(lost).unwrap();

    write(server.data_dir().join("roots.bak"), "x");
    fs::set_permissions(server.data_dir().join("roots.bak"), Permissions::from_mode(0o000)).unwrap();
    pgreel.run(["backup"]).code(1).stderr_has("roots.bak").stderr_has("--pgdata");
    pgreel.run([&["backup"], &direct[..]].concat()).code(1).stderr_has("roots.bak").stderr_has("--exclude");
    repo.backup(&server, &[&direct[..], &["--exclude", "roots.bak"]].concat());
}

#[test]
fn linked_settings_are_kept_and_a_linked_private_key_is_not() {
    let (repo, postgres) = (Repo::new(), newest());
    let server = repo.archiving(&postgres).start();
    write(server.data_dir().join("server.crt"), "-----BEGIN CERTIFICATE-----\n");
    write(server.data_dir().join("tls.pem"), "-----BEGIN EC PRIVATE KEY-----\n");
    write(server.data_dir().join("conf.d/memory.conf"), "work_mem = 7MB\n");
    write(server.data_dir().join("conf.d/large.dump"), "not a setting");
    for path in ["pg_hba.conf", "server.crt", "tls.pem", "conf.d"] {
        move_out(&repo, &server, path);
    }
    symlink("/nowhere", server.data_dir().join("dangling")).unwrap();
    symlink(".", server.data_dir().join("circle")).unwrap();
    for source in sources(&server) {
        let id = repo.backup(&server, &source);
        let (copy, _) = repo.restore(&postgres, &["--backup", &id]);
        for path in ["pg_hba.conf", "server.crt", "conf.d/memory.conf"] {
            let [original, restored] = [&server, &copy].map(|it| fs::read(it.data_dir().join(path)).ok());
            assert_eq!(original, restored, "{source:?} {path}");
        }
        assert!(["tls.pem", "conf.d/large.dump"].iter().all(|path| !copy.data_dir().join(path).exists()));
    }
}

#[test]
fn data_behind_a_link_is_never_left_out() {
    let (repo, postgres) = (Repo::new(), newest());
    let mut server = repo.archiving(&postgres).start();
    mark(&server, 1);
    let table = server.sql("select pg_relation_filepath('mark')");
    for path in [table.as_str(), "base/1", "pg_xact"] {
        server.stop();
        move_out(&repo, &server, path);
        server.start();
        repo.pgreel.server(&server).run(["backup"]).code(1).stderr_has(path).stderr_has("--pgdata");
    }
    repo.backup(&server, &sources(&server)[1]);
    let copy = repo.recover(&postgres, &[]);
    assert_eq!((marks(&copy), copy.sql_in("template1", "select 1")), ("1".into(), "1".into()));
}

#[test]
fn a_tablespace_inside_the_data_directory_is_stored_once() {
    let (repo, postgres) = (Repo::new(), newest());
    let server = repo.archiving(&postgres).start();
    let place = server.data_dir().join("space");
    fs::create_dir(&place).unwrap();
    server.sql(format!(
        "set client_min_messages = error; create tablespace near location '{}'",
        place.display()
    ));
    server.sql("create table t tablespace near as select 7 n");
    for (index, source) in sources(&server).iter().enumerate() {
        let (id, moved) = (repo.backup(&server, source), repo.path(&format!("moved{index}")));
        let map = format!("{}={moved}", place.display());
        let copy = repo.recover(&postgres, &["--backup", &id, "--tablespace-map", &map]);
        assert_eq!(copy.sql("table t"), "7");
        assert_eq!(files_under(&copy.data_dir().join("space")).len(), 0, "{source:?}");
    }
}

#[test]
fn no_time_limit_for_applications_ends_a_backup() {
    for postgres in majors() {
        let repo = Repo::new();
        let server = repo.archiving(&postgres).start();
        let mut limits = vec![
            "statement_timeout",
            "lock_timeout",
            "idle_session_timeout",
            "idle_in_transaction_session_timeout",
        ];
        limits.extend((postgres.major() >= 17).then_some("transaction_timeout"));
        // The checkpoint that a backup begins with then takes longer than the limits allow.
        let checkpointer = server
            .sql("select pid from pg_stat_activity where backend_type = 'checkpointer'")
            .parse()
            .unwrap();
        let mut session = server.session();
        for limit in &limits {
            session.sql(format!("set {limit} = 0"));
            session.sql(format!("alter system set {limit} = '200ms'"));
            session.sql(format!("alter role postgres set {limit} = '200ms'"));
        }
        session.sql("select pg_reload_conf()");
        for source in sources(&server) {
            signal(checkpointer, Signal::SIGSTOP);
            let mut backup = repo.pgreel.server(&server).command();
            let mut backup =
                Background(backup.args(["backup", "--max-rate", "50MB"]).args(&source).spawn().unwrap());
            session.sql("select pg_sleep(0.8)");
            signal(checkpointer, Signal::SIGCONT);
            assert!(backup.0.wait().unwrap().success(), "{source:?}");
        }
    }
}

#[test]
fn with_if_primary_a_standby_is_passed_over() {
    let (repo, postgres) = (Repo::new(), newest());
    let primary = repo.archiving(&postgres).start();
    let standby = primary.standby();
    for source in sources(&standby) {
        let skipped = repo.pgreel.server(&standby).json([&["backup", "--if-primary"], &source[..]].concat());
        assert_eq!(skipped["skipped"], true);
    }
    repo.pgreel.run(["restore", &repo.path("refused")]).code(1);
    for source in sources(&primary) {
        repo.backup(&primary, &[&["--if-primary"], &source[..]].concat());
    }
}

#[test]
fn a_standby_is_backed_up_while_its_primary_is_idle() {
    for postgres in majors() {
        let repo = Repo::new();
        let primary = repo.archiving(&postgres).set("autovacuum", "off").set("wal_keep_size", "64MB").start();
        let standby = primary.standby();
        for index in 0..2 {
            mark(&primary, index);
            primary.sql("checkpoint");
            let switched = primary.archive_now();
            // The record of running transactions, for which archive_timeout finishes no segment. Before 16 it can
            // only be waited for.
            if postgres.major() >= 16 {
                primary.sql("select pg_log_standby_snapshot()");
            }
            primary.wait_until(&format!("pg_walfile_name(pg_current_wal_flush_lsn()) > '{switched}'"));
            standby.catch_up_with(&primary);
            repo.backup(
                &standby,
                &[&sources(&standby)[index as usize][..], &["--wal-timeout", "5s"]].concat(),
            );
            let expected = marks(&primary);
            assert_eq!(marks(&repo.recover(&postgres, &["--immediate"])), expected);
            assert_eq!(marks(&repo.recover(&postgres, &[])), expected);
        }
        // A change to a page is another matter.
        primary.sql("checkpoint");
        primary.archive_now();
        mark(&primary, 2);
        standby.catch_up_with(&primary);
        let refused = repo.pgreel.server(&standby).run(["backup", "--wal-timeout", "1s"]);
        refused.code(1).stderr_has("archive_timeout");
    }
}

#[test]
fn a_backup_fails_before_it_has_copied_much_when_nothing_archives() {
    let (repo, postgres) = (Repo::new(), newest());
    let server = Cluster::builder(&postgres).segment_size_mb(1).set("archive_mode", "on").start();
    // At this rate the copying would outlast any test.
    let backup = |source: &[&str]| {
        mark(&server, 1);
        let slow = ["backup", "--max-rate", "20kB", "--wal-timeout", "1s"];
        repo.pgreel.server(&server).run([&slow[..], source].concat()).code(1)
    };
    for source in sources(&server) {
        backup(&source).stderr_has("neither archive_command nor archive_library");
    }
    for command in ["false", "true"] {
        server.set("archive_command", command);
        server.reload();
        for source in sources(&server) {
            backup(&source).stderr_has("was not archived within 1 s");
        }
    }
}
