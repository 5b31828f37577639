//! pgBackRest, at its best.

use std::path::{Path, PathBuf};
use std::process::Command;

use pgreel_testkit::{Cluster, command, tools};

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

    /// Such as `2.45`.
    pub fn version(program: &Path) -> String {
        tools::pgbackrest_version(program).iter().map(u32::to_string).collect::<Vec<_>>().join(".")
    }

    /// Has later backups store only the changed parts of files, if this version can. A full backup gains nothing by it.
    pub fn prefer_block_incrementals(&self) -> std::io::Result<()> {
        if tools::pgbackrest_version(&self.program) < vec![2, 46] {
            return Ok(());
        }
        std::fs::write(&self.config, std::fs::read_to_string(&self.config)? + "repo1-block=y\n")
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
