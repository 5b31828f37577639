//! The manual's settings for Patroni, under Patroni itself.

use std::fs;

use pgreel_testkit::patroni::{Etcd, Node};
use pgreel_testkit::{Pgreel, Postgres, newest_with, wait_until};

use crate::support::{Repo, mark};

const PAGE: &str = include_str!("../../../../docs/patroni.md");
const SHOWN_TIME: &str = "2026-03-14 09:30:00+01";
const MARKS: &str = "(select string_agg(n::text, ',' order by n) from mark)";

/// The page's settings for every node, and those for a bootstrap.
fn manual() -> [&'static str; 2] {
    let blocks = PAGE.split("```yaml\n").skip(1).filter_map(|rest| rest.split("```").next());
    blocks.collect::<Vec<_>>().try_into().unwrap()
}

/// What all the hosts have alike.
struct Site {
    etcd: Etcd,
    postgres: Postgres,
    repo: Repo,
}

impl Site {
    fn new() -> Option<Site> {
        let postgres = newest_with("pg_rewind")?;
        let (etcd, repo) = (Etcd::start(), Repo::new());
        repo.pgreel.run(["module", "install", &repo.path("module")]).success();
        fs::create_dir_all(repo.path("pgreel")).unwrap();
        fs::write(
            repo.path("pgreel/pgreel.toml"),
            format!("repo = '{}'\nif_primary = true", repo.path("repo")),
        )
        .unwrap();
        Some(Site { etcd, postgres, repo })
    }

    fn start(&self, scope: &str, name: &str, bootstrap: Option<&str>) -> Node {
        let module = format!(
            "postgresql: {{parameters: {{dynamic_library_path: '{}:$libdir'}}}}",
            self.repo.path("module")
        );
        let settings: Vec<&str> = [&module, manual()[0]].into_iter().chain(bootstrap).collect();
        let mut node = self.etcd.node(&self.postgres, scope, name, &settings);
        node.set_env(
            "PATH",
            format!("{}:/usr/bin:/bin", self.repo.pgreel.path().parent().unwrap().display()),
        );
        node.set_env("XDG_CONFIG_HOME", self.repo.path(""));
        node.start();
        node
    }

    fn pgreel_on(&self, node: &Node) -> Pgreel {
        self.repo.pgreel.envs(node.client_env())
    }

    #[track_caller]
    fn assert_protected(&self, primary: &Node) {
        self.pgreel_on(primary).run(["check"]).success();
        self.repo.pgreel.run(["status", "--check"]).success();
    }
}

#[track_caller]
fn wait_until_leader(node: &mut Node) {
    let seen = node.log().len();
    wait_until(&format!("{} leads", node.name), || {
        assert!(!node.has_exited(), "Patroni has exited");
        node.log()[seen..].contains("the leader with the lock")
    });
    node.wait_until("not pg_is_in_recovery()");
}

#[track_caller]
fn wait_until_streaming(replica: &Node, marks: &str) {
    replica.wait_until(&format!(
        "(select status = 'streaming' from pg_stat_wal_receiver) and {MARKS} = '{marks}'"
    ));
}

fn times_built_by_pgreel(node: &Node) -> usize {
    node.log().matches("replica has been created using pgreel").count()
}

/// A primary with a backup and the row 1, and a replica that was built from the repository.
fn set_up(site: &Site) -> (Node, Node) {
    let mut one = site.start("shop", "one", None);
    wait_until_leader(&mut one);
    one.sql("create table mark as select 1 n");
    site.pgreel_on(&one).run(["check"]).success();
    site.pgreel_on(&one).run(["backup"]).success();

    let two = site.start("shop", "two", None);
    wait_until_streaming(&two, "1");
    assert_eq!(times_built_by_pgreel(&two), 1);
    assert_eq!(site.pgreel_on(&two).json(["backup"])["skipped"], true);
    (one, two)
}

/// Adds the rows 2 to 7. The primary dies before the last, with its archiver three segments behind. Returns a time
/// just after row 4.
fn fail_over(site: &Site, old: &mut Node, new: &mut Node) -> String {
    old.sql("insert into mark values (2)");
    old.sql(&format!(
        "alter system set pgreel.repo = '{}'; select pg_reload_conf()",
        site.repo.path("nowhere")
    ));
    old.wait_until("current_setting('pgreel.repo') <> ''");
    old.sql("insert into mark values (3); select pg_switch_wal(); insert into mark values (4); select pg_switch_wal()");
    let time = old.sql("select clock_timestamp()");
    old.sql("insert into mark values (5); select pg_switch_wal(); insert into mark values (6)");
    wait_until_streaming(new, "1,2,3,4,5,6");
    old.crash();
    site.etcd.end_lease_of(old);
    wait_until_leader(new);
    new.sql("insert into mark values (7)");
    site.assert_protected(new);
    assert!(new.log().contains("archived what the old primary had not"));
    time
}

