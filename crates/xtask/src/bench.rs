//! Builds and runs `pgreel-bench`.

use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};

use crate::cargo;

pub fn run(args: &[&str]) -> Result<()> {
    // In one call, so that the two share the builds of their dependencies.
    let [bench, pgreel] = cargo::build(["pgreel-bench", "pgreel"], "release")?;
    let pgreel = std::env::var_os("PGREEL_TEST_BINARY").map_or(pgreel, Into::into);
    Err(Command::new(bench).env("PGREEL_TEST_BINARY", pgreel).args(args).exec())
        .context("cannot run the benchmark")
}

pub fn simulate(args: &[&str]) -> Result<()> {
    let [simulation] = cargo::build(["pgreel-simulation"], "release")?;
    Err(Command::new(simulation).args(args).exec()).context("cannot run the simulation")
}
