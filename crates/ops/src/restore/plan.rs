//! Choosing the timeline and the backup, and proving that the target can be reached, before a byte is copied.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use pgreel_repo::Cluster;
use pgreel_repo::backup::{BackupId, BackupInfo};
use pgreel_repo::wal::Happening;
use pgreel_wal::{Timeline, Timestamp};

use super::survey::Survey;
use super::{Base, Replay, Request, Target, tablespaces_of};
use crate::text::postgres_time;
use crate::{Inventory, Route, instant, notes};

pub struct Plan {
    pub route: Route,
    pub backup: BackupInfo,
    pub survey: Survey,
    /// The target that was asked for, or the last record before a gap that hides it.
    pub target: Target,
    pub(super) exclusive: bool,
    /// Whether PostgreSQL, told to follow the latest timeline, would take this route.
    pub(super) is_latest: bool,
    pub warnings: Vec<String>,
}

impl Plan {
    pub fn make(cluster: &Cluster, inventory: &Inventory, request: &Request) -> Result<Plan> {
        let backups = usable_backups(inventory, request)?;
        let mut route = choose_route(cluster, inventory, &backups, request.timeline)?;
        let last = route.find_end(inventory)?.context("none of the WAL that the backup needs is archived")?;
        let mut backups: Vec<&BackupInfo> =
            backups.into_iter().filter(|backup| route.leads_from(backup)).collect();
        backups.sort_by_key(|backup| std::cmp::Reverse(backup.end_lsn));

        let broken = notes::broken_backups(cluster)?;
        let sound: Vec<_> = backups.iter().copied().filter(|backup| !broken.contains(&backup.id)).collect();
        let (backup, mut survey) = loop {
            let (backup, survey) = match choose_backup(&route, &sound, request, last) {
                // The damage may have been mended since, so where no other serves, they get their chance.
                Err(_) if sound.len() < backups.len() => choose_backup(&route, &backups, request, last)?,
                chosen => chosen?,
            };
            // Summaries cannot show that a stored copy has rotted, and recovery must not run into one.
            if !(request.stop_at_gap && route.find_rot(route.numbers(backup.start_lsn..survey.read_to()))?) {
                break (backup, survey);
            }
        };
        let damaged = inventory.unreadable.iter().map(|(id, _)| id).chain(&broken).collect::<BTreeSet<_>>();
        let warn = |id: &BackupId| match *id == backup.id {
            true => format!("`pgreel verify` found backup {id} damaged, so restoring it may fail"),
            false => format!("backup {id} is damaged, and is passed over"),
        };
        let mut warnings: Vec<String> = damaged.into_iter().map(warn).collect();
        if survey.stop.is_none() && survey.obstacle.is_none() {
            let later = inventory
                .backups
                .iter()
                .find(|later| route.leads_from(later) && later.end_lsn > survey.reached);
            let unreached = later.map(|later| {
                format!(
                    "the WAL up to {}, where backup {} ends, is not all archived",
                    later.end_lsn, later.id
                )
            });
            survey.obstacle = unreached_promotion(&route, inventory, &survey)?.or(unreached);
        }
        let (mut target, mut exclusive) = (request.target.clone(), request.exclusive);
        if survey.stop.is_none() {
            let reach = reach(&survey);
            match &survey.obstacle {
                Some(obstacle) if request.stop_at_gap || (request.standby && target == Target::Latest) => {
                    warnings.push(format!("{obstacle}, so recovery from the archive ends early. {reach}"));
                    // A standby without a target can stream across the gap.
                    if !(request.standby && target == Target::Latest) {
                        (target, exclusive) = (Target::Lsn(survey.last_stop.0), survey.last_stop.1);
                        survey = Survey::take(&route, backup, &target, exclusive, last)?;
                    }
                }
                Some(obstacle) => bail!(
                    "{target} cannot be reached: {obstacle}\n  {reach}\n  \
                     hint: `pgreel wal push` takes missing WAL from any server that has it. --stop-at-gap recovers as far as it can."
                ),
                None if target == Target::Latest => {}
                None => return Err(not_found(&route, inventory, &target, &reach)),
            }
        }
        warnings.extend(namesakes(&route, &backups, &target, &survey, last)?);
        warnings.extend(branches_left_behind(&route, inventory, &survey)?);
        let is_latest = inventory.histories.last().is_none_or(|&newest| newest <= route.history.timeline());
        Ok(Plan { route, backup: backup.clone(), survey, target, exclusive, is_latest, warnings })
    }

    /// The paths that the tablespaces had on the server: those of the backup, and those that the WAL creates.
    pub(crate) fn tablespaces(&self, base: &Base) -> BTreeSet<PathBuf> {
        let of_backup = tablespaces_of(&base.manifest).map(|tablespace| tablespace.location);
        of_backup.chain(self.survey.tablespaces.iter().map(|(_, path)| path.clone())).collect()
    }

    /// The number of the last segment that recovery reads.
    pub(super) fn last_segment(&self) -> u64 {
        *self.route.numbers(self.backup.start_lsn..self.survey.read_to()).end()
    }
}