#[test]
fn the_manuals_cluster_builds_a_replica_and_fails_over_without_a_gap() {
    let Some(site) = Site::new() else { return };
    let (mut one, mut two) = set_up(&site);
    fail_over(&site, &mut one, &mut two);
}

#[test]
#[ignore = "`cargo xtask patroni` runs it"]
fn the_manuals_cluster_goes_through_switchover_failover_rewind_reinit_and_back_in_time() {
    let Some(site) = Site::new() else { return };
    let (mut one, mut two) = set_up(&site);

    // Patroni refuses a candidate until that has said how far it is.
    wait_until("the switchover is done", || {
        one.ctl("switchover", &["--candidate", "two", "--force"]).contains("Successfully switched over")
    });
    wait_until_leader(&mut two);
    wait_until_streaming(&one, "1");
    site.assert_protected(&two);

    let time = fail_over(&site, &mut two, &mut one);
    two.start();
    wait_until_streaming(&two, "1,2,3,4,5,6,7");
    assert!(two.log().contains("pg_rewind exit code=0"));

    two.ctl("reinit", &["two", "--force"]);
    wait_until("the replica is built anew", || times_built_by_pgreel(&two) == 2);
    one.sql("insert into mark values (8)");
    wait_until_streaming(&two, "1,2,3,4,5,6,7,8");
    site.assert_protected(&one);
    drop((two, one));

    // The time lies in the WAL that only the new primary had.
    let mut three = site.start("shop-again", "three", Some(&manual()[1].replace(SHOWN_TIME, &time)));
    wait_until_leader(&mut three);
    three.sql("insert into mark values (9)");
    site.assert_protected(&three);
    let four = site.start("shop-again", "four", None);
    wait_until_streaming(&four, "1,2,3,4,9");
    assert_eq!(times_built_by_pgreel(&four), 1);
}

#[test]
#[ignore = "`cargo xtask patroni` runs it"]
fn a_bootstrap_that_is_spelled_otherwise_reaches_its_target_or_fails() {
    let Some(site) = Site::new() else { return };
    let mut original = site.repo.archiving(&site.postgres).start();
    site.repo.backup(&original, &[]);
    mark(&original, 1);
    let time = original.sql("select clock_timestamp()");
    for n in [2, 3] {
        mark(&original, n);
        original.sql("checkpoint");
    }
    original.archive_now();
    original.stop();

    let restore = format!("pgreel restore {}", pgreel_testkit::patroni::DATA_DIR);
    let target = format!("--time \"{time}\"");
    let fetch = "restore_command: pgreel wal fetch %f %p";
    let own_target = format!(
        "recovery_conf: {{{fetch}, recovery_target_time: '{time}', recovery_target_action: promote}}"
    );
    let start = |name: &str, flags: &str, more: &str| {
        let method = format!("{{command: '{restore} {flags}', {more}}}");
        site.start(name, name, Some(&format!("bootstrap: {{method: pgreel, pgreel: {method}}}")))
    };

    let by_postgres = format!("{target} --replay postgres");
    let failing = [
        (start("params", &target, "keep_existing_recovery_conf: true"), "put `no_params: true`"),
        (start("unkept", &by_postgres, "no_params: true"), "could not locate required checkpoint record"),
        (
            start("late", "", &format!("no_params: true, {own_target}")),
            "recovery_target_time was set after the restore",
        ),
        (
            start("lost", &by_postgres, &format!("no_params: true, recovery_conf: {{{fetch}}}")),
            "has been removed",
        ),
    ];
    for (mut node, reason) in failing {
        wait_until(&format!("{} gives up", node.name), || node.has_exited());
        assert!(
            node.log().contains(reason) && node.log().contains("Failed to bootstrap cluster"),
            "{}",
            node.name
        );
    }

    // Without --archive they are inert, so they can run side by side.
    let working = [
        start("key", "", &format!("no_params: true, time: '{time}'")),
        start("kept", &by_postgres, "no_params: true, keep_existing_recovery_conf: true"),
        start("own", "--replay postgres", &format!("no_params: true, {own_target}")),
    ];
    for mut node in working {
        wait_until_leader(&mut node);
        assert_eq!(node.sql(&format!("select {MARKS}")), "1", "{}", node.name);
        site.pgreel_on(&node).run(["check"]).code(1).stderr_has("is an inert copy");
    }
}
