//! Talking to a cluster.

use std::io::{BufRead, BufReader, PipeReader, Write};
use std::process::{Command, Stdio};

use super::Cluster;
use crate::process::Background;
use crate::{Run, wait_until};

impl Cluster {
    /// `psql` with bare output, stopping at the first error.
    pub fn psql(&self, database: &str) -> Command {
        let mut psql = self.command("psql");
        psql.args(["-qAtX", "-v", "ON_ERROR_STOP=1"])
            .env("PGDATABASE", database)
            .env("PGCLIENTENCODING", "UTF8");
        psql
    }

    /// Runs a psql script in the database `postgres`. Rows come back one to a line, with `|` between columns.
    #[track_caller]
    pub fn sql(&self, script: impl AsRef<str>) -> String {
        self.sql_in("postgres", script)
    }

    #[track_caller]
    pub fn sql_in(&self, database: &str, script: impl AsRef<str>) -> String {
        match self.try_sql_in(database, &script) {
            Ok(rows) => rows,
            Err(error) => panic!("{error}in: {}", script.as_ref()),
        }
    }

    /// Like [`sql`](Self::sql), but a failure gives psql's message.
    pub fn try_sql(&self, script: impl AsRef<str>) -> Result<String, String> {
        self.try_sql_in("postgres", script)
    }

    pub fn try_sql_in(&self, database: &str, script: impl AsRef<str>) -> Result<String, String> {
        let outcome = self.psql(database).input(script.as_ref()).outcome();
        match outcome.status.success() {
            true => Ok(outcome.stdout.trim_end_matches('\n').to_owned()),
            false => Err(outcome.stderr),
        }
    }

    /// Waits until an SQL expression is true.
    #[track_caller]
    pub fn wait_until(&self, expression: &str) {
        wait_until(expression, || self.sql(format!("select {expression}")) == "t");
    }

    /// Runs `pgbench` to its end and returns its report.
    #[track_caller]
    pub fn pgbench(&self, args: &[&str]) -> String {
        self.command("pgbench").args(args).succeed()
    }

    /// Runs `pgbench` until the result is dropped, or until it ends.
    pub fn pgbench_in_background(&self, args: &[&str]) -> Background {
        let mut pgbench = self.command("pgbench");
        Background(
            pgbench.args(args).stdout(Stdio::null()).stderr(Stdio::null()).spawn().expect("start pgbench"),
        )
    }

    /// A connection that stays open, to hold a transaction or a lock while others work.
    pub fn session(&self) -> Session {
        let (reader, writer) = std::io::pipe().expect("create a pipe");
        let mut psql = self.psql("postgres");
        psql.env("PGOPTIONS", "--client-min-messages=error").stdin(Stdio::piped());
        psql.stdout(writer.try_clone().expect("share the pipe")).stderr(writer);
        Session { psql: Background(psql.spawn().expect("start psql")), output: BufReader::new(reader) }
    }
}

/// An open connection. Dropping it aborts its transaction.
#[derive(Debug)]
pub struct Session {
    psql: Background,
    output: BufReader<PipeReader>,
}

impl Session {
    /// Like [`Cluster::sql`].
    #[track_caller]
    pub fn sql(&mut self, script: impl AsRef<str>) -> String {
        const END: &str = "-- end of output";
        let (script, input) = (script.as_ref(), self.psql.0.stdin.as_mut().expect("psql's input is a pipe"));
        writeln!(input, "{script}\n;\n\\echo '{END}'").expect("write to psql");
        let mut rows = Vec::new();
        for line in (&mut self.output).lines() {
            match line.expect("read from psql") {
                line if line == END => return rows.join("\n"),
                line => rows.push(line),
            }
        }
        panic!("{}\nin: {script}", rows.join("\n"));
    }
}
