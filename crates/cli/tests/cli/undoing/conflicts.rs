//! `undo` leaves later work alone.

use pgreel_testkit::{Run, newest};
use serde_json::json;

use super::Site;

#[test]
fn a_row_that_has_changed_since_fails_the_whole_or_is_skipped() {
    let site = Site::new(
        &newest(),
        "create table t (id int primary key, v text, code int unique deferrable, tag text unique);
         insert into t select g, 'a', g, g from generate_series(1, 9) g;
         create table part (id int, v text) partition by list (id);
         create table one partition of part for values in (1); create table rest partition of part default;
         insert into part values (1, 'moved'), (2, 'twin'), (2, 'twin'), (3, 'kept')",
    );
    let xid = site.commit(
        "update t set v = 'bad' where id <= 3; delete from t where id between 4 and 7; update t set id = 80 where id = 8;
         insert into t values (10, 'bad'); update part set id = 5 where id = 1;
         delete from part where ctid = (select min(ctid) from rest) and id = 2",
    );
    site.sql(
        "update t set v = 'later' where id in (1, 80); delete from t where id = 2;
         insert into t values (4, 'later', null, null), (20, 'later', 5, null), (21, 'later', null, 6);
         update part set v = 'later' where id = 5",
    );
    let untouched = (site.rows("t"), site.rows("part"));
    let mut refused = site.undo(&xid, &[]).code(3).stderr_has("in the way of 5 of its rows");
    for named in [
        "(id)=(1) has changed",
        "(id)=(2) has been deleted",
        "(id)=(4) exists again",
        "(id)=(80)",
        "(5,moved)",
    ] {
        refused = refused.stderr_has(named);
    }
    assert_eq!((site.rows("t"), site.rows("part")), untouched);

    let script = site.script(&["undo", "--xid", &xid, "--skip-conflicts"]);
    let skipped = site.load(&script).success().stderr_has("in the way of 7 of the rows");
    skipped.stderr_has("(id)=(5) cannot be put back").stderr_has("Key (tag)=(6) already exists");
    // A row with a new key, or in a new partition, does not come back beside itself.
    let expected = (
        "(1,later,1,1) (20,later,5,) (21,later,,6) (3,a,3,3) (4,later,,) (7,a,7,7) (80,later,8,8) (9,a,9,9)"
            .into(),
        "(2,twin) (2,twin) (3,kept) (5,later)".into(),
    );
    assert_eq!((site.rows("t"), site.rows("part")), expected);
    site.load(&script).success().stderr_has("public.part: 0 changed back, 0 put back, 0 removed");
    assert_eq!((site.rows("t"), site.rows("part")), expected);
}

#[test]
fn no_row_is_left_without_its_parent() {
    let site = Site::new(
        &newest(),
        "create table parent (id int primary key) partition by hash (id);
         create table p0 partition of parent for values with (modulus 2, remainder 0);
         create table p1 partition of parent for values with (modulus 2, remainder 1);
         create table child (id int primary key, parent int references parent on update cascade on delete cascade);
         insert into parent values (1), (2), (3); insert into child values (1, 1), (2, 2), (3, 3), (4, null)",
    );
    let xid = site.commit(
        "delete from child where id in (1, 4); update parent set id = 20 where id = 2; delete from parent where id = 3;
         insert into parent values (5)",
    );
    site.sql("delete from parent where id = 1; insert into child values (8, 20), (9, 5)");
    let refused = site
        .undo(&xid, &[])
        .code(3)
        .stderr_has("child: row (id)=(1) refers to a row of public.parent that is gone");
    refused.stderr_has("parent: row (id)=(5) is still referred to by a row of public.child");
    site.undo(&xid, &["--table", "child"]).code(3).stderr_has("(id)=(3) refers to");

    // The child that followed its parent's new key stays with it.
    site.undo(&xid, &["--skip-conflicts"]).success().stderr_has("child: row (id)=(2) refers to");
    assert_eq!(
        (site.rows("parent"), site.rows("child")),
        ("(20) (3) (5)".into(), "(2,20) (3,3) (4,) (8,20) (9,5)".into())
    );
}

#[test]
fn a_table_may_have_changed_since() {
    let site = Site::new(
        &newest(),
        "create table t (id int primary key, u int unique, v text); insert into t values (1, 1, 'a'), (2, 2, 'b'), (3, 3, 'c')",
    );
    let xid = site
        .commit("update t set u = u + 10; update t set u = 13 - u where id < 3; delete from t where id = 3");
    let script = site.script(&["undo", "--xid", &xid]);
    site.sql("alter table t rename v to w");
    site.load(&script).code(3).stderr_has("no longer has: v text");
    site.sql("alter table t rename w to v; alter table t rename to renamed; create table t (like renamed)");
    site.load(&script).code(3).stderr_has("another table has its name");
    site.sql(
        "drop table t; alter table renamed add later text default 'new'; update renamed set later = id; vacuum full renamed;
         create rule silent as on insert to renamed do instead nothing; alter table renamed enable always rule silent",
    );
    site.load(&script).success();
    assert_eq!(site.rows("renamed"), "(1,1,a,1) (2,2,b,2) (3,3,c,new)");
    assert_eq!(site.sql("select ev_enabled from pg_rewrite where rulename = 'silent'"), "A");
    site.load(&script).code(3).stderr_has("undone already");
    site.sql("drop table renamed");
    site.load(&script).code(3).stderr_has("public.t does not exist any more");
}

