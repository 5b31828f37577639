//! A drill passes on what is sound, fails on what is not, and records only what it has proven.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Stdio;

use pgreel_repo::backup::{BackupId, Entry, Node, PAGE_SIZE, Page};
use pgreel_testkit::process::{self, Background, Signal};
use pgreel_testkit::{
    Cluster, Outcome, Pgreel, Postgres, Run, file_names, majors, newest, wait_for, wait_until,
};
use serde_json::Value;

use crate::support::{Repo, mark, marks};

impl Repo {
    fn drill_command(&self, pgreel: &Pgreel, bindir: &Path, args: &[&str]) -> std::process::Command {
        fs::create_dir_all(self.path("drills")).unwrap();
        let mut command = pgreel.command();
        command
            .args(["drill", "--json", "--scratch", &self.path("drills"), "--bindir"])
            .arg(bindir)
            .args(args);
        command
    }

    pub fn drill(&self, postgres: &Postgres, args: &[&str]) -> Outcome {
        let outcome = self.drill_command(&self.pgreel, postgres.bindir(), args).outcome();
        assert_eq!(self.left_by_drills(), [""; 0], "a drill cleans up");
        outcome
    }

    fn left_by_drills(&self) -> Vec<String> {
        file_names(self.path("drills").as_ref())
    }

    /// Merges up to a checkpoint that is made now, and returns the new backup.
    pub fn merge(&self, server: &Cluster, args: &[&str]) -> Value {
        server.sql("checkpoint");
        server.archive_now();
        self.pgreel.json([&["merge"], args].concat())["backup"].clone()
    }

    fn merged(&self, server: &Cluster) -> String {
        self.merge(server, &[])["id"].as_str().unwrap().to_owned()
    }

    fn cluster_status(&self) -> Value {
        self.pgreel.json(["status"])["clusters"][0].clone()
    }

    /// The plan of a restore with no options.
    fn default_plan(&self) -> Value {
        self.pgreel.json(["restore", &self.path("plan"), "--dry-run"])
    }

    /// Writes a backup anew with one file changed, made or removed, as a fault in native replay would leave it.
    pub fn plant(&self, id: &str, path: &str, change: impl FnOnce(&mut Vec<u8>)) {
        let (cluster, backup): (_, BackupId) = (self.stored_cluster(), id.parse().unwrap());
        let mut manifest = cluster.manifest(&backup).unwrap();
        let mut content = match manifest.entry(path.as_bytes()).map(|entry| &entry.node) {
            Some(Node::File { size, map }) => {
                pgreel_snapshot::PageReader::new(&cluster).unwrap().file(map, *size).unwrap()
            }
            _ => Vec::new(),
        };
        change(&mut content);
        manifest.entries.retain(|entry| entry.path != path.as_bytes());
        if !content.is_empty() {
            let mut packs = cluster.pack_writer();
            let store =
                |page| Page { hash: cluster.hash_page(page), address: packs.add(page, false).unwrap() };
            let pages: Vec<Page> = content.chunks(PAGE_SIZE).map(store).collect();
            packs.finish().unwrap();
            let node =
                Node::File { size: content.len() as u64, map: cluster.store_map(&pages, None).unwrap().0 };
            manifest.entries.push(Entry { path: path.into(), node });
            manifest.entries.sort_by(|a, b| a.path.cmp(&b.path));
        }
        fs::remove_file(self.root().join(cluster.manifest_key(&backup))).unwrap();
        cluster.publish(&manifest).unwrap();
    }

    /// PostgreSQL's programs, but that `postgres` first runs a script. `$data` is its data directory, if it has one.
    fn programs_with(&self, postgres: &Postgres, script: &str) -> std::path::PathBuf {
        let bindir = self.scratch.path().join("bin");
        fs::create_dir_all(&bindir).unwrap();
        for (program, script) in [("postgres", script), ("pg_amcheck", "")] {
            let real = postgres.bindir().join(program);
            let text = format!(
                "#!/bin/sh\n[ \"$1\" = -D ] && data=$2\n{script}\nexec '{}' \"$@\"\n",
                real.display()
            );
            fs::write(bindir.join(program), text).unwrap();
            fs::set_permissions(bindir.join(program), fs::Permissions::from_mode(0o755)).unwrap();
        }
        bindir
    }
}

