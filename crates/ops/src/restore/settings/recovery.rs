//! The settings that take PostgreSQL from the handover to the target.

use std::ffi::OsString;

use pgreel_history::{Target, postgres_time};

use super::Draft;
use super::marked::{Group, HOLD};
use crate::conf;
use crate::restore::{Action, End, Job};
use crate::text::server_command;

pub(super) fn configure(draft: &mut Draft) {
    let (job, role) = (draft.job, &draft.job.request.role);
    let plan = job.plan;
    if let Some(primary) = &role.primary {
        draft.change(Group::Lasting, "primary_conninfo", primary.as_str(), "set primary_conninfo");
    }
    let follows = role.standby && !job.has_target();

    let last = plan.wal.name(plan.last_segment()).to_string();
    let (bound, timeline) = match job.end {
        End::AsPlanned => (vec!["--until", &last], plan.wal.timeline().to_string()),
        End::OfTimeline => (vec!["--at-least", &last], plan.wal.timeline().to_string()),
        End::OfArchive => (vec!["--at-least", &last], "latest".into()),
    };
    let mut settings: Vec<(&str, Vec<u8>)> = vec![
        (
            "restore_command",
            [command(job, &[&["wal", "fetch"], &bound[..]].concat()), b" %f %p".to_vec()].concat(),
        ),
        ("recovery_target_timeline", timeline.into()),
    ];
    if !follows {
        settings.push(("recovery_end_command", command(job, &["forget-recovery"])));
        settings.extend(job.hold.map(|name| (HOLD, name.into())));
        // The one would hold every commit back, and the other end recovery early.
        for (name, neutral) in [("recovery_min_apply_delay", "0"), ("promote_trigger_file", "")] {
            if draft.is_set(name) && !draft.is_chosen(name) {
                settings.push((name, neutral.into()));
            }
        }
    }
    if let Some(target) = target(&plan.target) {
        let action = match role.action {
            Action::Promote => "promote",
            Action::Pause => "pause",
            Action::Shutdown => "shutdown",
        };
        let inclusive = if plan.exclusive { "off" } else { "on" };
        settings.extend([
            target,
            ("recovery_target_action", action.into()),
            ("recovery_target_inclusive", inclusive.into()),
        ]);
    }
    for (name, value) in settings {
        draft.set(Group::Recovery, name, value);
    }

    if job.pauses() && conf::boolean(draft.value("hot_standby")) == Some(false) {
        draft.change(
            Group::Recovery,
            "hot_standby",
            "on",
            "turned hot_standby on until recovery ends, since a pause needs it",
        );
    }
}

/// A command that runs pgreel on this cluster.
fn command(job: &Job, words: &[&str]) -> Vec<u8> {
    let system_id = job.plan.wal.cluster.identity().system_id.to_string();
    let own = ["--cluster", &system_id].into_iter().chain(words.iter().copied()).map(OsString::from);
    server_command(&job.request.resources.program.iter().cloned().chain(own).collect::<Vec<_>>())
}

fn target(target: &Target) -> Option<(&'static str, Vec<u8>)> {
    Some(match target {
        Target::Latest => return None,
        Target::Immediate => ("recovery_target", "immediate".into()),
        Target::Time(time) => ("recovery_target_time", postgres_time(*time).into()),
        Target::Lsn(lsn) => ("recovery_target_lsn", lsn.to_string().into()),
        Target::Xid(xid) => ("recovery_target_xid", xid.to_string().into()),
        Target::Name(name) => ("recovery_target_name", name.clone().into()),
    })
}
