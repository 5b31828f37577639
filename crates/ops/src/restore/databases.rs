//! `restore --database`: which databases are wanted, and dropping the others from the result.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, bail, ensure};
use pgreel_base::{Error, ErrorKind, if_there, refused};
use pgreel_datadir::{ControlFile, Encoding};
use pgreel_history::Plan;
use pgreel_redo::Filter;
use pgreel_snapshot::Snapshot;
use pgreel_snapshot::catalog::{Catalog, Catalogs, Follower, Row};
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

/// What is replayed.
pub(super) struct Databases {
    /// The OIDs that the named ones and the templates may have, and those of the databases that they are copied from.
    replayed: BTreeSet<u32>,
    wanted: Vec<String>,
}

/// The databases of the replayed directory.
pub(super) struct Found<'a> {
    all: Names,
    /// The named ones and the templates.
    kept: Names,
    wanted: &'a [String],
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

fn names_in<'a>(rows: impl IntoIterator<Item = &'a Row>) -> Names {
    rows.into_iter().filter_map(|row| Some((row.name()?.to_vec(), row.oid()))).collect()
}

/// Those that a server lets anyone into: no `DROP DATABASE` has begun on them.
fn valid_names_in<'a>(rows: impl IntoIterator<Item = &'a Row>) -> Names {
    names_in(rows.into_iter().filter(|row| !row.is_invalid_database()))
}

fn is_among(name: &[u8], wanted: &[String]) -> bool {
    wanted.iter().map(String::as_str).chain(TEMPLATES).any(|wanted| Encoding::any_spells(name, wanted))
}

fn named(names: &Names, wanted: &str) -> Vec<u32> {
    names.iter().filter(|(name, _)| Encoding::any_spells(name, wanted)).map(|(_, oid)| *oid).collect()
}

fn ensure_all_exist(rows: &[&Row], wanted: &[String], plan: &Plan) -> Result<()> {
    let names = valid_names_in(rows.iter().copied());
    let Some(name) = wanted.iter().find(|name| named(&names, name).is_empty()) else { return Ok(()) };
    let text =
        |name| Encoding::of_shared_name(name, rows.iter().filter_map(|row| row.encoding())).decode(name);
    let all: BTreeSet<String> = names.iter().map(|(name, _)| text(name)).collect();
    bail!(
        refused!("there is no database {name:?} at {}", plan.achieved)
            .with_detail(format!("There are: {}.", Vec::from_iter(all).join(", ")))
            .with_hint("for one that was dropped, `pgreel wal events` gives a target before that.")
    )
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
        let in_backup = valid_names_in(catalogs.rows(0, Catalog::Database));
        let lasts = |name: &String| matches!(named(&in_backup, name)[..], [oid] if !plan.survey.dropped_databases.contains(&oid));
        let mut copies = Vec::new();
        if is_careful || !wanted.iter().all(lasts) {
            catalogs = follow(plan, catalogs, &mut copies)?;
        }
        let rows: Vec<&Row> = catalogs.rows(0, Catalog::Database).collect();
        ensure_all_exist(&rows, wanted, plan)?;
        let kept = valid_names_in(rows).into_iter().filter(|(name, _)| is_among(name, wanted));
        let mut replayed: BTreeSet<u32> = kept.map(|(_, oid)| oid).chain([0]).collect();
        for (source, copy) in copies.into_iter().rev() {
            replayed.extend(replayed.contains(&copy).then_some(source));
        }
        Ok(Databases { replayed, wanted: wanted.to_vec() })
    }

    pub(super) fn replays(&self, database: u32) -> bool {
        self.replayed.contains(&database)
    }

    pub(super) fn filter(&self) -> Filter {
        let replayed = self.replayed.clone();
        Filter::new(move |rel| replayed.contains(&rel.database))
    }

    /// Gives nothing if the replayed directory shows that these were the wrong databases. A rename can have intervened.
    pub(super) fn find(&self, root: &Path, copies: &[(u32, u32)], plan: &Plan) -> Result<Option<Found<'_>>> {
        let read = |path: &str| if_there(fs_err::read(root.join(path))).map(Option::unwrap_or_default);
        let rows = Catalogs::databases_at_rest(read)?;
        ensure_all_exist(&Vec::from_iter(&rows), &self.wanted, plan)?;
        let all = names_in(&rows);
        let kept: Names =
            valid_names_in(&rows).into_iter().filter(|(name, _)| is_among(name, &self.wanted)).collect();
        let is_whole = kept.iter().all(|(_, oid)| self.replays(*oid))
            && copies.iter().all(|&(source, copy)| self.replays(source) || !self.replays(copy));
        Ok(is_whole.then_some(Found { all, kept, wanted: &self.wanted }))
    }
}

impl Found<'_> {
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

    /// Has PostgreSQL drop the others, so that no catalog speaks of them. It reads no settings file.
    pub(super) fn drop_others(&self, root: &Path, programs: &Programs, control: &ControlFile) -> Result<()> {
        let kept = self.kept.iter().map(|(_, oid)| oid.to_string()).collect::<Vec<_>>().join(", ");
        // One statement a line. The names can be in any encoding, so they are replaced unseen.
        let mut script = format!(
            "delete from pg_subscription where subdbid not in ({kept})\n\
             delete from pg_shdepend where classid = 'pg_subscription'::regclass and objid not in (select oid from pg_subscription)\n\
             update pg_database set datname = 'pgreel_left_out_' || oid, datistemplate = false where oid not in ({kept})\n"
        );
        for (_, oid) in self.all.iter().filter(|(_, oid)| !self.keeps(*oid)) {
            script += &format!("drop database if exists pgreel_left_out_{oid}\n");
        }
        let has = |wanted: &str| self.kept.iter().any(|(name, _)| name == wanted.as_bytes());
        if !has(DEFAULT) && has(TEMPLATES[0]) && self.all.iter().any(|(name, _)| name == DEFAULT.as_bytes()) {
            script += &format!("create database {DEFAULT} template {} strategy file_copy\n", TEMPLATES[0]);
        }

        let mut postgres = programs.command("postgres");
        postgres
            .args(["--single", "-D"])
            .arg(root)
            .args(SINGLE_USER.iter().map(|setting| format!("--{setting}")));
        postgres.args(control.limits().map(|(name, value)| format!("--{name}={value}")));
        let wal_level = if control.parameters().wal_level == 2 { "logical" } else { "replica" };
        postgres.arg(format!("--wal_level={wal_level}"));
        postgres.arg(format!("--wal_log_hints={}", control.wal_log_hints()));
        postgres.arg(format!("--track_commit_timestamp={}", control.track_commit_timestamp()));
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
                .with_hint("the copy cannot start. Mend the cause and run this command again, or restore without --database.")
        );
        Ok(())
    }
}

/// Nothing that a database or a role has set can outrank these.
const SINGLE_USER: [&str; 12] = [
    "config_file=/dev/null",
    "allow_in_place_tablespaces=on",
    "exit_on_error=on",
    "search_path=pg_catalog",
    "default_transaction_read_only=off",
    "statement_timeout=0",
    "synchronous_standby_names=",
    "session_preload_libraries=",
    "shared_buffers=16MB",
    "huge_pages=off",
    "log_checkpoints=off",
    "log_statement=none",
];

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
