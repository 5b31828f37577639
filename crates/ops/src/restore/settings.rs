//! Making the restored directory recover to the target, and harmless to the server that it is a copy of.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use pgreel_datadir::ControlFile;

use super::conf::{self, Configuration};
use super::{Action, Request};
use crate::text::server_command;
use pgreel_history::{Plan, Target, postgres_time};

/// They would lead the copy to the original's files.
const PATHS: [&str; 5] = ["data_directory", "hba_file", "ident_file", "external_pid_file", "config_file"];
/// They belong to an earlier recovery, or to the original's place in a replication setup.
const INHERITED: [&str; 9] = [
    "restore_command",
    "archive_cleanup_command",
    "recovery_end_command",
    "recovery_min_apply_delay",
    "primary_conninfo",
    "primary_slot_name",
    "promote_trigger_file",
    "synchronous_standby_names",
    "synchronized_standby_slots",
];
/// The defaults of the five limits, in the order of the control file's.
const DEFAULT_LIMITS: [u32; 5] = [100, 8, 10, 0, 64];
/// The file of `pg_subscription`, unless that was rewritten.
const SUBSCRIPTIONS: &str = "global/6100";

#[derive(Default)]
pub(super) struct Changes {
    pub notes: Vec<String>,
}

/// `control` is the backup's.
pub(super) fn configure(
    root: &Path,
    request: &Request,
    plan: &Plan,
    control: &ControlFile,
) -> Result<Changes> {
    let mut changes = Changes::default();
    let tls_file = |name: &str| {
        matches!(
            name,
            "ssl_cert_file" | "ssl_key_file" | "ssl_ca_file" | "ssl_crl_file" | "ssl_dh_params_file"
        )
    };
    let unwanted = |name: &str, value: &str| {
        PATHS.contains(&name)
            || INHERITED.contains(&name)
            || name.starts_with("recovery_target")
            || (name == "log_directory" && value.starts_with('/'))
    };
    let Configuration { values, disabled } =
        Configuration::prune(root, &[conf::MAIN, conf::AUTO], &unwanted)?;
    if !disabled.is_empty() {
        changes.notes.push(format!("turned off inherited settings: {}", disabled.join(", ")));
    }

    // On Debian these live outside the data directory. The minimal ones let only this host's own users in.
    let stand_ins = [
        (conf::MAIN, "listen_addresses = ''\n"),
        ("pg_hba.conf", "local all all peer\nlocal replication all peer\n"),
        ("pg_ident.conf", ""),
    ];
    for (name, content) in stand_ins.into_iter().filter(|(name, _)| !root.join(name).exists()) {
        append(
            &root.join(name),
            format!("# Written by pgreel restore, since the backup has no such file.\n{content}").as_bytes(),
        )?;
        changes
            .notes
            .push(format!("wrote a minimal {name}, since the original is not in the data directory"));
    }

    let mut lines = b"\n# Written by pgreel restore.\n".to_vec();
    let mut set = |name: &str, value: &[u8]| lines.extend(conf::line(name, value));
    let is_on = |name: &str| {
        values.get(name).map(|value| !matches!(value.to_lowercase().as_str(), "off" | "false" | "no" | "0"))
    };
    if !request.role.archive && !request.role.standby {
        set("archive_mode", b"off");
        changes.notes.push(
            "turned archiving off; --archive keeps it on, for a server that replaces the original".into(),
        );
    }
    let is_set = |name: &str| values.get(name).is_some_and(|value| !value.is_empty());
    if request.role.archive
        && (is_on("archive_mode") != Some(true) || !(is_set("archive_library") || is_set("archive_command")))
    {
        set("archive_mode", b"on");
        set("archive_library", b"");
        set(
            "archive_command",
            &[server_command(&request.resources.program), b" wal push %p".to_vec()].concat(),
        );
        changes.notes.push("turned archiving to this repository on, since the backup's configuration lacks it; `pgreel setup` switches to the module".into());
    } else if request.role.archive {
        changes.notes.push("kept the original's archiver. `pgreel check` proves that it works here, and `pgreel setup --replace` mends it".into());
    }
    if is_on("ssl") == Some(true)
        && values
            .iter()
            .any(|(name, value)| tls_file(name) && !value.is_empty() && !root.join(value).exists())
    {
        set("ssl", b"off");
        changes.notes.push("turned ssl off, since its files are not on this host".into());
    }
    for (name, logged) in crate::wal_settings::WalSettings::read(plan, control)?.at_end() {
        let configured = match name {
            "wal_level" => values.get(name).map_or("replica", String::as_str),
            _ if is_on(name) == Some(true) => "on",
            _ => "off",
        };
        if !configured.eq_ignore_ascii_case(logged) {
            set(name, logged.as_bytes());
            changes.notes.push(format!("set {name} to {logged}, as the WAL has it"));
        }
    }
    // A standby that takes queries refuses WAL from a server with higher limits than its own.
    for (index, (name, in_backup)) in control.limits().into_iter().enumerate() {
        let needed = in_backup.max(plan.survey.limits[index]);
        if needed > values.get(name).and_then(|value| value.parse().ok()).unwrap_or(DEFAULT_LIMITS[index]) {
            set(name, needed.to_string().as_bytes());
            changes.notes.push(format!("raised {name} to {needed}, as the WAL requires"));
        }
    }
    // A session can have turned this on for itself, and recovery panics without it.
    let is_in_place = |entry: fs::DirEntry| entry.file_type().is_ok_and(|kind| kind.is_dir());
    let tablespaces = pgreel_base::if_there(fs::read_dir(root.join("pg_tblspc")))?;
    if plan.survey.has_in_place_tablespace || tablespaces.into_iter().flatten().flatten().any(is_in_place) {
        set("allow_in_place_tablespaces", b"on");
    }
    if request.role.action == Action::Pause && is_on("hot_standby") == Some(false) {
        set("hot_standby", b"on");
    }
    if let Some(primary) = &request.role.primary {
        set("primary_conninfo", primary.as_bytes());
    }
    for (name, value) in recovery_settings(request, plan) {
        set(name, &value);
    }
    append(&root.join(conf::AUTO), &lines)?;
    append(&root.join(if request.role.standby { "standby.signal" } else { "recovery.signal" }), b"")?;

    if fs::metadata(root.join(SUBSCRIPTIONS)).is_ok_and(|file| file.len() > 0) && !request.role.standby {
        tracing::warn!(
            "this cluster has had subscriptions. Once promoted, the copy takes changes from their slots, which the original then \
             misses. To prevent that, start it with max_logical_replication_workers = 0"
        );
    }
    Ok(changes)
}

