use pgreel_wal::typed::{database, storage, tablespace, xact, xlog};
use pgreel_wal::{Major, Rmgr};

use crate::{page, state};

/// Whether [`replay`](crate::replay) knows a kind of record, as [`Record::kind`](pgreel_wal::Record::kind) gives it.
///
/// A planner can use this to choose an earlier checkpoint before anything is written. A record of a known kind can
/// still turn out [unsupported](crate::RedoError::Unsupported), if its flags or its layout are new.
pub fn supports(major: Major, rmgr: Rmgr, kind: u8) -> bool {
    let known = match rmgr {
        Rmgr::XLOG => {
            (kind <= xlog::END_OF_RECOVERY && kind != xlog::NOOP)
                || kind == xlog::OVERWRITE_CONTRECORD
                || (kind == xlog::CHECKPOINT_REDO && major.logs_redo_pointers())
                || (kind == xlog::DECODING_STATUS_CHANGE && major.logs_decoding_status())
        }
        Rmgr::TRANSACTION => kind & xact::KIND_MASK <= xact::INVALIDATIONS,
        Rmgr::STORAGE => matches!(kind, storage::CREATE | storage::TRUNCATE),
        Rmgr::DATABASE => kind <= database::DROP,
        Rmgr::TABLESPACE => kind <= tablespace::DROP,
        // Locks, running transactions and invalidations.
        Rmgr::STANDBY => kind <= 0x20,
        Rmgr::RELMAP | Rmgr::LOGICAL_MESSAGE => kind == 0,
        _ => state::supports(rmgr, kind),
    };
    kind & 0x0F == 0 && (known || page::supports(major, rmgr, kind))
}
