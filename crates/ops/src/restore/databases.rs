//! `restore --database`: which databases are wanted, and dropping the others from the result.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use pgreel_base::{Error, ErrorKind, if_there, refused};
use pgreel_datadir::Encoding;
use pgreel_history::Plan;
use pgreel_redo::Filter;
use pgreel_snapshot::Snapshot;
use pgreel_snapshot::catalog::{Catalog, Catalogs, Follower};
use pgreel_wal::typed::database::{self, Database};
use pgreel_wal::typed::xact;

use super::Request;
use crate::scratch::Programs;

/// New databases are made from these.
const TEMPLATES: [&str; 2] = ["template0", "template1"];
/// Clients connect to this one unless they are told otherwise.
const DEFAULT: &str = "postgres";

/// Each name that a database has or may have, with its OID.
type Names = BTreeSet<(Vec<u8>, u32)>;

pub(super) struct Databases {
    /// The named ones and the templates.
    kept: Names,
    /// Their OIDs, and those of the databases that they are copied from.
    replayed: BTreeSet<u32>,
    /// Whether the names are those at the target. Otherwise they are the backup's, which is far quicker to learn.
    is_certain: bool,
    wanted: Vec<String>,
}

pub(super) fn check_request(request: &Request) -> Result<()> {
    let Request { role, placement, resources, .. } = request;
    for (is_given, flag, reason) in [
        (role.archive, "--archive", "A copy that lacks databases cannot replace the original."),
        (placement.delta, "--delta", "It would remove all other databases from the directory."),
        (role.standby, "--standby", "A standby needs every database."),
        (role.action != super::Action::Promote, "--action", "PostgreSQL's recovery needs every database."),
        (
            resources.replay == super::Replay::Postgres,
            "--replay postgres",
            "PostgreSQL's recovery needs every database.",
        ),
    ] {
        ensure!(!is_given, refused!("--database cannot be given with {flag}").with_detail(reason));
    }
    Ok(())
}

fn names_in(catalogs: &Catalogs) -> Names {
    catalogs.rows(0, Catalog::Database).filter_map(|row| Some((row.name()?.to_vec(), row.oid()))).collect()
}

fn is_among(name: &[u8], wanted: &[String]) -> bool {
    wanted.iter().map(String::as_str).chain(TEMPLATES).any(|wanted| Encoding::any_spells(name, wanted))
}

impl Databases {
    /// `is_careful` has the WAL read for the names even where the backup seems to have them.
    pub(super) fn choose(
        plan: &Plan,
        backup: &Snapshot,
        wanted: &[String],
        is_careful: bool,
    ) -> Result<Databases> {
        let mut catalogs = Catalogs::read_shared(|path| backup.small_file(path))?;
        let named = |names: &Names, wanted: &str| -> Vec<u32> {
            names.iter().filter(|(name, _)| Encoding::any_spells(name, wanted)).map(|(_, oid)| *oid).collect()
        };
        let in_backup = names_in(&catalogs);
        let lasts = |name: &String| matches!(named(&in_backup, name)[..], [oid] if !plan.survey.dropped_databases.contains(&oid));
        let (is_certain, mut copies) = (is_careful || !wanted.iter().all(lasts), Vec::new());
        if is_certain {
            catalogs = follow(plan, catalogs, &mut copies)?;
        }
        let names = names_in(&catalogs);
        if let Some(name) = wanted.iter().find(|name| named(&names, name).is_empty()) {
            let all: BTreeSet<String> = names.iter().map(|(name, _)| catalogs.shared_text(name)).collect();
            let error = refused!("there is no database {name:?} at {}", plan.achieved)
                .with_detail(format!("There are: {}.", Vec::from_iter(all).join(", ")))
                .with_hint("for one that was dropped, `pgreel wal events` gives a target before that.");
            return Err(error.into());
        }
        let kept: Names = names.into_iter().filter(|(name, _)| is_among(name, wanted)).collect();
        let mut replayed: BTreeSet<u32> = kept.iter().map(|(_, oid)| *oid).chain([0]).collect();
        for (source, copy) in copies.into_iter().rev() {
            replayed.extend(replayed.contains(&copy).then_some(source));
        }
        Ok(Databases { kept, replayed, is_certain, wanted: wanted.to_vec() })
    }

    pub(super) fn replays(&self, database: u32) -> bool {
        self.replayed.contains(&database)
    }

    pub(super) fn filter(&self) -> Filter {
        let replayed = self.replayed.clone();
        Filter::new(move |rel| replayed.contains(&rel.database))
    }

    /// Whether the replayed directory shows that these were the right databases. A rename can have intervened.
    pub(super) fn are_right(&self, root: &Path, copies: &[(u32, u32)], has_later_wal: bool) -> Result<bool> {
        let is_concerned = |(name, oid): &(Vec<u8>, u32)| {
            is_among(name, &self.wanted) || self.kept.iter().any(|(_, kept)| kept == oid)
        };
        let is_unchanged =
            || anyhow::Ok(names_at(root)?.into_iter().filter(is_concerned).collect::<Names>() == self.kept);
        let has_sources = copies.iter().all(|&(source, copy)| self.replays(source) || !self.replays(copy));
        Ok(has_sources && ((self.is_certain && !has_later_wal) || is_unchanged()?))
    }

