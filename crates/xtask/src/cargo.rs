//! Calling Cargo.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// Cargo, at the root of the workspace.
pub fn command() -> Command {
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../.."));
    // These describe xtask itself. Build scripts that watch them would run again, and rebuild their
    // dependents, whenever a developer alternates between xtask and plain Cargo.
    for (name, _) in std::env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// The `pgreel` to show or to measure: the one in `PGREEL_TEST_BINARY`, else a build of this checkout.
pub fn pgreel(profile: &str) -> Result<PathBuf> {
    let build = || build(["pgreel"], profile).map(|[binary]| binary);
    std::env::var_os("PGREEL_TEST_BINARY").map_or_else(build, |path| Ok(path.into()))
}

/// Builds the binaries of the packages of the same names, and returns where they are.
pub fn build<const N: usize>(packages: [&str; N], profile: &str) -> Result<[PathBuf; N]> {
    let output = command()
        .args(["build", "--message-format=json-render-diagnostics", "--profile", profile])
        .args(packages.iter().flat_map(|package| ["--package", package, "--bin", package]))
        .stderr(Stdio::inherit())
        .output()
        .context("cannot run cargo")?;
    ensure!(output.status.success(), "cannot build {}", packages.join(" and "));
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<serde_json::Value>();
    let built =
        messages.map_while(Result::ok).find_map(|message| message["executable"].as_str().map(PathBuf::from));
    let built = built.context("cargo built no executable")?;
    Ok(packages.map(|package| built.with_file_name(package)))
}