#[test]
fn a_change_that_commits_while_undo_waits_is_a_conflict() {
    let site = Site::new(
        &newest(),
        "create table t (id int primary key, v text); insert into t values (1, 'a'), (2, 'a')",
    );
    let script = site.script(&["undo", "--xid", &site.commit("update t set v = 'bad'")]);
    let mut writer = site.server.session();
    writer.sql("begin; update t set v = 'later' where id = 2");
    std::thread::scope(|scope| {
        let undo = scope.spawn(|| site.load(&script));
        site.server.wait_until("exists (select from pg_locks where not granted)");
        writer.sql("commit");
        undo.join().unwrap().code(3).stderr_has("(id)=(2) has changed since");
    });
    assert_eq!(site.rows("t"), "(1,bad) (2,later)");
}

#[test]
fn a_long_prepared_transaction_is_found_whole_or_not_at_all() {
    let site = Site::new(
        &newest(),
        "create table t (id int primary key, v text); insert into t values (1, 'a'), (2, 'a')",
    );
    let mut slow = site.server.session();
    let xid = slow.sql("begin; update t set v = 'bad' where id = 1; select pg_current_xact_id()");
    let first = site.server.archive_now();
    site.sql("select pg_switch_wal(); checkpoint;".repeat(3));
    site.repo.backup(&site.server, &[]);
    slow.sql("update t set v = 'bad' where id = 2; prepare transaction 'p'");
    site.sql("commit prepared 'p'");
    site.server.archive_now();
    let change = |id: &str| json!({"old": {"id": id, "v": "a"}, "new": {"id": id, "v": "bad"}});
    assert_eq!(site.diff(&xid)["tables"][0]["rows"], json!([change("1"), change("2")]));

    std::fs::remove_file(site.repo.object(&first)).unwrap();
    site.pgreel
        .run(["diff", "--xid", &xid])
        .code(1)
        .stderr_has("may have begun before the WAL that is archived");
}

#[test]
fn an_owner_with_one_privilege_can_undo_and_the_tables_functions_find_their_helpers() {
    let site = Site::new(
        &newest(),
        "create role owner login; grant create on schema public to owner; set role owner;
         create function helper(v text) returns text immutable language plpgsql as 'begin return upper(v); end';
         create function loud(v text) returns text immutable language plpgsql as 'begin return helper(v); end';
         create domain word as text check (loud(value) <> '');
         create table t (id int primary key, v word check (loud(v) <> 'X'), w text generated always as (loud(v)) stored);
         insert into t values (1, 'a'), (2, 'b');
         create function format(text, regclass, text) returns text language plpgsql as $$begin raise 'called'; end$$",
    );
    let xid = site.commit("update t set v = 'bad' where id = 1; delete from t where id = 2");
    let script = site.script(&["undo", "--xid", &xid]);
    let as_owner = || site.server.psql("postgres").args(["-U", "owner"]).input(&script).outcome();
    as_owner().code(3).stderr_has("GRANT SET ON PARAMETER");
    site.sql("grant set on parameter session_replication_role to owner");
    as_owner().success();
    site.load(&site.script(&["extract", "--table", "t", "--as", "old", "--xid", &xid, "--exclusive"]))
        .success();
    assert_eq!([site.rows("t"), site.rows("old")], ["(1,a,A) (2,b,B)"; 2]);
}

#[test]
fn an_undo_can_be_undone() {
    let site = Site::new(
        &newest(),
        "create table t (id int primary key, code int unique deferrable); insert into t values (1, 1), (2, 2)",
    );
    site.undo(&site.commit("delete from t where id = 1; update t set code = 1"), &[]).success();
    assert_eq!(site.rows("t"), "(1,1) (2,2)");
    site.server.archive_now();
    let events = site.pgreel.json(["wal", "events", "--table", "t"]);
    site.undo(&events["events"].as_array().unwrap().last().unwrap()["xid"].to_string(), &[]).success();
    assert_eq!(site.rows("t"), "(2,1)");
}

#[test]
fn a_second_run_spares_an_equal_row_of_later_work() {
    let site = Site::new(&pgreel_testkit::newest(), "create table note (line text)");
    let xid = site.commit("insert into note values ('a'); savepoint s; insert into note values ('b')");
    site.commit("insert into note values ('a'), ('b')");
    let script = site.script(&["undo", "--xid", &xid]);
    site.load(&script).success();
    site.load(&script).stderr_has("later work is in the way");
    assert_eq!(site.rows("note"), "(a) (b)");
}

#[test]
fn a_transaction_of_another_branch_is_not_undone() {
    let postgres = pgreel_testkit::newest();
    let site = Site::new(
        &postgres,
        "create table bill (id int primary key, paid bool); insert into bill values (1, false)",
    );
    let xid = site.commit("update bill set paid = true");
    let script = site.script(&["undo", "--xid", &xid]);
    let load = |copy: &pgreel_testkit::Cluster| copy.command("psql").arg("-X").input(&script[..]).outcome();

    let without = site.repo.recover(&postgres, &["--xid", &xid, "--exclusive"]);
    without.sql("update bill set paid = true; create table filler as select generate_series(1, 10000)");
    load(&without).stderr_has("not in the past of this server");
    assert_eq!(without.sql("select paid from bill"), "t");

    let with = site.repo.recover(&postgres, &["--xid", &xid]);
    load(&with).success();
    assert_eq!(with.sql("select paid from bill"), "f");
}
