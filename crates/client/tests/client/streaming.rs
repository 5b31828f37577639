//! Slots and WAL streams.

use std::time::Duration;
use std::{fs, thread};

use pgreel_client::{Event, Position, Replication, WalStream};
use pgreel_testkit::{Cluster, majors, newest};
use pgreel_wal::{Lsn, Timeline};

use crate::{fails, info, replication};

const PATIENCE: Duration = Duration::from_secs(60);
const NONE: Lsn = Lsn(0);

/// Collects WAL until `end`, or until the timeline ends.
fn collect(stream: &mut WalStream, end: Lsn) -> (Vec<u8>, Option<Position>) {
    let mut wal = Vec::new();
    while stream.received() < end {
        match stream.next(PATIENCE).unwrap() {
            Event::Wal { data, .. } => wal.extend_from_slice(data),
            Event::Keepalive { .. } => {}
            Event::EndOfTimeline(next) => return (wal, Some(next)),
            other => panic!("unexpected {other:?}"),
        }
    }
    (wal, None)
}

/// The bytes that the server has on disk, from its 1 MB segments.
fn on_disk(cluster: &Cluster, from: Position, length: usize) -> Vec<u8> {
    let segments = from.lsn.0 >> 20..=(from.lsn.0 + length as u64 - 1) >> 20;
    let read =
        |number| fs::read(cluster.wal_dir().join(format!("{:08X}{number:016X}", from.timeline.0))).unwrap();
    segments.map(read).collect::<Vec<_>>().concat()[from.lsn.0 as usize % (1 << 20)..][..length].to_vec()
}

#[test]
fn a_stream_carries_the_exact_wal_over_a_timeline_switch() {
    for postgres in majors() {
        let primary = Cluster::builder(&postgres).segment_size_mb(1).set("wal_keep_size", "64MB").start();
        let standby = primary.standby();
        let mut session = replication(&standby);
        assert_eq!(session.identify_system().unwrap().system_id, primary.system_id());
        assert_eq!(session.segment_size().unwrap().bytes(), 1 << 20);

        assert_eq!(session.read_slot("s").unwrap(), None);
        assert!(session.create_slot("s").unwrap());
        assert!(!session.create_slot("s").unwrap());
        let start = session.read_slot("s").unwrap().unwrap().restart.unwrap();
        assert_eq!(start.timeline, Timeline(1));

        let mut stream = session.start_replication(Some("s"), start.lsn, start.timeline).unwrap();
        primary.sql("create table t as select generate_series(1, 40000) n");
        standby.catch_up_with(&primary);
        standby.promote();
        let (wal, Some(next)) = collect(&mut stream, Lsn(u64::MAX)) else { unreachable!() };
        drop(stream);
        assert!(wal.len() > 2 << 20 && wal == on_disk(&primary, start, wal.len()));
        assert_eq!(next.timeline, Timeline(2));
        let history = session.timeline_history(next.timeline).unwrap();
        assert_eq!(history, fs::read(standby.wal_dir().join("00000002.history")).unwrap());
        let fields: Vec<&str> = str::from_utf8(&history).unwrap().split('\t').collect();
        assert_eq!((fields[0], fields[1].parse().ok()), ("1", Some(next.lsn)));

        let mut stream = session.start_replication(Some("s"), next.lsn, start.timeline).unwrap();
        assert_eq!(stream.next(PATIENCE).unwrap(), Event::EndOfTimeline(next));
        drop(stream);

        standby.sql("drop table t");
        let end = session.identify_system().unwrap().flushed;
        let mut stream = session.start_replication(Some("s"), next.lsn, next.timeline).unwrap();
        let (wal, _) = collect(&mut stream, end);
        assert!(wal == on_disk(&standby, next, wal.len()));
        stream.send_status(end, end, NONE);
        standby.wait_until("(select flush_lsn is not null from pg_stat_replication)");
        drop(stream);
        standby.wait_until("(select not active from pg_replication_slots)");
        let mut session = replication(&standby);
        assert_eq!(session.read_slot("s").unwrap().unwrap().restart.unwrap().lsn, end);
        assert!(session.drop_slot("s").unwrap());
        assert!(!session.drop_slot("s").unwrap());

        let mut stream = session.start_replication(None, Lsn(end.0 + (1 << 30)), next.timeline).unwrap();
        fails(stream.next(PATIENCE), "is ahead of the WAL flush position");
        drop(stream);
        assert!(session.create_slot("after").unwrap());
        assert_eq!(standby.sql("select slot_name, temporary from pg_replication_slots"), "after|f");
    }
}

#[test]
fn wal_that_a_dead_server_sent_is_read_though_no_report_reaches_it() {
    let mut cluster = Cluster::builder(&newest()).start();
    let mut session = replication(&cluster);
    let system = session.identify_system().unwrap();
    let mut stream = session.start_replication(None, system.flushed, system.timeline).unwrap();
    let end = cluster.sql("select pg_logical_emit_message(true, 'x', 'y')");
    cluster.wait_until(&format!("(select sent_lsn >= '{end}' from pg_stat_replication)"));
    cluster.kill();

    stream.send_status(system.flushed, system.flushed, NONE);
    collect(&mut stream, end.parse().unwrap());
    let lost = std::iter::repeat_with(|| stream.next(PATIENCE).map(drop)).find(Result::is_err);
    fails(lost.unwrap(), "connection");
}

#[test]
fn a_flush_report_releases_a_synchronous_commit_and_a_shutdown() {
    let mut cluster = Cluster::builder(&newest()).set("synchronous_standby_names", "witness").start();
    let mut session =
        Replication::connect(&info(&format!("{} application_name=witness", cluster.conninfo()))).unwrap();
    let system = session.identify_system().unwrap();
    let mut stream = session.start_replication(None, system.flushed, system.timeline).unwrap();

    stream.ping(system.flushed, system.flushed, NONE);
    while !matches!(stream.next(PATIENCE).unwrap(), Event::Keepalive { .. }) {}
    while stream.next(Duration::ZERO).unwrap() != Event::Idle {}
    while stream.next(Duration::from_millis(5)).unwrap() != Event::Idle {}

    thread::scope(|scope| {
        let commit = scope.spawn(|| cluster.sql("create table t ()"));
        let waiting = "exists (select from pg_stat_activity where wait_event = 'SyncRep')";
        cluster.wait_until(waiting);
        let end = cluster.sql("select pg_current_wal_flush_lsn()").parse().unwrap();
        collect(&mut stream, end);
        stream.send_status(end, system.flushed, NONE);
        cluster.wait_until(&format!("(select write_lsn = '{end}' from pg_stat_replication)"));
        cluster
            .wait_until("(select now() - reply_time between '-1 min' and '1 min' from pg_stat_replication)");
        assert_eq!(cluster.sql(format!("select {waiting}")), "t");
        stream.send_status(end, end, NONE);
        commit.join().unwrap();
    });

    thread::scope(|scope| {
        scope.spawn(|| cluster.stop());
        loop {
            match stream.next(PATIENCE).unwrap() {
                Event::Shutdown => break,
                Event::Idle => panic!("the server did not shut down"),
                _ => stream.send_status(stream.received(), stream.received(), NONE),
            }
        }
    });
    cluster.assert_clean_log(&[]);
}
