//! Every archived file against its hash, every segment against its summary and index, and every edge between two.

use std::collections::{BTreeMap, HashSet};
use std::sync::Mutex;

use anyhow::Result;
use pgreel_base::{Error, lock, parallel};
use pgreel_repo::notes::MinimalWal;
use pgreel_repo::wal::{Damage, StoredFile, Summarizer};
use pgreel_repo::{ObjectEntry, ObjectKind, Role};
use pgreel_wal::{Lsn, Segment};

use super::Check;
use super::index::Indexes;
use pgreel_history::{ClusterHistory, Walker};

/// Finds the segments that recovery cannot pass, and brings the history and the notes up to date.
pub(super) fn check(check: &Check, history: &mut ClusterHistory, objects: &[ObjectEntry]) -> Result<()> {
    let (cluster, parts_read) = (check.cluster, Mutex::new(HashSet::new()));
    let opened = |file: &StoredFile| lock(&parts_read).extend(file.part_keys());
    let (mut damage, minimal_wal) = segments(check, history, &opened)?;

    parallel::map(cluster.other_files()?, cluster.repository().transfers(), |file| {
        check.progress.advance(file.stored_bytes);
        let read = |file: StoredFile| {
            opened(&file);
            file.check()
        };
        check.faults.note(cluster.open_listed(&file).and_then(|file| file.map(read).transpose()))
    })?;
    let parts_read = std::mem::take(&mut *lock(&parts_read));
    let is_orphan = |object: &&ObjectEntry| match object.kind {
        ObjectKind::Wal(_, Role::Part) => !parts_read.contains(object.key()),
        ObjectKind::Wal(segment, Role::Index) => !history.inventory.has(segment),
        _ => false,
    };
    check.read_back(objects.iter().filter(is_orphan))?;

    for &segment in damage.keys().chain(history.damage.keys()) {
        if damage.get(&segment) != history.damage.get(&segment) {
            check.leave(&cluster.name_of(segment).to_string(), damage.get(&segment));
        }
    }
    for (&segment, &lsn) in
        minimal_wal.iter().filter(|(segment, _)| !history.minimal_wal.contains_key(segment))
    {
        check.leave(&cluster.name_of(segment).to_string(), Some(&MinimalWal { lsn }));
    }
    tails(check, history)?;
    damage.extend(history.timelines.iter().flat_map(|line| line.damaged_tails()));
    history.damage = damage;
    history.minimal_wal.extend(minimal_wal);
    Ok(())
}

fn tails(check: &Check, history: &ClusterHistory) -> Result<()> {
    let cluster = check.cluster;
    parallel::map(&history.inventory.tails, cluster.repository().transfers(), |listed| {
        let read = cluster.open_tail(listed.segment)?.map_or(Ok(()), |tail| tail.check());
        check.progress.advance(listed.stored_bytes);
        // Once its segment is archived, a tail is of no use, and may be half removed.
        let superseded =
            read.is_err() && pgreel_base::unless_lost(cluster.summary(listed.segment))?.flatten().is_some();
        check.faults.note(if superseded { Ok(()) } else { read })
    })?;
    Ok(())
}

fn segments(
    check: &Check,
    history: &ClusterHistory,
    opened: &(dyn Fn(&StoredFile) + Sync),
) -> Result<(BTreeMap<Segment, Damage>, BTreeMap<Segment, Lsn>)> {
    let (cluster, size) = (check.cluster, check.cluster.segment_size());
    let indexes = Indexes::new(check);
    let summarize = |segment| {
        let file = cluster.open_segment(segment)?;
        opened(&file);
        let mut summarizer = Summarizer::new(cluster.identity(), size.start_of(segment.number));
        file.for_each_frame(|frame| {
            summarizer.feed(frame);
            Ok::<(), Error>(())
        })?;
        let (summary, index) = summarizer.finish_with_index();
        if cluster.summary(segment)?.as_ref() != Some(&summary) {
            let key = cluster.name_of(segment).to_string();
            return Err(Error::damaged(key, "its summary does not fit its content"));
        }
        indexes.check(segment, &file, index)?;
        Ok(summary)
    };
    let read = |archived: &pgreel_repo::wal::ArchivedSegment| {
        check.progress.advance(archived.stored_bytes);
        (archived.segment, check.faults.note(summarize(archived.segment)))
    };
    parallel::ordered(&history.inventory.segments, cluster.repository().transfers(), read, |summaries| {
        let (mut found, mut minimal_wal, mut walker) =
            (BTreeMap::new(), BTreeMap::new(), Walker::new(cluster));
        for (segment, summary) in summaries {
            let Some(summary) = summary? else {
                found.insert(segment, Damage::unreadable(size.start_of(segment.number)));
                continue;
            };
            found.extend(walker.check(segment, &summary)?.map(|damage| (segment, damage)));
            minimal_wal.extend(summary.facts.minimal_wal().map(|lsn| (segment, lsn)));
        }
        Ok((found, minimal_wal))
    })
}