fn usable_backups<'a>(inventory: &'a Inventory, request: &Request) -> Result<Vec<&'a BackupInfo>> {
    if let Some(id) = &request.backup {
        if let Some((_, error)) = inventory.unreadable.iter().find(|(damaged, _)| damaged == id) {
            bail!("{error}");
        }
        let found = inventory.backups.iter().find(|backup| backup.id == *id);
        return Ok(vec![found.with_context(|| {
            format!("there is no backup {id}\n  hint: `pgreel status` lists the backups. One of another cluster needs --cluster.")
        })?]);
    }
    // Whoever turns native replay off does not want to start from its work either.
    let trusted = |backup: &&BackupInfo| {
        request.replay == Replay::Native || notes::is_trusted(backup, &inventory.confirmed)
    };
    let backups: Vec<_> = inventory.backups.iter().filter(trusted).collect();
    match inventory.unreadable.first() {
        Some((_, error)) if backups.is_empty() => bail!("{error}"),
        _ => ensure!(
            !backups.is_empty(),
            "this cluster has no backup to restore\n  hint: `pgreel backup` takes one. Those from before a pg_upgrade need --cluster, which `pgreel status` shows."
        ),
    }
    Ok(backups)
}

/// The timeline that was asked for, or else the newest that any of the backups leads to.
fn choose_route(
    cluster: &Cluster,
    inventory: &Inventory,
    backups: &[&BackupInfo],
    wanted: Option<Timeline>,
) -> Result<Route> {
    let known = inventory.timelines();
    let list = known.iter().map(Timeline::to_string).collect::<Vec<_>>().join(", ");
    if let Some(timeline) = wanted {
        ensure!(known.contains(&timeline), "the archive has no WAL of timeline {timeline}, only of {list}");
    }
    for &timeline in known.iter().rev().filter(|&&timeline| wanted.is_none_or(|wanted| wanted == timeline)) {
        let route = Route::new(cluster, timeline).map_err(|error| match wanted {
            None if !error.is::<pgreel_repo::Error>() => anyhow!("{error} --timeline chooses an older one."),
            _ => error,
        })?;
        if backups.iter().any(|backup| route.leads_from(backup)) {
            return Ok(route);
        }
    }
    let timeline = wanted.map_or("any archived timeline".into(), |timeline| format!("timeline {timeline}"));
    let subject = if let [only] = backups {
        format!("backup {} does not lead", only.id)
    } else {
        "no backup leads".into()
    };
    bail!(
        "{subject} to {timeline}\n  A timeline can only be reached from a backup that ended before it branched off.\n  hint: `pgreel status` shows each timeline with its backups."
    )
}

/// The newest backup from which the target is reached. If there is none, the newest that lies before the target.
fn choose_backup<'a>(
    route: &Route,
    newest_first: &[&'a BackupInfo],
    request: &Request,
    last: u64,
) -> Result<(&'a BackupInfo, Survey)> {
    let (mut fallback, mut search_to, mut inside) = (None, last, None);
    for &backup in newest_first {
        if is_after_target(route, backup, request)? {
            continue;
        }
        let survey = Survey::take(route, backup, &request.target, request.exclusive, search_to)?;
        if survey.stop.is_some_and(|stop| stop.replayed_to() < backup.end_lsn) {
            inside = Some(backup);
            continue;
        }
        if survey.stop.is_some() {
            return Ok((backup, survey));
        }
        if survey.reached < backup.end_lsn {
            let obstacle = survey.obstacle.as_deref().unwrap_or("its WAL is not archived");
            tracing::warn!("backup {} cannot be restored: {obstacle}", backup.id);
            continue;
        }
        // An older backup helps only with a transaction or a name that lies before this one.
        if !matches!(request.target, Target::Xid(_) | Target::Name(_)) {
            return Ok((backup, survey));
        }
        if inside.is_some() {
            return Ok((backup, survey));
        }
        search_to = route.cluster.segment_size().number_of(backup.end_lsn);
        fallback.get_or_insert((backup, survey));
    }
    if let Some(found) = fallback.filter(|_| inside.is_none()) {
        return Ok(found);
    }
    let oldest = newest_first.last().context("no backup leads to this timeline")?;
    ensure!(
        !matches!(request.target, Target::Latest | Target::Immediate),
        "no backup has all the WAL that it needs\n  hint: `pgreel verify` says what is missing."
    );
    bail!(
        "{} lies before the end of {} backup that can be restored\n  The earliest point to recover to is {} ({}), the end of backup {}.",
        request.target,
        if request.backup.is_some() { "the chosen" } else { "the oldest" },
        postgres_time(oldest.time),
        oldest.end_lsn,
        oldest.id
    )
}

