//! Compares control files, field by field. A wrong counter there loses rows without any error.

use pgreel_datadir::ControlFile;
use pgreel_wal::typed::xlog::FullCheckpoint;

use super::{Difference, Mismatch};

/// How far two servers that replayed the same WAL and then promoted agree on a field of their last checkpoint.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Agreement {
    Always,
    /// PostgreSQL takes this from the checkpoint that it starts at, and may ignore it in those that it replays.
    UnlessStale,
    /// It agrees where recovery ends, and then follows what the server does.
    AtPromotion,
    /// The WAL does not decide it.
    Never,
}

type Field = (&'static str, Agreement, fn(&FullCheckpoint) -> u64);

/// By the names that `pg_controldata` prints.
const CHECKPOINT_FIELDS: &[Field] = &[
    ("REDO location", Agreement::AtPromotion, |it| it.redo.get()),
    ("TimeLineID", Agreement::Never, |it| it.timeline.get().into()),
    ("PrevTimeLineID", Agreement::AtPromotion, |it| it.previous_timeline.get().into()),
    ("time of the checkpoint", Agreement::Never, |it| it.time.get().cast_unsigned()),
    ("full_page_writes", Agreement::Always, |it| it.full_page_writes.into()),
    ("the checkpoint's wal_level", Agreement::Always, |it| it.wal_level.get().into()),
    ("logical decoding", Agreement::AtPromotion, |it| it.logical_decoding.into()),
    ("NextXID", Agreement::Always, |it| it.next_xid.get()),
    ("NextOID", Agreement::Always, |it| it.next_oid.get().into()),
    ("NextMultiXactId", Agreement::Always, |it| it.next_multi.get().into()),
    ("NextMultiOffset", Agreement::Always, |it| it.next_multi_offset.get()),
    ("oldestXID", Agreement::Always, |it| it.oldest_xid.get().into()),
    ("oldestXID's DB", Agreement::UnlessStale, |it| it.oldest_xid_database.get().into()),
    ("oldestActiveXID", Agreement::Always, |it| it.oldest_active_xid.get().into()),
    ("oldestMultiXid", Agreement::Always, |it| it.oldest_multi.get().into()),
    ("oldestMulti's DB", Agreement::UnlessStale, |it| it.oldest_multi_database.get().into()),
    ("oldestCommitTsXid", Agreement::UnlessStale, |it| it.oldest_commit_ts_xid.get().into()),
    ("newestCommitTsXid", Agreement::Always, |it| it.newest_commit_ts_xid.get().into()),
];

/// How a control file that pgreel wrote differs from the one that it should be. Every byte counts.
pub fn compare_control_files(native: &ControlFile, expected: &ControlFile) -> Vec<Difference> {
    let pairs = named_fields(native).into_iter().zip(named_fields(expected));
    let mut mismatches: Vec<Mismatch> = pairs
        .filter(|(ours, theirs)| ours != theirs)
        .map(|((name, native), (_, stock))| Mismatch::Field { name, native, stock })
        .collect();
    if mismatches.is_empty() {
        let (ours, theirs) = (native.to_bytes(), expected.to_bytes());
        let offset = ours.iter().zip(&theirs).position(|(ours, theirs)| ours != theirs);
        mismatches.extend(offset.map(|offset| Mismatch::Contents { page: 0, offset }));
    }
    mismatches
        .into_iter()
        .map(|mismatch| Difference { path: ControlFile::PATH.to_owned(), mismatch })
        .collect()
}

fn named_fields(control: &ControlFile) -> Vec<(&'static str, u64)> {
    let mut fields = vec![
        ("the system identifier", control.system_id()),
        ("the cluster's state", control.state() as u64),
        ("the checkpoint's location", control.checkpoint_lsn().0),
        ("the minimum recovery point", control.min_recovery_point().0),
        ("the minimum recovery point's timeline", control.min_recovery_timeline().0.into()),
        ("data_checksums", control.checksums_enabled().into()),
        ("wal_level", control.parameters().wal_level.get().into()),
        ("wal_log_hints", control.wal_log_hints().into()),
        ("track_commit_timestamp", control.track_commit_timestamp().into()),
    ];
    fields.extend(control.limits().map(|(name, limit)| (name, limit.into())));
    fields.extend(CHECKPOINT_FIELDS.iter().map(|(name, _, read)| (*name, read(control.checkpoint()))));
    fields
}

/// How a seal differs from the checkpoint with which PostgreSQL ended recovery at the same record. Only the time and the
/// number of the new timeline are not compared. Both must have begun with the same backup.
pub fn compare_seal(seal: &FullCheckpoint, stock: &FullCheckpoint) -> Vec<Difference> {
    let compared = CHECKPOINT_FIELDS.iter().filter(|(_, agreement, _)| *agreement != Agreement::Never);
    let different = compared.filter(|(_, _, read)| read(seal) != read(stock));
    different
        .map(|&(name, _, read)| Mismatch::Field { name, native: read(seal), stock: read(stock) })
        .map(|mismatch| Difference { path: ControlFile::PATH.to_owned(), mismatch })
        .collect()
}

/// How the shutdown checkpoints of two promoted servers differ. `handover` is the last checkpoint record that native
/// replay took in.
pub(super) fn compare_shutdown_checkpoints(
    native: &FullCheckpoint,
    stock: &FullCheckpoint,
    handover: &FullCheckpoint,
) -> Vec<Mismatch> {
    let mut mismatches = Vec::new();
    for &(name, agreement, read) in CHECKPOINT_FIELDS {
        let may_differ = match agreement {
            Agreement::Always => false,
            Agreement::UnlessStale => read(native) == read(handover),
            Agreement::AtPromotion | Agreement::Never => true,
        };
        if read(native) != read(stock) && !may_differ {
            mismatches.push(Mismatch::Field { name, native: read(native), stock: read(stock) });
        }
    }
    mismatches
}

#[cfg(test)]
mod tests {
    use zerocopy::{FromZeros, IntoBytes};

    use super::*;

    #[test]
    fn every_field_of_a_checkpoint_is_named() {
        let is_read = |index: &usize| {
            let mut checkpoint = FullCheckpoint::new_zeroed();
            checkpoint.as_mut_bytes()[*index] = 1;
            CHECKPOINT_FIELDS.iter().any(|(_, _, read)| read(&checkpoint) != 0)
        };
        let unread: Vec<usize> = (0..size_of::<FullCheckpoint>()).filter(|index| !is_read(index)).collect();
        // Padding.
        assert_eq!(unread, (17..20).chain(25..32).chain(92..96).collect::<Vec<_>>());
    }
}
