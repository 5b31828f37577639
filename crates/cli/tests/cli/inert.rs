//! A copy does nothing in the original's name until it is said to replace it.

use std::fs;

use pgreel_testkit::{Cluster, Run, newest};

use crate::support::{Repo, files_under, mark, marks};

const LAUNCHERS: &str =
    "select count(*) from pg_stat_activity where backend_type like 'logical replication%'";

fn has_archived_a_promotion(repo: &Repo) -> bool {
    files_under(&repo.root()).iter().any(|path| path.ends_with("00000002.history"))
}

#[test]
fn a_copy_takes_no_subscribed_rows_until_it_is_activated() {
    let (repo, postgres) = (Repo::new(), newest());
    let publisher = Cluster::builder(&postgres).set("wal_level", "logical").start();
    mark(&publisher, 1);
    publisher.sql("create publication everything for table mark");
    let mut original = repo.archiving(&postgres).start();
    original.sql("alter system set max_logical_replication_workers = 3");
    repo.backup(&original, &[]);
    let conninfo = publisher.conninfo().replace('\'', "''");
    original.sql(format!(
        "set client_min_messages = error; create table mark (n int); create subscription feed connection '{conninfo}' publication everything"
    ));
    original.wait_until("(select srsubstate = 'r' from pg_subscription_rel)");
    original.stop();

    let (mut copy, report) = repo.restore(&postgres, &[]);
    assert_eq!(report["inert"], true);
    mark(&publisher, 2);
    copy.recover();
    assert_eq!(
        [copy.sql("show max_logical_replication_workers"), copy.sql(LAUNCHERS), marks(&copy)],
        ["0", "0", "1"]
    );

    // This rewrites the file, without its comments.
    copy.sql("alter system set work_mem = '7MB'");
    let data = copy.data_dir().to_str().unwrap().to_owned();
    repo.pgreel.run(["restore", &data, "--activate"]).success().stdout_has("archive_mode");
    repo.pgreel.run(["restore", &data, "--activate"]).code(1).stderr_has("is not an inert copy");
    copy.restart();
    copy.wait_until("(select count(*) = 2 from mark)");
    let shown = ["archive_mode", "max_logical_replication_workers", "work_mem"]
        .map(|name| copy.sql(format!("show {name}")));
    assert_eq!(shown, ["on", "3", "7MB"]);
}

#[test]
fn no_background_worker_runs_in_a_copy_and_a_paused_one_stays_inert_when_promoted() {
    let (repo, postgres) = (Repo::new(), newest());
    let builder = repo.archiving(&postgres).set("archive_mode", "ALWAYS");
    let mut original =
        builder.set("shared_preload_libraries", "pg_stat_statements, \"$libdir/pg_prewarm\"").start();
    repo.backup(&original, &[]);
    mark(&original, 1);
    original.sql("select pg_create_restore_point('look')");
    original.stop();
    // The worker of pg_prewarm stands for any library's. It writes this file when it ends.
    let has_worked = |server: &Cluster| server.data_dir().join("autoprewarm.blocks").exists();
    assert!(has_worked(&original));

    let (mut promoted, _) = repo.restore(&postgres, &[]);
    let (mut paused, _) = repo.restore(&postgres, &["--standby", "--name", "look"]);
    for copy in [&promoted, &paused] {
        let _ = fs::remove_file(copy.data_dir().join("autoprewarm.blocks"));
    }
    promoted.recover();
    assert!(promoted.sql("show shared_preload_libraries").contains("pg_prewarm"));
    paused.start();
    paused.wait_until("pg_get_wal_replay_pause_state() = 'paused'");
    paused.promote();
    assert_eq!(paused.sql("show shared_preload_libraries"), "pg_stat_statements");
    for copy in [&mut promoted, &mut paused] {
        assert_eq!([copy.sql("show archive_mode"), copy.sql(LAUNCHERS), marks(copy)], ["off", "0", "1"]);
        copy.stop();
        assert!(!has_worked(copy));
    }
    assert!(!has_archived_a_promotion(&repo));

    // A standby that follows may have to take over, and so may an inert copy that is restored again.
    let (follower, _) = repo.restore(&postgres, &["--standby"]);
    repo.pgreel.run(["restore", promoted.data_dir().to_str().unwrap(), "--delta", "--archive"]).success();
    for server in [&follower, &promoted] {
        let show =
            |name| postgres.command("postgres").arg("-D").arg(server.data_dir()).args(["-C", name]).succeed();
        let shown = ["archive_mode", "max_worker_processes", "max_logical_replication_workers"].map(show);
        assert_eq!(shown.each_ref().map(|value| value.trim()), ["always", "8", "4"]);
    }
}

#[test]
fn settings_are_read_in_any_spelling_and_can_be_given() {
    let (repo, postgres) = (Repo::new(), newest());
    let builder = repo.archiving(&postgres).set("hot_standby", "f").set("max_connections", "050");
    let mut original = builder.set("max_locks_per_transaction", "0x100").start();
    repo.backup(&original, &[]);
    mark(&original, 1);
    // In octal the backup's 050 is below this, and in decimal above.
    original.set("max_connections", 45);
    original.restart();
    let xid = mark(&original, 2);
    original.archive_now();

    let name = "it's a \\ copy # 1";
    let given = ["--set", &format!("cluster_name={name}"), "--set", "Work-Mem = '9MB'"];
    let (mut copy, report) =
        repo.restore(&postgres, &[&["--xid", &xid, "--action", "pause"], &given[..]].concat());
    assert!(!report["changes"].to_string().contains("max_locks"), "{report}");
    copy.start();
    copy.wait_until("pg_get_wal_replay_pause_state() = 'paused'");
    let shown = ["cluster_name", "work_mem", "max_connections"].map(|name| copy.sql(format!("show {name}")));
    assert_eq!(shown, [name, "9MB", "45"]);

    for (setting, code, reason) in [
        ("archive_mode=on", 1, "--archive"),
        ("max_connections=10", 1, "lower max_connections"),
        ("hot_standby=n", 1, "cannot pause"),
        ("data_directory=/tmp", 1, "cannot give"),
        ("port", 2, "NAME=VALUE"),
        ("a b=1", 2, "not the name"),
    ] {
        let args = ["restore", &repo.path("refused"), "--xid", &xid, "--action", "pause", "--set", setting];
        repo.pgreel.run(args).code(code).stderr_has(reason);
    }
    assert!(!fs::exists(repo.path("refused")).unwrap());
}

#[test]
fn a_copy_is_not_activated_beside_its_original_or_on_a_timeline_that_is_taken() {
    let (repo, postgres) = (Repo::new(), newest());
    let mut original = repo.archiving(&postgres).start();
    repo.pgreel.server(&original).run(["setup", "--no-module", "--replace"]).success();
    original.reload();
    repo.backup(&original, &[]);
    let copy = repo.recover(&postgres, &[]);
    let activate = ["restore", copy.data_dir().to_str().unwrap(), "--activate"];
    repo.pgreel.run(activate).code(1).stderr_has("The original runs in");
    repo.pgreel
        .run(["restore", &repo.fresh_directory(), "--archive", "--dry-run"])
        .success()
        .stderr_has("still runs");

    original.stop();
    let replacement = repo.recover(&postgres, &["--archive"]);
    mark(&replacement, 1);
    replacement.archive_now();
    repo.pgreel.run(activate).code(1).stderr_has("another server has archived timeline 2");
}
