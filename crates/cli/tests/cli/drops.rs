//! Targets before a drop, which takes effect before it commits.

use pgreel_testkit::process::{self, Signal};
use pgreel_testkit::{Postgres, test_each_major};

use crate::support::{Repo, mark, marks};

test_each_major!(a_drop_that_is_left_out_has_no_effect);

fn a_drop_that_is_left_out_has_no_effect(postgres: &Postgres) {
    let repo = Repo::new();
    let server = repo.archiving(postgres).set("autovacuum", "off").start();
    server.sql("create database shop");
    server.sql_in("shop", "create table orders as select 7 as n");
    std::fs::create_dir(repo.path("space")).unwrap();
    server.sql(format!("create tablespace far location '{}'", repo.path("space")));
    repo.backup(&server, &[]);
    mark(&server, 1);
    let before = server.sql("select clock_timestamp()");

    // The drop waits for its checkpoint, while others commit and the WAL moves on to other segments.
    let checkpointer =
        server.sql("select pid from pg_stat_activity where backend_type = 'checkpointer'").parse().unwrap();
    process::signal(checkpointer, Signal::SIGSTOP);
    let (xid, during) = std::thread::scope(|scope| {
        scope.spawn(|| server.sql("drop database shop"));
        server.wait_until("exists (select from pg_stat_activity where wait_event = 'CheckpointStart')");
        let xid = server.sql("select backend_xid from pg_stat_activity where wait_event = 'CheckpointStart'");
        for value in [2, 3] {
            mark(&server, value);
            server.switch_wal();
        }
        let during = server.sql("select clock_timestamp()");
        mark(&server, 4);
        process::signal(checkpointer, Signal::SIGCONT);
        (xid, during)
    });
    let of_tablespace = (mark(&server, 5).parse::<u64>().unwrap() + 1).to_string();
    server.sql("drop tablespace far");
    server.archive_now();

    let map = |name: &str| format!("--tablespace-map={}={}", repo.path("space"), repo.path(name));
    for (name, target) in [("time", &["--time", &before][..]), ("xid", &["--xid", &xid, "--exclusive"])] {
        let copy = repo.recover(postgres, &[target, &[&map(name)]].concat());
        assert_eq!([copy.sql_in("shop", "table orders"), marks(&copy)], ["7", "1"], "{name}");
    }
    let copy = repo.recover(postgres, &["--xid", &of_tablespace, "--exclusive", &map("kept")]);
    copy.sql("create table placed (n int) tablespace far");
    assert_eq!(marks(&copy), "1,2,3,4,5");

    let restore = |args: &[&str]| {
        repo.pgreel.run([&["restore", &repo.fresh_directory(), &map("unused")], args].concat())
    };
    assert_eq!(restore(&["--time", &before, "--dry-run"]).success().stderr, "");
    restore(&["--time", &during, "--dry-run"]).success().stderr_has(&format!("--xid {xid} --exclusive"));
    restore(&["--time", &during, "--database", "shop", "--bindir", postgres.bindir().to_str().unwrap()])
        .code(1)
        .stderr_has("there is no database \"shop\"");
}
