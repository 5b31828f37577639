//! The settings that exist, and how the text of each is read.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::str::FromStr;

use clap::ValueEnum;
use pgreel_repo::ClusterRef;
use pgreel_store::StoreOptions;

use super::defaults::{Defaults, Replay};
use super::flags::Codec;
use crate::input;

/// What the file, or the variables, have set.
#[derive(Default)]
pub(super) struct Values {
    pub repo: Option<String>,
    pub cluster: Option<ClusterRef>,
    pub jobs: Option<NonZeroUsize>,
    pub archive_memory: Option<u64>,
    pub codec: Option<Codec>,
    pub key_file: Option<PathBuf>,
    pub passphrase_file: Option<PathBuf>,
    pub dbname: Option<String>,
    pub password_file: Option<PathBuf>,
    pub keep: Option<NonZeroUsize>,
    pub keep_daily: Option<NonZeroUsize>,
    pub keep_weekly: Option<NonZeroUsize>,
    pub keep_monthly: Option<NonZeroUsize>,
    pub keep_yearly: Option<NonZeroUsize>,
    pub window: Option<jiff::Span>,
    pub exclude: Vec<String>,
    pub defaults: Defaults,
    pub storage: StoreOptions,
    /// The tables `[repos.NAME]`, which have only an address, retention and `storage`.
    pub repos: BTreeMap<String, Values>,
}

/// What a setting decides. That says which commands cannot do without it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Topic {
    SettingsFile,
    Repository,
    Encryption,
    Storage,
    Cluster,
    Server,
    Retention,
    /// What a server takes `receive` for.
    Receiver,
    /// Where a named repository is, or how it is reached.
    NamedRepository,
    Other,
}

pub(super) struct Key {
    pub name: &'static str,
    pub topic: Topic,
    /// Takes in the value, or each item of a list.
    pub set: fn(&mut Values, &str) -> Result<(), String>,
}

/// The keys outside `[storage]`.
pub(super) const KEYS: &[Key] = &[
    Key { name: "repo", topic: Topic::Repository, set: |to, text| put(&mut to.repo, Ok(text.into())) },
    Key { name: "cluster", topic: Topic::Cluster, set: |to, text| put(&mut to.cluster, text.parse()) },
    Key { name: "jobs", topic: Topic::Other, set: |to, text| put(&mut to.jobs, count(text)) },
    Key {
        name: "archive_memory",
        topic: Topic::Other,
        set: |to, text| put(&mut to.archive_memory, input::size(text)),
    },
    Key { name: "codec", topic: Topic::Other, set: |to, text| put(&mut to.codec, codec(text)) },
    Key { name: "key_file", topic: Topic::Encryption, set: |to, text| put(&mut to.key_file, path(text)) },
    Key {
        name: "passphrase_file",
        topic: Topic::Encryption,
        set: |to, text| put(&mut to.passphrase_file, path(text)),
    },
    Key { name: "dbname", topic: Topic::Server, set: |to, text| put(&mut to.dbname, Ok(text.into())) },
    Key {
        name: "password_file",
        topic: Topic::Other,
        set: |to, text| put(&mut to.password_file, path(text)),
    },
    Key { name: "keep", topic: Topic::Retention, set: |to, text| put(&mut to.keep, count(text)) },
    Key { name: "keep_daily", topic: Topic::Retention, set: |to, text| put(&mut to.keep_daily, count(text)) },
    Key {
        name: "keep_weekly",
        topic: Topic::Retention,
        set: |to, text| put(&mut to.keep_weekly, count(text)),
    },
    Key {
        name: "keep_monthly",
        topic: Topic::Retention,
        set: |to, text| put(&mut to.keep_monthly, count(text)),
    },
    Key {
        name: "keep_yearly",
        topic: Topic::Retention,
        set: |to, text| put(&mut to.keep_yearly, count(text)),
    },
    Key {
        name: "window",
        topic: Topic::Retention,
        set: |to, text| put(&mut to.window, input::retention(text)),
    },
    Key {
        name: "exclude",
        topic: Topic::Other,
        set: |to, text| {
            to.exclude.push(text.into());
            Ok(())
        },
    },
    Key {
        name: "memory",
        topic: Topic::Other,
        set: |to, text| put(&mut to.defaults.memory, input::size(text)),
    },
    Key { name: "bindir", topic: Topic::Other, set: |to, text| put(&mut to.defaults.bindir, path(text)) },
    Key { name: "scratch", topic: Topic::Other, set: |to, text| put(&mut to.defaults.scratch, path(text)) },
    Key {
        name: "cache",
        topic: Topic::Other,
        set: |to, text| put(&mut to.defaults.cache, input::size(text)),
    },
    Key {
        name: "idle",
        topic: Topic::Other,
        set: |to, text| put(&mut to.defaults.idle, input::duration(text)),
    },
    Key {
        name: "open_set",
        topic: Topic::Other,
        set: |to, text| {
            to.defaults.open_set.push(input::setting(text)?);
            Ok(())
        },
    },
    Key {
        name: "check_timeout",
        topic: Topic::Other,
        set: |to, text| put(&mut to.defaults.check_timeout, input::duration(text)),
    },
    Key { name: "replay", topic: Topic::Other, set: |to, text| put(&mut to.defaults.replay, replay(text)) },
    Key { name: "pgdata", topic: Topic::Other, set: |to, text| put(&mut to.defaults.pgdata, path(text)) },
    Key {
        name: "if_primary",
        topic: Topic::Other,
        set: |to, text| put(&mut to.defaults.if_primary, input::switch(text)),
    },
    Key {
        name: "max_rate",
        topic: Topic::Other,
        set: |to, text| put(&mut to.defaults.max_rate, input::size(text)),
    },
    Key {
        name: "wal_timeout",
        topic: Topic::Other,
        set: |to, text| put(&mut to.defaults.wal_timeout, input::duration(text)),
    },
    Key { name: "slot", topic: Topic::Receiver, set: |to, text| put(&mut to.defaults.slot, Ok(text.into())) },
    Key {
        name: "synchronous",
        topic: Topic::Receiver,
        set: |to, text| put(&mut to.defaults.synchronous, input::switch(text)),
    },
    Key {
        name: "compare",
        topic: Topic::Other,
        set: |to, text| put(&mut to.defaults.compare, input::switch(text)),
    },
    Key {
        name: "checkpoints",
        topic: Topic::Other,
        set: |to, text| put(&mut to.defaults.checkpoints, count(text)),
    },
    Key { name: "sql_file", topic: Topic::Other, set: |to, text| put(&mut to.defaults.sql_file, path(text)) },
    Key {
        name: "max_wal_age",
        topic: Topic::Other,
        set: |to, text| put(&mut to.defaults.max_wal_age, input::limit(text)),
    },
    Key {
        name: "max_backup_age",
        topic: Topic::Other,
        set: |to, text| put(&mut to.defaults.max_backup_age, input::limit(text)),
    },
    Key {
        name: "max_copy_lag",
        topic: Topic::Other,
        set: |to, text| put(&mut to.defaults.max_copy_lag, input::limit(text)),
    },
    Key {
        name: "max_drill_age",
        topic: Topic::Other,
        set: |to, text| put(&mut to.defaults.max_drill_age, input::limit(text)),
    },
    Key {
        name: "max_verify_age",
        topic: Topic::Other,
        set: |to, text| put(&mut to.defaults.max_verify_age, input::limit(text)),
    },
];

