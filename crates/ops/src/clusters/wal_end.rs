//! How far a cluster's transactions had come where its archive ends.

use std::ops::{ControlFlow, Range};

use anyhow::Result;
use jiff::Timestamp;
use pgreel_base::unless_lost;
use pgreel_history::{ClusterHistory, TimelineWal, WalkEnd, instant};
use pgreel_repo::Cluster;
use pgreel_repo::wal::{Facts, WalEventKind};
use pgreel_wal::typed::xlog::{self, Xlog};
use pgreel_wal::{Lsn, Xid};

/// The last stretch of one timeline's WAL, back to its last checkpoint and its last transaction.
#[derive(Default)]
pub(crate) struct WalEnd {
    /// When a transaction last ended, and a position that it is not beyond.
    pub last_outcome: Option<(Timestamp, Lsn)>,
    newest_xid: Option<Xid>,
    /// The record of the last checkpoint, and its redo position.
    checkpoint: Option<(Range<Lsn>, Lsn)>,
    is_damaged: bool,
}

impl WalEnd {
    pub(crate) fn read(wal: &TimelineWal) -> Result<WalEnd> {
        let Some(run) = wal.stored.iter().next_back() else { return Ok(WalEnd::default()) };
        let mut segments = 2;
        loop {
            let (first, mut end) = (run.end.saturating_sub(segments).max(run.start), WalEnd::default());
            let walked = wal.walk(first..=run.end - 1, |stretch| {
                end.add(stretch.facts);
                Ok(ControlFlow::<()>::Continue(()))
            })?;
            end.is_damaged = matches!(walked, WalkEnd::Blocked(_));
            let begin = wal.cluster.segment_size().start_of(first);
            let has_checkpoint = end.checkpoint.as_ref().is_some_and(|(_, redo)| *redo >= begin);
            if first == run.start || (has_checkpoint && end.last_outcome.is_some()) {
                return Ok(end);
            }
            segments *= 4;
        }
    }

    fn add(&mut self, facts: &Facts) {
        // A subtransaction that wrote nothing appears only in the commit record.
        let ended = facts.outcomes.as_ref().map(|outcomes| *outcomes.xids.end());
        self.newest_xid = [self.newest_xid, facts.newest_xid, ended].into_iter().flatten().reduce(Xid::newer);
        if let Some((outcomes, (last, _))) = facts.outcomes.as_ref().zip(facts.last) {
            self.last_outcome = Some((instant(*outcomes.times.end()), last));
        }
        for event in &facts.events {
            if let WalEventKind::Checkpoint { redo, .. } = event.what {
                self.checkpoint = Some((event.lsn..event.end, redo));
            }
        }
    }

    /// The id that the next transaction would get, unless the WAL does not tell.
    fn next_xid(&self, wal: &TimelineWal) -> Result<Option<Xid>> {
        let at_checkpoint = |(place, _): (Range<Lsn>, Lsn)| {
            unless_lost(wal.find_record(place, |record| {
                match xlog::parse(record).map(|parsed| parsed.map(Xlog::widen)) {
                    Ok(Some(Xlog::FullCheckpoint { checkpoint, .. })) => {
                        Some(Xid(checkpoint.next_xid.get() as u32))
                    }
                    _ => None,
                }
            }))
        };
        let at_checkpoint = self.checkpoint.clone().map(at_checkpoint).transpose()?.flatten().flatten();
        let after_newest = self.newest_xid.map(|xid| Xid(xid.0.wrapping_add(1)));
        Ok(at_checkpoint.into_iter().chain(after_newest).reduce(Xid::newer).filter(|_| !self.is_damaged))
    }
}

/// The next transaction id of each live timeline, or 0 where it is unknown. It changes with each archived transaction.
pub(super) fn next_xids(cluster: &Cluster) -> Result<Vec<u32>> {
    let history = ClusterHistory::take(cluster)?;
    let mut next_xids = Vec::new();
    for wal in history.live_timelines()?.into_iter().filter_map(|timeline| history.wal(timeline)) {
        next_xids.push(WalEnd::read(wal)?.next_xid(wal)?.map_or(0, |xid| xid.0));
    }
    Ok(next_xids)
}
