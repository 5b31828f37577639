//! What an operator in a hurry gets wrong.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use pgreel_testkit::{Cluster, Run, newest};
use serde_json::json;

use super::Site;

#[test]
fn an_id_that_is_no_committed_change_is_explained() {
    let site = Site::new(
        &newest(),
        "create schema a; create schema b; create table a.t (n int); create table b.t (n int); create table quiet ()",
    );
    let aborted = site.sql("begin; insert into a.t values (0); select pg_current_xact_id(); rollback");
    let xid = site.commit("insert into a.t values (1); savepoint s; insert into b.t values (2)");
    let idle = site.commit("update a.t set n = n");
    let refused = |args: &[&str]| {
        let outcome = site.pgreel.run([&["undo", "--xid"], args].concat()).code(1);
        assert_eq!(outcome.stdout, "");
        outcome
    };
    refused(&[&aborted]).stderr_has("was rolled back");
    refused(&[&site.sql("select xmin from b.t")]).stderr_has(&format!("subtransaction of transaction {xid}"));
    refused(&["999999"]).stderr_has("is not in the WAL").stderr_has("pg_switch_wal()");
    refused(&[&idle]).stderr_has("nothing to undo");
    refused(&[&xid, "--table", "t"]).stderr_has("could mean a.t, b.t");
    refused(&[&xid, "--table", "quiet"]).stderr_has("It changed a.t, b.t");
    site.pgreel.run(["undo", "--xid", &xid, "--json"]).code(1).stdout_has("has no JSON");
    for args in [["undo", "--xid", &xid], ["extract", "--table", "a.t"]] {
        let terminal = std::fs::File::options().read(true).write(true).open("/dev/ptmx").unwrap();
        let output = site.pgreel.command().args(args).stdout(terminal).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains("add `| psql"), "{output:?}");
    }
    site.undo(&xid, &["--table", "B.T"]).success();
    assert_eq!((site.rows("a.t"), site.rows("b.t")), ("(1)".into(), String::new()));
}

#[test]
fn what_is_not_a_change_to_rows_is_said_and_refused() {
    let site = Site::new(
        &newest(),
        "create table emptied (id serial primary key, v text); insert into emptied (v) values ('a');
         create table widened as select 1 n; create table indexed as select 1 n; select lo_from_bytea(7000, 'x')",
    );
    let xid = site.commit(
        "truncate emptied; alter table widened add m int; update widened set n = 2; create index on indexed (n);
         update indexed set n = 2; create table made (id int primary key, v text); create role someone; select lo_put(7000, 0, 'y');
         create temporary table passing (id serial primary key, v text default 'a' check (v <> ''))",
    );
    let diff = site.diff(&xid);
    let table = |kind: &str, name: &str| json!({"kind": kind, "schema": "public", "name": name});
    let catalog = |name: &str| json!({"kind": "catalog_changed", "catalog": name});
    let expected = json!([
        table("table_replaced", "emptied"),
        table("table_replaced", "widened"),
        table("table_created", "made"),
        table("table_altered", "indexed"),
        catalog("pg_authid"),
        catalog("pg_largeobject"),
    ]);
    assert_eq!((&diff["other_changes"], diff["tables"].as_array().unwrap().len()), (&expected, 1));

    let refused = site.pgreel.run(["undo", "--xid", &xid]).code(1).stderr_has("It created public.made.");
    let refused = refused.stderr_has("--table public.indexed` puts back the rows");
    assert_eq!(refused.stderr_has("`pgreel extract --table public.emptied --database postgres").stdout, "");
    site.pgreel
        .run(["undo", "--xid", &xid, "--table", "widened"])
        .code(1)
        .stderr_has("extract --table public.widened");
    site.undo(&xid, &["--table", "indexed"]).success();
    assert_eq!(site.rows("indexed"), "(1)");
    site.shell(&site.advice("extract", &[])).success();
    assert_eq!(site.rows(&format!("emptied_before_{xid}")), "(1,a)");
}

