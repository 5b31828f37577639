//! Real backups and real WAL, cut down until storing and restoring them takes milliseconds.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::cache::{cache, fingerprint, lock};
use crate::{Cluster, Pgreel, Run, file_names, is_segment_name, newest, scratch};

/// What the server does before each backup. Each leaves some of the pages before it in use, and some not.
const ROUNDS: [&str; 4] = [
    "create table t (n int, x text) with (fillfactor = 60); insert into t select g, md5(g::text) from generate_series(1, 3000) g",
    "update t set x = md5(x) where n > 600",
    "insert into t select g, md5(g::text) from generate_series(3001, 4000) g",
    "update t set x = md5(x) where n % 1000 < 700",
];

/// Four plain base backups of one cluster, with only one table left in them, and its archive of 1 MB segments.
/// No server can start on them. Treat the files as read-only.
pub struct Miniature {
    dir: PathBuf,
    /// In order of name.
    pub segments: Vec<PathBuf>,
    /// For each backup, the indexes of the segments that it needs.
    pub needs: Vec<Range<usize>>,
}

impl Miniature {
    /// Records it, unless it is in the cache.
    pub fn get() -> Miniature {
        let postgres = newest();
        crate::drop_root();
        let dir = cache().join("templates").join(format!("miniature-{postgres}-{}", fingerprint(ROUNDS)));
        let _lock = lock(&dir).expect("lock the miniature");
        if !dir.exists() {
            let staged = scratch();
            record(Cluster::builder(&postgres).segment_size_mb(1).create(), &staged.path().join("new"));
            fs::rename(staged.path().join("new"), &dir).expect("keep the miniature");
        }
        let names = file_names(&dir.join("wal"));
        let segments: Vec<&String> = names.iter().filter(|name| is_segment_name(name)).collect();
        let needs = |label: &String| {
            let text = fs::read_to_string(dir.join("wal").join(label)).expect("read a backup history file");
            let mut named = text.split("(file ").skip(1).map(|rest| &rest[..24]);
            let mut next = || named.next().and_then(|name| segments.iter().position(|found| *found == name));
            next().zip(next()).map(|(first, last)| first..last + 1).expect("its WAL is archived")
        };
        Miniature {
            needs: names.iter().filter(|name| name.ends_with(".backup")).map(needs).collect(),
            segments: segments.iter().map(|name| dir.join("wal").join(name)).collect(),
            dir,
        }
    }

    /// Bytes that no compressor can hide.
    pub fn noise(len: usize) -> Vec<u8> {
        let mut random = fastrand::Rng::with_seed(0);
        (0..len).map(|_| random.u8(..)).collect()
    }

    pub fn base(&self, backup: usize) -> String {
        format!("{}/base{backup}", self.dir.display())
    }

    pub fn name(&self, segment: usize) -> &str {
        self.segments[segment].file_name().and_then(|name| name.to_str()).expect("a segment's name")
    }

    /// The arguments that push these segments.
    pub fn push(&self, segments: Range<usize>) -> Vec<String> {
        let paths = self.segments[segments].iter().map(|path| path.display().to_string());
        ["wal".into(), "push".into()].into_iter().chain(paths).collect()
    }

    /// Which of the backups starts at this position, as `pgreel` prints it.
    pub fn starting_at(&self, lsn: &str) -> usize {
        let label = |backup| fs::read_to_string(self.base(backup) + "/backup_label").expect("read the label");
        let number =
            |text: &str| text.split('/').map(|half| u32::from_str_radix(half, 16).ok()).collect::<Vec<_>>();
        let starts = |&backup: &usize| label(backup).split(' ').nth(3).map(number) == Some(number(lsn));
        (0..self.needs.len()).find(starts).unwrap_or_else(|| panic!("no backup starts at {lsn}"))
    }

    /// Asserts that a segment comes back byte for byte.
    #[track_caller]
    pub fn assert_fetches(&self, pgreel: &Pgreel, segment: usize) {
        let dir = scratch();
        pgreel.command().args(["wal", "fetch", self.name(segment)]).arg(dir.path().join("out")).succeed();
        assert_same_file(&self.segments[segment], &dir.path().join("out"));
    }

    /// Asserts that the backup with this id restores to the files of this base.
    #[track_caller]
    pub fn assert_restores(&self, pgreel: &Pgreel, id: &str, backup: usize) {
        let dir = scratch();
        let restore = ["restore", "--immediate", "--replay", "postgres", "--backup", id];
        pgreel.command().args(restore).arg(dir.path().join("data")).succeed();
        assert_same_tree(Path::new(&self.base(backup)), &dir.path().join("data"));
    }
}

fn record(mut cluster: Cluster, dir: &Path) {
    cluster.archive_into(&dir.join("wal"));
    cluster.start();
    for (index, round) in ROUNDS.iter().enumerate() {
        cluster.sql(round);
        let (whole, base) = (cluster.dir().join(format!("whole{index}")), dir.join(format!("base{index}")));
        cluster.base_backup(&whole, &[]);
        let table = cluster.sql("select pg_relation_filepath('t')");
        for path in
            ["PG_VERSION", "backup_label", "global/pg_control", "pg_hba.conf", "pg_ident.conf", &table]
        {
            let copy = base.join(path);
            fs::create_dir_all(copy.parent().unwrap_or(&base)).expect("create a folder");
            fs::copy(whole.join(path), copy).expect("copy a file");
        }
        fs::create_dir(base.join("pg_wal")).expect("create pg_wal");
        fs::write(base.join("postgresql.conf"), "").expect("write the settings");
        fs::write(base.join("noise"), Miniature::noise(4096)).expect("write the noise");
    }
    cluster.archive_now();
    cluster.stop();
}

#[track_caller]
fn assert_same_tree(original: &Path, copy: &Path) {
    let mut names = file_names(copy);
    names.retain(|name| {
        !["recovery.signal", "postgresql.auto.conf", "archive_status"].contains(&name.as_str())
    });
    assert_eq!(names, file_names(original), "the files in {}", copy.display());
    for name in names {
        match original.join(&name) {
            folder if folder.is_dir() => assert_same_tree(&folder, &copy.join(name)),
            file => assert_same_file(&file, &copy.join(name)),
        }
    }
}

#[track_caller]
fn assert_same_file(original: &Path, copy: &Path) {
    let same = fs::read(original).expect("read the original") == fs::read(copy).expect("read the copy");
    assert!(same, "{} differs from {}", copy.display(), original.display());
}
