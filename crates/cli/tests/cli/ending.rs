//! Recovery ends where it was told to: a pause never promotes, and without a target no archived commit is left out.

use std::fs;

use pgreel_testkit::process::Signal;
use pgreel_testkit::{Cluster, Receiver, majors, newest};

use crate::support::{Repo, mark, marks};
use crate::tail::small_server;

const OVERFLOW: &str = "begin; do $$ begin for i in 1..100 loop
    begin insert into mark values (0); exception when raise_exception then end; end loop; end $$;";

fn assert_pauses(copy: &mut Cluster) {
    copy.start();
    copy.wait_until("not pg_is_in_recovery() or pg_get_wal_replay_pause_state() = 'paused'");
    assert_eq!([copy.sql("select pg_is_in_recovery()"), marks(copy)], ["t", "1"]);
}

#[test]
fn a_pause_never_promotes_while_subtransactions_overflow() {
    for postgres in majors() {
        let repo = Repo::new();
        let server = repo.archiving(&postgres).start();
        mark(&server, 1);
        let older = repo.backup(&server, &[]);
        server.sql("checkpoint");
        let mut session = server.session();
        session.sql(OVERFLOW);
        server.sql("checkpoint; select pg_create_restore_point('look')");
        let newer = repo.backup(&server, &[]);
        server.sql("select pg_create_restore_point('later')");
        server.archive_now();

        let (mut copy, report) = repo.restore(&postgres, &["--standby", "--name", "later"]);
        assert!(
            report["backup"]["id"] == *older && report["native_wal_bytes"].as_u64() > Some(0),
            "{report}"
        );
        assert_pauses(&mut copy);
        let refused = ["restore", &repo.path("refused"), "--standby", "--name", "later", "--backup", &newer];
        repo.pgreel.run(refused).code(1).stderr_has("cannot pause");

        // A restart begins at the last checkpoint, from which the server takes no queries.
        let (mut copy, _) = repo.restore(&postgres, &["--name", "look", "--action", "pause"]);
        assert_pauses(&mut copy);
        copy.stop();
        assert!(!copy.try_start() && copy.log().contains("though it was to pause"));
        assert!(
            copy.data_dir().join("recovery.signal").exists() && !copy.log().contains("selected new timeline")
        );
        let auto = copy.data_dir().join("postgresql.auto.conf");
        fs::write(&auto, fs::read_to_string(&auto).unwrap().replace("'pause'", "'promote'")).unwrap();
        copy.recover();
        assert_eq!(marks(&copy), "1");
    }
}

#[test]
fn segments_and_a_failover_that_come_after_the_restore_are_recovered() {
    let (repo, postgres) = (Repo::new(), newest());
    let mut primary = repo.archiving(&postgres).start();
    let standby = primary.standby();
    mark(&primary, 1);
    repo.backup(&primary, &[]);
    let (mut copy, _) = repo.restore(&postgres, &[]);
    let (mut pinned, _) = repo.restore(&postgres, &["--timeline", "1"]);

    mark(&primary, 2);
    primary.archive_now();
    standby.catch_up_with(&primary);
    primary.stop();
    standby.promote();
    mark(&standby, 3);
    standby.archive_now();
    copy.recover();
    pinned.recover();
    assert_eq!([marks(&copy), marks(&pinned)], ["1,2,3", "1,2"]);
}

#[test]
fn a_tail_that_is_streamed_after_the_restore_is_recovered() {
    let (repo, server) = (Repo::new(), small_server().start());
    let mut receiver = Receiver::attach(&repo.pgreel, &server);
    repo.backup(&server, &[]);
    mark(&server, 1);
    receiver.catch_up_with(&server);
    let [mut longer, mut further, mut by_hand] = [(); 3].map(|()| repo.restore(&newest(), &[]).0);

    mark(&server, 2);
    receiver.catch_up_with(&server);
    longer.recover();
    server.switch_wal();
    mark(&server, 3);
    receiver.catch_up_with(&server);
    receiver.stop(Signal::SIGTERM);
    further.recover();
    // A segment that was saved from the dead server goes further than the tail.
    mark(&server, 4);
    let name = crate::tail::name_of_current_segment(&server);
    fs::copy(server.wal_dir().join(&name), by_hand.wal_dir().join(&name)).unwrap();
    by_hand.recover();
    assert_eq!([&longer, &further, &by_hand].map(marks), ["1,2", "1,2,3", "1,2,3,4"]);
}

#[test]
fn a_stray_timeline_that_appears_after_the_restore_is_not_followed() {
    let (repo, postgres) = (Repo::new(), newest());
    let original = repo.archiving(&postgres).start();
    mark(&original, 1);
    repo.backup(&original, &[]);
    let (mut copy, _) = repo.restore(&postgres, &[]);
    let (mut standby, _) = repo.restore(&postgres, &["--standby"]);
    let stray = repo.recover(&postgres, &["--archive"]);
    mark(&stray, 100);
    stray.archive_now();
    original.sql("select pg_sleep(2)");
    mark(&original, 2);
    original.archive_now();

    assert!(copy.try_recover().is_none() && copy.log().contains("pgreel timeline abandon"));
    standby.start();
    standby.wait_until("(select count(*) = 2 from mark)");
    repo.pgreel.run(["timeline", "abandon", "2"]).success();
    copy.recover();
    assert_eq!([&copy, &standby].map(marks), ["1,2", "1,2"]);
    assert!(copy.log().contains("selected new timeline ID: 3"), "the stray's number is taken");
}

#[test]
fn a_standby_at_the_fork_does_not_follow_an_abandoned_timeline() {
    let (repo, postgres) = (Repo::new(), newest());
    let mut original = repo.archiving(&postgres).start();
    mark(&original, 1);
    repo.backup(&original, &[]);
    original.stop();
    let stray = repo.recover(&postgres, &["--archive"]);
    mark(&stray, 100);
    stray.archive_now();
    repo.pgreel.run(["timeline", "abandon", "2"]).success();

    let (mut standby, _) = repo.restore(&postgres, &["--standby", "--set", "archive_mode=off"]);
    standby.start();
    standby.wait_for_log("new timeline 2 is not a child");
    standby.promote();
    assert!(marks(&standby) == "1" && standby.log().contains("selected new timeline ID: 3"));
}

#[test]
fn later_wal_never_leads_into_a_tablespace_of_the_original() {
    let (repo, postgres) = (Repo::new(), newest());
    let server = repo.archiving(&postgres).start();
    repo.backup(&server, &[]);
    let (mut copy, _) = repo.restore(&postgres, &[]);
    fs::create_dir(repo.path("space")).unwrap();
    server.sql(format!("create tablespace late location '{}'", repo.path("space")));
    server
        .sql("create table t tablespace late as select 1 n; create table dropped tablespace late as table t");
    server.archive_now();

    assert!(copy.try_recover().is_none() && copy.log().contains("which another cluster uses"));
    assert_eq!(fs::read_dir(copy.data_dir().join("pg_tblspc")).unwrap().count(), 0);
}
