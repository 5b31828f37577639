//! The last step before a segment is acknowledged: checking the record that it shares with the one before, and
//! making any damage known.

use anyhow::Result;
use pgreel_repo::wal::{Seams, Summary};
use pgreel_repo::{Cluster, SystemId};
use pgreel_wal::{FileName, Segment};

use super::store::Unacknowledged;
use super::{Archiver, Candidate, Pushed};

#[derive(Default)]
pub(super) struct Edges {
    /// The state after the last segment, which saves reading its summary back if the next one follows it.
    last: Option<(SystemId, Segment, Seams)>,
}

impl Edges {
    /// Reads what acknowledging this file will most likely need, while it is being stored. If that fails or the guess
    /// is wrong, it is read then.
    pub(super) fn expect(&mut self, archiver: &Archiver, file: &Candidate) {
        let FileName::Segment(name) = file.name else { return };
        self.last = archiver.cluster_of(file).ok().and_then(|cluster| {
            let segment = cluster.segment(name).ok()?;
            let before = Segment { number: segment.number.checked_sub(1)?, ..segment };
            Some((cluster.identity().system_id, before, seams_up_to(&cluster, Some(before)).ok()?))
        });
    }

    pub(super) fn acknowledge(&mut self, stored: Unacknowledged) -> Result<Pushed> {
        let Unacknowledged { mut pushed, cluster, segment: Some((segment, summary)) } = stored else {
            return Ok(stored.pushed);
        };
        let (id, size) = (cluster.identity().system_id, cluster.segment_size());
        let before = predecessor(segment, &summary);
        let mut seams = match self.last.take() {
            Some((last_id, last, seams)) if (last_id, Some(last)) == (id, before) => seams,
            _ => seams_up_to(&cluster, before)?,
        };
        pushed.damage = seams.cross(size.start_of(segment.number), &summary).err().or(pushed.damage);
        self.last = Some((id, segment, seams));

        if let Some(damage) = &pushed.damage {
            cluster.put_note(&pushed.name, damage)?;
            tracing::warn!(
                "{} is damaged: it has {} at {}\n  It is archived as it is, but recovery cannot pass that point.\n  \
                 hint: take a new backup now. If a standby has a sound copy, `pgreel wal push --repair` takes it.",
                pushed.name,
                damage.problem,
                damage.lsn
            );
        }
        Ok(pushed)
    }
}

fn predecessor(segment: Segment, summary: &Summary) -> Option<Segment> {
    Some(Segment { timeline: summary.first_timeline?, number: segment.number.checked_sub(1)? })
}

/// The state after `last`, from the summaries back to the segment in which its last record begins.
fn seams_up_to(cluster: &Cluster, mut last: Option<Segment>) -> Result<Seams> {
    let mut chain = Vec::new();
    while let Some(segment) = last {
        let summary = match cluster.summary(segment) {
            Ok(Some(summary)) => summary,
            Err(error) if !error.is_loss() => return Err(error.into()),
            // Planning a restore and `verify` check every edge again, so this one is not forgotten.
            _ => break,
        };
        last = predecessor(segment, &summary).filter(|_| summary.is_inside_record());
        chain.push((segment, summary));
    }
    let mut seams = Seams::new(cluster.identity());
    for (segment, summary) in chain.iter().rev() {
        let _reported_when_archived = seams.cross(cluster.segment_size().start_of(segment.number), summary);
    }
    Ok(seams)
}
