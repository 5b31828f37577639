use std::fs;

use crate::{Recording, Shutdown, Workload};

/// Prepared transactions, subtransactions, origins and commit times, over restarts that change settings and a crash
/// in the middle of a record.
pub const TRANSACTIONS: Workload =
    Workload { name: "transactions", sources: &[include_str!("transactions.rs")], prepare, load };

const BEFORE: &str = "
create table ledger (n int primary key, note text);
insert into ledger select generate_series(1, 1000);
begin; update ledger set note = 'old' where n = 1; prepare transaction 'old, committed';
begin; update ledger set note = 'old' where n = 2; prepare transaction 'old, left open';
select pg_replication_origin_create('old');
select pg_replication_origin_advance('old', '0/100');";

const ROUND: &str = r"
do $$ begin
  for i in 1..200 loop
    begin
      update ledger set note = i where n = 100 + i;
      if i % 7 = 0 then raise exception 'undo'; end if;
    exception when raise_exception then end;
  end loop;
end $$;
begin; select from ledger where n > 900 for key share; savepoint s; update ledger set note = 'x' where n > 950; commit;
begin; savepoint s; insert into ledger values (0); rollback;
create table victim as select 1 as n;
begin; drop table victim; savepoint s; update ledger set note = 'p' where n = 3; prepare transaction 'drops';
commit prepared 'drops';
begin; create table stillborn as select 1 as n; prepare transaction 'creates';
rollback prepared 'creates';
select pg_create_restore_point('passed');
select pg_logical_emit_message(true, 'test', 'transactional'), pg_logical_emit_message(false, 'test', 'not');";

const ORIGINS: &str = "
select pg_replication_origin_create(name) from unnest(array['dropped', 'commits', 'prepares', 'rewound']) name;
select pg_replication_origin_advance('dropped', '0/10');
select pg_replication_origin_advance('rewound', '0/900');
select pg_replication_origin_advance('rewound', '0/800');
select pg_replication_origin_drop('dropped');
select pg_replication_origin_session_setup('commits');
begin; select pg_replication_origin_xact_setup('0/300', '2020-02-02'); create table from_afar (); commit;
begin; select pg_replication_origin_xact_setup('0/200', '2020-01-01'); insert into ledger values (-1); commit;
select pg_replication_origin_session_reset();
select pg_replication_origin_session_setup('prepares');
begin; select pg_replication_origin_xact_setup('0/400', '2020-03-03'); insert into ledger values (-2);
prepare transaction 'from afar, aborted';
select pg_replication_origin_xact_setup('0/500', '2020-04-04');
rollback prepared 'from afar, aborted';
begin; select pg_replication_origin_xact_setup('0/600', '2020-05-05'); insert into ledger values (-3);
prepare transaction 'from afar, left open';";

fn prepare(run: &mut Recording) {
    restart_with(run, "track_commit_timestamp = on");
    run.script(BEFORE);
}

fn load(run: &mut Recording) {
    run.script(ROUND);
    run.sql("commit prepared 'old, committed'");
    restart_with(run, "track_commit_timestamp = off");
    run.script(ROUND);
    crash_in_a_record(run);

    let usual = run.sql("show full_page_writes");
    for value in [if usual == "on" { "off" } else { "on" }, &usual] {
        run.sql(format!("alter system set full_page_writes = {value}"));
        run.reload();
        run.sql("checkpoint");
    }

    run.sql("alter system set wal_level = logical; alter system set max_connections = 120");
    restart_with(run, "track_commit_timestamp = on");
    run.script(ROUND);
    run.script(ORIGINS);
    run.sql("checkpoint");
    run.script(ROUND);
    run.sql("begin; update ledger set note = 'new' where n = 4; prepare transaction 'new, left open'");
}

fn restart_with(run: &mut Recording, setting: &str) {
    run.sql(format!("alter system set {setting}"));
    run.cluster.restart();
}

/// Loses the end of a record whose beginning is in a finished segment.
fn crash_in_a_record(run: &mut Recording) {
    // No page may be written with changes from the WAL that is about to be lost.
    restart_with(run, "autovacuum = off");
    run.archive_now();
    run.sql(
        "select pg_logical_emit_message(true, 'test', repeat('x', setting::int * 5 / 4))
             from pg_settings where name = 'wal_segment_size'",
    );
    let last = run.sql("select pg_walfile_name(pg_current_wal_insert_lsn())");
    run.cluster.shut_down(Shutdown::Immediate);
    fs::remove_file(run.wal_dir().join(last)).expect("remove the last segment");
    run.cluster.start();
}
