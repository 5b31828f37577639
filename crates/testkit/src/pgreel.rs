//! The binary under test.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{Cluster, Outcome, Run};

/// Runs `pgreel` with a fixed environment.
///
/// ```no_run
/// # use pgreel_testkit::*;
/// let repo = scratch();
/// let cluster = Cluster::builder(&newest()).start();
/// let pgreel = Pgreel::new("target/debug/pgreel").repo(repo.path()).server(&cluster);
/// pgreel.run(["init"]).success();
/// pgreel.run(["wal", "fetch", "00000009.history", "out"]).code(1);
/// ```
#[derive(Debug, Clone)]
pub struct Pgreel {
    path: PathBuf,
    env: Vec<(OsString, OsString)>,
}

impl Pgreel {
    /// Stages `binary` (in a test, `env!("CARGO_BIN_EXE_pgreel")`) where servers can run it.
    pub fn new(binary: impl AsRef<Path>) -> Self {
        Self { path: crate::stage(binary), env: Vec::new() }
    }

    /// The staged binary, for `archive_command` and the like.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A copy that also sets a variable.
    #[must_use]
    pub fn env(&self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.envs([(name, value)])
    }

    /// A copy that also sets several variables.
    #[must_use]
    pub fn envs(&self, variables: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>) -> Self {
        let mut copy = self.clone();
        copy.env
            .extend(variables.into_iter().map(|(name, value)| (name.as_ref().into(), value.as_ref().into())));
        copy
    }

    /// A copy that uses this repository.
    #[must_use]
    pub fn repo(&self, location: impl AsRef<OsStr>) -> Self {
        self.env("PGREEL_REPO", location)
    }

    /// A copy that connects to `cluster`.
    #[must_use]
    pub fn server(&self, cluster: &Cluster) -> Self {
        self.envs(cluster.client_env())
    }

    /// The command, to add arguments to or to spawn.
    pub fn command(&self) -> Command {
        self.with_variables(crate::command(&self.path))
    }

    /// The command, unable to make a file longer than this many blocks of 512 bytes. A write beyond that fails if it
    /// `survives`, and ends it otherwise.
    pub fn with_file_limit(&self, blocks: u32, survives: bool) -> Command {
        let trap = if survives { "trap '' XFSZ;" } else { "" };
        let mut shell = self.with_variables(crate::command("sh"));
        shell
            .arg("-c")
            .arg(format!(r#"{trap} ulimit -c 0; ulimit -f {blocks}; exec "$0" "$@""#))
            .arg(&self.path);
        shell
    }

    fn with_variables(&self, mut command: Command) -> Command {
        // Without a server of the test's own, libpq's default would be one of the developer's.
        command.env("PGHOST", crate::cache().join("home")).envs(self.env.iter().cloned());
        command
    }

    #[track_caller]
    pub fn run(&self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Outcome {
        self.command().args(args).outcome()
    }

    /// Runs a command, which must succeed, with `--json`.
    #[track_caller]
    pub fn json(&self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> serde_json::Value {
        self.command().arg("--json").args(args).outcome().success().json()
    }
}
