use std::hint::black_box;
use std::time::{Duration, Instant};

use nix::time::{ClockId, clock_gettime};

/// Runs `work`, and returns its result and the CPU time that this thread spent on it. Unlike the wall
/// clock, that changes little when the machine is busy.
pub fn cpu_time<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let now =
        || Duration::from(clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).expect("read the thread's clock"));
    let start = now();
    let result = black_box(work());
    (result, now() - start)
}

/// The least [`cpu_time`] of `runs` runs.
pub fn best_cpu_time<T>(runs: usize, mut work: impl FnMut() -> T) -> Duration {
    (0..runs).map(|_| cpu_time(&mut work).1).min().expect("at least one run")
}

/// Runs `work`, and returns its result and the time that passed.
pub fn wall_time<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let start = Instant::now();
    let result = black_box(work());
    (result, start.elapsed())
}
