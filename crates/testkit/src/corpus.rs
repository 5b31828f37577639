//! Recorded workloads.

use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::cache::{cache, fingerprint, lock};
use crate::{Builder, Cluster, Postgres, Recording, TempDir, Workload, file_names, is_segment_name, scratch};

/// The same rows at two targets: `busy` lies between checkpoints, as a real one does, and `end` just after one.
const ENDING: &str = "select pg_create_restore_point('busy'); checkpoint; select pg_create_restore_point('end'); \
                      select pg_switch_wal()";

/// How a corpus is recorded. The default is the standard that benchmark figures refer to.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Options {
    /// Percent of the standard run length.
    pub size: u64,
    /// `off`, `pglz`, `lz4` or `zstd`; see [`Postgres::find_with_compression`].
    pub wal_compression: String,
    pub checksums: bool,
    pub full_page_writes: bool,
    pub segment_size_mb: u32,
    /// More lines for `postgresql.conf`.
    pub settings: Vec<(String, String)>,
    /// Takes the base backup from a standby, which PostgreSQL allows only with full page writes.
    pub from_standby: bool,
    /// Writes a little after the base backup, then moves to timeline 2 for the load.
    pub timeline_switch: bool,
    /// Starts the base backup before the load and copies the files after it, so that they are as far ahead of the
    /// WAL as they can be. The load must not restart the server.
    pub backup_spans_load: bool,
    /// Adds a checkpoint once the base backup has ended, for a recovering server to make a restartpoint from.
    pub checkpoint_after_backup: bool,
    /// Installs `amcheck` first, for servers that cannot be written to.
    pub amcheck: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            size: 100,
            wal_compression: "off".to_owned(),
            checksums: true,
            full_page_writes: true,
            segment_size_mb: 16,
            settings: Vec::new(),
            from_standby: false,
            timeline_switch: false,
            backup_spans_load: false,
            checkpoint_after_backup: false,
            amcheck: false,
        }
    }
}

impl Options {
    /// The name of a corpus: its workload's, and whatever is not standard, as in `shop-pglz-size10`.
    pub fn corpus_name(&self, workload: &Workload) -> String {
        let parts = [
            (true, workload.name.to_owned()),
            (self.wal_compression != "off", self.wal_compression.clone()),
            (self.size != 100, format!("size{}", self.size)),
            (!self.checksums, "nochecksums".to_owned()),
            (!self.full_page_writes, "nofpw".to_owned()),
            (self.segment_size_mb != 16, format!("{}mb", self.segment_size_mb)),
            (self.from_standby, "standby".to_owned()),
            (self.timeline_switch, "switch".to_owned()),
            (self.backup_spans_load, "spanning".to_owned()),
            (self.checkpoint_after_backup, "checkpoint".to_owned()),
            (self.amcheck, "amcheck".to_owned()),
            (!self.settings.is_empty(), fingerprint(&self.settings)),
        ];
        parts.into_iter().filter_map(|(applies, part)| applies.then_some(part)).collect::<Vec<_>>().join("-")
    }

    fn builder(&self, postgres: &Postgres) -> Builder {
        let builder = Cluster::builder(postgres)
            .stock_settings()
            .checksums(self.checksums)
            .segment_size_mb(self.segment_size_mb)
            .set("shared_buffers", "1GB")
            .set("max_locks_per_transaction", 1024)
            .set("max_prepared_transactions", 8)
            .set("fsync", "off")
            .set("wal_compression", &self.wal_compression)
            .set("full_page_writes", self.full_page_writes);
        self.settings.iter().fold(builder, |builder, (name, value)| builder.set(name, value))
    }
}

/// A plain base backup, the archive that follows it up to and past the restore point `end`, and the
/// digest of the rows at that point. Treat its files as read-only.
#[derive(Debug)]
pub struct Corpus {
    dir: PathBuf,
    postgres: Postgres,
    _scratch: Option<TempDir>,
}

