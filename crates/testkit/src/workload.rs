//! What a workload is.

use std::ops::Deref;
use std::path::Path;

use crate::tools::{self, Missing};
use crate::{Cluster, Postgres, Run, workloads};

/// Work for a server to do, in two parts with a base backup between them. See [`crate::workloads`].
#[derive(Debug, Clone, Copy)]
pub struct Workload {
    pub name: &'static str,
    /// The text that defines it. A cached corpus is recorded again when this changes.
    pub sources: &'static [&'static str],
    /// Runs before the base backup.
    pub prepare: fn(&mut Recording),
    /// Runs after it.
    pub load: fn(&mut Recording),
}

impl Workload {
    /// A workload that is one psql script. What comes before a line `-- backup`, if there is one, runs
    /// before the base backup. See [`Recording::script`] for its variables.
    pub const fn script(name: &'static str, script: &'static [&'static str; 1]) -> Self {
        fn halves(recording: &Recording) -> (&'static str, &'static str) {
            let script = recording.workload.sources[0];
            script.split_once("\n-- backup\n").unwrap_or(("", script))
        }
        Self {
            name,
            sources: script,
            prepare: |recording| recording.script(halves(recording).0),
            load: |recording| recording.script(halves(recording).1),
        }
    }

    /// Installs what the workload needs besides a server, which root must do before it is dropped.
    pub fn install_tools(&self, postgres: &Postgres) -> Result<(), Missing> {
        if self.name == workloads::REGRESS.name {
            tools::regression_suite(postgres.major())?;
        }
        Ok(())
    }
}

/// The server that a workload runs on. It dereferences to its [`Cluster`].
#[derive(Debug)]
pub struct Recording<'a> {
    pub cluster: &'a mut Cluster,
    /// The corpus's directory, for what must still be there at replay, such as tablespace locations.
    pub out: &'a Path,
    /// Percent of the standard run length.
    pub size: u64,
    pub workload: &'a Workload,
}

impl Recording<'_> {
    /// `standard`, scaled to the size of this run.
    pub fn scaled(&self, standard: u64) -> u64 {
        (standard * self.size / 100).max(1)
    }

    /// Runs a psql script with the variables `:size` (percent), `:major` and `:out`, in a scratch directory.
    #[track_caller]
    pub fn script(&self, script: &str) {
        let mut psql = self.psql("postgres");
        psql.arg(format!("--set=size={}", self.size)).arg(format!("--set=major={}", self.postgres().major()));
        psql.arg(format!("--set=out={}", self.out.display())).current_dir(self.dir()).input(script).succeed();
    }

    /// Runs `transactions` (scaled) on each of four pgbench clients, picking among `scripts` by weight.
    /// Without scripts it is the TPC-B-like load.
    #[track_caller]
    pub fn transactions(&self, transactions: u64, scripts: &[(&str, u32)]) {
        let mut pgbench = self.command("pgbench");
        pgbench.args(["--no-vacuum", "--protocol=prepared", "--client=4", "--max-tries=5"]);
        pgbench.arg(format!("--transactions={}", self.scaled(transactions)));
        for (index, (script, weight)) in scripts.iter().enumerate() {
            let path = self.dir().join(format!("script{index}.sql"));
            std::fs::write(&path, script).expect("write a pgbench script");
            pgbench.arg(format!("--file={}@{weight}", path.display()));
        }
        pgbench.succeed();
    }
}

impl Deref for Recording<'_> {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        self.cluster
    }
}
