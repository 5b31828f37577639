//! `expire --backup`: every backup stays but those that are named. Like the policy, this reads no store and no clock.

use pgreel_base::{Error, Result, refused};
use pgreel_repo::backup::{BackupId, BackupInfo};
use pgreel_wal::Timeline;

use super::choice::{Choice, Reason};
use super::no_such_backup;
use super::policy::Situation;

pub(super) fn choose<'a>(situation: &Situation<'a>, named: &[BackupId]) -> Result<Choice<'a>> {
    let (history, mut choice) = (situation.history, Choice::new(situation));
    let inventory = &history.inventory;
    choice.active.extend(history.timelines.iter().map(|wal| wal.timeline()));
    choice.keep_with_wal(inventory.backups.iter().filter(|info| !named.contains(&info.id)), Reason::NotNamed);
    for (id, _) in inventory.unreadable.iter().filter(|(id, _)| !named.contains(id)) {
        choice.keep(id, Reason::NotNamed);
    }
    choice.keep_ancestors(situation);

    for id in named {
        if inventory.backup(id).is_none() && !inventory.unreadable.iter().any(|(other, _)| other == id) {
            return Err(no_such_backup(&history.cluster, id));
        }
        if let Some(reason) = choice.reason(id) {
            return Err(is_needed(id, reason));
        }
    }
    for timeline in situation.live.iter().copied().chain(situation.new_timelines()) {
        ensure_reach(situation, timeline, named)?;
    }
    let sound = situation.sound();
    if let Some(last) = sound.last().filter(|_| sound.iter().all(|info| named.contains(&info.id))) {
        return Err(take_another(refused!("backup {} is the last that can be restored", last.id)));
    }
    Ok(choice)
}

fn is_needed(id: &BackupId, reason: Reason) -> Error {
    match reason {
        Reason::Pinned => {
            refused!("backup {id} is pinned").with_hint(format!("`pgreel unpin {id}` releases it."))
        }
        Reason::InUse => {
            refused!("backup {id} is in use by running work").with_hint("run this again when that has ended.")
        }
        _ => refused!("an unconfirmed synthetic backup descends from backup {id}")
            .with_hint("confirm that one with `pgreel drill --compare`, or expire it too."),
    }
}

/// Fails unless the backups that stay recover as far along a timeline as all do, and as far without corrupt pages.
fn ensure_reach(situation: &Situation, timeline: Timeline, named: &[BackupId]) -> Result<()> {
    let Some(wal) = situation.history.wal(timeline) else { return Ok(()) };
    let (stretches, leading) = (situation.history.sound(wal), situation.leading_to(timeline));
    let reach = |info: &&BackupInfo| stretches.get(&info.start_lsn).map(|stretch| stretch.end);
    let intact = leading.iter().copied().filter(|info| info.corrupt_pages == 0).collect();
    for (backups, what) in [(&leading, "the last"), (&intact, "the last without corrupt pages")] {
        let staying = backups.iter().filter(|info| !named.contains(&info.id)).filter_map(reach).max();
        if let Some(needed) = backups.iter().rfind(|info| reach(info) > staying) {
            let id = &needed.id;
            return Err(take_another(refused!(
                "backup {id} is {what} that reaches its part of timeline {timeline}"
            )));
        }
    }
    Ok(())
}

fn take_another(error: Error) -> Error {
    error.with_hint("take a good backup first, with `pgreel backup`.")
}
