//! A number of bytes that threads share, waiting for each other when it is used up.

use std::sync::{Arc, Condvar, Mutex, PoisonError};

use pgreel_base::lock;

#[derive(Clone)]
pub(crate) struct Budget(Arc<Account>);

struct Account {
    total: u64,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    taken: u64,
    /// Threads are served in the order in which they came, so the file that a server waits for is never passed over.
    came: u64,
    served: u64,
}

/// Given back when it is dropped.
pub(crate) struct Share {
    budget: Budget,
    bytes: u64,
}

impl Budget {
    pub(crate) fn new(total: u64) -> Budget {
        Budget(Arc::new(Account { total, state: Mutex::default(), changed: Condvar::new() }))
    }

    /// Waits for room. A thread that is alone gets any amount. One that holds a share must not ask for another.
    pub(crate) fn take(&self, bytes: u64) -> Share {
        let (account, mut state) = (&*self.0, lock(&self.0.state));
        let turn = state.came;
        state.came += 1;
        let must_wait = |state: &mut State| {
            state.served != turn || (state.taken > 0 && state.taken + bytes > account.total)
        };
        state = account.changed.wait_while(state, must_wait).unwrap_or_else(PoisonError::into_inner);
        (state.taken, state.served) = (state.taken + bytes, turn + 1);
        account.changed.notify_all();
        Share { budget: self.clone(), bytes }
    }
}

impl Share {
    pub(crate) fn shrink_to(&mut self, bytes: u64) {
        let freed = self.bytes.saturating_sub(bytes);
        self.bytes -= freed;
        lock(&self.budget.0.state).taken -= freed;
        self.budget.0.changed.notify_all();
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

    use super::*;

    #[test]
    fn shares_never_add_up_to_more_than_the_budget_but_one_may_exceed_it() {
        let (budget, held) = (Budget::new(10), AtomicU64::new(0));
        let work = |bytes: u64| {
            let _share = budget.take(bytes);
            let all = held.fetch_add(bytes, SeqCst) + bytes;
            std::thread::yield_now();
            held.fetch_sub(bytes, SeqCst);
            if all <= bytes.max(10) { Ok(()) } else { Err(all) }
        };
        assert_eq!(pgreel_base::parallel::map((1..13).cycle().take(2000), 8, work).map(drop), Ok(()));
    }
}
