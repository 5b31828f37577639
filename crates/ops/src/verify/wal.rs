//! Every archived file against its hash, every segment against its summary, and every edge between two.

use std::collections::{BTreeMap, HashSet};
use std::sync::Mutex;

use anyhow::Result;
use pgreel_repo::wal::{Damage, Seams, StoredFile, Summary};
use pgreel_repo::{Error, Held, Kind, Role};
use pgreel_wal::Segment;

use super::Check;
use crate::coverage::Coverage;
use crate::{lock, parallel};

/// Returns the segments that recovery cannot pass, and brings their notes up to date.
pub(super) fn check(
    check: &Check,
    coverage: &Coverage,
    objects: &[Held],
) -> Result<BTreeMap<Segment, Damage>> {
    let (cluster, parts_read) = (check.cluster, Mutex::new(HashSet::new()));
    let opened = |file: &StoredFile| lock(&parts_read).extend(file.part_keys());
    let mut damage = segments(check, coverage, &opened)?;

    parallel::map(cluster.other_files()?, cluster.repository().transfers(), |file| {
        check.progress.advance(file.stored_bytes);
        let read = |file: StoredFile| (opened(&file), file.check()).1;
        check.faults.note(cluster.open_listed(&file).and_then(|file| file.map(read).transpose()))
    })?;
    let parts_read = std::mem::take(&mut *lock(&parts_read));
    let is_orphan =
        |held: &&Held| matches!(held.kind, Kind::Wal(_, Role::Part)) && !parts_read.contains(held.key());
    check.read_back(objects.iter().filter(is_orphan))?;

    for &segment in damage.keys().chain(coverage.damage.keys()) {
        if damage.get(&segment) != coverage.damage.get(&segment) {
            check.leave(&cluster.name_of(segment).to_string(), damage.get(&segment));
        }
    }
    tails(check, coverage)?;
    damage.extend(coverage.lines.iter().flat_map(|line| line.route.damaged_tails()));
    Ok(damage)
}

fn tails(check: &Check, coverage: &Coverage) -> Result<()> {
    let cluster = check.cluster;
    parallel::map(&coverage.inventory.tails, cluster.repository().transfers(), |listed| {
        let read = cluster.open_tail(listed.segment)?.map_or(Ok(()), |tail| tail.check());
        check.progress.advance(listed.stored_bytes);
        // Once its segment is archived, a tail is of no use, and may be half removed.
        let superseded = read.is_err() && matches!(cluster.summary(listed.segment), Ok(Some(_)));
        check.faults.note(if superseded { Ok(()) } else { read })
    })?;
    Ok(())
}

fn segments(
    check: &Check,
    coverage: &Coverage,
    opened: &(dyn Fn(&StoredFile) + Sync),
) -> Result<BTreeMap<Segment, Damage>> {
    let (cluster, size) = (check.cluster, check.cluster.segment_size());
    let summarize = |segment| {
        let file = cluster.open_segment(segment)?;
        opened(&file);
        let summary = file.summarize(segment)?;
        if cluster.summary(segment)?.as_ref() != Some(&summary) {
            let key = cluster.name_of(segment).to_string();
            return Err(Error::Damaged { key, reason: "its summary does not fit its content".into() });
        }
        Ok(summary)
    };
    let read = |archived: &pgreel_repo::wal::ArchivedSegment| {
        check.progress.advance(archived.stored_bytes);
        (archived.segment, check.faults.note(summarize(archived.segment)))
    };
    parallel::ordered(&coverage.inventory.segments, cluster.repository().transfers(), read, |summaries| {
        let (mut found, mut next): (BTreeMap<Segment, Damage>, Option<(Segment, Seams)>) = Default::default();
        for (segment, summary) in summaries {
            let start = size.start_of(segment.number);
            let Some(summary) = summary? else {
                found.insert(
                    segment,
                    Damage { lsn: start, problem: "a stored copy that cannot be read".into() },
                );
                continue;
            };
            let mut seams = match next.take() {
                Some((expected, seams)) if expected == segment => seams,
                _ => seams_before(coverage, segment)?,
            };
            found.extend(seams.cross(start, &summary).err().or(summary.damage).map(|it| (segment, it)));
            next = Some((Segment { number: segment.number + 1, ..segment }, seams));
        }
        Ok(found)
    })
}

/// The state before a segment that begins a run. If it begins a timeline, the segments before it are an ancestor's.
fn seams_before(coverage: &Coverage, segment: Segment) -> Result<Seams> {
    let (cluster, mut chain) = (&coverage.cluster, Vec::<(u64, Summary)>::new());
    if let Some(line) = coverage.lines.iter().find(|line| line.timeline() == segment.timeline) {
        for number in (0..segment.number).rev() {
            match cluster.summary(line.route.segment(number)) {
                Ok(Some(summary)) => chain.push((number, summary)),
                Err(error) if !error.is_loss() => return Err(error.into()),
                _ => break,
            }
            if chain.last().is_some_and(|(_, summary)| !summary.is_inside_record()) {
                break;
            }
        }
    }
    let mut seams = Seams::new(cluster.identity());
    for (number, summary) in chain.iter().rev() {
        let _reported_in_its_turn = seams.cross(cluster.segment_size().start_of(*number), summary);
    }
    Ok(seams)
}