pub(super) fn find(name: &str) -> Option<&'static Key> {
    KEYS.iter().find(|key| key.name == name)
}

fn put<T>(slot: &mut Option<T>, value: Result<T, String>) -> Result<(), String> {
    match slot.replace(value?) {
        Some(_) => Err("expected one value".into()),
        None => Ok(()),
    }
}

fn count<N: FromStr>(text: &str) -> Result<N, String> {
    text.trim().parse().map_err(|_| "expected a whole number from 1".into())
}

fn codec(text: &str) -> Result<Codec, String> {
    Codec::from_str(text.trim(), true).map_err(|_| "expected `pgreel` or `zstd`".into())
}

fn replay(text: &str) -> Result<Replay, String> {
    Replay::from_str(text.trim(), true).map_err(|_| "expected `native` or `postgres`".into())
}

fn path(text: &str) -> Result<PathBuf, String> {
    if text.is_empty() { Err("the path is empty".into()) } else { Ok(text.into()) }
}

/// Whether two names differ by no more than a slip of the hand.
pub(super) fn is_misspelling(unknown: &str, known: &str) -> bool {
    let (unknown, known) = (letters(unknown), letters(known));
    strsim::damerau_levenshtein(&unknown, &known) <= if known.len() < 7 { 1 } else { 2 }
}

/// The known name that was most likely meant: one that is misspelt, cut short or drawn out.
pub(super) fn meant<'a>(unknown: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let typed = letters(unknown);
    let resembles = |known: &&str| {
        let whole = letters(known);
        is_misspelling(unknown, known)
            || typed.starts_with(&whole)
            || (typed.len() >= 3 && whole.starts_with(&typed))
    };
    known.filter(resembles).min_by_key(|known| strsim::damerau_levenshtein(&typed, &letters(known)))
}

fn letters(name: &str) -> String {
    name.to_lowercase().replace(['_', '-'], "")
}

#[test]
fn the_manual_has_every_key() {
    let page = include_str!("../../../../docs/settings.md");
    let listed: Vec<&str> =
        page.lines().filter_map(|line| line.strip_prefix("| ")?.split('|').next()).collect();
    for Key { name, .. } in KEYS {
        assert!(listed.iter().any(|cell| cell.contains(&format!("`{name}`"))), "{name}");
    }
}
