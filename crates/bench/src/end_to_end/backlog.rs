//! Segments that wait to be archived, and draining them through PostgreSQL's own archiver.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use pgreel_testkit::process::{self, Signal};
use pgreel_testkit::{
    Cluster, Corpus, Pgreel, Postgres, Run, TempDir, copy_tree, file_names, is_segment_name, scratch,
    tree_size, wait_until,
};
use pgreel_wal::write::{Identity, NewRecord, Writer};
use pgreel_wal::{Lsn, Origin, Rmgr, Segment, SegmentName, Timeline};

use super::{Archiver, settle};

/// Segments, and a data directory with their system identifier whose server can be handed them.
pub struct Backlog {
    postgres: Postgres,
    /// Holds `data`, and the segments unless they are a corpus's.
    dir: TempDir,
    segments: Vec<PathBuf>,
}

/// How a backlog went.
pub struct Drain {
    /// When each tenth of the files was done, and the peak memory of our worker by then.
    pub tenths: Vec<(Duration, Option<u64>)>,
    /// The size of a local repository afterwards.
    pub stored: u64,
}

impl Drain {
    pub fn time(&self) -> Duration {
        self.tenths[9].0
    }

    pub fn peak_memory(&self) -> Option<u64> {
        self.tenths[9].1
    }
}

impl Backlog {
    pub fn of_corpus(corpus: &Corpus) -> Result<Self> {
        let backlog =
            Self { postgres: corpus.postgres().clone(), dir: scratch(), segments: corpus.segments() };
        copy_tree(&corpus.base_dir(), &backlog.data());
        // The server was idle during the backup, so the copy opens without its WAL.
        fs::remove_file(backlog.data().join("backup_label"))?;
        Ok(backlog)
    }

    /// Segments of 1 MB with one small transaction each, as a real server writes them.
    pub fn nearly_empty(postgres: &Postgres, count: usize) -> Result<Self> {
        let mut cluster = Self::small_cluster(postgres);
        let first =
            cluster.sql("create table beat (at timestamptz); select pg_walfile_name(pg_switch_wal() - 1)");
        cluster.sql("insert into beat values (now()); select pg_switch_wal();\n".repeat(count));
        cluster.stop();
        let mut backlog = Self::around(&cluster)?;
        let names = file_names(&backlog.data().join("pg_wal"));
        for name in names.iter().filter(|name| is_segment_name(name) && **name > first).take(count) {
            backlog.segments.push(backlog.dir.path().join(name));
            fs::rename(backlog.data().join("pg_wal").join(name), backlog.dir.path().join(name))?;
        }
        ensure!(backlog.segments.len() == count, "the server kept too few segments");
        Ok(backlog)
    }

    /// Sparse segments of 1 MB with one record and a switch each: far more than a disk could hold in full.
    pub fn sparse(postgres: &Postgres, count: usize) -> Result<Self> {
        const NO_OP: u8 = 0x20;
        let mut cluster = Self::small_cluster(postgres);
        let origin = Origin::parse(&fs::read(cluster.wal_dir().join(cluster.switch_wal()))?)?;
        cluster.stop();
        let mut backlog = Self::around(&cluster)?;
        let size = origin.segment_size;
        let identity = Identity { segment_size: size, ..Identity::new(origin.major, origin.system_id) };
        let mut prev = Lsn(0);
        for number in (size.number_of(origin.start) + 1..).take(count) {
            let name = Segment { timeline: Timeline(1), number }.name(size);
            let path = backlog.dir.path().join(name.to_string());
            let mut pages = Vec::new();
            let mut writer = Writer::after(&mut pages, identity, number, prev);
            writer.append(&NewRecord::new(Rmgr::XLOG, NO_OP).main_data(&number.to_le_bytes()))?;
            prev = writer.switch()?;
            writer.finish_page()?;
            fs::write(&path, &pages[..pgreel_wal::PAGE_SIZE])?;
            File::options().write(true).open(&path)?.set_len(size.bytes())?;
            backlog.segments.push(path);
        }
        Ok(backlog)
    }

    fn small_cluster(postgres: &Postgres) -> Cluster {
        Cluster::builder(postgres)
            .segment_size_mb(1)
            .set("max_wal_size", "1TB")
            .set("wal_keep_size", "1TB")
            .start()
    }

    /// An empty backlog that takes over the data directory of a stopped cluster.
    fn around(cluster: &Cluster) -> Result<Self> {
        let backlog = Self { postgres: cluster.postgres().clone(), dir: scratch(), segments: Vec::new() };
        fs::rename(cluster.data_dir(), backlog.data())?;
        Ok(backlog)
    }

    fn data(&self) -> PathBuf {
        self.dir.path().join("data")
    }

    pub fn postgres(&self) -> &Postgres {
        &self.postgres
    }

    pub fn files(&self) -> usize {
        self.segments.len()
    }

    pub fn bytes(&self) -> Result<u64> {
        Ok(self.segments[0].metadata()?.len() * self.files() as u64)
    }

