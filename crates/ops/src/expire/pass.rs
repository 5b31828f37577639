//! One look at the cluster, and the removal of what that look shows to be unused.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use pgreel_base::{Error, Progress, Result, refused};
use pgreel_history::{BackupProblem, ClusterHistory};
use pgreel_repo::backup::BackupId;
use pgreel_repo::notes::{self, BrokenBackup, Confirmation, Copied, DamagedPack, Pin, Refutation};
use pgreel_repo::{Holder, ObjectEntry, ObjectKind, WalHold};

use super::choice::{Choice, Reason};
use super::claims::Claims;
use super::live::Live;
use super::packs::{self, Limits};
use super::policy::Situation;
use super::present::Present;
use super::probe::Probe;
use super::remover::{Access, Remover};
use super::wal::KeptWal;
use super::{Kept, Report, Scope, bundles, named};

/// An interrupted backup is taken up by the next one, unless that is this long in coming.
const DRAFT_LIFETIME: SignedDuration = SignedDuration::from_hours(7 * 24);
/// No writer takes this long over one object.
const STAGED_LIFETIME: SignedDuration = SignedDuration::from_hours(24);

pub(super) fn run(
    remover: &Remover,
    scope: Scope,
    reclaim: bool,
    report: &mut Report,
    progress: &dyn Progress,
) -> Result<()> {
    let (cluster, repository) = (remover.cluster, remover.cluster.repository());
    // Objects, then leases, then manifests: whoever wrote a listed object is either still running, or has published it.
    // And what is archived meanwhile is not touched.
    let objects = cluster.objects()?;
    let (store_time, running) = running_work(remover)?;
    let (partial, total): (Vec<_>, Vec<_>) = running.iter().partition(|holder| holder.hold().is_some());
    report.held_by = partial.iter().map(ToString::to_string).collect();
    if !total.is_empty() && !report.dry_run {
        report.deferred_by = total.iter().map(ToString::to_string).collect();
        return Ok(());
    }

    let history = ClusterHistory::take(cluster)?;
    let mut situation = situation(&history, store_time)?;
    let present = situation.present;
    let mut claims = Claims::read(cluster, &running, present, reclaim)?;
    (situation.pinned, situation.held) = (claims.pinned.clone(), claims.backups.clone());
    let known_broken = situation.broken.len();
    let (choice, mut live) = choose(&mut situation, scope, &report.expired)?;
    if situation.broken.len() > known_broken && !report.dry_run {
        pgreel_snapshot::note_damage(cluster, |pack| cluster.check_pack_head(pack).is_err())?;
    }
    report.window_start = report.policy.and_then(|policy| policy.window_start(present));
    report.held_wal = std::mem::take(&mut claims.directories);
    if !reclaim {
        report.held_for_copies = claims.hold_for_copies(&history, present)?;
    }
    report.kept = describe(&history, &choice)?;

    let mut expired = expired_manifests(&history, &choice, &objects);
    let ids: Vec<BackupId> = expired.iter().filter_map(|object| id_of(object)).cloned().collect();
    let limits = Limits::of(remover, &claims, &choice, &ids, &objects)?;
    // The draft of a running backup is its own affair.
    if let Some(draft) = objects.iter().find(|object| object.kind == ObjectKind::Draft && !claims.has_writer)
    {
        let is_unwanted =
            reclaim || repository.is_short_of_space() || present.is_older(draft.modified, DRAFT_LIFETIME);
        if is_unwanted || !live.add_draft()? {
            expired.push(draft);
        }
    }

    // A pin without its backup would be reported as a loss.
    claims.ended_pins.iter().try_for_each(|id| remover.remove_note::<Pin>(id.as_str()))?;
    claims.ended_holds.iter().try_for_each(|name| remover.remove_note::<WalHold>(name))?;
    remember_copied(remover, &ids)?;
    report.freed_bytes += remove_manifests(remover, &history, &expired)?;
    report.expired.extend(ids);
    if remover.is_disk_full() && !expired.is_empty() {
        // Work that has just begun may have read one of them, and only a new look shows such work.
        return Ok(());
    }

    packs::remove_dead(remover, &mut live, &limits, report)?;
    // A map is named by its content, so a running backup may store one that looks dead here.
    if !claims.has_writer && !remover.is_disk_full() {
        let is_dead = |object: &&ObjectEntry| matches!(object.kind, ObjectKind::Map(id) if !live.has_map(id));
        report.freed_bytes += remover.remove(objects.iter().filter(is_dead).collect::<Vec<_>>().chunks(1))?;
    }
    if !matches!(scope, Scope::Leftovers) {
        claims.wal.extend(history.rivals()?.into_iter().flat_map(|rival| rival.evidence));
        KeptWal::of(&history, &choice, &claims.wal, &objects)
            .remove_the_rest(remover, &history, &objects, report)?;
    }
    remover.act(|| repository.sweep(present.now - STAGED_LIFETIME))?;
    if !remover.is_disk_full() {
        // This needs room, so it comes after all that frees some.
        let settled = packs::rewrite_sparse(remover, &live, &limits, report, progress)?;
        let mut sources = bundles::sources(remover, &live, &limits, &settled)?;
        // In trouble, objects move only if that frees room. An operator may be about to put a lost one back.
        let is_in_trouble = matches!(scope, Scope::Leftovers)
            || repository.is_short_of_space()
            || history.inventory.backups.last().is_some_and(|newest| situation.broken.contains(&newest.id));
        sources.retain(|source| source.is_stale || !is_in_trouble);
        bundles::combine(remover, &live, &sources, &settled, situation.broken.is_empty(), report, progress)?;
        remove_stale_notes(remover)?;
    }
    Ok(())
}