const RARE_VALUE: u32 = 0x1234_5678;

/// Changes the row with [`RARE_VALUE`].
fn alter_row(file: &mut [u8]) {
    let at = file.windows(4).position(|window| window == RARE_VALUE.to_le_bytes()).unwrap();
    file[at..][..4].copy_from_slice(&2u32.to_le_bytes());
}

fn is_restorable(status: &Value, id: &str) -> bool {
    let mut backups = status["backups"].as_array().unwrap().iter();
    backups.find(|backup| backup["id"] == id).unwrap()["restorable"] == true
}

#[test]
fn a_wrong_page_refutes_the_backup_that_brought_it_in_and_those_made_from_that() {
    let (repo, postgres) = (Repo::new(), newest());
    let server = repo.archiving(&postgres).checksums(false).set("autovacuum", "off").start();
    mark(&server, 1);
    repo.backup(&server, &[]);
    mark(&server, RARE_VALUE);
    let (sound, faulty) = (repo.merged(&server), repo.merged(&server));
    let path = server.sql("select pg_relation_filepath('mark')");
    repo.plant(&faulty, &path, |file| alter_row(file));
    let heir = repo.merged(&server);
    assert_eq!(marks(&repo.recover(&postgres, &[])), "1,2");
    assert_eq!(marks(&repo.recover(&postgres, &["--replay", "postgres"])), format!("1,{RARE_VALUE}"));

    repo.drill(&postgres, &["--compare"]).code(1).stderr_has(&format!("{path}: page 0 differs"));
    let status = repo.cluster_status();
    assert_eq!([&sound, &faulty, &heir].map(|id| is_restorable(&status, id)), [true, false, false]);
    assert!(status["healthy"] == false && status["last_drill"]["success"] == false, "{status}");
    assert_eq!(marks(&repo.recover(&postgres, &[])), format!("1,{RARE_VALUE}"));
    assert_eq!(repo.merge(&server, &[])["parent"], sound);
}

#[test]
fn a_wrong_counter_or_prepared_transaction_refutes_a_backup() {
    let (repo, postgres) = (Repo::new(), newest());
    let server =
        repo.archiving(&postgres).set("max_prepared_transactions", 3).set("autovacuum", "off").start();
    let real = repo.backup(&server, &[]);
    server.sql("create table done (n int); begin; insert into done values (1); prepare transaction 'open'; checkpoint");
    let folder = server.data_dir().join("pg_twophase");
    let open = format!("pg_twophase/{}", file_names(&folder).remove(0));

    let refutes = |path: &str, change: &dyn Fn(&mut Vec<u8>), message: &str| {
        let id = repo.merged(&server);
        repo.plant(&id, path, change);
        repo.drill(&postgres, &["--compare"]).code(1).stderr_has(message);
        assert_eq!(repo.default_plan()["backup"]["id"], real, "{message}");
    };
    refutes(&open, &Vec::clear, "exists only after PostgreSQL's replay");
    refutes(&open, &|file| file[40] ^= 1, "PostgreSQL did not recover the copy");
    let raise_next_oid = |file: &mut Vec<u8>| {
        let mut control = pgreel_datadir::ControlFile::parse(file).unwrap();
        let mut checkpoint = *control.checkpoint();
        checkpoint.next_oid += 1;
        control.set_restartpoint(&checkpoint, control.checkpoint_lsn(), control.min_recovery_point());
        *file = control.to_bytes();
    };
    refutes("global/pg_control", &raise_next_oid, "NextOID is");

    // A prepared transaction that locks a table does not keep pg_amcheck waiting.
    server.sql("create table locked (n int); begin; lock locked; prepare transaction 'locking'");
    repo.merged(&server);
    assert_eq!(
        repo.drill(&postgres, &["--compare", "--checkpoints", "1"]).success().json()["comparison"]["confirmed"],
        true
    );
}