    /// Gives the whole backlog to an idle server at once, and times its archiver.
    pub fn drain(&self, archiver: &Archiver, jobs: usize) -> Result<Drain> {
        self.reset()?;
        let archiving = archiver.start(&self.postgres, &self.data(), jobs)?;
        let cluster = &archiving.cluster;
        let (status, pending) = (cluster.wal_dir().join("archive_status"), self.dir.path().join("pending"));
        fs::create_dir(&pending)?;
        for segment in &self.segments {
            let link = cluster.wal_dir().join(name(segment));
            fs::hard_link(segment, &link).or_else(|_| fs::copy(segment, &link).map(drop))?;
            File::create(pending.join(format!("{}.ready", name(segment))))?;
            // WAL that was just written is in the page cache. Holes cost the first reader and the last alike.
            if std::os::unix::fs::MetadataExt::blocks(&link.metadata()?) * 512 >= link.metadata()?.len() {
                fs::read(link)?;
            }
        }
        cluster.wait_until("exists (select from pg_stat_activity where backend_type = 'archiver')");
        let archiver_pid =
            cluster.sql("select pid from pg_stat_activity where backend_type = 'archiver'").parse()?;
        settle();

        let start = Instant::now();
        fs::rename(pending, &status)?;
        process::signal(archiver_pid, Signal::SIGHUP);
        let mut tenths = Vec::new();
        for tenth in 1..=10 {
            let segment = &self.segments[(self.files() * tenth).div_ceil(10) - 1];
            wait_for_file(cluster, &status.join(format!("{}.done", name(segment))));
            if tenth == 10 && matches!(archiver, Archiver::Walrus { .. }) {
                // It marks files as done itself, in any order.
                wait_until("the backlog is gone", || cluster.ready_files().is_empty());
            }
            let elapsed = start.elapsed();
            let workers = archiving.pgreel.iter().flat_map(|_| cluster.processes_named("pgreel"));
            tenths.push((elapsed, workers.filter_map(process::peak_memory).max()));
        }
        ensure!(cluster.ready_files().is_empty(), "{archiver} left files behind");

        if let Some(pgreel) = &archiving.pgreel {
            for segment in [&self.segments[0], &self.segments[self.files() - 1]] {
                let fetched = self.fetch(pgreel, segment, segment);
                ensure!(fs::read(fetched)? == fs::read(segment)?, "{} came back changed", name(segment));
            }
        }
        Ok(Drain { tenths, stored: tree_size(&archiving.repo()) })
    }

    /// Times fetching every segment in turn, as recovery does.
    pub fn fetch_all(&self, pgreel: &Pgreel) -> Result<Duration> {
        self.reset()?;
        settle();
        let (start, last) = (Instant::now(), &self.segments[self.files() - 1]);
        for segment in &self.segments {
            let fetched = self.fetch(pgreel, segment, last);
            ensure!(
                fetched.metadata()?.len() == segment.metadata()?.len(),
                "{} came back short",
                name(segment)
            );
            fs::remove_file(fetched)?;
        }
        Ok(start.elapsed())
    }

    fn fetch(&self, pgreel: &Pgreel, segment: &Path, until: &Path) -> PathBuf {
        let into = "pg_wal/RECOVERYXLOG";
        let _ = fs::remove_file(self.data().join(into));
        let args = ["wal", "fetch", "--until", name(until), name(segment), into];
        pgreel.command().args(args).current_dir(self.data()).succeed();
        self.data().join(into)
    }

    /// Empties `pg_wal`, and has the server's own WAL begin after the backlog.
    fn reset(&self) -> Result<()> {
        let last = self.segments.last().context("the backlog is empty")?;
        let size = Origin::parse(&fs::read(last)?)?.segment_size;
        let last =
            SegmentName::parse(name(last)).and_then(|name| name.segment(size)).context("not a segment")?;
        let next = Segment { number: last.number + 1, ..last }.name(size).to_string();
        self.postgres.command("pg_resetwal").args(["--force", "-l", &next]).arg(self.data()).succeed();
        // The segments in pg_wal are hard links. A server that recycled one would write over the original.
        Ok(fs::write(
            self.data().join("postgresql.auto.conf"),
            "wal_recycle = off\ncheckpoint_timeout = 1d\n",
        )?)
    }
}

fn name(segment: &Path) -> &str {
    segment.file_name().and_then(|name| name.to_str()).expect("a segment's name is ASCII")
}

/// Waits with a finer grain than tests need, and fails if the archiver complains.
fn wait_for_file(cluster: &Cluster, path: &Path) {
    let mut checked = Instant::now();
    while !path.exists() {
        std::thread::sleep(Duration::from_millis(2));
        if checked.elapsed() > Duration::from_secs(1) {
            // wal-rus renames status files itself, and the archiver warns that they are gone.
            cluster.assert_clean_log(&[".ready\": No such file", ".done\": No such file"]);
            checked = Instant::now();
        }
    }
}
