//! SQL for `psql` that takes effect whole or not at all, however it is run and wherever it is cut off.

use std::io::Write;

use anyhow::Result;
use pgreel_client::quote_literal;

use crate::verbatim::{Charset, SEARCH_PATH, TEXT_SETTINGS, raw_bytes};

const BEGINNING: &str = "\
\\set ON_ERROR_STOP on
\\set ON_ERROR_ROLLBACK off
\\set QUIET on
begin isolation level read committed;
";

const SETTINGS: [&str; 8] = [
    "check_function_bodies = off",
    "array_nulls = on",
    "client_min_messages = notice",
    "statement_timeout = 0",
    "idle_in_transaction_session_timeout = 0",
    "default_tablespace = ''",
    "default_table_access_method = heap",
    "jit = off",
];

/// `psql --single-transaction` commits at the end of its input. Until these rows are deleted, a commit fails.
const GUARD: &str = "\
create temporary table pgreel_unfinished (n int constraint \"the script was cut off\" unique initially deferred);
insert into pgreel_unfinished values (0), (0);
";

pub(crate) struct Script<'a> {
    out: &'a mut dyn Write,
    is_copying: bool,
}

impl Script<'_> {
    /// Writes one transaction. `body` gives its statements, and returns the last, which may check constraints.
    pub fn write(
        out: &mut dyn Write,
        title: &str,
        charset: &Charset,
        body: impl FnOnce(&mut Script) -> Result<String>,
    ) -> Result<()> {
        let mut script = Script { out, is_copying: false };
        script.text(&format!("-- {title}\n{BEGINNING}"))?;
        script.statement(&format!("set local client_encoding = {}", quote_literal(&charset.name)))?;
        for setting in TEXT_SETTINGS.iter().chain(&SETTINGS) {
            script.statement(&format!("set local {setting}"))?;
        }
        script.text(GUARD)?;
        let last = body(&mut script).inspect_err(|_| drop(script.abandon()))?;
        script.statement("delete from pgreel_unfinished")?;
        script.statement("set constraints all immediate")?;
        script.statement("drop table pgreel_unfinished")?;
        script.statement(&last)?;
        script.text("\\set QUIET off\ncommit;\n")?;
        Ok(script.out.flush()?)
    }

    pub fn text(&mut self, raw: &str) -> Result<()> {
        Ok(self.out.write_all(&raw_bytes(raw))?)
    }

    pub fn statement(&mut self, raw: &str) -> Result<()> {
        self.text(&format!("{raw};\n"))
    }

    /// Loads the lines that `rows` writes with [`line`](Self::line). `target` is a table and its columns.
    pub fn copy(&mut self, target: &str, rows: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        // The functions of checks and generated columns count on the path that the application has.
        self.statement("set local search_path to default")?;
        self.statement(&format!("copy {target} from stdin"))?;
        self.is_copying = true;
        rows(self)?;
        self.is_copying = false;
        self.text("\\.\n")?;
        self.statement(&format!("set local {SEARCH_PATH}"))
    }

    pub fn line(&mut self, line: &[u8]) -> Result<()> {
        self.out.write_all(line)?;
        Ok(self.out.write_all(b"\n")?)
    }

    /// Makes `psql` fail too, since a pipeline ends with the status of its last command.
    fn abandon(&mut self) -> Result<()> {
        self.text(if self.is_copying { "\\.\n" } else { "" })?;
        self.statement(
            "do $$begin raise 'pgreel failed before the end of this script, and nothing was changed'; end$$",
        )?;
        Ok(self.out.flush()?)
    }
}

/// An SQL array of raw strings.
pub(crate) fn array<'a>(items: impl IntoIterator<Item = &'a str>) -> String {
    format!("array[{}]::text[]", items.into_iter().map(quote_literal).collect::<Vec<_>>().join(", "))
}
