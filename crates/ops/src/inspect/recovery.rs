//! Whether a restore can stop just before a position, and what it must be told.

use std::collections::BTreeSet;
use std::ops::{Range, RangeInclusive};
use std::path::PathBuf;

use pgreel_base::{Error, ErrorKind, Result};
use pgreel_history::{ClusterHistory, Goal, Plan, Target};
use pgreel_snapshot::Snapshot;
use pgreel_wal::{Lsn, Timeline};

use super::Source;
use super::source::Place;

pub struct Recovery<'a> {
    history: &'a ClusterHistory,
    timeline: Timeline,
    /// From the end of each backup to where its WAL breaks off.
    windows: Vec<Range<Lsn>>,
    last_plan: Option<Planned>,
}

/// A plan holds for every position from its backup's end to its target.
struct Planned {
    positions: RangeInclusive<Lsn>,
    tablespaces: Vec<PlannedTablespace>,
}

struct PlannedTablespace {
    path: PathBuf,
    created: Lsn,
    /// The end of the first checkpoint at which native replay can hand over after creating it.
    movable_from: Option<Lsn>,
}

/// The paths that a restore's tablespaces had on the server.
#[derive(Default)]
pub struct Tablespaces {
    pub movable: BTreeSet<PathBuf>,
    /// PostgreSQL itself replays their creation, which no setting can send elsewhere.
    pub fixed: BTreeSet<PathBuf>,
}

pub enum Verdict {
    Reachable(Tablespaces),
    Unreachable(Error),
}

impl Source {
    /// Absent for a plain directory. It takes in the damage that reading has met so far.
    pub fn recovery(&self) -> Result<Option<Recovery<'_>>> {
        let Place::Archive { history, wal } = &self.place else { return Ok(None) };
        let (end, mut sound) = (self.end()?.0, history.sound(wal));
        for gap in self.gaps() {
            sound.remove(gap.start_lsn..gap.end_lsn);
        }
        let usable = self.backups.iter().filter(|it| !history.failed.contains_key(&it.id));
        let windows =
            usable.filter_map(|backup| Some(backup.end_lsn..sound.get(&backup.start_lsn)?.end.min(end)));
        Ok(Some(Recovery { history, timeline: wal.timeline(), windows: windows.collect(), last_plan: None }))
    }
}

impl Recovery<'_> {
    /// A quick test, by listings alone. Where it fails, so does [`judge`](Self::judge).
    pub fn may_reach(&self, lsn: Lsn) -> bool {
        self.windows.iter().any(|window| window.contains(&lsn))
    }

    /// Plans the restore, as `restore` would. Ask for later positions first, so that one plan serves many.
    pub fn judge(&mut self, lsn: Lsn) -> Result<Verdict> {
        let planned = match self.last_plan.take().filter(|planned| planned.positions.contains(&lsn)) {
            Some(planned) => planned,
            None => match self.plan(lsn) {
                Err(error) if error.kind() == ErrorKind::Unreachable || error.is_loss() => {
                    return Ok(Verdict::Unreachable(error));
                }
                planned => planned?,
            },
        };
        let mut tablespaces = Tablespaces::default();
        for tablespace in self.last_plan.insert(planned).tablespaces.iter().filter(|it| it.created < lsn) {
            let is_movable = tablespace.movable_from.is_some_and(|from| from <= lsn);
            let set = if is_movable { &mut tablespaces.movable } else { &mut tablespaces.fixed };
            set.insert(tablespace.path.clone());
        }
        tablespaces.movable = &tablespaces.movable - &tablespaces.fixed;
        Ok(Verdict::Reachable(tablespaces))
    }

    fn plan(&self, lsn: Lsn) -> Result<Planned> {
        let goal = Goal {
            target: Target::Lsn(lsn),
            exclusive: true,
            timeline: Some(self.timeline),
            ..Goal::default()
        };
        let plan = Plan::make(self.history, &goal)?;
        // A plan goes by summaries, and knows nothing of the damage that reading has met.
        if !self.may_reach(lsn) {
            let error = Error::new(ErrorKind::Unreachable, format!("the WAL that leads to {lsn} is damaged"));
            return Err(error.with_hint("`pgreel verify` says what this affects."));
        }
        let backup = Snapshot::open(&self.history.cluster, &plan.backup.id)?;
        let of_backup = backup.tablespaces().map(|it| PlannedTablespace {
            path: it.location,
            created: Lsn(0),
            movable_from: Some(Lsn(0)),
        });
        let handovers =
            plan.survey.checkpoints.iter().filter(|&&checkpoint| Some(checkpoint) <= plan.survey.handover());
        let of_wal = plan.survey.tablespaces.iter().map(|&(created, ref path)| {
            let movable_from =
                handovers.clone().find(|checkpoint| checkpoint.redo > created).map(|it| it.end);
            PlannedTablespace { path: path.clone(), created, movable_from }
        });
        Ok(Planned { positions: plan.backup.end_lsn..=lsn, tablespaces: of_backup.chain(of_wal).collect() })
    }
}
