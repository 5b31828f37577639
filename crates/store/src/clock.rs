//! The time, which a simulation sets by hand.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use jiff::Timestamp;
use pgreel_base::lock;

/// Clones show the same time.
#[derive(Clone, Debug, Default)]
pub enum Clock {
    #[default]
    System,
    /// Moves only when somebody sleeps on it.
    Manual(Arc<Mutex<Timestamp>>),
}

impl Clock {
    pub fn manual(start: Timestamp) -> Clock {
        Clock::Manual(Arc::new(Mutex::new(start)))
    }

    pub fn now(&self) -> Timestamp {
        match self {
            Clock::System => Timestamp::now(),
            Clock::Manual(time) => *lock(time),
        }
    }

    pub fn sleep(&self, duration: Duration) {
        match self {
            Clock::System => std::thread::sleep(duration),
            Clock::Manual(time) => *lock(time) += duration,
        }
    }
}
