//! Which timeline a plan follows, and which backup it starts from.

use pgreel_base::{Error, ErrorKind, Result, unless_lost};
use pgreel_repo::backup::BackupInfo;

use super::{AtGap, Goal, Plan, Survey, Target};
use crate::branches::ensure_unrivalled;
use crate::{ClusterHistory, TimelineWal, postgres_time, wal_time};

fn unreachable(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unreachable, message)
}

/// The backup that was asked for, or else those that may be used by default. Oldest first.
pub(super) fn usable_backups<'a>(history: &'a ClusterHistory, goal: &Goal) -> Result<Vec<&'a BackupInfo>> {
    let inventory = &history.inventory;
    if let Some(id) = &goal.backup {
        if let Some((_, error)) = inventory.unreadable.iter().find(|(damaged, _)| damaged == id) {
            return Err(error.clone());
        }
        let absent = || {
            unreachable(format!("there is no backup {id}"))
                .with_hint("`pgreel status` lists the backups. One of another cluster needs --cluster.")
        };
        return Ok(vec![inventory.backup(id).ok_or_else(absent)?]);
    }
    let backups: Vec<_> = inventory
        .backups
        .iter()
        .filter(|backup| !goal.trusted_only || inventory.is_trusted(backup))
        .collect();
    match inventory.unreadable.first() {
        _ if !backups.is_empty() => Ok(backups),
        Some((_, error)) => Err(error.clone()),
        None => Err(unreachable("this cluster has no backup to restore").with_hint(
            "`pgreel backup` takes one. Those from before a pg_upgrade need --cluster, which `pgreel status` shows.",
        )),
    }
}

/// The timeline that was asked for, or else the latest. For a named backup it is the latest that the backup leads to.
pub(super) fn choose_wal<'a>(
    history: &'a ClusterHistory,
    backups: &[&BackupInfo],
    goal: &Goal,
) -> Result<&'a TimelineWal> {
    let is_led_to = |wal: &&TimelineWal| backups.iter().any(|backup| wal.leads_from(backup));
    if goal.backup.is_some()
        && goal.timeline.is_none()
        && history.without_history.last() < history.newest_timeline().as_ref()
    {
        let (known, abandoned) = (history.inventory.timelines(), &history.inventory.abandoned);
        let led_to = history.timelines.iter().filter(|wal| known.contains(&wal.timeline())).filter(is_led_to);
        if let Some(latest) =
            led_to.clone().max_by_key(|wal| (!abandoned.contains(&wal.timeline()), wal.timeline()))
        {
            let mut rivals = history.rivals()?;
            rivals.retain(|rival| {
                rival.timeline != latest.timeline()
                    && led_to.clone().any(|wal| wal.timeline() == rival.timeline)
            });
            return ensure_unrivalled(&rivals).map(|()| latest);
        }
    }
    let wal = history.choose_timeline(goal.timeline)?;
    if is_led_to(&wal) {
        return Ok(wal);
    }
    let subject = if let [only] = backups {
        format!("backup {} does not lead", only.id)
    } else {
        "no backup leads".into()
    };
    Err(unreachable(format!("{subject} to timeline {}", wal.timeline()))
        .with_detail("A timeline can only be reached from a backup that ended before it branched off.")
        .with_hint("`pgreel status` shows each timeline with its backups, and --timeline chooses one."))
}

/// A plan from the newest backup from which the target is reached. If there is none, from the newest before the target.
pub(super) fn choose_backup(
    history: &ClusterHistory,
    mut wal: TimelineWal,
    backups: &[&BackupInfo],
    goal: &Goal,
) -> Result<Plan> {
    let leading = backups.iter().copied().filter(|backup| wal.leads_from(backup));
    let (mut sound, failed): (Vec<_>, Vec<_>) =
        leading.partition(|backup| goal.backup.is_some() || !history.failed.contains_key(&backup.id));
    sound.sort_by_key(|backup| backup.end_lsn);
    sound.reverse();
    loop {
        let (backup, survey) = newest_before_target(&wal, &sound, goal).map_err(|error| match failed.last() {
            Some(last) if error.kind() == ErrorKind::Unreachable => failed
                .iter()
                .fold(error, |error, it| error.with_detail(format!("Backup {} is passed over: {}.", it.id, history.failed[&it.id])))
                .with_hint(format!("`pgreel verify` clears what has been mended. `--backup {}` tries that one all the same.", last.id)),
            _ => error,
        })?;
        // Summaries cannot show that a stored copy has rotted, and recovery must not run into one.
        if goal.at_gap == AtGap::Stop && wal.find_rot(wal.numbers(backup.start_lsn..survey.read_to()))? {
            continue;
        }
        return Ok(Plan {
            wal,
            backup: backup.clone(),
            survey,
            target: goal.target.clone(),
            exclusive: goal.exclusive,
            achieved: goal.target.clone(),
        });
    }
}

