//! Copying the backups that the copy has never had.

use std::collections::BTreeSet;

use pgreel_base::{Result, lock};
use pgreel_history::{BackupProblem, ClusterHistory};
use pgreel_repo::backup::{BackupId, BackupInfo};
use pgreel_repo::notes::{self, BrokenBackup, Copied, LAST, Verification};
use pgreel_repo::{Hold, Work};
use pgreel_wal::{Lsn, Segment};

use super::packs::Packer;
use super::{Pair, Tally, marks};

/// The copy has been given the WAL that `source` lists.
pub(super) fn sync(pair: &Pair, source: &ClusterHistory, tally: &Tally) -> Result<()> {
    report_damage_in_copy(pair, source, tally)?;
    // Manifests first: a backup's note is there by the time that `expire` removes it.
    let listed: BTreeSet<BackupId> = pair.copy.backup_ids()?.into_iter().collect();
    let noted = notes::backups_with::<Copied>(&pair.copy)?;
    listed.difference(&noted).try_for_each(|id| pair.copy.put_note(id.as_str(), &Copied::default()))?;
    let new = choose(source, |id| !listed.contains(id) && !noted.contains(id), tally);
    let present: BTreeSet<BackupId> = new.iter().map(|info| &info.id).chain(&listed).cloned().collect();
    marks::copy_verdicts(pair, source, &present)?;
    let pins = marks::new_pins(pair, &present)?;
    if new.is_empty() && pins.is_empty() {
        return Ok(());
    }

    let ids = || new.iter().map(|info| info.id.clone());
    let from = new.iter().map(|info| source.needed_by(info).start).min().unwrap_or_default();
    let wal = from..new.iter().map(|info| info.end_lsn).max().unwrap_or(Lsn(0));
    let _source_lease = (pair.source.lease_on(Work::Sync, Hold::new(ids(), wal.clone())))
        .inspect_err(|error| tracing::debug!("no lease: {error}"));
    let held = ids().chain(pins.iter().map(|(id, _)| id.clone()));
    let lease = pair.copy.lease_on(Work::Sync, Hold { draft: true, ..Hold::new(held, wal) })?;
    lease.ensure_single_writer()?;

    let listed = pair.copy.backup_ids()?;
    for (id, pin) in pins.iter().filter(|(id, _)| listed.contains(id)) {
        lease.while_held(|| marks::give_pin(&pair.copy, id, pin))?;
    }
    if new.is_empty() {
        return Ok(());
    }
    let without_wal = bring_wal(pair, source, &new, tally)?.broken_backups();
    let mut packer = Packer::new(pair, tally)?;
    for BackupInfo { id, .. } in new {
        if let Some(problem) = without_wal.get(id) {
            tally.add_fault(format!("backup {id}"), problem);
            continue;
        }
        let copied =
            packer.bring(id).and_then(|()| lease.while_held(|| pair.copy.take_manifest(&pair.source, id)));
        // Without a lease, the original may have expired it meanwhile.
        if copied.as_ref().is_err_and(|error| error.is_loss()) && !pair.source.backup_ids()?.contains(id) {
            continue;
        }
        let Some(bytes) = tally.unless_lost(pair, format!("backup {id}"), copied)? else { continue };
        match pins.iter().find(|(pinned, _)| pinned == id) {
            Some((_, pin)) => marks::give_pin(&pair.copy, id, pin)?,
            None => pair.copy.put_note(id.as_str(), &Copied::default())?,
        }
        tally.add_bytes(bytes);
        lock(&tally.backups).push(id.clone());
    }
    Ok(())
}

/// A copy is not up to date while it is known to have lost what the original has.
fn report_damage_in_copy(pair: &Pair, source: &ClusterHistory, tally: &Tally) -> Result<()> {
    let has_failed = notes::readable::<Verification>(&pair.copy, LAST)?.is_some_and(|last| !last.success);
    if !has_failed && notes::backups_with::<BrokenBackup>(&pair.copy)?.is_empty() {
        return Ok(());
    }
    const REMEDY: &str = "`pgreel verify --mend-from` with the original, run on the copy, mends it";
    let (copy, broken_in_source) = (ClusterHistory::take(&pair.copy)?, source.broken_backups());
    for (id, problem) in copy.broken_backups() {
        if source.inventory.backup(&id).is_some() && !broken_in_source.contains_key(&id) {
            tally.add_fault(format!("backup {id}"), format!("in the copy, {problem}. {REMEDY}"));
        }
    }
    let is_sound_in_source = |at: &&Segment| source.inventory.has(**at) && !source.damage.contains_key(at);
    for segment in copy.damage.keys().filter(is_sound_in_source) {
        tally.add_fault(pair.copy.name_of(*segment), format!("it is damaged in the copy. {REMEDY}"));
    }
    Ok(())
}

/// The new backups that are not known to be bad, oldest first.
fn choose<'a>(
    source: &'a ClusterHistory,
    is_new: impl Fn(&BackupId) -> bool,
    tally: &Tally,
) -> Vec<&'a BackupInfo> {
    for (id, error) in source.inventory.unreadable.iter().filter(|(id, _)| is_new(id)) {
        tally.add_fault(format!("backup {id}"), error.message());
    }
    let mut new = Vec::new();
    for info in source.inventory.backups.iter().filter(|info| is_new(&info.id)) {
        match source.failed.get(&info.id) {
            None => new.push(info),
            // It was never right, so nobody misses it.
            Some(BackupProblem::Refuted(_) | BackupProblem::MadeFromRefuted(_)) => {}
            Some(problem) => tally.add_fault(format!("backup {}", info.id), problem),
        }
    }
    new
}

/// A backup may lie behind the copy's horizon, where only it has a use for its WAL. Returns the copy's history as it will
/// be with these backups.
fn bring_wal(
    pair: &Pair,
    source: &ClusterHistory,
    new: &[&BackupInfo],
    tally: &Tally,
) -> Result<ClusterHistory> {
    let foresee = || {
        let mut history = ClusterHistory::take(&pair.copy)?;
        history.inventory.backups.extend(new.iter().copied().cloned());
        Result::<ClusterHistory>::Ok(history)
    };
    let (copy, mut needed) = (foresee()?, BTreeSet::new());
    for info in new {
        for wal in source.timelines.iter().filter(|wal| wal.leads_from(info)) {
            needed.extend(wal.numbers(copy.needed_by(info)).map(|number| wal.segment(number)));
        }
    }
    needed.retain(|&segment| !copy.inventory.has(segment) && copy.inventory.horizon.has_passed(segment));
    if needed.is_empty() {
        return Ok(copy);
    }
    marks::copy_segment_notes(pair, source, |segment| needed.contains(&segment))?;
    let segments = source.inventory.segments.iter().filter(|archived| needed.contains(&archived.segment));
    pair.fill(&segments.copied().collect::<Vec<_>>(), tally)?;
    foresee()
}
