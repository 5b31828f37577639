//! The last step before a segment is acknowledged: checking the record that it shares with the one before, and
//! making any damage known.

use anyhow::Result;
use pgreel_history::Walker;
use pgreel_repo::Cluster;
use pgreel_repo::notes::MinimalWal;
use pgreel_wal::{FileName, Segment};

use super::{Pushed, Unacknowledged};

#[derive(Default)]
pub struct Edges {
    /// It stands after the last segment, which saves reading that summary back if the next one follows it.
    walker: Option<Walker>,
}

impl Edges {
    fn walker(&mut self, cluster: &Cluster) -> &mut Walker {
        self.walker.take_if(|walker| walker.cluster().identity() != cluster.identity());
        self.walker.get_or_insert_with(|| Walker::new(cluster))
    }

    /// Reads what acknowledging this file will most likely need, while it is being stored. If that fails or the guess
    /// is wrong, it is read then.
    pub(crate) fn expect(&mut self, cluster: &Cluster, name: FileName) {
        if let FileName::Segment(name) = name
            && let Ok(segment) = cluster.segment(name)
        {
            let before = segment.number.checked_sub(1).map(|number| Segment { number, ..segment });
            let _read_again_if_needed = self.walker(cluster).stand_after(before);
        }
    }

    pub fn acknowledge(&mut self, stored: Unacknowledged) -> Result<Pushed> {
        let Unacknowledged { mut pushed, cluster, segment: Some((segment, summary)) } = stored else {
            return Ok(stored.pushed);
        };
        pushed.damage = self.walker(&cluster).check(segment, &summary)?;
        if let Some(lsn) = summary.facts.minimal_wal() {
            cluster.put_note(&pushed.name, &MinimalWal { lsn })?;
            tracing::warn!(
                "from {lsn} on, the server ran with wal_level = minimal, which no recovery can pass\n  hint: take a new backup now."
            );
        }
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