/// The store's time, if it can be had, and the other work.
fn running_work(remover: &Remover) -> Result<(Option<Timestamp>, Vec<Holder>)> {
    let (cluster, repository) = (remover.cluster, remover.cluster.repository());
    match &remover.access {
        Access::Leased(lease) => lease.others().map(|(now, others)| (Some(now), others)),
        Access::DryRun => Ok((None, cluster.running_work(Some(repository.now()))?)),
        Access::DiskFull => {
            let now = repository.store_time();
            Ok((now, cluster.running_work(now)?))
        }
    }
}

/// What the history says. Nothing is pinned or held yet.
fn situation(history: &ClusterHistory, store_time: Option<Timestamp>) -> Result<Situation<'_>> {
    let live = history.live_timelines()?;
    if let Some(timeline) = history.without_history.iter().find(|timeline| live.contains(timeline)) {
        let error = refused!(
            "timeline {timeline} is in use but has no readable history file, so there is no telling what it needs"
        );
        return Err(error.with_hint(format!(
            "`pgreel wal push` takes {:08X}.history from the pg_wal of a server on that timeline.",
            timeline.0
        )));
    }
    let mut last_times = BTreeMap::new();
    for wal in &history.timelines {
        last_times.extend(wal.last_time()?.map(|time| (wal.timeline(), time)));
    }
    let wal_time = live.iter().filter_map(|timeline| last_times.get(timeline)).max().copied();
    Ok(Situation {
        history,
        present: Present::new(history.cluster.repository().now(), store_time, wal_time),
        live,
        last_times,
        broken: history.broken_backups().into_keys().collect(),
        pinned: BTreeSet::new(),
        held: BTreeSet::new(),
    })
}

/// The backups to keep, and what they use. One that turns out to be broken does not count, and the choice is made
/// again. An earlier pass has removed those that are `gone`.
fn choose<'a>(
    situation: &mut Situation<'a>,
    scope: Scope,
    gone: &[BackupId],
) -> Result<(Choice<'a>, Live<'a>)> {
    let history = situation.history;
    let mut probe = Probe::new(history)?;
    loop {
        let choice = match scope {
            Scope::Policy(policy) => policy.choose(situation),
            Scope::Named(named) => named::choose(
                situation,
                &named.iter().filter(|id| !gone.contains(id)).cloned().collect::<Vec<_>>(),
            )?,
            Scope::Leftovers => named::choose(situation, &[])?,
        };
        let broken = &mut situation.broken;
        let (mut live, known) = (Live::new(&history.cluster, &probe.damaged_packs)?, broken.len());
        // Newest first, since packs are combined for the first backup that uses them.
        let mut ids: Vec<&BackupId> = choice.ids().collect();
        ids.sort_by_cached_key(|&id| Reverse(history.inventory.backup(id).map(|info| info.end_lsn)));
        for id in ids {
            if !live.add_backup(id).map_err(|error| explain_unreadable(id, error))? {
                broken.insert(id.clone());
            }
        }
        for info in history.inventory.backups.iter().filter(|info| choice.keeps(&info.id)) {
            if !broken.contains(&info.id) && probe.finds_fault(info)? {
                broken.insert(info.id.clone());
            }
        }
        if !probe.finds_damaged_packs(&live)? && broken.len() == known {
            for id in choice.ids().filter(|id| broken.contains(id)) {
                tracing::warn!(
                    "backup {id} cannot be restored, so it does not count; `pgreel verify` says why"
                );
            }
            return Ok((choice, live));
        }
    }
}