impl Corpus {
    /// Records a corpus that is removed on drop.
    pub fn record(workload: &Workload, postgres: &Postgres, options: &Options) -> Self {
        workload.install_tools(postgres).unwrap_or_else(|missing| panic!("{missing}"));
        let scratch = scratch();
        let dir = scratch.path().to_owned();
        let corpus = Self { dir, postgres: postgres.clone(), _scratch: Some(scratch) };
        corpus.fill(workload, options);
        corpus
    }

    /// The corpus in `CACHE/corpora/VERSION/NAME`, recorded first if it is absent or its workload has changed.
    pub fn cached(workload: &Workload, postgres: &Postgres, options: &Options) -> Self {
        workload.install_tools(postgres).unwrap_or_else(|missing| panic!("{missing}"));
        crate::drop_root();
        let dir = cache().join("corpora").join(postgres.to_string()).join(options.corpus_name(workload));
        let _lock = lock(&dir).expect("lock the corpus");
        let corpus = Self { dir, postgres: postgres.clone(), _scratch: None };
        let (recipe, recipe_path) = (workload.sources.concat() + ENDING, corpus.dir.join("recipe"));
        let outdated = fs::read_to_string(&recipe_path).is_ok_and(|recorded| recorded != recipe);
        if outdated || !corpus.dir.join("digest").exists() {
            eprintln!("Recording {} with PostgreSQL {postgres}", corpus.dir.display());
            let _ = fs::remove_dir_all(&corpus.dir);
            fs::create_dir(&corpus.dir)
                .and_then(|()| fs::write(recipe_path, recipe))
                .expect("create the corpus");
            corpus.fill(workload, options);
        }
        corpus
    }

    fn fill(&self, workload: &Workload, options: &Options) {
        let mut cluster = options.builder(&self.postgres).create();
        cluster.archive_into(&self.wal_dir());
        cluster.start();
        let run = |part: fn(&mut Recording), cluster: &mut Cluster| {
            part(&mut Recording { cluster, out: &self.dir, size: options.size, workload });
        };

        run(workload.prepare, &mut cluster);
        for database in ["postgres", "template1"].into_iter().filter(|_| options.amcheck) {
            cluster.sql_in(database, "create extension if not exists amcheck schema pg_catalog");
        }
        cluster.switch_wal();
        if options.from_standby {
            self.back_up_standby(&cluster);
        } else if options.backup_spans_load {
            self.back_up_around(&mut cluster, |cluster| run(workload.load, cluster));
        } else {
            cluster.base_backup(&self.base_dir(), &[]);
        }
        if options.checkpoint_after_backup {
            cluster.sql("checkpoint");
        }
        if options.timeline_switch {
            cluster.sql("create table before_switch as select generate_series(1, 10000) as n");
            cluster.switch_timeline();
            cluster.sql("delete from before_switch where n % 3 = 0");
        }
        if !options.backup_spans_load {
            run(workload.load, &mut cluster);
        }
        cluster.sql(ENDING);
        let digest = cluster.digest();
        cluster.stop();

        let label = fs::read_to_string(self.base_dir().join("backup_label")).expect("read backup_label");
        let first = &label.split_once("(file ").expect("backup_label names the first segment").1[..24];
        for name in file_names(&self.wal_dir()).iter().filter(|name| name.as_str() < first) {
            fs::remove_file(self.wal_dir().join(name)).expect("remove WAL from before the backup");
        }
        // The digest goes last: it marks the corpus as complete.
        let partial = self.dir.join("digest.partial");
        fs::write(&partial, digest)
            .and_then(|()| fs::rename(partial, self.dir.join("digest")))
            .expect("save the digest");
    }

