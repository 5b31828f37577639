//! What a restore is measured against.

use std::fs;
use std::path::Path;

use anyhow::Result;
use pgreel_bench::wall_time;
use pgreel_testkit::{Cluster, Corpus, Run, command, copy_tree, is_segment_name, scratch};

use super::Timing;
use crate::end_to_end::{PgBackRest, cores, settle};

/// The copy goes no further than the page cache, which favours it.
pub fn copy_and_replay(corpus: &Corpus, buffers: &str) -> Timing {
    let files = {
        let dir = scratch();
        settle();
        wall_time(|| copy_tree(&corpus.base_dir(), dir.path())).1
    };
    Timing { files, server: corpus.stock_replay(buffers), ..Timing::default() }
}

pub fn write_to_disk(bytes: u64) -> Timing {
    let (dir, mut dd) = (scratch(), command("dd"));
    dd.args(["if=/dev/zero", "of=zeros", "bs=1M", "conv=fsync", &format!("count={}", bytes >> 20)]);
    settle();
    Timing { files: wall_time(|| dd.current_dir(dir.path()).succeed()).1, ..Timing::default() }
}

/// A corpus in pgBackRest's repository, with zst. Its WAL is fetched ahead.
pub struct PgBackRestRepository<'a> {
    corpus: &'a Corpus,
    pgbackrest: PgBackRest,
    /// Its directory holds the repository.
    home: Cluster,
}

impl<'a> PgBackRestRepository<'a> {
    pub fn import(program: &Path, corpus: &'a Corpus) -> Result<Self> {
        let home = Cluster::builder(corpus.postgres()).copy_of(&corpus.base_dir());
        let pgbackrest = PgBackRest::configure(program, &home, "zst", cores())?;
        pgbackrest.command().args(["--no-online", "stanza-create"]).succeed();
        pgbackrest.command().args(["--no-online", "--force", "--type=full", "backup"]).succeed();
        for file in corpus
            .wal_files()
            .iter()
            .filter(|path| path.file_name().is_some_and(|it| is_segment_name(&it.to_string_lossy())))
        {
            pgbackrest.command().args(["--no-archive-async", "archive-push"]).arg(file).succeed();
        }
        Ok(Self { corpus, pgbackrest, home })
    }

    pub fn version(&self) -> String {
        command(self.pgbackrest.command().get_program()).arg("version").succeed()
    }

    pub fn restore(&self, buffers: &str) -> Timing {
        let data = self.home.data_dir();
        fs::remove_dir_all(data).expect("remove the last copy");
        settle();
        let mut restore = self.pgbackrest.command();
        restore.args([
            "--type=name",
            "--target=busy",
            "--target-action=promote",
            "--archive-mode=off",
            "restore",
        ]);
        let files = wall_time(|| restore.succeed()).1;
        // pgBackRest takes the label only from a running server.
        fs::copy(self.corpus.base_dir().join("backup_label"), data.join("backup_label"))
            .expect("copy the label");
        let mut cluster = Cluster::builder(self.corpus.postgres()).open(data);
        Corpus::tune_for_replay(&mut cluster, buffers);
        Timing { files, server: cluster.recover(), ..Timing::default() }
    }
}
