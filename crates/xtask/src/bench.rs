//! Builds and runs `pgreel-bench`.

use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};

use crate::cargo;

/// The benchmarks that drive the `pgreel` binary. The others are spared its long build.
const END_TO_END: &[&str] = &["archive", "backup", "crashes", "inspect", "receive", "restore", "soak"];

pub fn run(args: &[&str]) -> Result<()> {
    let mut bench = Command::new(cargo::build("pgreel-bench", "release")?);
    let end_to_end = args.first().is_some_and(|name| END_TO_END.contains(name)) && !args.contains(&"--help");
    if end_to_end {
        bench.env("PGREEL_TEST_BINARY", cargo::pgreel("release")?);
    }
    Err(bench.args(args).exec()).context("cannot run the benchmark")
}
