//! Full backups of a large database, beside `tar` into `zstd` and beside what the machine allows.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use pgreel_bench::{Table, Target, megabytes, megabytes_per_second, ratio, seconds, wall_time};
use pgreel_testkit::{Cluster, Run, command, file_names, scratch, tree_size};

use crate::backup::{Backup, back_up};
use crate::end_to_end::{Archiver, settle};

const TAR: &str =
    r#"set -o pipefail; tar -c --exclude=pg_wal -C "$1" . | zstd -q -3 -T"$2" -o "$3" && sync "$3""#;
const COPY: &str = r#"cp -r --reflink=never "$1"/base "$1"/global "$2" && sync -f "$2""#;
/// What a thread reads at a time, and how much of a file it takes on.
const BUFFER: usize = 256 << 10;
const SHARE: u64 = 16 << 20;

/// Every contestant reads the stopped `source` from the page cache, and writes durably to the same disk.
pub fn compare(name: &str, source: &Cluster, tools: &[Archiver], jobs: usize, runs: u32) -> Result<()> {
    let data = source.data_dir();
    let files = files(data);
    let bytes = files.iter().map(|(_, len)| len).sum();
    let best = |turn: &dyn Fn() -> Backup| (0..runs).map(|_| turn()).min_by_key(|backup| backup.time);

    eprintln!("Reading and copying {name}");
    files.iter().try_for_each(|(path, _)| File::open(path)?.read_to_end(&mut Vec::new()).map(drop))?;
    let tar = |out: &Path| {
        let mut bash = command("bash");
        bash.args(["-c", TAR, "tar"]).arg(data).arg(jobs.to_string()).arg(out.join("tar.zst")).succeed();
    };
    let copy = |out: &Path| _ = command("sh").args(["-c", COPY, "cp"]).arg(data).arg(out).succeed();
    let mut rows = vec![
        (format!("tar into zstd -3 -T{jobs}"), best(&|| into_scratch(tar)), Target::None),
        ("limit: copying to memory".to_owned(), best(&|| into_scratch(|_| read(&files, jobs))), Target::None),
        ("limit: copying to the disk".to_owned(), best(&|| into_scratch(copy)), Target::None),
    ];
    for tool in tools {
        eprintln!("Backing up {name} with {tool}");
        fs::write(data.join("postgresql.auto.conf"), "")?;
        let mut archiving = tool.start(source.postgres(), data, jobs)?;
        let target = if archiving.pgreel.is_some() { Target::AtLeast(1.8) } else { Target::None };
        rows.push((tool.to_string(), best(&|| back_up(&archiving, true)), target));
        if let Some(pgreel) = &archiving.pgreel {
            pgreel.run(["verify"]).success();
        }
        archiving.cluster.stop();
    }

    let mut table = Table::new(
        format!(
            "A full backup of {name} ({}), PostgreSQL {}, {jobs} jobs, best of {runs}",
            megabytes(bytes),
            source.postgres()
        ),
        &["tool", "time", "data", "speed", "stored", "size"],
    );
    let mut baseline = None;
    for (tool, backup, target) in rows {
        let Backup { time, stored } = backup.expect("there is at least one run");
        let (tar_time, tar_stored) = *baseline.get_or_insert((time, stored));
        let speed = [
            tool,
            seconds(time),
            megabytes_per_second(bytes, time),
            ratio(tar_time.div_duration_f64(time), target),
        ];
        let size = [megabytes(stored), ratio(stored as f64 / tar_stored as f64, Target::None)];
        table.row(speed.into_iter().chain(size.into_iter().filter(|_| stored > 0)));
    }
    table.print();
    Ok(())
}

/// Times `work`, which is given an empty directory to write to.
fn into_scratch(work: impl Fn(&Path)) -> Backup {
    let out = scratch();
    settle();
    let time = wall_time(|| work(out.path())).1;
    Backup { time, stored: tree_size(out.path()) }
}

/// The files of a data directory, without its WAL, and their lengths.
fn files(dir: &Path) -> Vec<(PathBuf, u64)> {
    let paths = file_names(dir).into_iter().filter(|name| name != "pg_wal").map(|name| dir.join(name));
    let expand = |path: PathBuf| match path.metadata().expect("the cluster is stopped") {
        metadata if metadata.is_dir() => files(&path),
        metadata => vec![(path, metadata.len())],
    };
    paths.flat_map(expand).collect()
}

/// Reads all `files` on `jobs` threads, and does nothing with them.
fn read(files: &[(PathBuf, u64)], jobs: usize) {
    let shares = files.iter().flat_map(|(path, len)| {
        (0..*len).step_by(SHARE as usize).map(move |start| (path, start..(start + SHARE).min(*len)))
    });
    let (shares, next): (Vec<_>, _) = (shares.collect(), AtomicUsize::new(0));
    let job = || {
        let mut buffer = vec![0; BUFFER];
        while let Some((path, range)) = shares.get(next.fetch_add(1, Ordering::Relaxed)) {
            let file = File::open(path).expect("open a data file");
            for at in range.clone().step_by(BUFFER) {
                let len = BUFFER.min((range.end - at) as usize);
                file.read_exact_at(&mut buffer[..len], at).expect("read a data file");
            }
        }
    };
    std::thread::scope(|scope| (0..jobs).for_each(|_| _ = scope.spawn(job)));
}
