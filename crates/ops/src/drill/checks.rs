//! What a drill asks of the recovered server.

use anyhow::{Result, ensure};
use pgreel_base::{Error, ErrorKind, refused};
use pgreel_client::quote_literal;
use pgreel_datadir::Encoding;

use crate::scratch::Login;

const MOST_JOBS: usize = 8;
const LINES_SHOWN: usize = 20;

/// A limit of -2 marks a database whose removal was interrupted. Names are bytes, in no one encoding.
const DATABASES: &str =
    "select encode(namesend(datname), 'hex') from pg_database where datallowconn and datconnlimit <> -2";

/// The prepared transactions of this database that keep readers out of a relation.
const BLOCKERS: &str = "select distinct gid from pg_prepared_xacts \
    join pg_locks own on own.transactionid = transaction and own.pid is null \
    join pg_locks held on held.virtualtransaction = own.virtualtransaction \
    where pg_prepared_xacts.database = current_database() and held.relation is not null and held.mode = 'AccessExclusiveLock'";

/// pg_amcheck computes every indexed value with an empty search path. This gives `$1` to the functions that do so.
const KEEP_SEARCH_PATH: &str = "update pg_proc \
    set proconfig = proconfig || ('search_path=' || concat_ws(', ', nullif($1, ''), pronamespace::regnamespace)) \
    where oid in (select refobjid from pg_depend where classid = 'pg_class'::regclass and refclassid = 'pg_proc'::regclass) \
    and probin is null and not exists (select from unnest(proconfig) setting where starts_with(setting, 'search_path='))";

/// Checks every table and B-tree index of every database.
pub(super) fn amcheck(login: &Login, jobs: usize) -> Result<()> {
    // The server is ours, so its failure is the copy's and no outage.
    let (has_amcheck, databases) =
        look_around(login).map_err(|error| crate::describe(&error).with_kind(ErrorKind::Failed))?;
    ensure!(
        has_amcheck,
        refused!("the extension amcheck is not installed on this host")
            .with_hint("install PostgreSQL's contrib package.")
    );
    for name in databases {
        // Whether the database is sound is for pg_amcheck to say.
        if let Err(error) = prepare(login, &name) {
            let name = Encoding::of_shared_name(&name, []).decode(&name);
            tracing::warn!("cannot prepare the copy's database {name} for pg_amcheck: {error}");
        }
    }

    let mut amcheck = login.command("pg_amcheck");
    amcheck.args(["--all", "--install-missing", "--heapallindexed", "--maintenance-db", &login.database]);
    let output = amcheck.arg(format!("--jobs={}", jobs.min(MOST_JOBS))).output();
    let output = output.map_err(|error| refused!("cannot run pg_amcheck: {error}"))?;
    if output.status.success() {
        return Ok(());
    }
    let said = [output.stdout, output.stderr].concat();
    let said = String::from_utf8_lossy(&said);
    let lines: Vec<&str> = said.lines().take(LINES_SHOWN).collect();
    Err(Error::new(ErrorKind::Failed, "pg_amcheck found fault with the copy")
        .with_detail(lines.join("\n"))
        .into())
}

/// Whether amcheck can be installed, and the names of the databases.
fn look_around(login: &Login) -> Result<(bool, Vec<Vec<u8>>)> {
    let mut session = login.connect(&login.database)?;
    session.batch("set search_path = pg_catalog; set client_encoding = 'SQL_ASCII'")?;
    let amcheck = session.query("select from pg_available_extensions where name = 'amcheck'", &[])?;
    let names = session.query(DATABASES, &[])?.into_iter().flatten().flatten();
    Ok((!amcheck.is_empty(), names.map(hex::decode).collect::<Result<_, _>>()?))
}

/// Clears away what would stop pg_amcheck in a sound database.
fn prepare(login: &Login, database: &[u8]) -> Result<()> {
    let mut session = login.connect(database)?;
    let search_path = session.query_value("show search_path", &[])?.unwrap_or_default();
    session.batch("set search_path = pg_catalog")?;
    for name in session.query(BLOCKERS, &[])?.into_iter().flatten().flatten() {
        tracing::info!("the copy's prepared transaction {name:?} locks a table, and is rolled back there");
        session.batch(&format!("rollback prepared {}", quote_literal(&name)))?;
    }
    // They could refuse the extension, and before 17 no setting turns them off.
    session.batch("update pg_event_trigger set evtenabled = 'D'")?;
    session.query(KEEP_SEARCH_PATH, &[&search_path])?;
    Ok(())
}

/// Fails if `sql` raises an error, or gives a row that begins with false or null.
pub(super) fn own_sql(login: &Login, database: &str, sql: &str) -> Result<()> {
    let failed = |reason: &dyn std::fmt::Display| {
        Error::new(ErrorKind::Failed, format!("the SQL check failed: {reason}"))
    };
    let rows = login
        .connect(database)
        .and_then(|mut session| Ok(session.batch(sql)?))
        .map_err(|error| failed(&error))?;
    for value in rows.iter().filter_map(|row| row.first()) {
        match value.as_deref() {
            None => return Err(failed(&"it gave null").into()),
            Some("f") => return Err(failed(&"it gave false").into()),
            Some(_) => {}
        }
    }
    Ok(())
}
