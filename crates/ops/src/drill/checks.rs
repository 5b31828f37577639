//! What a drill asks of the recovered server.

use anyhow::{Context, Result, bail, ensure};
use pgreel_base::refused;
use pgreel_client::{ConnInfo, Connection};

use super::Request;
use super::server::{Programs, Server};

pub(super) fn run(programs: &Programs, server: &Server, request: &Request, jobs: usize) -> Result<()> {
    let host = server.socket_directory().to_string_lossy();
    let connect = |user: &str, database: &str| {
        let variables = [("PGHOST", &*host), ("PGUSER", user), ("PGDATABASE", database)];
        let variable = |name: &str| {
            variables.iter().find(|(known, _)| *known == name).map(|(_, value)| value.to_string())
        };
        Connection::connect(&ConnInfo::resolve_with(None, variable)?)
    };
    // The role that takes the backups need not be a superuser, but it can look one up.
    let session = [request.user.as_str(), "postgres"]
        .iter()
        .find_map(|user| ["postgres", "template1"].iter().find_map(|database| connect(user, database).ok()));
    let mut session = session.ok_or_else(|| {
        refused!("cannot log in to the copy as {} or postgres", request.user)
            .with_hint("set PGUSER to a role of this cluster.")
    })?;
    let superuser = session.query_value(
        "select rolname from pg_roles where rolsuper and rolcanlogin order by oid limit 1",
        &[],
    )?;
    let superuser = superuser.context("the cluster has no superuser that can log in")?;

    let mut amcheck = programs.command("pg_amcheck");
    amcheck.args([
        "--all",
        "--install-missing",
        "--heapallindexed",
        "--host",
        &host,
        "--username",
        &superuser,
    ]);
    let output = amcheck.arg(format!("--jobs={}", jobs.min(8))).output().context("cannot run pg_amcheck")?;
    if !output.status.success() {
        let said = [output.stdout, output.stderr].concat();
        let lines: String =
            String::from_utf8_lossy(&said).lines().take(20).flat_map(|line| ["\n  ", line]).collect();
        bail!("pg_amcheck found fault with the copy:{lines}");
    }

    if let Some(sql) = &request.sql {
        let rows = connect(&superuser, &request.database)?.batch(sql).context("the SQL check failed")?;
        let verdict = rows
            .iter()
            .filter_map(|row| row.first())
            .find(|value| matches!(value.as_deref(), None | Some("f")));
        ensure!(
            verdict.is_none(),
            "the SQL check failed: it gave {}",
            if verdict == Some(&None) { "null" } else { "false" }
        );
    }
    Ok(())
}
