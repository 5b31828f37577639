//! The background process that keeps the cache ahead of recovery.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use crossbeam_channel::{Sender, bounded};
use pgreel_repo::{Cluster, Options};
use pgreel_wal::{FileName, Segment, SegmentName};

use super::cache::{Cache, server_run};
use super::{Request, open};

/// The process ends, and takes the cache with it, when recovery has asked for nothing for this long.
const IDLE: Duration = Duration::from_secs(10);
/// The cache takes no more room in `pg_wal` than this, or than two segments.
const MOST_BYTES: u64 = 1 << 30;

/// Runs until recovery is over or idle. Whatever goes wrong here, `wal fetch` meets again and reports.
pub fn prefetch(options: &Options, request: &Request) -> Result<()> {
    let cache = Cache::for_request(options, request).context("only a server's requests are prefetched")?;
    let Some(_lock) = cache.lock()? else { return Ok(()) };
    let result = request.cluster(options).map(|cluster| {
        let (tasks, queued) = bounded::<(SegmentName, File)>(window(&cluster) as usize);
        std::thread::scope(|scope| {
            for _ in 0..threads(&cluster) {
                scope.spawn(|| {
                    for (name, staged) in &queued {
                        if fill(&cluster, &cache, name, &staged).is_err() {
                            let _ = fs::remove_file(cache.staged(name));
                        }
                    }
                });
            }
            follow(&cluster, &cache, request, tasks);
            queued.try_iter().for_each(drop);
        });
    });
    let _ = fs::remove_dir_all(&cache.folder);
    result
}

fn threads(cluster: &Cluster) -> usize {
    let repository = cluster.repository();
    if repository.is_remote() {
        repository.transfers_of(cluster.segment_size().bytes())
    } else {
        repository.transfers()
    }
}

fn window(cluster: &Cluster) -> u64 {
    (threads(cluster) as u64 * 2).min(MOST_BYTES / cluster.segment_size().bytes()).max(2)
}

/// Watches where recovery is, queues what comes next, and removes what it has passed.
fn follow(cluster: &Cluster, cache: &Cache, request: &Request, tasks: Sender<(SegmentName, File)>) {
    let recovering = || request.has_signal("recovery.signal") || request.has_signal("standby.signal");
    let was_recovering = recovering();
    let (mut position, mut moved, mut queued) = (None, Instant::now(), BTreeSet::new());
    while moved.elapsed() < IDLE
        && recovering() == was_recovering
        && server_run(&cache.data_directory) == cache.server_run
    {
        let now =
            cache.position().and_then(|name| cluster.segment(name).ok()).filter(|&now| Some(now) != position);
        let Some(now) = now else {
            if !cache.folder.exists() {
                return;
            }
            std::thread::sleep(
                (moved.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_millis(50)),
            );
            continue;
        };
        (position, moved) = (Some(now), Instant::now());
        let next = (1..=window(cluster))
            .map(|ahead| Segment { number: now.number + ahead, ..now }.name(cluster.segment_size()));
        let wanted: BTreeSet<SegmentName> = next.filter(|&name| !request.is_past_until(name)).collect();

        queued.retain(|name| wanted.contains(name));
        for entry in fs::read_dir(&cache.folder).into_iter().flatten().flatten() {
            let name = entry.file_name().to_str().and_then(|name| SegmentName::parse(name.get(..24)?));
            if name.is_some_and(|name| !queued.contains(&name)) {
                let _ = fs::remove_file(entry.path());
            }
        }
        for &name in wanted.iter().filter(|&&name| queued.insert(name)) {
            // Locked from now on, so that a request for it waits instead of doing the work a second time.
            if let Ok(staged) = File::create_new(cache.staged(name))
                && staged.lock().is_ok()
            {
                let _ = tasks.send((name, staged));
            }
        }
    }
}

fn fill(cluster: &Cluster, cache: &Cache, name: SegmentName, mut staged: &File) -> Result<()> {
    let (file, damage) = open(cluster, FileName::Segment(name))?.context("not archived")?;
    ensure!(damage.is_none(), "`wal fetch` must decide on a damaged segment");
    let mut crc = cache.seed;
    file.for_each_frame(|frame| {
        crc = crc.update(frame);
        anyhow::Ok(staged.write_all(frame)?)
    })?;
    Ok(fs::rename(cache.staged(name), cache.finished(name, crc))?)
}