#[test]
fn a_script_that_is_cut_off_or_misdirected_changes_nothing() {
    let postgres = newest();
    let site = Site::new(&postgres, "create table t (n int); insert into t values (1), (1), (2), (3)");
    let xid = site.commit("delete from t where n > 1; insert into t values (1)");
    let undo = site.script(&["undo", "--xid", &xid]);
    let extract = site.script(&["extract", "--table", "t", "--as", "old", "--xid", &xid, "--exclusive"]);
    site.sql("create database other");
    site.server.sql_in("other", "create table t (n int); insert into t values (1), (1), (1)");
    let stranger = Cluster::builder(&postgres).own_system_id().start();
    stranger.psql("postgres").input(&undo).outcome().code(3).stderr_has("connected to another");
    for script in [&undo, &extract] {
        let elsewhere = site.server.psql("other").input(script).outcome().code(3);
        elsewhere.stderr_has("database \"postgres\", and psql is connected to \"other\"");
        let find =
            |text: &str| script.windows(text.len()).rposition(|window| window == text.as_bytes()).unwrap();
        // With -1, psql itself commits whatever it has read.
        for end in (find("\ncopy ")..find("\ndelete from pgreel_unfinished")).step_by(13) {
            site.server.command("psql").arg("-X1f-").input(&script[..end]).outcome();
        }
        site.load(&script[..find("commit;")]);
        assert_eq!(site.sql("select count(*), sum(n), to_regclass('old') from t"), "3|3|");
        site.server.command("psql").arg("-X1f-").input(script).outcome().success();
        site.load(script).code(3);
        if script == &undo {
            assert_eq!(site.rows("t"), "(1) (1) (2) (3)");
            site.sql("truncate t; insert into t values (1), (1), (1)");
        }
    }
    assert_eq!(site.rows("old"), "(1) (1) (2) (3)");
}

