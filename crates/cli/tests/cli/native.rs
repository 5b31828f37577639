//! Native replay through `restore`, in the cases that have tripped other tools.

use std::fs;

use pgreel_testkit::{Cluster, Run, Shutdown, file_names, is_segment_name, majors, minor_upgrade, newest};

use crate::support::{Repo, flip, mark, marks};

/// Restores from the given backup with all that matters replayed natively.
fn recover_natively(repo: &Repo, server: &Cluster, backup: &str) -> Cluster {
    server.sql("checkpoint");
    let checkpoint = server.position("select redo_lsn from pg_control_checkpoint()");
    server.archive_now();
    let (mut copy, report) = repo.restore(server.postgres(), &["--backup", backup]);
    assert_eq!((&report["handover_lsn"], &report["warnings"]), (&checkpoint.into(), &serde_json::json!([])));
    copy.recover();
    copy
}

#[test]
fn maps_copies_and_unlogged_tables_survive_incrementals_and_replay() {
    for postgres in majors() {
        let repo = Repo::new();
        let server = repo
            .archiving(&postgres)
            .set("allow_in_place_tablespaces", "on")
            .set("autovacuum", "off")
            .start();
        let unlogged = |name: &str| {
            format!("create unlogged table {name} (n serial primary key); insert into {name} default values;")
        };
        server.sql("create table seen as select generate_series(1, 20000) n; create index on seen (n); vacuum freeze seen");
        server.sql(unlogged("early") + &unlogged("promoted") + "create table demoted as select 1 n");
        server
            .sql("create database reborn oid 70000 strategy file_copy; create tablespace other location ''");
        server.sql_in("reborn", "create table of_first_life as select 1 n");
        let full = repo.backup(&server, &[]);

        server.sql("delete from seen where n % 2 = 0; alter table promoted set logged; alter table demoted set unlogged");
        server.sql(
            unlogged("late") + "drop database reborn; create database reborn oid 70000 strategy file_copy",
        );
        server.sql_in("template1", "create table after_the_copy as select 1 n");
        server.sql_in("reborn", "create table of_second_life as select 2 n");
        server.sql("alter database reborn set tablespace other");
        let incremental = repo.backup(&server, &[]);
        server.sql("alter table demoted set logged");
        let digest = server.digest();

        for backup in [&full, &incremental] {
            let copy = recover_natively(&repo, &server, backup);
            copy.assert_digest(&digest);
            assert_eq!(
                copy.sql("set enable_seqscan = off; set enable_bitmapscan = off; select count(n) from seen"),
                "10000"
            );
            for table in ["early", "late"] {
                assert_eq!(
                    copy.sql(format!("insert into {table} default values; select n from {table}")),
                    "1"
                );
            }
            if backup == &full {
                copy.assert_intact();
            }
        }
    }
}

/// Minors have changed how multixact offsets are logged, and some could not replay their predecessors' WAL.
#[test]
fn multixacts_stay_readable_when_the_minor_is_upgraded_in_mid_archive() {
    // More than a page of offsets: each turn makes a multixact of a subtransaction and its parent.
    const MULTIXACTS: &str = "
        do $$ begin
          perform from shared for key share;
          for i in 1..2500 loop
            begin update shared set hits = hits + 1 where n = i; exception when raise_exception then end;
          end loop;
        end $$";
    const MEMBERS: &str = "
        checkpoint;
        select count(*), sum(hashtext(id || mode || xid)) from pg_control_checkpoint(),
          generate_series(oldest_multi_xid::text::int, next_multixact_id::text::int - 1) id,
          pg_get_multixact_members(id::text::xid)";
    let Some((old, new)) = minor_upgrade() else { return };
    let repo = Repo::new();
    let mut server = repo.archiving(&old).set("autovacuum", "off").start();
    server.sql("alter database template0 allow_connections true");
    server.sql("create table shared (n int primary key, hits int)");
    server.sql("insert into shared select generate_series(1, 2500), 0");
    repo.backup(&server, &[]);

    let mut points = Vec::new();
    let mut work = |server: &Cluster, name: &'static str| {
        // The same steps twice, for native replay before the checkpoint and for PostgreSQL after it.
        for between in ["checkpoint", &format!("select pg_create_restore_point('{name}')")] {
            server.sql(MULTIXACTS);
            server.command("vacuumdb").args(["--all", "--freeze", "--quiet"]).succeed();
            server.sql(MULTIXACTS);
            server.sql(between);
        }
        points.push((name, server.sql(MEMBERS), server.digest()));
        server.archive_now();
    };
    work(&server, "old");
    server.stop();
    let mut upgraded = Cluster::builder(&new).open(server.data_dir());
    upgraded.start();
    work(&upgraded, "new");

    for (name, members, digest) in points {
        assert!(!members.starts_with("0|"));
        let (mut copy, report) = repo.restore(&new, &["--name", name]);
        assert!(report["native_wal_bytes"].as_u64() > Some(1 << 20), "{report}");
        copy.recover();
        assert_eq!(copy.sql(MEMBERS), members);
        copy.assert_same_data(&digest);
        copy.sql(MULTIXACTS);
    }
}

