//! Work that need not be done is not done.

use crate::fixture::{Backup, CONTENT, TABLE, Wal, page_with, rel};
use pgreel_wal::Fork;

#[test]
fn a_page_is_written_once_and_read_only_if_no_image_replaces_it() {
    let (backup, mut wal) = (Backup::new(), Wal::new());
    (0..2).for_each(|block| backup.put(TABLE, Fork::Main, block, page_with([0; 4])));
    for value in 1..=100 {
        wal.edit(TABLE, 0, 0, value);
        wal.edit(TABLE, 1, 0, value);
    }
    wal.image(TABLE, 1, [9; 4]);
    let statistics = backup.replay(wal).unwrap().statistics;
    assert_eq!((statistics.pages_read, statistics.pages_written, statistics.changes_skipped()), (1, 2, 100));
    assert_eq!([0, 1].map(|block| backup.page(TABLE, block)[CONTENT]), [100, 9]);
}

#[test]
fn a_database_that_is_dropped_is_never_written() {
    let (backup, mut wal) = (Backup::new(), Wal::new());
    backup.put(rel(1, 1), Fork::Main, 0, page_with([0; 4]));
    wal.copy_database(1, 2);
    (1..500).for_each(|number| wal.image(rel(2, number), 0, [1; 4]));
    wal.drop_database(2);
    let statistics = backup.replay(wal).unwrap().statistics;
    assert_eq!((statistics.changes, statistics.changes_applied, statistics.batches), (499, 0, 1));
    assert!(!backup.path("base/2").exists());
}

#[test]
fn relations_that_a_filter_leaves_out_are_not_touched() {
    let (backup, mut wal, other) = (Backup::new(), Wal::new(), rel(6, 1));
    backup.put(other, Fork::Main, 0, page_with([1; 4]));
    wal.image(TABLE, 0, [2; 4]);
    wal.image(other, 0, [2; 4]);
    wal.truncate(other, 0);
    wal.drop_relation(other);
    let (bytes, mut plan) = wal.finish();
    plan.options.filter = Some(pgreel_redo::Filter::new(|rel| rel == TABLE));
    crate::fixture::replay(&backup.storage(), &bytes, &plan).unwrap();
    assert_eq!([TABLE, other].map(|rel| backup.page(rel, 0)[CONTENT]), [2, 1]);
}

#[test]
fn less_memory_means_more_batches() {
    let batches = |memory| {
        let mut wal = Wal::new();
        (0..20_000).for_each(|turn| wal.image(TABLE, turn % 10, [1; 4]));
        wal.memory = memory;
        Backup::new().replay(wal).unwrap().statistics.batches
    };
    // The records take 5 MB, and two batches share what the workers' buffers leave.
    assert_eq!(batches(64 << 20), 1);
    assert!(batches(2 << 20) >= 10);
}
