//! `wal events` must not mislead: it misses nothing, and recommends only what works.

use std::fs;

use pgreel_testkit::{Cluster, Postgres, newest, test_each_major};
use serde_json::{Value, json};

use crate::inspecting::{events, follow_advice};
use crate::support::{Repo, flip};

/// The last column of each event's line.
fn listed(repo: &Repo, args: &[&str]) -> Vec<String> {
    let text = repo.pgreel.run([&["wal", "events"], args].concat()).success().stdout;
    let lines = text.lines().skip_while(|line| !line.starts_with("TIME")).skip(1);
    lines
        .take_while(|line| !line.is_empty())
        .map(|line| line.rsplit("  ").next().unwrap().to_owned())
        .collect()
}

fn tables(server: &Cluster, names: &[&str], rows: u32) {
    for name in names {
        server.sql(format!("create table {name} as select generate_series(0, {rows} - 1) n"));
    }
}

test_each_major!(a_large_transaction_is_found_however_it_is_spread);
fn a_large_transaction_is_found_however_it_is_spread(postgres: &Postgres) {
    let repo = Repo::new();
    let server = repo.archiving(postgres).set("max_prepared_transactions", 1).start();
    tables(&server, &["thin", "saved", "prepared", "undone", "small"], 120);
    repo.backup(&server, &[]);
    let spread = |table: &str, pieces: u32, after_each: &str| -> String {
        (0..pieces)
            .map(|piece| format!("delete from {table} where n % {pieces} = {piece}; {after_each};"))
            .collect()
    };
    let switch = "select pg_switch_wal()";
    server.sql(format!("begin; {} commit; {switch}", spread("thin", 6, switch)));
    // No subtransaction is large, and the commit lies in the next segment.
    server.sql(format!("begin; {} {switch}; commit; {switch}", spread("saved", 4, "savepoint s")));
    server.sql(format!("begin; {} rollback; {switch}", spread("undone", 3, switch)));
    server.sql(format!("begin; delete from small where n < 40; {switch}; savepoint s; delete from small; rollback to s; commit"));
    server
        .sql(format!("{switch}; begin; {} prepare transaction 'p'; {switch}", spread("prepared", 3, switch)));
    server.sql("commit prepared 'p'");
    server.archive_now();

    let expected = ["thin", "saved", "prepared"].map(|table| format!("deleted 120 rows of public.{table}"));
    assert_eq!(listed(&repo, &[]), expected);
    repo.pgreel.run(["wal", "events"]).success().stdout_has("ROLLBACK PREPARED");
    assert_eq!(follow_advice(&repo, postgres, &[]).sql("select count(*) from prepared"), "120");
}

#[test]
fn a_transaction_is_counted_whole_though_it_began_long_before_the_range() {
    let repo = Repo::new();
    let server = repo.archiving(&newest()).start();
    tables(&server, &["early", "gone", "log"], 120);
    repo.backup(&server, &[]);
    let (mut older, mut slow) = (server.session(), server.session());
    older.sql("begin; insert into log values (0)");
    slow.sql("begin; delete from early where n < 40; select pg_switch_wal(); drop table gone");
    slow.sql("delete from early where n < 80; select pg_switch_wal()");
    // For a long while only an older transaction writes, and a backup is taken.
    older.sql("insert into log values (0); select pg_switch_wal();".repeat(70));
    repo.backup(&server, &[]);
    let from = server.lsn();
    slow.sql("delete from early; commit");
    server.archive_now();
    assert_eq!(
        listed(&repo, &["--from", &from]),
        ["deleted 120 rows of public.early", "dropped table public.gone"]
    );
}

#[test]
fn segments_that_summaries_rule_out_are_not_read() {
    let repo = Repo::new();
    let server = repo.archiving(&newest()).start();
    tables(&server, &["busy", "victim"], 200);
    repo.backup(&server, &[]);
    // Ordinary work: transactions are small, though each crosses the edge of a segment.
    let work = || {
        let mut session = server.session();
        let mut cross_edge = || {
            session.sql("begin; update busy set n = n where n < 5");
            let segment = server.archive_now();
            session.sql("update busy set n = n where n < 5; commit");
            segment
        };
        [(); 5].map(|()| cross_edge())
    };
    let before = work();
    server.sql("drop table victim");
    let after = work();
    // Their summaries stay readable.
    for segment in [&before[2], &after[2]] {
        flip(repo.object(segment), -1);
    }
    let run = |args: &[&str]| repo.pgreel.run([&["wal", "events"], args].concat()).success();
    assert_eq!(run(&[]).stdout_has("dropped table public.victim").stderr, "");
    let all =
        run(&["--min-rows", "10"]).stdout_has(&format!("{} is damaged", before[2])).stderr_has(&after[2]);
    assert!(!all.stdout.contains(" restore restored"), "{}", all.stdout);
}