/// Whether the backup's files already hold changes from after the target.
fn is_after_target(route: &Route, backup: &BackupInfo, request: &Request) -> Result<bool> {
    Ok(match request.target {
        Target::Lsn(lsn) => lsn < backup.start_lsn,
        Target::Time(time) if time < backup.time => true,
        // The backup's time may come from another clock than the commits'. Those just before it have the last word.
        Target::Time(time) => {
            let before = route.cluster.segment_size().number_of(backup.start_lsn).saturating_sub(1);
            let outcomes = route.summary(before).ok().flatten().and_then(|summary| summary.facts.outcomes);
            outcomes.is_some_and(|all| *all.times.end() > Timestamp::from_unix_micros(time.as_microsecond()))
        }
        _ => false,
    })
}

/// A warning if other restore points have the target's name.
fn namesakes(
    route: &Route,
    newest_first: &[&BackupInfo],
    target: &Target,
    survey: &Survey,
    last: u64,
) -> Result<Option<String>> {
    let (Target::Name(wanted), Some(stop)) = (target, survey.stop) else { return Ok(None) };
    let (mut points, mut to) = (BTreeSet::new(), last);
    for backup in newest_first {
        let from = route.cluster.segment_size().number_of(backup.start_lsn);
        route.walk(from..=to, |stretch| {
            points.extend(stretch.facts.events.iter().filter_map(|event| match &event.what {
                Happening::RestorePoint { name, time } if name == wanted.as_bytes() => {
                    Some((event.lsn, *time))
                }
                _ => None,
            }));
            Ok(ControlFlow::<()>::Continue(()))
        })?;
        to = from;
    }
    let list: Vec<String> =
        points.iter().map(|&(lsn, time)| format!("{lsn} at {}", postgres_time(instant(time)))).collect();
    let list = list[list.len().saturating_sub(10)..].join(", ");
    Ok((points.len() > 1).then(|| format!("{} restore points have this name, and the one at {} is taken; --lsn takes another. The last are: {list}", points.len(), stop.lsn)))
}

fn reach(survey: &Survey) -> String {
    match survey.last_commit {
        Some(time) => format!(
            "The last reachable point is {}, with its last commit at {}.",
            survey.reached,
            postgres_time(instant(time))
        ),
        None => format!("The last reachable point is {}, with no commit since the backup.", survey.reached),
    }
}

/// A promotion from this timeline proves that WAL was written up to there, even if nothing was archived after it.
fn unreached_promotion(route: &Route, inventory: &Inventory, survey: &Survey) -> Result<Option<String>> {
    let timeline = route.history.timeline();
    for &child in inventory.histories.iter().filter(|&&child| child > timeline) {
        let fork =
            route.cluster.history(child)?.and_then(|history| history.span(timeline)).map(|span| span.end);
        // The position of a fork may lie a page header beyond the end of the last record.
        if let Some(fork) =
            fork.filter(|fork| fork.0 > survey.reached.0 + pgreel_wal::layout::LongPageHeader::LEN as u64)
        {
            return Ok(Some(format!(
                "the WAL up to {fork}, where timeline {child} began, is not all archived"
            )));
        }
    }
    Ok(None)
}

fn not_found(route: &Route, inventory: &Inventory, target: &Target, reach: &str) -> anyhow::Error {
    let timeline = route.history.timeline();
    let fact = match target {
        Target::Time(_) => format!(
            "no commit after {target} is archived, so recovery could not know that it has come that far"
        ),
        Target::Lsn(_) => format!("{target} lies beyond the archived WAL of timeline {timeline}"),
        _ => format!("{target} is not in the WAL that leads from a backup to timeline {timeline}"),
    };
    let others = if inventory.timelines().len() > 1 { " --timeline chooses another branch." } else { "" };
    anyhow!(
        "{fact}\n  {reach}\n  hint: without a target, all that is archived is restored. On a running server, pg_switch_wal() archives the newest WAL.{others}"
    )
}

/// Warnings about WAL that the chosen branch does not include.
fn branches_left_behind(route: &Route, inventory: &Inventory, survey: &Survey) -> Result<Vec<String>> {
    let (chosen, size) = (route.history.timeline(), route.cluster.segment_size());
    let written = |timeline| {
        let streamed = inventory.tails.iter().rfind(|tail| tail.segment.timeline == timeline);
        inventory.on(timeline).last().map(|last| last.modified).max(streamed.map(|tail| tail.modified))
    };
    let mut streamed_on = Vec::new();
    for (ancestor, span) in route.history.spans() {
        if inventory.is_streamed_past(&route.cluster, ancestor, span.end)? {
            streamed_on.push(ancestor);
        }
    }
    let warning = |other: Timeline| match route.history.span(other) {
        Some(span) => {
            let went_on = streamed_on.contains(&other)
                || inventory
                    .on(other)
                    .last()
                    .is_some_and(|last| size.start_of(last.segment.number + 1) > span.end);
            (went_on && survey.replayed_to() > span.end).then(|| {
                format!(
                    "timeline {other} went on after the restored one branched off it at {}. What was committed on it since is left out; \
                     --timeline {other} restores that instead",
                    span.end
                )
            })
        }
        None => (other > chosen || written(other) > written(chosen))
            .then(|| format!("timeline {other} is more recent than timeline {chosen}, which is restored")),
    };
    Ok(inventory.timelines().into_iter().filter(|&other| other != chosen).filter_map(warning).collect())
}