fn explain_unreadable(id: &BackupId, error: Error) -> Error {
    if !error.is_loss() {
        return error;
    }
    refused!("nothing is removed, since there is no telling what backup {id} uses")
        .with_detail(error.message())
        .with_hint(format!(
            "`pgreel expire --backup {id}` removes it. Take a new backup first if it is the newest."
        ))
}

fn describe(history: &ClusterHistory, choice: &Choice) -> Result<Vec<Kept>> {
    let (cluster, mut kept) = (&history.cluster, Vec::new());
    for info in &history.inventory.backups {
        let Some(reason) = choice.reason(&info.id) else { continue };
        let pin =
            if reason == Reason::Pinned { notes::readable::<Pin>(cluster, info.id.as_str())? } else { None };
        // An earlier, tighter policy may have removed what this one would keep.
        let is_cut_off =
            history.has_expired_wal_after(info) && !history.inventory.has(history.segment_after(info));
        kept.push(Kept {
            id: info.id.clone(),
            reason,
            continuous: choice.is_continuous(&info.id) && !is_cut_off,
            pinned_until: pin.as_ref().and_then(|pin| pin.until),
            pin_note: pin.and_then(|pin| pin.note),
        });
    }
    Ok(kept)
}

fn id_of(object: &ObjectEntry) -> Option<&BackupId> {
    if let ObjectKind::Manifest(id) = &object.kind { Some(id) } else { None }
}

/// Oldest first.
fn expired_manifests<'a>(
    history: &ClusterHistory,
    choice: &Choice,
    objects: &'a [ObjectEntry],
) -> Vec<&'a ObjectEntry> {
    let mut expired: Vec<_> =
        objects.iter().filter(|object| id_of(object).is_some_and(|id| !choice.keeps(id))).collect();
    expired.sort_by_cached_key(|object| {
        history.inventory.backups.iter().position(|info| Some(&info.id) == id_of(object))
    });
    expired
}

/// `sync` notes a backup just after it has copied it. If it died in between, it would bring this one back.
fn remember_copied(remover: &Remover, expired: &[BackupId]) -> Result<()> {
    if expired.is_empty() || remover.is_disk_full() {
        return Ok(());
    }
    let noted = notes::backups_with::<Copied>(remover.cluster)?;
    for id in expired.iter().filter(|id| !noted.is_empty() && !noted.contains(id)) {
        remover.act(|| remover.cluster.put_note(id.as_str(), &Copied::default()))?;
    }
    Ok(())
}

fn remove_manifests(remover: &Remover, history: &ClusterHistory, expired: &[&ObjectEntry]) -> Result<u64> {
    // One that was made from a refuted backup would look sound without its parent, so those go first, newest first.
    let (heirs, others): (Vec<&ObjectEntry>, Vec<&ObjectEntry>) = expired.iter().rev().partition(|object| {
        matches!(id_of(object).and_then(|id| history.failed.get(id)), Some(BackupProblem::MadeFromRefuted(_)))
    });
    Ok(remover.remove([heirs.as_slice()].into_iter())? + remover.remove(others.chunks(1))?)
}

/// Removes the notes about backups and packs that are no longer there.
fn remove_stale_notes(remover: &Remover) -> Result<()> {
    // Hosts that may not delete leave these.
    remover.act(|| remover.cluster.remove_voids::<Holder>())?;
    remover.act(|| remover.cluster.remove_voids::<WalHold>())?;
    let backups = remover.cluster.backup_ids()?;
    let is_gone = |name: &str| name.parse().is_ok_and(|id| !backups.contains(&id));
    remover.remove_notes::<Confirmation>(is_gone)?;
    remover.remove_notes::<Refutation>(is_gone)?;
    remover.remove_notes::<BrokenBackup>(is_gone)?;
    let packs: BTreeSet<String> =
        remover.cluster.list_packs()?.iter().map(|pack| pack.id.to_string()).collect();
    remover.remove_notes::<DamagedPack>(|name| !packs.contains(name))
}