#[test]
fn a_difference_at_an_early_checkpoint_is_found_and_native_replay_then_stops_before_it() {
    let (repo, postgres) = (Repo::new(), newest());
    let server = repo.archiving(&postgres).checksums(false).set("autovacuum", "off").start();
    mark(&server, 1);
    let real = repo.backup(&server, &[]);
    let mut positions = Vec::new();
    for value in [RARE_VALUE, 3, 4] {
        mark(&server, value);
        positions.push(server.position("checkpoint; select redo_lsn from pg_control_checkpoint()"));
    }
    mark(&server, 5);
    server.archive_now();

    // Only at the second checkpoint does native replay leave a wrong page.
    let path = server.sql("select pg_relation_filepath('mark')");
    let script = format!(
        "case $data in */native/*) grep -qs 'LOCATION: {} ' \"$data/backup_label\" && \
         printf x | dd of=\"$data/{path}\" bs=1 seek=4000 conv=notrunc 2>/dev/null;; esac",
        positions[1]
    );
    let faulty = repo.programs_with(&postgres, &script);
    repo.drill_command(&repo.pgreel, &faulty, &["--compare"])
        .outcome()
        .code(1)
        .stderr_has(&format!("{path}: page 0 differs"));
    let plan = repo.default_plan();
    assert!(plan["backup"]["id"] == real && plan["handover_lsn"] == positions[0], "{plan}");

    let report = repo.drill(&postgres, &["--compare", "--checkpoints", "1"]).success().json();
    assert_eq!(
        report["comparison"]["points"].as_array().unwrap().len(),
        3,
        "the noted one, the last and the end"
    );
    assert_eq!(report["comparison"]["lsn"], report["stop_lsn"]);
    assert_eq!(repo.default_plan()["handover_lsn"], positions[2]);
}

#[test]
fn settings_that_change_in_the_wal_are_restored_and_compare_equal_on_every_major() {
    const ASK: &str = "select string_agg(setting, ',' order by name) from pg_settings where name in \
        ('wal_level', 'wal_log_hints', 'track_commit_timestamp', 'max_connections', 'max_prepared_transactions')";
    for postgres in majors() {
        let repo = Repo::new();
        let mut server = repo.archiving(&postgres).checksums(false).set("autovacuum", "off").start();
        repo.backup(&server, &[]);
        let fill = |server: &Cluster, table: &str| {
            server.sql(format!("create table {table} as select generate_series(1, 3000) n; vacuum {table}"));
        };
        fill(&server, "early");
        for (name, value) in [
            ("wal_level", "logical"),
            ("wal_log_hints", "on"),
            ("track_commit_timestamp", "on"),
            ("max_connections", "41"),
            ("max_prepared_transactions", "2"),
        ] {
            server.set(name, value);
        }
        server.restart();
        fill(&server, "late");
        server.sql("begin; select from late where n = 1 for share; prepare transaction 'p'; select from late where n = 1 for share");
        // After these, replay and the last checkpoint disagree on the oldest database and the oldest commit time.
        server.command("vacuumdb").args(["--all", "--freeze"]).succeed();
        repo.merged(&server);
        mark(&server, 1);
        server.archive_now();

        let copy = repo.recover(&postgres, &[]);
        for question in
            [ASK, "select pg_xact_commit_timestamp(xmin) from mark", "select gid from pg_prepared_xacts"]
        {
            assert_eq!(copy.sql(question), server.sql(question));
        }
        let report = repo.drill(&postgres, &["--compare", "--checkpoints", "1"]).success().json();
        assert!(
            report["comparison"]["confirmed"] == true && report["comparison"]["lsn"] == report["stop_lsn"],
            "{report}"
        );
    }
}

