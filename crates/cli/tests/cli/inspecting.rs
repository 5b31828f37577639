//! `wal events`, `wal stats` and `wal dump`.

use std::collections::BTreeMap;

use pgreel_testkit::{Cluster, Corpus, Options, Postgres, Run, command, newest, test_each_major, workloads};
use serde_json::Value;

use crate::support::{Repo, binary, files_under};

pub fn events(repo: &Repo, args: &[&str]) -> Vec<Value> {
    repo.pgreel.json([&["wal", "events"], args].concat())["events"].as_array().unwrap().clone()
}

/// An event in brief, as in "table_dropped postgres public.t".
fn brief(event: &Value) -> String {
    let text = |value: &Value| value.as_str().unwrap_or("?").to_owned();
    let subject = match &event["table"] {
        Value::Null => text(&event["name"]),
        table => format!("{}.{}", text(&table["schema"]), text(&table["name"])),
    };
    format!("{} {} {subject}", text(&event["kind"]), text(&event["database"]))
}

/// Runs the command that the output ends with, as a person would, and starts the server.
pub fn follow_advice(repo: &Repo, postgres: &Postgres, filter: &[&str]) -> Cluster {
    let output = repo.pgreel.run([&["wal", "events"], filter].concat()).success().stdout;
    let home = repo.fresh_directory();
    std::fs::create_dir(&home).unwrap();
    let mut shell = command("/bin/sh");
    shell
        .env("PATH", repo.pgreel.path().parent().unwrap())
        .current_dir(&home)
        .args(["-c", output.lines().last().unwrap()])
        .succeed();
    let mut copy = Cluster::builder(postgres).open(format!("{home}/restored"));
    copy.recover();
    copy
}

test_each_major!(each_accident_is_named_and_undone);
fn each_accident_is_named_and_undone(postgres: &Postgres) {
    let repo = Repo::new();
    let server = repo.archiving(postgres).start();
    let fill = |name: &str| {
        format!("create table {name} as select g, md5(g::text) from generate_series(1, 20000) g;")
    };
    server.sql(fill("dropped") + &fill("emptied") + "create table busy (n int); create schema late");
    repo.backup(&server, &[]);
    std::fs::write(repo.path("busy.sql"), "insert into busy values (1);").unwrap();
    let load = server.pgbench_in_background(&["-n", "-R", "200", "-T", "600", "-f", &repo.path("busy.sql")]);
    server.sql(
        fill("first_name")
            + "alter table first_name set schema late; alter table late.first_name rename to deleted",
    );
    server.sql("create database doomed strategy file_copy");
    server.sql_in("doomed", fill("inside"));

    // Each accident commits a row to `busy` just before it, which the copy must have.
    let accidents =
        ["drop table dropped", "truncate emptied", "delete from late.deleted", "drop database doomed"];
    for (index, accident) in accidents.iter().enumerate() {
        server.sql(format!(
            "begin; drop table emptied; rollback; insert into busy values (-{index} - 1); {accident}"
        ));
    }
    drop(load);
    server.archive_now();

    let found = events(&repo, &[]);
    let expected = [
        "table_dropped postgres public.dropped",
        "table_truncated postgres public.emptied",
        "rows_changed postgres late.deleted",
        "database_dropped doomed ?",
    ];
    assert_eq!(found.iter().map(brief).collect::<Vec<_>>(), expected);
    assert_eq!((&found[2]["deleted"], &found[2]["updated"]), (&20000.into(), &0.into()));
    for (index, (filter, database, table)) in [
        (["--table", "dropped"], "postgres", "dropped"),
        (["--table", "public.emptied"], "postgres", "emptied"),
        (["--table", "deleted"], "postgres", "late.deleted"),
        (["--database", "doomed"], "doomed", "inside"),
    ]
    .into_iter()
    .enumerate()
    {
        let copy = follow_advice(&repo, postgres, &filter);
        assert_eq!(copy.sql_in(database, format!("select count(*), sum(g) from {table}")), "20000|200010000");
        assert_eq!(copy.sql("select min(n) from busy"), format!("-{}", index + 1));
    }
}