#[test]
fn interleaved_transactions_are_listed_exactly_if_they_are_large() {
    let repo = Repo::new();
    let server = repo.archiving(&newest()).start();
    tables(&server, &["t0", "t1", "t2"], 60);
    repo.backup(&server, &[]);
    let mut random = fastrand::Rng::with_seed(7);
    let mut sessions = [(); 3].map(|()| (server.session(), 0));
    // The position before each commit, and its rows.
    let mut commits = Vec::new();
    for _ in 0..400 {
        let index = random.usize(..3);
        let (session, rows) = &mut sessions[index];
        match random.u32(..12) {
            0..3 => _ = session.sql("select pg_switch_wal()"),
            3 if *rows > 0 => _ = session.sql("savepoint s"),
            4..6 if *rows > 0 => {
                commits
                    .push((session.sql("select pg_current_wal_insert_lsn(); commit"), std::mem::take(rows)));
            }
            6 if random.u32(..4) == 0 => _ = session.sql("checkpoint"),
            _ => {
                let count = random.u64(1..=52);
                session.sql(format!("begin; update t{index} set n = n where n < {count}"));
                *rows += count;
            }
        }
    }
    server.archive_now();
    for (skipped, (from, _)) in commits.iter().enumerate().step_by(6) {
        let large: Vec<u64> =
            commits[skipped..].iter().map(|&(_, rows)| rows).filter(|&rows| rows >= 100).collect();
        let found = events(&repo, &["--from", from]);
        assert_eq!(
            found.iter().map(|event| event["updated"].as_u64().unwrap()).collect::<Vec<_>>(),
            large,
            "from {from}"
        );
        assert!(skipped > 0 || large.len() > 10);
    }
}

test_each_major!(every_change_to_a_named_table_is_listed);
fn every_change_to_a_named_table_is_listed(postgres: &Postgres) {
    let repo = Repo::new();
    let server = repo.archiving(postgres).start();
    server.sql(
        "create database shop; \\c shop
         create table sales (n int, note text) partition by range (n);
         create table low partition of sales for values from (0) to (10);
         create table high partition of sales for values from (10) to (99) partition by range (n);
         create table higher partition of high for values from (10) to (50);
         insert into sales select generate_series(0, 29); create table other as select 1 n",
    );
    repo.backup(&server, &[]);
    let from = server.lsn();
    for change in [
        "update sales set note = 'oops'",
        "update other set n = 2; analyze; vacuum sales",
        "vacuum full pg_inherits; vacuum full pg_namespace",
        "create table late (like sales); alter table high attach partition late for values from (50) to (99)",
        "insert into sales values (60); copy sales (n) from stdin;\n61\n62\n\\.\n",
        "alter table low rename to lowest",
        "delete from sales where n = 1",
    ] {
        server.sql_in("shop", change);
        server.archive_now();
    }
    let mut expected = vec![
        "updated 10 rows of public.low",
        "updated 20 rows of public.higher",
        "altered table public.late",
        "inserted 1 row into public.late",
        "inserted 2 rows into public.late",
        "altered table public.low",
        "deleted 1 row of public.lowest",
    ];
    assert_eq!(listed(&repo, &["--from", &from, "--table", "sales"]), expected);
    assert_eq!(
        listed(&repo, &["--from", &from, "--table", "lowest"]),
        [0, 5, 6].map(|index| expected[index])
    );
    assert_eq!(listed(&repo, &["--from", &from, "--table", "sales", "--min-rows", "30"]), expected[..2]);
    // The advice is for the largest change, not for the routine one after it.
    let copy = follow_advice(&repo, postgres, &["--from", &from, "--table", "sales"]);
    assert_eq!(copy.sql_in("shop", "select count(*), count(note) from sales"), "30|0");

    server.sql_in("shop", "alter table sales drop note");
    server.sql("drop database shop");
    server.archive_now();
    expected = vec!["altered table public.late", "dropped the database"];
    assert_eq!(listed(&repo, &["--from", &from, "--table", "late"])[3..], expected);
}

