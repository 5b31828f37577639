//! Installs what the tests need, and runs them.

use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use pgreel_testkit::{Postgres, in_ci, oldest_minor, requested_majors, tools};

use crate::cargo;

/// The majors that were asked for, by whether this machine has them.
pub struct Coverage {
    present: Vec<Postgres>,
    missing: Vec<u32>,
}

impl fmt::Display for Coverage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PostgreSQL {}", join(&self.present, ", "))?;
        if !self.missing.is_empty() {
            write!(f, "; NOT {}, which could not be installed", join(&self.missing, ", "))?;
        }
        Ok(())
    }
}

fn join(items: impl IntoIterator<Item = impl ToString>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

/// Tests that run as root give up the right to install anything, so all of it happens here.
pub fn set_up() -> Result<Coverage> {
    let mut coverage = Coverage { present: Vec::new(), missing: Vec::new() };
    for major in requested_majors() {
        match Postgres::find(major) {
            Ok(postgres) => coverage.present.push(postgres),
            Err(missing) if in_ci() => bail!(missing),
            Err(missing) => {
                eprintln!("warning: {missing}");
                coverage.missing.push(major);
            }
        }
    }
    let first = coverage.present.first().context("there is no PostgreSQL to test with")?;
    // The tests of upgrades start from these.
    let has_older = |postgres: &&Postgres| oldest_minor(postgres.major()) != postgres.to_string();
    let upgraded = [first].into_iter().chain(coverage.present.iter().rfind(has_older));
    let oldest = upgraded.filter_map(|postgres| Postgres::find(oldest_minor(postgres.major())).err());

    let suites = coverage.present.iter().map(|postgres| tools::regression_suite(postgres.major()));
    let programs = [("curl", "curl"), ("faketime", "faketime")];
    let programs = programs.map(|(program, package)| tools::system_program(program, package));
    let others = suites
        .chain([tools::minio(), tools::azurite(), tools::sshd(), tools::etcd(), tools::patroni()])
        .chain(programs);
    for missing in others.filter_map(Result::err).chain(oldest) {
        ensure!(!in_ci(), missing);
        eprintln!("warning: {missing}\n  The tests that need it will fail.");
    }
    Ok(coverage)
}

pub fn run(args: &[&str]) -> Result<()> {
    let coverage = set_up()?;
    let majors = join(coverage.present.iter().map(Postgres::major), ",");
    let names_packages = args.iter().any(|arg| arg.starts_with("-p") || arg.starts_with("--package"));
    // Tests spend much of their time waiting for servers, so one for each core would leave the cores idle.
    let tests_at_once = std::thread::available_parallelism()?.get() + 2;
    let passes = |runner: &[&str]| -> Result<bool> {
        let mut cargo = cargo::command();
        cargo.args(runner).arg("--no-fail-fast").args((!names_packages).then_some("--workspace")).args(args);
        if std::env::var_os("NEXTEST_TEST_THREADS").is_none() {
            cargo.env("NEXTEST_TEST_THREADS", tests_at_once.to_string());
        }
        Ok(cargo.env("PGREEL_TEST_MAJORS", &majors).status()?.success())
    };

    let has_nextest = cargo::command().args(["nextest", "--version"]).output()?.status.success();
    let passed = match (has_nextest, args.is_empty()) {
        // nextest cannot run doc tests, and its filters mean nothing to the runner that can.
        (true, true) => passes(&["nextest", "run"])? & passes(&["test", "--doc"])?,
        (true, false) => passes(&["nextest", "run"])?,
        (false, _) => passes(&["test"])?,
    };
    ensure!(passed, "tests failed with {coverage}");
    println!("Tests passed with {coverage}");
    Ok(())
}
