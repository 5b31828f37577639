//! Transaction ids as `pg_current_xact_id()` gives them, with an epoch that commit records leave out.

use std::num::ParseIntError;
use std::str::FromStr;

use pgreel_base::{Error, ErrorKind, Result, refused};
use pgreel_wal::typed::xlog::{self, Xlog};
use pgreel_wal::{Record, Xid};

use super::{Goal, Plan, Target};

/// A transaction id that may have its epoch in the high half.
#[derive(Clone, Copy, Debug)]
pub struct FullXid(u64);

impl FullXid {
    pub fn xid(self) -> Xid {
        Xid(self.0 as u32)
    }

    /// Absent for 0, since the WAL, `xmin` and the server's log show an id of any epoch so.
    pub fn epoch(self) -> Option<u32> {
        Some((self.0 >> 32) as u32).filter(|&epoch| epoch != 0)
    }
}

impl FromStr for FullXid {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<FullXid, ParseIntError> {
        text.parse().map(FullXid)
    }
}

impl Plan {
    /// Fails if the transaction that was found only shares the low half of its id with the wanted one.
    pub(super) fn ensure_epoch(&self, goal: &Goal) -> Result<()> {
        let (&Target::Xid(xid), Some(wanted), Some(stop)) = (&goal.target, goal.epoch, self.survey.stop)
        else {
            return Ok(());
        };
        let next_xid = |record: &Record| match xlog::parse(record).ok()??.widen() {
            Xlog::FullCheckpoint { checkpoint, .. } => Some(checkpoint.next_xid.get()),
            _ => None,
        };
        let from = self.survey.checkpoints.last().map_or(self.backup.start_lsn, |last| last.lsn);
        let next = self.wal.find_record(from..stop.end, next_xid)?.ok_or_else(|| {
            Error::new(ErrorKind::Damaged, format!("no checkpoint tells the epoch of transaction {xid}"))
        })?;
        // The last checkpoint before a transaction's end is less than 2³¹ ids away from it.
        let found = next.saturating_add_signed(xid.0.wrapping_sub(next as u32).cast_signed().into());
        let wanted = u64::from(wanted) << 32 | u64::from(xid.0);
        if found == wanted {
            return Ok(());
        }
        Err(refused!("transaction {wanted} was not found")
            .with_detail(format!(
                "The WAL after backup {} has transaction {found}, whose id differs only in its epoch.",
                self.backup.id
            ))
            .with_hint(
                "check the id. For a transaction of an earlier epoch, --backup names a backup before it.",
            ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_high_half_is_an_epoch() {
        let parts = |text: &str| text.parse().map(|id: FullXid| (id.epoch(), id.xid().0)).ok();
        assert_eq!(parts("4294967295"), Some((None, u32::MAX)));
        assert_eq!(parts("12884902649"), Some((Some(3), 761)));
        assert_eq!(parts("-1"), None);
    }
}
