//! Which of the things in a data directory belong in a backup. Paths are relative to that directory.

use anyhow::{Result, bail};
use glob::{MatchOptions, Pattern};
use pgreel_base::refused;

/// What a cluster cannot do without.
const DATA: [&str; 9] = [
    "PG_VERSION",
    "base",
    "global",
    "pg_commit_ts",
    "pg_logical",
    "pg_multixact",
    "pg_tblspc",
    "pg_twophase",
    "pg_xact",
];
/// Folders whose content a server makes anew, or must not inherit.
const EMPTIED: [&str; 8] = [
    "pg_wal",
    "pg_dynshmem",
    "pg_notify",
    "pg_replslot",
    "pg_serial",
    "pg_snapshots",
    "pg_stat_tmp",
    "pg_subtrans",
];
/// Logs can outgrow the database, and say nothing about a restored copy.
const LOGS: [&str; 2] = ["log", "pg_log"];
/// The other folders that `initdb` makes, and that may be empty.
const NESTED: [&str; 5] = [
    "pg_logical/mappings",
    "pg_logical/snapshots",
    "pg_multixact/members",
    "pg_multixact/offsets",
    "pg_stat",
];
/// Files that describe one run of a server or another backup, and the two that each source adds itself.
const SKIPPED: [&str; 11] = [
    "postmaster.pid",
    "postmaster.opts",
    "postgresql.auto.conf.tmp",
    "current_logfiles",
    "current_logfiles.tmp",
    "backup_manifest",
    "tablespace_map",
    "standby.signal",
    "recovery.signal",
    "backup_label",
    "global/pg_control",
];
const WITHIN_FOLDERS: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: false,
};

/// The rules, with what the user has excluded.
#[derive(Clone, Debug, Default)]
pub struct Contents {
    excluded: Vec<Pattern>,
}

impl Contents {
    /// Refuses a pattern that could match something of the cluster's own.
    pub fn excluding<'a>(patterns: impl IntoIterator<Item = &'a String>) -> Result<Contents> {
        Ok(Contents { excluded: patterns.into_iter().map(|text| exclusion(text)).collect::<Result<_>>()? })
    }

    pub(super) fn without(&self, pattern: Pattern) -> Contents {
        Contents { excluded: [&self.excluded[..], &[pattern]].concat() }
    }

    /// What a folder that is left out holds is left out too.
    pub(super) fn leaves_out(&self, path: &[u8], is_folder: bool) -> bool {
        let parts: Vec<&[u8]> = path.split(|&byte| byte == b'/').collect();
        let in_database = matches!(parts[0], b"base" | b"global" | b"pg_tblspc");
        is_among(path, &SKIPPED)
            || parts[0] == crate::outside::FOLDER.as_bytes()
            || (parts.len() > 1 && is_emptied(parts[0]))
            || (in_database && parts.iter().any(|part| is_temporary(part)))
            || (!is_folder && is_run_time_file(path))
            || parts.contains(&b"lost+found".as_slice())
            || is_in_second_view_of_tablespace(&parts)
            || self.is_excluded(path)
    }

    fn is_excluded(&self, path: &[u8]) -> bool {
        let path = String::from_utf8_lossy(path);
        let mut with_folders = path.match_indices('/').map(|(slash, _)| &path[..slash]).chain([&*path]);
        with_folders
            .any(|path| self.excluded.iter().any(|pattern| pattern.matches_with(path, WITHIN_FOLDERS)))
    }
}

fn exclusion(text: &str) -> Result<Pattern> {
    let refusal = |reason: &dyn std::fmt::Display| {
        refused!("cannot exclude {text:?}: {reason}").with_hint(
            "name your own files or folders, relative to the data directory, as in dumps or '*.bak'.",
        )
    };
    let parts: Vec<&str> = text.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    if parts.is_empty() || text.starts_with('/') || parts.contains(&"..") {
        bail!(refusal(&"it is not a path inside the data directory"));
    }
    let parse = |text: &str| Pattern::new(text).map_err(|error| refusal(&error.msg));
    let top = parse(parts[0])?;
    if let Some(needed) = DATA.iter().chain(&EMPTIED).chain(&["pg_stat"]).find(|name| top.matches(name)) {
        bail!(refusal(&format_args!("PostgreSQL needs {needed}")));
    }
    Ok(parse(&parts.join("/"))?)
}

/// Whether a backup has this folder without its content.
pub(super) fn is_emptied(path: &[u8]) -> bool {
    is_among(path, &EMPTIED) || is_among(path, &LOGS)
}

/// Whether the cluster would be damaged without this.
pub(super) fn is_data(path: &[u8]) -> bool {
    is_among(path.split(|&byte| byte == b'/').next().unwrap_or_default(), &DATA)
}

/// The folders that a server expects, whether they hold anything or not.
pub(super) fn standard_folders() -> impl Iterator<Item = &'static str> {
    DATA.into_iter().filter(|name| *name != "PG_VERSION").chain(EMPTIED).chain(NESTED)
}

fn is_among(path: &[u8], names: &[&str]) -> bool {
    names.iter().any(|name| name.as_bytes() == path)
}

fn is_temporary(name: &[u8]) -> bool {
    name.starts_with(b"pgsql_tmp")
        || name.starts_with(b"pg_internal.init")
        || matches!(name, [b't', b'0'..=b'9', ..])
}

/// A core dump, or a socket with its lock file.
fn is_run_time_file(path: &[u8]) -> bool {
    let is_core = path == b"core" || path.strip_prefix(b"core.").is_some_and(is_number);
    is_core || path.starts_with(b".s.PGSQL.")
}

pub(super) fn is_number(name: &[u8]) -> bool {
    !name.is_empty() && name.iter().all(u8::is_ascii_digit)
}

/// A tablespace inside the data directory is seen twice: through its link, and where it lies.
fn is_in_second_view_of_tablespace(parts: &[&[u8]]) -> bool {
    let is_through_link = matches!(parts, [b"pg_tblspc", oid, ..] if is_number(oid));
    !is_through_link && parts.iter().any(|name| is_version_folder(name))
}

/// Whether this names the part of a tablespace that belongs to one version of PostgreSQL.
pub(super) fn is_version_folder(name: &[u8]) -> bool {
    let mut words = name.split(|&byte| byte == b'_');
    words.next() == Some(b"PG") && words.clone().count() == 2 && words.all(is_number)
}
