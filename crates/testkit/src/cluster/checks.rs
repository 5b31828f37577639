//! Proving that a cluster holds the right data.

use std::collections::BTreeSet;

use super::Cluster;
use crate::Run;

/// Tuples on pages that the visibility map wrongly calls all-visible or all-frozen.
const WRONGLY_VISIBLE: &str = "
    set client_min_messages = warning;
    create extension if not exists pg_visibility;
    select c.oid::regclass, wrong.*
    from pg_class c, lateral (select 'not visible', * from pg_check_visible(c.oid)
                              union all select 'not frozen', * from pg_check_frozen(c.oid)) wrong
    where c.relkind in ('r', 'm', 't') and c.relpersistence = 'p' limit 20";

/// What a healthy server says when a test stops it, or connects too early.
const ROUTINE: [&str; 5] = [
    "the database system is starting up",
    "the database system is not yet accepting connections",
    "the database system is shutting down",
    "due to administrator command",
    "canceling autovacuum task",
];

/// A drop that has begun sets that limit.
pub(crate) const DATABASES: &str =
    "select datname from pg_database where datallowconn and datconnlimit <> -2 order by 1";
pub(crate) const DIGEST: &str = include_str!("digest.sql");

impl Cluster {
    fn databases(&self) -> Vec<String> {
        self.sql(DATABASES).lines().map(Into::into).collect()
    }

    /// A line with the row count and an order-free hash for every logged user table of every database.
    /// Servers with equal digests hold the same rows.
    #[track_caller]
    pub fn digest(&self) -> String {
        let of = |database: &String| self.psql(database).input(DIGEST).outcome().success().stdout;
        self.databases().iter().map(of).collect()
    }

    #[track_caller]
    pub fn assert_digest(&self, expected: &str) {
        let found = self.digest();
        let (found, expected): (BTreeSet<_>, BTreeSet<_>) =
            (found.lines().collect(), expected.lines().collect());
        assert!(
            found == expected,
            "the rows differ\n  expected: {:?}\n  found: {:?}",
            expected.difference(&found).collect::<Vec<_>>(),
            found.difference(&expected).collect::<Vec<_>>()
        );
    }

    /// Checks tables and B-trees with `pg_amcheck`, and visibility maps with `pg_visibility`. This installs
    /// both extensions, so the server must take writes.
    #[track_caller]
    pub fn assert_intact(&self) {
        self.command("pg_amcheck").args(["--all", "--install-missing", "--heapallindexed"]).succeed();
        for database in self.databases() {
            let wrong = self.sql_in(&database, WRONGLY_VISIBLE);
            assert!(wrong.is_empty(), "visibility maps are wrong in database {database}:\n{wrong}");
        }
    }

    /// The rows are those of `digest`, and the cluster is [intact](Self::assert_intact).
    #[track_caller]
    pub fn assert_same_data(&self, digest: &str) {
        self.assert_digest(digest);
        self.assert_intact();
    }

    /// Fails on any warning, error or crash in the log, except on lines that contain one of `expected`.
    #[track_caller]
    pub fn assert_clean_log(&self, expected: &[&str]) {
        let alarms = ["WARNING:", "ERROR:", "FATAL:", "PANIC:", "terminated by signal", "panicked at"];
        let has_any = |line: &str, texts: &[&str]| texts.iter().any(|text| line.contains(text));
        let log = self.log();
        let unexpected: Vec<_> = log
            .lines()
            .filter(|line| has_any(line, &alarms) && !has_any(line, &ROUTINE) && !has_any(line, expected))
            .collect();
        assert!(unexpected.is_empty(), "unexpected lines in the server's log:\n{}", unexpected.join("\n"));
    }
}
