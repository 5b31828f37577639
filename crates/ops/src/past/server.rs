//! The server: a standby with no source of WAL, the shim, and nothing of the original's configuration that can act.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use pgreel_base::{refused, unless_lost};
use pgreel_datadir::ControlFile;
use pgreel_snapshot::CachedFiles;
use rustix::fs::{MemfdFlags, memfd_create};

use super::provider::Provider;
use crate::conf;
use crate::scratch::{Place, Programs, Server};

const SHIM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/shim.so"));
const SHIM_NAME: &str = "pgreel-shim";
const FEWEST_CONNECTIONS: u32 = 100;

/// Beside those of every scratch server.
const SETTINGS: [(&str, &str); 9] = [
    ("hot_standby", "on"),
    ("restore_command", ""),
    ("recovery_target_timeline", "current"),
    ("wal_retrieve_retry_interval", "1d"),
    // A standby that would have to log a hint bit does not write it.
    ("wal_log_hints", "on"),
    ("track_commit_timestamp", "off"),
    ("allow_in_place_tablespaces", "on"),
    ("fsync", "off"),
    // These files go with the directory, whatever happens to the server.
    ("dynamic_shared_memory_type", "mmap"),
];

/// What decides how names are found and how values read.
const INHERITED: [&str; 8] = [
    "timezone",
    "datestyle",
    "intervalstyle",
    "lc_monetary",
    "lc_numeric",
    "lc_time",
    "search_path",
    "default_text_search_config",
];

pub(super) struct Settings<'a> {
    pub given: &'a [(String, String)],
    pub buffer_bytes: u64,
    pub backup: &'a CachedFiles,
}

pub(super) fn start(
    programs: &Programs,
    place: &Place,
    data: &Path,
    mut control: ControlFile,
    settings: &Settings,
    provider: &Provider,
) -> Result<Server> {
    // A standby's limits must reach those in its control file. With no WAL to come, only two of them matter.
    let mut limits = control.parameters();
    limits.max_connections.set(limits.max_connections.get().max(FEWEST_CONNECTIONS));
    (limits.max_worker_processes, limits.max_wal_senders) = (0.into(), 0.into());
    control.set_parameters(&limits);
    fs_err::write(data.join(ControlFile::PATH), control.to_bytes())?;
    fs_err::write(data.join("standby.signal"), "")?;

    let buffers = format!("{}MB", (settings.buffer_bytes >> 20).clamp(16, 128));
    let limits =
        control.limits().map(|(name, value)| conf::line(name, value.to_string().as_bytes())).concat();
    let given: Vec<u8> =
        settings.given.iter().flat_map(|(name, value)| conf::line(name, value.as_bytes())).collect();
    fs_err::write(data.join(conf::MAIN), [&limits[..], &given].concat())?;
    let mut fixed = [&SETTINGS[..], &[("shared_buffers", &buffers)]].concat();
    // The ring of io_uring reads past the shim, and a worker's wait cannot be cancelled.
    fixed.extend(programs.major.has_io_method().then_some(("io_method", "sync")));

    // In memory it can be loaded though the scratch directory is mounted `noexec`.
    let mut shim = File::from(memfd_create(SHIM_NAME, MemfdFlags::CLOEXEC).context("cannot hold the shim")?);
    shim.write_all(SHIM)?;
    let shim_path = fs_err::canonicalize("/proc/self")?.join(format!("fd/{}", shim.as_raw_fd()));
    let prepare = |command: &mut Command| {
        provider.introduce_to(command);
        // A terminal's Ctrl-C is meant for a client's query.
        command.env("LD_PRELOAD", &shim_path).process_group(0);
    };
    let server = Server::start(programs, place, data, &fixed, prepare)?;
    if !fs_err::read(format!("/proc/{}/maps", server.id()))
        .is_ok_and(|maps| String::from_utf8_lossy(&maps).contains(SHIM_NAME))
    {
        return Err(refused!("this `postgres` does not load the library through which it would read pages")
            .with_detail(
                "It is linked statically, has raised privileges, or was built for another C library.",
            )
            .with_hint("--bindir names another build of PostgreSQL.")
            .into());
    }

    // `pg_promote` cannot write its file through this. A promoted server would lose every page that it wrote.
    fs_err::os::unix::fs::symlink("promote", data.join("promote"))?;
    // At the start, a locale that this host lacks would be fatal. On a reload it is passed over.
    fs_err::write(data.join(conf::MAIN), [limits, inherited(settings)?, given].concat())?;
    server.reload()?;
    Ok(server)
}

/// Lines for the original's values, as far as its two main files are in the backup and give them.
fn inherited(Settings { backup, .. }: &Settings) -> Result<Vec<u8>> {
    let mut content = Vec::new();
    for name in [conf::MAIN, conf::AUTO] {
        if let Some(entry) = backup.entry(name) {
            content.extend(unless_lost(backup.content(entry))?.unwrap_or_default());
            content.push(b'\n');
        }
    }
    let line = |name| Some(conf::line(name, &conf::value_in(&content, name)?));
    Ok(INHERITED.into_iter().filter_map(line).flatten().collect())
}