fn newest_before_target<'a>(
    wal: &TimelineWal,
    newest_first: &[&'a BackupInfo],
    goal: &Goal,
) -> Result<(&'a BackupInfo, Survey)> {
    let mut search_to =
        wal.last().ok_or_else(|| unreachable("none of the WAL that the backup needs is archived"))?;
    let (mut fallback, mut is_inside_a_backup, mut lacking) = (None, false, Vec::new());
    for &backup in newest_first {
        if is_after_target(wal, backup, &goal.target)? {
            continue;
        }
        let survey = Survey::take(wal, backup, &goal.target, goal.exclusive, search_to)?;
        match survey.stop {
            Some(stop) if survey.before_drop.unwrap_or(stop.replayed_to()) < backup.end_lsn => {
                is_inside_a_backup = true
            }
            Some(_) => return Ok((backup, survey)),
            None if survey.reached < backup.end_lsn => {
                let obstacle = survey.obstacle.map_or("its WAL is not archived".into(), |it| it.to_string());
                lacking.push(format!("Backup {} cannot be restored: {obstacle}.", backup.id));
            }
            // An older backup helps only with a transaction or a name that lies before this one.
            None if is_inside_a_backup || !matches!(goal.target, Target::Xid(_) | Target::Name(_)) => {
                return Ok((backup, survey));
            }
            None => {
                search_to = wal.cluster.segment_size().number_of(backup.end_lsn);
                fallback.get_or_insert((backup, survey));
            }
        }
    }
    if let Some(found) = fallback.filter(|_| !is_inside_a_backup) {
        return Ok(found);
    }
    let error = match newest_first.last() {
        None => unreachable(format!("no sound backup leads to timeline {}", wal.timeline())),
        Some(_)
            if matches!(goal.target, Target::Latest | Target::Immediate)
                || lacking.len() == newest_first.len() =>
        {
            unreachable("no backup has all the WAL that it needs")
                .with_hint("`pgreel verify` says what is missing.")
        }
        Some(_) if !lacking.is_empty() => {
            unreachable(format!("no backup before {} can be restored", goal.target))
        }
        Some(oldest) => {
            let which = if goal.backup.is_some() { "the chosen" } else { "the oldest" };
            unreachable(format!("{} lies before the end of {which} backup that can be restored", goal.target))
                .with_detail(format!(
                    "The earliest point to recover to is {} ({}), the end of backup {}.",
                    postgres_time(oldest.time),
                    oldest.end_lsn,
                    oldest.id
                ))
        }
    };
    Err(lacking.into_iter().fold(error, Error::with_detail))
}

/// Whether the backup's files already hold changes from after the target.
fn is_after_target(wal: &TimelineWal, backup: &BackupInfo, target: &Target) -> Result<bool> {
    Ok(match *target {
        Target::Lsn(lsn) => lsn < backup.start_lsn,
        Target::Time(time) if time < backup.time => true,
        // The backup's time may come from another clock than the commits'. Those just before it have the last word.
        Target::Time(time) => {
            let before = wal.cluster.segment_size().number_of(backup.start_lsn).saturating_sub(1);
            let outcomes =
                unless_lost(wal.summary(before))?.flatten().and_then(|summary| summary.facts.outcomes);
            outcomes.is_some_and(|all| *all.times.end() > wal_time(time))
        }
        _ => false,
    })
}
