//! Real records for the benchmarks of small routines, and a fair race between two of those.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use pgreel_bench::cpu_time;
use pgreel_wal::{Problem, Reader, Record};

/// At most `count` of `items`, evenly spaced.
pub fn spread<T>(items: Vec<T>, count: usize) -> Vec<T> {
    let step = items.len().div_ceil(count.max(1)).max(1);
    items.into_iter().step_by(step).collect()
}

/// Visits the records of each segment. One that a segment's edge cuts is seen if the next segment follows.
pub fn for_each_record(segments: &[PathBuf], mut visit: impl FnMut(&Record)) -> Result<()> {
    let (mut reader, mut expected) = (Reader::new(), None);
    for path in segments {
        let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        let start = pgreel_wal::Origin::parse(&bytes)?.start.0;
        if expected.replace(start + bytes.len() as u64) != Some(start) {
            reader = Reader::new();
        }
        let mut records = reader.feed(&bytes);
        loop {
            match records.next_record() {
                Ok(Some(record)) => visit(&record),
                Err(error) if error.problem != Problem::Unwritten => return Err(error.into()),
                _ => break,
            }
        }
    }
    Ok(())
}

/// The least CPU time of each. They take turns, so that a busy spell of the machine slows both.
pub fn race<A, B>(runs: usize, mut peer: impl FnMut() -> A, mut ours: impl FnMut() -> B) -> [Duration; 2] {
    (0..runs)
        .fold([Duration::MAX; 2], |[a, b], _| [a.min(cpu_time(&mut peer).1), b.min(cpu_time(&mut ours).1)])
}
