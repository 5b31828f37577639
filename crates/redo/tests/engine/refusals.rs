//! Replay never guesses.

use pgreel_datadir::{Tablespace, page};
use pgreel_redo::{Directory, RedoError, supports};
use pgreel_wal::typed::{storage, tablespace, xlog};
use pgreel_wal::write::{NewBlock, NewRecord};
use pgreel_wal::{Fork, Lsn, Major, Rmgr};
use zerocopy::IntoBytes;

use crate::fixture::{Backup, Plan, TABLE, Wal, page_with, path, replay};

#[test]
fn a_record_of_an_unknown_form_is_left_to_postgres() {
    let block = [NewBlock::new(0, TABLE, 0)];
    for record in [
        NewRecord::new(Rmgr(128), 0),
        NewRecord::new(Rmgr::XLOG, 0xC0),
        NewRecord::new(Rmgr::BTREE, 0xF0),
        NewRecord::new(Rmgr::STANDBY, 0).blocks(&block),
        NewRecord::new(Rmgr::CLOG, 0).main_data(&[0; 4]),
        NewRecord::new(Rmgr::MULTIXACT, 0x20).main_data(&[1; 20]),
        NewRecord::new(Rmgr::RELMAP, 0).main_data(&[0; 12]),
        NewRecord::new(Rmgr::STORAGE, storage::TRUNCATE).main_data(&[8; 20]),
        NewRecord::new(Rmgr::TRANSACTION, 0x10).main_data(&[0; 72]),
        NewRecord::new(Rmgr::TRANSACTION, 0x80).main_data(&[0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0]),
    ] {
        let mut wal = Wal::new();
        let at = wal.append(record);
        let error = Backup::new().replay(wal).unwrap_err();
        assert!(matches!(error, RedoError::Unsupported { lsn, .. } if lsn == at), "{record:?}: {error}");
    }
    assert!(!supports(Major::V18, Rmgr(128), 0));
    assert!(supports(Major::V19, Rmgr::XLOG, xlog::DECODING_STATUS_CHANGE));
    assert!(!supports(Major::V18, Rmgr::XLOG, xlog::DECODING_STATUS_CHANGE));
    assert!(supports(Major::V18, Rmgr::HEAP2, 0x40) && !supports(Major::V19, Rmgr::HEAP2, 0x40));
    assert!(supports(Major::V17, Rmgr::XLOG, xlog::CHECKPOINT_REDO));
    assert!(!supports(Major::V16, Rmgr::XLOG, xlog::CHECKPOINT_REDO));
}

#[test]
fn records_from_the_redo_pointer_on_are_not_looked_into() {
    let (backup, mut wal) = (Backup::new(), Wal::new());
    let redo = wal.checkpoint();
    wal.record(Rmgr(128), 0, &[]);
    wal.image(TABLE, 0, [1; 4]);
    let (bytes, plan) = wal.finish();
    let handover = replay(&backup.storage(), &bytes, &Plan { redo, checkpoint: redo, ..plan }).unwrap();
    assert_eq!((handover.label.start, handover.control.checkpoint_lsn()), (redo, redo));
    assert!(handover.label.from_standby && handover.control.min_recovery_point() > redo);
    assert_eq!(backup.lengths(TABLE), []);
}

#[test]
fn a_damaged_page_is_never_given_a_good_checksum() {
    let damaged = || {
        let backup = Backup::new();
        backup.put(TABLE, Fork::Main, 0, page_with([1; 4]));
        backup.write(&path(TABLE, Fork::Main, 0), 8100, b"rot");
        backup
    };
    let (backup, mut wal) = (damaged(), Wal::new());
    wal.edit(TABLE, 0, 0, 2);
    assert!(matches!(backup.replay(wal), Err(RedoError::DamagedPage { block: 0, .. })));
    assert!(!page::verify(&backup.page(TABLE, 0), 0));

    // A page that was torn by the backup is replaced by its image.
    let (backup, mut wal) = (damaged(), Wal::new());
    wal.image(TABLE, 0, [2; 4]);
    wal.edit(TABLE, 0, 0, 3);
    backup.replay(wal).unwrap();
    assert!(page::verify(&backup.page(TABLE, 0), 0));
}