#[test]
fn names_are_taken_as_people_type_them() {
    let repo = Repo::new();
    let server = repo.archiving(&newest()).start();
    server
        .sql("create schema \"Sales\"; create unlogged table cache (n int); create view recent as select 1");
    tables(&server, &["orders", "\"Sales\".\"Line Items\"", "quiet"], 3);
    server.sql("create database west encoding 'LATIN1' locale 'C' template template0");
    server.sql("create database east encoding 'WIN1251' locale 'C' template template0");
    server.sql_in("west", "create schema été; create table été.café as select 1 n");
    repo.backup(&server, &[]);
    let from = server.lsn();
    server.sql("delete from orders; delete from \"Sales\".\"Line Items\"");
    server.sql_in("east", "create table заказы (n int); drop table заказы");
    server.sql_in("west", "select pg_create_restore_point('déjà'); drop table été.café");
    server.archive_now();

    let of = |table: &str| listed(&repo, &["--from", &from, "--table", table]);
    for typed in ["ORDERS", "\"orders\"", "Public.Orders", "postgres.public.orders", " orders "] {
        assert_eq!(of(typed), ["deleted 3 rows of public.orders"], "{typed}");
    }
    for typed in ["Line Items", "\"Sales\".\"Line Items\"", "Sales.Line Items", "sales.line items"] {
        assert_eq!(of(typed), ["deleted 3 rows of Sales.\"Line Items\""], "{typed}");
    }
    assert_eq!(of("été.café"), ["dropped table été.café"]);
    assert_eq!(of("заказы"), ["dropped table public.заказы"]);
    assert_eq!(listed(&repo, &["--from", &from, "--database", "WEST"]), ["dropped table été.café"]);
    assert_eq!(listed(&repo, &["--from", &from])[1], "restore point \"déjà\"");
    assert_eq!(repo.recover(server.postgres(), &["--name", "déjà"]).sql_in("west", "table été.café"), "1");

    let run = |args: &[&str]| repo.pgreel.run([&["wal", "events"], args].concat());
    run(&["--table", "ordres"]).code(1).stderr_has("no table ordres").stderr_has("public.orders");
    run(&["--table", "orders", "--database", "west"]).code(1).stderr_has("no table orders");
    run(&["--table", "recent"]).code(1).stderr_has("is a view");
    run(&["--database", "wets"]).code(1).stderr_has("no database wets").stderr_has("west");
    run(&["--from", &from, "--table", "quiet"]).success().stdout_has("No change was found in public.quiet");
    run(&["--table", "cache"]).success().stderr_has("unlogged");
    // Without a backup's catalogs nothing is certain.
    run(&[server.wal_dir().to_str().unwrap(), "--table", "ordres"]).success().stderr_has("no table ordres");
}

#[test]
fn the_reach_of_the_archive_is_said_and_only_what_works_is_recommended() {
    let repo = Repo::new();
    let server = repo.archiving(&newest()).start();
    tables(&server, &["unprotected", "first", "second"], 1);
    let report = |args: &[&str]| repo.pgreel.json([&["wal", "events"], args].concat());
    let text = |args: &[&str]| repo.pgreel.run([&["wal", "events"], args].concat()).success().stdout;
    server.sql("drop table unprotected");
    server.archive_now();
    assert_eq!(events(&repo, &[])[0]["restore"], Value::Null);
    assert!(text(&[]).contains("no backup") && !text(&[]).contains("pgreel restore"), "{}", text(&[]));

    repo.backup(&server, &[]);
    server.sql("drop table first");
    server.archive_now();
    server.sql("drop table second");
    let found = report(&[]);
    let last = &found["events"][1];
    assert_eq!((&last["table"]["name"], &found["archive"]["end_time"]), (&json!("first"), &last["time"]));
    let reach = format!("({})", found["archive"]["end_lsn"].as_str().unwrap());
    assert!(text(&[]).find(&reach).unwrap() < text(&[]).find("To recover").unwrap());
    assert!(text(&["--to", "0/1"]).contains(&reach));

    // The server's own directory is ahead of the archive.
    let ahead = text(&[server.wal_dir().to_str().unwrap()]);
    assert!(ahead.contains("beyond the archived WAL") && !ahead.contains(" restore restored"), "{ahead}");

    let lost = server.archive_now();
    fs::remove_file(repo.object(&lost)).unwrap();
    server.sql("create table third (n int); drop table third");
    server.archive_now();
    let found = report(&[]);
    assert_eq!(found["archive"]["gaps"][0]["first_segment"], lost);
    assert!(found["events"][1]["restore"].is_string() && found["events"][2]["restore"].is_null(), "{found}");
    assert!(text(&[]).contains(&lost) && !text(&[]).contains(" restore restored"), "{}", text(&[]));
    // The table may have been made in the gap.
    repo.pgreel.run(["wal", "events", "--table", "fourth"]).success().stderr_has("no table fourth");
}

