//! Waiting on conditions.

use std::net::{Ipv4Addr, TcpListener};
use std::time::{Duration, Instant};

/// Polls until `condition` holds, and panics after two minutes. `what` completes "waiting until".
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, Duration::from_secs(120), || condition().then_some(()));
}

/// Polls until `probe` has a value, and panics after `limit`.
#[track_caller]
pub fn wait_for<T>(what: &str, limit: Duration, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        let probe_start = Instant::now();
        if let Some(value) = probe() {
            return value;
        }
        assert!(start.elapsed() < limit, "gave up after {limit:?} of waiting until {what}");
        // Cheap probes answer promptly; those that start a program leave the CPU to what they wait for.
        let pause = (probe_start.elapsed() * 3).max(start.elapsed() / 200);
        std::thread::sleep(pause.clamp(Duration::from_millis(3), Duration::from_millis(250)));
    }
}

/// A loopback TCP port that was free a moment ago.
pub fn free_port() -> u16 {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("bind a loopback port");
    listener.local_addr().expect("a bound socket has an address").port()
}
