//! The helpers do what other tests rely on, and their checks can fail.

use std::panic::{AssertUnwindSafe, catch_unwind};

use pgreel_testkit::{Cluster, Corpus, Options, Run, Shutdown, command, newest, stage, workloads};

fn fails(check: impl FnOnce()) -> bool {
    catch_unwind(AssertUnwindSafe(check)).is_err()
}

#[test]
fn a_cluster_survives_crashes_and_fails_over() {
    let mut primary = Cluster::builder(&newest()).segment_size_mb(1).plain_archive().start();
    primary.sql("create table t as select generate_series(1, 100) as n");
    let segment = primary.archive_now();
    assert_eq!(primary.archive_dir().join(segment).metadata().unwrap().len(), 1 << 20);

    let mut session = primary.session();
    assert_eq!(session.sql("begin; delete from t; select count(*) from t"), "0");
    primary.kill();
    primary.start();
    primary.shut_down(Shutdown::Immediate);
    primary.recover();
    assert_eq!(primary.sql("select count(*) from t"), "100");

    let standby = primary.standby();
    primary.sql("insert into t values (0)");
    standby.catch_up_with(&primary);
    standby.promote();
    standby.assert_same_data(&primary.digest());
    standby.assert_clean_log(&[]);
}

#[test]
fn checks_notice_changed_rows_stale_maps_and_warnings() {
    let mut cluster = Cluster::builder(&newest()).segment_size_mb(1).set("autovacuum", "off").start();
    cluster.sql("create table t as select generate_series(1, 100) as n; vacuum freeze t; checkpoint");
    let digest = cluster.digest();
    let map = cluster.data_dir().join(cluster.sql("select pg_relation_filepath('t') || '_vm'"));
    let all_visible = std::fs::read(&map).unwrap();

    cluster.sql("update t set n = 0 where n = 1");
    assert!(fails(|| cluster.assert_digest(&digest)));

    cluster.stop();
    std::fs::write(map, all_visible).unwrap();
    cluster.start();
    assert!(fails(|| cluster.assert_intact()));

    cluster.sql("do $$ begin raise warning 'odd'; end $$");
    assert!(fails(|| cluster.assert_clean_log(&[])));
    cluster.assert_clean_log(&["odd"]);
}

#[test]
fn a_corpus_from_a_standby_replays_across_a_timeline_switch() {
    let options = Options {
        size: 1,
        segment_size_mb: 1,
        from_standby: true,
        timeline_switch: true,
        ..Options::default()
    };
    let corpus = Corpus::record(&workloads::BULK, &newest(), &options);
    assert!(corpus.wal_dir().join("00000002.history").exists());
    assert!(corpus.digest().contains("postgres.sale|40000|"));
    assert!(
        std::fs::read_to_string(corpus.base_dir().join("backup_label")).unwrap().contains("FROM: standby")
    );

    let mut copy = corpus.recovering_copy();
    copy.recover();
    copy.assert_digest(&corpus.digest());
}

#[test]
fn a_staged_program_is_copied_once_and_runs_without_root() {
    let id = stage("/usr/bin/id");
    assert_eq!(stage("/usr/bin/id"), id);
    assert_ne!(command(id).arg("-u").succeed(), "0");
}

#[test]
#[should_panic(expected = "checksum verification failed")]
fn a_damaged_page_fails_the_check_of_checksums() {
    let mut cluster = Cluster::builder(&pgreel_testkit::newest()).start();
    let table = cluster.sql("create table t as select 1 n; select pg_relation_filepath('t')");
    cluster.assert_checksums();
    cluster.stop();
    let path = cluster.data_dir().join(table);
    let mut bytes = std::fs::read(&path).unwrap();
    bytes[4000] ^= 1;
    std::fs::write(path, bytes).unwrap();
    cluster.start();
    cluster.assert_checksums();
}