#[test]
fn nothing_that_is_meant_for_applications_fails_a_drill_on_any_major() {
    for postgres in majors() {
        let repo = Repo::new();
        let server = repo.archiving(&postgres).start();
        server.sql("create role app login; create database shop; create database closed");
        server.sql_in(
            "shop",
            "create schema app; set search_path = app;
             create function twice(int) returns int immutable language plpgsql as 'begin return 2 * $1; end';
             create function slot(int) returns int immutable language plpgsql as 'begin return app.twice($1); end';
             create table orders as select generate_series(1, 20000) n; create index on orders (slot(n));
             create or replace function slot(int) returns int immutable language plpgsql as 'begin return twice($1); end';
             create function refuse() returns event_trigger language plpgsql as 'begin raise ''no''; end';",
        );
        let mut limits = vec![
            "statement_timeout = 1",
            "lock_timeout = 1",
            "idle_session_timeout = 1",
            "idle_in_transaction_session_timeout = 1",
            "temp_file_limit = 0",
            "default_transaction_read_only = on",
            "default_transaction_isolation = serializable",
            "session_preload_libraries = absent",
            "role = app",
        ];
        let mut triggers = String::new();
        if postgres.major() >= 17 {
            limits.push("transaction_timeout = 1");
            triggers += "create event trigger door on login execute function app.refuse();";
        }
        server.sql_in(
            "shop",
            triggers + "create event trigger frozen on ddl_command_start execute function app.refuse(); alter event trigger frozen enable always",
        );
        repo.backup(&server, &[]);

        let mut session = server.session();
        for limit in limits {
            session.sql(format!("alter database shop set {limit}; alter role postgres set {limit}"));
        }
        session.sql(
            "alter database shop set search_path = app; alter database shop connection limit 0; \
             alter database closed allow_connections false; alter database template1 allow_connections false; \
             alter role postgres nologin connection limit 0",
        );
        server.wait_until_archived(&session.sql("select pg_walfile_name(pg_switch_wal() - 1)"));

        let sql = "set work_mem = '64kB'; select count(*) = 20000 from (select n from orders order by -n) sorted; \
            select pg_sleep(0.05) is not null";
        repo.drill(&postgres, &["-d", "shop", "--sql", sql]).success();
    }
}

#[test]
fn a_drill_fails_where_native_replay_does() {
    let (repo, postgres) = (Repo::new(), newest());
    let server = repo.archiving(&postgres).set("autovacuum", "off").set("full_page_writes", "off").start();
    mark(&server, RARE_VALUE);
    let real = repo.backup(&server, &[]);
    let path = server.sql("select pg_relation_filepath('mark')");
    mark(&server, 3);
    server.sql("checkpoint");
    server.archive_now();
    repo.plant(&real, &path, |file| alter_row(file));

    repo.drill(&postgres, &[]).code(1).stderr_has("native replay failed");
    assert_eq!(repo.cluster_status()["last_drill"]["success"], false);
}

#[test]
fn a_row_that_its_index_lacks_fails_a_drill_even_in_a_closed_database() {
    let (repo, postgres) = (Repo::new(), newest());
    let server = repo.archiving(&postgres).checksums(false).start();
    server.sql("create database closed");
    let path = server.sql_in(
        "closed",
        format!("create table t (n int primary key); insert into t values ({RARE_VALUE}); select pg_relation_filepath('t')"),
    );
    server.sql("alter database closed allow_connections false");
    let real = repo.backup(&server, &[]);
    repo.plant(&real, &path, |file| alter_row(file));

    repo.drill(&postgres, &[]).code(1).stderr_has("lacks matching index tuple");
    assert_eq!(repo.cluster_status()["healthy"], false);
}

#[test]
fn a_drill_that_could_not_run_records_nothing() {
    let (repo, postgres) = (Repo::new(), newest());
    let server = repo.archiving(&postgres).start();
    repo.backup(&server, &[]);
    mark(&server, 1);
    let synthetic = repo.merged(&server);
    mark(&server, 2);
    let late = server.archive_now();
    mark(&server, 3);
    server.archive_now();
    let unharmed = || {
        let status = repo.cluster_status();
        assert!(
            status["healthy"] == true && status["last_drill"].is_null() && is_restorable(&status, &synthetic),
            "{status}"
        );
    };

    // The archiver has not come to one segment yet.
    let (object, aside) = (repo.object(&late), repo.path("aside"));
    fs::rename(&object, &aside).unwrap();
    repo.drill(&postgres, &["--compare"]).code(1).stderr_has(&late);
    fs::rename(&aside, &object).unwrap();
    unharmed();

    // The repository is gone just while a server recovers from the synthetic backup.
    let (root, real) = (repo.path("repo"), postgres.bindir().join("postgres"));
    let script = format!(
        "case $data in */native/*) mv '{root}' '{aside}'; '{}' \"$@\"; mv '{aside}' '{root}'; exit 1;; esac",
        real.display()
    );
    let bindir = repo.programs_with(&postgres, &script);
    repo.drill_command(&repo.pgreel, &bindir, &["--compare"])
        .outcome()
        .code(1)
        .stderr_has("there is no repository");
    unharmed();

    fs::remove_file(bindir.join("pg_amcheck")).unwrap();
    repo.drill_command(&repo.pgreel, &bindir, &["--compare"])
        .outcome()
        .code(1)
        .stderr_has("there is no pg_amcheck");
    repo.drill(&postgres, &["--timeline", "7"]).code(1).stderr_has("timeline 7");
    unharmed();

    repo.drill(&postgres, &["--sql", "select count(*) = 4 from mark"]).code(1).stderr_has("it gave false");
    let status = repo.cluster_status();
    assert!(status["healthy"] == false && is_restorable(&status, &synthetic), "{status}");
}

