//! WAL that is archived while a restore without a target runs. A seal is final, so it comes after a last look.

use anyhow::Result;
use pgreel_base::Progress;
use pgreel_history::{ClusterHistory, Goal, Plan};
use pgreel_redo::Replay;

use super::destination::Destination;
use super::files::Files;
use super::{End, Job};
use crate::replay;

/// An original that goes on writing is never caught up with.
const MOST_LOOKS: usize = 3;

/// The archive as it was at the last look, and the way to its end.
pub(super) struct Later {
    pub history: ClusterHistory,
    pub plan: Plan,
}

/// Does all the slow work, and then replays what has been archived meanwhile. Says whether that was possible.
pub(super) fn catch_up(
    job: &Job,
    run: &mut Replay,
    later: &mut Option<Box<Later>>,
    (files, destination): (&Files, &Destination),
    progress: &dyn Progress,
) -> Result<bool> {
    if job.end == End::AsPlanned {
        return Ok(true);
    }
    let goal = Goal { backup: Some(job.plan.backup.id.clone()), ..job.request.goal.clone() };
    for _ in 0..MOST_LOOKS {
        run.flush()?;
        files.fill(progress)?;
        destination.sync()?;
        let history = ClusterHistory::take(&job.plan.wal.cluster)?;
        let Ok(plan) = Plan::make(&history, &goal) else { return Ok(false) };
        let (before, survey) = (later.as_ref().map_or(job.plan, |later| &later.plan), &plan.survey);
        let reached = before.survey.replayed_to();
        let spans = |plan: &Plan| -> Vec<_> {
            let spans = plan.wal.history.spans().filter(|(_, span)| span.start < reached);
            spans.map(|(timeline, span)| (timeline, span.start)).collect()
        };
        let goes_on = spans(&plan) == spans(before) && survey.replayed_to() >= reached;
        if !goes_on || !survey.can_be_sealed() || survey.tablespaces != before.survey.tablespaces {
            return Ok(false);
        }
        if survey.replayed_to() == reached {
            break;
        }
        replay::advance(run, &plan.wal, (survey.replayed_to(), survey.read_to()), progress)?;
        *later = Some(Box::new(Later { history, plan }));
    }
    Ok(true)
}