#[test]
fn a_page_may_be_missing_only_if_it_goes_away_before_the_backup_ends() {
    let outcome = |then: fn(&mut Wal)| {
        let mut wal = Wal::during_backup();
        wal.memory = 0;
        wal.edit(TABLE, 5, 0, 1);
        wal.overflow();
        then(&mut wal);
        wal.end_backup();
        Backup::new().replay(wal)
    };
    assert_eq!(outcome(|wal| wal.truncate(TABLE, 5)).unwrap().statistics.changes_applied, 3 + 33);
    outcome(|wal| wal.drop_relation(TABLE)).unwrap();
    outcome(|wal| wal.drop_database(TABLE.database)).unwrap();
    assert!(matches!(outcome(|wal| wal.truncate(TABLE, 6)), Err(RedoError::MissingPage { block: 5, .. })));
    assert!(matches!(outcome(|wal| wal.drop_database(55)), Err(RedoError::MissingPage { block: 5, .. })));
}

#[test]
fn a_plan_that_does_not_fit_the_wal_is_refused() {
    let message = |wal: Wal, change: fn(&mut Vec<u8>, &mut Plan)| {
        let (mut bytes, mut plan) = wal.finish();
        change(&mut bytes, &mut plan);
        replay(&Backup::new().storage(), &bytes, &plan).unwrap_err().to_string()
    };
    for (found, expected) in [
        (message(Wal::during_backup(), |_, _| ()), "before the end of the backup"),
        (message(Wal::new(), |_, plan| plan.redo.0 -= 8), "there is no checkpoint at"),
        (message(Wal::new(), |_, plan| plan.redo = Lsn(8)), "there is no checkpoint at"),
        (message(Wal::new(), |_, plan| plan.options.label.start.0 += 8), "no record at the backup's start"),
        (message(Wal::new(), |_, plan| plan.options.label.from_standby = true), "from a standby"),
        (message(Wal::new(), |bytes, _| bytes[24] ^= 1), "another cluster"),
        (message(Wal::new(), |bytes, _| bytes[100] ^= 1), "wrong CRC"),
        (message(Wal::new(), |bytes, _| bytes.clear()), "the WAL ends before"),
    ] {
        assert!(found.contains(expected), "{found}");
    }

    let mut wal = Wal::new();
    let other = wal.record(Rmgr::STANDBY, 0, &[]);
    let (bytes, plan) = wal.finish();
    let error = replay(&Backup::new().storage(), &bytes, &Plan { redo: other, ..plan }).unwrap_err();
    assert!(error.to_string().contains("there is no checkpoint at"), "{error}");
}

#[test]
fn minimal_wal_is_refused() {
    let mut wal = Wal::new();
    let at = wal.record(Rmgr::XLOG, xlog::PARAMETER_CHANGE, [100u32, 8, 0, 0, 64, 0, 0].as_bytes());
    assert!(matches!(Backup::new().replay(wal), Err(RedoError::MinimalWal(lsn)) if lsn == at));
}

#[test]
fn a_new_tablespace_goes_where_the_caller_says_or_nowhere() {
    let backup = Backup::new();
    let original = backup.path("original");
    let wal = || {
        let mut wal = Wal::new();
        let data = [&77u32.to_le_bytes(), original.to_str().unwrap().as_bytes(), &[0]].concat();
        wal.record(Rmgr::TABLESPACE, tablespace::CREATE, &data);
        wal.image(pgreel_wal::RelFile { tablespace: 77, ..TABLE }, 0, [1; 4]);
        wal
    };
    let refusing = Directory::new(backup.path(""), |_, _| Err(std::io::Error::other("in use"))).unwrap();
    let (bytes, plan) = wal().finish();
    assert!(matches!(replay(&refusing, &bytes, &plan), Err(RedoError::Storage { .. })));

    let handover = backup.replay(wal()).unwrap();
    assert!(backup.path("elsewhere/77/PG_18_202506291/5/16384").is_file());
    assert!(!original.exists());
    assert_eq!(handover.tablespaces, [Tablespace { oid: 77, location: original }]);
}