#[test]
fn names_and_values_stay_text_in_any_encoding() {
    const TABLE: &str = "\"sch'é\\ma\".\"ta\"\"b\nle; $$ :USER %s\"";
    let mut site = Site::new(&newest(), "select");
    // Neither encoding has a counterpart in UTF-8 for the byte 0x81.
    for (database, encoding) in [("a=b 'é'", "WIN1252"), ("-bytes", "SQL_ASCII")] {
        site.server.sql(format!(
            "create database \"{database}\" encoding '{encoding}' locale 'C' template template0"
        ));
        site.database = database.into();
        site.sql(format!(
            "create schema \"sch'é\\ma\"; create table {TABLE} (\"c\\é\n%I\" text primary key, \"n\" text, side serial);
             create index on {TABLE} (n); insert into {TABLE} values (E'\\\\.\\n\\\\! é', convert_from('\\x81', '{encoding}')),
             ('''; drop table x; --', E'\\\\N\\x1b[2J')"
        ));
        let contents = format!("select md5(string_agg(t::text, '' order by side)) from {TABLE} t");
        let before = site.sql(&contents);
        let xid = site.commit(&format!("update {TABLE} set n = 'ü'"));
        let diff = site.diff(&xid);
        assert_eq!(
            (&diff["database"], &diff["tables"][0]["schema"]),
            (&json!(database), &json!("sch'é\\ma"))
        );
        assert_eq!(
            diff["tables"][0]["rows"][0]["new"],
            json!({"c\\é\n%I": "\\.\n\\! é", "n": "ü", "side": "1"})
        );
        site.pgreel.run(["diff", "--xid", &xid]).success().stdout_has(r#"n: "\\N\u{1b}[2J" -> ü"#);
        let advice = |kind: &str| {
            let events = site.pgreel.json(["wal", "events", "--min-rows", "1"]);
            events["events"].as_array().unwrap().last().unwrap()[kind].as_str().unwrap().to_owned()
        };
        site.shell(&advice("undo")).success();
        assert_eq!(site.sql(&contents), before);

        site.commit("drop schema \"sch'é\\ma\" cascade");
        site.shell(&advice("extract")).success();
        assert_eq!(site.sql(&contents), before);
        let database = format!("--database={database}");
        site.load(&site.script(&[
            "extract",
            "--table",
            TABLE,
            &database,
            "--xid",
            &xid,
            "--as",
            "public.\"É'\"",
        ]))
        .success();
        assert_eq!(site.sql("select string_agg(n, '') from \"É'\""), "üü");
    }
}

#[test]
fn a_large_transaction_is_shown_in_brief_and_undone_whole() {
    let site = Site::new(
        &newest(),
        "create table t (id int primary key, v text); insert into t select g, repeat('x', 90) || g from generate_series(1, 12000) g",
    );
    let contents = "select count(*), sum(hashtext(t::text)) from t";
    let before = site.sql(contents);
    let xid = site.commit("update t set v = v || '!' where id > 1000; delete from t where id <= 1000");
    let text = site
        .pgreel
        .run(["diff", "--xid", &xid])
        .success()
        .stdout_has("public.t: 11000 rows updated, 1000 rows deleted");
    let text =
        text.stdout_has("~ id=1001  v: ...xxxxxxxx1001 -> ...\"xxxxxxxx1001!\"").stdout_has("- id=10  v=xxx");
    assert_eq!(text.stdout_has("and 11980 rows more").stdout.lines().count(), 24);
    site.shell(&format!("(pgreel undo --xid {xid}; echo status $? >&2) | head -1"))
        .stderr_has("stopped before its end")
        .stderr_has("status 1");
    site.shell(&site.advice("undo", &[])).success().stdout_has("COMMIT");
    assert_eq!(site.sql(contents), before);
}

#[test]
fn a_database_a_table_and_a_restore_point_in_latin1_are_shown_and_found() {
    let site = Site::new(&newest(), "create database west encoding 'LATIN1' locale 'C' template template0");
    site.server.sql_in("west", "create database crème encoding 'LATIN1' locale 'C' template template0");
    let psql_on = |server: &Cluster, script: &[u8]| {
        server.psql("").env("PGDATABASE", OsStr::from_bytes(b"cr\xe8me")).input(script).succeed()
    };
    let psql = |script: &[u8]| psql_on(&site.server, script);
    psql("create table café as select 'thé' name; select pg_create_restore_point('déjà')".as_bytes());
    let xid = psql("delete from café returning pg_current_xact_id()".as_bytes());
    site.server.archive_now();

    let diff = site.diff(&xid);
    assert_eq!((&diff["database"], &diff["tables"][0]["name"]), (&json!("crème"), &json!("café")));
    psql(&site.script(&["undo", "--xid", &xid, "--table", "café"]));
    psql(&site.script(&["extract", "--table", "café", "--as", "goûter", "--name", "déjà"]));
    assert_eq!(psql("table café; table goûter".as_bytes()), "thé\nthé");
    let csv = site.script(&["extract", "--database", "crème", "--table", "café", "--csv", "--name", "déjà"]);
    assert_eq!(csv, "name\nthé\n".as_bytes());

    site.repo.drill(site.server.postgres(), &[]).success();
    let copy = site.repo.recover(site.server.postgres(), &["--name", "déjà", "--replay", "postgres"]);
    assert_eq!(psql_on(&copy, "table café".as_bytes()), "thé");
}

#[test]
fn another_timeline_is_no_matter_for_one_transaction() {
    let mut site = Site::new(&newest(), "create table t as select 1 n");
    let kept = site.commit("insert into t values (2)");
    site.commit("insert into t values (3)");
    site.server.stop();
    site.server = site.repo.recover(site.server.postgres(), &["--xid", &kept, "--archive"]);
    // Its id must not be one that the old timeline has used.
    site.sql("select pg_current_xact_id()\n\\g\n\\g\n\\g");
    let xid = site.commit("delete from t");

    site.pgreel
        .run(["restore", &site.repo.path("x"), "--xid", &xid, "--dry-run"])
        .success()
        .stderr_has("timeline 1 went on");
    for command in ["diff", "undo"] {
        let outcome = site.pgreel.run([command, "--xid", &xid]).success();
        assert!(!outcome.stderr.contains("timeline 1"), "{outcome}");
    }
}
