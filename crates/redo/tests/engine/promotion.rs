//! What the comparison of two promoted servers, and of control files, finds beyond pages.

use pgreel_datadir::{ControlFile, page};
use pgreel_redo::{Promotion, compare_control_files, compare_promoted};
use pgreel_wal::typed::xlog::FullCheckpoint;
use pgreel_wal::{Fork, Lsn, crc32c};

use crate::fixture::{Backup, TABLE, control, page_with};

fn control_with(change: impl FnOnce(&mut FullCheckpoint)) -> ControlFile {
    let (mut control, mut checkpoint) = (control(), *control().checkpoint());
    change(&mut checkpoint);
    control.set_restartpoint(&checkpoint, Lsn(8), Lsn(16));
    control
}

/// The fixture's control file with one byte changed, and a right CRC.
fn control_with_byte(offset: usize, value: u8) -> ControlFile {
    const CRC: usize = 292;
    let mut bytes = control().to_bytes();
    bytes[offset] = value;
    let crc = crc32c(&bytes[..CRC]).to_le_bytes();
    bytes[CRC..][..4].copy_from_slice(&crc);
    ControlFile::parse(&bytes).unwrap()
}

/// What differs between two equal directories after `change`, which is given the native one first.
fn differences(wal_log_hints_changed: bool, change: impl FnOnce(&Backup, &Backup)) -> Vec<String> {
    let sides = [Backup::new(), Backup::new()];
    sides.iter().for_each(|side| side.write(ControlFile::PATH, 0, &control().to_bytes()));
    change(&sides[0], &sides[1]);
    let promotion = Promotion { minor: 6, handover: *control().checkpoint(), wal_log_hints_changed };
    let comparison = compare_promoted(&sides[0].path(""), &sides[1].path(""), &promotion).unwrap();
    comparison.differences.iter().map(ToString::to_string).collect()
}

#[test]
fn a_counter_differs_unless_postgres_may_have_ignored_it() {
    let on_side = |index: usize, change: fn(&mut FullCheckpoint)| {
        differences(false, |ours, theirs| {
            [ours, theirs][index].write(ControlFile::PATH, 0, &control_with(change).to_bytes());
        })
    };
    let counters: [fn(&mut FullCheckpoint); 7] = [
        |it| it.next_xid += 1 << 32,
        |it| it.next_oid += 1,
        |it| it.next_multi += 1,
        |it| it.next_multi_offset += 1,
        |it| it.oldest_xid += 1,
        |it| it.oldest_multi += 1,
        |it| it.newest_commit_ts_xid += 1,
    ];
    for change in counters {
        assert_eq!((on_side(0, change).len(), on_side(1, change).len()), (1, 1));
    }
    let ignored: [fn(&mut FullCheckpoint); 3] = [
        |it| it.oldest_xid_database += 1,
        |it| it.oldest_multi_database += 1,
        |it| it.oldest_commit_ts_xid += 1,
    ];
    for change in ignored {
        assert_eq!((on_side(0, change).len(), on_side(1, change).len()), (1, 0));
    }
    assert_eq!(on_side(0, |it| it.time += 1), [""; 0]);
}

#[test]
fn both_sides_have_every_prepared_transaction_and_commit_time() {
    assert_eq!(
        differences(false, |ours, _| ours.write("pg_twophase/01", 0, &[1])),
        ["pg_twophase/01: exists only after native replay"]
    );
    assert_eq!(differences(false, |ours, _| ours.write("pg_commit_ts/0000", 0, &[0; 8192])), [""; 0]);
    assert_eq!(differences(false, |ours, _| ours.write("pg_commit_ts/0000", 0, &[1; 8192])).len(), 1);
    assert_eq!(differences(false, |_, theirs| theirs.write("pg_commit_ts/0000", 0, &[0; 8192])).len(), 1);
}

#[test]
fn a_visible_page_may_have_a_later_lsn_only_where_wal_log_hints_explains_it() {
    const CHECKSUM_VERSION: usize = 252;
    let count = |changed: bool, checksums: u8, content: u8| {
        let found = differences(changed, |ours, theirs| {
            ours.write(ControlFile::PATH, 0, &control_with_byte(CHECKSUM_VERSION, checksums).to_bytes());
            for (side, lsn, content) in [(ours, 2, content), (theirs, 1, 0)] {
                let mut visible = page_with([content; 4]);
                page::header_mut(&mut visible).flags.set(0x0004);
                visible[4] = lsn;
                side.put(TABLE, Fork::Main, 0, visible);
            }
        });
        found.len()
    };
    assert_eq!([count(true, 0, 0), count(false, 0, 0), count(true, 1, 0), count(true, 0, 9)], [0, 1, 1, 1]);
}

#[test]
fn every_byte_of_a_control_file_counts() {
    const UNLOGGED_LSN: usize = 128;
    let against = |ours: ControlFile, theirs: ControlFile| -> Vec<String> {
        compare_control_files(&ours, &theirs).iter().map(ToString::to_string).collect()
    };
    assert_eq!(against(control(), control()), [""; 0]);
    assert_eq!(
        against(control_with(|it| it.next_oid.set(7)), control_with(|it| it.next_oid.set(9))),
        ["global/pg_control: NextOID is 7 instead of 9"]
    );
    assert_eq!(
        against(control_with_byte(UNLOGGED_LSN, 0x77), control()),
        ["global/pg_control: page 0 differs from byte 128"]
    );
}
