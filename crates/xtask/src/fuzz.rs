//! Builds, seeds and runs the targets in `fuzz/`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::cargo;

const TARGETS: [&str; 5] = ["pglz", "lz4", "reader", "decode", "round_trip"];
const DEFAULT_SECONDS: u32 = 60;
/// Coverage for libFuzzer to follow, and the sanitizer, whose hooks also enforce the limit on allocations.
const RUSTFLAGS: &str = "--cfg fuzzing -Zsanitizer=address -Cpasses=sancov-module \
    -Cllvm-args=-sanitizer-coverage-level=4 -Cllvm-args=-sanitizer-coverage-inline-8bit-counters \
    -Cllvm-args=-sanitizer-coverage-pc-table -Cllvm-args=-sanitizer-coverage-trace-compares";
const LIMITS: [&str; 4] = ["-timeout=20", "-malloc_limit_mb=64", "-rss_limit_mb=2048", "-max_len=32768"];

pub fn run(args: &[&str]) -> Result<()> {
    let (seconds, targets) = match args.first().and_then(|first| first.parse::<u32>().ok()) {
        Some(seconds) => (seconds, &args[1..]),
        None => (DEFAULT_SECONDS, args),
    };
    // libFuzzer takes zero to mean for ever.
    ensure!(seconds > 0, "each target needs at least one second");
    let targets = if targets.is_empty() { &TARGETS } else { targets };
    for target in targets {
        ensure!(TARGETS.contains(target), "there is no target {target:?}; there are {}", TARGETS.join(", "));
    }

    let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fuzz").canonicalize()?;
    let binaries = build(&dir, targets)?;
    let seeded =
        Command::new(binaries.join("seed")).arg(dir.join("corpus")).args(real_segments()?).status()?;
    ensure!(seeded.success(), "cannot seed the corpus");
    for target in targets {
        let (binary, artifacts) = (binaries.join(target), dir.join("artifacts").join(target));
        fs::create_dir_all(&artifacts)?;
        eprintln!("Fuzzing {target} for {seconds} s");
        let status = Command::new(&binary)
            .args(LIMITS)
            .args([
                format!("-max_total_time={seconds}"),
                format!("-artifact_prefix={}/", artifacts.display()),
            ])
            .args(["-verbosity=0", "-print_final_stats=1"])
            .arg(dir.join("corpus").join(target))
            .status()?;
        ensure!(
            status.success(),
            "{target} failed\n  hint: to see it again, run {} with the newest file in {}",
            binary.display(),
            artifacts.display()
        );
    }
    Ok(())
}

/// Builds `targets` and the seeder, and returns the directory that holds them.
fn build(dir: &Path, targets: &[&str]) -> Result<PathBuf> {
    let version = cargo::command().arg("-vV").output().context("cannot run cargo")?;
    let version = String::from_utf8(version.stdout)?;
    let host = version.lines().find_map(|line| line.strip_prefix("host: ")).context("cargo names no host")?;
    // Naming the target keeps the flags away from build scripts and macros.
    let status = Command::new("rustup")
        .args(["run", "nightly", "cargo", "build", "--release", "--target", host, "--target-dir=target"])
        .args(targets.iter().chain(&["seed"]).map(|name| format!("--bin={name}")))
        .env("RUSTFLAGS", RUSTFLAGS)
        .current_dir(dir)
        .status()
        .context("cannot run rustup")?;
    ensure!(
        status.success(),
        "cannot build the targets\n  hint: they need `rustup toolchain install nightly`"
    );
    Ok(dir.join("target").join(host).join("release"))
}

/// A few files from each directory in `PGREEL_FUZZ_WAL`, evenly spread.
fn real_segments() -> Result<Vec<PathBuf>> {
    let mut segments = Vec::new();
    for dir in env::var_os("PGREEL_FUZZ_WAL").iter().flat_map(env::split_paths) {
        let entries = fs::read_dir(&dir).with_context(|| format!("cannot list {}", dir.display()))?;
        let mut files: Vec<_> =
            entries.flatten().map(|entry| entry.path()).filter(|path| path.is_file()).collect();
        files.sort();
        segments.extend(files.iter().step_by(files.len() / 8 + 1).cloned());
    }
    Ok(segments)
}
