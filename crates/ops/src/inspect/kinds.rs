//! The names of record kinds, as `pg_waldump` prints them.

use pgreel_wal::typed::{xact, xlog};
use pgreel_wal::{Major, Record, Rmgr};

/// A record's kind without the bit that only says how a transaction's end is laid out.
#[inline]
pub(super) fn kind_of(record: &Record) -> u8 {
    if record.rmgr() == Rmgr::TRANSACTION { record.kind() & xact::KIND_MASK } else { record.kind() }
}

pub(super) fn name(major: Major, rmgr: Rmgr, kind: u8) -> String {
    // In the order of the kinds' numbers, with a dash for a number that is not used.
    let names = match rmgr {
        Rmgr::XLOG => {
            "CHECKPOINT_SHUTDOWN CHECKPOINT_ONLINE NOOP NEXTOID SWITCH BACKUP_END PARAMETER_CHANGE RESTORE_POINT \
             FPW_CHANGE END_OF_RECOVERY FPI_FOR_HINT FPI ASSIGN_LSN OVERWRITE_CONTRECORD CHECKPOINT_REDO \
             LOGICAL_DECODING_STATUS_CHANGE"
        }
        Rmgr::TRANSACTION => "COMMIT PREPARE ABORT COMMIT_PREPARED ABORT_PREPARED ASSIGNMENT INVALIDATION",
        Rmgr::STORAGE => "- CREATE TRUNCATE",
        Rmgr::CLOG | Rmgr::COMMIT_TS => "ZEROPAGE TRUNCATE",
        Rmgr::DATABASE => "CREATE_FILE_COPY CREATE_WAL_LOG DROP",
        Rmgr::TABLESPACE => "CREATE DROP",
        Rmgr::MULTIXACT => "ZERO_OFF_PAGE ZERO_MEM_PAGE CREATE_ID TRUNCATE_ID",
        Rmgr::RELMAP => "UPDATE",
        Rmgr::STANDBY => "LOCK RUNNING_XACTS INVALIDATIONS",
        Rmgr::HEAP2 if !major.has_one_prune_layout() => {
            "REWRITE PRUNE VACUUM FREEZE_PAGE VISIBLE MULTI_INSERT LOCK_UPDATED NEW_CID"
        }
        Rmgr::HEAP2 => {
            "REWRITE PRUNE_ON_ACCESS PRUNE_VACUUM_SCAN PRUNE_VACUUM_CLEANUP VISIBLE MULTI_INSERT LOCK_UPDATED NEW_CID"
        }
        Rmgr::HEAP => "INSERT DELETE UPDATE TRUNCATE HOT_UPDATE HEAP_CONFIRM LOCK INPLACE",
        Rmgr::BTREE => {
            "INSERT_LEAF INSERT_UPPER INSERT_META SPLIT_L SPLIT_R INSERT_POST DEDUP DELETE UNLINK_PAGE UNLINK_PAGE_META \
             NEWROOT MARK_PAGE_HALFDEAD VACUUM REUSE_PAGE META_CLEANUP"
        }
        Rmgr::HASH => {
            "INIT_META_PAGE INIT_BITMAP_PAGE INSERT ADD_OVFL_PAGE SPLIT_ALLOCATE_PAGE SPLIT_PAGE SPLIT_COMPLETE \
             MOVE_PAGE_CONTENTS SQUEEZE_PAGE DELETE SPLIT_CLEANUP UPDATE_META_PAGE VACUUM_ONE_PAGE"
        }
        Rmgr::GIN => {
            "- CREATE_PTREE INSERT SPLIT VACUUM_PAGE DELETE_PAGE UPDATE_META_PAGE INSERT_LISTPAGE DELETE_LISTPAGE VACUUM_DATA_LEAF_PAGE"
        }
        Rmgr::GIST => "PAGE_UPDATE DELETE PAGE_REUSE PAGE_SPLIT - - PAGE_DELETE ASSIGN_LSN",
        Rmgr::SEQUENCE => "LOG",
        Rmgr::SPGIST => {
            "- ADD_LEAF MOVE_LEAFS ADD_NODE SPLIT_TUPLE PICKSPLIT VACUUM_LEAF VACUUM_ROOT VACUUM_REDIRECT"
        }
        Rmgr::BRIN => "CREATE_INDEX INSERT UPDATE SAMEPAGE_UPDATE REVMAP_EXTEND DESUMMARIZE",
        Rmgr::REPLICATION_ORIGIN => "SET DROP",
        Rmgr::GENERIC => "Generic",
        Rmgr::LOGICAL_MESSAGE => "MESSAGE",
        _ => "",
    };
    let initialises = matches!(rmgr, Rmgr::HEAP | Rmgr::HEAP2 | Rmgr::BRIN) && kind & 0x80 != 0;
    let index = usize::from(if initialises { kind & 0x70 } else { kind } >> 4);
    match names.split(' ').nth(index).filter(|name| name.len() > 1 && exists(major, rmgr, kind)) {
        Some(name) => format!("{name}{}", if initialises { "+INIT" } else { "" }),
        None => format!("UNKNOWN ({kind:x})"),
    }
}

/// Whether `major` has a kind that is named above.
fn exists(major: Major, rmgr: Rmgr, kind: u8) -> bool {
    const VISIBLE: u8 = 0x40;
    const GIST_ASSIGN_LSN: u8 = 0x70;
    match (rmgr, kind) {
        (Rmgr::XLOG, xlog::ASSIGN_LSN) => major.assigns_lsns_in_xlog(),
        (Rmgr::XLOG, xlog::CHECKPOINT_REDO) => major.logs_redo_pointers(),
        (Rmgr::XLOG, xlog::DECODING_STATUS_CHANGE) => major.logs_decoding_status(),
        (Rmgr::HEAP2, VISIBLE) => !major.sets_visibility_with_changes(),
        (Rmgr::GIST, GIST_ASSIGN_LSN) => !major.assigns_lsns_in_xlog(),
        _ => true,
    }
}