#[test]
fn a_record_that_a_crash_cut_at_a_segment_edge_is_skipped() {
    let repo = Repo::new();
    let mut server = repo.archiving(&newest()).start();
    let backup = repo.backup(&server, &[]);
    mark(&server, 1);
    server.archive_now();
    server.set("pgreel.repo", repo.path("nowhere"));
    server.restart();
    let end = server.sql("select pg_walfile_name(pg_logical_emit_message(true, 'x', repeat('y', 1500000)))");
    server.shut_down(Shutdown::Immediate);
    for name in file_names(&server.wal_dir()).iter().filter(|name| is_segment_name(name) && **name >= end) {
        fs::remove_file(server.wal_dir().join(name)).unwrap();
    }
    server.set("pgreel.repo", repo.path("repo"));
    server.start();
    mark(&server, 2);

    assert_eq!(marks(&recover_natively(&repo, &server, &backup)), "1,2");
    let copy = repo.recover(server.postgres(), &["--replay", "postgres"]);
    assert!(marks(&copy) == "1,2" && copy.log().contains("skipped missing contrecord"));
    assert!(!server.log().contains("is damaged"));
}

#[test]
fn a_corrupt_base_page_is_left_to_postgres_and_gets_no_good_checksum() {
    let repo = Repo::new();
    let mut server =
        repo.archiving(&newest()).set("full_page_writes", "off").set("ignore_checksum_failure", "on").start();
    server.sql("create table t as select 'needle' s");
    let file = server.data_dir().join(server.sql("select pg_relation_filepath('t')"));
    server.stop();
    flip(&file, 4000);
    server.start();
    assert_eq!(repo.pgreel.server(&server).json(["backup"])["corrupt_pages"], 1);
    server.sql("insert into t values ('more'); checkpoint");
    server.archive_now();

    let (copy, report) = repo.restore(server.postgres(), &[]);
    assert!(
        report["native_wal_bytes"] == 0 && report["warnings"].to_string().contains("wrong checksum"),
        "{report}"
    );
    let restored = copy.data_dir().join(file.strip_prefix(server.data_dir()).unwrap());
    assert!(
        !fs::read(restored).unwrap().windows(4).any(|window| window == b"more"),
        "the backup is laid down again"
    );
    let mut copy = copy;
    copy.recover();
    assert!(copy.sql("select count(*) from t") == "2" && copy.log().contains("page verification failed"));
}

#[test]
fn a_record_of_an_unknown_kind_makes_the_handover_earlier() {
    use pgreel_wal::write::{Identity, NewRecord, Writer};
    use pgreel_wal::{Origin, Reader, Rmgr};

    let (repo, postgres) = (Repo::new(), newest());
    let server = Cluster::builder(&postgres).segment_size_mb(1).plain_archive().start();
    server.base_backup(repo.path("base").as_ref(), &[]);
    server.sql("checkpoint");
    let earlier = server.position("select redo_lsn from pg_control_checkpoint()");
    server.archive_now();
    server.sql("select pg_logical_emit_message(false, 'x', ''); checkpoint");
    let path = server.archive_dir().join(server.archive_now());
    let segment = fs::read(&path).unwrap();

    // A summary shows the first at planning time. The second looks harmless until it is decoded.
    for (rmgr, kind) in [(Rmgr(200), 0), (Rmgr::STORAGE, pgreel_wal::typed::storage::CREATE)] {
        let (repo, base) = (Repo::new(), repo.path("base"));
        let (origin, mut reader, mut writer) = (Origin::parse(&segment).unwrap(), Reader::new(), None);
        let mut identity = Identity::new(origin.major, origin.system_id);
        identity.segment_size = origin.segment_size;
        let mut records = reader.feed(&segment);
        while let Some(record) = records.next_record().unwrap() {
            let number = origin.segment_size.number_of(origin.start);
            let writer =
                writer.get_or_insert_with(|| Writer::after(Vec::new(), identity, number, record.prev()));
            match record.rmgr() {
                Rmgr::LOGICAL_MESSAGE => {
                    writer.append(&NewRecord::new(rmgr, kind).main_data(record.main_data()))
                }
                _ => writer.append_bytes(&mut record.bytes().to_vec()),
            }
            .unwrap();
        }
        fs::write(&path, writer.unwrap().finish().unwrap()).unwrap();
        repo.push(
            &crate::support::files_under(&server.archive_dir())
                .iter()
                .map(|path| path.display().to_string())
                .collect::<Vec<_>>(),
        )
        .success();
        repo.pgreel.run(["backup", "--adopt", &base]).success();

        let (_, report) = repo.restore(&postgres, &[]);
        assert!(
            report["handover_lsn"] == *earlier && report["warnings"].to_string().contains("takes over early"),
            "{report}"
        );
    }
}
