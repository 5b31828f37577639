use std::fs;

use crate::{Recording, Run, Workload, tools};

/// PostgreSQL's own regression suite, which writes nearly every kind of record there is. It has one size.
pub const REGRESS: Workload = Workload {
    name: "regress",
    sources: &[include_str!("regress.rs")],
    prepare: |run| run.script("alter system set allow_in_place_tablespaces = on; select pg_reload_conf()"),
    load,
};

fn load(run: &mut Recording) {
    let suite = tools::regression_suite(run.postgres().major()).unwrap_or_else(|missing| panic!("{missing}"));
    let schedule = run.dir().join("schedule");
    let original = fs::read_to_string(suite.join("parallel_schedule")).expect("read the schedule");
    // The suite of 15 has an `ignore:` line, which is an error to the driver of 16.
    fs::write(&schedule, original.replace("\nignore:", "\n#")).expect("write the schedule");
    let mut pg_regress = crate::command(run.postgres().pg_regress());
    pg_regress.envs(run.client_env()).arg("--max-connections=4");
    // A later major can plan a query of this suite so that it runs for very long, as 19 does in `join_hash`.
    pg_regress.env("PGOPTIONS", "-c statement_timeout=20s");
    for (option, path) in [
        ("--bindir", run.postgres().bindir()),
        ("--host", run.dir()),
        ("--inputdir", &suite),
        ("--outputdir", &run.dir().join("regress")),
        ("--schedule", &schedule),
    ] {
        pg_regress.arg(option).arg(path);
    }
    // Only the WAL matters. Some tests fail, for want of the suite's C library or because the suite is
    // another major's, and that is status 1. A suite that could not run gives 2.
    let outcome = pg_regress.outcome();
    assert!(matches!(outcome.status.code(), Some(0 | 1)), "{outcome}");
    let log = run.log();
    let crash =
        log.split_once("terminated by signal").map(|(_, rest)| rest.lines().take(9).collect::<Vec<_>>());
    assert_eq!(crash, None, "the suite crashed the server");
}