#[test]
fn names_are_right_or_absent_and_stay_text() {
    let repo = Repo::new();
    let mut server = repo
        .archiving(&newest())
        .set("allow_in_place_tablespaces", "on")
        .set("wal_compression", "pglz")
        .start();
    let awkward = "it's \"表\"\u{1b}[2J\n$(x)";
    let quoted = format!("\"{}\"", awkward.replace('"', "\"\""));
    server.sql(format!("create table {quoted} as select generate_series(1, 150) n; create table parts (n int) partition by list (n)"));
    server.sql("create table t as select generate_series(1, 300) n; create tablespace space location ''; vacuum full pg_class");
    repo.backup(&server, &[]);
    let begun = server.lsn();
    server.sql(format!("update {quoted} set n = 0; vacuum full t; drop table parts; create temp table scratch (n int); drop table scratch"));
    server.sql(
        "vacuum full pg_class; alter table t rename to renamed; select pg_create_restore_point('point')",
    );
    let middle = server.sql("select clock_timestamp()");
    server.sql("do $$ begin for i in 1..120 loop begin delete from renamed where n = i; exception when others then end; end loop; end $$");
    server.sql("delete from renamed where n < 130; drop tablespace space");
    server.switch_timeline();
    server.sql("create database fresh");
    server.sql_in("fresh", "create table young (n int); drop table young");
    server.archive_now();

    let all = [
        &format!("rows_changed postgres public.{awkward}"),
        "table_rewritten postgres public.t",
        "table_dropped postgres public.parts",
        "restore_point ? point",
        "rows_changed postgres public.renamed",
        "tablespace_dropped ? space",
        "promotion ? ?",
        "table_dropped fresh public.young",
    ];
    let briefs = |args: &[&str]| events(&repo, args).iter().map(brief).collect::<Vec<_>>();
    assert_eq!(briefs(&["--from", &begun]), all);
    assert_eq!(
        briefs(&["--from", &middle, "--timeline", "1", "--table", "renamed", "--min-rows", "100"]),
        all[4..5]
    );
    assert_eq!(briefs(&["--from", &begun, "--to", &middle]), all[..4]);
    assert_eq!(events(&repo, &["--from", &middle, "--table", "renamed", "--min-rows", "5"])[1]["deleted"], 9);

    for command in ["events", "stats"] {
        let text = repo.pgreel.run(["wal", command, "--from", &begun]).success().stdout;
        assert!(
            !text.contains('\u{1b}')
                && (command == "stats" || text.contains(r#""it's \"表\"\u{1b}[2J\n$(x)""#)),
            "{text}"
        );
    }
    let relations = &repo.pgreel.json(["wal", "stats", "--from", &begun])["relations"];
    assert!(relations.as_array().unwrap().iter().any(|relation| relation["name"] == awkward), "{relations}");
    assert_eq!(
        follow_advice(&repo, server.postgres(), &["--table", awkward])
            .sql(format!("select sum(n) from {quoted}")),
        "11325"
    );

    // Without a backup, only what the WAL itself shows has a name.
    std::fs::create_dir(repo.path("plain")).unwrap();
    let segment = server
        .sql(format!("select pg_walfile_name('{begun}'::pg_lsn + 1)"))
        .replacen("00000002", "00000001", 1);
    std::fs::write(repo.path(&format!("plain/{segment}")), repo.fetch(&segment)).unwrap();
    let first = &events(&repo, &[&repo.path("plain")])[0];
    assert!(first["updated"] == 150 && first["database"].is_null() && first["database_oid"] == 5, "{first}");

    // A catalog moves in a gap.
    let oldest_packs = files_under(&repo.object("cluster").with_file_name("packs"));
    server.sql("create table t1 as select generate_series(1, 1600) n; vacuum full pg_class");
    std::fs::remove_file(repo.object(&server.archive_now())).unwrap();
    repo.backup(&server, &["--full"]);
    server.sql("alter table t1 rename to t2");
    server.archive_now();
    // No subtransaction is large, nor are there many, and nothing else in the segment is notable.
    server.sql(
        "do $$ begin for i in 0..39 loop begin delete from t2 where (n - 1) / 40 = i; \
         exception when others then end; end loop; end $$",
    );
    server.archive_now();
    assert_eq!(briefs(&["--table", "t2", "--min-rows", "100"]), ["rows_changed postgres public.t2"]);

    server.sql("vacuum full pg_namespace; drop table t2");
    server.archive_now();
    assert_eq!(events(&repo, &["--table", "public.t2"]).last().unwrap()["kind"], "table_dropped");
    repo.pgreel
        .run(["wal", "events", "--table", "other.renamed"])
        .code(1)
        .stderr_has("no table other.renamed");

    oldest_packs.iter().for_each(|pack| std::fs::remove_file(pack).unwrap());
    repo.pgreel.run(["wal", "events"]).success().stderr_has("no names are taken").stdout_has("public.t2");
}

test_each_major!(counts_and_sizes_by_kind_equal_those_of_pg_waldump);
fn counts_and_sizes_by_kind_equal_those_of_pg_waldump(postgres: &Postgres) {
    if postgres.lacks("pg_waldump") {
        return;
    }
    let pgreel = binary();
    let corpus = Corpus::cached(&workloads::REGRESS, postgres, &Options::default());
    let (segments, directory) = (corpus.segments(), corpus.wal_dir());
    let waldump = |args: &[&str]| {
        postgres
            .command("pg_waldump")
            .args(args)
            .args([&segments[0], &segments[segments.len() - 1]])
            .succeed()
    };
    let mut theirs = BTreeMap::new();
    for line in waldump(&["--stats=record"]).lines().skip(1) {
        let fields: Vec<&str> = line
            .split(|c: char| c.is_whitespace() || "()".contains(c))
            .filter(|field| !field.is_empty())
            .collect();
        if let [kind, records, _, record_bytes, _, image_bytes, _, _, _] = fields[..]
            && kind.contains('/')
        {
            theirs.insert(kind.to_owned(), [records, record_bytes, image_bytes].join(" "));
        }
    }
    let stats = pgreel.json(["wal", "stats", directory.to_str().unwrap()]);
    let row = |kind: &Value| {
        let name = format!("{}/{}", kind["rmgr"].as_str().unwrap(), kind["kind"].as_str().unwrap());
        (name, format!("{} {} {}", kind["records"], kind["record_bytes"], kind["image_bytes"]))
    };
    assert!(theirs.len() > 60);
    assert_eq!(stats["kinds"].as_array().unwrap().iter().map(row).collect::<BTreeMap<_, _>>(), theirs);
    let timed: u64 = stats["over_time"]
        .as_array()
        .unwrap()
        .iter()
        .map(|interval| interval["bytes"].as_u64().unwrap())
        .sum();
    assert_eq!(
        timed,
        stats["total"]["record_bytes"].as_u64().unwrap() + stats["total"]["image_bytes"].as_u64().unwrap()
    );

    let relation = format!("1663/{}/1259", stats["relations"][0]["database_oid"]);
    for filter in [
        &["-r", "Gist", "-r", "BRIN"][..],
        &["-w", "-F", "vm"],
        &["-R", &relation, "-B", "3"],
        &["-x", "1000"],
    ] {
        let filter = [filter, &["-n", "40"]].concat();
        let lsn = |line: &str| {
            line.split("lsn: ")
                .nth(1)
                .and_then(|rest| rest.split(',').next()?.parse::<pgreel_wal::Lsn>().ok())
        };
        let expected: Vec<String> =
            waldump(&filter).lines().filter_map(lsn).map(|lsn| lsn.to_string()).collect();
        let dumped = pgreel
            .run([&["wal", "dump", "--json", directory.to_str().unwrap()], &filter[..]].concat())
            .success()
            .stdout;
        let ours: Vec<Value> =
            dumped.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()["lsn"].clone()).collect();
        assert!(!expected.is_empty() && ours == expected, "{filter:?}: {ours:?} and {expected:?}");
    }
}
