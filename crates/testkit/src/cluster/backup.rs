//! Base backups that pgreel has no part in.

use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use super::Cluster;
use crate::{Run, command, file_names, scratch};

impl Cluster {
    /// Takes a plain `pg_basebackup`, without WAL unless `args` ask for it.
    ///
    /// Without that program the server writes the backup itself, and `args` can only ask for WAL.
    #[track_caller]
    pub fn base_backup(&self, into: &Path, args: &[&str]) {
        if !self.postgres.has("pg_basebackup") {
            assert!(matches!(args, [] | ["--wal-method=stream"]), "{args:?} needs pg_basebackup");
            return self.base_backup_on_server(into, !args.is_empty());
        }
        let quick = ["--checkpoint=fast", "--no-sync", "--no-manifest", "--wal-method=none"];
        self.command("pg_basebackup").arg("-D").arg(into).args(quick).args(args).succeed();
    }

    /// Has the running server read every page, and fails on a wrong checksum.
    #[track_caller]
    pub fn assert_checksums(&self) {
        self.run_base_backup("TARGET 'blackhole'");
    }

    #[track_caller]
    fn base_backup_on_server(&self, into: &Path, wal: bool) {
        let archives = scratch();
        self.run_base_backup(&format!(
            "TARGET 'server', TARGET_DETAIL '{}', WAL {wal}",
            archives.path().display()
        ));
        let unpack = |name: &str, dir: &Path| {
            assert!(!dir.is_symlink(), "a tablespace outside the data directory needs pg_basebackup");
            fs::DirBuilder::new().mode(0o700).recursive(true).create(dir).expect("create the backup");
            command("tar").arg("-xf").arg(archives.path().join(name)).arg("-C").arg(dir).succeed();
        };
        unpack("base.tar", into);
        for name in file_names(archives.path()).iter().filter(|name| *name != "base.tar") {
            unpack(name, &into.join("pg_tblspc").join(name.trim_end_matches(".tar")));
        }
    }

    #[track_caller]
    fn run_base_backup(&self, options: &str) {
        let mut psql = self.psql("postgres");
        psql.args(["-d", "replication=true", "-c"]);
        let outcome = psql.arg(format!("BASE_BACKUP (CHECKPOINT 'fast', WAIT false, {options})")).outcome();
        // psql exits with 1 even when all is well, since it does not expect rows after a copy.
        assert!(outcome.stdout.contains("base.tar") && outcome.stderr.trim().is_empty(), "{outcome}");
    }
}
