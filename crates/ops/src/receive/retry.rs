//! Which failures pass, and how long to wait for that.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use pgreel_base::Error;
use pgreel_client::ErrorKind;

/// How often a waiting thread looks whether it should stop.
pub(super) const TICK: Duration = Duration::from_millis(100);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
/// Commits may be waiting, so this is short.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const REMINDER: Duration = Duration::from_secs(60);

/// The server has not answered for this long.
#[derive(Debug, thiserror::Error)]
#[error("the server has been silent for {} s", .0.as_secs())]
pub(super) struct Silence(pub Duration);

pub(super) fn sqlstate(error: &anyhow::Error) -> Option<&str> {
    error.downcast_ref::<pgreel_client::Error>()?.sqlstate()
}

/// Whether to try again. Until something has been streamed, a server's refusal is taken for a mistake in the settings.
pub(super) fn may_pass(error: &anyhow::Error, has_streamed: bool) -> bool {
    if let Some(error) = error.downcast_ref::<pgreel_client::Error>() {
        // The slot is still held for an earlier connection, or the server is a standby that has yet to catch up.
        let early = matches!(error.sqlstate(), Some("55006" | "XX000"));
        return has_streamed || early || error.kind() == ErrorKind::Unavailable;
    }
    error.is::<Silence>() || error.downcast_ref().is_some_and(Error::may_pass)
}

#[derive(Default)]
pub(super) struct Backoff {
    pause: Duration,
    /// The last warning, which is not repeated at every attempt.
    warned: Option<(String, Instant)>,
}

impl Backoff {
    pub(super) fn pause_after(&mut self, error: &anyhow::Error, stop: &AtomicBool) {
        let text = crate::describe(error).to_string();
        if self.warned.as_ref().is_none_or(|(last, when)| *last != text || when.elapsed() > REMINDER) {
            tracing::warn!("trying again: {text}");
            self.warned = Some((text, Instant::now()));
        }
        self.pause(stop);
    }

    pub(super) fn pause(&mut self, stop: &AtomicBool) {
        self.pause = (self.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        let began = Instant::now();
        while let Some(left) = self.pause.checked_sub(began.elapsed()).filter(|_| !stop.load(Relaxed)) {
            std::thread::sleep(left.min(TICK));
        }
    }
}