#[test]
fn the_advice_names_its_cluster_and_other_branches_are_said() {
    let repo = Repo::new();
    let server = repo.archiving(&newest()).start();
    tables(&server, &["first", "second"], 1);
    repo.backup(&server, &[]);
    server.sql("drop table first");
    server.archive_now();
    let copy = repo.recover(server.postgres(), &["--archive"]);
    copy.sql("create table on_copy (n int)");
    copy.archive_now();
    server.sql("drop table second");
    server.archive_now();

    let report = repo.pgreel.json(["wal", "events"]);
    assert_eq!(report["archive"]["other_timelines"], json!([{"timeline": 1, "competes": true}]));
    let text = repo.pgreel.run(["wal", "events"]).success().stdout;
    assert!(text.find("--timeline 1").unwrap() < text.find("To recover").unwrap(), "{text}");
    assert!(text.lines().last().unwrap().contains(&format!("--cluster {}", server.system_id())), "{text}");
    assert_eq!(follow_advice(&repo, server.postgres(), &["--timeline", "1"]).sql("table second"), "0");

    fs::create_dir_all(repo.path("restored/taken")).unwrap();
    let mut elsewhere = repo.pgreel.command();
    let advice = elsewhere.current_dir(repo.scratch.path()).args(["wal", "events"]).output().unwrap().stdout;
    assert!(String::from_utf8(advice).unwrap().contains(" restore restored-2 "));
}

#[test]
fn the_advice_works_beside_an_original_with_tablespaces() {
    let repo = Repo::new();
    let server = repo.archiving(&newest()).start();
    let table_in_new_tablespace = |name: &str| {
        let path = repo.path(&format!("{name} a=b"));
        fs::create_dir(&path).unwrap();
        server.sql(format!(
            "create tablespace {name} location '{path}'; create table {name} tablespace {name} as select 1"
        ));
    };
    table_in_new_tablespace("early");
    repo.backup(&server, &[]);
    server.sql("drop table early");
    table_in_new_tablespace("late");
    server.sql("truncate late; insert into late values (1); checkpoint; drop table late");
    server.archive_now();
    let mappings = |event: &Value| event["restore"].as_str().unwrap().matches("--tablespace-map").count();
    assert_eq!(events(&repo, &[]).iter().map(mappings).collect::<Vec<_>>(), [1, 1, 2]);
    let early = events(&repo, &[])[2]["lsn"].as_str().unwrap().to_owned();
    repo.pgreel.run(["wal", "events", "--to", &early]).success().stdout_has("too shortly before to be moved");
    for table in ["early", "late"] {
        let copy = follow_advice(&repo, server.postgres(), &["--table", table]);
        assert_eq!(copy.sql(format!("table {table}")), "1");
    }
}

#[test]
fn large_objects_are_listed_and_an_empty_tablespace_is_no_accident() {
    let repo = Repo::new();
    let server = repo.archiving(&newest()).start();
    std::fs::create_dir(repo.path("space")).unwrap();
    server.sql(format!("create tablespace space location '{}'", repo.path("space")));
    server.sql("select count(lo_from_bytea(0, 'x')) from generate_series(1, 300)");
    repo.backup(&server, &[]);
    server.sql("select count(lo_unlink(oid)) from pg_largeobject_metadata");
    server.sql("drop tablespace space");
    server.archive_now();
    let listed = repo.pgreel.run(["wal", "events"]).success().stdout_has("dropped tablespace space");
    listed.stdout_has("(deleted 300 rows of pg_catalog.pg_largeobject):");
}