    fn back_up_around(&self, cluster: &mut Cluster, load: impl FnOnce(&mut Cluster)) {
        let mut session = cluster.session();
        session.sql("select pg_backup_start('spanning', true)");
        load(cluster);
        // The copy below does not expect files to vanish.
        cluster.sql("alter system set autovacuum = off");
        cluster.reload();
        cluster
            .wait_until("not exists (select from pg_stat_activity where backend_type = 'autovacuum worker')");
        cluster.sql("checkpoint");

        let base = self.base_dir();
        fs::DirBuilder::new()
            .mode(0o700)
            .recursive(true)
            .create(base.join("pg_wal"))
            .expect("create the backup");
        for name in file_names(cluster.data_dir()) {
            let (from, to) = (cluster.data_dir().join(&name), base.join(&name));
            match name.as_str() {
                "pg_wal" | "postmaster.pid" => {}
                _ if from.is_dir() => crate::copy_tree(&from, &to),
                _ => _ = fs::copy(from, to).expect("copy a file"),
            }
        }
        let label = session.sql("select labelfile from pg_backup_stop(false)");
        fs::write(base.join("backup_label"), label).expect("write backup_label");
    }

    fn back_up_standby(&self, primary: &Cluster) {
        let standby = primary.standby();
        // Work after the standby's last restartpoint, so that its pages are ahead of the backup's start.
        primary.sql("checkpoint; create table before_backup as select generate_series(1, 10000) as n");
        standby.catch_up_with(primary);
        standby.base_backup(&self.base_dir(), &[]);
        fs::remove_file(self.base_dir().join("standby.signal")).expect("remove standby.signal");
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn postgres(&self) -> &Postgres {
        &self.postgres
    }

    pub fn base_dir(&self) -> PathBuf {
        self.dir.join("base")
    }

    pub fn wal_dir(&self) -> PathBuf {
        self.dir.join("wal")
    }

    /// Every file of the archive, in order of name.
    pub fn wal_files(&self) -> Vec<PathBuf> {
        file_names(&self.wal_dir()).iter().map(|name| self.wal_dir().join(name)).collect()
    }

    /// The whole segments of the archive, in order of name.
    pub fn segments(&self) -> Vec<PathBuf> {
        let names = file_names(&self.wal_dir());
        names.iter().filter(|name| is_segment_name(name)).map(|name| self.wal_dir().join(name)).collect()
    }

    /// What [`Cluster::digest`] gave at the restore point `end`.
    pub fn digest(&self) -> String {
        fs::read_to_string(self.dir.join("digest")).expect("read the digest")
    }

    /// A stopped copy of the base backup, set to recover from the archive to `end` and promote.
    pub fn recovering_copy(&self) -> Cluster {
        let cluster = Cluster::builder(&self.postgres)
            .set("archive_mode", "off")
            .set("restore_command", format!("cp '{}/%f' %p", self.wal_dir().display()))
            .set("recovery_target_name", "end")
            .set("recovery_target_action", "promote")
            .copy_of(&self.base_dir());
        fs::write(cluster.data_dir().join("recovery.signal"), "").expect("create recovery.signal");
        cluster
    }

    /// Durable settings that favour PostgreSQL's own replay, for both sides of a recovery benchmark.
    pub fn tune_for_replay(cluster: &mut Cluster, shared_buffers: &str) {
        cluster.override_setting("shared_buffers", shared_buffers);
        cluster.override_setting("max_wal_size", "16GB");
        cluster.override_setting("fsync", "on");
        cluster.override_setting("hot_standby", "off");
    }

    /// The recovery baseline: PostgreSQL replays the plain local archive. Returns the time from start to
    /// promotion at `busy`, which leaves out copying the base, and checks the digest.
    pub fn stock_replay(&self, shared_buffers: &str) -> Duration {
        let mut cluster = self.recovering_copy();
        cluster.override_setting("recovery_target_name", "busy");
        Self::tune_for_replay(&mut cluster, shared_buffers);
        nix::unistd::sync();
        let elapsed = cluster.recover();
        cluster.assert_digest(&self.digest());
        elapsed
    }
}
