//! `timeline abandon`: says which of two competing branches is not the cluster's present.

use anyhow::{Result, ensure};
use pgreel_base::refused;
use pgreel_history::ClusterHistory;
use pgreel_repo::Cluster;
use pgreel_repo::notes::Abandonment;
use pgreel_wal::Timeline;
use serde::Serialize;

#[derive(Debug, Serialize)]
pub struct Report {
    pub timeline: Timeline,
    pub abandoned: bool,
    /// The timelines that may be the cluster's present now. With more than one, they still compete.
    pub live_timelines: Vec<Timeline>,
}

/// Sets or clears the mark. It removes nothing, but `expire` no longer protects a marked timeline.
pub fn set_abandoned(cluster: &Cluster, timeline: Timeline, abandoned: bool) -> Result<Report> {
    let mut history = ClusterHistory::take(cluster)?;
    let is_marked = history.inventory.abandoned.contains(&timeline);
    ensure!(
        is_marked || history.inventory.timelines().contains(&timeline) || history.wal(timeline).is_some(),
        refused!("the archive has no timeline {timeline}").with_hint("`pgreel status` lists the timelines.")
    );
    history.revived.remove(&timeline);
    if abandoned {
        history.inventory.abandoned.insert(timeline);
        ensure_restorable_without(&history, timeline)?;
        // With that, the operator has chosen anew.
        for other in std::mem::take(&mut history.revived).into_keys() {
            cluster.delete_note::<Abandonment>(&other.to_string())?;
        }
        // Later work voids the mark, so a host whose clock is behind must not date it before what is there already.
        let written = history.wal(timeline).map(|wal| wal.last_time()).transpose()?.flatten();
        let now = cluster.repository().now();
        cluster.put_note(
            &timeline.to_string(),
            &Abandonment { time: written.map_or(now, |time| time.max(now)) },
        )?;
    } else {
        history.inventory.abandoned.remove(&timeline);
        cluster.delete_note::<Abandonment>(&timeline.to_string())?;
    }
    Ok(Report { timeline, abandoned, live_timelines: history.live_timelines()?.into_iter().collect() })
}

fn ensure_restorable_without(history: &ClusterHistory, timeline: Timeline) -> Result<()> {
    let Some(newest) = history.newest_timeline() else {
        anyhow::bail!(
            refused!("timeline {timeline} is the only one that is not abandoned")
                .with_hint("`pgreel timeline abandon N --undo` takes another back.")
        );
    };
    let (broken, backups) = (history.broken_backups(), &history.inventory.backups);
    let has_backup = |timeline| {
        history
            .wal(timeline)
            .is_some_and(|wal| backups.iter().any(|it| wal.leads_from(it) && !broken.contains_key(&it.id)))
    };
    ensure!(
        has_backup(newest) || !has_backup(timeline),
        refused!("without timeline {timeline} the latest is timeline {newest}, to which no backup leads")
            .with_hint(format!("if timeline {newest} is the right one, take a backup of its server first."))
    );
    Ok(())
}
