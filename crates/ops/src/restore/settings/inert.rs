//! Keeping a copy from acting in the original's name.
//!
//! None of this asks what the cluster holds: a subscription or a job can be created by any WAL up to the last.

use super::Draft;
use super::marked::Group;
use crate::conf;
use crate::restore::path_of;

/// Libraries that start no background worker.
const WITHOUT_WORKERS: [&str; 27] = [
    "anon",
    "auth_delay",
    "auto_explain",
    "credcheck",
    "decoderbufs",
    "hypopg",
    "passwordcheck",
    "pg_hint_plan",
    "pg_overexplain",
    "pg_qualstats",
    "pg_repack",
    "pg_stat_kcache",
    "pg_stat_monitor",
    "pg_stat_statements",
    "pg_store_plans",
    "pgaudit",
    "pgoutput",
    "pgreel",
    "plperl",
    "plpgsql",
    "plpython3",
    "plugin_debugger",
    "postgis-3",
    "sepgsql",
    "set_user",
    "vector",
    "wal2json",
];
/// Libraries without which the data cannot be read, and the settings that stop their jobs.
const ESSENTIAL: [(&str, &[(&str, &str)]); 4] = [
    ("timescaledb", &[("timescaledb.max_background_workers", "0")]),
    (
        "citus",
        &[
            ("citus.recover_2pc_interval", "-1"),
            ("citus.defer_shard_delete_interval", "-1"),
            ("citus.background_task_queue_interval", "-1"),
            ("citus.distributed_deadlock_detection_factor", "-1"),
        ],
    ),
    ("orioledb", &[]),
    ("pg_tde", &[]),
];
/// Libraries that run jobs or replicate, and write no WAL of their own kind.
const SCHEDULERS: [&str; 7] =
    ["pg_cron", "pg_dbms_job", "pg_net", "pg_partman_bgw", "pg_squeeze", "pg_task", "pglogical"];

pub(super) fn configure(draft: &mut Draft) {
    let change = "turned archiving off; --archive keeps it on, for a server that replaces the original";
    draft.change(Group::Inert, "archive_mode", "off", change);
    draft.change(Group::Inert, "max_logical_replication_workers", "0", "turned subscriptions off");

    if draft.job.databases.is_some() {
        // A standby that followed this timeline would drop the other databases too.
        for name in ["archive_command", "archive_library"] {
            draft.set(Group::Inert, name, "");
        }
    }

    let role = &draft.job.request.role;
    let ties = [
        ("archive_cleanup_command", true),
        ("primary_slot_name", role.standby),
        ("primary_conninfo", role.standby && role.primary.is_none()),
    ];
    for (name, is_used) in ties {
        if is_used && draft.is_set(name) {
            draft.change(Group::Inert, name, "", format!("turned {name} off"));
        }
    }
    if role.standby && draft.is_on("sync_replication_slots") == Some(true) {
        draft.change(Group::Inert, "sync_replication_slots", "off", "turned sync_replication_slots off");
    }
    stop_workers(draft);
}

fn stop_workers(draft: &mut Draft) {
    if !draft.view.has(&draft.view.main_file()) {
        // The server may be started with settings from elsewhere, and those may load a scheduler.
        for (name, value) in [("cron.launch_active_jobs", "off"), ("timescaledb.max_background_workers", "0")]
        {
            draft.change(
                Group::Inert,
                name,
                value,
                format!("set {name} to {value}, in case that extension is loaded"),
            );
        }
    }
    let preloaded = draft.value("shared_preload_libraries").to_vec();
    let libraries: Vec<(&[u8], String)> =
        conf::items(&preloaded).into_iter().map(|item| (item, library_name(item))).collect();
    let may_work = |name: &str| !WITHOUT_WORKERS.contains(&name);
    let suspects: Vec<&str> =
        libraries.iter().map(|(_, name)| name.as_str()).filter(|name| may_work(name)).collect();
    if suspects.is_empty() || draft.is_chosen("max_worker_processes") {
        return;
    }

    // Without room for a worker none can run, whatever it is. But a server that takes queries during recovery must
    // have as much room as the original had.
    let takes_queries =
        draft.job.pauses() || (draft.is_chosen("hot_standby") && draft.is_on("hot_standby") == Some(true));
    if !takes_queries {
        let change = format!(
            "turned background workers and parallel queries off, so that {} can run no job",
            suspects.join(", ")
        );
        draft.change(Group::Inert, "max_worker_processes", "0", change);
        draft.change(
            Group::Inert,
            "hot_standby",
            "off",
            "turned hot_standby off, which needs room for workers",
        );
        return;
    }

    // WAL that is not replayed natively may be some library's own, which recovery then needs.
    let has_foreign_wal = draft.job.plan.survey.unsupported.is_some();
    let (mut kept, mut dropped) = (Vec::new(), Vec::new());
    for (item, name) in &libraries {
        if let Some((_, switches)) = ESSENTIAL.iter().find(|(essential, _)| essential == name) {
            for (setting, value) in *switches {
                draft.change(
                    Group::Inert,
                    setting,
                    *value,
                    format!("set {setting} to {value}, so that it runs no job"),
                );
            }
        } else if SCHEDULERS.contains(&name.as_str()) || (may_work(name) && !has_foreign_wal) {
            dropped.push(name.as_str());
            continue;
        } else if may_work(name) {
            tracing::warn!(
                "{name} stays loaded, since recovery may need it. Any job of its own runs once the copy is promoted"
            );
        }
        kept.push(*item);
    }
    if !dropped.is_empty() {
        let change =
            format!("took {} out of shared_preload_libraries, so that no job runs", dropped.join(", "));
        draft.change(Group::Inert, "shared_preload_libraries", kept.join(&b','), change);
    }
}

/// `pg_cron`, of `"$libdir/pg_cron.so"`.
fn library_name(item: &[u8]) -> String {
    path_of(conf::item_text(item)).file_stem().unwrap_or_default().to_string_lossy().into_owned()
}
