//! `extract`, `diff` and `undo`, from the accident to the rows being back.

mod conflicts;
mod extract;
mod manual;
mod mistakes;
mod random;

use pgreel_testkit::{Cluster, Outcome, Pgreel, Postgres, Run, command};
use serde_json::Value;

use crate::support::Repo;

/// A live server with a backup.
struct Site {
    server: Cluster,
    pgreel: Pgreel,
    repo: Repo,
    /// Where statements run.
    database: String,
}

impl Site {
    /// `schema` runs before the backup.
    fn new(postgres: &Postgres, schema: &str) -> Site {
        let repo = Repo::new();
        let server = repo.archiving(postgres).set("max_prepared_transactions", 2).start();
        server.sql(schema);
        repo.backup(&server, &[]);
        let pgreel = repo.pgreel.env("PGREEL_BINDIR", postgres.bindir()).env("TMPDIR", repo.path(""));
        Site { server, pgreel, repo, database: "postgres".into() }
    }

    #[track_caller]
    fn sql(&self, script: impl AsRef<str>) -> String {
        self.server.sql_in(&self.database, script)
    }

    /// Commits statements as one transaction, archives it, and returns its id.
    #[track_caller]
    fn commit(&self, statements: &str) -> String {
        let output = self.sql(format!("begin; {statements}; select pg_current_xact_id(); commit"));
        self.server.archive_now();
        output.lines().last().unwrap_or_else(|| panic!("no id after {statements}")).to_owned()
    }

    #[track_caller]
    fn diff(&self, xid: &str) -> Value {
        self.pgreel.json(["diff", "--xid", xid])
    }

    /// What a command prints, which need not be UTF-8.
    #[track_caller]
    fn script(&self, args: &[&str]) -> Vec<u8> {
        let output = self.pgreel.command().args(args).output().unwrap();
        assert!(output.status.success(), "{args:?}: {}", String::from_utf8_lossy(&output.stderr));
        output.stdout
    }

    /// Runs a script with none of psql's options that would make it safer.
    fn load(&self, script: &[u8]) -> Outcome {
        self.server.command("psql").arg("-X").env("PGDATABASE", &self.database).input(script).outcome()
    }

    #[track_caller]
    fn undo(&self, xid: &str, flags: &[&str]) -> Outcome {
        self.load(&self.script(&[&["undo", "--xid", xid], flags].concat()))
    }

    /// Runs a line as an operator would.
    fn shell(&self, line: &str) -> Outcome {
        let postgres = self.server.postgres();
        let path = [self.pgreel.path().parent().unwrap(), postgres.bindir(), "/bin".as_ref()];
        let mut shell = command("/bin/sh");
        shell.envs(self.server.client_env()).env("PATH", std::env::join_paths(path).unwrap());
        shell.env("PGREEL_REPO", self.repo.root()).env("PGREEL_BINDIR", postgres.bindir());
        shell.env("TMPDIR", self.repo.path("")).current_dir(self.repo.path("")).args(["-c", line]).outcome()
    }

    /// The command of this kind that `wal events` recommends.
    #[track_caller]
    fn advice(&self, kind: &str, filter: &[&str]) -> String {
        let text = self.pgreel.run([&["wal", "events"], filter].concat()).success().stdout;
        let line =
            text.lines().find(|line| line.starts_with("  pgreel ") && line.contains(&format!(" {kind} ")));
        line.unwrap_or_else(|| panic!("no {kind} in:\n{text}")).to_owned()
    }

    /// All rows of a table on one line.
    #[track_caller]
    fn rows(&self, table: &str) -> String {
        self.sql(format!("select string_agg(t::text, ' ' order by t::text collate \"C\") from {table} t"))
    }
}
