//! Where PostgreSQL must start so that it can pause.
//!
//! A server pauses at its target only if it takes queries by then, and otherwise promotes. It takes them once the WAL has
//! told it of every running transaction, which no checkpoint does while one has over 64 subtransactions.

use anyhow::Result;
use pgreel_base::{Error, ErrorKind};
use pgreel_history::{ClusterHistory, Goal, Plan};
use pgreel_wal::typed::{standby, xlog};
use pgreel_wal::{Lsn, Rmgr, Xid};

/// The last position from which recovery takes queries before it stops: a checkpoint's, or the backup's start.
fn last_start(plan: &Plan) -> Result<Option<Lsn>> {
    let checkpoints = plan.survey.checkpoints.iter().rev().map(|checkpoint| checkpoint.redo);
    // Every transaction before this one has ended by the stop.
    let mut ended_before: Option<Xid> = None;
    let mut to = plan.survey.replayed_to();
    for from in checkpoints.chain([plan.backup.start_lsn]) {
        // The transactions that the first list leaves out are all older than this.
        let mut unknown_before = None;
        let is_complete = plan.wal.find_record(from..to, |record| {
            if record.lsn() >= to {
                return None;
            }
            if (record.rmgr(), record.kind()) == (Rmgr::XLOG, xlog::CHECKPOINT_SHUTDOWN) {
                return Some(());
            }
            let running = standby::running_xacts(record).ok().flatten()?;
            unknown_before.get_or_insert(running.next_xid);
            ended_before = Some(ended_before.map_or(running.oldest_xid, |xid| xid.newer(running.oldest_xid)));
            (!running.overflowed).then_some(())
        })?;
        let have_ended =
            unknown_before.zip(ended_before).is_some_and(|(unknown, ended)| !ended.precedes(unknown));
        if is_complete.is_some() || have_ended {
            return Ok(Some(from));
        }
        to = from;
    }
    Ok(None)
}

/// A plan that can pause, from an older backup if need be, and its [`last_start`].
pub(super) fn plan(history: &ClusterHistory, goal: &Goal, first: Plan) -> Result<(Plan, Lsn)> {
    if let Some(start) = last_start(&first)? {
        return Ok((first, start));
    }
    let (inventory, broken) = (&history.inventory, history.broken_backups());
    let older = inventory.backups.iter().rev().filter(|backup| {
        let is_usable =
            !broken.contains_key(&backup.id) && (!goal.trusted_only || inventory.is_trusted(backup));
        goal.backup.is_none()
            && is_usable
            && backup.start_lsn < first.backup.start_lsn
            && first.wal.leads_from(backup)
    });
    for backup in older {
        let goal =
            Goal { backup: Some(backup.id.clone()), timeline: Some(first.wal.timeline()), ..goal.clone() };
        let plan = match Plan::make(history, &goal) {
            Err(error) if error.kind() == ErrorKind::Unreachable => break,
            plan => plan?,
        };
        // From an older backup, the same words can mean an earlier point.
        if plan.survey.replayed_to() != first.survey.replayed_to() {
            break;
        }
        if let Some(start) = last_start(&plan)? {
            return Ok((plan, start));
        }
    }
    Err(Error::new(ErrorKind::Unreachable, format!("PostgreSQL cannot pause at {}", first.achieved))
        .with_detail("It takes no queries by then, since a transaction with over 64 subtransactions is open from the backup on.")
        .with_hint("give --action promote or --action shutdown, or choose a later target.")
        .into())
}