    fn keeps(&self, database: u32) -> bool {
        self.kept.iter().any(|(_, oid)| *oid == database)
    }

    /// A prepared transaction would keep its database from being dropped. Without its file it has simply aborted.
    pub(super) fn abort_prepared(&self, root: &Path) -> Result<()> {
        for entry in if_there(fs_err::read_dir(root.join("pg_twophase")))?.into_iter().flatten() {
            let path = entry?.path();
            if pgreel_redo::database_of_prepared(&fs_err::read(&path)?).is_some_and(|oid| !self.keeps(oid)) {
                fs_err::remove_file(path)?;
            }
        }
        Ok(())
    }

    /// Has PostgreSQL drop the others, so that no catalog speaks of them.
    pub(super) fn drop_others(&self, root: &Path, programs: &Programs) -> Result<()> {
        let all: BTreeMap<u32, Vec<u8>> =
            names_at(root)?.into_iter().map(|(name, oid)| (oid, name)).collect();
        let kept = self.kept.iter().map(|(_, oid)| oid.to_string()).collect::<Vec<_>>().join(", ");
        // One statement a line. The names can be in any encoding, so they are replaced unseen.
        let mut script = format!(
            "delete from pg_subscription where subdbid not in ({kept})\n\
             delete from pg_shdepend where classid = 'pg_subscription'::regclass and objid not in (select oid from pg_subscription)\n\
             update pg_database set datname = 'pgreel_left_out_' || oid, datistemplate = false where oid not in ({kept})\n"
        );
        for oid in all.keys().filter(|&&oid| !self.keeps(oid)) {
            script += &format!("drop database if exists pgreel_left_out_{oid}\n");
        }
        let has = |wanted: &str| self.kept.iter().any(|(name, _)| name == wanted.as_bytes());
        if !has(DEFAULT) && has(TEMPLATES[0]) && all.values().any(|name| name == DEFAULT.as_bytes()) {
            script += &format!("create database {DEFAULT} template {} strategy file_copy\n", TEMPLATES[0]);
        }

        let mut postgres = programs.command("postgres");
        postgres
            .args(["--single", "-D"])
            .arg(root)
            .args(SINGLE_USER.iter().map(|setting| format!("--{setting}")));
        postgres.args(programs.major.has_transaction_timeout().then_some("--transaction_timeout=0"));
        // A session cannot rename or drop its own database, and must not be in the template that it copies.
        let way_in = TEMPLATES[1..]
            .iter()
            .copied()
            .chain(self.wanted.iter().map(String::as_str))
            .find(|name| has(name));
        postgres.arg(way_in.unwrap_or(TEMPLATES[0]));
        let started = postgres.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn();
        let mut process = started.context("cannot start postgres")?;
        let input = process.stdin.take();
        let output = std::thread::scope(|scope| {
            // If it has exited already, its output says why.
            scope.spawn(|| input.map(|mut input| input.write_all(script.as_bytes())));
            process.wait_with_output()
        })?;
        ensure!(
            output.status.success(),
            Error::new(ErrorKind::Failed, "PostgreSQL could not drop the databases that were left out")
                .with_detail(String::from_utf8_lossy(&output.stderr).trim_end())
                .with_hint("the named databases are restored. The others refuse connections, and DROP DATABASE removes them.")
        );
        Ok(())
    }
}

/// Nothing that the copy's own configuration says can outrank these.
const SINGLE_USER: [&str; 12] = [
    "exit_on_error=on",
    "search_path=pg_catalog",
    "default_transaction_read_only=off",
    "statement_timeout=0",
    "synchronous_standby_names=",
    "shared_preload_libraries=",
    "session_preload_libraries=",
    "shared_buffers=16MB",
    "huge_pages=off",
    "log_destination=stderr",
    "log_checkpoints=off",
    "log_statement=none",
];

fn names_at(root: &Path) -> Result<Names> {
    Ok(names_in(&Catalogs::read_shared(|path| {
        if_there(fs_err::read(root.join(path))).map(Option::unwrap_or_default)
    })?))
}

/// The shared catalogs at the target. `copies` gets the source and the result of each copy of a database's files.
fn follow(plan: &Plan, catalogs: Catalogs, copies: &mut Vec<(u32, u32)>) -> Result<Catalogs> {
    let (major, end) = (plan.wal.cluster.identity().major, plan.survey.replayed_to());
    let mut follower = Follower::default();
    follower.catalogs = catalogs;
    plan.wal.find_record(plan.backup.start_lsn..plan.survey.read_to(), |record| {
        if record.lsn() >= end {
            return Some(());
        }
        if let Ok(Some(Database::Copy { database, source_database, .. })) = database::parse(record) {
            copies.push((source_database, database));
        } else if let Ok(Some(outcome)) = xact::parse(record, major) {
            let edits = follower.take_edits(&outcome);
            follower.settle(&edits, outcome.committed);
        } else if record.blocks().next().is_none_or(|block| block.rel.database == 0) {
            follower.apply(record);
        }
        None
    })?;
    Ok(follower.catalogs)
}
