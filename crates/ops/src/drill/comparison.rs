//! `drill --compare`: where to compare, and what a difference proves.
//!
//! A page image in the WAL covers every earlier mistake on its page. So copies are compared right after checkpoints at
//! which native replay hands over, and at several of them. The last comparison is of a sealed copy.

use anyhow::{Result, bail};
use pgreel_base::{Error, refused};
use pgreel_history::{Checkpoint, Survey};
use pgreel_repo::Cluster;
use pgreel_repo::backup::{BackupId, BackupInfo};
use pgreel_repo::notes::{Divergence, Note, Refutation};
use pgreel_wal::{Lsn, Timeline};
use serde::Serialize;

use super::copies::Copies;
use super::point::{Point, Verdict};

#[derive(Debug, Serialize)]
pub struct Comparison {
    /// The backup from which PostgreSQL replayed.
    pub against: BackupId,
    /// The last of the `points`.
    #[serde(flatten)]
    pub last: ComparedPoint,
    pub points: Vec<ComparedPoint>,
    /// Whether this confirmed a synthetic backup.
    pub confirmed: bool,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct ComparedPoint {
    pub lsn: Lsn,
    pub pages: u64,
}

/// Compares at the end of an unconfirmed backup, at `count` checkpoints and at the end of the archive.
pub(super) fn compare(
    copies: &mut Copies,
    backup: &BackupInfo,
    timeline: Timeline,
    count: usize,
) -> Result<Option<Comparison>> {
    // What differed before is tried again, since this may be a later release.
    let noted = std::mem::take(&mut copies.history.divergences);
    let (copies, inventory) = (&*copies, &copies.history.inventory);
    let survey = copies.plan(backup, timeline, None)?.survey;
    // PostgreSQL would create a tablespace at the original's path.
    let end = survey.tablespaces.first().map_or(survey.reached, |(lsn, _)| *lsn);
    let from = |base, checkpoint: Checkpoint| {
        (checkpoint.redo, Point { native: base, stock: base, timeline, end: checkpoint.end, seals: false })
    };

    // Each with the redo pointer at which native replay hands over.
    let (mut candidates, mut points, mut against) = (Vec::new(), Vec::new(), backup);
    if !inventory.is_trusted(backup) {
        against = inventory.anchor_of(backup).ok_or_else(|| {
            refused!("backup {} cannot be confirmed: it has no real or confirmed ancestor left", backup.id)
                .with_hint("`pgreel backup` takes a real backup.")
        })?;
        let own = Point { native: backup, stock: against, timeline, end: backup.end_lsn, seals: false };
        match own.compare(copies)? {
            Verdict::Equal { pages } => points.push(ComparedPoint { lsn: own.end, pages }),
            Verdict::Different(difference) => bail!(refute(copies, own, difference)),
        }
        let earlier = copies.plan(against, timeline, Some(own.end))?.survey;
        candidates.extend(handovers(&earlier, backup.start_lsn).map(|checkpoint| from(against, checkpoint)));
        candidates.push((backup.start_lsn, own));
    }
    // The backup is now known to be what PostgreSQL makes of its ancestor, so PostgreSQL can start from it too.
    candidates.extend(handovers(&survey, end).map(|checkpoint| from(backup, checkpoint)));
    let sealed = |end| Point { native: backup, stock: backup, timeline, end, seals: true };
    let can_seal = |end| survey.unsupported.as_ref().is_none_or(|(first, _)| end <= *first);
    let at_end = match candidates.last() {
        _ if can_seal(end) => Some((end, sealed(end))),
        Some(&(handover, last)) => {
            (end > last.end).then_some((handover, Point { seals: false, ..sealed(end) }))
        }
        None => {
            tracing::warn!("nothing was compared: no WAL after this backup can be replayed both ways");
            return Ok(None);
        }
    };
    if end < survey.reached {
        tracing::warn!("the comparison stops at {end}, where a tablespace is created");
    }

    let spread = spread(candidates.len(), count);
    let is_noted = |handover: Lsn| noted.iter().any(|divergence| divergence.found_at == handover);
    let chosen = candidates
        .iter()
        .enumerate()
        .filter(|(index, (handover, _))| spread.contains(index) || is_noted(*handover));
    let mut chosen: Vec<(Lsn, Point)> = chosen.map(|(_, candidate)| *candidate).collect();
    chosen.retain(|(_, point)| point.native.id == point.stock.id);
    // A difference that a sealed copy showed lies between checkpoints.
    for found_at in noted.iter().map(|divergence| divergence.found_at) {
        let is_new = candidates.iter().all(|(handover, _)| *handover != found_at);
        if is_new && (backup.end_lsn..=end).contains(&found_at) && can_seal(found_at) {
            candidates.push((found_at, sealed(found_at)));
            chosen.extend((found_at < end).then(|| (found_at, sealed(found_at))));
        }
    }
    chosen.extend(at_end);
    let mut agreed = Vec::new();
    for &(handover, point) in &chosen {
        match point.compare(copies)? {
            Verdict::Equal { pages } => points.push(ComparedPoint { lsn: point.end, pages }),
            Verdict::Different(difference) => {
                let agreed_to = agreed.into_iter().filter(|&earlier| earlier < handover).max();
                note_divergence(copies, point, agreed_to, handover);
                bail!(difference.with_hint(
                    "restores now leave this WAL to PostgreSQL. Take a real backup, and please report this."
                ));
            }
        }
        agreed.push(handover);
    }

    let (cluster, wal) = (&copies.history.cluster, copies.history.wal(timeline));
    for divergence in
        noted.iter().filter(|it| wal.is_some_and(|wal| wal.history.timeline_at(it.agreed_to) == it.timeline))
    {
        let is_tried = candidates.iter().any(|(handover, point)| {
            *handover == divergence.found_at && point.stock.start_lsn <= divergence.agreed_to
        });
        if is_tried {
            cluster.delete_note::<Divergence>(&divergence.name())?;
        }
    }
    points.sort_by_key(|point| point.lsn);
    Ok(points.last().copied().map(|last| Comparison {
        against: against.id.clone(),
        last,
        points,
        confirmed: false,
    }))
}

/// The checkpoints that end by `end`, and at which native replay hands over if recovery stops right after them.
fn handovers(survey: &Survey, end: Lsn) -> impl Iterator<Item = Checkpoint> {
    let is_usable =
        move |it: &Checkpoint| Some(*it) <= survey.handover() && it.end <= end && it.end < survey.reached;
    survey.checkpoints.iter().copied().filter(is_usable)
}

/// At most `count` indexes below `length`, evenly apart and with the last among them.
fn spread(length: usize, count: usize) -> Vec<usize> {
    let count = count.min(length);
    (1..=count).map(|step| (step * length).div_ceil(count) - 1).collect()
}

/// Marks the synthetic backup that differs at its own end, and whatever the difference came from.
fn refute(copies: &Copies, own: Point, difference: Error) -> Error {
    note_refutation(copies, own.native, &difference);
    if let Err(error) = find_origin(copies, own) {
        tracing::warn!(
            "the backups before {} were not all checked: {}",
            own.native.id,
            crate::describe(&error)
        );
    }
    difference.with_hint("this backup is no longer used. Take a real backup, and please report this.")
}

/// A restore would fall back on the backup before, which may have the same fault, or get it again by native replay.
fn find_origin(copies: &Copies, refuted: Point) -> Result<()> {
    let (inventory, wal) = (&copies.history.inventory, copies.history.wal(refuted.timeline));
    let is_between = |backup: &&BackupInfo| {
        backup.end_lsn < refuted.end
            && inventory.anchor_of(backup).is_some_and(|anchor| anchor.id == refuted.stock.id)
            && wal.is_some_and(|wal| wal.leads_from(backup))
            && !copies.history.failed.contains_key(&backup.id)
    };
    let between: Vec<&BackupInfo> = inventory.backups.iter().filter(is_between).collect();
    let (mut suspects, mut sound, mut faulty) = (between.as_slice(), refuted.stock, refuted.native);
    while let Some(&middle) = suspects.get(suspects.len() / 2) {
        let (before, after) = (&suspects[..suspects.len() / 2], &suspects[suspects.len() / 2 + 1..]);
        match (Point { native: middle, stock: sound, end: middle.end_lsn, ..refuted }).compare(copies)? {
            Verdict::Equal { .. } => (suspects, sound) = (after, middle),
            Verdict::Different(difference) => {
                note_refutation(copies, middle, &difference);
                tracing::warn!("backup {} differs too, and is no longer used", middle.id);
                (suspects, faulty) = (before, middle);
            }
        }
    }
    let again = Point { native: sound, stock: sound, end: faulty.end_lsn, ..refuted };
    if let Verdict::Different(_) = again.compare(copies)? {
        note_divergence(copies, again, None, faulty.start_lsn);
        tracing::warn!(
            "native replay from backup {} differs too, so restores now leave this WAL to PostgreSQL",
            sound.id
        );
    }
    Ok(())
}

fn note_refutation(copies: &Copies, backup: &BackupInfo, difference: &Error) {
    let cluster = &copies.history.cluster;
    let problem =
        difference.detail().and_then(|detail| detail.lines().next()).unwrap_or(difference.message());
    record(
        cluster,
        backup.id.as_str(),
        &Refutation { time: cluster.repository().now(), problem: problem.to_owned() },
    );
}

fn note_divergence(copies: &Copies, point: Point, agreed_to: Option<Lsn>, found_at: Lsn) {
    let cluster = &copies.history.cluster;
    let agreed_to = agreed_to.unwrap_or_default().max(point.native.start_lsn);
    let timeline =
        copies.history.wal(point.timeline).map_or(point.timeline, |wal| wal.history.timeline_at(agreed_to));
    let divergence = Divergence { time: cluster.repository().now(), timeline, agreed_to, found_at };
    record(cluster, &divergence.name(), &divergence);
}

/// The difference must be reported even where the repository cannot be written.
fn record(cluster: &Cluster, name: &str, note: &impl Note) {
    if let Err(error) = cluster.put_note(name, note) {
        tracing::warn!("the difference is not recorded, so restores do not know of it: {error}");
    }
}

#[test]
fn points_are_spread_up_to_the_last() {
    assert_eq!(spread(288, 3), [95, 191, 287]);
    assert_eq!(spread(4, 3), [1, 2, 3]);
    assert_eq!(spread(2, 3), [0, 1]);
    assert_eq!(spread(9, 1), [8]);
}
