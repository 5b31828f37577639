//! The notes that say something of the data itself, and so hold in the copy too.
//!
//! What is true of one repository only stays there: rot, leases, holds, and the results of `verify` and drills.

use std::collections::BTreeSet;

use pgreel_base::Result;
use pgreel_history::{BackupProblem, ClusterHistory};
use pgreel_repo::backup::BackupId;
use pgreel_repo::notes::{self, Abandonment, Confirmation, Copied, Divergence, MinimalWal, Pin, Refutation};
use pgreel_repo::wal::Damage;
use pgreel_repo::{Cluster, Note};
use pgreel_wal::Segment;

use super::Pair;

fn names<N: Note>(cluster: &Cluster) -> Result<BTreeSet<String>> {
    Ok(cluster.list_notes::<N>()?.into_iter().map(|note| note.name).collect())
}

/// Copies the notes of one kind that the copy lacks, if they are `wanted`.
fn copy_new<N: Note>(pair: &Pair, wanted: impl Fn(&str) -> bool) -> Result<()> {
    let offered = names::<N>(&pair.source)?;
    let known = if offered.is_empty() { BTreeSet::new() } else { names::<N>(&pair.copy)? };
    for name in offered.difference(&known).filter(|name| wanted(name)) {
        notes::readable::<N>(&pair.source, name)?
            .iter()
            .try_for_each(|note| pair.copy.put_note(name, note))?;
    }
    Ok(())
}

/// What stops recovery inside segments. Such a note counts only once its segment is there.
pub(super) fn copy_segment_notes(
    pair: &Pair,
    source: &ClusterHistory,
    wanted: impl Fn(Segment) -> bool,
) -> Result<()> {
    let is_in_content = |(segment, damage): &(&Segment, &Damage)| {
        **damage != Damage::unreadable(pair.source.segment_size().start_of(segment.number))
    };
    let mut damaged = BTreeSet::new();
    for (&segment, damage) in source.damage.iter().filter(is_in_content).filter(|(at, _)| wanted(**at)) {
        // The copy may have been given a sound version.
        let mut is_alike = true;
        for suspect in crate::mending::suspects(&pair.source, segment, Some(damage)) {
            is_alike &= !pair.source.differs_from(&pair.copy, pair.source.name_of(suspect))?;
        }
        damaged.extend(is_alike.then(|| pair.source.name_of(segment).to_string()));
    }
    if !damaged.is_empty() {
        copy_new::<Damage>(pair, |name| damaged.contains(name))?;
    }
    let minimal = source.minimal_wal.keys().filter(|&&segment| wanted(segment));
    let minimal: BTreeSet<String> =
        minimal.map(|&segment| pair.source.name_of(segment).to_string()).collect();
    if !minimal.is_empty() {
        copy_new::<MinimalWal>(pair, |name| minimal.contains(name))?;
    }
    copy_new::<Divergence>(pair, |_| true)
}

/// Which timelines are strays. A mark that the original has merely lost stays, until the operator marks another.
pub(super) fn copy_timeline_notes(pair: &Pair, source: &ClusterHistory) -> Result<()> {
    let (offered, mut has_chosen_anew) = (&source.inventory.abandoned, false);
    for name in offered.iter().map(ToString::to_string) {
        let Some(mark) = notes::readable::<Abandonment>(&pair.source, &name)? else { continue };
        if notes::readable::<Abandonment>(&pair.copy, &name)?.is_none_or(|known| known.time != mark.time) {
            if !std::mem::replace(&mut has_chosen_anew, true) {
                let withdrawn = &names::<Abandonment>(&pair.copy)? - &names::<Abandonment>(&pair.source)?;
                withdrawn.iter().try_for_each(|name| pair.copy.delete_note::<Abandonment>(name))?;
            }
            pair.copy.put_note(&name, &mark)?;
        }
    }
    Ok(())
}

/// What drills found of these backups, which the copy has or is about to get.
pub(super) fn copy_verdicts(
    pair: &Pair,
    source: &ClusterHistory,
    backups: &BTreeSet<BackupId>,
) -> Result<()> {
    let is_wanted = |name: &str| name.parse().is_ok_and(|id| backups.contains(&id));
    copy_new::<Refutation>(pair, is_wanted)?;
    for (id, problem) in source.failed.iter().filter(|(id, _)| backups.contains(id)) {
        // The copy may have expired the ancestor by which the original knows this.
        if matches!(problem, BackupProblem::MadeFromRefuted(_))
            && notes::readable::<Refutation>(&pair.copy, id.as_str())?.is_none()
        {
            let time = pair.source.repository().now();
            pair.copy.put_note(id.as_str(), &Refutation { time, problem: problem.to_string() })?;
        }
    }
    copy_new::<Confirmation>(pair, is_wanted)
}

/// The original's pins on these backups that the copy has never been given.
pub(super) fn new_pins(pair: &Pair, backups: &BTreeSet<BackupId>) -> Result<Vec<(BackupId, Pin)>> {
    let mut pins = Vec::new();
    for id in notes::backups_with::<Pin>(&pair.source)?.intersection(backups) {
        let given = notes::readable::<Copied>(&pair.copy, id.as_str())?.and_then(|copied| copied.pin_time);
        let pin = notes::readable::<Pin>(&pair.source, id.as_str())?;
        pins.extend(pin.filter(|pin| Some(pin.time) != given).map(|pin| (id.clone(), pin)));
    }
    Ok(pins)
}

/// To shorten the copy's pin would be to pass on a deletion.
pub(super) fn give_pin(copy: &Cluster, id: &BackupId, pin: &Pin) -> Result<()> {
    let end = |pin: &Pin| pin.until.unwrap_or(jiff::Timestamp::MAX);
    if notes::readable::<Pin>(copy, id.as_str())?.is_none_or(|own| end(&own) <= end(pin)) {
        copy.put_note(id.as_str(), pin)?;
    }
    copy.put_note(id.as_str(), &Copied { pin_time: Some(pin.time) })
}