fn recovery_settings(request: &Request, plan: &Plan) -> Vec<(&'static str, Vec<u8>)> {
    let cluster = &plan.wal.cluster;
    let follows_on = request.role.standby && plan.target == Target::Latest;
    let mut words = request.resources.program.clone();
    words.extend(["--cluster", &cluster.identity().system_id.to_string(), "wal", "fetch"].map(Into::into));
    if !follows_on {
        words.extend([
            "--until".into(),
            cluster.name_of(plan.wal.segment(plan.last_segment())).to_string().into(),
        ]);
    }
    let timeline = if follows_on && plan.is_latest && request.goal.timeline.is_none() {
        "latest".into()
    } else {
        plan.wal.history.timeline().to_string()
    };
    let mut settings = vec![
        ("restore_command", [server_command(&words), b" %f %p".to_vec()].concat()),
        ("recovery_target_timeline", timeline.into()),
    ];

    if !follows_on {
        // Left in place, these settings would derail every standby that is cloned from the promoted server.
        settings.push((
            "recovery_end_command",
            [server_command(&request.resources.program), b" forget-recovery".to_vec()].concat(),
        ));
    }
    let (name, value) = match &plan.target {
        Target::Latest => return settings,
        Target::Immediate => ("recovery_target", "immediate".into()),
        Target::Time(time) => ("recovery_target_time", postgres_time(*time)),
        Target::Lsn(lsn) => ("recovery_target_lsn", lsn.to_string()),
        Target::Xid(xid) => ("recovery_target_xid", xid.to_string()),
        Target::Name(name) => ("recovery_target_name", name.clone()),
    };
    let action = match request.role.action {
        Action::Promote => "promote",
        Action::Pause => "pause",
        Action::Shutdown => "shutdown",
    };
    settings.extend([(name, value.into()), ("recovery_target_action", action.into())]);
    if plan.exclusive {
        settings.push(("recovery_target_inclusive", "off".into()));
    }
    settings
}

/// Turns off what `restore` wrote about the target, once the server in this directory has reached it.
pub fn forget_recovery(root: &Path) -> Result<()> {
    let unwanted = |name: &str, _: &str| {
        matches!(name, "restore_command" | "recovery_end_command") || name.starts_with("recovery_target")
    };
    Configuration::prune(root, &[conf::AUTO], &unwanted).map(drop)
}

pub(super) fn append(path: &Path, content: &[u8]) -> Result<()> {
    let file = OpenOptions::new().append(true).create(true).mode(0o600).open(path);
    file.and_then(|mut file| file.write_all(content))
        .with_context(|| format!("cannot write {}", path.display()))
}
