//! A fixed number of reusable things, which is also the limit on how many threads use one at a time.

use std::ops::{Deref, DerefMut};
use std::sync::{Condvar, Mutex, PoisonError};

use pgreel_base::lock;

pub(crate) struct Pool<T> {
    /// The most recently used comes out first, so that light work never touches the others' memory.
    idle: Mutex<Vec<T>>,
    returned: Condvar,
}

impl<T: Default> Pool<T> {
    pub(crate) fn new(size: usize) -> Pool<T> {
        Pool { idle: Mutex::new((0..size.max(1)).map(|_| T::default()).collect()), returned: Condvar::new() }
    }

    /// Waits for one. A thread that holds one must not ask for another.
    pub(crate) fn take(&self) -> Taken<'_, T> {
        let waited = self.returned.wait_while(lock(&self.idle), |idle| idle.is_empty());
        Taken { item: waited.unwrap_or_else(PoisonError::into_inner).pop(), pool: self }
    }
}

pub(crate) struct Taken<'a, T> {
    item: Option<T>,
    pool: &'a Pool<T>,
}

impl<T> Deref for Taken<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.item.as_ref().expect("present until dropped")
    }
}

impl<T> DerefMut for Taken<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.item.as_mut().expect("present until dropped")
    }
}

impl<T> Drop for Taken<'_, T> {
    fn drop(&mut self) {
        lock(&self.pool.idle).extend(self.item.take());
        self.pool.returned.notify_one();
    }
}
