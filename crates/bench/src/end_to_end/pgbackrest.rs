//! pgBackRest, at its best.

use std::path::{Path, PathBuf};
use std::process::Command;

use pgreel_testkit::{Cluster, command};

/// pgBackRest, configured for one cluster and a repository on a local directory.
pub struct PgBackRest {
    program: PathBuf,
    config: PathBuf,
}

impl PgBackRest {
    /// Keeps all state in the cluster's scratch directory, with the repository in `repo`.
    pub fn configure(
        program: &Path,
        cluster: &Cluster,
        compression: &str,
        jobs: usize,
    ) -> std::io::Result<Self> {
        let (dir, data) = (cluster.dir().display(), cluster.data_dir().display());
        let config = cluster.dir().join("pgbackrest.conf");
        let settings = format!(
            "[global]
             repo1-path={dir}/repo
             repo1-bundle=y
             repo1-retention-full=9
             spool-path={dir}/spool
             lock-path={dir}/lock
             log-path={dir}
             log-level-file=off
             archive-async=y
             start-fast=y
             process-max={jobs}
             compress-type={compression}
             [bench]
             pg1-path={data}
             pg1-socket-path={dir}
             pg1-user=postgres"
        );
        std::fs::write(
            &config,
            settings.lines().map(|line| format!("{}\n", line.trim())).collect::<String>(),
        )?;
        Ok(Self { program: program.to_owned(), config })
    }

    pub fn command(&self) -> Command {
        let mut pgbackrest = command(&self.program);
        pgbackrest.arg("--config").arg(&self.config).arg("--stanza=bench");
        pgbackrest
    }

    pub fn archive_command(&self) -> String {
        format!(
            "'{}' --config '{}' --stanza=bench archive-push %p",
            self.program.display(),
            self.config.display()
        )
    }
}