#[test]
fn a_drill_of_an_older_backup_hides_no_failure_and_is_not_the_last_drill() {
    let (repo, postgres) = (Repo::new(), newest());
    let server = repo.archiving(&postgres).start();
    let (older, newer) = (repo.backup(&server, &[]), repo.backup(&server, &[]));
    let last = || repo.cluster_status()["last_drill"].take();
    let is_warned_of = || repo.default_plan()["warnings"].to_string().contains("its last drill failed");
    repo.drill(&postgres, &["--backup", &older]).success();
    assert!(last().is_null());

    repo.drill(&postgres, &["--sql", "select false"]).code(1);
    let failure = last();
    repo.drill(&postgres, &["--backup", &older]).success();
    assert!(last() == failure && failure["success"] == false && is_warned_of(), "{failure}");

    repo.drill(&postgres, &["--backup", &newer]).success();
    assert!(last()["success"] == true && !is_warned_of());
}

#[test]
fn merge_and_drill_follow_the_timeline_that_is_named() {
    let (repo, postgres) = (Repo::new(), newest());
    let server = repo.archiving(&postgres).start();
    mark(&server, 1);
    repo.backup(&server, &[]);
    let copy = repo.recover(&postgres, &["--archive"]);
    for (server, value) in [(&copy, 20), (&server, 10)] {
        mark(server, value);
        server.sql("checkpoint");
        server.archive_now();
    }
    for (timeline, sum) in [(1, 11), (2, 21)] {
        let named = ["--timeline", &timeline.to_string()];
        assert_eq!(repo.pgreel.json([&["merge"], &named[..]].concat())["backup"]["timeline"], timeline);
        repo.drill(
            &postgres,
            &[&named[..], &["--sql", &format!("select sum(n) = {sum} from mark")]].concat(),
        )
        .success();
    }
}

/// Starts a drill whose SQL check never ends, and returns it with its server's processes once that check runs.
fn endless_drill(repo: &Repo, postgres: &Postgres) -> (Background, Vec<u32>) {
    let sign = repo.path("checking");
    let sql = format!("copy (select 1) to '{sign}'; select pg_sleep(3600)");
    let mut command = repo.drill_command(&repo.pgreel, postgres.bindir(), &["--sql", &sql]);
    let drill = Background(command.stdout(Stdio::null()).spawn().unwrap());
    wait_until("the check runs", || fs::remove_file(&sign).is_ok());
    let server = process::descendants(drill.0.id());
    assert!(!server.is_empty());
    (drill, server)
}

#[test]
fn a_signal_ends_a_drill_at_once_and_the_next_clears_what_a_killed_one_left() {
    let (repo, postgres) = (Repo::new(), newest());
    repo.backup(&repo.archiving(&postgres).start(), &[]);

    let (mut killed, orphans) = endless_drill(&repo, &postgres);
    let (mut running, server) = endless_drill(&repo, &postgres);
    assert_eq!(repo.left_by_drills().len(), 2, "a drill leaves alone one that runs");
    killed.0.kill().unwrap();
    killed.0.wait().unwrap();

    let ends_on = |Background(drill): &mut Background, server: &[u32], signal| {
        process::signal(drill.id(), signal);
        let status =
            wait_for("the drill ends", std::time::Duration::from_secs(60), || drill.try_wait().unwrap());
        assert!(!status.success() && !server.iter().copied().any(process::is_running));
    };
    ends_on(&mut running, &server, Signal::SIGHUP);
    assert!(repo.left_by_drills().len() == 1 && process::is_running(orphans[0]));

    let (mut next, server) = endless_drill(&repo, &postgres);
    assert!(!orphans.iter().copied().any(process::is_running));
    ends_on(&mut next, &server, Signal::SIGTERM);
    assert_eq!(repo.left_by_drills(), [""; 0]);
    assert!(repo.cluster_status()["last_drill"].is_null());
}
